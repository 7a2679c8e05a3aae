"""Renames that retry after a transient `PermissionError`, write errors, and path signatures."""

import errno
import hashlib
import os
import re
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from napari_gmm._errors import InputError, ResourceError

# Virus scanners, indexers and synchronization clients open a new file briefly.
_RETRY_DELAYS_S = (0.01, 0.03, 0.1, 0.3, 0.6)
_RESOURCE_ERROR_NUMBERS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM)
# `ndarray.tofile`, which tifffile calls, reports a full disk without an errno.
_SHORT_WRITE = re.compile(r"\d+ requested and \d+ written")


def make_write_error(path: Path, error: OSError) -> InputError:
    """Return the error for a failed write: `ResourceError` if disk space or memory ran out."""
    is_resource_error = error.errno in _RESOURCE_ERROR_NUMBERS or _SHORT_WRITE.search(str(error))
    error_class = ResourceError if is_resource_error else InputError
    return error_class(
        f"Cannot write {path}: {error.strerror or error}. Choose an existing, writable directory "
        "with enough free space, and run again."
    )


def retry_on_permission_error[T](operation: Callable[..., T], *arguments: object) -> T:
    """Call `operation(*arguments)`, and retry for about 1 s while it raises `PermissionError`."""
    for delay in _RETRY_DELAYS_S:
        with suppress(PermissionError):
            return operation(*arguments)
        time.sleep(delay)
    return operation(*arguments)


def replace_path(source: Path, destination: Path) -> None:
    """Rename atomically, replacing a file at `destination`."""
    retry_on_permission_error(source.replace, destination)


def rename_exclusively(source: Path, destination: Path) -> None:
    """Rename atomically, or raise `FileExistsError` if `destination` exists."""
    retry_on_permission_error(_rename_exclusively, source, destination)


def _rename_exclusively(source: Path, destination: Path) -> None:
    try:
        os.link(source, destination, follow_symlinks=False)
    except OSError, NotImplementedError:
        # Directories have no hard links, nor do FAT and some network shares.
        if os.path.lexists(destination):
            raise FileExistsError(errno.EEXIST, "File exists", str(destination)) from None
        source.replace(destination)
    else:
        with suppress(PermissionError):  # `destination` is complete regardless
            retry_on_permission_error(source.unlink)


def is_system_file(name: str) -> bool:
    """Return whether `name` is that of a metadata file that a file manager creates."""
    return name.startswith("._") or name.lower() in (".ds_store", "desktop.ini", "thumbs.db")


def compute_path_signature(path: Path) -> str | None:
    """Return a string that changes with a file, or any file in a directory; None if it is absent.

    It depends only on sizes and mtimes, so that it identifies an output across renames. The
    signature of an input (`io._lazy_arrays.get_file_signature`) must detect a replacement instead,
    so it includes the inode number and ctime, which a rename can change.
    """
    try:
        status = path.lstat()
    except FileNotFoundError, NotADirectoryError:
        return None
    if not stat.S_ISDIR(status.st_mode):
        return f"{status.st_size}:{status.st_mtime_ns}"
    children = sorted(child for child in path.iterdir() if not is_system_file(child.name))
    signatures = [(child.name, compute_path_signature(child)) for child in children]
    return hashlib.sha256(ascii(signatures).encode()).hexdigest()
