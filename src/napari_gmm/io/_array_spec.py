"""The description of an array to be written, and its division into blocks and strips."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from napari_gmm._utils.axis_codes import CLASS_AXIS, find_axis_indices
from napari_gmm.io._calibration import Calibration
from napari_gmm.io._embedded_metadata import EmbeddedMetadata
from napari_gmm.io._lazy_arrays import get_chunk_shape

STRIP_ROW_COUNT = 512
MAX_STRIP_BYTES = 64 * 2**20
MAX_TIFF_AXES = 8

AxisOrder = list[int | None]  # axis indices in stored order; None inserts an axis of length 1


@dataclass(frozen=True)
class ArraySpec:
    """An array to be written. `axes` may hold T, I, Z, Y, X and C (channels, classes or colors)."""

    output: str
    axes: str
    shape: tuple[int, ...]
    dtype: np.dtype
    calibration: Calibration
    is_rgb: bool

    @classmethod
    def from_axes(
        cls, output: str, axes: str, shape: Sequence[int], dtype: np.dtype, calibration: Calibration
    ) -> ArraySpec:
        """Create a spec in which a class axis (K) or RGB axis (S) of `axes` becomes C."""
        stored_axes = axes.replace(CLASS_AXIS, "C").replace("S", "C")
        return cls(output, stored_axes, tuple(shape), dtype, calibration, "S" in axes)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def embedded_metadata(self) -> EmbeddedMetadata:
        axes = self.axes.replace("C", "S") if self.is_rgb else self.axes
        return EmbeddedMetadata(
            output=self.output, axes=axes, shape=self.shape, calibration=self.calibration
        )

    def get_axis_indices(self, codes: str) -> AxisOrder:
        """Return the index of each axis in `codes`, or None for one that the array lacks."""
        return [self.axes.index(axis) if axis in self.axes else None for axis in codes]

    def find_axis_indices(self, codes: str) -> AxisOrder:
        """Return the indices of all axes whose code is in `codes`, in ascending order."""
        return list(find_axis_indices(self.axes, codes))

    def drop_singleton_image_axes(self, axis_order: AxisOrder) -> AxisOrder:
        """Return `axis_order` without the I axes of length 1, which hold no information."""
        return [
            index
            for index in axis_order
            if index is None or (self.axes[index], self.shape[index]) != ("I", 1)
        ]

    def suggest_format(self) -> str:
        """Return the remedy for an error message: a format that can store these axes."""
        outer_axes = self.drop_singleton_image_axes(self.find_axis_indices("TICZ"))
        if len(outer_axes) + len("YX") <= MAX_TIFF_AXES:
            return "Save them as OME-TIFF (.ome.tif)."
        return "Reshape the I axes into one, and save as OME-TIFF (.ome.tif)."

    def reorder_axes(self, axis_order: AxisOrder) -> ArraySpec:
        """Return the spec in `axis_order`. Inserted axes take the codes of missing spatial axes."""
        missing_codes = (axis for axis in "XYZ" + "I" * len(axis_order) if axis not in self.axes)
        reversed_axes = [
            next(missing_codes) if index is None else self.axes[index]
            for index in reversed(axis_order)
        ]
        shape = tuple(1 if index is None else self.shape[index] for index in axis_order)
        return replace(self, axes="".join(reversed(reversed_axes)), shape=shape)


def choose_block_shape(data: Any, axes: str) -> tuple[int, ...]:
    """Return the block shape in which to copy `data`: its chunks if large, or planes or strips."""
    chunk_shape = get_chunk_shape(data)
    if chunk_shape and math.prod(chunk_shape) * data.dtype.itemsize > MAX_STRIP_BYTES // 64:
        return tuple(chunk_shape)
    shape_by_axis = dict(zip(axes, data.shape, strict=True))
    plane_shape = (shape_by_axis.get("Y", 1), shape_by_axis.get("X", 1))
    row_count = STRIP_ROW_COUNT if is_large_plane(plane_shape, data.dtype) else plane_shape[0]
    max_depth = max(MAX_STRIP_BYTES // (math.prod(plane_shape) * data.dtype.itemsize), 1)
    block_lengths = {"Z": 2 ** (max_depth.bit_length() - 1), "Y": row_count, "X": plane_shape[1]}
    return tuple(block_lengths.get(axis, 1) for axis in axes)


def iterate_regions(
    shape: Sequence[int], block_shape: Sequence[int]
) -> Iterator[tuple[slice, ...]]:
    """Return the slices of each block of an array of `shape`, in C order."""
    slices_by_axis = [
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(shape, block_shape, strict=True)
    ]
    return product(*slices_by_axis)


def iterate_strips(data: Any) -> Iterator[np.ndarray]:
    """Yield `data` in C order: whole planes, or `STRIP_ROW_COUNT` rows of a large plane."""
    if len(data.shape) == 2:
        yield from _iterate_plane_strips(data, ())
        return
    chunk_depth = getattr(data, "chunks", (1, 1, 1))[-3]
    for outer_index in np.ndindex(data.shape[:-3]):
        for start in range(0, data.shape[-3], chunk_depth):
            if chunk_depth > 1:  # planes that share their chunks are decoded together
                yield from data[*outer_index, start : start + chunk_depth]
            else:
                yield from _iterate_plane_strips(data, (*outer_index, start))


def is_large_plane(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Return whether the last two axes of `shape` take more than `MAX_STRIP_BYTES`."""
    return shape[-2] * shape[-1] * dtype.itemsize > MAX_STRIP_BYTES


def _iterate_plane_strips(data: Any, plane_index: tuple[int, ...]) -> Iterator[np.ndarray]:
    row_count = STRIP_ROW_COUNT if is_large_plane(data.shape, data.dtype) else data.shape[-2]
    for start in range(0, data.shape[-2], row_count):
        yield np.asarray(data[*plane_index, start : start + row_count])
