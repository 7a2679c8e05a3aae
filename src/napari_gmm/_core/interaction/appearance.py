"""Describes each grid point by brightness, texture, ridges and color, and compares it to marks."""

from dataclasses import dataclass

import numpy as np

from napari_gmm._core.bias_field import correct_grid_sample
from napari_gmm._core.blur import apply_blur
from napari_gmm._core.frame_fit import FrameFit
from napari_gmm._core.model_selection.statistics import estimate_quantile
from napari_gmm._core.numerics import F32
from napari_gmm._core.sampling.frame_sample import FrameSample

_PROTOTYPE_COUNT = 32
_MAX_COLOR_COUNT = 2
_SUBSAMPLE_SIZE = 3000


def blur_grid(values: np.ndarray, sigma: float) -> np.ndarray:
    """Return the (z, y, x) `values` under a Gaussian blur of `sigma` grid steps."""
    return apply_blur(np.ascontiguousarray(values, F32), sigma, (1, 1, 1))


@dataclass(frozen=True)
class Appearance:
    """Float32 (z, y, x) maps, and the (k, n) standardized `vectors` of the flattened grid."""

    maps: dict[str, np.ndarray]
    vectors: np.ndarray

    def compute_distances(self, indices: np.ndarray) -> np.ndarray:
        """Return each point's mean squared difference from the most similar one of `indices`."""
        if not len(indices):
            return np.full(self.vectors.shape[1], np.inf, F32)
        prototypes = self.vectors[:, indices[:: -(-len(indices) // _PROTOTYPE_COUNT)]].T
        products = (-2 * prototypes) @ self.vectors
        products += np.square(prototypes).sum(1)[:, None]
        squared_norms = np.einsum("kn,kn->n", self.vectors, self.vectors)
        return np.maximum(products.min(0) + squared_norms, 0) / len(self.vectors)

    def regress_labels(
        self, indices: np.ndarray, labels: np.ndarray, weights: np.ndarray, penalty: float
    ) -> np.ndarray:
        """Return at every point a ridge regression of `labels` on the vectors and their squares."""
        vectors = self.vectors[:, indices].astype(float)
        design = np.vstack([vectors, np.square(vectors) / 3, np.full(len(indices), 10)])
        weighted = design * (weights / weights.sum())
        gram = weighted @ design.T + penalty * np.eye(len(design))
        coefficients = np.linalg.solve(gram, weighted @ labels).astype(F32)
        linear, quadratic = coefficients[:-1].reshape(2, -1)
        return (
            linear @ self.vectors + quadratic / 3 @ np.square(self.vectors) + 10 * coefficients[-1]
        )


def describe_appearance(
    sample: FrameSample, fit: FrameFit, is_object: np.ndarray, is_valid: np.ndarray, polarity: int
) -> Appearance:
    """Return the appearance, in units of the contrast between the present objects and the rest."""
    grid = sample.grid
    colors = correct_grid_sample(sample, fit, blurred=True)
    intensity = np.where(is_valid, polarity * colors.mean(0), np.nan)
    low, median, high = (estimate_quantile(intensity, level) for level in (0.1, 0.5, 0.9))
    origin, top = (
        estimate_quantile(intensity[side], 0.5) if side.any() else median
        for side in (is_valid & ~is_object, is_object)
    )
    unit = max(top - origin, (high - low) / 2) or float(np.nanmax(np.abs(intensity - origin))) or 1

    def normalize_map(values: np.ndarray) -> np.ndarray:
        return np.arcsinh(np.where(is_valid, values / unit, 0).clip(-1e3, 1e3).astype(F32))

    height = normalize_map(intensity - origin)
    raw = polarity * grid.blurred_values.mean(0)
    gradient = normalize_map(grid.gradient_magnitude.mean(0))
    detail = normalize_map(np.abs(grid.values - grid.blurred_values).mean(0))
    medium = blur_grid(height, 1.5)
    coarse = blur_grid(medium, 4)
    maps = {
        "height": height,
        "raw_height": normalize_map(raw - estimate_quantile(raw, 0.5)),
        "fine_ridge": height - medium,
        "coarse_ridge": medium - coarse,
        "gradient": np.log(gradient + F32(0.01)),
        "fine_texture": np.log(blur_grid(detail, 2) + F32(0.005)),
        "coarse_texture": np.log(blur_grid(gradient, 3) + F32(0.005)),
    }
    rows = [medium, coarse, *(values for name, values in maps.items() if name != "gradient")]
    if len(colors) > 1:
        differences = np.array(
            [blur_grid(normalize_map(each), 1) for each in colors - colors.mean(0)]
        )
        differences = differences.reshape(len(colors), -1)
        directions = np.linalg.eigh(np.cov(differences))[1].T[::-1].astype(F32)
        rows += list(directions[: min(len(colors) - 1, _MAX_COLOR_COUNT)] @ differences)
    vectors = np.array([row.ravel() for row in rows], F32)
    # Both classes set the scale, however small the objects are.
    subsample = vectors[:, np.hstack([select_points(is_valid), select_points(is_object)])]
    vectors -= subsample.mean(1, keepdims=True)
    vectors /= subsample.std(1, keepdims=True) + F32(0.01)
    return Appearance(maps, vectors.clip(-4, 4))


def select_points(mask: np.ndarray) -> np.ndarray:
    """Return the flat indices of a strided subsample of `mask`."""
    indices = np.flatnonzero(mask)
    return indices[:: len(indices) // _SUBSAMPLE_SIZE | 1]
