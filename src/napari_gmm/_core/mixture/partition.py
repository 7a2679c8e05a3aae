"""Initial class assignments, at the global minimum of the energy of a hard partition."""

from dataclasses import replace

import numpy as np

from napari_gmm._core.mixture.em import EnergyTerms

_BIN_COUNT = 80
_LOG_OFFSET = 1.75  # in intensity ranges below the darkest values
_INFEASIBLE_COST = 1e6


def _compress_bright_values(values: np.ndarray) -> np.ndarray:
    """Map percentiles 2 and 98 to 0 and 1 on a mildly logarithmic scale.

    Variation within a class grows with its brightness, so on a linear scale a bright class would
    be split before two dark ones are separated.
    """
    low, high = np.quantile(values, [0.02, 0.98])
    scaled = (values - low) / ((high - low) or np.ptp(values) or 1.0) / _LOG_OFFSET
    return (np.log1p(np.maximum(scaled, 0)) + np.minimum(scaled, 0)) / np.log1p(1 / _LOG_OFFSET)


def partition_values(
    values: np.ndarray, weights: np.ndarray, class_count: int, terms: EnergyTerms
) -> np.ndarray:
    """Return the class index of 1D `values` at the lowest energy, or -1 for an outlier.

    For a given pooled variance the energy is a sum over intervals, which dynamic programming
    minimizes on a histogram. Classes for which no occupied bin is left stay empty.
    """
    values = _compress_bright_values(values)
    low, high = np.quantile(values, [0.001, 0.999])
    bin_width = (high - low) / (_BIN_COUNT - 0.63) + 1e-9  # integer levels avoid the bin edges
    bins = ((values.clip(low, high) - low) / bin_width).astype(int)
    counts = np.bincount(bins, weights / weights.sum(), _BIN_COUNT)
    moments = np.zeros((3, _BIN_COUNT + 1))
    moments[:, 1:] = (counts * np.arange(_BIN_COUNT) ** np.c_[:3]).cumsum(1)
    sizes, sums, squares = moments[:, :, None] - moments[:, None]  # indexed by stop, then start
    is_empty = sizes < 1e-12
    sizes[is_empty] = 1
    scatter = (squares - sums**2 / sizes) * bin_width**2 + sizes * terms.min_variance
    variances = terms.min_variance * np.geomspace(1.2, 11, 4)[:, None, None]
    costs = scatter / (2 * variances) + sizes * np.log(variances) / 2
    costs -= terms.prior_weight * sizes * np.log(sizes)
    costs[:, is_empty] = _INFEASIBLE_COST
    outlier_costs = terms.outlier_cost * moments[0]
    totals = outlier_costs[None]
    best_starts = []
    for _ in range(min(class_count, int(np.sum(~is_empty.diagonal(-1))))):
        candidates = costs + totals[:, None]
        best_starts.append(candidates.argmin(2))
        totals = np.take_along_axis(candidates, best_starts[-1][..., None], 2)[..., 0]
    variance_index, stop = np.unravel_index(np.argmin(totals - outlier_costs), totals.shape)
    class_by_bin = np.full(_BIN_COUNT, -1)
    for index in reversed(range(len(best_starts))):
        start = best_starts[index][variance_index, stop]
        class_by_bin[start:stop] = index
        stop = start
    return class_by_bin[bins]


def _project_on_principal_axis(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    centered = values - np.average(values, 1, weights)[:, None]
    axis = np.linalg.eigh((centered * weights) @ centered.T)[1][:, -1]
    return np.copysign(1, axis.sum()) * axis @ centered


def list_partitions(
    values: np.ndarray, weights: np.ndarray, class_count: int, terms: EnergyTerms
) -> list[np.ndarray]:
    """Return class indices for (C, n) `values`, in their order along the principal axis.

    One partition divides that axis. With several channels, another bisects the widest class
    along its own principal axis, repeatedly.
    """
    projection = _project_on_principal_axis(values, weights)
    partitions = [partition_values(projection, weights, class_count, terms)]
    if len(values) > 1:
        indices = np.zeros(len(weights), int)
        for new_index in range(1, class_count):
            groups = [np.flatnonzero(indices == index) for index in np.unique(indices)]
            splits = [(_project_on_principal_axis(values[:, i], weights[i]), i) for i in groups]
            positions, members = max(
                splits, key=lambda s: np.average(s[0] ** 2, weights=weights[s[1]])
            )
            halves = partition_values(
                positions, weights[members], 2, replace(terms, prior_weight=0)
            )
            indices[members[halves > 0]] = new_index
        centers = np.bincount(indices, projection) / np.maximum(np.bincount(indices), 1)
        partitions.append(centers.argsort().argsort()[indices])
    return partitions
