"""A separable Gaussian blur that treats excluded (NaN) pixels like pixels outside the frame.

`scipy.ndimage.gaussian_filter` propagates NaN and is several times slower.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

import numpy as np

from napari_gmm._core.kernel import kernel_helper, leaf_kernel

_MIN_SIGMA = 0.3  # the side taps of a smaller sigma are below 0.4%
_ZERO_TAP = np.zeros(1, np.float32)


def compute_blur_radius(sigma: float, spacing: Sequence[float]) -> tuple[int, ...]:
    """Return the filter radius in pixels for each axis."""
    return tuple(len(compute_side_taps(sigma / axis_spacing)) for axis_spacing in spacing)


@lru_cache(maxsize=256)
def compute_side_taps(sigma: float) -> np.ndarray:
    """Return the filter weights at distances 1, 2, ..., truncated near 3 * `sigma`."""
    if sigma < _MIN_SIGMA:
        return np.empty(0, np.float32)
    taps = np.exp(-0.5 * (np.arange(1, int(3 * sigma + 0.25) + 1) / sigma) ** 2)
    return (taps / (1 + 2 * taps.sum())).astype(np.float32)


@kernel_helper
def _zero_if_nan(difference: np.float32) -> np.float32:
    return difference if difference == difference else np.float32(0)


@leaf_kernel
def _blur_planes(
    values: np.ndarray,
    y_taps: np.ndarray,
    x_taps: np.ndarray,
    buffers: np.ndarray,
    out: np.ndarray,
) -> None:
    """Blur each row of (Z, Y, X) `values` along Y and then X, while it is in the L1 cache.

    `buffers` is three rows of NaN, each with `len(x_taps)` more elements on both ends.
    """
    depth, height, width = values.shape
    y_radius = len(y_taps)
    x_radius = len(x_taps)
    padded_row = buffers[2]
    interior = padded_row[x_radius : x_radius + width]
    for z in range(depth):
        for y in range(height):
            sums = center = values[z, y]
            for step in range(1, y_radius + x_radius + 1):
                if step <= y_radius:
                    before = values[z, y - step if y >= step else y]
                    after = values[z, y + step if y + step < height else y]
                    tap = y_taps[step - 1]
                else:
                    center = interior
                    before = padded_row[x_radius - (step - y_radius) :]
                    after = padded_row[x_radius + (step - y_radius) :]
                    tap = x_taps[step - y_radius - 1]
                # The buffers alternate because an in-place update would not vectorize.
                row = interior if step == y_radius else buffers[step & 1]
                row = out[z, y] if step == y_radius + x_radius else row
                for x in range(width):
                    backward = _zero_if_nan(before[x] - center[x])
                    forward = _zero_if_nan(after[x] - center[x])
                    row[x] = sums[x] + tap * (backward + forward)
                sums = row


def _blur_last_axes(values: np.ndarray, y_taps: np.ndarray, x_taps: np.ndarray) -> np.ndarray:
    """Return 3D `values` blurred along the last two axes."""
    y_taps = y_taps[: values.shape[1] - 1]
    x_taps = x_taps[: values.shape[2] - 1]
    if not len(y_taps) + len(x_taps):
        return values
    if not len(y_taps):  # the kernel fills its padded row in the steps along Y
        y_taps = _ZERO_TAP
    out = np.empty(values.shape, np.float32)
    buffers = np.full((3, values.shape[2] + 2 * len(x_taps)), np.nan, np.float32)
    _blur_planes(values, y_taps, x_taps, buffers, out)
    return out


@lru_cache(maxsize=256)
def compute_axis_taps(sigma: float, spacing: tuple[float, ...]) -> tuple[np.ndarray, ...]:
    """Return the side taps for each axis, with `sigma` in pixels of the finest axis."""
    return tuple(compute_side_taps(sigma / axis_spacing) for axis_spacing in spacing)


def blur_block(values: np.ndarray, taps: tuple[np.ndarray, ...]) -> np.ndarray:
    """Blur the first three axes of a float32 array, each with the side taps `taps[axis]`.

    A missing neighbour takes the pixel's value.
    """
    shape = values.shape
    if not values.size:
        return values
    is_interleaved = prod(shape[3:]) > 1
    for axis in range(3 if is_interleaved else 1):
        if shape[axis] > 1:
            columns = values.reshape(prod(shape[:axis]), shape[axis], -1)
            values = _blur_last_axes(columns, taps[axis], _ZERO_TAP[:0])
    if not is_interleaved:
        values = _blur_last_axes(values.reshape(shape[:3]), taps[1], taps[2])
    return values.reshape(shape)


def apply_blur(values: np.ndarray, sigma: float, spacing: Sequence[float]) -> np.ndarray:
    """Blur a contiguous float32 (Z, Y, X, ...) array, with `sigma` in pixels of the finest axis."""
    return blur_block(values, compute_axis_taps(sigma, tuple(spacing)))
