"""Small numerical kernels that other kernels call without acquiring the GIL."""

import numpy as np

from napari_gmm._core.kernel import kernel_helper, leaf_kernel

F32 = np.float32


@kernel_helper
def select_min[Real: (float, np.float32)](value: Real, bound: Real) -> Real:
    """Return the minimum, or `bound` if either is NaN. Unlike `min`, one SIMD instruction."""
    return value if value < bound else bound


@kernel_helper
def select_max[Real: (float, np.float32)](value: Real, bound: Real) -> Real:
    """Return the maximum, or `bound` if either is NaN. Unlike `max`, one SIMD instruction."""
    return value if value > bound else bound


@leaf_kernel
def clip_in_place(values: np.ndarray, low: float, high: float) -> None:
    """Clip flat float32 `values` to [`low`, `high`], preserving NaN."""
    min_value = F32(low)
    max_value = F32(high)
    for i in range(len(values)):
        values[i] = select_min(max_value, select_max(min_value, values[i]))


@kernel_helper
def approximate_exp_negative(x: np.float32) -> np.float32:
    """Return exp(-x) for x >= 0, to 1e-5. Unlike np.exp, it vectorizes and avoids denormals."""
    t = (x if x < F32(32) else F32(32)) * F32(-1 / 32)
    p = F32(1) + t * (F32(1) + t * (F32(1 / 2) + t * (F32(1 / 6) + t * F32(1 / 24))))
    p *= p
    p *= p
    p *= p
    p *= p
    return p * p


@kernel_helper
def approximate_tanh(x: np.float32) -> np.float32:
    """Return tanh(x) to 1e-5, as a minimax rational function on [-6, 6]. It preserves NaN."""
    x = select_min(F32(6), select_max(F32(-6), x))
    square = x * x
    fourth = square * square
    numerator = F32(0.99997116) + F32(0.11447235) * square + F32(1.4955273e-3) * fourth
    high_terms = (F32(1.7487256e-2) + F32(5.5184336e-5) * square) * fourth
    return x * numerator / (F32(1) + F32(0.44771372) * square + high_terms)
