"""Views of an image for a viewer: one per channel, with Z, Y and X as the last axes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from napari_gmm.io._calibration import Calibration
from napari_gmm.io._image import Image
from napari_gmm.io._lazy_arrays import rearrange_axes

MAX_SPLIT_CHANNELS = 16  # an image with more channels is one view, with a channel slider


@dataclass(frozen=True, eq=False)
class FileView:
    """The axes of `image` that `axis_order` lists, at index `channel` of the C axis if given."""

    image: Image
    axis_order: tuple[int, ...]
    channel: int | None = None

    @property
    def path(self) -> Path:
        return self.image.path

    @property
    def position(self) -> int | None:
        return self.image.position

    @property
    def calibration(self) -> Calibration:
        return self.image.calibration

    @property
    def axes(self) -> str:
        return "".join(self.image.axes[axis] for axis in self.axis_order)

    def arrange_pixels(self, data: Any) -> Any:
        """Apply `axis_order` and `channel` to `data`: `image.data` or one of `image.levels`."""
        fixed_indices = {} if self.channel is None else {self.image.axes.index("C"): self.channel}
        return rearrange_axes(data, self.axis_order, fixed_indices)

    def __deepcopy__(self, memo: dict[int, Any]) -> FileView:
        return self  # napari deep-copies layer metadata, which would duplicate the pixels


def build_file_views(image: Image) -> list[FileView]:
    """Return the views of `image`. Singleton axes are dropped, so that all formats align."""
    axes = image.axes
    shape = image.data.shape
    visible_axes = [axis for axis, code in enumerate(axes) if shape[axis] > 1 or code in "YX"]
    # A viewer aligns layers by their trailing axes, so axes that the labels lack come first.
    sort_keys = {"C": -1, "Z": 1, "Y": 2, "X": 3, "S": 4 if _is_rgb(image) else -1}
    axis_order = tuple(sorted(visible_axes, key=lambda axis: sort_keys.get(axes[axis], 0)))
    channel_count = shape[axes.index("C")] if "C" in axes else 1
    if not 1 < channel_count <= MAX_SPLIT_CHANNELS or image.output in (
        "memberships",
        "volume_fractions",
    ):
        return [FileView(image, axis_order)]
    axis_order = tuple(axis for axis in axis_order if axes[axis] != "C")
    return [FileView(image, axis_order, channel) for channel in range(channel_count)]


def _is_rgb(image: Image) -> bool:
    return "S" in image.axes and image.data.shape[image.axes.index("S")] in (3, 4)
