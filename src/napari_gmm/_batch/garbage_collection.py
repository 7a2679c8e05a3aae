"""Tunes the garbage collector of the processes that this package owns."""

import atexit
import gc

_ALLOCATION_THRESHOLD = 50_000


def reduce_garbage_collection() -> None:
    """Collect less often, and not at exit. Traversing numba's objects takes about 1 s per run."""
    gc.set_threshold(_ALLOCATION_THRESHOLD)
    atexit.register(gc.freeze)
