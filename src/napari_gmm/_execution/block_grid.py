"""Partition of the input into blocks: whole frames, or equal tiles of large frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from operator import add, mul
from typing import overload

import numpy as np

from napari_gmm._core.tile import Box, Index
from napari_gmm._inputs.axes import Axes

MAX_BLOCK_VALUES = 2**25  # pixels times classes or channels, so one float32 output is 128 MiB


@dataclass(frozen=True)
class Block:
    """One unit of work: a whole frame, or one tile of a frame."""

    index: int
    frame: Index  # along T and I
    box: Box  # in the frame's (Z, Y, X)
    slices: tuple[slice, ...]  # in the labels


@dataclass(frozen=True)
class OutputLayout:
    """The array specification of an output. No two blocks share one of its `chunks`.

    Attributes
    ----------
    axes : str
        One code per axis. K is the class axis.
    shape, chunks : tuple of int
        The shape of the output, and of one full block of it.
    dtype : numpy.dtype
        The data type of the output.
    extra_dim : int or None
        The index of the class or channel axis, which the labels lack.
    """

    axes: str
    shape: Index
    dtype: np.dtype
    chunks: Index
    extra_dim: int | None

    def key(self, block: Block) -> tuple[slice, ...]:
        """Return the slices of this output that `block` covers."""
        if (axis := self.extra_dim) is None:
            return block.slices
        return (*block.slices[:axis], slice(0, self.shape[axis]), *block.slices[axis:])


class BlockGrid(Sequence[Block]):
    """The sequence of all blocks, in C order over the frames and then over their tiles."""

    def __init__(self, axes: Axes, values_per_pixel: int) -> None:
        self.axes = axes
        self.tile_shape = _compute_tile_shape(axes, MAX_BLOCK_VALUES // values_per_pixel)
        self.tile_counts = tuple(
            -(-size // tile_size)
            for size, tile_size in zip(axes.space_shape, self.tile_shape, strict=True)
        )
        self.tiles_per_frame = prod(self.tile_counts)
        self.frame_box = Box((0, 0, 0), axes.space_shape)

    @cached_property
    def chunks(self) -> Index:
        """The shape of a full block in the labels."""
        return tuple(axis_slice.stop for axis_slice in self[0].slices)

    def __len__(self) -> int:
        return prod(self.axes.frame_shape) * self.tiles_per_frame

    @overload
    def __getitem__(self, index: int) -> Block: ...
    @overload
    def __getitem__(self, index: slice) -> list[Block]: ...
    def __getitem__(self, index: int | slice) -> Block | list[Block]:
        if isinstance(index, slice):
            return [self[block_index] for block_index in range(len(self))[index]]
        index = range(len(self))[index]
        grid_index = unravel_index(index, self.axes.frame_shape + self.tile_counts)
        frame = grid_index[:-3]
        start = tuple(map(mul, grid_index[-3:], self.tile_shape))
        stop = tuple(map(add, start, self.tile_shape))
        box = Box(start, stop) & self.frame_box
        return Block(index, frame, box, self.axes.get_slices(frame, box))

    def get_block(self, chunk_index: Index) -> Block:
        """Return the block at `chunk_index`, which has one entry per axis of the labels."""
        frame = tuple(chunk_index[axis] for axis in self.axes.frame_axes)
        grid_index = frame + self.axes.select_spatial_values(chunk_index, 0)
        return self[int(np.ravel_multi_index(grid_index, self.axes.frame_shape + self.tile_counts))]

    def get_frame_blocks(self, frame: Index) -> list[Block]:
        flat_index = int(np.ravel_multi_index((*frame, 0), (*self.axes.frame_shape, 1)))
        return self[flat_index * self.tiles_per_frame : (flat_index + 1) * self.tiles_per_frame]


def unravel_index(flat_index: int, shape: Index) -> Index:
    """Like `numpy.unravel_index`, but return Python ints and wrap a negative `flat_index`."""
    return tuple(map(int, np.unravel_index(flat_index % prod(shape), shape)))


def _compute_tile_shape(axes: Axes, max_pixels: int) -> Index:
    """Split the longest axis (to minimize halos) at powers of two (to align with pyramids)."""
    shape = list(axes.space_shape)
    while prod(shape) > max_pixels:
        longest_axis = shape.index(max(shape))
        shape[longest_axis] = 1 << (shape[longest_axis] - 1).bit_length() - 1
    return tuple(shape)
