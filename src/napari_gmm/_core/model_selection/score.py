"""Scores candidates and predicts the Dice of the selected one, with the weights in weights.json."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files

import numpy as np
from pydantic import BaseModel
from scipy.special import expit, softmax

from napari_gmm._core.model_selection.candidates import Candidates


class ScoreWeights(BaseModel, frozen=True):
    """score = term[0] + sum of signs[j] * max(term[j + 1], 0), where term = features @ weights."""

    weights: dict[str, list[float]]  # for each feature and "constant", its weight in each term
    signs: list[float]
    quality: dict[str, float]  # a logistic model on `summarize_posterior`

    def compute_scores(self, features: Mapping[str, np.ndarray]) -> np.ndarray:
        names = [name for name in self.weights if name != "constant"]
        weights = np.array([self.weights[name] for name in names])
        terms = np.array([features[name] for name in names]).T @ weights + self.weights["constant"]
        return terms[:, 0] + np.maximum(terms[:, 1:], 0) @ self.signs

    def predict_dice(self, summary: Mapping[str, float]) -> float:
        return float(expit(sum(weight * summary[name] for name, weight in self.quality.items())))


class WeightsFile(BaseModel):
    credit: list[str]
    common: ScoreWeights
    rare: ScoreWeights


@cache
def load_weights() -> WeightsFile:
    return WeightsFile.model_validate_json((files(__package__) / "weights.json").read_bytes())


def summarize_posterior(
    candidates: Candidates, scores: np.ndarray, height: float
) -> dict[str, float]:
    """Return the features of the candidates near `height`, and their agreement with the others."""
    distances = np.log(candidates.height / height)
    weights = softmax(scores / 4 - np.square(distances / 0.08) / 2)
    area = weights @ candidates.area
    # Thresholds of one image give nested masks, so their areas determine their Dice.
    overlaps = 2 * np.minimum(candidates.area, area) / (candidates.area + area)
    return {name: float(weights @ column) for name, column in candidates.features.items()} | {
        "agreement": float(softmax(scores) @ overlaps),
        "tempered_agreement": float(softmax(scores / 3) @ overlaps),
        "constant": 1.0,
    }
