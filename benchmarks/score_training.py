"""Fits the weights of the candidate score by minimizing the expected error, with Adam."""

from dataclasses import dataclass

import numpy as np
from cases import Case

from napari_gmm import LocalGmmSettings
from napari_gmm._core.model_selection.selection import CandidateSelector
from napari_gmm._core.normalization import estimate_normalization
from napari_gmm._core.normalized_sample import normalize_samples
from napari_gmm._core.pipeline import sample_tile
from napari_gmm._core.tile import FrameGeometry, Tile

BATCH_SIZE = 32
LEARNING_RATE = 0.02
WEIGHT_DECAY = 2e-3
GROUP_PENALTY = 3e-3  # on each feature's weights, while features are being selected
CROSS_ENTROPY_WEIGHT = 0.05  # keeps a gradient on good candidates of low probability
SCORE_SCALE = 3
MEMBER_COUNT = 3


@dataclass(frozen=True)
class Example:
    """The n candidates of one image."""

    names: list[str]
    features: np.ndarray  # (n, features)
    errors: np.ndarray  # (n,) 1 - Dice at the sample points


def create_example(case: Case) -> Example | None:
    """Return the candidates of `case`, or None if its sample has no object or no candidate."""
    shape = (1, *case.image.shape)[-3:]
    spacing = np.array((1, *(case.spacing or (1,) * case.image.ndim))[-3:], float)
    spacing = np.where(np.array(shape) > 1, spacing / spacing[-case.image.ndim :].min(), 1)
    geometry = FrameGeometry.from_shape(shape, tuple(spacing.tolist()))
    settings = LocalGmmSettings(targets=case.targets)
    frame_sample = sample_tile(Tile.from_frame(case.image.reshape(1, *shape)), geometry, settings)
    sample = normalize_samples([frame_sample], estimate_normalization([frame_sample.grid]))
    selector = CandidateSelector(sample, settings)
    polarity = -1 if case.background == "bright" else 1
    candidates = selector.list_candidates(selector.family.list_flexibilities(), polarity)
    errors = np.ones(len(candidates.area), np.float32)
    for scale_index, scale in enumerate(selector.scales):
        lines = zip(scale.coordinates, shape, strict=True)
        indices = [np.rint(line * (size - 1)).astype(int) for line, size in lines]
        truth = case.truth.reshape(shape)[np.ix_(*indices)].ravel() > 0
        for flexibility in np.unique(candidates.flexibility):
            rows = (candidates.flexibility == flexibility) & (candidates.scale_index == scale_index)
            values = polarity * selector.family.get_background(
                flexibility, polarity
            ).correct_values(scale)
            levels = (candidates.background_mean + candidates.height)[rows]
            predicted, correct = (
                len(part) - np.sort(part).searchsorted(levels)
                for part in (values[values == values], values[(values == values) & truth])
            )
            errors[rows] = 1 - 2 * correct / np.maximum(predicted + truth.sum(), 1)
    if not (errors < 1).any():
        return None
    features = np.array(list(candidates.features.values()), np.float32).T
    return Example(list(candidates.features), features, errors)


def _compute_softmax(scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the softmax within consecutive segments of `counts` scores."""
    starts = counts.cumsum() - counts
    odds = np.exp((scores - np.maximum.reduceat(scores, starts).repeat(counts)).clip(-30))
    return odds / np.add.reduceat(odds, starts).repeat(counts)


def _compute_gradients(batch, weights, signs):
    """Return the gradients of the loss of (features, errors, importance) triples."""
    features = np.concatenate([features for features, _, _ in batch])
    errors = np.concatenate([errors for _, errors, _ in batch])
    counts = np.array([len(errors) for _, errors, _ in batch])
    importance = np.float32([importance for _, _, importance in batch]).repeat(counts)
    terms = weights.T @ features.T
    np.maximum(terms[1:], 0, out=terms[1:])
    probabilities = _compute_softmax(SCORE_SCALE * signs @ terms, counts)
    mean_errors = np.add.reduceat(probabilities * errors, counts.cumsum() - counts).repeat(counts)
    gradient = importance * probabilities * (errors - mean_errors)
    gradient += CROSS_ENTROPY_WEIGHT * (probabilities - _compute_softmax(-30 * errors, counts))
    gradient *= SCORE_SCALE / len(batch)
    term_gradients = (terms > 0) * gradient
    term_gradients[0] = gradient
    return [(term_gradients @ features).T * signs, terms @ gradient]


def _run_adam(data, probabilities, parameters, step_count, group_penalty, rng):
    """Update `parameters` in place to their average over the last steps."""
    means = [np.zeros_like(array) for array in parameters]
    squares = [np.zeros_like(array) for array in parameters]
    averages = [array.copy() for array in parameters]
    batches = rng.choice(len(data), (step_count, BATCH_SIZE), p=probabilities)
    for step, indices in enumerate(batches, 1):
        gradients = _compute_gradients([data[index] for index in indices], *parameters)
        norms = np.linalg.norm(parameters[0], axis=1, keepdims=True) + 1e-3
        gradients[0] += group_penalty * parameters[0] / norms
        rate = LEARNING_RATE * min(1, 2.2 - 2 * step / step_count)
        for array, gradient, mean, square, average in zip(
            parameters, gradients, means, squares, averages, strict=True
        ):
            gradient += WEIGHT_DECAY * array
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            array -= rate * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.99**step)) + 1e-8)
            average += (array - average) * (6 / step_count if step > step_count / 3 else 1)
    for array, average in zip(parameters, averages, strict=True):
        array[:] = average


def fit_score(
    sets: list[tuple[list[Example], float]], feature_count: int, hinge_count: int, step_count: int
) -> tuple[dict[str, list[float]], list[float]]:
    """Select `feature_count` features from the weighted `sets`, and return `weights` and `signs`.

    Each set counts by its weight, and its errors relative to those of its best candidates.
    """
    rng = np.random.default_rng(0)
    examples = [example for set_examples, _ in sets for example in set_examples]
    subsample = np.concatenate([example.features[::7] for example in examples])
    mean = subsample.mean(0)
    std = subsample.std(0) + 1e-6
    data = []
    probabilities = []
    for set_examples, weight in sets:
        importance = 1 / (1.3 * np.mean([example.errors.min() for example in set_examples]) + 0.05)
        for example in set_examples:
            features = np.pad((example.features - mean) / std, ((0, 0), (0, 1)), constant_values=1)
            data.append((features, example.errors, importance))
            probabilities.append(weight / len(set_examples))
    probabilities = np.divide(probabilities, sum(probabilities))

    def fit_member(feature_count: int, step_count: int, group_penalty: float) -> np.ndarray:
        weights = rng.normal(0, 0.15, (feature_count + 1, hinge_count + 1)).astype(np.float32)
        factors = np.float32([1, *np.resize([0.5, -0.5], hinge_count)])
        _run_adam(data, probabilities, [weights, factors], step_count, group_penalty, rng)
        signs.append(np.sign(factors[1:]))
        return SCORE_SCALE * weights.astype(float) * np.append(factors[0], np.abs(factors[1:]))

    signs = []
    norms = np.linalg.norm(fit_member(len(mean), step_count // 3, GROUP_PENALTY)[:-1], axis=1)
    selected = np.sort(np.argsort(-norms)[:feature_count])
    data = [(np.ascontiguousarray(features[:, [*selected, -1]]), *rest) for features, *rest in data]
    # The mean of several fits has the same form, and depends less on the random start.
    members = np.array([fit_member(len(selected), step_count, 0) for _ in range(MEMBER_COUNT)])
    weights = np.column_stack([members[..., 0].sum(0), *members[..., 1:]]) / MEMBER_COUNT
    weights[:-1] /= std[selected, None]
    weights[-1] -= mean[selected] @ weights[:-1]
    names = [examples[0].names[index] for index in selected] + ["constant"]
    return dict(zip(names, weights.round(3).tolist(), strict=True)), np.hstack(signs[1:]).tolist()
