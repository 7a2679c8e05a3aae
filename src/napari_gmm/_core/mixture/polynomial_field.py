"""The default bias field: a point of class k has the mean  c_k + h * (1 + slope * c_k).

The offset h is a polynomial. The slope is 0 for a field that adds, and 1 / (distance from the
intensity 0) for one that multiplies.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np
from numpy.polynomial.legendre import legvander

from napari_gmm._core.bias_field import MIN_GAIN
from napari_gmm._core.frame_fit import BiasField
from napari_gmm._core.mixture.em import Classes, Observations, transform_channels
from napari_gmm._core.mixture.points import Points
from napari_gmm._core.normalization import IntensityNormalization
from napari_gmm._core.numerics import F32

_MAX_GRADIENT = 0.025  # of the intensity range per pixel; steeper points hardly inform the field
_MASK_EDGE_WEIGHT = 0.05  # a loose mask adds a shell of other material, which mimics shading
_OVERRELAXATION = 1.5  # any factor below 2 lowers a quadratic energy
_MIN_POINTS_PER_TERM = 20
_MIN_LEVEL_SLOPE = 0.2  # an additive field is reported relative to 5 times the intensity range
_NODE_COUNT_BY_NDIM = {1: 129, 2: 49, 3: 21}


@dataclass(frozen=True)
class PolynomialBasis:
    """Products of Legendre polynomials at n points, in order of total degree."""

    points: Points
    weights: np.ndarray  # (n,)
    powers: np.ndarray  # (terms, 3)
    design: np.ndarray  # (terms, n)
    gram: np.ndarray  # (terms, terms), under the point weights

    @classmethod
    def from_points(cls, points: Points, powers: np.ndarray) -> Self:
        design = np.ones((len(powers), len(points.gradient)), F32)
        for coordinates, axis_powers in zip(points.coordinates, powers.T, strict=True):
            if axis_powers.any():
                design *= legvander(coordinates, axis_powers.max()).T[axis_powers]
        weights = points.compute_flatness(_MAX_GRADIENT, 4)
        weights[points.find_mask_edge()] *= _MASK_EDGE_WEIGHT
        weights /= weights.sum()
        scaled = design * np.sqrt(weights)
        return cls(points, weights, powers, design, scaled @ scaled.T + 1e-6 * np.eye(len(powers)))

    @property
    def degree(self) -> int:
        return int(self.powers[-1].sum())

    @cached_property
    def inverse_gram(self) -> np.ndarray:
        return np.linalg.inv(self.gram)

    def truncate(self, degree: int) -> PolynomialBasis:
        count = np.count_nonzero(self.powers.sum(1) <= degree)
        gram = self.gram[:count, :count]
        return replace(self, powers=self.powers[:count], design=self.design[:count], gram=gram)

    def project(self, values: np.ndarray) -> np.ndarray:
        """Return the (C, terms) weighted least-squares coefficients of (C, n) `values`."""
        return (values * self.weights) @ self.design.T @ self.inverse_gram

    def evaluate(self, coefficients: np.ndarray) -> np.ndarray:
        return coefficients.astype(F32) @ self.design


def list_powers(points: Points, degree: int) -> np.ndarray:
    """Return the (terms, 3) powers up to `degree`, or up to the degree that `points` determine."""
    ranges = [range(min(degree, (size - 1) // 2) + 1) for size in points.indices.shape[1:]]
    powers = np.array(sorted((p for p in product(*ranges) if sum(p) <= degree), key=sum))
    if degree and len(powers) * _MIN_POINTS_PER_TERM > len(points.gradient):
        return list_powers(points, degree - 1)
    return powers


@dataclass(frozen=True)
class PolynomialField:
    basis: PolynomialBasis
    coefficients: np.ndarray  # (C, terms)
    slopes: np.ndarray  # (C,)
    is_slope_fixed: bool = False

    @cached_property
    def offsets(self) -> np.ndarray:
        """The (C, n) values of h."""
        return self.basis.evaluate(self.coefficients)

    @cached_property
    def observations(self) -> Observations:
        gains = 1 + self.slopes.astype(F32)[:, None] * self.offsets
        return Observations(self.basis.points.values - self.offsets, gains)

    def remove_from(self, values: np.ndarray) -> np.ndarray:
        """Return (C, n) `values` with the field removed."""
        return (values - self.offsets) / np.maximum(self.observations.gains, F32(MIN_GAIN))

    def center(self) -> Self:
        """Return the same field with a mean offset of 0. The class means take up the difference."""
        mean_offsets = self.offsets.mean(1, dtype=float)
        coefficients = self.coefficients.copy()
        coefficients[:, 0] -= mean_offsets
        return replace(self, coefficients=coefficients / (1 + self.slopes * mean_offsets)[:, None])

    def with_basis(self, basis: PolynomialBasis) -> Self:
        """Return the nearest field in `basis`, which has the same points."""
        return replace(self, basis=basis, coefficients=basis.project(self.offsets))

    def update(self, classes: Classes, masses: np.ndarray, residuals: np.ndarray) -> Self:
        """Take one preconditioned gradient step, with an exact line search."""
        if not self.basis.degree:
            return self
        covariance = classes.covariances[0]
        precision = np.linalg.inv(classes.covariances)
        forces = transform_channels(precision, residuals) * masses[:, None]
        means = classes.means.astype(F32)
        class_gains = 1 + self.slopes.astype(F32) * means
        gradient = np.einsum("kc,kcn->cn", class_gains, forces) @ self.basis.design.T
        direction = covariance @ gradient @ self.basis.inverse_gram
        change = class_gains[:, :, None] * self.basis.evaluate(direction)
        weighted_change = transform_channels(precision, change) * masses[:, None]
        curvature = np.vdot(weighted_change, change) + 1e-20
        step = _OVERRELAXATION * np.vdot(gradient, direction) / curvature
        field = replace(self, coefficients=self.coefficients + step * direction)
        if self.is_slope_fixed:
            return field
        forces -= F32(step) * weighted_change
        regressors = means[:, :, None] * field.offsets
        hessian = (precision * ((regressors * masses[:, None]) @ regressors.mT)).sum(0)
        hessian += np.eye(len(hessian)) * (1e-3 + 1e-5 * hessian.trace())
        slope_gradient = np.einsum("kcn,kcn->c", regressors, forces)
        slopes = self.slopes + np.linalg.solve(hessian, slope_gradient)
        slope_change = field.clip_slopes(slopes, means) - self.slopes
        step = slope_gradient @ slope_change / (slope_change @ hessian @ slope_change + 1e-20)
        return replace(field, slopes=self.slopes + np.clip(step, 0, 1) * slope_change)

    def clip_slopes(self, slopes: np.ndarray, means: np.ndarray) -> np.ndarray:
        """Limit `slopes` so that no class and no point has a negative gain."""
        lowest = np.minimum(means.min(0), self.offsets.min(1) / (1 - MIN_GAIN))
        return slopes.clip(0, 1 / np.maximum(-lowest, 0.05))

    def to_bias_field(self, normalization: IntensityNormalization) -> BiasField:
        """Return the field on a grid of nodes, in image units."""
        node_count = _NODE_COUNT_BY_NDIM[self.basis.points.ndim]
        powers = self.basis.powers
        tables = [
            legvander(np.linspace(-1, 1, node_count if top else 1), top) for top in powers.max(0)
        ]
        cube = np.zeros((len(self.slopes), *powers.max(0) + 1))
        cube[:, *powers.T] = self.coefficients
        nodes = np.einsum("cijk,zi,yj,xk->zyxc", cube, *tables, optimize=True)
        # Far outside a mask the polynomial is unconstrained.
        margin = np.ptp(self.offsets, axis=1) / 8
        nodes = nodes.clip(self.offsets.min(1) - margin, self.offsets.max(1) + margin)
        unit = normalization.unit
        level = unit / np.maximum(self.slopes, _MIN_LEVEL_SLOPE)
        if self.is_slope_fixed:
            level = normalization.origin
        shift = np.maximum(nodes * unit, (MIN_GAIN - 1) * level)
        return BiasField(
            shift=np.ascontiguousarray(np.moveaxis(shift, 3, 0)),
            pivot=normalization.origin,
            slope=1 / level if self.is_slope_fixed else self.slopes / unit,
            level=level,
        )
