"""Estimates how much of a two-class background multiplies, from the contrast of the objects.

The background alone cannot tell illumination from haze. Illumination also scales the objects'
contrast, by ``gain = 1 + slope * shift``.
"""

import numpy as np
from scipy.special import softmax

from napari_gmm._core.bias_field import interpolate_grid
from napari_gmm._core.model_selection.node_grid import create_node_grid
from napari_gmm._core.normalized_sample import NormalizedSample
from napari_gmm._core.numerics import F32

_MIN_GAIN = 0.1
_SLOPE_COUNT = 24
_GAIN_PRIOR_STD = 0.3  # of the gain's standard deviation over the frame
_ADDITIVE_PRIOR_ODDS = 2  # of the slope 0, against all other slopes of an unknown camera offset
_MULTIPLICATIVE_PRIOR_ODDS = 12  # of no camera offset, likewise
_MIN_CONTRAST_VARIANCE = 0.07**2  # objects vary together over large regions


def estimate_gain_slope(
    shift: np.ndarray,
    contrast: np.ndarray,
    sample: NormalizedSample,
    block_size: float,
    background_level: float = 0.0,
) -> float:
    """Return the posterior mean of the slope.

    Parameters
    ----------
    shift : ndarray of shape (z, y, x)
        The background at its nodes, with a mean of 0.
    contrast : ndarray of shape (frames, points)
        The distance of each object point from the background, and 0 at other points.
    sample : NormalizedSample
        The sample of those points.
    block_size : float
        The side, in pixels, of regions whose objects count as independent.
    background_level : float
        The distance of the mean background from the intensity 0, if that is known. Purely
        multiplicative shading has its reciprocal as the slope.
    """
    blocks = create_node_grid(sample.geometry, sample.gradient.shape[1:], block_size)
    point_shifts = interpolate_grid(shift, *sample.coordinates).ravel()
    is_object = (contrast > 0).astype(F32)
    counts = blocks.sum_points(is_object)
    has_objects = counts > 0
    shift_std = float(point_shifts.std())
    if not has_objects.any() or not shift_std or not shift.min() < 0:
        return 0.0
    counts = counts[has_objects]
    block_shifts = blocks.sum_points(point_shifts * is_object)[has_objects] / counts
    log_contrasts = np.log(blocks.sum_points(contrast)[has_objects] / counts)
    weights = counts / (counts + counts.mean())
    max_slope = (1 - _MIN_GAIN) / -float(shift.min())
    slopes = np.linspace(0, min(max_slope, 2 * _GAIN_PRIOR_STD / shift_std), _SLOPE_COUNT)
    priors = np.append(_ADDITIVE_PRIOR_ODDS, np.full(_SLOPE_COUNT - 1, 1 / _SLOPE_COUNT))
    if background_level * max_slope > 1:
        slopes = np.append(slopes, 1 / background_level)
        priors = np.append(priors, _MULTIPLICATIVE_PRIOR_ODDS)
    residuals = log_contrasts - np.log1p(np.outer(slopes, block_shifts))
    residuals -= (residuals @ weights / weights.sum())[:, None]
    variances = np.square(residuals) @ weights / weights.sum() + _MIN_CONTRAST_VARIANCE
    log_priors = np.log(priors) - np.square(slopes * shift_std / _GAIN_PRIOR_STD) / 2
    return float(softmax(log_priors - weights.sum() / 2 * np.log(variances)) @ slopes)
