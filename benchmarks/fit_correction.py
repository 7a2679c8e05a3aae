"""Fits the network that spreads strokes, on the strokes of a simulated user.

    python benchmarks/fit_correction.py DIRECTORY[:bright][:rare]... [--write]

A directory holds each `<name>.<suffix>` beside its `<name>_truth.<suffix>`. `--write` replaces
the package's correction_weights.json. The user reacts to the present weights, so run it twice
after a change of the features.
"""

import warnings
from pathlib import Path
from unittest.mock import patch

import numpy as np
from cases import Case, load_set, make_texture
from fit_weights import augment_case
from generated_images import generate_objects, generate_sets
from report import create_parser
from scipy import ndimage as ndi
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

import napari_gmm as gmm
from napari_gmm._core.interaction import local_correction, scribbled_fit
from napari_gmm._core.model_selection.score import load_weights

POINTS_PER_EXAMPLE = 900
HIDDEN_SIZES = (40, 16)
MAX_SIDE = 720


def compute_depth(region: np.ndarray) -> np.ndarray:
    return ndi.distance_transform_cdt(np.pad(region, 1))[1:-1, 1:-1]


def draw_stroke(depth: np.ndarray, center: int, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of a stroke through the flat index `center`, inside the region of `depth`."""
    y, x = np.unravel_index(center, depth.shape)
    radius = rng.integers(8, 28)
    window = np.s_[max(y - radius, 0) : y + radius + 1, max(x - radius, 0) : x + radius + 1]
    point = (y - window[0].start, x - window[1].start)
    components = ndi.label(depth[window] > 0, np.ones((3, 3)))[0]
    component = components == components[point]
    inner = compute_depth(component)
    if rng.random() < 0.6:  # along the middle of the region
        line = component & (inner >= ndi.maximum_filter(inner, 3) - (inner < 3)) & (inner > 0)
        line &= inner >= min(inner[point], 6) / 2
    else:
        angle = rng.uniform(0, np.pi)
        rows, columns = np.indices(component.shape) - np.reshape(point, (2, 1, 1))
        line = np.abs(rows * np.cos(angle) + columns * np.sin(angle)) < 0.7
        line &= inner >= inner[point] / 2
    line[point] = True
    stroke = np.zeros(depth.shape, bool)
    stroke[window] = ndi.binary_dilation(line) & component
    return stroke


def segment_case(case: Case, scribbles: np.ndarray | None, method=gmm.local_gmm) -> gmm.Result:
    axes = "YXS"[: case.image.ndim]
    options = {"background": case.background, "targets": case.targets, "threads": 1}
    return method(case.image, axes=axes, scribbles=scribbles, **options)


def simulate_user(case: Case, method, rng: np.random.Generator) -> None:
    """Paint up to nine strokes, most of them on thick errors, and segment after every few."""
    truth = case.truth > 0
    scribbles = np.zeros(truth.shape, np.uint8)
    class_depths = {1: compute_depth(~truth), 2: compute_depth(truth)}

    def compute_error_depths() -> dict[int, np.ndarray]:
        labels = segment_case(case, scribbles, method).labels > 0
        return {1: compute_depth(~truth & labels), 2: compute_depth(truth & ~labels)}

    error_depths = compute_error_depths()
    first_count = 2 * (rng.random() < 0.75)
    stops = (rng.integers(2, 4), rng.integers(4, 7), rng.integers(7, 10))
    for count in range(1, stops[-1] + 1):
        value = max(error_depths, key=lambda key: error_depths[key].max() + rng.random())
        depth = error_depths[value]
        if count <= first_count:
            value = count
            depth = class_depths[value]
            center = depth.argmax()
        elif rng.random() < 0.12 or not depth.any():
            value = rng.integers(1, 3)
            depth = class_depths[value]
            centers = rng.choice(np.flatnonzero(depth), 4)
            center = centers[depth.take(centers).argmax()]
        else:
            center = depth.argmax()
        stroke = draw_stroke(depth, center, rng)
        scribbles[stroke] = value
        # The user expects that the error around the stroke is gone.
        y, x = np.unravel_index(center, truth.shape)
        radius = 22 + 2 * int(error_depths[value].flat[center])
        error_depths[value][max(y - radius, 0) : y + radius, max(x - radius, 0) : x + radius] = 0
        if count in stops:
            error_depths = compute_error_depths()


def create_examples(case: Case, rng: np.random.Generator) -> list[dict]:
    """Return features, classes and weights of grid points, for each set of simulated strokes."""
    examples = []

    def record_example(fit, sample, strokes, polarity):
        margins = local_correction.compute_grid_margins(fit, sample, polarity)
        if not local_correction.has_wrong_stroke(margins, strokes):
            return fit
        layout = sample.grid.layout
        lines = (slice(*each) for each in zip(layout.first, [None] * 3, layout.stride, strict=True))
        truth = case.truth[None][tuple(lines)].ravel() > 0
        is_object = margins.smoothed.ravel() > 0
        features = local_correction.describe_points(fit, sample, margins, strokes, polarity)
        distances = np.minimum(features["wrong_object_path"], features["wrong_background_path"])
        strata = [is_object != truth, is_object | truth, distances < -1.5, np.ones(len(truth))]
        density = sum(stratum / max(stratum.sum(), 300) for stratum in strata)
        density = density * margins.is_valid.ravel()
        density /= density.sum()
        indices = rng.choice(len(truth), POINTS_PER_EXAMPLE, p=density)
        # A point's weight is its effect on the Dice.
        area = max((truth.sum() + is_object.sum()) / 2, 150)
        columns = np.broadcast_arrays(*features.values())
        examples.append(
            {
                "names": list(features),
                "features": np.array([column[indices] for column in columns], np.float32).T,
                "classes": truth[indices],
                "weights": 1 / (density[indices] * POINTS_PER_EXAMPLE * area),
            }
        )
        return local_correction.correct_scores(fit, sample, margins, features, strokes, polarity)

    # The errors of `threshold` differ in kind, and the network corrects both.
    method = gmm.threshold if rng.random() < 0.15 else gmm.local_gmm
    with patch.object(scribbled_fit, "add_local_correction", record_example):
        simulate_user(case, method, rng)
    return examples


def generate_intent_case(rng: np.random.Generator) -> Case:
    """Return objects that differ only in texture, or of which the user means only some."""
    shape = tuple(rng.integers(160, 400, 2))
    is_textured = rng.random() < 0.45
    kind = rng.choice(["cells", "phases"] if is_textured else ["cells", "cells", "rods", "sparse"])
    instances = generate_objects(rng, shape, kind, rng.uniform(20, 45) if is_textured else None)[0]
    truth = instances > 0
    if not 0.005 < truth.mean() < 0.6:
        return generate_intent_case(rng)
    noise = rng.normal(size=shape)
    if is_textured:
        texture = make_texture(shape, rng.uniform(0.3, 2), rng) * rng.uniform(2, 8)
        return Case(100 + noise + texture * (truth != (rng.random() < 0.2)), truth)
    instances, count = ndi.label(truth)
    levels = np.where(rng.random(count + 1) < rng.uniform(0, 0.5), rng.uniform(0.1, 0.5), 1)
    image = ndi.gaussian_filter(levels[instances] * truth, rng.uniform(0.5, 1.5))
    is_excluded = np.isin(instances, rng.integers(1, count + 1, rng.integers(0, min(count, 4))))
    return Case(1 + image + rng.uniform(0.01, 0.08) * noise, truth & ~is_excluded)


def crop_case(case: Case) -> Case:
    """Return the central part of a large case."""
    starts = np.maximum(np.subtract(case.truth.shape, MAX_SIDE), 0) // 2
    slices = tuple(slice(start, start + MAX_SIDE) for start in starts)
    return Case(
        case.image[slices], case.truth[slices], background=case.background, targets=case.targets
    )


def fit_network(examples: list[dict], epoch_count: int) -> local_correction.CorrectionNetwork:
    features, classes, weights = (
        np.concatenate([example[name] for example in examples])
        for name in ("features", "classes", "weights")
    )
    weights = np.minimum(weights, np.quantile(weights, 0.9))
    mean = features.mean(0)
    std = features.std(0) + 1e-6
    classifier = MLPClassifier(HIDDEN_SIZES, alpha=0.1, batch_size=512, random_state=0)
    classifier.set_params(max_iter=epoch_count, learning_rate_init=0.002, tol=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        classifier.fit((features - mean) / std, classes, (weights / weights.mean()).astype("f4"))
        classifier.set_params(max_iter=2, learning_rate_init=3e-4, warm_start=True)
        classifier.fit((features - mean) / std, classes, (weights / weights.mean()).astype("f4"))
    matrices = [matrix.T.astype(float) for matrix in classifier.coefs_]
    biases = [vector.astype(float) for vector in classifier.intercepts_]
    matrices[0] /= std
    biases[0] -= matrices[0] @ mean
    return local_correction.CorrectionNetwork(
        credit=load_weights().credit,
        feature_names=examples[0]["names"],
        weights=[matrix.round(3) for matrix in matrices],
        biases=[vector.round(3) for vector in biases],
    )


def write_network(network: local_correction.CorrectionNetwork) -> None:
    path = Path(local_correction.__file__).with_name("correction_weights.json")
    path.write_text(network.model_dump_json() + "\n", "utf-8")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directories", nargs="*")
    parser.add_argument("--generated", type=int, default=200, help="the number of generated images")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    cases = [case for directory in options.directories for case in load_set(directory)[1]]
    cases += [copy for case in cases for copy in augment_case(case, rng)]
    cases += [case for each in generate_sets(options.generated, rng).values() for case in each]
    cases += [generate_intent_case(rng) for _ in range(options.generated // 2)]
    cases = [crop_case(case) for case in cases if case.truth.ndim == 2]
    examples = [each for case in cases if case.truth.any() for each in create_examples(case, rng)]
    network = fit_network(examples, options.epochs)
    print(f"Fitted {len(network.feature_names)} features to {len(examples)} sets of strokes.")
    if options.write:
        write_network(network)


if __name__ == "__main__":
    main()
