"""Smooths the fits of a time series, removing flicker without lagging drift or bleaching."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from napari_gmm._core.frame_fit import BiasField, FrameFit
from napari_gmm._settings import Settings

WINDOW_RADIUS = 3  # frames on each side
REFERENCE_FRAME_COUNT = 16
_MAX_JITTER = 0.1  # fraction of the contrast; a larger deviation from the trend is a real change


def select_spaced_indices(frame_count: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced frame indices, including the first and the last."""
    return np.unique(np.linspace(0, frame_count - 1, max_count).round().astype(int)).tolist()


def iter_interleaved_batches(frame_count: int) -> Iterator[list[int]]:
    """Yield every frame index once, in batches that each cover the time series evenly."""
    first_batch = select_spaced_indices(frame_count, REFERENCE_FRAME_COUNT)
    yield first_batch
    remaining = np.setdiff1d(np.arange(frame_count), first_batch)
    batch_count = -(-len(remaining) // REFERENCE_FRAME_COUNT)
    for start in range(batch_count):
        yield remaining[start::batch_count].tolist()


def find_median_fit(fits: Sequence[FrameFit]) -> int:
    """Return the index of the fit whose weights are nearest the median. Class counts must agree."""
    weights = np.array([fit.weights for fit in fits])
    return int(np.abs(weights - np.median(weights, 0)).sum(1).argmin())


def smooth_fit_over_time(
    fits_by_offset: Mapping[int, FrameFit], reference_fit: FrameFit, settings: Settings
) -> FrameFit:
    """Return the fit at time offset 0, smoothed with the fits at the other offsets.

    Each fit is compared on its own intensity scale, whose origin is the mean of the largest class
    and whose unit is the contrast. Bleaching and flashes therefore do not count as class changes.
    """
    frame_fit = fits_by_offset[0]
    class_count = max(len(reference_fit.weights), len(frame_fit.weights))
    complete_fits = {
        offset: fit for offset, fit in fits_by_offset.items() if len(fit.weights) == class_count
    }
    if len(frame_fit.weights) < 2 or not complete_fits:
        return frame_fit
    times = np.array(list(complete_fits), float)
    fits = list(complete_fits.values())
    means = np.array([fit.means for fit in fits])
    largest_class = np.sum([fit.weights for fit in fits], 0).argmax()
    origins = means[:, largest_class]
    contrasts = np.ptp(means, axis=1)
    contrasts[contrasts == 0] = 1  # a constant channel
    origin = _estimate_trend(times, origins)
    contrast = _estimate_trend(times, contrasts)
    nearest = int(np.abs(times).argmin())
    if 0 in complete_fits:
        origin = origins[nearest]
    else:  # this frame lacks a class; the nearest complete fit keeps the other labels stable
        frame_fit = fits[nearest].model_copy(update={"status": frame_fit.status})
    if (np.abs(contrast - contrasts[nearest]) > _MAX_JITTER * contrasts[nearest]).any():
        contrast = contrasts[nearest]
    scales = contrast / contrasts
    covariances = np.array([fit.covariances for fit in fits])
    covariances = covariances * _compute_outer_products(scales)[:, None]
    update = {
        "means": origin + np.median((means - origins[:, None]) * scales[:, None], 0),
        # The mean of covariance matrices is positive definite; their median need not be.
        "covariances": covariances.mean(0),
        "field": _smooth_field_over_time(frame_fit, times, fits, scales, contrast),
    }
    if settings.thresholds is None and all(len(fit.thresholds) for fit in fits):
        thresholds = np.array([fit.thresholds for fit in fits])
        fractions = (thresholds - origins.mean(1)[:, None]) / contrasts.mean(1)[:, None]
        rescaled = origin.mean() + np.median(fractions, 0) * contrast.mean()
        # A flash biases the trend, noisy means bias the rescaled value, and a poor fit biases the
        # frame's thresholds. The median of the three is robust to any one of these.
        estimates = [_estimate_trend(times, thresholds), rescaled, frame_fit.thresholds]
        update["thresholds"] = np.sort(np.median(estimates, 0))
    return frame_fit.model_copy(update=update)


def _compute_outer_products(scales: np.ndarray) -> np.ndarray:
    return scales[:, :, None] * scales[:, None, :]


def _estimate_trend(times: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the intercept at time 0 of the Theil-Sen line through each column of `values`."""
    if len(times) < 2:
        return values[0]
    times = times.reshape(-1, *(1,) * (values.ndim - 1))
    first, second = np.triu_indices(len(times), 1)
    slope = np.median((values[second] - values[first]) / (times[second] - times[first]), 0)
    return np.median(values - slope * times, 0)


def _smooth_field_over_time(
    frame_fit: FrameFit,
    times: np.ndarray,
    fits: list[FrameFit],
    scales: np.ndarray,
    contrast: np.ndarray,
) -> BiasField | None:
    """Return the fields' linear trend if it is within _MAX_JITTER of `frame_fit.field`."""
    field = frame_fit.field
    if field is None:
        return None
    offsets_by_time = {
        time: fit.field.shift * scale[:, None, None, None]
        for time, fit, scale in zip(times, fits, scales, strict=True)
        if fit.field is not None and fit.field.shift.shape == field.shift.shape
    }
    weights = _compute_intercept_weights(np.array(list(offsets_by_time)))
    trend = np.tensordot(weights, list(offsets_by_time.values()), 1)
    if (np.abs(trend - field.shift).max((1, 2, 3)) > _MAX_JITTER * contrast).any():
        return field
    return field.model_copy(update={"shift": trend})


def _compute_intercept_weights(times: np.ndarray) -> np.ndarray:
    """Return the weights whose dot product with values is the least-squares intercept at 0."""
    centered = times - times.mean()
    return 1 / len(times) - times.mean() * centered / max((centered**2).sum(), 1e-9)
