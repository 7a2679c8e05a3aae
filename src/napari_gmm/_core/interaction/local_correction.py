"""Spreads the strokes that a fit gets wrong over the regions that resemble them.

A small network, whose weights are in correction_weights.json, predicts the class of each grid point
from its stroke features. Where that differs from the fit, the fit gains score offsets.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import numpy as np
from pydantic import BaseModel
from scipy import ndimage as ndi

from napari_gmm._core.frame_fit import FiniteArray, FrameFit, ScoreCorrection
from napari_gmm._core.inference.smoothing import smooth_scores
from napari_gmm._core.interaction.appearance import blur_grid, describe_appearance
from napari_gmm._core.interaction.grid_scores import compute_grid_scores
from napari_gmm._core.interaction.stroke_features import compute_stroke_features
from napari_gmm._core.interaction.strokes import Strokes
from napari_gmm._core.interaction.uniform_regions import iter_uniform_regions
from napari_gmm._core.model_selection.statistics import estimate_quantile
from napari_gmm._core.numerics import F32
from napari_gmm._core.sampling.frame_sample import FrameSample

_MIN_POINT_COUNT = 16
_MIN_WRONG_FRACTION = 0.2  # of any stroke; less is a brush that overlaps an outline
_NEAR_LOG_ODDS = 0.4
_FAR_LOG_ODDS = 0.7  # more, after one wrong stroke
_LOG_ODDS_SCALE = 2.0  # the log-odds of a point that lies well inside its class
_MAX_OFFSET = 1.5
_REMNANT_BLUR = 1.5  # grid steps
_LOG_ODDS_BLUR = 0.6  # grid steps


class CorrectionNetwork(BaseModel, frozen=True):
    """A multilayer perceptron with rectified hidden layers. It returns an object's log-odds."""

    credit: list[str]
    feature_names: list[str]
    weights: list[FiniteArray]  # for each layer, (outputs, inputs)
    biases: list[FiniteArray]

    def compute_log_odds(self, features: Mapping[str, np.ndarray | float]) -> np.ndarray:
        values = np.array(
            np.broadcast_arrays(*(features[name] for name in self.feature_names)), F32
        )
        for index, (weights, biases) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = weights.astype(F32) @ (np.maximum(values, 0, out=values) if index else values)
            values += biases.astype(F32)[:, None]
        return values[0]


@cache
def load_network() -> CorrectionNetwork:
    path = files(__package__) / "correction_weights.json"
    return CorrectionNetwork.model_validate_json(path.read_bytes())


@dataclass(frozen=True)
class GridMargins:
    """The (z, y, x) scores of a two-class fit over `unit`, positive for the higher label."""

    values: np.ndarray
    smoothed: np.ndarray  # after the neighborhood term; -1 where excluded
    is_valid: np.ndarray
    unit: float


def compute_grid_margins(fit: FrameFit, sample: FrameSample, polarity: int) -> GridMargins:
    scores = compute_grid_scores(fit, sample)
    is_valid = np.isfinite(scores[0])
    medians = [estimate_quantile(np.abs(scores[side]), 0.5) for side in (scores < 0, scores > 0)]
    unit = min(filter(None, medians), default=1.0)
    values = np.where(is_valid, polarity * scores[0] / F32(unit), F32(-1))
    weight = fit.smoothing / max(sample.grid.layout.stride)
    smoothed = polarity * smooth_scores(scores, weight, sample.geometry.spacing)[0] / F32(unit)
    return GridMargins(values, np.where(is_valid, smoothed, F32(-1)), is_valid, unit)


def describe_points(
    fit: FrameFit, sample: FrameSample, margins: GridMargins, strokes: Strokes, polarity: int
) -> dict[str, np.ndarray | float]:
    """Return the inputs of the network."""
    appearance = describe_appearance(sample, fit, margins.smoothed > 0, margins.is_valid, polarity)
    return compute_stroke_features(margins.smoothed, margins.is_valid, appearance, strokes)


def add_local_correction(
    fit: FrameFit, sample: FrameSample, strokes: Strokes, polarity: int
) -> FrameFit:
    """Return a two-class `fit` with a `correction`, if it contradicts any of the `strokes`."""
    margins = compute_grid_margins(fit, sample, polarity)
    if margins.is_valid.sum() < _MIN_POINT_COUNT or not has_wrong_stroke(margins, strokes):
        return fit
    features = describe_points(fit, sample, margins, strokes, polarity)
    return correct_scores(fit, sample, margins, features, strokes, polarity)


def has_wrong_stroke(margins: GridMargins, strokes: Strokes) -> bool:
    is_wrong = (margins.smoothed.take(strokes.indices) > 0) != strokes.is_object
    is_wrong &= margins.is_valid.take(strokes.indices)
    return bool(strokes.average_strokes(is_wrong).max() >= _MIN_WRONG_FRACTION)


def correct_scores(
    fit: FrameFit,
    sample: FrameSample,
    margins: GridMargins,
    features: Mapping[str, np.ndarray | float],
    strokes: Strokes,
    polarity: int,
) -> FrameFit:
    """Return `fit` with offsets where the network's class differs from that of `margins`."""
    is_object = margins.smoothed > 0
    log_odds = load_network().compute_log_odds(features).reshape(is_object.shape)
    log_odds = (log_odds + blur_grid(log_odds.clip(-4, 4), _LOG_ODDS_BLUR)) / 2
    log_odds += np.where(
        is_object.ravel(),
        _compute_required_log_odds(features, "background"),
        -_compute_required_log_odds(features, "object"),
    ).reshape(is_object.shape)
    heights = np.reshape(features["height"], is_object.shape)
    for region, marks_object in iter_uniform_regions(heights, is_object, strokes):
        log_odds[region] = 2 * _LOG_ODDS_SCALE * (1 if marks_object else -1)
    log_odds = _remove_remnants(log_odds, is_object)
    # The neighbors get offsets too, which places the new outline between the grid points.
    is_changed = ndi.maximum_filter(((log_odds > 0) != is_object) & margins.is_valid, 3)
    if not is_changed.any():
        return fit
    offsets = np.tanh(log_odds / _LOG_ODDS_SCALE) - margins.values.clip(-1, 1)
    for sign in (-1, 1):  # away from the new outlines, no pixel between the points may differ
        offsets[ndi.minimum_filter(sign * log_odds > 0, 3)] = sign * _MAX_OFFSET
    offsets *= is_changed
    (box,) = ndi.find_objects(ndi.maximum_filter(is_changed, 3).astype(np.uint8))
    layout = sample.grid.layout
    correction = ScoreCorrection(
        offsets=(polarity * offsets[box].astype(float)).round(2) + 0.0,
        first=np.add(
            layout.first, np.multiply([each.start for each in box], layout.stride)
        ).tolist(),
        stride=layout.stride,
        unit=margins.unit,
    )
    return fit.model_copy(update={"correction": correction})


def _compute_required_log_odds(features: Mapping[str, np.ndarray | float], name: str) -> np.ndarray:
    """Return the log-odds that a change to the class `name` needs.

    It needs more far from the wrong strokes of that class, and more if there are few of them.
    """
    distances = np.minimum(features[f"wrong_{name}_path"], features[f"wrong_{name}_region_path"])
    remoteness = np.clip(distances / 2 + 1.2, 0, 1)
    stroke_count = max(float(np.expm1(features[f"wrong_{name}_count"])), _MIN_WRONG_FRACTION)
    return (_NEAR_LOG_ODDS + _FAR_LOG_ODDS * remoteness / stroke_count).astype(F32)


def _remove_remnants(log_odds: np.ndarray, was_object: np.ndarray) -> np.ndarray:
    """Return `log_odds` without the thin rim that remains of a region which changed its class."""
    for sign, was_member in ((1, was_object), (-1, ~was_object)):
        is_kept = was_member & (sign * log_odds > 0)
        votes = blur_grid(2.0 * is_kept - was_member, _REMNANT_BLUR)
        is_remnant = is_kept & (votes < 0) & (sign * log_odds < 2 * _LOG_ODDS_SCALE)
        log_odds = np.where(is_remnant, F32(-sign), log_odds)
    return log_odds
