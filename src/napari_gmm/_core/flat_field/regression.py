"""Robust regression of class levels: level = offset + class_mean[frame, class] * field[cell].

One class determines only the product of the field's amplitude and ``class_mean``. Two classes under
one field also determine the offset, because their contrast does not contain it.
"""

from dataclasses import dataclass

import numpy as np

from napari_gmm._core.flat_field.class_levels import MAD_TO_STD

_STUDENT_DEGREES = 4.0
_HALF_WEIGHT_COUNT = 4.0  # a cell with this many points of a class has half a full cell's weight
_MIN_RESIDUAL_STD = 1e-3  # of values whose magnitude is about 1
_MIN_GROUP_CELLS = 4
_MIN_MEAN_RATIO = 0.05
_MIN_SCENE_COUNT = 3
_MIN_COVERAGE = 0.5  # fraction of the cells
_RIDGE = 1e-7  # relative to the diagonal of a normal matrix
_TINY = 1e-12


@dataclass(frozen=True)
class LinearizedModel:
    """The weighted residuals at one field and offset, with each class mean at its optimum.

    A group is one class of one frame. `field` is (cells,), `is_bright` and `class_means` are
    (groups,), and `weights` and `residuals` are (groups, cells).
    """

    field: np.ndarray
    is_bright: np.ndarray
    class_means: np.ndarray
    weights: np.ndarray
    residuals: np.ndarray

    @classmethod
    def from_levels(
        cls, levels: np.ndarray, counts: np.ndarray, field: np.ndarray
    ) -> LinearizedModel:
        """`levels` and `counts` are (2, frames, cells); `levels` is (pixel - offset) / `field`."""
        is_used = (counts > 0).sum(2) >= _MIN_GROUP_CELLS
        levels = levels[is_used]
        counts = counts[is_used]
        precisions = counts / (counts + _HALF_WEIGHT_COUNT) / field
        deviations = (levels - _compute_medians(levels, counts > 0)) * field
        squared_errors = deviations**2 * precisions
        variances = MAD_TO_STD**2 * _compute_medians(squared_errors, counts > 0)
        variances = np.maximum(variances, _MIN_RESIDUAL_STD**2)
        weights = precisions / (variances + squared_errors / _STUDENT_DEGREES)
        class_means = (weights * levels) @ field**2 / (weights @ field**2)
        residuals = (levels - class_means[:, None]) * field
        return cls(field, is_used.nonzero()[0] == 1, class_means, weights, residuals)

    def compute_cell_corrections(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the change of log(field) that each cell indicates alone, and its precision."""
        precisions = self.class_means**2 @ self.weights * self.field**2
        scores = self.class_means @ (self.weights * self.residuals) * self.field
        return scores / (precisions + _TINY), precisions

    def solve_field_step(self, basis: np.ndarray, offset_step: float = 0.0) -> np.ndarray:
        """Return the Gauss-Newton step of the coefficients of `basis`, given that of the offset.

        The class means are eliminated by a Schur complement.
        """
        means = self.class_means
        weights = self.weights
        jacobian = basis * self.field[:, None]
        weighted_residuals = weights * (self.residuals - offset_step)
        couplings = (means[:, None] * weights * self.field) @ jacobian
        projection = couplings.T / (weights @ self.field**2)
        matrix = compute_normal_matrix(jacobian, means**2 @ weights) - projection @ couplings
        scores = (
            means @ weighted_residuals @ jacobian - projection @ weighted_residuals @ self.field
        )
        return np.linalg.solve(matrix, scores)

    def solve_offset_step(self, is_field_free: bool) -> float:
        """Return the Gauss-Newton step of the offset, with the class means free.

        If `is_field_free`, so is the field in every cell. The step then follows from comparing the
        classes, and not from which offset makes the field resemble a polynomial.
        """
        weights = self.weights
        weighted_residuals = weights * self.residuals
        matrix = np.diag(np.append(weights @ self.field**2, weights.sum()) * (1 + _RIDGE) + _TINY)
        matrix[-1, :-1] = matrix[:-1, -1] = weights @ self.field
        scores = np.append(weighted_residuals @ self.field, weighted_residuals.sum())
        if is_field_free:
            weighted_means = self.class_means[:, None] * weights
            couplings = np.vstack([weighted_means * self.field, weighted_means.sum(0)])
            projection = couplings / (self.class_means @ weighted_means + _TINY)
            matrix -= projection @ couplings.T
            scores -= projection @ (self.class_means @ weighted_residuals)
        return float(np.linalg.solve(matrix, scores)[-1])

    def has_varied_objects(self) -> bool:
        """Return whether the bright class covers many cells, or different ones in each frame.

        A few objects that stay in place do not separate their brightness from the illumination:
        their halos make the dark class agree with them.
        """
        is_present = self.weights[self.is_bright] > 0
        if not is_present.size:
            return False
        occupancy = is_present.mean(0)
        # The number of unrelated frames whose mean would vary as much as `occupancy` does.
        scene_count = is_present.var() / (occupancy.var() + _TINY)
        is_static = scene_count < min(_MIN_SCENE_COUNT, len(is_present) / 2)
        return bool(not is_static or occupancy.astype(bool).mean() >= _MIN_COVERAGE)

    def compute_covered_std(self, values: np.ndarray) -> float:
        """Return the std of the (cells,) `values` over the cells that contain both classes."""
        is_covered = self.weights[self.is_bright].any(0) & self.weights[~self.is_bright].any(0)
        return float(values[is_covered].std()) if is_covered.any() else 0.0

    def measure_disagreement(self, basis: np.ndarray) -> tuple[float, float] | None:
        """Return how much the shading of the two classes differs, or None with one class.

        The values are the RMS per column of `basis` of the difference in log(field), and of the
        spatial variation that it implies for the offset. Unlike a standard error, they include
        whatever varies slowly across the specimen.
        """
        if self.is_bright.all() or not self.is_bright.any():
            return None
        design = np.column_stack([np.ones(len(basis)), basis])
        means = []
        trends = []
        for is_member in (~self.is_bright, self.is_bright):
            weights = self.weights[is_member]
            means.append(np.average(self.class_means[is_member], weights=weights.sum(1)))
            scores = (weights * self.residuals[is_member]).sum(0) @ design
            trends.append(np.linalg.solve(compute_normal_matrix(design, weights.sum(0)), scores))
        difference = basis @ (means[1] * trends[0] - means[0] * trends[1])[1:]
        # The fitted offset has absorbed the difference along one direction.
        rms = self.compute_covered_std(difference) / np.sqrt(max(basis.shape[1] - 1, 1))
        # A regularized 1 / (means[0] * means[1]): a class at the offset has no shading to compare.
        product = abs(means[0] * means[1])
        gain = product / (product**2 + (_MIN_MEAN_RATIO * max(np.square(means))) ** 2 + _TINY)
        return rms * gain, rms / (abs(means[1] - means[0]) + _TINY)


def _compute_medians(values: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Return the (rows, 1) upper median of the valid values of each row."""
    sorted_values = np.sort(np.where(is_valid, values, np.inf))
    return np.take_along_axis(sorted_values, is_valid.sum(1, keepdims=True) // 2, 1)


def compute_normal_matrix(design: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the matrix of weighted least squares, with a ridge that keeps it invertible."""
    return design.T * weights @ design + np.eye(design.shape[1]) * (_RIDGE * weights.sum() + _TINY)
