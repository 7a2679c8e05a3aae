"""Infers the polarity, the background and the sensitivity that the strokes call for.

Most strokes lie on errors, so they are no fair sample of the frame: any one may be an exception.
"""

from typing import Any

import numpy as np
from scipy.special import softmax

from napari_gmm._core.bias_field import correct_grid_sample
from napari_gmm._core.frame_fit import FrameFit
from napari_gmm._core.interaction.appearance import select_points
from napari_gmm._core.interaction.grid_scores import classify_grid
from napari_gmm._core.interaction.hypotheses import (
    OCTAVES,
    BackgroundHypothesis,
    compute_overlaps,
    list_hypotheses,
)
from napari_gmm._core.interaction.levels import get_object_polarity
from napari_gmm._core.interaction.strokes import Strokes
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._settings import LocalGmmSettings, Settings

_TEMPERATURE = 1.3
_EXCEPTION_PROBABILITY = 0.2  # that the right settings still misclassify a stroke
_SHARED_EXCEPTION_PROBABILITY = 1e-6  # no local correction follows a fit that frames share
# In favor of settings that explain all of every stroke, by the number that were wrong.
_NO_EXCEPTION_ODDS = (3, 3, 100)
_THRESHOLD_OCTAVE_SCALE = 0.5
_MIN_GAIN = 0.15  # in expected Dice
_PLATEAU_SENSITIVITY = -1.0
_PLATEAU_LEVEL = 0.5
_MIN_RANK_DIFFERENCE = 0.15
_MAX_OBJECT_AREA = 0.6  # reversed objects cover more only if the two classes are distinct
_MAX_CLASS_RANK = 0.72  # within a class, from the end that is far from the threshold
_TRANSFER_OCTAVE_STD = 0.4
_TRANSFER_EXCEPTION_PROBABILITY = 0.002  # that the annotated image says nothing about another
_OTHER_BACKGROUND_PROBABILITY = 0.3


def are_objects_reversed(
    fit: FrameFit, sample: FrameSample, strokes: Strokes, settings: Settings
) -> bool:
    """Return whether the marked objects lie on the other side of the background than stated.

    It compares the extreme strokes of each class, as those in between are corrections.
    """
    if settings.background == "none" or fit.joint or len(np.unique(strokes.is_object)) < 2:
        return False
    polarity = get_object_polarity(settings)
    for colors in (sample.grid.blurred_values, correct_grid_sample(sample, fit, blurred=True)):
        objects, background = _rank_strokes(polarity * colors.mean(0), strokes)
        difference = (objects.min() + objects.max() - background.min() - background.max()) / 2
        if difference > -_MIN_RANK_DIFFERENCE:
            return False
    return True


def are_strokes_typical(
    fit: FrameFit, sample: FrameSample, is_object: np.ndarray, strokes: Strokes, settings: Settings
) -> bool:
    """Return whether each class of `fit` has a stroke well inside its range of intensities.

    Strokes on errors also agree with the reverse of a good fit, but they lie near its threshold.
    """
    values = get_object_polarity(settings) * correct_grid_sample(sample, fit, blurred=True).mean(0)
    objects, background = _rank_strokes(values, strokes)
    area = is_object[np.isfinite(values)].mean()
    return bool(
        1 - objects.max() < _MAX_CLASS_RANK * area + 0.01
        and background.min() < _MAX_CLASS_RANK * (1 - area)
        and (
            area < _MAX_OBJECT_AREA or min(fit.quality, strokes.compute_agreement(is_object)) > 0.85
        )
    )


def _rank_strokes(values: np.ndarray, strokes: Strokes) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean quantile in the grid `values` of each object and each background stroke."""
    reference = np.sort(values.take(select_points(np.isfinite(values))))
    marked_values = values.take(strokes.indices)
    ranks = reference.searchsorted(marked_values) + reference.searchsorted(marked_values, "right")
    ranks = strokes.average_strokes(ranks / (2 * len(reference)))
    is_object = strokes.average_strokes(strokes.is_object) > 0
    return ranks[is_object], ranks[~is_object]


def infer_settings(
    fit: FrameFit, sample: FrameSample, is_object: np.ndarray, strokes: Strokes, settings: Settings
) -> dict[str, Any]:
    """Return the changes that maximize the expected Dice, given the present mask `is_object`."""
    if len(fit.weights) != 2 or fit.joint:
        return {}
    if settings.sensitivity or strokes.compute_agreement(is_object) > 0.95:
        return {}
    if not (hypotheses := _list_method_hypotheses(fit, sample, settings)):
        return {}
    is_shared = settings.time == "shared"
    exception = _SHARED_EXCEPTION_PROBABILITY if is_shared else _EXCEPTION_PROBABILITY
    agreements = compute_agreements(hypotheses, strokes)
    log_likelihoods = np.log(exception + agreements).sum(1)
    wrong_count = (1 - strokes.compute_agreement(is_object)) * agreements.shape[1]
    odds = np.interp(wrong_count, range(len(_NO_EXCEPTION_ODDS)), _NO_EXCEPTION_ODDS)
    log_likelihoods += np.log1p(odds * agreements.min(1) ** 12)
    changes = _select_changes(hypotheses, log_likelihoods, is_object)
    sensitivity = changes.get("sensitivity", 0)
    may_disable_rims = sensitivity <= _PLATEAU_SENSITIVITY and getattr(settings, "rims", 0) is None
    if may_disable_rims and _has_marked_plateau(hypotheses[0], strokes, sensitivity):
        changes["rims"] = False
    return changes


def _has_marked_plateau(
    hypothesis: BackgroundHypothesis, strokes: Strokes, sensitivity: float
) -> bool:
    """Return whether a background stroke is so bright that peak-relative outlines would take it."""
    heights = strokes.average_strokes(hypothesis.heights[strokes.indices] * ~strokes.is_object)
    return hypothesis.sign > 0 and bool((heights * 2**sensitivity > _PLATEAU_LEVEL).any())


def adapt_learned_settings(
    fit: FrameFit, sample: FrameSample, settings: Settings, learned: dict[str, Any]
) -> dict[str, Any]:
    """Return the changes for another frame, whose automatic result is `fit`.

    The `learned` background and sensitivity are evidence, which the frame's scores may outweigh.
    """
    if len(fit.weights) != 2 or fit.joint:
        return learned
    if not (hypotheses := _list_method_hypotheses(fit, sample, settings)):
        return learned
    likelihoods = []
    for hypothesis in hypotheses:
        deviations = hypothesis.sign * OCTAVES - learned.get("sensitivity", 0)
        is_same = hypothesis.changes.keys() == learned.keys() - {"sensitivity", "rims"}
        if is_same and "window" in learned:
            is_same = abs(np.log2(hypothesis.window / learned["window"])) < 0.75
        weight = 1 if is_same else _OTHER_BACKGROUND_PROBABILITY
        likelihoods.append(weight * np.exp(-np.square(deviations / _TRANSFER_OCTAVE_STD) / 2))
    is_object = classify_grid(fit, sample) == (get_object_polarity(settings) > 0)
    log_likelihoods = np.log(np.hstack(likelihoods) + _TRANSFER_EXCEPTION_PROBABILITY)
    changes = _select_changes(hypotheses, log_likelihoods, is_object)
    return changes | {"rims": False} if changes and "rims" in learned else changes


def _select_changes(
    hypotheses: list[BackgroundHypothesis], log_likelihoods: np.ndarray, is_object: np.ndarray
) -> dict[str, Any]:
    """Return the settings with the best expected Dice, or none if `is_object` is nearly as good."""
    log_priors = np.log(np.hstack([each.probabilities for each in hypotheses]) + 1e-9)
    posterior = softmax(log_priors + log_likelihoods)
    expected_dice = compute_overlaps(hypotheses, is_object)[0][:, :-1] @ posterior
    index = int(expected_dice.argmax())
    if expected_dice[index] <= expected_dice[-1] + _MIN_GAIN:
        return {}
    hypothesis = hypotheses[index // len(OCTAVES)]
    return hypothesis.changes | {"sensitivity": hypothesis.get_sensitivity(index % len(OCTAVES))}


def _list_method_hypotheses(
    fit: FrameFit, sample: FrameSample, settings: Settings
) -> list[BackgroundHypothesis]:
    if isinstance(settings, LocalGmmSettings):
        return list_hypotheses(sample, settings, _TEMPERATURE)
    return [_create_threshold_hypothesis(fit, sample, settings)]


def _create_threshold_hypothesis(
    fit: FrameFit, sample: FrameSample, settings: Settings
) -> BackgroundHypothesis:
    """Return the background of a plain threshold, with a Laplace prior around that threshold."""
    background_mean = fit.means[:: get_object_polarity(settings)][0].mean()
    heights = correct_grid_sample(sample, fit, blurred=True).mean(0).ravel() - background_mean
    heights = (heights / (fit.thresholds[0] - background_mean or 1)).clip(-1e6, 1e6)
    probabilities = softmax(-np.abs(OCTAVES) / _THRESHOLD_OCTAVE_SCALE)
    return BackgroundHypothesis({}, np.inf, heights, probabilities, 1)


def compute_agreements(hypotheses: list[BackgroundHypothesis], strokes: Strokes) -> np.ndarray:
    """Return the (hypotheses * octaves, strokes) fractions of each stroke that are right."""
    margins = np.vstack([each.compute_margins(strokes.indices) for each in hypotheses])
    return strokes.average_strokes((margins > 0) == strokes.is_object)
