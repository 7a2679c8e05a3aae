"""Selects the number of polynomial terms by cross-validation over blocks of the frame."""

import numpy as np

from napari_gmm._core.flat_field.regression import compute_normal_matrix
from napari_gmm._core.tile import Index

_FOLDS_PER_AXIS = 6


def assign_folds(cell_shape: Index) -> np.ndarray:
    """Return the fold of each cell. A fold spans all frames, to hold out static objects."""
    rows, columns = (
        indices * _FOLDS_PER_AXIS // size
        for indices, size in zip(np.indices(cell_shape)[1:], cell_shape[1:], strict=True)
    )
    return np.unique(rows * _FOLDS_PER_AXIS + columns, return_inverse=True)[1].ravel()


def select_term_count(
    basis: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    folds: np.ndarray,
    term_counts: list[int],
    tolerance: float,
) -> int:
    """Return how many leading columns of `basis` predict `values` on held-out `folds`.

    This is the first of `term_counts` whose mean squared error exceeds the minimum by at most one
    standard error, or by at most `tolerance` squared.
    """
    design = np.column_stack([np.ones(len(basis)), basis])
    matrix = compute_normal_matrix(design, weights)
    scores = (weights * values) @ design
    errors = np.zeros((len(term_counts), folds.max() + 1))
    for fold in range(errors.shape[1]):
        is_held_out = folds == fold
        rows = design[is_held_out]
        row_weights = weights[is_held_out]
        row_values = values[is_held_out]
        fold_matrix = matrix - rows.T * row_weights @ rows
        fold_scores = scores - (row_weights * row_values) @ rows
        for index, term_count in enumerate(term_counts):
            used = slice(term_count + 1)
            coefficients = np.linalg.solve(fold_matrix[used, used], fold_scores[used])
            errors[index, fold] = row_weights @ (rows[:, used] @ coefficients - row_values) ** 2
    excess = errors - errors[errors.sum(1).argmin()]
    max_excess = np.maximum(excess.std(1) * np.sqrt(errors.shape[1]), tolerance**2 * weights.sum())
    return term_counts[(excess.sum(1) <= max_excess).argmax()]
