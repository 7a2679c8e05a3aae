"""The interface of `Result` for the writers and measurements, which may not import that class."""

from collections.abc import Sequence
from typing import Any, Protocol

from napari_gmm._execution.block_grid import Block, OutputLayout
from napari_gmm._execution.frame_records import FrameRecord
from napari_gmm._execution.stream import StreamOptions
from napari_gmm._inputs.axes import Axes
from napari_gmm._settings import Settings


class SerializableModel(Protocol):
    def to_json(self) -> str: ...


class CalibratedSource(Protocol):
    """A `Result`, or the `InputArrays` of a measurement without a run."""

    settings: Settings
    axes: Axes
    source: Any


class BlockSource(CalibratedSource, Protocol):
    """The members have the meaning that `Result` documents."""

    image: Any
    auxiliary_inputs: tuple[Any, ...]
    lazy: bool
    blocks: Sequence[Block]
    outputs: tuple[str, ...]

    @property
    def frames(self) -> list[FrameRecord]: ...

    @property
    def labels(self) -> Any: ...

    @property
    def has_edited_labels(self) -> bool: ...

    @property
    def model(self) -> SerializableModel: ...

    def record(self, frame: int = 0) -> FrameRecord: ...

    def layout(self, name: str) -> OutputLayout: ...

    def run_stream(self, options: StreamOptions) -> None: ...
