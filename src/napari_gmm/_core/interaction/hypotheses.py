"""The two-class candidates as settings: each background, at each step of `sensitivity`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax

from napari_gmm._core.field_of_view.exclusion import find_field_of_view
from napari_gmm._core.interaction.levels import get_object_polarity
from napari_gmm._core.model_selection.backgrounds import FLAT, SMOOTH
from napari_gmm._core.model_selection.channel_mean import average_channels
from napari_gmm._core.model_selection.selection import CandidateSelector, Selection
from napari_gmm._core.normalization import estimate_normalization
from napari_gmm._core.normalized_sample import normalize_samples
from napari_gmm._core.numerics import F32
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._settings import LocalGmmSettings

OCTAVES = np.linspace(-2.5, 4, 27)  # by which the selected height of a background is lowered
_OCTAVE_STD = 0.2
_POINTS_PER_CLASS = 2000


@dataclass(frozen=True)
class BackgroundHypothesis:
    """One background. Its objects are the points whose height exceeds ``2 ** -octaves``."""

    changes: dict[str, Any]  # the settings that select it
    window: float  # in pixels
    heights: np.ndarray  # at the flattened grid points; 0 is its mean and 1 its selected level
    probabilities: np.ndarray  # for each of OCTAVES; they sum to about 1 over all backgrounds
    sign: int  # -1 if its objects get label 0, as the pores of a solid do

    def get_sensitivity(self, octave_index: int) -> float:
        return self.sign * float(OCTAVES[octave_index]) + 0.0

    def compute_margins(self, indices: np.ndarray) -> np.ndarray:
        """Return (octaves, n) distances from the level, in levels. Label 1 is positive."""
        return self.sign * (self.heights[indices] * 2 ** OCTAVES[:, None].astype(F32) - 1)


def list_hypotheses(
    sample: FrameSample, settings: LocalGmmSettings, temperature: float
) -> list[BackgroundHypothesis]:
    """Return the automatic background and then the others that `settings` allow, if any.

    The scores are divided by `temperature`: they do not cover what else a user may intend.
    """
    field = find_field_of_view([sample], settings)
    sample = average_channels(field.samples[0])
    if (normalization := estimate_normalization([sample.grid], field.padding)) is None:
        return []
    selector = CandidateSelector(normalize_samples([sample], normalization), settings)
    polarity = get_object_polarity(settings)
    if (automatic := selector.select_polarity(polarity)) is None:
        return []
    # Comparing both polarities doubles the work, and matters only if the stated one is in doubt.
    is_stated = automatic.polarity == polarity
    select = selector.select_candidates if is_stated else selector.select_polarity
    selections = [automatic]
    for flexibility in selector.family.list_flexibilities():
        if flexibility != automatic.background.flexibility:
            selections += filter(None, [select(polarity, flexibility)])
    # Scores do not compare across polarities, so the best of each counts equally.
    max_scores = {
        sign: max((each.scores.max() for each in selections if each.polarity == sign), default=0)
        for sign in (-1, 1)
    }
    all_scores = np.hstack([each.scores - max_scores[each.polarity] for each in selections])
    sizes = [len(selection.scores) for selection in selections]
    probabilities = np.split(softmax(all_scores / temperature), np.cumsum(sizes)[:-1])
    return [
        BackgroundHypothesis(
            {} if selection is automatic else _get_background_settings(selector, selection),
            selector.family.get_window(selection.background.flexibility),
            _compute_heights(selector, selection),
            _bin_probabilities(selection, weights),
            selection.polarity * polarity,
        )
        for selection, weights in zip(selections, probabilities, strict=True)
    ]


def compute_overlaps(
    hypotheses: list[BackgroundHypothesis], is_object: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Dice of all pairs of masks, and their areas.

    The masks are those of each hypothesis at each of OCTAVES, and last the grid mask `is_object`.
    """
    is_object = is_object.ravel()
    is_valid = np.isfinite(hypotheses[0].heights)
    sides = [np.flatnonzero(side & is_valid) for side in (is_object, ~is_object)]
    strides = [len(side) // _POINTS_PER_CLASS | 1 for side in sides]
    sides = [side[::stride] for side, stride in zip(sides, strides, strict=True)]
    indices = np.hstack(sides)
    weights = np.repeat(strides, list(map(len, sides))).astype(F32)
    masks = [each.compute_margins(indices) > 0 for each in hypotheses]
    matrix = np.vstack([*masks, is_object[indices]]).astype(F32)
    intersections = (matrix * weights) @ matrix.T
    areas = intersections.diagonal()
    return 2 * intersections / (areas + areas[:, None] + 1e-9), areas


def _get_background_settings(selector: CandidateSelector, selection: Selection) -> dict[str, Any]:
    flexibility = selection.background.flexibility
    if flexibility == FLAT:
        return {"bias": False}
    if flexibility == SMOOTH:
        return {"shading": "smooth"}
    return {"window": round(selector.family.get_window(flexibility), 2)}


def _compute_heights(selector: CandidateSelector, selection: Selection) -> np.ndarray:
    values = selection.polarity * selection.background.correct_values(selector.scales[0])
    mean = selection.compute_mean(selection.candidates.background_mean)
    return (values - F32(mean)) / F32(selection.height)


def _bin_probabilities(selection: Selection, probabilities: np.ndarray) -> np.ndarray:
    octaves = np.log2(selection.height / selection.candidates.height)
    kernels = np.exp(-np.square((octaves[:, None] - OCTAVES) / _OCTAVE_STD) / 2)
    return probabilities @ kernels * (OCTAVES[1] - OCTAVES[0]) / _OCTAVE_STD / np.sqrt(2 * np.pi)
