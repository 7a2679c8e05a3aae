"""Detects whether a cluster worker shares a directory with the client."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4


@dataclass(frozen=True)
class DirectoryProbe:
    """A file with a random name. Another machine can have an unrelated directory at that path."""

    path: Path

    def is_shared(self) -> bool:
        """Return whether this process can write to the directory, as the probe's owner."""
        try:
            owner_uid = self.path.stat().st_uid
        except OSError:
            return False
        is_same_user = not hasattr(os, "getuid") or owner_uid == os.getuid()
        return is_same_user and os.access(self.path.parent, os.W_OK)


@contextmanager
def create_probe(directory: Path) -> Iterator[DirectoryProbe]:
    """Yield a probe of `directory`, which is valid until the context exits."""
    path = directory.resolve() / f".probe-{uuid4().hex[:16]}"
    path.touch()
    try:
        yield DirectoryProbe(path)
    finally:
        path.unlink(missing_ok=True)
