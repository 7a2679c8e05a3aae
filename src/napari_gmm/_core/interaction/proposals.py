"""Proposes changes of the settings that give other plausible segmentations, the best first."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from napari_gmm._core.frame_fit import FrameFit
from napari_gmm._core.interaction.grid_scores import classify_grid
from napari_gmm._core.interaction.hypotheses import OCTAVES, compute_overlaps, list_hypotheses
from napari_gmm._core.interaction.levels import get_object_polarity
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._settings import MAX_CLASSES, MAX_SENSITIVITY, LocalGmmSettings, Settings

_TEMPERATURE = 2.0
_GREEDY_COUNT = 6
_MAX_OVERLAP = 0.95  # the Dice with an earlier proposal
_MIN_GAIN = 0.002  # in expected Dice; the outlines are worth more than a hypothesis that adds less
_SENSITIVITY_STEP = 0.7
_BOUNDARY_STEP = 0.6
_MAX_OBJECT_AREA = 0.7  # of the frame; more suggests that `background` is the wrong one
_AUTOMATIC_BACKGROUND = {"bias": None, "shading": None, "window": None}


class Proposal(NamedTuple):
    name: str
    changes: dict[str, Any]


def iter_proposals(
    sample: FrameSample, fit: FrameFit, settings: Settings, has_flat_field: bool
) -> Iterator[Proposal]:
    """Yield the proposals for the frame of `sample`. Some may give the labels of `fit` again."""
    if not len(fit.weights):
        return
    if settings.thresholds is not None:
        yield Proposal("Automatic threshold", {"thresholds": None})
    if settings.published:
        yield Proposal("With all refinements", {"published": False})
    elif getattr(settings, "classes", 2) != 2:
        yield from _iter_class_proposals(fit, settings)
    elif len(fit.weights) == 2:
        if fit.weights[:: get_object_polarity(settings)][1] > _MAX_OBJECT_AREA:
            yield from _iter_polarity_proposals(settings)
        if isinstance(settings, LocalGmmSettings) and not fit.joint:
            covering = _iter_covering_proposals(sample, fit, settings, has_flat_field)
            # No score covers where an annotator draws the outline, so two proposals go to that.
            for outline in _list_outline_proposals(settings):
                yield from islice(covering, 1)
                yield outline
            yield from covering
        yield from _iter_level_proposals(fit, settings)
    if not has_flat_field and not settings.published:
        yield _propose_other_field(fit, settings)
    if getattr(settings, "classes", 2) == 2:
        yield from _iter_polarity_proposals(settings)


def _iter_covering_proposals(
    sample: FrameSample, fit: FrameFit, settings: LocalGmmSettings, has_flat_field: bool
) -> Iterator[Proposal]:
    """Yield the hypotheses that add most to the expected Dice of the best of those so far."""
    automatic = {} if has_flat_field else _AUTOMATIC_BACKGROUND
    hypotheses = list_hypotheses(sample, settings.model_copy(update=automatic), _TEMPERATURE)
    if not hypotheses:
        return
    is_object = classify_grid(fit, sample) == (get_object_polarity(settings) > 0)
    overlaps, areas = compute_overlaps(hypotheses, is_object)
    overlaps = overlaps[:, :-1]
    probabilities = np.hstack([each.probabilities for each in hypotheses])
    window = fit.chosen.get("window", np.inf)
    best = overlaps[-1]
    for _ in range(_GREEDY_COUNT):
        gains = np.maximum(overlaps[:-1] - best, 0) @ probabilities * (best < _MAX_OVERLAP)
        index = int(gains.argmax())
        if gains[index] < _MIN_GAIN:
            return
        best = np.maximum(best, overlaps[index])
        hypothesis = hypotheses[index // len(OCTAVES)]
        sensitivity = hypothesis.get_sensitivity(index % len(OCTAVES))
        name = _get_level_name(areas[index] > areas[-1], settings)
        # Two masks of one background are nested. Otherwise the background is what differs.
        intersection = overlaps[-1, index] * (areas[index] + areas[-1]) / 2
        is_nested = intersection > 0.95 * min(areas[index], areas[-1])
        octaves = sensitivity - settings.sensitivity
        if not is_nested or abs(octaves) < 0.3:
            is_stiffer = hypothesis.window > float(window)
            name = "Large objects" if is_stiffer else "Small objects"
        changes = automatic | hypothesis.changes | {"sensitivity": sensitivity, "thresholds": None}
        yield Proposal(name, changes)


def _get_level_name(is_larger: bool, settings: Settings) -> str:
    if settings.background == "bright" or settings.stain:
        return "Faint objects too" if is_larger else "Only the darkest"
    return "Dim objects too" if is_larger else "Only the brightest"


def _list_outline_proposals(settings: Settings) -> list[Proposal]:
    return [
        Proposal(name, {"boundary_offset": float(np.clip(settings.boundary_offset + step, -1, 1))})
        for name, step in (
            ("Wider outlines", _BOUNDARY_STEP),
            ("Tighter outlines", -_BOUNDARY_STEP),
        )
    ]


def _iter_level_proposals(fit: FrameFit, settings: Settings) -> Iterator[Proposal]:
    yield from (
        Proposal(
            _get_level_name(step > 0, settings),
            {"sensitivity": round(settings.sensitivity + step, 6), "thresholds": None},
        )
        for step in (_SENSITIVITY_STEP, -_SENSITIVITY_STEP)
        if abs(settings.sensitivity + step) <= MAX_SENSITIVITY
    )
    if isinstance(settings, LocalGmmSettings):
        return
    yield from _list_outline_proposals(settings)
    if fit.chosen.get("targets") == "rare":
        yield Proposal("Common objects", {"targets": "common", "thresholds": None})
    else:
        yield Proposal("Only the sharpest", {"targets": "rare", "thresholds": None})


def _propose_other_field(fit: FrameFit, settings: Settings) -> Proposal:
    if isinstance(settings, LocalGmmSettings):
        has_field = fit.field is not None
        changes = _AUTOMATIC_BACKGROUND | {"bias": not has_field}
    else:
        has_field = settings.remove_background
        changes = {"remove_background": not has_field}
    name = "Even illumination" if has_field else "Uneven illumination"
    return Proposal(name, changes | {"thresholds": None})


def _iter_polarity_proposals(settings: Settings) -> Iterator[Proposal]:
    if settings.background != "none" and settings.stain is None:
        is_bright = settings.background == "bright"
        changes = {"background": "dark" if is_bright else "bright", "thresholds": None}
        yield Proposal("Bright objects" if is_bright else "Dark objects", changes)


def _iter_class_proposals(fit: FrameFit, settings: Settings) -> Iterator[Proposal]:
    class_count = len(fit.weights)
    for name, count in (("One more class", class_count + 1), ("One class fewer", class_count - 1)):
        if 2 <= count <= MAX_CLASSES:
            yield Proposal(name, {"classes": count, "thresholds": None})
    yield Proposal("Smoother regions", {"smoothing": min(2 * fit.smoothing + 2, 50), "blur": 1.5})
    yield Proposal("Finer detail", {"smoothing": 0.0, "blur": 0.0})
