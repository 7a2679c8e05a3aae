"""Fits two Gaussian classes whose boundary is given."""

from typing import NamedTuple

import numpy as np

from napari_gmm._core.mixture.em import (
    Classes,
    ConstantField,
    EnergyTerms,
    Mixture,
    Observations,
    compute_costs,
    run_em,
    run_m_step,
)
from napari_gmm._core.numerics import F32

_MAX_ITERATIONS = 8
_TOLERANCE = 1e-3
_MAX_LOG_ODDS = 25.0


class TwoClasses(NamedTuple):
    """The darker class, then the brighter one, in the units of the values."""

    means: np.ndarray
    variances: np.ndarray
    weights: np.ndarray
    energies: tuple[float, ...]  # non-increasing, for values scaled to a variance of 1
    converged: bool


def refine_two_classes(values: np.ndarray, threshold: float) -> TwoClasses:
    """Run EM on finite 1D `values`, with the memberships constrained to cross at `threshold`.

    The memberships are logistic in the value, as in the apply step. If no value lies on one side
    of `threshold`, that class has a weight near 0 and its mean at `threshold`.
    """
    unit = float(np.std(values, dtype=float)) or 1.0
    # One point of negligible weight at the threshold keeps both classes defined.
    scaled = np.append((np.asarray(values, float) - threshold) / unit, 0).astype(F32)
    point_weights = np.full(len(scaled), 1 / len(values), F32)
    point_weights[-1] *= 1e-3
    is_bright = (np.sign(scaled) + 1) / 2
    memberships = np.array([1 - is_bright, is_bright])
    terms = EnergyTerms()
    field = ConstantField(Observations(scaled[None], np.ones_like(scaled)[None]))

    def run_constrained_e_step(
        observations: Observations, classes: Classes, previous: np.ndarray, terms: EnergyTerms
    ) -> tuple[np.ndarray, np.ndarray]:
        slope = np.ptp(classes.means) / (classes.weights[:, 0] @ classes.covariances[:, 0, 0])
        odds = np.exp((scaled * F32(slope)).clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS))
        updated = np.array([1 / (1 + odds), odds / (1 + odds)])
        costs = compute_costs(observations, classes, terms)
        return updated, (updated * (costs + np.log(updated))).sum(0)

    classes, _ = run_m_step(field.observations, memberships * point_weights, terms)
    start = Mixture(field, classes, memberships)
    mixture = run_em(
        start, point_weights, terms, _MAX_ITERATIONS, _TOLERANCE, run_constrained_e_step
    )
    means, covariances, weights = mixture.classes
    return TwoClasses(
        threshold + unit * means[:, 0],
        unit**2 * covariances[:, 0, 0],
        weights[:, 0],
        mixture.energies,
        mixture.converged,
    )
