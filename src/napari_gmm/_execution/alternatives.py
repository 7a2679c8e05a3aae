"""Runs proposed settings on one frame, and keeps those whose labels differ from the others'."""

from collections import Counter
from math import prod
from threading import Event
from typing import NamedTuple

import numpy as np

from napari_gmm._core.inference.apply import get_class_labels
from napari_gmm._core.interaction.grid_scores import classify_grid
from napari_gmm._core.interaction.proposals import iter_proposals
from napari_gmm._core.tile import Index
from napari_gmm._errors import InputError
from napari_gmm._execution.engine import Engine

_MAX_ALTERNATIVES = 4
_MAX_NAME_COUNT = 2
_MAX_DICE = 0.97
_MAX_COMPARED_PIXELS = 2**22  # larger frames are compared on the sampling grid


class NamedEngine(NamedTuple):
    name: str
    engine: Engine


def find_alternatives(engine: Engine, frame: Index, cancel: Event | None) -> list[NamedEngine]:
    """Return up to _MAX_ALTERNATIVES engines for the same arrays, the most promising first."""
    inputs = engine.inputs
    proposals = iter_proposals(
        engine.get_sample(frame, cancel),
        engine.get_fit(frame, cancel),
        inputs.fit_settings,
        inputs.flat_field is not None,
    )
    known_labels = [_compute_comparable_labels(engine, frame, cancel)]
    name_counts: Counter[str] = Counter()
    alternatives: list[NamedEngine] = []
    for name, changes in proposals:
        if name_counts[name] == _MAX_NAME_COUNT:
            continue
        try:
            other = engine.with_settings(inputs.settings.model_copy(update=changes))
            labels = _compute_comparable_labels(other, frame, cancel)
        except InputError:  # the changes conflict with another setting or with the scribbles
            continue
        if labels.any() and all(
            _compute_min_dice(labels, each) < _MAX_DICE for each in known_labels
        ):
            known_labels.append(labels)
            name_counts[name] += 1
            suffix = f" ({name_counts[name]})" if name_counts[name] > 1 else ""
            alternatives.append(NamedEngine(name + suffix, other))
        if len(alternatives) == _MAX_ALTERNATIVES:
            break
    return alternatives


def _compute_comparable_labels(engine: Engine, frame: Index, cancel: Event | None) -> np.ndarray:
    box = engine.inputs.grid.frame_box
    if prod(box.shape) <= _MAX_COMPARED_PIXELS:
        return engine.compute_region(("labels",), frame, box, cancel)["labels"].ravel()
    fit = engine.get_fit(frame, cancel)
    class_labels = np.append(get_class_labels(len(fit.weights), engine.inputs.settings), 0)
    return class_labels[classify_grid(fit, engine.get_sample(frame, cancel)).ravel()]


def _compute_min_dice(first: np.ndarray, second: np.ndarray) -> float:
    """Return the lowest Dice of any label but 0."""
    dice = [1.0]
    for label in range(1, int(max(first.max(), second.max())) + 1):
        masks = (first == label, second == label)
        if size := sum(map(np.count_nonzero, masks)):
            dice.append(float(2 * np.count_nonzero(masks[0] & masks[1]) / size))
    return min(dice)
