"""The common part of the readers whose library decodes one plane at a time."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
lazy from numpy.typing import DTypeLike

from napari_gmm.io._calibration_builder import CalibrationBuilder
from napari_gmm.io._handle_pool import acquire_handle
from napari_gmm.io._image import Image
from napari_gmm.io._lazy_arrays import FileArray, Region, get_region_shape, rearrange_axes

SUPPORTED_DIMENSIONS = frozenset("TZCYXS")


class PlanePixels(FileArray):
    """An array whose first `outer_ndim` axes index the planes of a file."""

    def __init__(
        self, path: Path, shape: tuple[int, ...], dtype: DTypeLike, outer_ndim: int
    ) -> None:
        super().__init__(path, shape, dtype)
        self.outer_ndim = outer_ndim
        self.chunks: tuple[int, ...] | None = (1,) * outer_ndim + self.shape[outer_ndim:]

    @staticmethod
    @abstractmethod
    def open_file(path: Path) -> Any:
        """Return a handle that has `close()`."""

    @abstractmethod
    def read_plane(self, handle: Any, index: tuple[int, ...], region: Region) -> np.ndarray:
        """Return `region` of the plane at `index`."""

    def decode(self, region: Region) -> np.ndarray:
        plane_region = region[self.outer_ndim :]
        indices = product(*(range(span.start, span.stop) for span in region[: self.outer_ndim]))
        block = np.empty(get_region_shape(region), self.dtype)
        planes = block.reshape(-1, *get_region_shape(plane_region))
        with acquire_handle(self.open_file, self.path, self.signatures[self.path]) as handle:
            for plane, index in zip(planes, indices, strict=True):
                plane[...] = self.read_plane(handle, index, plane_region)
        return block


def build_image(
    path: Path,
    pixels: FileArray,
    dimensions: Sequence[str],
    builder: CalibrationBuilder,
    fixed_indices: Mapping[str, int] | None = None,
) -> Image:
    """Return the image at `fixed_indices`, without singleton axes other than Y and X.

    `dimensions` names the axes of `pixels`. One that is not in `SUPPORTED_DIMENSIONS` becomes I.
    """
    fixed_indices = fixed_indices or {}
    axis_order = [
        axis
        for axis, name in enumerate(dimensions)
        if name not in fixed_indices and (pixels.shape[axis] > 1 or name in ("Y", "X"))
    ]
    names = [dimensions[axis] for axis in axis_order]
    axes = "".join(name if name in SUPPORTED_DIMENSIONS else "I" for name in names)
    index_by_axis = {
        axis: fixed_indices[name] for axis, name in enumerate(dimensions) if name in fixed_indices
    }
    image = Image(
        rearrange_axes(pixels, axis_order, index_by_axis),
        axes,
        path,
        builder.build_calibration(axes),
        notice=builder.notice,
        timestamps=builder.timestamps,
    )
    for name in names:
        if name not in SUPPORTED_DIMENSIONS:
            image = image.add_notice(f"Its dimension {name} is read as unrelated images (axis I).")
    return image
