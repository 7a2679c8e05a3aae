"""Reduces frame samples to the histogram of edge pixels that GMPE is fitted to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d

from napari_gmm._core.bias_field import remove_bias_field
from napari_gmm._core.blur import apply_blur, compute_blur_radius
from napari_gmm._core.frame_fit import BiasField
from napari_gmm._core.normalization import IntensityNormalization
from napari_gmm._core.normalized_sample import normalize_samples
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._core.threshold.edge_significance import (
    WeightedEdges,
    estimate_gradient_noise,
    find_significant_edges,
)
from napari_gmm._core.threshold.edges import find_edges, select_edge_ends
from napari_gmm._core.threshold.level_scores import (
    LevelScores,
    build_histogram_summer,
    estimate_quality,
    score_levels,
)
from napari_gmm._core.threshold.patch_batch import PatchBatch, build_patch_batch
from napari_gmm._core.threshold.patch_filters import apply_edge_blur
from napari_gmm._settings import ThresholdSettings

_BIN_COUNT = 128
_PUBLISHED_STRENGTH = 8.0  # L0 over the gradient noise: 2.5 sigma of the Laplacian of white noise
_RARE_GRADIENT_POWER = 6
_CROSSING_POSITION = 0.46  # where the crossing lies between the two ends of a typical edge
_LEVEL_TOLERANCE = 0.07  # the width of the edges' weights around the best level, in asinh units
_SMOOTHING_RATIO = 0.6  # the variance that is added to both classes, over the difference of theirs


class EdgeSample(NamedTuple):
    """A histogram of edge pixels in image units, from the background to the objects."""

    centers: np.ndarray  # (_BIN_COUNT,) evenly spaced; descending for a bright background
    counts: np.ndarray  # (_BIN_COUNT,) the number of frame pixels that each bin represents
    blur: float  # sigma of the blur before thresholding
    scale: float  # sigma of the blur before edge detection
    strength: float  # L0
    levels: LevelScores | None  # with the axis in image units; None if no edge is significant

    def estimate_quality(self, threshold: float) -> float:
        """Return the expected Dice of `threshold`."""
        return estimate_quality(self.levels, threshold) if self.levels else 0.0


def sample_edges(
    samples: Sequence[FrameSample],
    settings: ThresholdSettings,
    normalization: IntensityNormalization,
    field: BiasField | None,
    blur: float | None,
) -> EdgeSample | None:
    """Return the edge histogram under a blur of sigma `blur`, or None if there are no edges.

    If `blur` is None, it is selected from the noise.
    """
    if samples[0].geometry.pixel_count < 2:
        return None
    if settings.background == "bright":  # objects are bright from here on
        normalization = replace(normalization, unit=-normalization.unit)
    origin = float(normalization.origin[0])
    unit = float(normalization.unit[0])
    batch = build_patch_batch(samples, normalization, field)
    strength = settings.edge_strength and settings.edge_strength / abs(unit)
    scale = settings.edge_scale
    if settings.published:
        blur = blur or 0.0
        scale = scale or 0.0
        histogram, strength = _build_published_histogram(batch, blur, scale, strength)
        edges = find_significant_edges(batch, None, None)  # only for the quality
    else:
        histogram = None
        edges = find_significant_edges(batch, scale, strength)
    levels = None
    if edges is not None:
        if settings.targets == "rare":
            weights = edges.weights * edges.gradients**_RARE_GRADIENT_POWER
            edges = edges._replace(weights=weights * edges.weights.max() / weights.max(), density=0)
        if blur is None:
            blur = min(edges.required_blur, edges.scale)
            blur *= any(compute_blur_radius(blur, batch.spacing))  # 0 permits a faster apply step
        end_values = apply_blur(batch.values, blur, batch.spacing).ravel()[edges.ends].astype(float)
        points = _get_grid_points(samples, normalization, field)
        levels = score_levels(edges, end_values, *points, settings.targets == "rare")
        if not settings.published:
            histogram = _build_symmetric_histogram(edges, end_values, levels)
            scale = edges.scale
            strength = edges.strength
        axis = levels.axis
        axis = axis._replace(origin=origin + unit * axis.origin, unit=unit * axis.unit)
        levels = levels._replace(axis=axis)
    if histogram is None:
        return None
    centers, counts = histogram
    strength = float(abs(unit) * (strength or 0))
    return EdgeSample(
        origin + unit * centers, counts, float(blur or 0), scale or 0.0, strength, levels
    )


def _get_grid_points(
    samples: Sequence[FrameSample], normalization: IntensityNormalization, field: BiasField | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the blurred values and the gradient magnitudes at the valid grid points."""
    grid = normalize_samples(samples, normalization)
    values = grid.blurred.ravel()
    if field is not None:
        frames = normalization.origin + normalization.unit * grid.blurred.swapaxes(0, 1)
        corrected = np.stack(
            [remove_bias_field(frame, field, grid.coordinates) for frame in frames]
        )
        values = replace(normalization, padding=None).normalize_pixels(corrected.reshape(1, -1))[0]
    is_valid = np.isfinite(values)
    return values[is_valid], np.abs(grid.gradient.ravel()[is_valid])


def _build_histogram(
    values: np.ndarray, weights: np.ndarray, low: float, high: float
) -> tuple[np.ndarray, np.ndarray]:
    """Step 5: return the bin centres from `low` to `high`, and the counts."""
    centers, width = np.linspace(low, high, _BIN_COUNT, retstep=True)
    return centers, build_histogram_summer((values - low) / width, _BIN_COUNT)(weights)


def _build_symmetric_histogram(
    edges: WeightedEdges, end_values: np.ndarray, levels: LevelScores
) -> tuple[np.ndarray, np.ndarray]:
    """Return the histogram of the ends of the edges that are centred near the best levels.

    Those edges lie between the same two classes. Next to a narrow class, the minimum-error
    threshold would assign every boundary pixel to the wide class. The histogram is therefore
    smoothed in proportion to the difference of the two variances.
    """
    dark, bright = end_values
    indices = levels.axis.compute_indices(dark + _CROSSING_POSITION * (bright - dark))
    distances = (indices - levels.mean_index) * levels.axis.step / _LEVEL_TOLERANCE
    kernel = 1 / np.square(np.square(1 + distances**2 / 7))  # Student's t, which is never 0
    weights = edges.weights * kernel * np.maximum(bright - dark, 1e-9)
    weights /= weights.sum()
    means = end_values @ weights
    variances = (end_values - means[:, None]) ** 2 @ weights
    added_variance = _SMOOTHING_RATIO * np.ptp(variances)
    margin = np.ptp(means) / 10 + 4 * np.sqrt(variances.max() + added_variance) + 1e-6
    centers, counts = _build_histogram(
        end_values.ravel(), np.tile(weights, 2), means.min() - margin, means.max() + margin
    )
    sigma = np.sqrt(1 + added_variance / (centers[1] - centers[0]) ** 2)
    return centers, gaussian_filter1d(counts, sigma, mode="constant") * (edges.weights @ kernel)


def _build_published_histogram(
    batch: PatchBatch, blur: float, scale: float, strength: float | None
) -> tuple[tuple[np.ndarray, np.ndarray] | None, float]:
    """Return the histogram of all pixels that pass steps 1 to 4, if any, and L0."""
    blurred = apply_edge_blur(batch.values, scale, batch.spacing).ravel()
    if strength is None:
        strength = _PUBLISHED_STRENGTH * estimate_gradient_noise(blurred, batch).max()
    edges = find_edges(blurred, batch.core_mask, batch.offsets, published=True)
    indices = np.unique(
        edges.ends[select_edge_ends(edges, batch.offsets, strength, published=True)]
    )
    values = apply_blur(batch.values, blur, batch.spacing).ravel()[indices].astype(float)
    if not len(values) or not np.ptp(values):
        return None, strength
    weights = batch.sampling_weights[indices % len(batch.sampling_weights)]
    return _build_histogram(values, weights, values.min(), values.max()), strength
