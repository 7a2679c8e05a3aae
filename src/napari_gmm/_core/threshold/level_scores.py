"""Scores intensity levels as boundaries between a dark background and bright objects.

Real edges are not all between the same two classes: there is debris, texture and shading. The
scores determine which edges GMPE is fitted to. docs/threshold.md defines the features, and
benchmarks/threshold_weights.py fits their weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit, softmax

from napari_gmm._core.kernel import leaf_kernel
from napari_gmm._core.numerics import F32, select_max, select_min
from napari_gmm._core.threshold.edge_significance import WeightedEdges

LEVEL_COUNT = 64
FEATURE_WEIGHTS = {
    "log_midpoint_density": 6.14,
    "separated_fraction_4": 9.40,
    "labeled_separated_fraction": -7.39,
    "log_unseparated_fraction": -4.39,
    "log_missed_fraction": -1.07,
    "mean_rise": 3.64,
    "separated_rise": -5.13,
    "otsu_separability": 19.55,
    "log_background_fraction": 2.50,
    "squared_object_fraction": -5.48,
    "background_gradient": 8.56,
    "contour_gradient": 4.97,
    "contour_gradient_std": -5.36,
    "log_contour_length": -0.93,
}
_QUALITY_WEIGHTS = (-5.93, 2.67, 5.15, -0.77, -1.81)  # of the predictors in `estimate_quality`
_RARE_AREA_POWER = 3.0
_LEVEL_INDICES = np.arange(LEVEL_COUNT, dtype=float)
_SPARSE_EDGE_DENSITY = 0.001  # edges per pixel at which the grid's features count half
_MAX_RATIO = 1e18  # its square is finite in float32
_MIN_FRACTION = 1e-3  # regularizes the means and logarithms of empty sets

_Summer = Callable[[np.ndarray], np.ndarray]
_Features = dict[str, np.ndarray]


class LevelAxis(NamedTuple):
    """Maps values to level indices: linearly near the background, logarithmically far from it."""

    origin: float
    unit: float
    start: float
    step: float

    def compute_indices(self, values: np.ndarray | float) -> np.ndarray:
        """Return the fractional level index of each of `values`."""
        ratios = np.clip((values - self.origin) / self.unit, -_MAX_RATIO, _MAX_RATIO).astype(F32)
        # np.arcsinh does not vectorize, and takes four times as long.
        magnitudes = np.log(np.abs(ratios) + np.sqrt(ratios * ratios + 1))
        return (np.copysign(magnitudes, ratios) - self.start) / self.step


class LevelScores(NamedTuple):
    """The levels of one sample. All arrays have shape (LEVEL_COUNT,)."""

    axis: LevelAxis
    features: _Features
    probabilities: np.ndarray
    object_fractions: np.ndarray  # of the frame

    @property
    def mean_index(self) -> float:
        """The expected index of the best level."""
        return float(self.probabilities @ _LEVEL_INDICES)


@leaf_kernel
def _add_to_adjacent_bins(indices: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Add each weight to the two bins around its index. The last bin of `out` receives only 0."""
    for i in range(len(indices)):
        index = select_min(select_max(indices[i], 0.0), len(out) - 2.0)
        lower = np.intp(index)
        upper_weight = weights[i] * (index - lower)
        out[lower] += weights[i] - upper_weight
        out[lower + 1] += upper_weight


def build_histogram_summer(indices: np.ndarray, bin_count: int = LEVEL_COUNT) -> _Summer:
    """Return a function that sums weights at fractional `indices`, split between adjacent bins."""
    indices = np.ascontiguousarray(indices, float)

    def sum_weights(weights: np.ndarray) -> np.ndarray:
        sums = np.zeros(bin_count + 1)
        _add_to_adjacent_bins(indices, np.ascontiguousarray(weights, float), sums)
        return sums[:-1]

    return sum_weights


def _sum_below(histogram: np.ndarray) -> np.ndarray:
    return histogram.cumsum() - histogram / 2


def _build_interval_summer(starts: np.ndarray, stops: np.ndarray, axis: LevelAxis) -> _Summer:
    """Return a function that sums, for each level, the weights of the intervals that contain it."""
    sum_starts = build_histogram_summer(axis.compute_indices(starts))
    sum_stops = build_histogram_summer(axis.compute_indices(stops))
    return lambda weights: _sum_below(sum_starts(weights) - sum_stops(weights))


def score_levels(
    edges: WeightedEdges,
    end_values: np.ndarray,
    values: np.ndarray,
    gradients: np.ndarray,
    has_rare_targets: bool,
) -> LevelScores:
    """Score levels by `edges`, and by the `values` and `gradients` of the grid points.

    `end_values` are the (2, E) ends of the edges in the image that will be thresholded.
    """
    origin = float(np.partition(values, len(values) // 4)[len(values) // 4])
    unit = edges.contrast / 2
    bounds = np.array([edges.values.min(), max(edges.values.max(), end_values[1].max())])
    start, stop = np.arcsinh((bounds - origin) / unit).tolist()
    axis = LevelAxis(origin, unit, start, (stop - start) / (LEVEL_COUNT - 1))
    features = _compute_edge_features(edges, end_values, axis)
    noise = max(edges.gradient_noise, _MIN_FRACTION * unit)
    grid_features, object_fractions = _compute_grid_features(values, gradients, noise, axis)
    # The grid misses sparse targets, and then describes only the background.
    grid_weight = edges.density / (edges.density + _SPARSE_EDGE_DENSITY)
    features["log_midpoint_density"] *= 1 - grid_weight
    features |= {name: grid_weight * feature for name, feature in grid_features.items()}
    scores = np.dot(list(FEATURE_WEIGHTS.values()), [features[name] for name in FEATURE_WEIGHTS])
    if has_rare_targets:
        scores -= _RARE_AREA_POWER * np.log(object_fractions + _MIN_FRACTION)
    return LevelScores(axis, features, softmax(scores), object_fractions)


def _compute_edge_features(
    edges: WeightedEdges, end_values: np.ndarray, axis: LevelAxis
) -> _Features:
    dark, bright = edges.values
    weights = edges.weights / edges.weights.sum()
    sum_separated = _build_interval_summer(dark, bright, axis)
    separated = sum_separated(weights)
    labeled_separated = _build_interval_summer(end_values[0], end_values.max(0), axis)(weights)
    missed = _sum_below(build_histogram_summer(axis.compute_indices(bright))(weights))
    midpoints = build_histogram_summer(axis.compute_indices(end_values.mean(0)))(weights)
    midpoint_density = gaussian_filter1d(midpoints, min(0.1 / axis.step, LEVEL_COUNT)) / axis.step
    # An object's outline rises from the background. Texture inside an object does not.
    rises = (bright - dark) / (bright - np.minimum(dark, axis.origin))
    rise_sums = sum_separated(weights * rises) + _MIN_FRACTION * (weights @ rises)
    return {
        "log_midpoint_density": np.log(midpoint_density + _MIN_FRACTION),
        "separated_fraction_4": separated**4,
        "labeled_separated_fraction": labeled_separated,
        "log_unseparated_fraction": np.log(1.05 - labeled_separated),
        "log_missed_fraction": np.log(missed + 0.03),
        "mean_rise": rise_sums / (separated + _MIN_FRACTION),
        "separated_rise": sum_separated(weights * rises**2) / (weights @ rises**2),
    }


def _compute_grid_features(
    values: np.ndarray, gradients: np.ndarray, noise: float, axis: LevelAxis
) -> tuple[_Features, np.ndarray]:
    """Return the features, and the fraction of the points above each level."""
    weights = np.full(len(values), 1 / len(values))
    sum_points = build_histogram_summer(axis.compute_indices(values))
    histogram = sum_points(weights)
    below = _sum_below(histogram).clip(0, 1)
    deviations = _LEVEL_INDICES - histogram @ _LEVEL_INDICES
    between_variance = _sum_below(histogram * deviations) ** 2 / (below * (1 - below) + 1e-4)
    log_gradients = np.log(1 + gradients / F32(noise))
    log_gradients -= log_gradients.mean()
    weighted_gradients = weights * log_gradients
    sum_contour = _build_interval_summer(values - 1.5 * gradients, values + 1.5 * gradients, axis)
    contour_length = sum_contour(weights) + _MIN_FRACTION
    contour_mean = sum_contour(weighted_gradients) / contour_length
    squares = weighted_gradients * log_gradients
    contour_squares = (sum_contour(squares) + _MIN_FRACTION * squares.sum()) / contour_length
    features = {
        "otsu_separability": between_variance / (histogram @ deviations**2 + 1e-9),
        "log_background_fraction": np.log(below + 0.01),
        "squared_object_fraction": (1 - below) ** 2,
        "background_gradient": _sum_below(sum_points(weighted_gradients)) / (below + _MIN_FRACTION),
        "contour_gradient": contour_mean,
        "contour_gradient_std": np.sqrt((contour_squares - contour_mean**2).clip(0) + 0.01),
        "log_contour_length": np.log(contour_length),
    }
    return features, 1 - below


def estimate_quality(levels: LevelScores, threshold: float) -> float:
    """Return the expected Dice of `threshold` against a manual annotation.

    It is a logistic regression on the labelled sets. `agreement` is the expected Dice between the
    areas above `threshold` and above a level that is drawn from `levels.probabilities`.
    """
    index = levels.axis.compute_indices(threshold)
    areas = levels.object_fractions + _MIN_FRACTION
    features = (levels.features[name] for name in ("otsu_separability", "log_background_fraction"))
    area, separability, log_background = (
        np.interp(index, _LEVEL_INDICES, values) for values in (areas, *features)
    )
    agreement = levels.probabilities @ (2 * np.minimum(areas, area) / (areas + area))
    predictors = (1, agreement, separability, np.log(area), log_background)
    return float(expit(np.dot(_QUALITY_WEIGHTS, predictors)))
