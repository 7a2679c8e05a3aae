"""A reference-counted cache that holds decoded chunks until their last block is read.

It replaces plain dask dependencies from the sample and apply tasks to the input chunks. Those hold
every chunk until the fit is complete: a 2 GiB volume then peaks at 2.2 GiB of memory.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Lock
from typing import Any

import numpy as np

from napari_gmm._core.tile import Index
from napari_gmm._execution.spill_file import SpillFile, SpillSlot

MAX_CACHE_BYTES = 2**28


@dataclass
class _CacheEntry:
    reference_count: int
    lock: Lock = field(default_factory=Lock)
    values: np.ndarray | None = None
    spill_location: tuple[SpillFile, SpillSlot] | None = None
    nbytes: int = 0
    is_partly_consumed: bool = False  # if so, its remaining blocks are likely to be read too


class ChunkCache:
    """An LRU cache that spills to a temporary file above MAX_CACHE_BYTES, to avoid decoding twice.

    Any entry may be evicted at any time: that costs a second read, never a wrong value.
    """

    def __init__(self) -> None:
        self._entries: dict[Index, _CacheEntry] = {}
        self._resident_entries: dict[Index, _CacheEntry] = {}  # least recently used first
        self._resident_bytes = 0
        self._spill_file: SpillFile | None = None
        self._has_spill_failed = False
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkCache, ()

    def read_region(
        self,
        chunk_index: Index,
        slices: tuple[slice, ...],
        reference_count: int,
        load_chunk: Callable[[], np.ndarray],
        is_last_read: bool,
    ) -> np.ndarray:
        """Return `slices` of a chunk, calling `load_chunk` on a cache miss.

        `reference_count` is the number of blocks that overlap the chunk. Each call with
        `is_last_read` decrements it, and the entry is removed at 0.
        """
        with self._lock:
            entry = self._entries.setdefault(chunk_index, _CacheEntry(reference_count))
        with entry.lock:
            with self._lock:
                values = entry.values
                spill_location = entry.spill_location
            if spill_location is not None:
                spill_file, slot = spill_location
                region = spill_file.read_region(slot, slices)
            else:
                values = load_chunk() if values is None else values
                region = values[slices]
            with self._lock:
                entry.reference_count -= is_last_read
                entry.is_partly_consumed |= is_last_read
                self._update_entry(chunk_index, entry, values)
        return region

    def clear(self) -> None:
        with self._lock:
            # An in-flight read keeps the old spill file open; nothing more is written to it.
            self._entries = {}
            self._resident_entries = {}
            self._resident_bytes = 0
            self._spill_file = None

    def _update_entry(
        self, chunk_index: Index, entry: _CacheEntry, values: np.ndarray | None
    ) -> None:
        if self._entries.get(chunk_index) is not entry:
            return
        if entry.reference_count <= 0:
            self._remove_entry(chunk_index, entry)
        elif entry.spill_location is None and values is not None:
            if self._resident_entries.pop(chunk_index, None) is None:
                entry.values = values
                entry.nbytes = values.nbytes
                self._resident_bytes += entry.nbytes
            self._resident_entries[chunk_index] = entry
            self._evict_entries()

    def _evict_entries(self) -> None:
        while self._resident_bytes > MAX_CACHE_BYTES and len(self._resident_entries) > 1:
            chunk_index, entry = next(iter(self._resident_entries.items()))
            entry.spill_location = (
                self._spill_values(entry.values) if entry.is_partly_consumed else None
            )
            if entry.spill_location is None:
                self._remove_entry(chunk_index, entry)
            else:
                self._release_memory(chunk_index, entry)

    def _spill_values(self, values: np.ndarray | None) -> tuple[SpillFile, SpillSlot] | None:
        if values is None or self._has_spill_failed:
            return None
        try:
            self._spill_file = self._spill_file or SpillFile()
            slot = self._spill_file.write_array(values)
        except OSError:
            self._has_spill_failed = True
            return None
        return None if slot is None else (self._spill_file, slot)

    def _release_memory(self, chunk_index: Index, entry: _CacheEntry) -> None:
        if self._resident_entries.pop(chunk_index, None) is not None:
            self._resident_bytes -= entry.nbytes
        entry.values = None

    def _remove_entry(self, chunk_index: Index, entry: _CacheEntry) -> None:
        del self._entries[chunk_index]
        self._release_memory(chunk_index, entry)
        if entry.spill_location is not None:
            spill_file, slot = entry.spill_location
            spill_file.free_slot(slot)
        entry.spill_location = None
