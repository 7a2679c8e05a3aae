"""Lazy access to a Zarr array, which raises if its store was changed or removed after opening."""

import math
import os
import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from pathlib import Path

import numpy as np
import zarr

from napari_gmm._errors import InputError
from napari_gmm.io._lazy_arrays import FileArray, Region, make_size_mismatch_error
from napari_gmm.io._zarr_xarray import read_packing

MAX_CHUNK_BYTES = 4 * 2**30
# Zarr omits empty chunks, so a store is rejected as corrupt only if it exceeds both limits.
MAX_UNCHECKED_BYTES = 64 * 2**30
MAX_CHUNKS_PER_FILE = 1000
METADATA_FILE_COUNT = 2
MIN_ZIP_ENTRY_BYTES = 76  # the local and the central header


class ZarrPixels(FileArray):
    """An array of the store at `path`, whose metadata was read after the time `opened_ns`.

    `directory` is that of the array, or None in a ZIP file.
    """

    def __init__(
        self, path: Path, array: zarr.Array, directory: Path | None, opened_ns: int
    ) -> None:
        self.array = array
        self._directory = directory
        self._packing = read_packing(array)
        dtype = array.dtype if self._packing is None else self._packing.dtype
        metadata_name = "zarr.json" if array.metadata.zarr_format == 3 else ".zarray"
        parts = [] if directory is None else [directory / metadata_name]
        super().__init__(path, array.shape, dtype, parts)
        self._file_starts: list[Sequence[int]]  # the start index of each chunk or shard, by axis
        try:
            self.chunks = array.chunks
            self._file_starts = [
                range(0, length, step)
                for length, step in zip(self.shape, array.shards or self.chunks, strict=True)
            ]
        except NotImplementedError:  # a rectilinear chunk grid
            self.chunks = tuple(map(max, array.read_chunk_sizes))
            self._file_starts = [
                list(accumulate(sizes[:-1], initial=0)) for sizes in array.write_chunk_sizes
            ]
        if math.prod(self.chunks) * array.dtype.itemsize > MAX_CHUNK_BYTES:
            raise make_size_mismatch_error(path, self.nbytes)
        # An mtime in the future is from a file server's clock, which differs from the local one.
        last_pixel = tuple(slice(size - 1, size) for size in self.shape)
        is_clock_shared = all(mtime <= time.time_ns() for mtime in self._get_mtimes(last_pixel))
        self._opened_ns = opened_ns if is_clock_shared else math.inf

    def check_stored_fraction(self) -> None:
        """Raise `InputError` for a large array with almost no chunk files: its shape is corrupt."""
        byte_count = self.size * self.array.dtype.itemsize
        if byte_count <= MAX_UNCHECKED_BYTES:
            return
        min_file_count = math.prod(map(len, self._file_starts)) / MAX_CHUNKS_PER_FILE
        if not _has_min_file_count(
            self._directory or self.path, min_file_count + METADATA_FILE_COUNT
        ):
            raise make_size_mismatch_error(self.path, byte_count)

    def decode(self, region: Region) -> np.ndarray:
        stored_values = np.asarray(self.array[region])
        # A store that is being removed or rewritten can lose its chunks before its metadata.
        if any(self._opened_ns < mtime <= time.time_ns() for mtime in self._get_mtimes(region)):
            raise InputError(
                f"Chunks of {self.path.name} were changed or removed after it was opened. Wait "
                "until it is complete, and open it again."
            )
        if self._packing is None:
            return stored_values
        return self._packing.unpack_values(stored_values)

    def _get_mtimes(self, region: Region) -> Iterator[int]:
        """Yield the mtime of each chunk's file or, if it is absent, of the nearest directory.

        Removing a file sets the mtime of its directory, which distinguishes it from an empty chunk.
        """
        if self._directory is None:
            return
        index_ranges = (
            range(bisect_right(starts, span.start) - 1, bisect_left(starts, span.stop))
            for starts, span in zip(self._file_starts, region, strict=True)
        )
        for index in product(*index_ranges):
            key = self.array.metadata.encode_chunk_key(index)
            while True:
                try:
                    yield os.stat(f"{self._directory}/{key}").st_mtime_ns  # noqa: PTH116 - speed
                    break
                except FileNotFoundError:
                    if not key:
                        raise
                    key = key.rpartition("/")[0]


def _has_min_file_count(path: Path, min_count: float) -> bool:
    if path.is_file():  # a ZIP file
        return path.stat().st_size >= MIN_ZIP_ENTRY_BYTES * min_count
    for _, _, names in path.walk():
        min_count -= len(names)
        if min_count <= 0:
            return True
    return False
