"""The geometry of a frame, and tiles of its pixels. Every frame has the axes (Z, Y, X)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product, repeat
from math import isqrt, prod
from operator import add, sub
from types import EllipsisType

import numpy as np

from napari_gmm._core.kernel import as_kernel_input

Index = tuple[int, ...]

_NAN = np.float32("nan")


@dataclass(frozen=True)
class Box:
    """A box in frame coordinates, from `start` (inclusive) to `stop` (exclusive)."""

    start: Index
    stop: Index

    # These methods use `map` instead of generators: they run for every subtile and hold the GIL.
    @property
    def shape(self) -> Index:
        return tuple(map(max, map(sub, self.stop, self.start), repeat(0)))

    def add_halo(self, halo: Sequence[int]) -> Box:
        """Return the box extended by `halo[axis]` on both sides of each axis."""
        return Box(tuple(map(sub, self.start, halo)), tuple(map(add, self.stop, halo)))

    def __and__(self, other: Box) -> Box:
        start = tuple(map(max, self.start, other.start))
        return Box(start, tuple(map(max, start, map(min, self.stop, other.stop))))

    def get_slices(self, outer: Box) -> tuple[slice, ...]:
        """Return the slices that select this box from an array that covers `outer`."""
        return tuple(
            map(slice, map(sub, self.start, outer.start), map(sub, self.stop, outer.start))
        )

    def get_trailing_slices(self, outer: Box) -> tuple[EllipsisType | slice, ...]:
        """Return `get_slices(outer)` as an index into the last three axes of an array."""
        return (..., *self.get_slices(outer))

    def split_by_shape(self, shape: Sequence[int]) -> list[Box]:
        """Partition the box into boxes no larger than `shape`."""
        intervals = [
            [(offset, min(offset + size, stop)) for offset in range(start, stop, size)]
            for start, stop, size in zip(self.start, self.stop, shape, strict=True)
        ]
        return [Box(*zip(*bounds, strict=True)) for bounds in product(*intervals)]

    def split_into_subtiles(self, pixel_count: int) -> list[Box]:
        """Partition the box into boxes of about `pixel_count` pixels, elongated in X for SIMD."""
        if 0 in self.shape:
            return []
        depth, height, width = self.shape
        width = min(width, max(pixel_count // min(height * depth, 128), 1))
        row_count = pixel_count // width
        depth = min(depth, max(isqrt(row_count), row_count // height))
        max_shape = (depth, max(row_count // depth, 1), width)
        balanced_shape = []
        for size, max_size in zip(self.shape, max_shape, strict=True):
            subtile_count = -(-size // max_size)
            balanced_shape.append(-(-size // subtile_count))
        return self.split_by_shape(balanced_shape)


@dataclass(frozen=True)
class FrameGeometry:
    """The properties of a frame that do not depend on its pixel values.

    `spacing` is relative: 1 on the finest axis and on axes of length 1. `region` is the bounding
    box of the mask and `pixel_count` is the mask's size; without a mask they describe the whole
    frame. Samples and bias fields are positioned relative to `region`, so a masked frame gets
    exactly the fit of its crop.
    """

    shape: Index
    spacing: tuple[float, ...]
    region: Box
    pixel_count: int

    @classmethod
    def from_shape(
        cls, shape: Index, spacing: tuple[float, ...] = (1.0, 1.0, 1.0)
    ) -> FrameGeometry:
        """Return the geometry of a frame without a mask."""
        return cls(shape, spacing, Box((0, 0, 0), shape), prod(shape))

    @property
    def ndim(self) -> int:
        """The number of axes on which `region` is longer than one pixel, and at least 1."""
        return max(sum(size > 1 for size in self.region.shape), 1)


@dataclass(frozen=True)
class Tile:
    """Pixels that cover `box`. Outputs are computed for `core`; the remainder is the halo.

    `pixels` is (C, Z, Y, X) with any real dtype and memory layout. `mask` (bool) and `scribbles`
    (uint8, 0 where unlabelled) are (Z, Y, X) and also cover `box`.
    """

    pixels: np.ndarray
    box: Box
    core: Box
    mask: np.ndarray | None = None
    scribbles: np.ndarray | None = None

    @classmethod
    def from_frame(
        cls, pixels: np.ndarray, mask: np.ndarray | None = None, scribbles: np.ndarray | None = None
    ) -> Tile:
        """Return a tile whose core is the whole frame."""
        box = Box((0, 0, 0), pixels.shape[1:])
        return cls(pixels, box, box, mask, scribbles)

    def get_subtile(self, core: Box, halo: Sequence[int]) -> Tile:
        """Return a view of `core` and its `halo`, clipped to this tile's box."""
        return self._get_view(core.add_halo(halo) & self.box, core)

    def iter_channels(self, slices: tuple[slice, ...]) -> Iterator[np.ndarray]:
        """Yield `slices` of each channel as kernel input, with NaN outside the mask."""
        for channel in self.pixels:
            pixels = channel[slices]
            if self.mask is not None:
                pixels = np.where(self.mask[slices], pixels, _NAN)
            yield as_kernel_input(pixels)

    def crop_to_region(self, region: Box) -> Tile:
        """Return a view of the intersection of this tile with `region`."""
        return self._get_view(self.box & region, self.core & region)

    def _get_view(self, box: Box, core: Box) -> Tile:
        slices = box.get_slices(self.box)
        mask = None if self.mask is None else self.mask[slices]
        scribbles = None if self.scribbles is None else self.scribbles[slices]
        return Tile(self.pixels[(slice(None), *slices)], box, core, mask, scribbles)
