"""Two classes that differ in brightness are fitted to the mean of the channels."""

from dataclasses import replace

import numpy as np

from napari_gmm._core.frame_fit import BiasField, FrameFit
from napari_gmm._core.normalization import IntensityNormalization
from napari_gmm._core.normalized_sample import NormalizedSample
from napari_gmm._core.sampling.frame_sample import FrameSample

_MIN_VARIANCE_FRACTION = 0.5  # of the first principal component's


def _compute_channel_statistics(sample: NormalizedSample) -> tuple[np.ndarray, np.ndarray]:
    colors = sample.blurred[:, ~np.isnan(sample.gradient)]
    return colors.mean(1), np.cov(colors[:, :: colors.shape[1] // 8000 | 1], bias=True)


def is_mean_informative(sample: NormalizedSample, normalization: IntensityNormalization) -> bool:
    """Return whether the channel mean carries most of the variation that is not noise."""
    covariance = _compute_channel_statistics(sample)[1] - np.diag(np.square(sample.noise))
    weights = normalization.unit / np.linalg.norm(normalization.unit)
    max_variance = np.linalg.eigvalsh(covariance)[-1]
    return bool(weights @ covariance @ weights >= _MIN_VARIANCE_FRACTION * max_variance)


def average_channels(sample: FrameSample) -> FrameSample:
    """Return the sample of the channel mean."""
    grid = replace(sample.grid, features=sample.grid.features.mean(1, keepdims=True))
    patches = replace(sample.patches, pixels=sample.patches.pixels.mean(1, keepdims=True))
    return replace(sample, grid=grid, patches=patches)


def expand_to_channels(
    fit: FrameFit, sample: NormalizedSample, normalization: IntensityNormalization
) -> FrameFit:
    """Return a `fit` of the channel mean as a fit of the channels that gives the same labels.

    Each channel is regressed on the mean.
    """
    center, covariance = _compute_channel_statistics(sample)
    center = normalization.origin + normalization.unit * center
    slopes = np.maximum(normalization.unit * (covariance @ normalization.unit), 0)
    slopes = slopes + 1e-6 * (slopes.max() or 1)
    slopes /= slopes.mean()

    def compute_colors(intensities: np.ndarray) -> np.ndarray:
        return center + slopes * (intensities - center.mean())

    update = {
        "means": compute_colors(fit.means),
        "covariances": fit.covariances * np.outer(slopes, slopes),
    }
    if field := fit.field:
        update["field"] = BiasField(
            shift=np.multiply.outer(slopes, field.shift[0]),
            pivot=compute_colors(field.pivot),
            slope=field.slope / slopes,
            level=field.level * slopes,
            gain=field.gain,
        )
    return fit.model_copy(update=update)
