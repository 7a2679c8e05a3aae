"""Runs BLAS on one thread, because its rounding depends on the thread count.

Worker processes have another count than their parent, and must compute the same fit.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock

lazy from threadpoolctl import ThreadpoolController

_lock = Lock()
_limit = ExitStack()
_user_count = 0


@cache
def _get_controller() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit the process to one BLAS thread, until the last concurrent user exits."""
    global _user_count
    with _lock:
        if not _user_count:
            _limit.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _user_count += 1
    try:
        yield
    finally:
        with _lock:
            _user_count -= 1
            if not _user_count:
                _limit.close()
