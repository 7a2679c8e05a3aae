"""Reads regions of any array. Each chunk of a lazy array is decoded once, for any halo."""

import mmap
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, product
from math import prod
from numbers import Integral
from typing import Any

import numpy as np

from napari_gmm._core.tile import Box, Index
from napari_gmm._errors import InputError
from napari_gmm._execution.checksums import ChecksumLog, MemoryGuard, Spans
from napari_gmm._execution.chunk_cache import ChunkCache
from napari_gmm._execution.store_guard import StoreGuard
from napari_gmm._inputs import validation
from napari_gmm._inputs.validation import get_memory_map, is_in_memory
lazy from napari_gmm._execution.dask_input import DaskChunkReader

RegionKey = tuple[slice, ...]


class RegionReader:
    """Reads regions of `array`, broadcast to `shape`.

    `compute_spans()` returns, for each axis, the slices that the blocks of a run will read; they
    determine the reference count of each chunk. `block_shape` is the unit of reading for an
    unchunked array.
    """

    def __init__(
        self,
        name: str,
        array: Any,
        shape: Index,
        block_shape: Index,
        compute_spans: Callable[[], Spans],
    ) -> None:
        self._name = name
        self.array = array
        self.shape = shape
        self._block_shape = block_shape
        self._compute_spans = compute_spans
        self.is_in_memory = is_in_memory(array)
        self._leading_ndim = len(shape) - len(array.shape)
        self.padded_shape: Index = (1,) * self._leading_ndim + tuple(array.shape)
        self._cache = ChunkCache()
        self._checksums = ChecksumLog(name)
        self._memory_guard: MemoryGuard | None = None
        self._store_guard = StoreGuard(name, array)
        if not (self.is_in_memory or hasattr(array, "dask")):
            _check_chunk_count(name, array)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle a memory map as its path, because pickling the array would load all of it."""
        root = self.array
        while isinstance(getattr(root, "base", None), np.ndarray):
            root = root.base
        if not isinstance(root, np.memmap) or root.filename is None or root.mode == "c":
            return self.__dict__
        offset = root.offset + self.array.ctypes.data - root.ctypes.data
        view = self.array.shape, self.array.dtype, offset, self.array.strides
        return self.__dict__ | {"array": _MemmapReference(str(root.filename), view)}

    def read_region(self, key: RegionKey, is_last_read: bool = False) -> np.ndarray:
        """Return the values in `key`. `is_last_read` marks the final read for a block."""
        if self.is_in_memory and self.array.shape == self.shape:
            return self.array[key]
        array_key = tuple(
            axis_slice if size > 1 else slice(0, 1)
            for axis_slice, size in zip(key, self.padded_shape, strict=True)
        )
        values = self._read_array(array_key[self._leading_ndim :], is_last_read)
        return np.broadcast_to(values, [axis_slice.stop - axis_slice.start for axis_slice in key])

    def record_checksums(self, threads: int) -> None:
        """Record the checksums of an in-memory array, which is read as views and never copied."""
        if self.is_in_memory and self._memory_guard is None:
            self._memory_guard = MemoryGuard(
                self.array, self._block_spans[self._leading_ndim :], self._checksums, threads
            )

    def check_unchanged(self, key: RegionKey, threads: int) -> None:
        """Raise InputError if the in-memory values that `key` selects have been modified."""
        if self._memory_guard is not None:
            self._memory_guard.verify_region(key[self._leading_ndim :], threads)

    def clear_cache(self) -> None:
        self._cache.clear()

    def _read_array(self, key: RegionKey, is_last_read: bool) -> np.ndarray:
        if self.is_in_memory or not key:
            return np.asarray(self.array[key])
        if isinstance(self.array, np.ndarray):
            values = _read_memmap(self.array, key)
            self._checksums.verify_part(key, values)
            return values
        region = Box(
            tuple(axis_slice.start for axis_slice in key),
            tuple(axis_slice.stop for axis_slice in key),
        )
        chunks = list(product(*map(_find_overlapping_chunks, self._chunk_boundaries, key)))
        if len(chunks) == 1:
            return self._read_chunk_region(chunks[0], region, is_last_read)
        values = np.empty(region.shape, self.array.dtype)
        for chunk_index in chunks:
            overlap = self._get_chunk_box(chunk_index) & region
            values[overlap.get_slices(region)] = self._read_chunk_region(
                chunk_index, overlap, is_last_read
            )
        return values

    def _get_chunk_box(self, chunk_index: Index) -> Box:
        bounds = (
            boundaries[index : index + 2]
            for boundaries, index in zip(self._chunk_boundaries, chunk_index, strict=True)
        )
        return Box(*zip(*bounds, strict=True))

    def _read_chunk_region(self, chunk_index: Index, region: Box, is_last_read: bool) -> np.ndarray:
        reference_count = prod(
            counts[index] for counts, index in zip(self._reference_counts, chunk_index, strict=True)
        )
        broadcast_count = prod(len(spans) for spans in self._block_spans[: self._leading_ndim])
        slices = region.get_slices(self._get_chunk_box(chunk_index))
        return self._cache.read_region(
            chunk_index,
            slices,
            reference_count * broadcast_count,
            partial(self._load_chunk, chunk_index),
            is_last_read,
        )

    def _load_chunk(self, chunk_index: Index) -> np.ndarray:
        box = self._get_chunk_box(chunk_index)
        if hasattr(self.array, "dask"):
            values = self._dask_reader(chunk_index)
        else:
            values = np.asarray(self.array[tuple(map(slice, box.start, box.stop))])
        self._store_guard.verify_stores()
        if values.shape != box.shape or not np.can_cast(values.dtype, self.array.dtype):
            raise InputError(
                f"The {self._name} declares dtype {self.array.dtype} and a chunk of shape "
                f"{box.shape}, but that chunk has dtype {values.dtype} and shape {values.shape}. "
                "Correct the dtype and chunks that are given to map_blocks or from_delayed."
            )
        values = values.astype(self.array.dtype, copy=False)
        self._checksums.verify_part(chunk_index, values)
        return values

    @cached_property
    def _dask_reader(self) -> Callable[[Index], np.ndarray]:
        return DaskChunkReader(self.array)

    @cached_property
    def _chunk_boundaries(self) -> list[Sequence[int]]:
        """For each axis, the start of every chunk followed by the length of the axis."""
        stored_chunks = _get_stored_chunks(self.array)
        if stored_chunks and not isinstance(stored_chunks[0], Integral):
            return [list(accumulate(sizes, initial=0)) for sizes in stored_chunks]
        block_shape = self._block_shape[self._leading_ndim :]
        chunk_shape = _coalesce_chunks(stored_chunks or block_shape, block_shape)
        return [
            [*range(0, size, chunk_size), size]
            for size, chunk_size in zip(self.array.shape, chunk_shape, strict=True)
        ]

    @cached_property
    def _block_spans(self) -> Spans:
        return self._compute_spans()

    @cached_property
    def _reference_counts(self) -> list[list[int]]:
        """For each axis, the number of block spans that overlap each chunk."""
        reference_counts = []
        for boundaries, spans in zip(
            self._chunk_boundaries, self._block_spans[self._leading_ndim :], strict=True
        ):
            counts = [0] * (len(boundaries) - 1)
            for span in spans:
                for index in _find_overlapping_chunks(
                    boundaries, span if boundaries[-1] > 1 else slice(0, 1)
                ):
                    counts[index] += 1
            reference_counts.append(counts)
        return reference_counts


@dataclass
class _MemmapReference:
    path: str
    view: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_memmap_view, (self.path, *self.view)


def _open_memmap_view(
    path: str, shape: Index, dtype: np.dtype, offset: int, strides: Index
) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides)


def _get_stored_chunks(array: Any) -> Any:
    """Return the chunk shape or, for dask and rectilinear Zarr, the chunk sizes on each axis."""
    try:
        return getattr(array, "chunks", None)
    except NotImplementedError:
        return array.read_chunk_sizes


def _check_chunk_count(name: str, array: Any) -> None:
    chunks = _get_stored_chunks(array)
    if chunks and isinstance(chunks[0], Integral):
        validation.check_chunk_count(name, array.shape, chunks)


def _coalesce_chunks(stored_chunks: Index, block_shape: Index) -> Index:
    """Return a multiple of `stored_chunks` near `block_shape`: one read is faster than many."""
    chunk_shape = list(stored_chunks)
    for axis in reversed(range(len(chunk_shape))):
        axis_factor = -(-block_shape[axis] // chunk_shape[axis])
        size_factor = -(-prod(block_shape) // prod(chunk_shape))
        chunk_shape[axis] *= max(min(axis_factor, size_factor), 1)
    return tuple(chunk_shape)


def _find_overlapping_chunks(boundaries: Sequence[int], span: slice) -> range:
    return range(bisect_right(boundaries, span.start) - 1, bisect_left(boundaries, span.stop))


def _read_memmap(array: np.ndarray, key: RegionKey) -> np.ndarray:
    """Copy `key` from a memory map and release its pages, which would otherwise stay resident."""
    values = np.array(array[key])
    memory_map = get_memory_map(array)
    # A copy-on-write map would lose its edits.
    is_shared = memory_map and (
        memoryview(memory_map).readonly or getattr(array, "mode", "c") != "c"
    )
    if memory_map and is_shared and hasattr(mmap, "MADV_DONTNEED"):
        memory_map.madvise(mmap.MADV_DONTNEED)
    return values
