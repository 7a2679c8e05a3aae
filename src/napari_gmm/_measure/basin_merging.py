"""Merges watershed basins into objects, across the boundaries with the lowest cut scores first.

Merging runs in rounds of local decisions, as in Boruvka's algorithm, instead of from one priority
queue, and a component's result does not depend on the other components of the graph.
"""

import numpy as np
from numba import int64
from numba.typed import Dict

from napari_gmm._core.kernel import kernel
from napari_gmm._measure.basin_graph import SIZE, BasinGraph, merge_rows
from napari_gmm._measure.cut_score import CUT_WEIGHTS, CutWeights, score_cut

# Merging converges below each threshold in turn, so that doubtful boundaries are scored last,
# between regions that are nearly whole.
_SCORE_THRESHOLDS = (-4.0, -3.0, -2.0, -1.0, 0.0)


def merge_basins(
    graph: BasinGraph, typical_size: float, ndim: int, weights: CutWeights = CUT_WEIGHTS
) -> np.ndarray:
    """Return the object index, from 0, of each region of `graph`. See `score_cut`."""
    regions, pairs, boundaries = (array.copy() for array in graph)
    parents = _merge_regions(regions, pairs, boundaries, float(typical_size), ndim, weights)
    while not np.array_equal(grandparents := parents[parents], parents):
        parents = grandparents
    return (np.cumsum(parents == np.arange(len(parents))) - 1)[parents]


@kernel
def _merge_regions(
    regions: np.ndarray,
    pairs: np.ndarray,
    boundaries: np.ndarray,
    typical_size: float,
    ndim: int,
    weights: CutWeights,
) -> np.ndarray:
    """Contract the graph in place until no score is negative. Return each region's parent."""
    parents = np.arange(len(regions))
    targets = np.empty(len(regions), np.int64)
    min_scores = np.empty(len(regions))
    is_changed = np.ones(len(regions), np.bool_)
    scores = np.empty(len(pairs))
    active_rows = np.arange(len(pairs))
    for threshold in _SCORE_THRESHOLDS:
        while True:
            for row in active_rows:
                first = pairs[row, 0]
                second = pairs[row, 1]
                if is_changed[first] or is_changed[second]:
                    scores[row] = score_cut(
                        regions, boundaries, first, second, int(row), typical_size, ndim, weights
                    )
            _select_targets(regions, pairs, active_rows, scores, threshold, targets, min_scores)
            if not _merge_into_targets(regions, pairs, active_rows, targets, parents, is_changed):
                break
            active_rows = _contract_boundaries(pairs, boundaries, active_rows, parents, is_changed)
    return parents


@kernel
def _select_targets(
    regions: np.ndarray,
    pairs: np.ndarray,
    active_rows: np.ndarray,
    scores: np.ndarray,
    threshold: float,
    targets: np.ndarray,
    min_scores: np.ndarray,
) -> None:
    """Set each region's target to its neighbor with the lowest score.

    The target is -1 unless that score is below `threshold` and that neighbor is the larger region.
    """
    for row in active_rows:
        for side in range(2):
            targets[pairs[row, side]] = -1
            min_scores[pairs[row, side]] = threshold
    for row in active_rows:
        for side in range(2):
            region = pairs[row, side]
            neighbor = pairs[row, 1 - side]
            if scores[row] < min_scores[region]:
                min_scores[region] = scores[row]
                is_smaller = (regions[region, SIZE], region) < (regions[neighbor, SIZE], neighbor)
                targets[region] = neighbor if is_smaller else -1


@kernel
def _merge_into_targets(
    regions: np.ndarray,
    pairs: np.ndarray,
    active_rows: np.ndarray,
    targets: np.ndarray,
    parents: np.ndarray,
    is_changed: np.ndarray,
) -> int:
    """Merge each region into its target, unless that has a target too. Return the merge count."""
    for row in active_rows:
        is_changed[pairs[row, 0]] = False
        is_changed[pairs[row, 1]] = False
    merge_count = 0
    for row in active_rows:
        for side in range(2):
            region = pairs[row, side]
            neighbor = pairs[row, 1 - side]
            if targets[region] == neighbor and targets[neighbor] < 0:
                merge_rows(regions, neighbor, region)
                parents[region] = neighbor
                is_changed[neighbor] = True
                merge_count += 1
    return merge_count


@kernel
def _contract_boundaries(
    pairs: np.ndarray,
    boundaries: np.ndarray,
    active_rows: np.ndarray,
    parents: np.ndarray,
    is_changed: np.ndarray,
) -> np.ndarray:
    """Drop the boundaries inside merged regions, join parallel ones, and return the other rows."""
    row_by_key = Dict.empty(int64, int64)
    active_count = 0
    for row in active_rows:
        first = min(parents[pairs[row, 0]], parents[pairs[row, 1]])
        second = max(parents[pairs[row, 0]], parents[pairs[row, 1]])
        if first == second:
            continue
        if is_changed[first] or is_changed[second]:
            parallel_row = row_by_key.setdefault(first << 32 | second, row)
            if parallel_row != row:
                merge_rows(boundaries, parallel_row, row)
                continue
        pairs[row, 0] = first
        pairs[row, 1] = second
        active_rows[active_count] = row
        active_count += 1
    return active_rows[:active_count]
