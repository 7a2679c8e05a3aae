"""Fits the illumination of one channel: pixel = offset + field * (class mean + texture)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from napari_gmm._core.flat_field.class_levels import CellGrid, find_thresholds, measure_class_levels
from napari_gmm._core.flat_field.degree_selection import assign_folds, select_term_count
from napari_gmm._core.flat_field.polynomial import PolynomialField, compute_basis, list_terms
from napari_gmm._core.flat_field.regression import LinearizedModel
from napari_gmm._core.flat_field.sampling import BoxGrid

_DEGREES = (0, 1, 2, 3, 4, 6, 8, 10, 12)
_INITIAL_DEGREE = 2  # exact for a Gaussian vignette
_OFFSET_DEGREE = 8  # flattens any smooth field well enough to classify the points
_TREND_DEGREES = (2, 4)  # at which the shading of the two classes is compared
_CELLS_PER_DEGREE = 2
_MIN_OFFSET_SIGNIFICANCE = 2.78  # Student's t at 5%, with the 4 degrees of freedom of a 2D frame
_OFFSET_SHRINKAGE = 1.25  # standard deviations
_MAX_DEGREE_TOLERANCE = 0.02  # RMS of log(field)
_MAX_FIELD_SHRINKAGE = 0.03  # fraction of log(field)
_INITIAL_OFFSET_ITERATIONS = 4
_MAX_ITERATIONS = 12
_MAX_LOG_STEP = 0.5
_CONVERGED_LOG_STEP = 2e-3
_MAX_EXTRAPOLATION = 0.3  # of log(field), beyond its range over the cells with data

type _Classes = Literal["merged", "brightest", "both"]


@dataclass(frozen=True)
class _Estimate:
    coefficients: np.ndarray  # of the leading terms
    offset: float = 0.0

    def with_term_count(self, term_count: int) -> _Estimate:
        return replace(self, coefficients=np.pad(self.coefficients, (0, term_count))[:term_count])


def fit_flat_field(
    frames: np.ndarray,
    grid: BoxGrid,
    fits_offset: bool = True,
    check_cancelled: Callable[[], None] = lambda: None,
) -> tuple[PolynomialField, float]:
    """Fit one illumination to the samples of many frames, each with its own class means.

    Parameters
    ----------
    frames : ndarray of shape (frames, z, y, x)
        The box means of one channel, with NaN where excluded. At least one must be finite.
    grid : BoxGrid
        The positions of the boxes.
    fits_offset : bool
        Whether the pixels may contain an unknown constant that the field does not multiply.
    check_cancelled : callable
        Called in each iteration.

    Returns
    -------
    field : PolynomialField
        The illumination, up to a factor.
    offset : float
        The constant, or 0 if the frames do not determine one.
    """
    fitter = _FieldFitter(frames, grid, check_cancelled)
    estimate = _Estimate(np.zeros(fitter.count_terms(_INITIAL_DEGREE)))
    estimate = fitter.refine_estimate(estimate, "merged")
    # A background that is only the offset is flat, which is a stationary point of the joint fit.
    estimate = fitter.refine_estimate(estimate, "brightest")
    if fits_offset:
        estimate = fitter.estimate_offset(estimate)
    estimate = fitter.refine_estimate(estimate)
    estimate = fitter.refine_estimate(estimate.with_term_count(fitter.select_term_count(estimate)))
    estimate = fitter.shrink_field(estimate)
    return fitter.create_field(estimate), estimate.offset * fitter.intensity_scale


class _FieldFitter:
    def __init__(
        self, frames: np.ndarray, grid: BoxGrid, check_cancelled: Callable[[], None]
    ) -> None:
        self.intensity_scale = float(np.nanmean(np.abs(frames))) or 1.0
        self._frames = (frames / self.intensity_scale).astype(np.float32)
        self._grid = grid
        self._check_cancelled = check_cancelled
        self._cells = CellGrid.from_grid(grid)
        max_axis_degrees = [size // _CELLS_PER_DEGREE for size in self._cells.shape]
        self._terms = list_terms(max_axis_degrees, _DEGREES[-1])
        self._basis = compute_basis(self._cells.centers, grid.frame_shape, self._terms)
        self._has_data = np.isfinite(self._cells.group_points(frames)).any((0, 2))

    def count_terms(self, degree: int) -> int:
        return int(np.count_nonzero(self._terms.sum(1) <= degree))

    def _compute_log_field(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the polynomial at the cells that have data."""
        return self._basis[self._has_data, : len(coefficients)] @ coefficients

    def create_field(self, estimate: _Estimate) -> PolynomialField:
        log_field = self._compute_log_field(estimate.coefficients)
        return PolynomialField(
            self._grid.frame_shape,
            self._terms[: len(estimate.coefficients)],
            estimate.coefficients,
            (log_field.min() - _MAX_EXTRAPOLATION, log_field.max() + _MAX_EXTRAPOLATION),
        )

    def _linearize_model(self, estimate: _Estimate, classes: _Classes = "both") -> LinearizedModel:
        """Flatten the frames with `estimate`, classify their points, and measure the residuals."""
        self._check_cancelled()
        field = self.create_field(estimate)
        flattened = (self._frames - estimate.offset) / field.evaluate(self._grid.centers)
        thresholds = np.full(len(flattened), np.inf)
        if classes != "merged":
            thresholds = find_thresholds(flattened)
        levels, counts = measure_class_levels(self._cells.group_points(flattened), thresholds)
        if classes == "brightest":
            counts[0, np.isfinite(thresholds)] = 0
        cell_field = field.evaluate(self._cells.centers).ravel().astype(np.float64)
        return LinearizedModel.from_levels(levels, counts, cell_field)

    def refine_estimate(
        self, estimate: _Estimate, classes: _Classes = "both", fits_offset: bool = False
    ) -> _Estimate:
        """Alternate classification with Gauss-Newton steps."""
        basis = self._basis[:, : len(estimate.coefficients)]
        for _ in range(_MAX_ITERATIONS):
            model = self._linearize_model(estimate, classes)
            offset_step = model.solve_offset_step(is_field_free=True) if fits_offset else 0.0
            step = model.solve_field_step(basis, offset_step)
            log_step = np.abs(self._compute_log_field(step)).max()
            scale = _MAX_LOG_STEP / max(log_step, _MAX_LOG_STEP)
            estimate = _Estimate(
                estimate.coefficients + scale * step, estimate.offset + scale * offset_step
            )
            if log_step < _CONVERGED_LOG_STEP:
                break
        return estimate

    def _measure_disagreement(
        self, model: LinearizedModel, degree: int = _TREND_DEGREES[0]
    ) -> tuple[float, float] | None:
        return model.measure_disagreement(self._basis[:, : self.count_terms(degree)])

    def estimate_offset(self, initial: _Estimate) -> _Estimate:
        """Return an estimate with the smallest offset that is consistent with both classes.

        Too large an offset amplifies the field and its errors, so uncertainty shrinks it to 0.
        """
        # If the objects are evenly lit, an offset near the background would amplify its texture.
        if not self.select_term_count(initial, "brightest", (0, *_TREND_DEGREES)):
            return initial
        estimate = initial
        for _ in range(_INITIAL_OFFSET_ITERATIONS):
            model = self._linearize_model(estimate)
            if not model.has_varied_objects():
                return initial
            offset_step = model.solve_offset_step(is_field_free=False)
            estimate = replace(estimate, offset=estimate.offset + offset_step)
        estimate = estimate.with_term_count(self.count_terms(_OFFSET_DEGREE))
        estimate = self.refine_estimate(self.refine_estimate(estimate), fits_offset=True)
        offset_std = self._compute_offset_std(self._linearize_model(estimate))
        if abs(estimate.offset) <= _MIN_OFFSET_SIGNIFICANCE * offset_std:
            return initial
        margin = np.copysign(_OFFSET_SHRINKAGE * offset_std, estimate.offset)
        return replace(initial, offset=estimate.offset - margin)

    def _compute_offset_std(self, model: LinearizedModel) -> float:
        field_std = model.compute_covered_std(model.field)
        disagreements = [self._measure_disagreement(model, degree) for degree in _TREND_DEGREES]
        offset_variation = max(values[1] if values else np.inf for values in disagreements)
        return offset_variation / field_std if field_std else np.inf

    def select_term_count(
        self, estimate: _Estimate, classes: _Classes = "both", degrees: Sequence[int] = _DEGREES
    ) -> int:
        """Return the term count. Detail below the disagreement of the classes is not fitted."""
        model = self._linearize_model(estimate, classes)
        corrections, precisions = model.compute_cell_corrections()
        tolerance, _ = self._measure_disagreement(model) or (0.0, 0.0)
        return select_term_count(
            self._basis,
            np.log(model.field) + corrections,
            precisions,
            assign_folds(self._cells.shape),
            sorted(set(map(self.count_terms, degrees))),
            min(tolerance, _MAX_DEGREE_TOLERANCE),
        )

    def shrink_field(self, estimate: _Estimate) -> _Estimate:
        """Reduce the amplitude of log(field) by its uncertainty, up to _MAX_FIELD_SHRINKAGE.

        The fit includes some shading of the specimen, so it tends to overcorrect.
        """
        disagreement, _ = self._measure_disagreement(self._linearize_model(estimate)) or (0.0, 0.0)
        amplitude = self._compute_log_field(estimate.coefficients).std()
        shrinkage = min(disagreement / (amplitude or 1), _MAX_FIELD_SHRINKAGE)
        return replace(estimate, coefficients=(1 - shrinkage) * estimate.coefficients)
