"""Averages the candidates under their scores: first the background, then the scale and level."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

from napari_gmm._core.model_selection.backgrounds import FLAT, SMOOTH, Background, BackgroundFamily
from napari_gmm._core.model_selection.candidates import Candidates, list_candidates
from napari_gmm._core.model_selection.scales import create_fine_scale, create_scales
from napari_gmm._core.model_selection.score import load_weights, summarize_posterior
from napari_gmm._core.model_selection.statistics import compute_trimmed_mean, estimate_quantile
from napari_gmm._core.normalized_sample import NormalizedSample
from napari_gmm._settings import LocalGmmSettings

_POLARITY_MARGIN = 2.5  # the log prior odds of the stated polarity
_NEGLIGIBLE_DIFFERENCE = 0.025  # the RMS difference of two backgrounds, relative to the level
_DIAMETER_WEIGHT = 3.0  # with _DIAMETER_LOG_STD, a heavy-tailed prior around `object_diameter`
_DIAMETER_LOG_STD = 0.5
_SNAP_DISTANCE = 0.15  # a mean flexibility this near an integer selects that background alone


@dataclass(frozen=True)
class Selection:
    """One background, and the posterior over its scales and levels."""

    polarity: int
    background: Background
    candidates: Candidates
    scores: np.ndarray

    def compute_mean(self, column: np.ndarray) -> float:
        return compute_trimmed_mean(column, softmax(self.scores))

    @property
    def height(self) -> float:
        return float(np.exp(self.compute_mean(np.log(self.candidates.height))))


class CandidateSelector:
    """Scores the candidates of a one-channel sample."""

    def __init__(self, sample: NormalizedSample, settings: LocalGmmSettings) -> None:
        self._settings = settings
        self.scales = (
            [create_fine_scale(sample)] if settings.targets == "rare" else create_scales(sample)
        )
        self.family = BackgroundFamily(self.scales[0], sample.geometry, settings)
        weights = load_weights()
        self.weights = weights.rare if settings.targets == "rare" else weights.common
        self._diameter = settings.object_diameter  # in pixels
        self._ndim = sample.geometry.ndim

    def list_candidates(self, flexibilities: list[float], polarity: int) -> Candidates:
        backgrounds = [self.family.get_background(value, polarity) for value in flexibilities]
        return list_candidates(self.scales, backgrounds, polarity)

    def compute_scores(self, candidates: Candidates) -> np.ndarray:
        scores = self.weights.compute_scores(candidates.features)
        if self._diameter is None:
            return scores
        # The ratio of volume to surface is the diameter over 2 * ndim.
        log_ratios = np.log(candidates.diameter * self._ndim / 2 / self._diameter)
        return scores - _DIAMETER_WEIGHT * np.log1p(np.square(log_ratios / _DIAMETER_LOG_STD))

    def select_candidates(
        self, polarity: int, flexibility: float | None = None
    ) -> Selection | None:
        """Return the selection for bright (1) or dark (-1) objects, or None without candidates."""
        flexibilities = self.family.list_flexibilities() if flexibility is None else [flexibility]
        if len(flexibilities) > 1:
            candidates = self.list_candidates(flexibilities, polarity)
            if not len(candidates.area):
                return None
            probabilities = softmax(self.compute_scores(candidates))
            flexibility = compute_trimmed_mean(candidates.flexibility, probabilities)
            height = float(np.exp(probabilities @ np.log(candidates.height)))
            if flexibilities[0] <= SMOOTH < flexibility:
                flexibility = self._shrink_flexibility(flexibility, SMOOTH, polarity, height)
            if flexibilities[0] == FLAT < flexibility <= SMOOTH:
                flexibility = self._shrink_flexibility(flexibility, FLAT, polarity, height)
            flexibilities = [snap_flexibility(flexibility)]
        candidates = self.list_candidates(flexibilities, polarity)
        if not len(candidates.area):
            return None
        background = self.family.get_background(flexibilities[0], polarity)
        return Selection(polarity, background, candidates, self.compute_scores(candidates))

    def _shrink_flexibility(
        self, flexibility: float, stiffer: int, polarity: int, height: float
    ) -> float:
        """Move `flexibility` to `stiffer` if their backgrounds differ too little to matter."""
        shifts = (
            self.family.get_background(value, polarity).shift for value in (flexibility, stiffer)
        )
        difference = float(np.std(np.subtract(*shifts))) / height
        weight = min(max(difference / _NEGLIGIBLE_DIFFERENCE - 1, 0), 1)
        return stiffer + weight * (flexibility - stiffer)

    def select_polarity(self, polarity: int, flexibility: float | None = None) -> Selection | None:
        """Return the selection at the stated `polarity`, unless the reverse is clearly better.

        `background` names label 0, which may be a few dark pores in a bright solid.
        """
        stated = self.select_candidates(polarity, flexibility)
        if stated and (self._settings.targets == "rare" or self._compute_tail_balance(stated) > 0):
            return stated
        reverse = self.select_candidates(-polarity, flexibility)
        if not stated or not reverse:
            return stated or reverse
        log_odds = logsumexp(reverse.scores) - logsumexp(stated.scores)
        return reverse if log_odds > _POLARITY_MARGIN else stated

    def _compute_tail_balance(self, selection: Selection) -> float:
        """Return the third central moment, positive if the heavier tail is on the objects' side."""
        flexibility = min(selection.background.flexibility, SMOOTH)
        values = self.family.get_background(flexibility, 1).correct_values(self.scales[-1])
        deviations = values[values == values] - estimate_quantile(values, 0.5)
        return selection.polarity * float(np.square(deviations) @ deviations)

    def predict_dice(self, selection: Selection, level: float = 1.0) -> float:
        """Return the expected Dice at `level` times the selected height."""
        height = level * selection.height
        summary = summarize_posterior(selection.candidates, selection.scores, height)
        return self.weights.predict_dice(summary)


def snap_flexibility(flexibility: float) -> float:
    """Return a continuous function of `flexibility` that is constant near each integer."""
    index, fraction = divmod(float(flexibility), 1)
    return round(index + min(max((fraction - _SNAP_DISTANCE) / (1 - 2 * _SNAP_DISTANCE), 0), 1), 2)
