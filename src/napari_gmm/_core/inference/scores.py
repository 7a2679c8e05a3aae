"""Per-pixel class scores: the log-odds of each class against the darkest class.

Scores are (K - 1, Z, Y, X) float32, with NaN where a pixel is excluded.
"""

from collections.abc import Callable

import numpy as np

from napari_gmm._core.frame_fit import FrameFit
from napari_gmm._core.inference.peak_relative_threshold import build_peak_relative_scorer
from napari_gmm._core.inference.preprocessing import TilePreprocessor
from napari_gmm._core.kernel import kernel, leaf_kernel
from napari_gmm._core.numerics import F32
from napari_gmm._core.tile import FrameGeometry, Tile

MAX_SCORE = 1e30
_MIN_RELATIVE_STD = 1e-3  # of the range of the class means; a noise-free image has a std of 0


Scorer = Callable[[Tile], np.ndarray]  # returns the scores of a tile's box


def build_scorer(fit: FrameFit, geometry: FrameGeometry) -> Scorer:
    """Return the function that scores tiles under `fit`."""
    if len(fit.weights) < 2:  # a dummy second class gets the minimum score
        fit_without_field = fit.model_copy(update={"field": None})
        unit = np.ones(fit.means.shape[1])
        preprocessor = TilePreprocessor(fit_without_field, geometry, fit.means[0], unit)
        return lambda tile: preprocessor.preprocess_tile(tile)[:1] * F32(0) - F32(MAX_SCORE)
    if fit.joint:
        return _build_joint_scorer(fit, geometry)
    return _build_threshold_scorer(fit, geometry)


def build_threshold_preprocessor(
    fit: FrameFit, geometry: FrameGeometry
) -> tuple[TilePreprocessor, float, float]:
    """Return a preprocessor for thresholding the channel mean, and that mean's origin and unit."""
    levels = fit.means.mean(1)
    first_threshold = fit.thresholds[0]
    background_index = fit.rims.ground if fit.rims else 0
    if fit.rims:
        origin = levels[background_index]
        unit = float(first_threshold - origin) or 1.0
    else:  # with the threshold as the origin, rounding cannot move a value across it
        origin = first_threshold
        unit = float(levels[-1] - levels[0]) or 1.0
    channel_origins = fit.means[background_index] - levels[background_index] + origin
    channel_units = np.full(len(channel_origins), unit)
    return TilePreprocessor(fit, geometry, channel_origins, channel_units), origin, unit


def _build_threshold_scorer(fit: FrameFit, geometry: FrameGeometry) -> Scorer:
    preprocessor, origin, unit = build_threshold_preprocessor(fit, geometry)
    mean_differences = np.diff(fit.means.mean(1)) / unit
    variance = fit.weights @ (fit.covariances / unit / unit).mean((1, 2))
    variance = max(variance, (_MIN_RELATIVE_STD * mean_differences.sum()) ** 2, 1e-12)
    # A pooled variance makes the scores linear, so the class is monotonic in the intensity.
    slopes = (mean_differences / variance).astype(F32)
    thresholds = ((fit.thresholds - origin) / unit).clip(-1e7, 1e7).astype(F32)
    peak_scorer = fit.rims and build_peak_relative_scorer(fit.rims, geometry, float(slopes[0]))

    def score_tile(tile: Tile) -> np.ndarray:
        values = preprocessor.preprocess_tile(tile)
        intensity = preprocessor.blur_channel(values[0] if len(values) == 1 else values.mean(0))
        if peak_scorer:
            peak_scorer(intensity, tile.box)
            return intensity[None]
        out = np.empty((len(slopes), *intensity.shape), F32)
        _compute_linear_scores(intensity.ravel(), thresholds, slopes, out.reshape(len(slopes), -1))
        return out

    return score_tile


@leaf_kernel
def _compute_linear_scores(
    values: np.ndarray, thresholds: np.ndarray, slopes: np.ndarray, out: np.ndarray
) -> None:
    """Set `out[k]` to the sum over j <= k of `slopes[j] * (values - thresholds[j])`."""
    for k in range(len(thresholds)):
        score = out[k]
        threshold = thresholds[k]
        slope = slopes[k]
        for i in range(len(values)):
            score[i] = slope * (values[i] - threshold)
        if k > 0:
            previous_score = out[k - 1]
            for i in range(len(values)):
                score[i] += previous_score[i]


def compute_channel_units(fit: FrameFit) -> np.ndarray:
    """Return a positive (C,) scale of the classes on each channel."""
    max_std = np.sqrt(fit.covariances.diagonal(axis1=1, axis2=2).max(0))
    unit = np.maximum(np.ptp(fit.means, axis=0), max_std)
    return np.where(unit > 0, unit, 1)


def _build_joint_scorer(fit: FrameFit, geometry: FrameGeometry) -> Scorer:
    unit = compute_channel_units(fit)
    preprocessor = TilePreprocessor(fit, geometry, fit.means[0], unit)
    covariances = fit.covariances / unit / unit[:, None] + _MIN_RELATIVE_STD**2 * np.eye(len(unit))
    whitening_matrices = np.linalg.inv(np.linalg.cholesky(covariances))
    log_determinants = np.log(whitening_matrices.diagonal(axis1=1, axis2=2)).sum(1)
    log_constants = log_determinants + np.log(fit.weights + 1e-12)
    log_constants[1:] += fit.score_shift
    means = (fit.means - fit.means[0]) / unit

    slopes = np.linalg.solve(np.tensordot(fit.weights, covariances, 1), means[1:].T).T
    intercepts = (slopes * means[1:]).sum(1) / -2 + fit.score_shift

    def score_tile(tile: Tile) -> np.ndarray:
        values = preprocessor.preprocess_tile(tile)
        for channel in values:
            channel[:] = preprocessor.blur_channel(channel)
        if fit.pooled:
            return combine_channels(values, slopes, intercepts)
        flat_values = values.reshape(len(unit), -1)
        out = np.empty((len(means), *values.shape[1:]), F32)
        for score, mean, whitening, log_constant in zip(
            out, means, whitening_matrices, log_constants, strict=True
        ):
            _compute_gaussian_scores(flat_values, mean, whitening, log_constant, score.ravel())
        out[1:] -= out[0]
        return out[1:]

    return score_tile


def combine_channels(values: np.ndarray, slopes: np.ndarray, intercepts: np.ndarray) -> np.ndarray:
    """Return `slopes @ values + intercepts` for (C, Z, Y, X) float32 `values`.

    The rounding of BLAS would depend on the tiling.
    """
    out = np.empty((len(slopes), *values.shape[1:]), F32)
    for row, row_slopes, intercept in zip(out, slopes.astype(F32), intercepts, strict=True):
        row[:] = intercept
        for channel, slope in zip(values, row_slopes, strict=True):
            row += slope * channel
    return out


@kernel
def _compute_gaussian_scores(
    values: np.ndarray,
    mean: np.ndarray,
    whitening: np.ndarray,
    log_constant: float,
    out: np.ndarray,
) -> None:
    """Set `out` to `log_constant` minus half the squared Mahalanobis distance of (C, n) values."""
    whitened = np.empty(len(out), F32)
    out[:] = log_constant
    for row in range(len(mean)):
        whitened[:] = 0
        for column in range(row + 1):
            channel = values[column]
            center = F32(mean[column])
            factor = F32(whitening[row, column])
            for i in range(len(out)):
                whitened[i] += factor * (channel[i] - center)
        for i in range(len(out)):
            out[i] -= F32(0.5) * whitened[i] * whitened[i]
