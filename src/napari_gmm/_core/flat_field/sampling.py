"""Reduces a frame to the means of small boxes of pixels, on a regular grid of bounded size."""

from dataclasses import dataclass
from math import prod

import numpy as np

from napari_gmm._core.tile import Index, Tile

_MAX_BOX_SIZE = 4
_MIN_AXIS_POINTS = 8  # so that a short axis, such as Z, is still resolved


@dataclass(frozen=True)
class BoxGrid:
    """The first pixel of each box along Z, Y and X, in a frame of `frame_shape`.

    Box sizes are powers of two, and each start is a multiple of the size. Frames are tiled at
    powers of two, so no box crosses a tile border.
    """

    frame_shape: Index
    box_shape: Index
    starts: tuple[np.ndarray, ...]

    @classmethod
    def from_shape(cls, frame_shape: Index, max_point_count: int) -> BoxGrid:
        """Return a grid of at most `max_point_count` boxes that spans the frame."""
        counts = list(frame_shape)
        while prod(counts) > max_point_count:
            # Thin the most densely sampled axis.
            axes = [axis for axis in range(3) if counts[axis] > _MIN_AXIS_POINTS]
            axis = max(axes, key=lambda axis: counts[axis] / frame_shape[axis])
            counts[axis] = max(counts[axis] * 19 // 20, _MIN_AXIS_POINTS)
        box_shape = [
            min(1 << (size // count).bit_length() - 1, _MAX_BOX_SIZE)
            for size, count in zip(frame_shape, counts, strict=True)
        ]
        box_shape[0] = 1
        starts = (
            np.linspace(0, size // box_size - 1, count).round().astype(int) * box_size
            for size, box_size, count in zip(frame_shape, box_shape, counts, strict=True)
        )
        return cls(frame_shape, tuple(box_shape), tuple(starts))

    @property
    def shape(self) -> Index:
        return tuple(map(len, self.starts))

    @property
    def centers(self) -> list[np.ndarray]:
        """The pixel coordinates of the box centers along each axis."""
        pairs = zip(self.starts, self.box_shape, strict=True)
        return [starts + (box_size - 1) / 2 for starts, box_size in pairs]

    def sample_tile(self, tile: Tile) -> tuple[tuple[slice, ...], np.ndarray]:
        """Return the slices of the grid that the tile's core covers, and their (C, z, y, x) means.

        A box that contains an excluded pixel is NaN.
        """
        slices = []
        pixel_indices = []
        split_shape = []
        for axis, (starts, box_size) in enumerate(zip(self.starts, self.box_shape, strict=True)):
            first, last = np.searchsorted(starts, (tile.core.start[axis], tile.core.stop[axis]))
            slices.append(slice(first, last))
            offsets = starts[first:last, None] - tile.box.start[axis]
            pixel_indices.append((offsets + np.arange(box_size)).ravel())
            split_shape += [last - first, box_size]
        selection = np.ix_(*pixel_indices)
        pixels = tile.pixels[:, *selection].astype(np.float64)
        pixels[np.isinf(pixels)] = np.nan
        if tile.mask is not None:
            pixels[:, ~tile.mask[selection]] = np.nan
        return tuple(slices), pixels.reshape(len(pixels), *split_shape).mean((2, 4, 6))
