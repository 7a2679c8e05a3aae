"""Robust statistics for the selection."""

import numpy as np

_SUBSAMPLE_SIZE = 6000
_TRIMMED_FRACTION = 0.2  # at each end


def estimate_quantile(values: np.ndarray, quantile: float) -> float:
    """Return the approximate `quantile` of the values that are not NaN, or 0 if there are none."""
    flat_values = values.ravel()
    for stride in (flat_values.size // _SUBSAMPLE_SIZE | 1, 1):
        subsample = flat_values[::stride].copy()
        count = int(np.count_nonzero(subsample < np.inf))
        if count >= _SUBSAMPLE_SIZE // 16:
            break
    if not count:
        return 0.0
    subsample.partition(rank := int(quantile * (count - 1) + 0.5))  # NaN sorts last
    return float(subsample[rank])


def compute_trimmed_mean(values: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the mean of the central part of a distribution: robust, yet continuous."""
    order = values.argsort()
    cumulative = probabilities[order].cumsum().clip(_TRIMMED_FRACTION, 1 - _TRIMMED_FRACTION)
    weights = np.diff(cumulative, prepend=_TRIMMED_FRACTION)
    return float(np.clip(weights @ values[order] / weights.sum(), *values[order[[0, -1]]]))
