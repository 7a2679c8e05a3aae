"""The inputs of a run, collected on the main thread so that no worker thread accesses a layer."""

from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from napari_gmm._api import prepare
from napari_gmm._inputs.validation import convert_to_array
from napari_gmm._napari.layers.output_layers import compute_fingerprint
from napari_gmm._napari.layers.snapshot import LayerSnapshot
from napari_gmm._result import Model, Result
from napari_gmm._settings import Settings

MAX_IN_MEMORY_PIXELS = 2**26
_MAX_SMALL_FRAME_PIXELS = 2**24


@dataclass(frozen=True, eq=False)
class RunRequest:
    snapshot: LayerSnapshot
    settings: Settings
    auxiliary_arrays: dict[str, Any] = field(default_factory=dict)  # by keyword, such as "mask"
    outputs: tuple[str, ...] = ()  # in addition to the labels
    store_directory: Path | None = None  # the parent directory of on-disk outputs
    model: Model | None = None  # applied instead of fitting
    adapts_model: bool = False  # whether `model` guides a new fit
    auxiliary_layer_data: dict[str, Any] = field(default_factory=dict)  # by layer `unique_id`
    version: int = 0  # incremented when an input layer is selected or emits an edit event
    unit: str | None = None  # of `settings.spacing`, even if `settings.unit` is None
    spacing_override: tuple[float, ...] | None = None  # the value of the Spacing field

    @property
    def is_large(self) -> bool:
        """Whether the labels are written to disk, and displayed while they are computed."""
        is_lazy_series = self.snapshot.frame_count > 1 and not self.snapshot.is_in_memory
        return is_lazy_series or prod(self.snapshot.label_shape) > MAX_IN_MEMORY_PIXELS

    @property
    def is_small_frame(self) -> bool:
        """Whether the image is one frame that is labelled fast enough to follow each correction."""
        snapshot = self.snapshot
        return snapshot.frame_count == 1 and prod(snapshot.label_shape) <= _MAX_SMALL_FRAME_PIXELS

    def compute_input_signature(self) -> tuple[object, ...]:
        """Return a value that is equal for two requests only if their input arrays are equal."""
        channels = [convert_to_array(channel, "image") for channel in self.snapshot.channels]
        return (
            self.version,
            self.snapshot.axes,
            [compute_fingerprint(channel) for channel in channels],
            [compute_fingerprint(data) for data in self.auxiliary_layer_data.values()],
        )

    def read_auxiliary_arrays(self) -> dict[str, Any]:
        """Read the small arrays now, to validate them early and to ignore later painting."""
        return {
            name: np.asarray(array) if prod(array.shape) <= MAX_IN_MEMORY_PIXELS else array
            for name, array in self.auxiliary_arrays.items()
        }

    def prepare_result(self) -> Result:
        """Validate the inputs and return a lazy Result, without reading the image."""
        arrays = self.read_auxiliary_arrays()
        if self.model is None:
            return prepare(self.snapshot.pixels, self.settings, **arrays)
        arrays.pop("scribbles", None)  # they constrain a fit, and applying a model fits nothing
        geometry = self.settings.model_dump(include={"axes", "spacing", "channel"})
        measurement = {"unit": self.settings.unit, "objects": self.settings.objects}
        model = replace(self.model, settings=self.model.settings.model_copy(update=measurement))
        return model.prepare(self.snapshot.pixels, adapt=self.adapts_model, **geometry, **arrays)
