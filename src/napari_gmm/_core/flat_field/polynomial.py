"""The logarithm of the illumination, as a Legendre polynomial over the frame."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.legendre import legvander

from napari_gmm._core.tile import Index


def list_terms(max_axis_degrees: Sequence[int], max_degree: int) -> np.ndarray:
    """Return the (n, 3) degrees along Z, Y and X of each non-constant term, by total degree."""
    terms = np.indices([degree + 1 for degree in max_axis_degrees]).reshape(3, -1).T
    terms = terms[np.argsort(terms.sum(1), kind="stable")]
    return terms[terms.sum(1) <= max_degree][1:]


def _compute_axis_bases(
    coordinates: Sequence[np.ndarray], frame_shape: Index, terms: np.ndarray
) -> list[np.ndarray]:
    return [
        legvander((2 * axis_coordinates + 1) / size - 1, degree)
        for axis_coordinates, size, degree in zip(
            coordinates, frame_shape, terms.max(0, initial=0), strict=True
        )
    ]


def compute_basis(
    coordinates: Sequence[np.ndarray], frame_shape: Index, terms: np.ndarray
) -> np.ndarray:
    """Return the (points, terms) design matrix on the grid of Z, Y and X pixel `coordinates`."""
    z, y, x = (
        basis[:, degrees]
        for basis, degrees in zip(
            _compute_axis_bases(coordinates, frame_shape, terms), terms.T, strict=True
        )
    )
    return (z[:, None, None] * y[:, None] * x).reshape(len(z) * len(y) * len(x), len(terms))


@dataclass(frozen=True)
class PolynomialField:
    """exp(polynomial). `log_range` bounds the polynomial, which diverges far from any data."""

    frame_shape: Index
    terms: np.ndarray
    coefficients: np.ndarray
    log_range: tuple[float, float]

    def evaluate(self, coordinates: Sequence[np.ndarray]) -> np.ndarray:
        """Return the float32 field on the grid of Z, Y and X pixel `coordinates`."""
        bases = _compute_axis_bases(coordinates, self.frame_shape, self.terms)
        values = np.zeros([basis.shape[1] for basis in bases], np.float32)
        values[*self.terms.T] = self.coefficients
        for basis in bases:  # each product moves its axis to the end
            values = np.tensordot(values, basis.astype(np.float32), (0, 1))
        return np.exp(values.clip(*self.log_range, out=values), out=values)
