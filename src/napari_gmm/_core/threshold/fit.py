"""Fits one threshold: the crossing of two Gaussians fitted to the pixels on both sides of edges."""

from collections.abc import Sequence

import numpy as np

from napari_gmm._core.frame_fit import BiasField, FrameFit
from napari_gmm._core.normalization import IntensityNormalization
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._core.threshold.edge_sample import sample_edges
from napari_gmm._core.threshold.gmpe import TAIL_STEPS, estimate_mixture
from napari_gmm._settings import ThresholdSettings

# A fraction of the contrast. It moves the threshold of a symmetric image off a grey level.
_TIE_BREAK_OFFSET = 3e-4


def fit_threshold(
    samples: Sequence[FrameSample],
    settings: ThresholdSettings,
    normalization: IntensityNormalization,
    field: BiasField | None = None,
    reference_fit: FrameFit | None = None,
) -> FrameFit:
    """Return two classes and their threshold, or one class if no edge is significant.

    `field` is removed first. The blur of a two-class `reference_fit` is reused, so that the
    thresholds of a time series are comparable.
    """
    blur = settings.smoothing
    if blur is None and reference_fit is not None and len(reference_fit.weights) > 1:
        blur = reference_fit.blur
    sample = sample_edges(samples, settings, normalization, field, blur)
    estimate = sample and estimate_mixture(sample.counts, 1 if settings.published else TAIL_STEPS)
    if sample is None or estimate is None:
        return _fit_single_class(samples, settings, normalization, field)
    mixture, crossing = estimate
    crossing += _TIE_BREAK_OFFSET * (mixture[1, 1] - mixture[0, 1])
    width = (sample.centers[-1] - sample.centers[0]) / (len(sample.centers) - 1)
    threshold = sample.centers[0] + width * crossing
    weights, means, stds = mixture[:: 1 if width > 0 else -1].T
    chosen: dict[str, bool | float | str] = {
        "smoothing": sample.blur,
        "edge_scale": sample.scale,
        "edge_strength": sample.strength,
    }
    return FrameFit(
        status="ok",
        means=(sample.centers[0] + width * means)[:, None],
        covariances=_compute_variances(abs(width) * stds),
        weights=weights,
        thresholds=np.array([threshold]),
        field=field,
        blur=sample.blur,
        padding=normalization.padding,
        quality=sample.estimate_quality((settings.thresholds or [threshold])[0]),
        chosen=chosen if settings.published else chosen | {"targets": settings.targets or "common"},
    )


def _compute_variances(stds: np.ndarray) -> np.ndarray:
    """Return (K, 1, 1) variances that are positive and finite in float64."""
    return np.minimum(np.maximum(stds, 1e-150), 1e150).reshape(-1, 1, 1) ** 2


def _fit_single_class(
    samples: Sequence[FrameSample],
    settings: ThresholdSettings,
    normalization: IntensityNormalization,
    field: BiasField | None,
) -> FrameFit:
    values = np.hstack(
        [normalization.normalize_pixels(sample.grid.values).ravel() for sample in samples]
    )
    values = values[np.isfinite(values)]
    return FrameFit(
        status="one class",
        means=(normalization.origin + normalization.unit * float(values.mean()))[None],
        covariances=_compute_variances(normalization.unit * float(values.std())),
        weights=np.ones(1),
        thresholds=np.empty(0),
        field=field,
        blur=settings.smoothing or 0.0,
        padding=normalization.padding,
    )
