"""The maximum filter of float32 (Z, Y, X) blocks, several times faster than SciPy's."""

from math import prod

import numpy as np

from napari_gmm._core.kernel import leaf_kernel
from napari_gmm._core.numerics import F32, select_max
from napari_gmm._core.tile import Index


@leaf_kernel
def _copy_replacing_nan(values: np.ndarray, out: np.ndarray) -> None:
    """Copy (Z, Y, X) `values` into the first corner of `out`, with -inf for NaN."""
    for z in range(values.shape[0]):
        for y in range(values.shape[1]):
            row = values[z, y]
            padded_row = out[z, y]
            for x in range(len(row)):
                padded_row[x] = select_max(row[x], F32(-np.inf))


@leaf_kernel
def _compute_max_of_three(a: np.ndarray, b: np.ndarray, c: np.ndarray, out: np.ndarray) -> None:
    for x in range(len(out)):
        out[x] = select_max(select_max(a[x], b[x]), c[x])


def apply_maximum_filter(values: np.ndarray, radius: Index) -> np.ndarray:
    """Return the maximum within `radius` on each axis, ignoring NaN.

    The returned array is larger than `values`; only `[:depth, :height, :width]` is valid.
    """
    # In a padded, flat copy every neighbour is at a fixed offset, so each pass is a single loop.
    shape = tuple(size + 2 * margin for size, margin in zip(values.shape, radius, strict=True))
    strides = (shape[1] * shape[2], shape[2], 1)
    size = prod(shape)
    start = radius[0] * strides[0] + radius[1] * strides[1] + radius[2]
    flat = np.full(start + size, -np.inf, F32)
    buffer = np.empty_like(flat)
    _copy_replacing_nan(values, flat[start:].reshape(shape))
    for axis_radius, stride in zip(radius, strides, strict=True):
        window_size = 1
        while window_size <= 2 * axis_radius:
            step = min(window_size, (2 * axis_radius + 1 - window_size) // 2)
            offset = step * stride
            size -= 2 * offset
            _compute_max_of_three(flat, flat[offset:], flat[2 * offset :], buffer[:size])
            flat, buffer = buffer, flat
            window_size += 2 * step
    return flat[: prod(shape)].reshape(shape)
