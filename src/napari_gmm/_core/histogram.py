"""The histogram of a frame and its fitted classes, computed from the sample alone."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np
from scipy.special import ndtr

from napari_gmm._core.bias_field import correct_grid_sample
from napari_gmm._core.frame_fit import FrameFit
from napari_gmm._core.normalization import estimate_normalization
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._core.threshold.edge_sample import sample_edges
from napari_gmm._settings import Settings, ThresholdSettings

BIN_COUNT = 256
_QUANTILE_COUNT = 2**14  # resamples GMPE's histogram to these bins


@dataclass(frozen=True)
class Histogram:
    """The intensity histogram of one frame, with the fitted classes.

    There are B bins of equal width in image units, over the mean of the channels. Far outliers are
    counted in the first and last bins. A frame without valid pixels has one empty bin. K is the
    number of fitted classes, darkest first.

    Attributes
    ----------
    bin_edges : ndarray of shape (B + 1,)
        The ascending bin edges.
    counts : ndarray of shape (B,)
        The counts of all pixels, estimated from a regular sample in large frames.
    sampled : ndarray of shape (B,)
        The counts of the pixels that the classes were fitted to.
    components : ndarray of shape (K, B)
        The expected counts of each class, on the scale of `sampled`.
    thresholds : ndarray of shape (K - 1,)
        The class boundaries. Empty if several channels are classified jointly.
    sampled_name : {"edge pixels", "corrected pixels"}
        The pixels that `sampled` counts.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_gmm as gmm
    >>> image = np.zeros((32, 32), np.uint8)
    >>> image[8:24, 8:24] = 100
    >>> histogram = gmm.threshold(image).histogram
    >>> float(histogram.counts.sum()), histogram.thresholds.tolist()
    (1024.0, [50.0])
    """

    bin_edges: np.ndarray
    counts: np.ndarray
    sampled: np.ndarray
    components: np.ndarray
    thresholds: np.ndarray
    sampled_name: str

    @property
    def centres(self) -> np.ndarray:
        """The (B,) bin centres."""
        return (self.bin_edges[1:] + self.bin_edges[:-1]) / 2


def compute_histogram(sample: FrameSample, fit: FrameFit, settings: Settings) -> Histogram:
    """Return the histogram of the frame that `sample` describes, with the classes of `fit`."""
    values = _average_channels(correct_grid_sample(sample, fit.model_copy(update={"field": None})))
    pixels_per_point = prod(sample.geometry.region.shape) / max(sample.grid.values[0].size, 1)
    if settings.method == "threshold" and (edges := _sample_edge_pixels(sample, fit, settings)):
        sampled_name = "edge pixels"
        sampled_values, weights = edges
    else:
        sampled_name = "corrected pixels"
        sampled_values = _sample_corrected_pixels(sample, fit)
        weights = np.full(len(sampled_values), pixels_per_point)
    means = fit.means.mean(1) if len(fit.weights) else np.empty(0)
    bin_edges = _compute_bin_edges([values, sampled_values], np.append(means, fit.thresholds))
    return Histogram(
        bin_edges=bin_edges,
        counts=_count_per_bin(values, bin_edges) * pixels_per_point,
        sampled=_count_per_bin(sampled_values, bin_edges, weights),
        components=_compute_class_fractions(fit, bin_edges) * weights.sum(),
        thresholds=fit.thresholds,
        sampled_name=sampled_name,
    )


def _sample_corrected_pixels(sample: FrameSample, fit: FrameFit) -> np.ndarray:
    """Return the corrected grid values. The grid's blur (sigma 1) approximates `fit.blur`."""
    grid = sample.grid
    blur_weight = min(fit.blur**2, 1.0)
    values = grid.values + blur_weight * (grid.blurred_values - grid.values)
    values[:, (grid.values == fit.padding).all(0)] = np.nan
    blurred_sample = replace(sample, grid=replace(grid, features=values[None]))
    return _average_channels(correct_grid_sample(blurred_sample, fit))


def _sample_edge_pixels(
    sample: FrameSample, fit: FrameFit, settings: ThresholdSettings
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return quantiles of the input of GMPE, if any, and the pixel count that each represents."""
    if len(fit.weights) < 2 or not fit.covariances.any():  # one class, or exact grey levels
        return None
    normalization = estimate_normalization([sample.grid], fit.padding)
    if normalization is None:
        return None
    edges = sample_edges([sample], settings, normalization, fit.field, fit.blur)
    if edges is None:
        return None
    cumulative_counts = np.append(0, edges.counts.cumsum())
    half_width = (edges.centers[1] - edges.centers[0]) / 2
    bounds = np.append(edges.centers[0] - half_width, edges.centers + half_width)
    weights = np.full(_QUANTILE_COUNT, cumulative_counts[-1] / _QUANTILE_COUNT)
    return np.interp(weights.cumsum() - weights / 2, cumulative_counts, bounds), weights


def _average_channels(channels: np.ndarray) -> np.ndarray:
    """Return the finite values of the channel mean as a flat array."""
    values = channels.mean(0).ravel()
    return values[np.isfinite(values)]


def _compute_bin_edges(value_arrays: list[np.ndarray], required_values: np.ndarray) -> np.ndarray:
    """Return bin edges that cover `required_values` and all other values except far outliers."""
    value_arrays = [values for values in value_arrays if values.size]
    if not value_arrays:
        return np.array([0.0, 1.0])
    quantiles = [np.quantile(values, [0.002, 0.998]) for values in value_arrays]
    inliers = np.hstack([required_values, *quantiles])
    margin = np.ptp(inliers) / 4
    all_values = np.hstack([required_values, *value_arrays])
    low = max(inliers.min() - margin, all_values.min())
    high = min(inliers.max() + margin, all_values.max())
    spacing = _find_integer_spacing(value_arrays[0])
    if not spacing:
        half_range = 0.0 if high > low else abs(low) / 2 or 0.5
        return np.linspace(low - half_range, high + half_range, BIN_COUNT + 1)
    # Each bin of an integer image holds the same number of grey levels, to avoid aliasing.
    width = spacing * np.ceil(((high - low) / spacing + 1) / BIN_COUNT)
    origin = value_arrays[0][0]
    first_edge = origin + spacing * (np.floor((low - origin) / spacing + 0.5) - 0.5)
    return first_edge + width * np.arange((high - first_edge) // width + 2)


def _find_integer_spacing(values: np.ndarray) -> int:
    """Return the spacing of the grey levels of an integer image, or 0 for any other image."""
    if np.abs(values).max() > 2**40 or (values != np.round(values)).any():
        return 0
    return max(int(np.gcd.reduce((values - values[0]).astype(np.int64))), 1)


def _count_per_bin(
    values: np.ndarray, bin_edges: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    positions = (values - bin_edges[0]) / (bin_edges[1] - bin_edges[0])
    bin_indices = np.clip(positions, 0, len(bin_edges) - 2).astype(np.intp)
    return np.bincount(bin_indices, weights, len(bin_edges) - 1).astype(float)


def _compute_class_fractions(fit: FrameFit, bin_edges: np.ndarray) -> np.ndarray:
    """Return the (K, B) expected fraction of the fitted pixels in each class and bin."""
    if not len(fit.weights):
        return np.zeros((0, len(bin_edges) - 1))
    min_std = (bin_edges[1] - bin_edges[0]) * 1e-6
    stds = np.maximum(np.sqrt(fit.covariances.mean((1, 2))), min_std)
    z_scores = (bin_edges - fit.means.mean(1)[:, None]) / stds[:, None]
    return fit.weights[:, None] * np.diff(ndtr(z_scores))
