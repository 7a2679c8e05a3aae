"""Fits the default bias field from several initializations, and selects its degree.

The energy is the likelihood with local class weights and partial-volume components. Without them,
a region that is rich in one class, or in thin structures, would pull the field.
"""

from dataclasses import replace
from operator import attrgetter

import numpy as np

from napari_gmm._core.mixture.classes import partition_points
from napari_gmm._core.mixture.em import (
    EnergyTerms,
    Mixture,
    compute_residuals,
    initialize_mixture,
    run_em,
)
from napari_gmm._core.mixture.points import Points
from napari_gmm._core.mixture.polynomial_field import PolynomialBasis, PolynomialField, list_powers
from napari_gmm._core.numerics import F32

type FieldMixture = Mixture[PolynomialField]

_DEGREES_BY_NDIM = {1: (3, 4, 6, 8), 2: (3, 4, 6, 8), 3: (3, 4, 6)}  # the search raises the degree
_TOLERANCE = 1.5e-3
_INITIAL_ITERATIONS = 7
_FINAL_ITERATIONS = 12
_FINAL_TOLERANCE = 5e-4
_MIN_DEGREE_SAVING = 0.04
_MAX_RESTARTS = 3
_MAX_RESTART_TERMS = 45
_MIN_RESTART_FRACTION = 0.004  # of the points, which must change class
_TUKEY_CUTOFF = 6.0  # in median absolute differences; a larger difference crosses an edge
_BLOCK_COUNT = 250
_TERM_PENALTY = 3.0  # in units of the energy that a term saves by fitting noise and texture
_STIFF_DEGREE = 4  # above it, a field starts to imitate the layout of the classes
_FIELD_PENALTY = 0.03
_MAX_MULTIPLICATIVE_LOSS = 0.12  # the fraction of the field's energy saving

_get_energy = attrgetter("energy")


def _build_terms(points: Points) -> EnergyTerms:
    return EnergyTerms(
        is_pooled=True,
        has_partial_volumes=True,
        cells=points.cells,
        outlier_cost=5.0,
        min_variance=2e-4,
    )


def _refine(
    mixture: FieldMixture, max_iterations: int = 25, tolerance: float = _TOLERANCE
) -> FieldMixture:
    basis = mixture.field.basis
    return run_em(mixture, basis.weights, _build_terms(basis.points), max_iterations, tolerance)


def _refine_in_basis(mixture: FieldMixture, basis: PolynomialBasis) -> FieldMixture:
    return _refine(replace(mixture, field=mixture.field.with_basis(basis)))


def _initialize_classes(field: PolynomialField, class_count: int) -> FieldMixture:
    """Return the best mixture that a partition of the values under `field` leads to."""
    points = field.basis.points
    starts = (
        initialize_mixture(field, indices, field.basis.weights, _build_terms(points))
        for indices in partition_points(points, field.remove_from(points.values), class_count)
    )
    return min(
        (_refine(start, _INITIAL_ITERATIONS, 3 * _TOLERANCE) for start in starts), key=_get_energy
    )


def _initialize_field(basis: PolynomialBasis, coefficients: np.ndarray) -> PolynomialField:
    """Return the centred field. Its slopes are the growth of the local contrast with the offset."""
    field = PolynomialField(basis, coefficients, np.zeros(len(coefficients))).center()
    values = field.observations.values
    weights = basis.weights
    contrast = np.minimum(np.abs(values - (values @ weights)[:, None]), 1)
    offsets = field.offsets - (field.offsets @ weights)[:, None]
    growth = (contrast * offsets) @ weights / (np.square(offsets) @ weights + 1e-3)
    slopes = growth / (contrast @ weights + 1e-9)
    darkest = np.quantile(values, [0.02], axis=1)
    return replace(field, slopes=0.8 * field.clip_slopes(slopes / 0.8, darkest))


def _fit_differences(basis: PolynomialBasis, values: np.ndarray) -> np.ndarray:
    """Return the (C, terms) polynomial with the neighbour differences of `values`, except at edges.

    It needs no classes, so it also holds where regions are as wide as the shading.
    """
    first, second = basis.points.find_neighbor_pairs()
    design = basis.design.take(first, 1) - basis.design.take(second, 1)
    differences = values[:, first] - values[:, second]
    weights = np.minimum(basis.weights[first], basis.weights[second])
    weight_roots = np.sqrt(weights / (weights + 0.03 * basis.weights.max()))
    coefficients = np.zeros((len(values), len(design)))
    for _ in range(4 if len(first) else 0):  # iteratively reweighted least squares
        distances = np.linalg.norm(differences - coefficients.astype(F32) @ design, axis=0)
        ratios = np.minimum(distances / (_TUKEY_CUTOFF * np.median(distances) + 1e-4), 1)
        roots = weight_roots * (1 - np.square(ratios))
        scaled = design * roots
        gram = scaled @ scaled.T + 1e-3 * np.eye(len(design))
        coefficients = np.linalg.solve(gram, scaled @ (differences * roots).T).T
    coefficients[:, 0] -= basis.evaluate(coefficients) @ basis.weights
    return coefficients


def _restart_from_residuals(mixture: FieldMixture) -> FieldMixture:
    """Return a mixture of lower energy if the field has bent to give a region the wrong class.

    The residuals in such a region still have the gradient of the field's error.
    """
    means = mixture.classes.means[::2]
    field = mixture.field
    residuals = compute_residuals(field.observations, means)
    nearest = np.square(residuals).sum(1).argmin(0)
    class_gains = np.maximum(1 + field.slopes * means, 0.2).astype(F32)
    errors = np.take_along_axis(residuals / class_gains[..., None], nearest[None, None], 0)[0]
    field = replace(field, coefficients=field.coefficients + _fit_differences(field.basis, errors))
    distances = np.square(compute_residuals(field.observations, means)).sum(1)
    if (distances.argmin(0) != nearest) @ field.basis.weights < _MIN_RESTART_FRACTION:
        return mixture
    restart = _initialize_classes(field, len(means))
    return _refine(restart) if restart.energy < mixture.energy - _TOLERANCE else mixture


def _search_minimum(basis: PolynomialBasis, flat: FieldMixture, class_count: int) -> FieldMixture:
    """Return the best mixture at the first degree that saves little energy, or at the highest."""
    points = basis.points
    degrees = sorted({min(degree, basis.degree) for degree in _DEGREES_BY_NDIM[points.ndim]})
    stiff = basis.truncate(degrees[0])
    starts = [_refine(replace(flat, field=flat.field.with_basis(stiff)), _INITIAL_ITERATIONS)]
    for coefficients in (
        stiff.project(points.values.clip(-1, 1)),
        _fit_differences(stiff, points.values),
    ):
        starts.append(_initialize_classes(_initialize_field(stiff, coefficients), class_count))
    best = _refine(min(starts, key=_get_energy))
    for degree in degrees[1:]:
        stiffer_energy = best.energy
        best = _refine_in_basis(best, basis.truncate(degree))
        for _ in range(_MAX_RESTARTS if len(best.field.basis.powers) <= _MAX_RESTART_TERMS else 0):
            previous = best
            if (best := _restart_from_residuals(best)) is previous:
                break
        if best.energy > stiffer_energy - _MIN_DEGREE_SAVING:
            break
    return best


def _estimate_term_saving(mixture: FieldMixture) -> np.ndarray:
    """Return the (C,) energy that a polynomial term saves by fitting noise and texture.

    It is the mean saving of a constant offset in one block of the frame, so it accounts for the
    spatial correlation of the residuals.
    """
    basis = mixture.field.basis
    residuals = compute_residuals(mixture.field.observations, mixture.classes.means)
    whitening = np.linalg.inv(np.linalg.cholesky(mixture.classes.covariances[0]))
    forces = whitening @ np.einsum("kn,kcn->cn", mixture.memberships * basis.weights, residuals)
    side = round(_BLOCK_COUNT ** (1 / basis.points.ndim))
    positions = ((basis.points.coordinates + 1) * side / 2).astype(int)
    blocks = np.ravel_multi_index(tuple(positions), (side,) * 3, mode="clip")
    squares = np.array([np.square(np.bincount(blocks, force)).sum() for force in forces])
    free_fraction = 1 - len(basis.powers) / len(np.unique(blocks))
    return squares / 2 / max(free_fraction, 0.3)


def _select_degree(flat: FieldMixture, flexible: FieldMixture, is_field_required: bool) -> int:
    """Return the degree of lowest penalized energy, as predicted by truncating `flexible`."""
    basis = flexible.field.basis
    orthonormal = flexible.field.coefficients @ np.linalg.cholesky(basis.gram)
    squares = (orthonormal * np.linalg.solve(flexible.classes.covariances[0], orthonormal)).sum(0)
    is_dropped = basis.powers.sum(1) > np.arange(basis.degree + 1)[:, None]
    losses = np.log1p(is_dropped @ squares)
    scores = (flat.energy - flexible.energy) * losses / (losses[0] + 1e-12)
    savings = _estimate_term_saving(flexible)
    term_counts = (~is_dropped).sum(1) - 1
    scores += savings.sum() * term_counts
    # An evenly lit frame must get no field, so having one at all needs stronger evidence.
    penalty = _TERM_PENALTY * savings.max()
    strict_scores = scores + penalty * term_counts + _FIELD_PENALTY
    scores += penalty * (~is_dropped & (basis.powers.sum(1) > _STIFF_DEGREE)).sum(1)
    has_field = is_field_required or strict_scores[1:].min() < scores[0]
    return 1 + int(scores[1:].argmin()) if has_field else 0


def fit_field(
    lattices: list[Points],
    class_count: int,
    degree: int | None,
    is_field_required: bool,
    zero_level: np.ndarray,
) -> PolynomialField | None:
    """Return the centred field on the last of `lattices`, or None for an evenly lit frame.

    The search runs on the first lattice. It does not depend on `degree`, so passing the selected
    degree reproduces the field. `zero_level` is the (C,) normalized value of the intensity 0.
    """
    coarse, dense = lattices
    max_degree = max(_DEGREES_BY_NDIM[coarse.ndim][-1], degree or 0)
    basis = PolynomialBasis.from_points(coarse, list_powers(coarse, max_degree))
    if not basis.degree:
        return None
    no_offsets = np.zeros((len(zero_level), 1))
    flat = _initialize_classes(_initialize_field(basis.truncate(0), no_offsets), class_count)
    flexible = _search_minimum(basis, flat, class_count)
    # The search may have found better classes, which are no evidence of a field.
    flat = min(flat, _refine_in_basis(flexible, flat.field.basis), key=_get_energy)
    degree = degree or _select_degree(flat, flexible, is_field_required)
    if not degree:
        return None
    mixture = _refine_in_basis(flexible, basis.truncate(degree))
    if (zero_level < 0).all():
        field = replace(mixture.field, slopes=-1 / zero_level, is_slope_fixed=True)
        multiplicative = _refine(replace(mixture, field=field))
        max_loss = _MAX_MULTIPLICATIVE_LOSS * (flat.energy - mixture.energy) + 10 * _TOLERANCE
        if multiplicative.energy < mixture.energy + max_loss:
            mixture = multiplicative
    field = replace(
        mixture.field, basis=PolynomialBasis.from_points(dense, mixture.field.basis.powers)
    )
    weights = mixture.classes.weights.mean(1, keepdims=True).repeat(dense.cells.max() + 1, 1)
    mixture = replace(mixture, field=field, classes=mixture.classes._replace(weights=weights))
    # With the classes identified, each can have its own variance: the most uniform one leads.
    terms = replace(_build_terms(dense), is_pooled=False)
    return run_em(
        mixture, field.basis.weights, terms, _FINAL_ITERATIONS, _FINAL_TOLERANCE
    ).field.center()
