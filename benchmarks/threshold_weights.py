"""Fits the weights that score the threshold's levels, and reports leave-one-set-out Dice.

    python benchmarks/threshold_weights.py [DIRECTORY[:bright]...]

A directory holds each `<name>.<suffix>` beside its `<name>_truth.<suffix>`. Generated images are
always included. The output replaces FEATURE_WEIGHTS in _core/threshold/level_scores.py. Each fit
starts from the weights there, so the left-out figures are optimistic for the sets that those saw.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from cases import Case, load_cases, make_texture
from scipy import ndimage as ndi
from scipy.optimize import minimize
from scipy.special import softmax

import napari_gmm as gmm
from napari_gmm._core.normalization import estimate_normalization
from napari_gmm._core.pipeline import sample_tile
from napari_gmm._core.threshold.edge_sample import sample_edges
from napari_gmm._core.threshold.level_scores import FEATURE_WEIGHTS, LEVEL_COUNT
from napari_gmm._core.tile import FrameGeometry, Tile

L2_PENALTY = 2e-4  # on standardized weights
ERROR_OFFSET = 0.05  # limits the influence of the sets that are almost solved

LevelTable = tuple[np.ndarray, np.ndarray]  # (images, levels, features) and (images, levels) Dice


def generate_cases(count: int, rng: np.random.Generator) -> Iterator[Case]:
    """Yield objects of random size, density, brightness, texture, blur and noise."""
    shape = (300, 300)
    for _ in range(count):
        texture = make_texture(shape, np.exp(rng.uniform(0.7, 3)), rng)
        truth = texture > np.quantile(texture, 1 - np.exp(rng.uniform(-5, -0.5)))
        labels, object_count = ndi.label(truth)
        gains = np.append(0, rng.lognormal(0, rng.choice([0, 0.3, 0.7]), object_count))
        image = gains[labels] * np.exp(rng.uniform(0, 0.2) * make_texture(shape, 2, rng))
        image = ndi.gaussian_filter(image, rng.uniform(0.4, 1.5))
        image += rng.uniform(0, 0.1) * make_texture(shape, rng.uniform(2, 30), rng)
        yield Case(rng.normal(image, np.exp(rng.uniform(-4, -0.7))), truth.astype(np.uint8))


def tabulate_levels(cases: list[Case]) -> LevelTable:
    """Return the features and the Dice of each level, for the 2D images that have edges."""
    features = []
    dice = []
    for case in cases:
        settings = gmm.ThresholdSettings(background=case.background)
        geometry = FrameGeometry.from_shape((1, *case.image.shape))
        sample = sample_tile(Tile.from_frame(case.image[None, None]), geometry, settings)
        edges = sample_edges([sample], settings, estimate_normalization([sample.grid]), None, None)
        if edges is None:
            continue
        blurred = ndi.gaussian_filter(case.image.astype(np.float32), edges.blur)
        bins = np.ceil(edges.levels.axis.compute_indices(blurred)).clip(0, LEVEL_COUNT).astype(int)
        areas, overlaps = (
            part.size - np.bincount(part, minlength=LEVEL_COUNT + 1).cumsum()[:-1]
            for part in (bins.ravel(), bins[case.truth > 0])
        )
        dice.append(2 * overlaps / np.maximum(areas + np.count_nonzero(case.truth), 1))
        features.append(np.stack([edges.levels.features[name] for name in FEATURE_WEIGHTS], 1))
    return np.array(features), np.array(dice)


def compute_mean_dice(table: LevelTable, weights: np.ndarray) -> float:
    """Return the mean over images of the Dice at the expected level."""
    features, dice = table
    indices = np.arange(LEVEL_COUNT)
    mean_indices = softmax(features @ weights, 1) @ indices
    return float(np.mean(np.sum(dice * (1 - abs(indices - mean_indices[:, None])).clip(0), 1)))


def fit_weights(tables: list[LevelTable]) -> np.ndarray:
    """Return the weights that minimize the mean over sets of the logarithm of 1 - Dice."""
    features = np.concatenate([features for features, _ in tables])
    stds = (features - features.mean(1, keepdims=True)).std((0, 1))

    def compute_loss(weights: np.ndarray) -> float:
        errors = [1 + ERROR_OFFSET - compute_mean_dice(table, weights / stds) for table in tables]
        return np.log(errors).mean() + L2_PENALTY * weights @ weights

    start = stds * list(FEATURE_WEIGHTS.values())
    return minimize(compute_loss, start, method="L-BFGS-B", options={"maxiter": 20}).x / stds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("directories", nargs="*", metavar="DIRECTORY")
    tables = {"generated": tabulate_levels(list(generate_cases(80, np.random.default_rng(0))))}
    for argument in parser.parse_args().directories:
        directory = Path(argument.removesuffix(":bright"))
        background = "bright" if argument.endswith(":bright") else "dark"
        tables[directory.name] = tabulate_levels(list(load_cases(directory, 2, background)))
    weights = fit_weights(list(tables.values()))
    print(f"{'set':16} current  fitted  left out")
    for name, table in tables.items():
        others = [other for other in tables.values() if other is not table]
        left_out = compute_mean_dice(table, fit_weights(others)) if others else np.nan
        current = compute_mean_dice(table, np.array(list(FEATURE_WEIGHTS.values())))
        print(f"{name:16} {current:7.3f} {compute_mean_dice(table, weights):7.3f} {left_out:9.3f}")
    print(dict(zip(FEATURE_WEIGHTS, weights.round(2).tolist(), strict=True)))


if __name__ == "__main__":
    main()
