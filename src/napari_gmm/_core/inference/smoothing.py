"""Mean-field smoothing of class scores, and the resulting memberships and labels.

One iteration is the local GMM's update  u_k ~ exp(score_k + lambda * N u_k),  where N is the
binomial mean over a pixel and its nearest neighbours.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from napari_gmm._core.blur import blur_block
from napari_gmm._core.kernel import kernel, leaf_kernel
from napari_gmm._core.numerics import (
    F32,
    approximate_exp_negative,
    approximate_tanh,
    select_max,
    select_min,
)

MEAN_FIELD_ITERATIONS = 3
_BATCH_PIXELS = 2048  # small enough for the memberships of all classes to stay in the L1 cache


@lru_cache(maxsize=64)
def _compute_neighbor_taps(spacing: tuple[float, ...]) -> tuple[np.ndarray, ...]:
    """Return the side tap of N for each axis. Axes with a larger spacing get less weight."""
    return tuple(np.array([0.25 / axis_spacing**2], F32) for axis_spacing in spacing)


def compute_neighbor_mean(values: np.ndarray, spacing: tuple[float, ...]) -> np.ndarray:
    """Apply the operator N to a float32 (Z, Y, X) block."""
    return blur_block(values, _compute_neighbor_taps(spacing))


@kernel
def _compute_softmax(scores: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` from (K - 1, n) `scores`.

    With K rows, `out` receives the memberships. With K - 1 rows, it receives each membership minus
    that of the darkest class.
    """
    max_score = np.empty(_BATCH_PIXELS, F32)
    normalizer = np.empty(_BATCH_PIXELS, F32)
    baseline = np.empty(_BATCH_PIXELS, F32)
    row_offset = len(out) - len(scores)
    for start in range(0, scores.shape[1], _BATCH_PIXELS):
        batch = slice(start, start + _BATCH_PIXELS)
        count = min(_BATCH_PIXELS, scores.shape[1] - start)
        max_score[:] = 0
        for k in range(len(scores)):
            score = scores[k, batch]
            for i in range(count):
                max_score[i] = select_max(max_score[i], score[i])
        for i in range(count):
            nan_if_excluded = max_score[i] - max_score[i]
            normalizer[i] = baseline[i] = approximate_exp_negative(max_score[i]) + nan_if_excluded
        for k in range(len(scores)):
            score = scores[k, batch]
            membership = out[k + row_offset, batch]
            for i in range(count):
                membership[i] = approximate_exp_negative(max_score[i] - score[i])
                normalizer[i] += membership[i]
        for i in range(count):
            normalizer[i] = F32(1) / normalizer[i]
        darkest = out[0, batch]
        for i in range(count * row_offset):
            darkest[i] = baseline[i]
            baseline[i] = F32(0)
        for k in range(len(out)):
            membership = out[k, batch]
            for i in range(count):
                membership[i] = (membership[i] - baseline[i]) * normalizer[i]


def compute_memberships(scores: np.ndarray) -> np.ndarray:
    """Return the (K, Z, Y, X) memberships for `scores`, with NaN where excluded."""
    memberships = np.empty((len(scores) + 1, *scores.shape[1:]), F32)
    _compute_softmax(scores.reshape(len(scores), -1), memberships.reshape(len(memberships), -1))
    return memberships


@leaf_kernel
def _compute_two_class_differences(scores: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = approximate_tanh(F32(0.5) * scores[i])


def _compute_membership_differences(scores: np.ndarray) -> np.ndarray:
    """Return each membership minus the darkest class's. For two classes this is a tanh."""
    differences = np.empty_like(scores)
    if len(scores) > 1:
        _compute_softmax(scores.reshape(len(scores), -1), differences.reshape(len(scores), -1))
    else:
        _compute_two_class_differences(scores.ravel(), differences.ravel())
    return differences


@leaf_kernel
def _add_scaled(scores: np.ndarray, factor: float, terms: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = scores[i] + F32(factor) * terms[i]


def smooth_scores(scores: np.ndarray, strength: float, spacing: tuple[float, ...]) -> np.ndarray:
    """Return `scores` after MEAN_FIELD_ITERATIONS iterations, each needing a 1-pixel halo."""
    out = scores
    for _ in range(MEAN_FIELD_ITERATIONS if strength else 0):
        out = _compute_membership_differences(out)
        for score, difference in zip(scores, out, strict=True):
            neighbor_mean = compute_neighbor_mean(difference, spacing)
            _add_scaled(score.ravel(), float(strength), neighbor_mean.ravel(), difference.ravel())
    return out


@leaf_kernel
def _select_first_labels(
    scores: np.ndarray, darkest_label: np.uint8, label: np.uint8, out: np.ndarray
) -> None:
    for i in range(len(out)):
        other_label = darkest_label if scores[i] == scores[i] else np.uint8(0)
        out[i] = label if scores[i] > F32(0) else other_label


@leaf_kernel
def _update_labels(
    scores: np.ndarray, label: np.uint8, max_scores: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(out)):  # branchless, so that the loop vectorizes
        out[i] += (label - out[i]) * (scores[i] > max_scores[i])


def compute_labels(scores: np.ndarray, class_labels: np.ndarray) -> np.ndarray:
    """Return the label of each pixel's highest-scoring class, or 0 where it is excluded."""
    flat_scores = scores.reshape(len(scores), -1)
    labels = np.empty(flat_scores.shape[1], np.uint8)
    _select_first_labels(flat_scores[0], class_labels[0], class_labels[1], labels)
    max_scores: Any = F32(0)
    for index in range(1, len(scores)):
        max_scores = np.maximum(max_scores, flat_scores[index - 1])
        _update_labels(flat_scores[index], class_labels[index + 1], max_scores, labels)
    return labels.reshape(scores.shape[1:])


@kernel
def reconcile_memberships(
    memberships: np.ndarray, labels: np.ndarray, class_labels: np.ndarray
) -> None:
    """Set (K, n) `memberships` to 0 where excluded, and make their argmax agree with `labels`.

    Rounding can tie the labelled class with another, so the others are capped just below it.
    """
    max_membership = np.zeros(len(labels), F32)
    for k in range(len(class_labels)):
        membership = memberships[k]
        for i in range(len(labels)):
            max_membership[i] = select_max(membership[i], max_membership[i])
    for k in range(len(class_labels)):
        membership = memberships[k]
        class_label = class_labels[k]
        for i in range(len(labels)):
            bound = max_membership[i] * (F32(1) - F32(1e-6) * F32(labels[i] != class_label))
            membership[i] = select_min(membership[i], bound)
