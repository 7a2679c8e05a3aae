"""A polynomial field under two classes: value = mean_k + shift * (1 + slope * mean_k)."""

from functools import lru_cache
from itertools import product

import numpy as np
from numpy.polynomial.legendre import legvander

from napari_gmm._core.model_selection.scales import ScaleSample
from napari_gmm._core.numerics import F32
from napari_gmm._core.tile import Index

_POINT_COUNT = 3500
_MIN_POINTS_PER_TERM = 20
_TERM_FRACTIONS = (0.54, 0.54, 0.54, 0.75, 1, 1)  # by iteration; degrees 4, 5 and 6 in a plane
_MIN_VARIANCE = 1e-4  # in normalized units; keeps the field from fitting under 1% of the range
_MIN_EDGE_GRADIENT = 0.01  # objects have texture, however even their background is


@lru_cache(maxsize=16)
def _build_design_matrix(shape: Index, degrees: Index) -> np.ndarray:
    """Return (terms, points) products of Legendre polynomials on a grid, by rising degree."""
    z, y, x = (
        legvander(np.linspace(-1, 1, length), degree).T
        for length, degree in zip(shape, degrees, strict=True)
    )
    terms = [
        (z[i, :, None, None] * y[j, :, None] * x[k]).ravel()
        for i, j, k in sorted(product(*(range(degree + 1) for degree in degrees)), key=sum)
        if i + j + k <= max(degrees)
    ]
    return np.array(terms, F32)


def _solve_least_squares(design: np.ndarray, target: np.ndarray, weights: np.ndarray) -> np.ndarray:
    weighted_design = design * weights
    gram = (weighted_design @ design.T).astype(float)
    gram.flat[:: len(gram) + 1] += 1e-4 * gram[0, 0] + 1e-20
    return np.linalg.solve(gram, weighted_design @ target).astype(F32)


def _split_into_two_classes(values: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """Return Otsu's threshold of `values`, and the median and robust variance of each side."""
    ordered = np.sort(values)
    tail_count = len(ordered) // 100
    clipped = ordered.clip(ordered[tail_count], ordered[-1 - tail_count])
    counts = np.arange(1, len(ordered), dtype=F32)
    between = np.square(np.cumsum(clipped - clipped.mean())[:-1]) / (counts * counts[::-1])
    index = int(between.argmax())
    sides = (ordered[: index + 1], ordered[index + 1 :])
    quartiles = np.array([side[np.array([1, 2, 3]) * len(side) // 4] for side in sides])
    variances = np.square((quartiles[:, 2] - quartiles[:, 0]) / F32(1.35)) + F32(_MIN_VARIANCE)
    return ordered[index], quartiles[:, 1], variances


def fit_smooth_field(
    scale: ScaleSample, initial_nodes: np.ndarray, max_degree: int
) -> tuple[np.ndarray, float]:
    """Return the zero-mean shift on the grid of `initial_nodes`, and the slope.

    Each iteration splits the corrected values into two classes and takes a Gauss-Newton step.
    Points on edges and far from both class means get little weight.
    """
    frame_count, *shape = scale.values.shape
    ndim = max(sum(length > 1 for length in shape), 1)
    point_count = np.count_nonzero(scale.values[0] == scale.values[0])
    step = max((point_count / (_POINT_COUNT * max(max_degree / 6, 1) ** 2)) ** (1 / ndim), 1)
    lines = [np.linspace(0.5, n - 0.5, max(round(n / step), min(n, 2))).astype(int) for n in shape]
    values = scale.values[:, *np.ix_(*lines)].ravel()
    gradient = scale.gradient[:, *np.ix_(*lines)].ravel()
    indices = np.flatnonzero(values == values)
    if len(indices) < _MIN_POINTS_PER_TERM:
        return 0 * initial_nodes, 0.0
    for degree in range(max_degree, -1, -1):
        degrees = tuple(min(degree, length - 1) for length in initial_nodes.shape)
        design = _build_design_matrix(tuple(map(len, lines)), degrees)
        if len(design) * _MIN_POINTS_PER_TERM <= len(indices):
            break
    if frame_count > 1 or len(indices) < len(values):
        design = design[:, indices % design.shape[1]]
    values = values[indices]
    edge_gradient = F32(max(scale.typical_gradient, _MIN_EDGE_GRADIENT))
    flatness = 1 / (1 + np.square(np.square(np.minimum(gradient[indices] / edge_gradient, 1e3))))
    node_design = _build_design_matrix(initial_nodes.shape, degrees)
    # A flexible field strays unless it starts from a right one, so the terms are added gradually.
    term_counts = [max(round(fraction * len(design)), 1) for fraction in _TERM_FRACTIONS]
    coefficients = np.zeros(len(design), F32)
    coefficients[: term_counts[0]] = _solve_least_squares(
        node_design[: term_counts[0]], initial_nodes.ravel(), np.ones(1, F32)
    )
    slope = F32(0)
    for term_count in term_counts:
        shift = coefficients @ design
        shift -= shift.mean()
        corrected = (values - shift) / np.maximum(1 + slope * shift, F32(0.05))
        threshold, class_means, class_variances = _split_into_two_classes(corrected)
        classes = (corrected > threshold).view(np.uint8)
        means = class_means[classes]
        variances = class_variances[classes]
        weights = flatness / variances / np.square(1 + np.square(corrected - means) / variances / 6)
        gains = np.maximum(1 + slope * means, F32(0.2))
        jacobian = np.vstack([design[:term_count] * gains, classes, shift * means])
        update = _solve_least_squares(jacobian, values - means - shift * gains, weights)
        coefficients[:term_count] += update[:-2]
        slope = F32(min(max(slope + update[-1], 0), 0.8 / max(-shift.min(), 0.1)))
    shift = coefficients @ design
    # James-Stein shrinkage: noise alone gives a field of this variance.
    noise_variance = 3 * len(design) / weights.sum()
    coefficients *= max(1 - noise_variance / (shift.var() + 1e-20), 0)
    shift = coefficients @ design
    nodes = (coefficients @ node_design).reshape(initial_nodes.shape)
    margin = np.ptp(shift) / 4  # far outside a mask the polynomial is unconstrained
    return nodes.clip(shift.min() - margin, shift.max() + margin) - shift.mean(), float(slope)
