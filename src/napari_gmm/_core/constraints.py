"""Applies user constraints to a fit: scribbled classes and manual thresholds."""

from collections.abc import Callable, Sequence

import numpy as np
lazy from scipy.optimize import linear_sum_assignment

from napari_gmm._core.bias_field import correct_grid_sample, correct_points
from napari_gmm._core.frame_fit import FrameFit, get_fit_status
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._core.sampling.scribble_sample import ScribbleSample, merge_scribble_samples
from napari_gmm._errors import InputError

_MIN_AGREEMENT = 0.9  # fraction of a scribble's pixels that a fit must assign to one class
_MAX_MISSING_AGREEMENT = 0.1  # below this, the fit has no class for the scribble


def collect_scribbles(samples: Sequence[FrameSample], class_count: int) -> ScribbleSample | None:
    """Merge the scribble samples of all frames. Raise InputError if there are too many labels."""
    scribbles = merge_scribble_samples(
        [sample.grid.scribbles for sample in samples if sample.grid.scribbles]
    )
    if scribbles and len(labels := np.unique(scribbles.labels)) > class_count:
        raise InputError(
            f"The scribbles use {len(labels)} labels {labels.tolist()}, but there are only "
            f"{class_count} classes. Use one label for each class, or set classes={len(labels)} "
            "with the local GMM."
        )
    return scribbles


def group_scribble_pixels(
    scribbles: ScribbleSample, sample: FrameSample, fit: FrameFit | None
) -> dict[int, np.ndarray]:
    """Return the (C, n) corrected pixels of each scribble label."""
    pixels = scribbles.pixels
    if fit and fit.field:
        pixels = correct_points(pixels, scribbles.positions, sample.geometry, fit.field)
    return {
        int(label): pixels[:, scribbles.labels == label] for label in np.unique(scribbles.labels)
    }


def classify_pixels(pixels: np.ndarray, fit: FrameFit) -> np.ndarray:
    """Return the class index of (C, n) pixels: by threshold, or by nearest mean if `fit.joint`."""
    if not fit.joint:
        indices = fit.thresholds.searchsorted(pixels.mean(0))
        return len(fit.thresholds) - indices if "background" in fit.learned else indices
    return np.square(pixels.T[:, None] - fit.means).sum(2).argmin(1)


def assign_scribbles(
    fit: FrameFit,
    scribbles: ScribbleSample,
    sample: FrameSample,
    refit: Callable[[np.ndarray], FrameFit],
    requested_class_count: int,
) -> FrameFit:
    """Return a fit with a class for each scribble label. `refit` starts from (n, C) means.

    Strokes often lie on errors, so the classes move to them only if that explains all of them, or
    if `fit` has no class for some label.
    """
    pixels_by_label = group_scribble_pixels(scribbles, sample, fit)
    agreement = -1.0
    if len(pixels_by_label) <= len(fit.weights):
        fit = _match_scribbles_to_classes(fit, pixels_by_label)
        agreement = _compute_min_agreement(fit, pixels_by_label)
    if agreement >= _MIN_AGREEMENT or len(pixels_by_label) == 1:
        return fit
    moved_fit = refit(np.array([pixels.mean(1) for pixels in pixels_by_label.values()]))
    pixels_by_label = group_scribble_pixels(scribbles, sample, moved_fit)
    moved_fit = move_classes_to_scribbles(moved_fit, pixels_by_label, requested_class_count)
    required = agreement if agreement < _MAX_MISSING_AGREEMENT else _MIN_AGREEMENT
    return moved_fit if _compute_min_agreement(moved_fit, pixels_by_label) > required else fit


def _match_scribbles_to_classes(fit: FrameFit, pixels_by_label: dict[int, np.ndarray]) -> FrameFit:
    """Return `fit` with `pins` that give each label a distinct class, at the least distance."""
    medians = np.array([np.median(pixels, 1) for pixels in pixels_by_label.values()])
    class_indices = linear_sum_assignment(np.square(medians[:, None] - fit.means).sum(2))[1]
    pins = dict(zip(pixels_by_label, class_indices.tolist(), strict=True))
    return fit.model_copy(update={"pins": pins})


def _compute_min_agreement(fit: FrameFit, pixels_by_label: dict[int, np.ndarray]) -> float:
    """Return the lowest fraction of a label's pixels that `fit` assigns to the label's class."""
    return min(
        float(np.mean(classify_pixels(pixels, fit) == fit.pins[label]))
        for label, pixels in pixels_by_label.items()
    )


def move_classes_to_scribbles(
    fit: FrameFit, pixels_by_label: dict[int, np.ndarray], requested_class_count: int
) -> FrameFit:
    """Return `fit` with one class centred on the mean of each scribble."""
    class_count = max(len(fit.weights), len(pixels_by_label))
    source_indices = np.arange(class_count) % len(fit.weights)
    means = fit.means[source_indices]
    covariances = fit.covariances[source_indices]
    scribble_means = np.array([pixels.mean(1) for pixels in pixels_by_label.values()])
    class_indices = linear_sum_assignment(np.square(scribble_means[:, None] - means).sum(2))[1]
    means[class_indices] = scribble_means
    pooled_covariance = np.tensordot(fit.weights, fit.covariances, 1)
    for index, pixels in zip(class_indices, pixels_by_label.values(), strict=True):
        covariances[index] = (np.cov(pixels, bias=True) + pooled_covariance) / 2
    order = np.argsort(means.sum(1))
    ranks = np.argsort(order)
    levels = means[order].mean(1)
    is_joint = means.shape[1] > 1
    return fit.model_copy(
        update={
            "status": get_fit_status(class_count, requested_class_count),
            "means": means[order],
            "covariances": covariances[order],
            "weights": np.full(class_count, 1 / class_count),
            "thresholds": np.empty(0) if is_joint else (levels[1:] + levels[:-1]) / 2,
            "joint": is_joint,
            "rims": None,
            "opening_radii": {},
            "pins": dict(zip(pixels_by_label, ranks[class_indices].tolist(), strict=True)),
        }
    )


def override_thresholds(
    fit: FrameFit, thresholds: Sequence[float], sample: FrameSample
) -> FrameFit:
    """Return `fit` with manual `thresholds`. Other rules for boundaries are disabled."""
    boundaries = np.array(thresholds, float)
    if np.array_equal(boundaries, fit.thresholds):
        return fit
    class_count = len(thresholds) + 1
    update = {"thresholds": boundaries, "joint": False, "rims": None, "status": "ok"}
    levels = fit.means.mean(1)
    if len(levels) != class_count or (np.diff(levels) <= 0).any():
        # The fitted classes do not match the thresholds, so estimate them from the sample.
        values = correct_grid_sample(sample, fit).mean(0)
        values = values[np.isfinite(values)]
        margin = max(np.ptp(values), np.abs(boundaries).max() * 1e-3) or 1.0
        bounds = np.hstack([boundaries[0] - margin, boundaries, boundaries[-1] + margin])
        class_indices = boundaries.searchsorted(values)
        sizes = np.bincount(class_indices, minlength=class_count) + 1e-6
        sums = np.bincount(class_indices, values, class_count)
        levels = (sums + 1e-6 * (bounds[1:] + bounds[:-1]) / 2) / sizes
        squared_residuals = np.square(values - levels[class_indices])
        variances = np.bincount(class_indices, squared_residuals, class_count) / sizes
        ones = np.ones(fit.means.shape[1])
        update["means"] = np.outer(levels, ones)
        update["weights"] = sizes / sizes.sum()
        update["covariances"] = np.multiply.outer(variances, np.diag(ones))
    return fit.model_copy(update=update)
