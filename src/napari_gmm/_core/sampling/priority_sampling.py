"""Priority sampling: a bounded selection of blocks, with weights that correct its bias."""

from math import ceil

import numpy as np

_TOP_ACTIVITY_FRACTION = 0.06  # of the patches, for each of the two activity columns
_KEY_MULTIPLIERS = (3518319155, 2882110345, 2360945575)  # 2^32 over powers of the 3D golden ratio


def compute_quasi_random_keys(indices: np.ndarray) -> np.ndarray:
    """Return keys in (0, 1] for (N, 3) integer `indices`, evenly distributed over any region."""
    return 1 - (indices @ _KEY_MULTIPLIERS + 2**31 & 2**32 - 1) / 2**32


def _find_top_indices(values: np.ndarray, keys: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` largest `values`, descending. Ties go to the lower key."""
    if count <= 0:
        return np.empty(0, np.intp)
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return candidates[np.lexsort((keys[candidates], -values[candidates]))[:count]]


def select_by_priority(
    activities: np.ndarray, keys: np.ndarray, max_count: int, prior_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of at most `max_count` blocks, and the sampling weight of each.

    `keys` are distinct and uniform in (0, 1]. Selecting from the selections of the parts of a set
    gives the same blocks as selecting from the whole set.
    """
    top_count = ceil(max_count * _TOP_ACTIVITY_FRACTION)
    importances = np.sqrt(activities[:, 0]) * prior_weights
    # The key breaks ties, which would otherwise depend on rounding and so on the image's scale.
    criteria = [*activities.T * (1 - keys / 1000), importances / keys]
    selected = np.empty(0, np.intp)
    for priorities, stop in zip(criteria, (top_count, 2 * top_count, max_count), strict=True):
        priorities[selected] = -1
        count = min(stop, max_count, len(keys)) - len(selected)
        selected = np.append(selected, _find_top_indices(priorities, keys, count))
    sampling_weights = np.ones(len(selected))
    if 2 * top_count < max_count <= len(keys) and (min_priority := criteria[2][selected[-1]]) > 0:
        drawn_importances = importances[selected[2 * top_count :]]
        sampling_weights[2 * top_count :] = np.maximum(min_priority / drawn_importances, 1)
    return selected, sampling_weights
