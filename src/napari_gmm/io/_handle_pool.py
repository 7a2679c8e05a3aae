"""Reuses open files between reads.

Opening a container parses an index of all its planes, so opening it for each plane would take
quadratic time. Handles are closed after a few seconds, since Windows cannot move an open file.
"""

import atexit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Lock, Timer
from time import monotonic
from typing import Any

MAX_IDLE_HANDLES = 16
HANDLE_LIFETIME_S = 10.0


@dataclass(frozen=True, eq=False)
class _PoolEntry:
    key: tuple[object, ...]
    handle: Any
    expiry_time: float


_idle_entries: list[_PoolEntry] = []
_lock = Lock()
_timer: Timer | None = None


@contextmanager
def acquire_handle(
    open_file: Callable[[Path], Any], path: Path, signature: tuple[int, ...]
) -> Iterator[Any]:
    """Yield `open_file(path)`, which has `close()`, for the exclusive use of this thread.

    A handle is reused only for the same file `signature`.
    """
    key = (open_file, path, signature)
    with _lock:
        entry = next((entry for entry in _idle_entries if entry.key == key), None)
        if entry is not None:
            _idle_entries.remove(entry)
    entry = entry or _PoolEntry(key, open_file(path), monotonic() + HANDLE_LIFETIME_S)
    try:
        yield entry.handle
    finally:
        _release_entry(entry)


def _release_entry(entry: _PoolEntry) -> None:
    global _timer
    if monotonic() > entry.expiry_time:  # also releases the resident pages of a memory map
        entry.handle.close()
        return
    with _lock:
        _idle_entries.append(entry)
        if len(_idle_entries) > MAX_IDLE_HANDLES:
            _idle_entries.pop(0).handle.close()
        if _timer is None:
            _timer = Timer(HANDLE_LIFETIME_S, close_idle_handles)
            _timer.daemon = True
            _timer.start()


@atexit.register
def close_idle_handles() -> None:
    global _timer
    with _lock:
        if _timer is not None:
            _timer.cancel()
        _timer = None
        while _idle_entries:
            _idle_entries.pop().handle.close()
