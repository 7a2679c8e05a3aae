"""Detects a removed Zarr store, whose absent chunks Zarr would read as the fill value."""

from pathlib import Path
from typing import Any

from napari_gmm._errors import InputError
from napari_gmm._utils.array_origin import find_wrapped_arrays, get_zarr_directory

_METADATA_FILES = ("zarr.json", ".zarray")


class StoreGuard:
    """The directories of the local Zarr arrays behind an input, and their inode numbers."""

    def __init__(self, name: str, array: Any) -> None:
        self._name = name
        directories = filter(None, map(get_zarr_directory, find_wrapped_arrays(array)))
        self._inodes: dict[Path, int | None] = dict.fromkeys(directories)
        self.verify_stores()

    def __getstate__(self) -> dict[str, Any]:
        """Omit the inode numbers, which can differ on another machine's mount."""
        return self.__dict__ | {"_inodes": dict.fromkeys(self._inodes)}

    def verify_stores(self) -> None:
        """Raise InputError if a store was moved, removed or replaced. Call it after a read."""
        for directory, expected in self._inodes.items():
            actual = _get_inode(directory)
            if actual is None or expected not in (None, actual):
                raise InputError(
                    f"The Zarr array {directory} of the {self._name} has been moved, removed or "
                    "replaced since it was opened. Open it again."
                )
            self._inodes[directory] = actual


def _get_inode(directory: Path) -> int | None:
    try:
        has_metadata = any((directory / name).exists() for name in _METADATA_FILES)
        return directory.stat().st_ino if has_metadata else None
    except FileNotFoundError:
        return None
