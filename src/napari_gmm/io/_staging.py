"""File operations for outputs that are built in a hidden staging directory and then renamed."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import locket

from napari_gmm._errors import InputError
from napari_gmm._utils.filesystem import make_write_error, replace_path, retry_on_permission_error
from napari_gmm.io._formats import is_zarr_store


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Translate an `OSError` into `ResourceError` for a full disk, and otherwise `InputError`."""
    try:
        yield
    except OSError as error:
        raise make_write_error(path, error) from error


@contextmanager
def hold_write_lock(lock_file: Path, path: Path) -> Iterator[None]:
    """Exclude other runs from writing `path`. A killed process releases the lock too."""
    lock = locket.lock_file(str(lock_file.resolve()), timeout=0)
    try:
        lock.acquire()
    except locket.LockError:
        raise InputError(
            f"Another run is writing to {path}. Wait for it to finish, or choose another path."
        ) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def hold_temporary_lock(lock_file: Path, path: Path) -> Iterator[None]:
    """As `hold_write_lock`, but remove `lock_file` afterwards unless another run held it."""
    is_acquired = False
    try:
        with hold_write_lock(lock_file, path):
            is_acquired = True
            yield
    finally:
        if is_acquired:
            with suppress(OSError):
                remove_path(lock_file)


def hash_name(path: Path) -> str:
    """Return an 8-character hash of the name of `path`. Windows limits a path to 260 characters."""
    return hashlib.sha256(os.fsencode(os.path.normcase(path.name))).hexdigest()[:8]


def check_overwrite_allowed(path: Path, overwrite: bool) -> None:
    """Raise `InputError` if `path` exists without `overwrite`, or is a non-Zarr directory.

    With `overwrite`, an empty directory is allowed.
    """
    if path.is_dir() and not is_zarr_store(path) and any(path.iterdir()):
        raise InputError(
            f"{path} is a folder with other files in it, not a Zarr store. Choose another path."
        )
    if path.exists(follow_symlinks=False) and not overwrite:
        raise InputError(f"{path} already exists. Choose another path, or pass overwrite=True.")


def has_path_overlap(first: Path, second: Path) -> bool:
    """Return whether both paths refer to the same file, or one is inside the other."""
    if first.exists() and second.exists() and first.samefile(second):
        return True
    first = first.resolve()
    second = second.resolve()
    return first.is_relative_to(second) or second.is_relative_to(first)


def replace_atomically(staged_path: Path, destination: Path) -> None:
    """Rename `staged_path` to `destination`, which is therefore never partially written.

    A rename cannot replace a directory, nor put one over a file. In those cases, the existing
    `destination` is first renamed to a backup.
    """
    backup_path = staged_path.with_name(f"{hash_name(staged_path)}.replaced")
    needs_backup = destination.is_dir() or (staged_path.is_dir() and destination.exists())
    if needs_backup:
        remove_path(backup_path)
        replace_path(destination, backup_path)
    try:
        replace_path(staged_path, destination)
    except BaseException:
        if needs_backup and not destination.exists(follow_symlinks=False):
            replace_path(backup_path, destination)
        raise
    remove_path(backup_path)


def remove_path(path: Path) -> None:
    """Remove a file, symbolic link or directory tree, if it exists."""
    if path.is_dir() and not path.is_symlink():
        retry_on_permission_error(shutil.rmtree, path)
    else:
        retry_on_permission_error(lambda: path.unlink(missing_ok=True))
