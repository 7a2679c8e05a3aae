"""Fits the classes of the default form to corrected values, and finds the spurious ones."""

from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy.special import entr
lazy from scipy.optimize import linear_sum_assignment

from napari_gmm._core.mixture.em import (
    ConstantField,
    EnergyTerms,
    Mixture,
    Observations,
    initialize_mixture,
    run_em,
)
from napari_gmm._core.mixture.partition import list_partitions
from napari_gmm._core.mixture.points import Points

_MAX_GRADIENT = 0.12  # of the intensity range per pixel; steeper points have less weight
_RESOLUTION = 0.12  # of the intensity range per class; smaller differences hardly count
_MIN_NOISE = 0.03  # of the intensity range; limits the weight of a clean channel
_MIN_SEPARATION = 0.6  # of two classes after the blur, in standard deviations of the pixel noise
_MIN_PEAK_RATIO = 1.25  # of the density at a class mean, to that at its two boundaries
_MAX_EDGE_WIDTH = 1.5  # pixels; the middle half of a sharp edge is 1.3 wide after the blur
_MIN_CORE_FRACTION = 0.03
_MAX_ITERATIONS = 50
_TOLERANCE = 1e-4


def build_class_terms(class_count: int) -> EnergyTerms:
    """Return the terms of the default energy, for values whose range is about 1.

    The low temperature makes it a classification energy, to which splitting a common class costs
    entropy. The plain likelihood would split that class rather than fit a rare one.
    """
    return EnergyTerms(
        prior_weight=0.6,
        temperature=0.3,
        is_pooled=True,
        outlier_cost=45.0,
        min_variance=(_RESOLUTION / class_count) ** 2,
    )


def partition_points(points: Points, values: np.ndarray, class_count: int) -> list[np.ndarray]:
    """Return initial class indices for the corrected (C, n) `values` of `points`."""
    scaled = values / (points.noise + _MIN_NOISE)[:, None]
    weights = points.compute_flatness(_MAX_GRADIENT, 2)
    return list_partitions(scaled, weights, class_count, build_class_terms(class_count))


def fit_classes(
    points: Points, class_count: int, initial_means: np.ndarray | None = None
) -> Mixture[ConstantField]:
    """Minimize the default energy on corrected `points`, from any (m, C) `initial_means`."""
    terms = build_class_terms(class_count)
    weights = points.compute_flatness(_MAX_GRADIENT, 2)
    field = ConstantField(Observations(points.values, np.ones_like(points.values)))
    mixtures = []
    for indices in partition_points(points, points.values, class_count):
        mixture = initialize_mixture(field, indices, weights, terms)
        if initial_means is not None:
            means = mixture.classes.means
            rows, columns = linear_sum_assignment(np.square(initial_means[:, None] - means).sum(2))
            means[columns] = initial_means[rows]
        mixtures.append(run_em(mixture, weights, terms, _MAX_ITERATIONS, _TOLERANCE))
    best = min(mixtures, key=attrgetter("energy"))
    # The apply step ignores the class weights. The final energy keeps them only as far as they are
    # uneven, where a rare class would otherwise drift into a common one.
    redundancy = 1 - entr(best.classes.weights).sum() / np.log(max(len(best.memberships), 2))
    terms = replace(terms, prior_weight=min(1.5 * redundancy, terms.prior_weight))
    return run_em(best, weights, terms, _MAX_ITERATIONS, _TOLERANCE)


def fit_distinct_classes(points: Points, class_count: int) -> Mixture[ConstantField]:
    """Return `fit_classes` with the most classes, from 2 to `class_count`, that are all real."""
    mixture = fit_classes(points, class_count)
    while len(mixture.memberships) > 2 and (count := count_spurious_classes(points, mixture)):
        mixture = fit_classes(points, max(len(mixture.memberships) - count, 2))
    return mixture


def count_spurious_classes(points: Points, mixture: Mixture[ConstantField]) -> int:
    """Return how many classes only split the noise of another, or consist of boundary pixels."""
    is_member = classify_values(points.values, mixture) == np.c_[: len(mixture.memberships)]
    blurred_means = is_member @ points.blurred.T / (is_member.sum(1) + 1e-9)[:, None] / points.noise
    distances = np.linalg.norm(blurred_means[:, None] - blurred_means, axis=2)
    is_spurious = np.tril(distances < _MIN_SEPARATION, -1).any(1)
    for index, layer in find_boundary_layers(points, mixture).items():
        is_spurious[index] |= layer.core_fraction <= _MIN_CORE_FRACTION
    return int(is_spurious.sum())


def compute_score_slopes(mixture: Mixture[ConstantField]) -> np.ndarray:
    """Return the (K, C) gradients of the class scores, which are linear in the values."""
    return np.linalg.solve(mixture.classes.covariances[0], mixture.classes.means.T).T


def compute_log_likelihoods(values: np.ndarray, mixture: Mixture[ConstantField]) -> np.ndarray:
    """Return the (K, n) linear scores of (C, n) `values`, which the apply step also uses."""
    means = mixture.classes.means
    slopes = compute_score_slopes(mixture)
    return slopes @ values - (slopes * means).sum(1, keepdims=True) / 2


def classify_values(values: np.ndarray, mixture: Mixture[ConstantField]) -> np.ndarray:
    return compute_log_likelihoods(values, mixture).argmax(0)


class BoundaryLayer(NamedTuple):
    width: float  # in pixels
    core_fraction: float  # of the class's points, which have under half its median gradient


def find_boundary_layers(
    points: Points, mixture: Mixture[ConstantField]
) -> dict[int, BoundaryLayer]:
    """Return, by index, the classes that consist largely of pixels that mix their two neighbours.

    Such pixels are spread evenly between the two, so the class has no peak in the histogram, or
    is no wider than a sharp edge.
    """
    means, covariances, _ = mixture.classes
    indices = classify_values(points.values, mixture)
    layers = {}
    for index in range(1, len(means) - 1):
        span = means[index + 1] - means[index - 1]
        axis = np.linalg.solve(covariances[0], span)
        darker, center, brighter = means[index - 1 : index + 2] @ axis
        radius = min(center - darker, brighter - center) / 6
        targets = np.array([[center], [(darker + center) / 2], [(center + brighter) / 2]])
        is_near = np.abs(axis @ points.values - targets) < radius
        counts = np.count_nonzero(is_near & (np.abs(indices - index) <= 1), 1)
        gradient = points.gradient[indices == index]
        if not gradient.size:
            continue
        width = np.sqrt(np.square(span).mean()) / 2 / (np.quantile(gradient, 0.75) + 1e-6)
        if counts[0] < _MIN_PEAK_RATIO * counts[1:].mean() or width < _MAX_EDGE_WIDTH:
            is_central = (np.abs(axis @ points.blurred - center) < radius)[indices == index]
            is_core = gradient[is_central] < np.median(gradient) / 2
            layers[index] = BoundaryLayer(float(width), is_core.sum() / max(is_core.size, 1))
    return layers
