"""Lazy arrays that convert or reorient the stored pixels."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
lazy from numpy.typing import DTypeLike

from napari_gmm._utils.axis_codes import remove_axes
from napari_gmm.io._image import Image
from napari_gmm.io._lazy_arrays import FileArray, Region, get_chunk_shape

ORIENTATION_TAG = 274
# The stored axes to reverse for each TIFF or EXIF orientation, before any transposition.
_REVERSED_AXES = {2: "X", 3: "YX", 4: "Y", 5: "", 6: "Y", 7: "YX", 8: "X"}
_TRANSPOSED_ORIENTATIONS = range(5, 9)


class DerivedPixels(FileArray):
    """An array computed from `source`, which does all file access and signature checks."""

    def __init__(self, source: FileArray, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        super().__init__(source.path, shape, dtype)
        self.source = source

    def check_unchanged(self) -> None:
        self.source.check_unchanged()

    def read(self, region: Region) -> np.ndarray:
        return self.decode(region)


class ConvertedPixels(DerivedPixels):
    """`source` mapped by `convert`, which takes and returns any samples on the last axis.

    Converted samples replace `source_sample_axis`. If that is None, they form a new last axis.
    """

    def __init__(
        self,
        source: FileArray,
        convert: Callable[[np.ndarray], np.ndarray],
        source_sample_axis: int | None = None,
    ) -> None:
        self.convert = convert
        self.source_sample_axis = source_sample_axis
        self.sample_axis = source.ndim if source_sample_axis is None else source_sample_axis
        sample_shape = source.shape[self.sample_axis : self.sample_axis + 1]
        converted_pixel = convert(np.zeros((1, *sample_shape), source.dtype))
        self.has_samples = converted_pixel.ndim > 1

        def replace_sample_axis(shape: tuple[int, ...]) -> tuple[int, ...]:
            axis = self.sample_axis
            return shape[:axis] + converted_pixel.shape[1:] + shape[axis + 1 :]

        super().__init__(source, replace_sample_axis(source.shape), converted_pixel.dtype)
        if chunk_shape := get_chunk_shape(source):
            self.chunks = replace_sample_axis(chunk_shape)

    def decode(self, region: Region) -> np.ndarray:
        leading_slices = region[: self.sample_axis]
        trailing_slices = region[self.sample_axis + self.has_samples :]
        if self.source_sample_axis is None:
            block = self.convert(self.source[*leading_slices, *trailing_slices])
        else:
            samples = self.source[*leading_slices, :, *trailing_slices]
            block = self.convert(np.moveaxis(samples, self.sample_axis, -1))
        if not self.has_samples:
            return block
        return np.moveaxis(block[..., region[self.sample_axis]], -1, self.sample_axis)


class OrientedPixels(DerivedPixels):
    """`source`, whose axes are `axes`, flipped and transposed by a TIFF or EXIF `orientation`."""

    def __init__(self, source: FileArray, axes: str, orientation: int) -> None:
        self.reversed_axis_indices = tuple(map(axes.index, _REVERSED_AXES[orientation]))
        swapped_codes = {"Y": "X", "X": "Y"} if orientation in _TRANSPOSED_ORIENTATIONS else {}
        self.axis_order = [
            axes.index(swapped_codes[code]) if code in swapped_codes else axis
            for axis, code in enumerate(axes)
        ]
        shape = tuple(source.shape[axis] for axis in self.axis_order)
        super().__init__(source, shape, source.dtype)
        if chunk_shape := get_chunk_shape(source):
            self.chunks = tuple(chunk_shape[axis] for axis in self.axis_order)

    def decode(self, region: Region) -> np.ndarray:
        slices = [region[axis] for axis in self.axis_order]  # a swap is its own inverse
        for axis in self.reversed_axis_indices:
            length = self.source.shape[axis]
            slices[axis] = slice(length - slices[axis].stop, length - slices[axis].start)
        block = np.flip(self.source.read(tuple(slices)), self.reversed_axis_indices)
        return np.ascontiguousarray(block.transpose(self.axis_order))


def apply_orientation(image: Image, orientation: object) -> Image:
    """Return a lazy image in display orientation. Values other than 2 to 8 change nothing."""
    if not isinstance(orientation, int) or orientation not in _REVERSED_AXES:
        return image
    if not {"Y", "X"} <= set(image.axes):
        return image

    def orient_pixels(pixels: FileArray | None, axes: str) -> OrientedPixels | None:
        return None if pixels is None else OrientedPixels(pixels, axes, int(orientation))

    calibration = image.calibration
    if orientation in _TRANSPOSED_ORIENTATIONS:
        calibration = calibration.renamed({"T": "T", "Z": "Z", "Y": "X", "X": "Y"})
    return replace(
        image,
        data=orient_pixels(image.data, image.axes),
        levels=tuple(orient_pixels(level, image.axes) for level in image.levels),
        opaque=orient_pixels(image.opaque, remove_axes(image.axes, "S")),
        indices=orient_pixels(image.indices, remove_axes(image.axes, "S")),
        calibration=calibration,
    ).add_notice(
        f"The file's orientation tag ({int(orientation)}) was applied, so the pixels and results "
        "are upright. A mask must be upright too."
    )
