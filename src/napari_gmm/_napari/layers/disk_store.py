"""Zarr stores for outputs that are displayed while they are computed, or exceed memory."""

import re
import shutil
import sys
import weakref
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from zarr.storage import LocalStore

from napari_gmm._errors import InputError
from napari_gmm._utils.temporary_directories import TemporaryDirectory
from napari_gmm.io._zarr_store import create_zarr_array

# napari reads the whole plane of a single-scale layer at every redraw. Larger planes get a pyramid.
MAX_PLANE_PIXELS = 8192**2
_PYRAMID_FACTOR = 4
_MAX_CHUNK_SIDE = 1024
_MAX_PREFIX_LENGTH = 60  # of a directory name


class StoreLifetime:
    """Owns a store's directory, and keeps it if a file is written after `record_baseline`.

    Edits are detected in the files, so it does not matter which method or process wrote them.
    """

    def __init__(self, prefix: str, parent_directory: Path | None) -> None:
        self.directory = TemporaryDirectory(prefix, ".zarr", parent_directory)
        self.is_temporary = parent_directory is None
        self.baseline_signatures: dict[str, tuple[int, ...]] | None = None

    def record_baseline(self) -> None:
        """Record the signature of each file. Any later write counts as an edit by the user."""
        self.baseline_signatures = self._stat_files()

    def find_edits(self) -> frozenset[tuple[str, tuple[int, ...]]]:
        """Return the key and signature of each file that was written after `record_baseline`."""
        if self.baseline_signatures is None:
            return frozenset()
        return frozenset(self._stat_files().items() - self.baseline_signatures.items())

    def close(self) -> None:
        """Delete the directory, unless it has edits or is marked to be kept."""
        if self.find_edits():
            self.directory.keep()
            if self.is_temporary:
                path = self.directory.path
                print(f"napari-gmm: your painted labels are kept in {path}", file=sys.stderr)
        self.directory.remove()

    def _stat_files(self) -> dict[str, tuple[int, ...]]:
        root = self.directory.path
        signatures: dict[str, tuple[int, ...]] = {}
        for directory, _, names in root.walk():
            prefix = "".join(f"{part}/" for part in directory.relative_to(root).parts)
            for name in names:
                with suppress(FileNotFoundError):  # the staging file of a concurrent write
                    status = (directory / name).stat()
                    signatures[prefix + name] = (status.st_ino, status.st_size, status.st_mtime_ns)
        return signatures


class WatchedStore(LocalStore):
    """A store that owns its directory. Reading a deleted chunk raises InputError."""

    lifetime: StoreLifetime | None = None  # None in an unpickled or read-only handle

    @classmethod
    def create_in_new_directory(
        cls, prefix: str, parent_directory: Path | None = None
    ) -> WatchedStore:
        lifetime = StoreLifetime(prefix, parent_directory)
        store = cls(lifetime.directory.path)
        store.lifetime = lifetime
        weakref.finalize(store, lifetime.close)
        return store

    async def get(self, key: str, *args: Any, **kwargs: Any) -> Any:
        return self._check_present(key, await super().get(key, *args, **kwargs))

    def get_sync(self, key: str, **kwargs: Any) -> Any:
        return self._check_present(key, super().get_sync(key, **kwargs))

    @property
    def _baseline_keys(self) -> Collection[str]:
        return (self.lifetime and self.lifetime.baseline_signatures) or ()

    def _check_present(self, key: str, value: Any) -> Any:
        """Return `value`, or raise if it is None because the file of `key` was deleted."""
        if value is None and (key in self._baseline_keys or not self.root.is_dir()):
            raise InputError(
                f"The store {self.root} was deleted, wholly or in part: key={key!r} is missing. "
                "Run again."
            )
        return value

    def _check_writable(self) -> None:
        """Mark an edited store to be kept even after SIGKILL. zarr calls this before a write."""
        super()._check_writable()
        if self.lifetime and self.lifetime.baseline_signatures is not None:
            self.lifetime.directory.keep()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"lifetime": None}

    def __deepcopy__(self, memo: dict) -> WatchedStore:
        """Copy the files, so that painting on a duplicated layer leaves the original unchanged."""
        store = self.create_in_new_directory(f"{self.root.stem}_copy_"[-_MAX_PREFIX_LENGTH:])
        assert store.lifetime is not None
        ignore_staging_files = shutil.ignore_patterns("*.partial")
        shutil.copytree(self.root, store.root, ignore=ignore_staging_files, dirs_exist_ok=True)
        store.lifetime.record_baseline()
        assert store.lifetime.baseline_signatures is not None
        for key in self._baseline_keys:  # a chunk deleted from the original is an error in both
            store.lifetime.baseline_signatures.setdefault(key, ())
        return store


class DiskPyramid:
    """Zarr arrays in a new directory, one level for each entry of `strides`, written together.

    The directory is deleted when the arrays are garbage collected, or at exit. It is kept if it was
    painted on, or if `parent_directory` is given and `mark_complete` was called.
    """

    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        block_shape: Sequence[int],
        dtype: np.dtype,
        strides: Sequence[np.ndarray],
        parent_directory: Path | None = None,
    ) -> None:
        stem = re.sub(r"[^\w.-]+", "_", name)[-_MAX_PREFIX_LENGTH:]
        store = WatchedStore.create_in_new_directory(f"{stem}_", parent_directory)
        assert store.lifetime is not None
        self.directory = store.root
        self.lifetime = store.lifetime
        self._strides = strides
        self.levels = [
            create_zarr_array(
                store,
                compute_level_shape(shape, level_strides),
                compute_display_chunks(block_shape),
                dtype,
                purpose="working",  # stores every chunk, so a missing chunk is a deleted one
                name=str(level) if len(strides) > 1 else None,
            )
            for level, level_strides in enumerate(strides)
        ]

    def __setitem__(self, region: Sequence[slice], values: np.ndarray) -> None:
        """Write the full-resolution `values` of `region` to every level."""
        start = np.array([axis_slice.start or 0 for axis_slice in region])
        for level, strides in zip(self.levels, self._strides, strict=True):
            level_values = values[tuple(map(slice, -start % strides, values.shape, strides))]
            level_start = -(-start // strides)
            level_stop = level_start + level_values.shape
            level[tuple(map(slice, level_start.tolist(), level_stop.tolist()))] = level_values

    def mark_complete(self) -> None:
        if not self.lifetime.is_temporary:
            self.lifetime.directory.keep()


def compute_pyramid_strides(shape: Sequence[int], ndim: int) -> list[np.ndarray]:
    """Return the stride along each axis for each level. An axis beyond `ndim` holds RGB samples."""
    plane_axes = slice(ndim - 2, ndim)
    strides = [np.ones(len(shape), int)]
    if np.prod(shape[plane_axes]) > MAX_PLANE_PIXELS:
        while max(shape[plane_axes]) / strides[-1].max() > _MAX_CHUNK_SIDE:
            strides.append(strides[-1].copy())
            strides[-1][plane_axes] *= _PYRAMID_FACTOR
    return strides


def compute_level_shape(shape: Sequence[int], strides: np.ndarray) -> tuple[int, ...]:
    """Return the shape of an array of `shape` that is subsampled with `strides`."""
    return tuple((-(-np.array(shape) // strides)).tolist())


def compute_display_chunks(block_shape: Sequence[int]) -> tuple[int, ...]:
    """Return a chunk shape of at most `_MAX_CHUNK_SIDE**2` values, filled from the last axis.

    Leading axes get short chunks, since napari reads and paints one plane at a time.
    """
    chunks: list[int] = []
    for size in reversed(block_shape):
        max_size = max(_MAX_CHUNK_SIDE**2 // int(np.prod(chunks)), 1)
        chunks.insert(0, min(size, _MAX_CHUNK_SIDE, max_size))
    return tuple(chunks)
