"""Temporary directories that belong to one process, and are removed even if it is killed.

A process keeps them in one root directory, whose lock it holds. The operating system releases
the lock of a killed process, and that identifies the root as abandoned. A process ID would not:
IDs are reused, and containers or hosts can share a temporary directory.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import locket

_ROOT_PREFIX = "napari-gmm-"
_LOCK_FILE = "owner.lock"
_OWNED_MARKER = "owned"  # created after the lock is acquired, so a new root is never abandoned
_KEEP_SUFFIX = ".keep"


class TemporaryDirectory:
    """A new directory, removed when this object is garbage collected or its process exits.

    A forked child never removes it. With `parent`, it is created directly in that directory,
    where it stays if the process is killed.
    """

    def __init__(self, prefix: str = "", suffix: str = "", parent: Path | None = None) -> None:
        root = _get_root_directory() if parent is None else None
        self.path = Path(tempfile.mkdtemp(suffix, prefix, root.path if root else parent))
        self._root = root
        self._finalizer = _finalize_in_owner(self, _remove_directory, self.path, root)

    def keep(self) -> None:
        """Never remove the directory, even after a kill. Repeated calls have no effect."""
        if self._finalizer.detach() and self._root is not None:
            self._root.kept_names.add(self.path.name)
            with suppress(OSError):  # on a full disk, `kept_names` still protects it at exit
                self.path.with_name(self.path.name + _KEEP_SUFFIX).touch()

    def remove(self) -> None:
        """Remove the directory immediately, unless it is kept."""
        self._finalizer()

    def __deepcopy__(self, memo: dict[int, Any]) -> TemporaryDirectory:
        return self  # a copy of the object that references it must keep it alive too


class _ProcessRootDirectory:
    """The parent of this process's temporary directories, locked while it is referenced."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=_ROOT_PREFIX))
        self.kept_names: set[str] = set()
        lock = locket.lock_file(str(self.path / _LOCK_FILE), timeout=0)
        with suppress(OSError):  # without file locks, the root is never considered abandoned
            lock.acquire()
            (self.path / _OWNED_MARKER).touch()
        _finalize_in_owner(self, _remove_root_directory, self.path, lock, self.kept_names)


_root_directories: weakref.WeakValueDictionary[tuple[int, str], _ProcessRootDirectory] = (
    weakref.WeakValueDictionary()
)


def _get_root_directory() -> _ProcessRootDirectory:
    key = (os.getpid(), tempfile.gettempdir())
    root = _root_directories.get(key)
    if root is None or not root.path.is_dir():
        remove_abandoned_directories()
        root = _ProcessRootDirectory()
        _root_directories[key] = root
    return root


def remove_abandoned_directories() -> None:
    """Remove the temporary directories of killed processes, except those marked as kept."""
    for marker in Path(tempfile.gettempdir()).glob(f"{_ROOT_PREFIX}*/{_OWNED_MARKER}"):
        lock_path = marker.with_name(_LOCK_FILE)
        with suppress(OSError, locket.LockError):
            if lock_path.is_file() and not (marker.parent.is_symlink() or lock_path.is_symlink()):
                lock = locket.lock_file(str(lock_path), timeout=0)
                lock.acquire()
                _remove_root_directory(marker.parent, lock, set())


def _finalize_in_owner(
    owner: object, callback: Callable[..., object], *arguments: Any
) -> weakref.finalize:
    """Register `callback` as `weakref.finalize` does, but skip it in a forked child."""
    owner_pid = os.getpid()
    return weakref.finalize(owner, lambda: os.getpid() == owner_pid and callback(*arguments))


def _remove_directory(path: Path, root: _ProcessRootDirectory | None) -> None:
    """Remove `path`. `root` is a parameter so that the finalizer keeps it alive."""
    shutil.rmtree(path, ignore_errors=True)


def _remove_root_directory(path: Path, lock: Any, kept_names: set[str]) -> None:
    with suppress(locket.LockError, RuntimeError):  # it was never acquired
        lock.release()
    kept_names = kept_names | {marker.stem for marker in path.glob(f"*{_KEEP_SUFFIX}")}
    for directory in path.glob("*/"):
        if directory.name not in kept_names:
            shutil.rmtree(directory, ignore_errors=True)
    with suppress(OSError):
        (path / _OWNED_MARKER).unlink(missing_ok=True)
        (path / _LOCK_FILE).unlink()
        path.rmdir()  # fails if it contains a kept directory
