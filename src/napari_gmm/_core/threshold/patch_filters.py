"""Filters for interleaved (Z, Y, X, N) patches."""

from collections.abc import Sequence
from math import ceil, sqrt

import numpy as np

from napari_gmm._core.blur import apply_blur, compute_blur_radius
from napari_gmm._core.kernel import leaf_kernel
from napari_gmm._core.numerics import select_max, select_min

_SEGMENT_SIZE = 512  # pixels that are filtered together, in the CPU cache
_MAX_PASS_VARIANCE = 2.0  # one wider pass leaves several times more noise at the borders


def _get_pass_sigmas(scale: float) -> list[float]:
    pass_count = max(ceil(scale**2 / _MAX_PASS_VARIANCE), 1)
    return [scale / sqrt(pass_count)] * pass_count


def apply_edge_blur(values: np.ndarray, scale: float, spacing: tuple[float, ...]) -> np.ndarray:
    """Apply the blur of sigma `scale` that precedes edge detection."""
    for sigma in _get_pass_sigmas(scale):
        values = apply_blur(values, sigma, spacing)
    return values


def compute_edge_blur_radius(scale: float, spacing: Sequence[float]) -> list[int]:
    """Return the radius of `apply_edge_blur` for each axis."""
    radii = [compute_blur_radius(sigma, spacing) for sigma in _get_pass_sigmas(scale)]
    return np.sum(radii, axis=0).tolist()


@leaf_kernel
def _compute_speckle_heights(
    values: np.ndarray,
    offsets: np.ndarray,
    largest: np.ndarray,
    buffer: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill the interior of flat `out`, which is zero on entry. See `clip_speckles`."""
    lowest = np.float32(-np.inf)
    for start in range(offsets[-1], len(values) - offsets[-1], _SEGMENT_SIZE):
        count = min(_SEGMENT_SIZE, len(values) - offsets[-1] - start)
        for sign in (np.float32(1), np.float32(-1)):
            for i in range(count):
                largest[0, i] = lowest
                largest[1, i] = lowest
            for offset in offsets[len(offsets) // 2 :]:
                before = values[start - offset :]
                after = values[start + offset :]
                firsts = largest[0]
                seconds = largest[1]
                new_firsts = buffer[0]
                new_seconds = buffer[1]
                for i in range(count):
                    a = select_max(sign * before[i], lowest)  # not NaN
                    b = select_max(sign * after[i], lowest)
                    high = select_max(a, b)
                    second = select_max(select_min(a, b), seconds[i])
                    new_seconds[i] = select_max(select_min(high, firsts[i]), second)
                    new_firsts[i] = select_max(high, firsts[i])
                largest, buffer = buffer, largest
            bounds = largest[1 if len(offsets) > 2 else 0]
            center = values[start:]
            target = out[start:]
            for i in range(count):
                height = sign * center[i] - bounds[i]
                target[i] += sign * select_max(height + (height - height), np.float32(0))  # finite


def clip_speckles(
    values: np.ndarray, neighbor_offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `values` with the heights of speckles clipped to 1, and those signed heights.

    A pixel's height is its distance beyond its second largest or smallest neighbour (in 1D, beyond
    both). Single outliers and pairs are thus speckles, and lines that are one pixel wide are not.
    """
    heights = np.zeros_like(values)
    # Two buffers alternate: an in-place update compiles to masked stores, which are slow.
    largest, buffer = np.empty((2, 2, _SEGMENT_SIZE), np.float32)
    _compute_speckle_heights(values.ravel(), neighbor_offsets, largest, buffer, heights.ravel())
    clipped_heights = heights.clip(-1, 1)
    return values - (heights - clipped_heights), clipped_heights
