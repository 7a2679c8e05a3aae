"""Maps a function over items in threads. Kernels release the GIL, so they run in parallel."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache

# `map_in_threads` calls this before each item. It raises if the caller's run has been cancelled.
cancel_check: ContextVar[Callable[[], None]] = ContextVar("cancel_check", default=lambda: None)


def get_available_thread_count() -> int:
    """Return the number of cores that this process may use."""
    return os.process_cpu_count() or 1


# Subtiles do not go through dask: on 16 trivial tasks and 2 threads, `dask.threaded.get` costs
# 1.0 ms a call and `map_in_threads` 0.014 ms, and each frame makes several such calls.
@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    """Return the shared pool. Starting a thread costs as much as processing a small frame."""
    return ThreadPoolExecutor(max(get_available_thread_count() - 1, 1), "napari-gmm")


# A forked child inherits the pool but not its threads, so nothing would drain its work queue.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_thread_pool.cache_clear)


def map_in_threads[Item, Value](
    function: Callable[[Item], Value], items: Sequence[Item], threads: int
) -> list[Value]:
    """Return `function(item)` for all `items`, in order, computed on at most `threads` threads.

    If a call or `cancel_check` raises, no further item starts, and the running calls finish first.
    """
    check_cancelled = cancel_check.get()  # the pool's threads do not inherit this context

    def process_item(item: Item) -> Value:
        check_cancelled()
        return function(item)

    if threads < 2 or len(items) < 2:
        return list(map(process_item, items))
    pending = deque(enumerate(items))
    results: dict[int, Value] = {}

    def process_pending_items() -> None:
        try:
            while True:
                try:
                    index, item = pending.popleft()
                except IndexError:
                    return
                results[index] = process_item(item)
        finally:
            pending.clear()

    # The calling thread processes items too, and never waits for a worker thread to start, so a
    # saturated pool cannot block it.
    worker_count = min(threads, len(items)) - 1
    futures = [_get_thread_pool().submit(process_pending_items) for _ in range(worker_count)]
    try:
        process_pending_items()
    finally:
        worker_errors = [future.exception() for future in futures if not future.cancel()]
    for error in worker_errors:
        if error is not None:
            raise error
    return [results[index] for index in range(len(items))]
