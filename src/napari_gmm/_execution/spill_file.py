"""Arrays spilled to an unnamed temporary file, which is removed even if the process is killed."""

import mmap
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from tempfile import TemporaryFile
from typing import IO
from weakref import finalize

import numpy as np

from napari_gmm._core.tile import Index

MAX_SPILL_BYTES = 2**34


@dataclass(frozen=True)
class SpillSlot:
    offset: int
    nbytes: int
    shape: Index
    dtype: np.dtype


class SpillFile:
    """`read_region` is thread-safe. The caller must serialize `write_array` and `free_slot`."""

    def __init__(self) -> None:
        self._file = TemporaryFile(prefix="napari-gmm-")  # noqa: SIM115
        finalize(self, _close_file, self._file)
        self._end_offset = 0
        self._free_offsets: defaultdict[int, list[int]] = defaultdict(list)  # by slot size

    def write_array(self, values: np.ndarray) -> SpillSlot | None:
        """Write `values` and return their slot, or None if that would exceed MAX_SPILL_BYTES."""
        nbytes = -(-values.nbytes // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        if self._free_offsets[nbytes]:
            offset = self._free_offsets[nbytes].pop()
        elif self._end_offset + nbytes <= MAX_SPILL_BYTES:
            offset = self._end_offset
            self._end_offset += nbytes
        else:
            return None
        self._file.seek(offset)
        self._file.write(np.ascontiguousarray(values).view(np.uint8).data)
        self._file.flush()
        return SpillSlot(offset, nbytes, values.shape, values.dtype)

    def read_region(self, slot: SpillSlot, slices: tuple[slice, ...]) -> np.ndarray:
        """Return a copy of `slices` of the array in `slot`, reading only the required pages."""
        length = prod(slot.shape) * slot.dtype.itemsize
        memory_map = mmap.mmap(
            self._file.fileno(), length, offset=slot.offset, access=mmap.ACCESS_READ
        )
        return np.ndarray(slot.shape, slot.dtype, memory_map)[slices].copy()

    def free_slot(self, slot: SpillSlot) -> None:
        self._free_offsets[slot.nbytes].append(slot.offset)


def _close_file(file: IO[bytes]) -> None:
    with suppress(OSError):  # a full disk also fails the last flush
        file.close()
