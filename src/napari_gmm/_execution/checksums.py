"""Detects input arrays whose values change while a result still depends on them."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from itertools import product
from operator import attrgetter

import numpy as np
from xxhash import xxh3_64_intdigest

from napari_gmm._errors import InputError
from napari_gmm._utils.threads import map_in_threads

_MAX_PART_BYTES = 2**20  # the unit of work; a strided part is copied, and stays in the CPU cache

type Spans = Sequence[Sequence[slice]]


def compute_checksum(values: np.ndarray, threads: int = 1) -> int:
    """Hash every value. Arrays with equal values and memory order have equal checksums."""
    if not values.flags.c_contiguous:
        values = values.transpose(np.argsort(np.abs(values.strides))[::-1])
    return hash(tuple(map_in_threads(_hash_part, _split_into_parts(values), threads)))


def _split_into_parts(values: np.ndarray) -> list[np.ndarray]:
    if values.nbytes <= _MAX_PART_BYTES:
        return [values]
    if row_count := _MAX_PART_BYTES // values[0].nbytes:
        return [values[start : start + row_count] for start in range(0, len(values), row_count)]
    return [part for row in values for part in _split_into_parts(row)]


def _hash_part(values: np.ndarray) -> int:
    return xxh3_64_intdigest(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


class ChecksumLog:
    """The checksum of each part of an array, as it was when that part was first recorded."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._checksums: dict[Hashable, int] = {}
        self._has_changed = False

    def verify_part(self, key: Hashable, values: np.ndarray, threads: int = 1) -> None:
        """Record the checksum of the part `key`, or raise if it differs from the recorded one."""
        checksum = compute_checksum(values, threads)
        # Permanent, because fits made from the changed values may have been cached.
        if self._checksums.setdefault(key, checksum) != checksum:
            self._has_changed = True
        if self._has_changed:
            raise InputError(
                f"The {self._name} has been changed since the run started, so this output would "
                "not match the others. Run again, or pass a copy of an array that you modify."
            )


class MemoryGuard:
    """Checksums of an in-memory array, computed at construction and verified after each use.

    `spans` has, for each axis, the slices that the blocks read with their halos.
    """

    def __init__(self, array: np.ndarray, spans: Spans, log: ChecksumLog, threads: int) -> None:
        # A broadcast axis repeats one slice, which is hashed once.
        self._array = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        self._spans = [
            axis_spans if size > 1 else [slice(0, 1)]
            for axis_spans, size in zip(spans, self._array.shape, strict=True)
        ]
        self._log = log
        for key in product(*self._spans):
            self._verify_part(key, threads)

    def verify_region(self, key: Sequence[slice], threads: int) -> None:
        """Raise InputError if a value in the region `key` differs from its initial value."""
        for part_key in product(*map(_select_covering_spans, self._spans, key)):
            self._verify_part(part_key, threads)

    def _verify_part(self, key: tuple[slice, ...], threads: int) -> None:
        self._log.verify_part(key, np.asarray(self._array[key]), threads)


def _select_covering_spans(spans: Sequence[slice], region: slice) -> Sequence[slice]:
    if len(spans) == 1:
        return spans
    first = bisect_left(spans, region.stop, key=attrgetter("stop"))
    last = bisect_right(spans, region.start, key=attrgetter("start")) - 1
    # Each span from `first` on ends after the region, and each up to `last` starts before it.
    return spans[min(first, last) : first + 1]
