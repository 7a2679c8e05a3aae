"""Gaussian-mixture parameter estimation (GMPE) from the tails of a histogram.

The unit is the bin: bin z holds the values within 0.5 of z. A mixture is a (2, 3) array whose rows
are the darker and the brighter class, and whose columns are the weight P, the mean mu and the
standard deviation sigma. docs/threshold.md has the equations.
"""

from math import log, sqrt

import numpy as np

from napari_gmm._core.kernel import kernel_helper, leaf_kernel
from napari_gmm._core.numerics import select_max, select_min

TAIL_STEPS = 20
_MAX_ITERATIONS = 50
_TOLERANCE = 0.01  # in bins
_BIN_VARIANCE = 1 / 12  # of a uniform distribution over one bin; the minimum class variance


def compute_minimum_error_threshold(mixture: np.ndarray) -> float:
    """Return the threshold between the means that minimizes the classification error.

    It is the root of A*T^2 + B*T + C at which the weighted densities are equal, with T measured
    from mu_1. If one class is more likely everywhere between the means, it is the other's mean.
    """
    (weight1, mean1, std1), (weight2, mean2, std2) = mixture.tolist()
    gap = mean2 - mean1
    a = std1**2 - std2**2
    b = -2 * gap * std1**2
    c = std1**2 * gap**2 + 2 * std1**2 * std2**2 * log(std2 * weight1 / (std1 * weight2))
    if gap <= 0 or c <= 0:
        return mean1
    if a * gap**2 + b * gap + c >= 0:
        return mean2
    return mean1 + 2 * c / (sqrt(max(b**2 - 4 * a * c, 0)) - b)  # also valid for A = 0


@kernel_helper
def _interpolate_count(counts: np.ndarray, position: float) -> float:
    """Return the count at a fractional bin `position`, or 0 outside the histogram."""
    if not 0 <= position <= len(counts) - 1:
        return 0.0
    lower = np.intp(position)
    upper = lower + (position > lower)
    return counts[lower] + (position - lower) * (counts[upper] - counts[lower])


@leaf_kernel
def _sum_class_moments(
    counts: np.ndarray, threshold: float, means: np.ndarray, out: np.ndarray
) -> None:
    """Add to (2, 3) `out` the sums of 1, z and z^2 over each class.

    Both classes extend past the threshold by their outer tails, mirrored about `means`:
    class 1 = l - L_2 + R_1, and class 2 = r - R_1 + L_2. NaN `means` give no tails.
    """
    for z in range(len(counts)):
        left = counts[z] * select_min(select_max(threshold + 0.5 - z, 0.0), 1.0)
        right_tail = select_min(_interpolate_count(counts, 2 * means[0] - z), counts[z] - left)
        left_tail = select_min(_interpolate_count(counts, 2 * means[1] - z), left)
        for index in range(2):
            count = counts[z] - left if index else left
            count += left_tail - right_tail if index else right_tail - left_tail
            out[index, 0] += count
            out[index, 1] += count * z
            out[index, 2] += count * z * z


def _estimate_classes(counts: np.ndarray, threshold: float, tail_steps: int) -> np.ndarray | None:
    """Return the mixture for one `threshold`, or None if one side of it is empty.

    Each tail step mirrors the tails about the means of the previous one.
    """
    means = [np.nan, np.nan]
    rows = None
    for _ in range(tail_steps + 1):
        sums = np.zeros((2, 3))
        _sum_class_moments(counts, threshold, np.array(means), sums)
        moments = sums.tolist()
        sizes = [row[0] for row in moments]
        if min(sizes) <= 1e-9 * sum(sizes):
            break
        previous_means = means
        means = [total / size for size, total, _ in moments]
        if means[0] >= means[1]:
            break
        rows = [
            (size / sum(sizes), mean, sqrt(max(squares / size - mean**2, _BIN_VARIANCE)))
            for (size, _, squares), mean in zip(moments, means, strict=True)
        ]
        if abs(means[0] - previous_means[0]) + abs(means[1] - previous_means[1]) < _TOLERANCE:
            break
    return None if rows is None else np.array(rows)


def estimate_mixture(counts: np.ndarray, tail_steps: int) -> tuple[np.ndarray, float] | None:
    """Return the mixture and its threshold, or None if fewer than two bins are occupied.

    The published algorithm has `tail_steps` = 1.
    """
    if np.count_nonzero(counts) < 2:
        return None
    counts = np.ascontiguousarray(counts, float)
    threshold = float(counts @ np.arange(len(counts)) / counts.sum())
    estimate = None
    step_size = 1.0
    previous_change = 0.0
    for _ in range(_MAX_ITERATIONS):
        if (mixture := _estimate_classes(counts, threshold, tail_steps)) is None:
            break
        estimate = mixture, compute_minimum_error_threshold(mixture)
        change = estimate[1] - threshold
        if abs(change) * step_size < _TOLERANCE:
            break
        if change * previous_change < 0:  # damps an oscillation
            step_size /= 2
        threshold += step_size * change
        previous_change = change
    return estimate
