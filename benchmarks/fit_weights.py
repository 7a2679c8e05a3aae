"""Fits the two-class score and the quality estimate, and reports figures on left-out sets.

    python benchmarks/fit_weights.py DIRECTORY[:bright][:rare]... [--write] [--record]

A directory holds each `<name>.<suffix>` beside its `<name>_truth.<suffix>`. `--write` replaces
the package's weights.json.
"""

import json
import re
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from cases import Case, load_set, make_phantom_sets
from generated_images import generate_sets
from report import create_parser, report_table
from scipy import ndimage as ndi
from scipy import optimize, special, stats
from score_training import create_example, fit_score

import napari_gmm as gmm
from napari_gmm._core.model_selection import score, selection

GENERATED_WEIGHT = 4.5  # of all generated images together; each real set has the weight 1
FEATURE_COUNT = 30
HINGE_COUNT = 8
FAILURE_DICE = 0.7
METHOD = """\
`python benchmarks/fit_weights.py DIRECTORY...`. Mean Dice of `local_gmm` at default settings, where
features are selected and all weights of the score and of `quality` are fitted
without that set. The copies are one random crop, one enlargement and one reduction by 2 of each
image. The last column is the mean distance of `quality` from the Dice."""


def augment_case(case: Case, rng: np.random.Generator) -> list[Case]:
    """Return a cropped, an enlarged and a reduced copy of a 2D case that has objects."""
    if case.truth.ndim > 2 or not case.truth.any():
        return []

    def crop_case(fraction: float) -> tuple[np.ndarray, np.ndarray]:
        shape = (np.array(case.truth.shape) * fraction / 2).astype(int) * 2
        for _ in range(20):
            start = rng.integers(case.truth.shape - shape + 1)
            slices = tuple(map(slice, start, start + shape))
            if case.truth[slices].mean() > 0.4 * case.truth.mean():
                break
        return case.image[slices].astype(np.float32), case.truth[slices]

    image, truth = crop_case(min(1, 520 / max(case.truth.shape)))
    enlarged = ndi.zoom(image, 2, order=1, grid_mode=True, mode="nearest")
    pairs = [crop_case(rng.uniform(0.45, 0.7)), (enlarged, truth.repeat(2, 0).repeat(2, 1))]
    if min(case.truth.shape) >= 360:
        image, truth = (a.reshape(len(a) // 2, 2, -1, 2).mean((1, 3)) for a in crop_case(1))
        pairs.append((image, truth >= 0.5))
    return [replace(case, image=image, truth=truth) for image, truth in pairs]


def evaluate_cases(cases: list[Case], weights: score.ScoreWeights) -> list[tuple[float, dict]]:
    """Return the Dice of each case under `weights`, and the inputs of its quality estimate."""
    summaries = []

    def record_summary(*arguments):
        summaries.append(score.summarize_posterior(*arguments))
        return summaries[-1]

    weights_file = score.WeightsFile(credit=[], common=weights, rare=weights)
    outcomes = []
    with (
        patch.object(selection, "load_weights", lambda: weights_file),
        patch.object(selection, "summarize_posterior", record_summary),
    ):
        for case in cases:
            summaries.clear()
            dice = case.compute_dice(case.segment(gmm.local_gmm).labels)
            outcomes.append((dice, summaries[-1] if summaries else None))
    return outcomes


def fit_quality(sets: list[tuple[list[tuple[float, dict]], float]]) -> dict[str, float]:
    """Return a ridge-penalized logistic regression of the Dice, on weighted sets of outcomes."""
    rows = [
        (dice, summary, weight / len(outcomes))
        for outcomes, weight in sets
        for dice, summary in outcomes
        if summary
    ]
    dice, summaries, row_weights = zip(*rows, strict=True)
    row_weights = np.divide(row_weights, sum(row_weights))
    names = [name for name in summaries[0] if name != "constant"]
    features = np.array([[summary[name] for name in names] for summary in summaries])
    mean = features.mean(0)
    std = features.std(0) + 1e-6
    design = np.pad((features - mean) / std, ((0, 0), (0, 1)), constant_values=1)
    penalties = np.append(np.full(len(names), 0.01), 0)

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design @ weights
        loss = row_weights @ (np.logaddexp(0, logits) - logits * dice) + penalties @ weights**2 / 2
        return loss, (row_weights * (special.expit(logits) - dice)) @ design + penalties * weights

    weights = optimize.minimize(compute_loss, np.zeros(len(penalties)), jac=True).x
    slopes = (weights[:-1] / std).round(3)
    constant = round(weights[-1] - slopes @ mean, 3)
    return dict(zip(names, slopes.tolist(), strict=True)) | {"constant": constant}


def fit_targets(real_sets, generated_sets, hinge_count, step_count, rng):
    """Return the weights for one value of `targets`, and a report row for each real set."""
    sets = {
        name: cases + [copy for case in cases for copy in augment_case(case, rng)]
        for name, cases in real_sets.items()
    } | generated_sets
    generated_count = sum(map(len, generated_sets.values()))
    total_weight = min(GENERATED_WEIGHT, max(len(real_sets) / 2, 1))
    set_weights = dict.fromkeys(real_sets, 1.0) | {
        name: total_weight * max(len(cases) / generated_count, 0.06)
        for name, cases in generated_sets.items()
    }
    examples = {name: list(filter(None, map(create_example, sets[name]))) for name in sets}

    def fit_without(left_out: str | None) -> score.ScoreWeights:
        kept = [(examples[name], set_weights[name]) for name in sets if name != left_out]
        weights, signs = fit_score(kept, FEATURE_COUNT, hinge_count, step_count)
        return score.ScoreWeights(weights=weights, signs=signs, quality={})

    final = fit_without(None)
    fitted = {name: evaluate_cases(cases[:150], final) for name, cases in sets.items()}
    left_out = fitted | {name: evaluate_cases(sets[name], fit_without(name)) for name in real_sets}

    def fit_quality_without(left_out_name: str | None) -> score.ScoreWeights:
        # Images of a known kind and of a new kind count equally.
        kept = [
            (fitted[name] + left_out[name], set_weights[name])
            for name in sets
            if name != left_out_name
        ]
        return final.model_copy(update={"quality": fit_quality(kept)})

    rows = []
    pairs = []
    for name, cases in real_sets.items():
        dice, summaries = zip(*left_out[name], strict=True)
        estimator = fit_quality_without(name)
        estimates = [estimator.predict_dice(summary) if summary else 0 for summary in summaries]
        pairs += zip(dice, estimates, strict=True)
        rows.append(
            {
                "Set": name,
                "Left out": f"{np.mean(dice[: len(cases)]):.3f}",
                "Left out, with copies": f"{np.mean(dice):.3f}",
                "Error of `quality`": f"{np.mean(np.abs(np.subtract(estimates, dice))):.3f}",
            }
        )
    return fit_quality_without(None), rows, np.array(pairs).reshape(-1, 2)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directories", nargs="*")
    parser.add_argument("--generated", type=int, default=800, help="the number of generated images")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    real_sets = dict(map(load_set, options.directories))
    generated_sets = generate_sets(options.generated, rng)
    generated_sets["phantoms"] = [
        case
        for seed in (1, 2)
        for cases in make_phantom_sets(seed).values()
        for case in cases
        if case.classes == 2 and case.truth.any()
    ]
    document = {"credit": score.load_weights().credit}
    rows = []
    for name, targets, hinge_count in (("rare", "rare", 2), ("common", None, HINGE_COUNT)):
        real, generated = (
            {key: cases for key, cases in sets.items() if cases[0].targets == targets}
            for sets in (real_sets, generated_sets)
        )
        weights, target_rows, pairs = fit_targets(real, generated, hinge_count, options.steps, rng)
        document[name] = weights.model_dump()
        rows = target_rows + rows
    dice, estimates = pairs.T
    method = METHOD
    if 0 < (is_failure := dice < FAILURE_DICE).sum() < len(dice):
        statistic = stats.mannwhitneyu(estimates[~is_failure], estimates[is_failure]).statistic
        auc = statistic / is_failure.sum() / (~is_failure).sum()
        method += (
            f" On left-out sets it ranks a Dice under {FAILURE_DICE} with an AUC of {auc:.2f}."
        )
    if options.write:
        text = json.dumps(document, indent=1, ensure_ascii=False)
        text = re.sub(r"\[[-\d\s.,e]*\]", lambda match: json.dumps(json.loads(match[0])), text)
        Path(score.__file__).with_name("weights.json").write_text(text + "\n", "utf-8")
    report_table("Two classes on left-out sets", method, rows, options.record)


if __name__ == "__main__":
    main()
