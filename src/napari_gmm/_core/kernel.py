"""The numba decorators for all per-pixel loops, and the array types that they accept."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, cast

import numba
import numpy as np
from numba.extending import register_jitable

from napari_gmm._core.kernel_cache import KernelCache

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}
_KERNEL_DTYPES = tuple(np.dtype(name) for name in ("uint8", "uint16", "float32", "float64"))

# Freeing a 16 MiB allocation raises glibc's dynamic mmap threshold. Otherwise each subtile's
# buffers are returned to the OS, and the page faults add a third to the run time. The pages of
# this allocation are never touched.
np.empty(2**24, np.uint8)


def _create_dispatcher(function: Callable[..., Any], can_allocate: bool) -> Any:
    # Never parallel=True: under numba's workqueue layer it aborts a threaded process.
    options: dict[str, Any] = _OPTIONS | {"nogil": True, "_nrt": can_allocate}
    dispatcher: Any = numba.njit(**options)(function)
    with suppress(RuntimeError):  # no cache directory is writable
        dispatcher._cache = KernelCache(function, can_allocate)
    return dispatcher


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` without fastmath, so that results depend on neither tiling nor cache."""
    return cast(Function, _create_dispatcher(function, can_allocate=True))


def leaf_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a `kernel` that neither allocates nor returns arrays, and calls only helpers.

    Its array views need no atomic reference counts, and it loads faster from the cache.
    """
    return cast(Function, _create_dispatcher(function, can_allocate=False))


def kernel_helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Let kernels call `function`. It is compiled into them, without a wrapper for Python."""
    return register_jitable(**_OPTIONS)(function)


@cache
def _get_kernel_dtype(dtype: np.dtype) -> np.dtype:
    for kernel_dtype in _KERNEL_DTYPES:
        if np.can_cast(dtype, kernel_dtype):
            return kernel_dtype
    return _KERNEL_DTYPES[-1]


def as_kernel_input(pixels: np.ndarray) -> np.ndarray:
    """Return `pixels` as a contiguous, read-only array of one of four dtypes.

    This limits the number of signatures that numba compiles.
    """
    view = np.ascontiguousarray(pixels, _get_kernel_dtype(pixels.dtype)).view()
    view.flags.writeable = False
    return view
