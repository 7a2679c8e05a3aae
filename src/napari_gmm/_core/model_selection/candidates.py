"""Describes every candidate (background, scale, level) by features that ignore intensity units.

All levels of one background and scale come from three cumulative histograms: of the corrected
values, and of the lower and upper end of the range that each point spans with its gradient. The
points whose range contains a level lie on that level's boundary.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_gmm._core.kernel import leaf_kernel
from napari_gmm._core.model_selection.backgrounds import SMOOTH, Background
from napari_gmm._core.model_selection.scales import ScaleSample
from napari_gmm._core.model_selection.statistics import estimate_quantile
from napari_gmm._core.numerics import F32, select_max, select_min

_BIN_COUNT = 128
_MANTISSA_SHIFT = 20  # a float32's exponent and 3 mantissa bits number 8 bins per octave
_ONE_BITS = 0x3F800000
_EDGE_BITS = _ONE_BITS + (np.arange(1, _BIN_COUNT + 1, dtype=np.int32) << _MANTISSA_SHIFT)
_BIN_EDGES = _EDGE_BITS.view(F32) - 1.0
_MAX_POSITION = F32(_BIN_EDGES[-2] + 1)  # the start of the last bin
_GRADIENT, _EXCESS, _EDGE, _LOG, _LOG_SQUARED = range(1, 6)  # columns of the range histograms
_MIN_BOUNDARY_POINTS = 4
_MIN_OBJECT_POINTS = 3
_MIN_BACKGROUND_FRACTION = 0.05


@dataclass(frozen=True)
class Candidates:
    """A table of n candidates. Intensities are normalized and multiplied by the polarity."""

    features: dict[str, np.ndarray]
    flexibility: np.ndarray
    scale_index: np.ndarray
    background_mean: np.ndarray
    height: np.ndarray  # the level minus `background_mean`
    area: np.ndarray  # the fraction of the frame above the level
    diameter: np.ndarray  # in pixels, of discs with the objects' ratio of area to perimeter


@leaf_kernel
def _find_bins(values: np.ndarray, magnitudes: np.ndarray, factor: float, out: np.ndarray) -> None:
    """Set uint8 `out` to the bins of `values + factor * magnitudes`."""
    for i in range(len(values)):
        position = F32(1) + select_max(values[i] + F32(factor) * magnitudes[i], F32(0))
        bits = F32(select_min(position, _MAX_POSITION)).view(np.uint32)
        out[i] = (bits - _ONE_BITS) >> _MANTISSA_SHIFT


@leaf_kernel
def _accumulate_histograms(
    values: np.ndarray, gradient_features: np.ndarray, bins: np.ndarray, out: np.ndarray
) -> None:
    """Add flat `values` to the (3, bins, 6) `out`: counts, then moments or gradient features."""
    for i in range(len(values)):
        value = np.float64(values[i])
        if value != value:
            continue
        lower = bins[0, i]
        center = bins[1, i]
        upper = bins[2, i]
        out[0, lower, 0] += 1
        out[1, center, 0] += 1
        out[2, upper, 0] += 1
        out[1, center, 1] += value
        out[1, center, 2] += value * value
        out[1, center, 3] += value * value * value
        for column in range(5):
            feature = gradient_features[column, i]
            out[0, lower, column + 1] += feature
            out[2, upper, column + 1] += feature


def list_candidates(
    scales: Sequence[ScaleSample], backgrounds: Sequence[Background], polarity: int
) -> Candidates:
    """Return the candidates for objects that are brighter (`polarity` 1) or darker (-1)."""
    histograms = np.zeros((len(scales) * len(backgrounds), 3, _BIN_COUNT, 6))
    properties: list[tuple[float, ...]] = []
    for scale_index, scale in enumerate(scales):
        unit = 3 * scale.sigma * scale.typical_gradient
        point_bins = np.empty((3, scale.values.size), np.uint8)
        for background in backgrounds:
            values = background.correct_values(scale)
            values *= F32(polarity / unit)
            origin = estimate_quantile(values, 0.03)
            values -= F32(origin)
            for side, side_bins in enumerate(point_bins):
                _find_bins(values, scale.gradient_features[0], (side - 1) / 3, side_bins)
            _accumulate_histograms(
                values, scale.gradient_features, point_bins, histograms[len(properties)]
            )
            properties.append((scale_index, scale.sigma, background.flexibility, origin, unit))
    densities = histograms[:, 1, :, 0] / np.diff(_BIN_EDGES, prepend=0)
    densities[:, :-1] = (densities[:, :-1] + densities[:, 1:]) / 2
    sums = histograms.cumsum(2)
    counts = sums[..., 0]
    rows, bins = np.nonzero(
        (counts[:, 0] - counts[:, 2] >= _MIN_BOUNDARY_POINTS)
        & (counts[:, 1, -1:] - counts[:, 1] >= _MIN_OBJECT_POINTS)
        & (counts[:, 1] > _MIN_BACKGROUND_FRACTION * counts[:, 1, -1:])
    )
    scale_indices, sigmas, flexibility, origins, units = np.array(properties)[rows].T
    levels = _BIN_EDGES[bins]
    below = sums[rows, :, bins].transpose(1, 2, 0)
    features = _compute_features(
        below, sums[rows, :, -1].transpose(1, 2, 0), levels, densities[rows, bins]
    )
    features |= {
        "coarse_scale": scale_indices,
        "has_field": np.minimum(flexibility, SMOOTH),
        "has_haze": (flexibility - SMOOTH).clip(0, 1),
        "flexibility": flexibility,
        "narrowest_haze": (flexibility - 4).clip(0),
    }
    mean = below[1, 1] / below[1, 0]
    area = 1 - below[1, 0] / counts[rows, 1, -1]
    perimeter = (below[0, 0] - below[2, 0]) / counts[rows, 1, -1] / (2 * sigmas)
    return Candidates(
        features,
        flexibility,
        scale_indices.astype(int),
        (origins + mean) * units,
        np.maximum(levels - mean, 1e-3) * units,
        area,
        4 * area / perimeter,
    )


def _compute_features(
    below: np.ndarray, totals: np.ndarray, levels: np.ndarray, densities: np.ndarray
) -> dict[str, np.ndarray]:
    """Return features from the (3, 6, n) sums of `_accumulate_histograms` up to each level.

    Intensities are in the histograms' unit, in which the typical gradient is 1/3.
    """
    boundary = below[0] - below[2]
    background = below[2]  # the points that lie wholly below the level
    interior = totals[0] - below[0]
    point_count = totals[1, 0]
    area = 1 - below[1, 0] / point_count
    low_moments = below[1, 1:4] / below[1, 0]
    high_moments = (totals[1, 1:3] - below[1, 1:3]) / (area * point_count)
    low_variance = np.abs(low_moments[1] - low_moments[0] ** 2)
    variance = totals[1, 2] / point_count - (totals[1, 1] / point_count) ** 2
    low_std = np.sqrt(low_variance) + 0.1
    high_std = np.sqrt(np.abs(high_moments[1] - high_moments[0] ** 2)) + 0.1
    third_moment = low_moments[2] - low_moments[0] * (3 * low_variance + low_moments[0] ** 2)
    height = np.maximum(levels - low_moments[0], 1e-3)
    contrast = np.maximum(high_moments[0] - low_moments[0], 1e-3)
    steepness = boundary[_LOG] / boundary[0]
    boundary_gradient = boundary[_GRADIENT] / boundary[0] / 3 + 0.1
    boundary_fraction = boundary[0] / point_count
    edge_mass = totals[0, _EXCESS] + 1e-9
    edge_count = totals[0, _EDGE] + 1e-9
    background_gradient = (background[_GRADIENT] + 1) / (background[0] + 1) / 3 + 0.01
    object_gradient = (interior[_GRADIENT] + boundary[_GRADIENT] / 2) / (
        interior[0] + boundary[0] / 2
    ) / 3 + 0.1
    sensitivity = densities / point_count / area
    return {
        "steepness": np.minimum(steepness, 2.5),
        "low_steepness": np.minimum(steepness, 1),
        "unevenness": np.sqrt(np.abs(boundary[_LOG_SQUARED] / boundary[0] - steepness**2)).clip(
            0.2
        ),
        "boundary_on_edges": boundary[_EDGE] / boundary[0],
        "sharpness": np.log(boundary_gradient / height).clip(-4, 1),
        "boundary_fraction": boundary_fraction,
        "log_boundary_fraction": np.log(boundary_fraction + 0.01),
        "thickness": np.log(area / boundary_fraction).clip(-2, 3),
        "edge_mass_on_boundary": boundary[_EXCESS] / edge_mass,
        "log_edge_mass_on_boundary": np.log(np.abs(boundary[_EXCESS]) / edge_mass + 0.02),
        "edge_mass_in_background": background[_EXCESS] / edge_mass,
        "edge_mass_in_objects": interior[_EXCESS] / edge_mass,
        "edges_on_boundary": boundary[_EDGE] / edge_count,
        "edges_in_background": background[_EDGE] / edge_count,
        "log_background_edges": np.log(background[_EDGE] / (background[0] + 1) + 0.02),
        "background_roughness": np.log(background_gradient).clip(-2, 0),
        "object_roughness": np.log(object_gradient / boundary_gradient),
        "separability": area * (1 - area) * contrast**2 / (variance + 1e-9),
        "separation": np.log(contrast / (low_std + high_std)).clip(-1, 2),
        "classification_cost": (1 - area) * np.log(low_std / (1 - area))
        + area * np.log(high_std / area)
        - np.log(variance + 0.01) / 2,
        "clearance": np.log(height / low_std).clip(-1, 0.6),
        "patchiness": np.log(low_std / background_gradient).clip(-1, 3),
        "background_skewness": np.minimum(np.abs(third_moment) / low_std**3, 2),
        "object_variation": np.log(high_std / contrast + 0.1),
        "relative_level": np.minimum(height / contrast, 1),
        "area_sensitivity": np.log(0.05 + sensitivity * height),
        "valley_density": np.log(0.1 + sensitivity * contrast / (1 - area)).clip(max=3),
        "log_area": np.log(area + 1e-3),
        "log_background_area": np.log(1 - area),
    }
