"""Fits two classes under scribbles: first the settings that they teach, then a local correction."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from napari_gmm._core import constraints
from napari_gmm._core.frame_fit import FrameFit
from napari_gmm._core.interaction.grid_scores import classify_grid
from napari_gmm._core.interaction.learned_settings import (
    are_objects_reversed,
    are_strokes_typical,
    infer_settings,
)
from napari_gmm._core.interaction.levels import get_object_polarity
from napari_gmm._core.interaction.local_correction import add_local_correction
from napari_gmm._core.interaction.strokes import Strokes, locate_strokes, map_labels_to_objects
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._core.sampling.scribble_sample import ScribbleSample
from napari_gmm._settings import Settings

type FitFunction = Callable[[Settings], FrameFit]


class _Outcome(NamedTuple):
    fit: FrameFit
    changes: dict[str, Any]
    settings: Settings
    is_object: np.ndarray  # on the grid
    agreement: float  # with the strokes


def fit_to_scribbles(
    samples: Sequence[FrameSample],
    scribbles: ScribbleSample,
    settings: Settings,
    fit_settings: FitFunction,
) -> FrameFit:
    """Return a fit with `pins`, `learned` and `correction`. `fit_settings` fits without them."""
    fit = fit_settings(settings)
    is_object_by_label = map_labels_to_objects(scribbles, settings)
    sample = max(
        samples, key=lambda each: len(each.grid.scribbles.labels) if each.grid.scribbles else 0
    )
    strokes = locate_strokes(sample, is_object_by_label)
    if not len(fit.weights):
        return fit
    learned: dict[str, Any] = {}
    if strokes and settings.thresholds is None:
        fit, learned = _learn_settings(fit, sample, strokes, settings, fit_settings)
    polarity = get_object_polarity(settings.model_copy(update=learned))
    if len(fit.weights) < 2 and any(is_object_by_label.values()):
        fit = _add_marked_class(fit, scribbles, sample, is_object_by_label)
    if len(fit.weights) == 2 and strokes and settings.time != "shared":
        fit = add_local_correction(fit, sample, strokes, polarity)
    pins = {
        label: int(is_object == (polarity > 0)) * (len(fit.weights) - 1)
        for label, is_object in is_object_by_label.items()
    }
    return fit.model_copy(update={"pins": pins, "learned": learned})


def _learn_settings(
    fit: FrameFit,
    sample: FrameSample,
    strokes: Strokes,
    settings: Settings,
    fit_settings: FitFunction,
) -> tuple[FrameFit, dict[str, Any]]:
    """Return the fit under the learned settings, and those. Each must explain more strokes."""

    def evaluate_changes(changes: dict[str, Any], known_fit: FrameFit | None = None) -> _Outcome:
        new_settings = settings.model_copy(update=changes)
        new_fit = known_fit or fit_settings(new_settings)
        is_object = classify_grid(new_fit, sample) == int(get_object_polarity(new_settings) > 0)
        is_object &= len(new_fit.weights) == 2
        return _Outcome(
            new_fit, changes, new_settings, is_object, strokes.compute_agreement(is_object)
        )

    def infer_level(outcome: _Outcome) -> _Outcome:
        changes = infer_settings(outcome.fit, sample, outcome.is_object, strokes, outcome.settings)
        if not changes:
            return outcome
        return max(
            outcome, evaluate_changes(outcome.changes | changes), key=attrgetter("agreement")
        )

    best = evaluate_changes({}, fit)
    if _has_stroke_in_surround(fit, sample, strokes) and settings.margins is None:
        best = max(
            best, infer_level(evaluate_changes({"margins": False})), key=attrgetter("agreement")
        )
        if best.changes:
            return best.fit, best.changes
    if are_objects_reversed(fit, sample, strokes, settings):
        other = evaluate_changes(
            {"background": "dark" if settings.background == "bright" else "bright"}
        )
        if len(other.fit.weights) == len(fit.weights) == 1 or (
            other.agreement > best.agreement
            and are_strokes_typical(other.fit, sample, other.is_object, strokes, other.settings)
        ):
            best = other
    best = infer_level(best)
    return best.fit, best.changes


def _has_stroke_in_surround(fit: FrameFit, sample: FrameSample, strokes: Strokes) -> bool:
    """Return whether a stroke suggests that the excluded surround is one of the classes."""
    if not fit.surrounds:
        return False
    is_excluded = classify_grid(fit, sample).take(strokes.indices) < 0
    return bool(strokes.average_strokes(is_excluded).max() > 0.5)


def _add_marked_class(
    fit: FrameFit,
    scribbles: ScribbleSample,
    sample: FrameSample,
    is_object_by_label: dict[int, bool],
) -> FrameFit:
    """Return a one-class `fit` with a second class, at the pixels that are marked as objects."""
    pixels_by_label = constraints.group_scribble_pixels(scribbles, sample, fit)
    object_label = max(is_object_by_label, key=is_object_by_label.__getitem__)
    pixels = {0: fit.means.T, object_label: pixels_by_label[object_label]}
    return constraints.move_classes_to_scribbles(fit, pixels, 2)


def reverse_classes(fit: FrameFit) -> FrameFit:
    """Return a two-class `fit` with its classes in the other order, which swaps their labels."""
    if len(fit.weights) != 2:
        return fit
    update: dict[str, Any] = {
        name: values[::-1].copy()
        for name in ("means", "pure_means", "covariances", "weights")
        if (values := getattr(fit, name)) is not None
    }
    update["pins"] = {label: 1 - index for label, index in fit.pins.items()}
    update["score_shift"] = -fit.score_shift
    if fit.rims:
        update["rims"] = fit.rims.model_copy(update={"ground": 1 - fit.rims.ground})
    if fit.correction:
        update["correction"] = fit.correction.model_copy(
            update={"offsets": -fit.correction.offsets}
        )
    return fit.model_copy(update=update)
