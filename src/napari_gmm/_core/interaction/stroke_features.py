"""Relates each grid point to the present labels and to the strokes, in unitless features."""

import numpy as np

from napari_gmm._core.interaction.appearance import Appearance, blur_grid, select_points
from napari_gmm._core.interaction.geodesic import GridGraph
from napari_gmm._core.interaction.strokes import Strokes
from napari_gmm._core.numerics import F32

_STEP_COST = 0.004  # of one grid step, relative to crossing the contrast of the objects
_REGION_CROSSING_COST = 30  # in grid steps
_MAX_DISTANCE = 8.0


def compute_stroke_features(
    margins: np.ndarray, is_valid: np.ndarray, appearance: Appearance, strokes: Strokes
) -> dict[str, np.ndarray | float]:
    """Return flat float32 features. The (z, y, x) `margins` are positive in the present objects."""
    signs = np.where(margins > 0, F32(1), F32(-1))
    near_signs = blur_grid(signs, 1.5)
    features: dict[str, np.ndarray | float] = {
        "label": signs,
        "margin": np.tanh(margins),
        "near_labels": near_signs,
        "far_labels": blur_grid(near_signs, 5),
        "log_area": float(np.log((margins[is_valid] > 0).mean() + 1e-3)),
        **appearance.maps,
        **_compute_path_features(signs, appearance, strokes),
        **_compute_classifier_features(signs, is_valid, appearance, strokes),
    }
    return {name: np.ravel(each) if np.ndim(each) else each for name, each in features.items()}


def _compress_distances(distances: np.ndarray) -> np.ndarray:
    return np.log(np.minimum(distances, F32(_MAX_DISTANCE)) + F32(0.03))


def _compute_path_features(
    signs: np.ndarray, appearance: Appearance, strokes: Strokes
) -> dict[str, np.ndarray | float]:
    """Return the relation to the nearest mark of each class that is right, and that is wrong."""
    graph = GridGraph(signs.shape)
    height = appearance.maps["height"].ravel()
    step_costs = _STEP_COST * graph.lengths
    # A path pays for its steep steps, so that neither noise nor a slow drift confines a stroke.
    differences = graph.compute_differences(blur_grid(appearance.maps["height"], 0.7))
    edge_costs = step_costs + differences * np.minimum(5 * differences, 1)
    region_costs = (
        graph.lengths + _REGION_CROSSING_COST / 2 * graph.compute_differences(signs)
    ) / 20
    is_wrong = (signs.take(strokes.indices) > 0) != strokes.is_object
    stroke_properties = np.zeros((3, signs.size), F32)
    stroke_properties[:, strokes.indices] = np.array(
        [
            strokes.average_strokes(height[strokes.indices]),
            strokes.average_strokes(is_wrong),
            np.log1p(np.bincount(strokes.stroke_indices)),
        ]
    )[:, strokes.stroke_indices]
    features: dict[str, np.ndarray | float] = {}
    for name, is_marked in (("object", strokes.is_object), ("background", ~strokes.is_object)):
        class_strokes = strokes.average_strokes(is_marked) > 0
        wrong_fractions = strokes.average_strokes(is_wrong)[class_strokes]
        features[f"wrong_{name}_count"] = float(np.log1p(min(wrong_fractions.sum(), 6)))
        features[f"right_{name}_count"] = float(np.log1p(min((1 - wrong_fractions).sum(), 4)))
        for state, is_selected in (("right", ~is_wrong), ("wrong", is_wrong)):
            seeds = strokes.indices[is_marked & is_selected]
            prefix = f"{state}_{name}"
            distances, sources = graph.compute_distances(edge_costs, seeds)
            seed_heights, seed_errors, seed_sizes = stroke_properties.take(sources, 1)
            features[f"{prefix}_path"] = _compress_distances(distances)
            features[f"{prefix}_height"] = np.tanh(2 * (height - seed_heights)) * bool(len(seeds))
            features[f"{prefix}_appearance"] = _compress_distances(
                appearance.compute_distances(seeds)
            )
            if state == "wrong":
                features[f"{prefix}_fraction"] = seed_errors
                features[f"{prefix}_size"] = np.minimum(seed_sizes, 5)
                features[f"{prefix}_region_path"] = _compress_distances(
                    graph.compute_distances(region_costs, seeds)[0]
                )
                costs = step_costs + _compute_level_costs(height, seed_heights, name == "object")
                features[f"{prefix}_level_path"] = _compress_distances(
                    graph.compute_distances(costs, seeds)[0]
                )
    return features


def _compute_level_costs(
    height: np.ndarray, seed_heights: np.ndarray, is_object: bool
) -> np.ndarray:
    """Return costs that are 0 while a path stays on the seed's side of a level between classes."""
    if is_object:
        excess = (0.6 * seed_heights - height) / (np.abs(seed_heights) + F32(0.1))
    else:
        excess = (height - seed_heights) / (np.abs(seed_heights) + F32(0.3)) - F32(0.3)
    return excess.clip(0, 1)


def _compute_classifier_features(
    signs: np.ndarray, is_valid: np.ndarray, appearance: Appearance, strokes: Strokes
) -> dict[str, np.ndarray]:
    """Return classifiers of the appearance: of the strokes, and of strokes and present labels."""
    labels = 2.0 * strokes.is_object - 1
    weights = np.bincount(strokes.stroke_indices)[strokes.stroke_indices] ** -0.5
    weights /= np.bincount(strokes.is_object, weights)[strokes.is_object.astype(int)]
    sides = [select_points(is_valid & (signs == sign)) for sign in (-1, 1)]
    indices = np.hstack([strokes.indices, *sides])
    all_labels = np.hstack([labels, signs.take(np.hstack(sides))])
    all_weights = np.hstack(
        [weights, *(np.full(len(side), 2 / max(len(side), 1)) for side in sides)]
    )
    height = appearance.maps["height"].ravel()
    features = {
        "stroke_classifier": np.tanh(
            appearance.regress_labels(strokes.indices, labels, weights, 0.1)
        ),
        "joint_classifier": np.tanh(
            appearance.regress_labels(indices, all_labels, all_weights, 0.01)
        ),
    }
    edges = np.linspace(-2, 4, 121)
    bins = ((height - F32(edges[0])) / F32(edges[1] - edges[0])).clip(0, len(edges) - 1).astype(int)
    for name, is_marked in (("object", strokes.is_object), ("background", ~strokes.is_object)):
        counts = np.bincount(bins[strokes.indices], weights * is_marked, len(edges))
        fractions = counts.cumsum() - counts / 2 if is_marked.any() else counts + 0.5
        features[f"{name}_rank"] = fractions.astype(F32)[bins]
    return features
