"""The energy of the local GMM, and the E and M steps that minimize it.

With point weights w, memberships u, class weights gamma and residuals r = values - gains * mean,

    J = sum_i w_i sum_k u_ik [ r' inv(S_k) r / 2 + ln det(S_k) / 2 - prior_weight * ln gamma_k
                               + temperature * ln u_ik + (terms of the field and neighbourhood) ]

`EnergyTerms` and the field state how the published and the default form differ.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import numpy as np

_MIN_MEMBERSHIP = 1e-12  # keeps an empty class defined, and float32 products free of denormals
_PARTIAL_VOLUME_VARIANCE = 3.0  # relative to the variance of a pure class
_PSEUDO_COUNT = 0.1  # points that the Dirichlet prior adds to each cell


@dataclass(frozen=True)
class EnergyTerms:
    """The options of the energy. The defaults give the published form without smoothing."""

    prior_weight: float = 1.0
    temperature: float = 1.0
    is_pooled: bool = False  # whether all classes share one covariance matrix
    has_partial_volumes: bool = False  # a component halfway between consecutive classes
    cells: np.ndarray | None = None  # for local class weights, the (n,) cell index of each point
    outlier_cost: float = np.inf  # of a point that belongs to no class
    min_variance: float = 1e-6  # added to each squared residual
    smoothing: float = 0.0
    average_neighbors: Callable[[np.ndarray], np.ndarray] | None = None  # N, on (K, n) memberships


class Observations(NamedTuple):
    """n points under a field. A point of class k has the expected value `gains * means[k]`."""

    values: np.ndarray  # (C, n)
    gains: np.ndarray  # (C, n)
    variance: np.ndarray | None = None  # (n,), added to the squared residual of a single channel
    log_jacobian: np.ndarray | float = 0.0  # (n,)


class Classes(NamedTuple):
    """K components. With partial-volume components, the pure classes are at the even indices."""

    means: np.ndarray  # (K, C)
    covariances: np.ndarray  # (K, C, C)
    weights: np.ndarray  # (K, cells)


class Field(Protocol):
    @property
    def observations(self) -> Observations: ...

    def update(self, classes: Classes, masses: np.ndarray, residuals: np.ndarray) -> Self:
        """Return a field of lower energy. `masses` is (K, n): point weights times memberships."""


@dataclass(frozen=True)
class ConstantField:
    """A field that is not fitted."""

    observations: Observations

    def update(self, classes: Classes, masses: np.ndarray, residuals: np.ndarray) -> Self:
        return self


@dataclass(frozen=True)
class Mixture[FieldType: Field]:
    """The state of the minimization. `energies` ends with the energy of this state."""

    field: FieldType
    classes: Classes
    memberships: np.ndarray  # (K, n); what a column lacks of 1 is the outlier membership
    energies: tuple[float, ...] = ()
    converged: bool = False

    @property
    def energy(self) -> float:
        return self.energies[-1]


def compute_residuals(observations: Observations, means: np.ndarray) -> np.ndarray:
    """Return the (K, C, n) residuals."""
    values = observations.values
    return values - observations.gains * means.astype(values.dtype)[:, :, None]


def transform_channels(matrices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `matrices @ values` in the dtype of `values`. BLAS is slow for 1 x 1 matrices."""
    matrices = matrices.astype(values.dtype)
    return matrices * values if values.shape[-2] == 1 else matrices @ values


def compute_costs(observations: Observations, classes: Classes, terms: EnergyTerms) -> np.ndarray:
    """Return the (K, n) energy of each point in each class, without the neighbourhood term."""
    residuals = compute_residuals(observations, classes.means)
    precisions = np.linalg.inv(classes.covariances) / 2
    costs = np.einsum("kcn,kcn->kn", transform_channels(precisions, residuals), residuals)
    constants = np.linalg.slogdet(classes.covariances)[1] / 2
    constants += terms.min_variance * precisions.trace(axis1=1, axis2=2)
    cell_costs = constants[:, None] - terms.prior_weight * np.log(classes.weights)
    cell_costs = cell_costs.astype(costs.dtype)
    costs += cell_costs if terms.cells is None else cell_costs.take(terms.cells, 1)
    if observations.variance is not None:
        costs += precisions[:, 0] * observations.variance + observations.log_jacobian
    return costs


def run_e_step(
    observations: Observations, classes: Classes, previous: np.ndarray, terms: EnergyTerms
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (K, n) memberships that follow `previous`, and the (n,) energy of each point."""
    costs = compute_costs(observations, classes, terms)
    if terms.average_neighbors:
        disagreement = 1 - terms.average_neighbors(previous)
        costs = costs + terms.smoothing * disagreement
    min_costs = np.minimum(costs.min(0), terms.outlier_cost)
    min_exponent = float(np.log(_MIN_MEMBERSHIP))
    memberships = np.subtract(min_costs, costs, out=costs)
    memberships *= 1 / terms.temperature
    np.exp(np.maximum(memberships, min_exponent, out=memberships), out=memberships)
    outlier_exponents = (min_costs - terms.outlier_cost) / terms.temperature
    totals = memberships.sum(0) + np.exp(np.maximum(outlier_exponents, min_exponent))
    memberships /= totals
    energies = min_costs - terms.temperature * np.log(totals)
    if terms.average_neighbors:  # replace the linearized neighbourhood term with the exact one
        exact = (1 - terms.average_neighbors(memberships)) / 2
        energies += terms.smoothing * (memberships * (exact - disagreement)).sum(0)
    return memberships, energies


def run_m_step(
    observations: Observations,
    masses: np.ndarray,
    terms: EnergyTerms,
    previous: Classes | None = None,
) -> tuple[Classes, np.ndarray]:
    """Return the classes of lowest energy for (K, n) `masses`, and their (K, C, n) residuals.

    The means of several channels depend on their correlation, which is taken from `previous`.
    """
    values, gains, variance, _ = observations
    identity = np.eye(len(values))
    sizes = masses.sum(1).astype(float)
    weighted_gains = (masses[:, None] * gains).reshape(-1, masses.shape[1])
    products = (weighted_gains @ np.vstack([values, gains]).T).reshape(
        len(masses), len(values), 2, -1
    )
    precisions = np.linalg.inv(previous.covariances) if previous else identity
    moments = (precisions * products[:, :, 0]).sum(2)
    hessians = precisions * products[:, :, 1]
    mixing = np.eye(len(masses))
    variance_ratios = np.ones(len(masses))
    if terms.has_partial_volumes:
        doubled = np.eye(len(masses) // 2 + 1).repeat(2, 0)
        mixing = (doubled[1:] + doubled[:-1]) / 2
        variance_ratios[1::2] = _PARTIAL_VOLUME_VARIANCE
    moments = mixing.T @ moments
    hessian = np.einsum("jk,jl,jab->kalb", mixing, mixing, hessians).reshape(moments.size, -1)
    means = mixing @ np.linalg.solve(hessian, moments.ravel()).reshape(moments.shape)
    residuals = compute_residuals(observations, means)
    scatter = ((masses[:, None] * residuals) @ residuals.mT).astype(float)
    if variance is not None:
        scatter += (masses @ variance)[:, None, None]
    covariances = scatter / sizes[:, None, None] + terms.min_variance * identity
    # A partial-volume component shares its covariance with the class before it, if not with all.
    groups = np.arange(len(sizes)) // (1 + terms.has_partial_volumes) * (not terms.is_pooled)
    group_sizes = (groups[:, None] == groups) * sizes
    pooling = np.outer(variance_ratios / group_sizes.sum(1), 1 / variance_ratios) * group_sizes
    covariances = np.einsum("jk,kab->jab", pooling, covariances)
    counts = sizes[:, None]
    if terms.cells is not None:
        counts = np.array([np.bincount(terms.cells, row) for row in masses])
        counts += _PSEUDO_COUNT / masses.size
    return Classes(means, covariances, counts / counts.sum(0)), residuals


def run_em[FieldType: Field](
    mixture: Mixture[FieldType],
    point_weights: np.ndarray,
    terms: EnergyTerms,
    max_iterations: int,
    tolerance: float,
    e_step: Callable[..., tuple[np.ndarray, np.ndarray]] = run_e_step,
) -> Mixture[FieldType]:
    """Update the memberships, classes and field in turn, until J falls by less than `tolerance`.

    `point_weights` sum to 1. A step that raises J is discarded, and ends the iteration.
    """
    field = mixture.field
    classes = mixture.classes
    mixture = replace(mixture, energies=())
    for _ in range(max_iterations):
        if mixture.energies:
            masses = mixture.memberships * point_weights
            classes, residuals = run_m_step(field.observations, masses, terms, classes)
            field = field.update(classes, masses, residuals)
        memberships, point_energies = e_step(
            field.observations, classes, mixture.memberships, terms
        )
        energy = float(point_energies @ point_weights)
        if terms.cells is not None:  # the Dirichlet prior of the weights
            energy -= _PSEUDO_COUNT / memberships.size * float(np.log(classes.weights).sum())
        decrease = mixture.energy - energy if mixture.energies else np.inf
        if decrease >= 0:
            mixture = Mixture(field, classes, memberships, (*mixture.energies, energy))
        if not decrease >= tolerance:
            return replace(mixture, converged=True)
    return mixture


def initialize_mixture[FieldType: Field](
    field: FieldType, class_indices: np.ndarray, point_weights: np.ndarray, terms: EnergyTerms
) -> Mixture[FieldType]:
    """Return the mixture of a hard assignment, in which the index -1 marks an outlier."""
    is_member = class_indices == np.unique(class_indices[class_indices >= 0])[:, None]
    memberships = np.maximum(is_member, _MIN_MEMBERSHIP).astype(point_weights.dtype)
    if terms.has_partial_volumes:
        memberships = np.insert(memberships, range(1, len(memberships)), _MIN_MEMBERSHIP, 0)
    classes, _ = run_m_step(field.observations, memberships * point_weights, terms)
    if terms.has_partial_volumes:  # they have no members yet, so start from even weights
        weights = np.ones_like(classes.weights)
        weights[1::2] /= _PARTIAL_VOLUME_VARIANCE
        classes = classes._replace(weights=weights / weights.sum(0))
    return Mixture(field, classes, memberships)


def compute_expected_dice(memberships: np.ndarray) -> float:
    """Return the mean Dice of the most probable classes, if (K, n) `memberships` are calibrated."""
    is_labeled = memberships.argmax(0) == np.arange(len(memberships))[:, None]
    overlaps = (memberships * is_labeled).sum(1)
    return float(np.mean(2 * overlaps / (memberships.sum(1) + is_labeled.sum(1) + 1e-12)))
