"""Approximates the apply step on the sampling grid, so that a fit can be judged by its labels."""

import numpy as np

from napari_gmm._core.frame_fit import FrameFit, Surround
from napari_gmm._core.inference.scores import build_scorer
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._core.tile import FrameGeometry, Tile


def compute_grid_spacing(sample: FrameSample) -> tuple[float, ...]:
    """Return the distance between the grid points on each axis, in pixels of the finest axis."""
    return tuple(np.multiply(sample.grid.layout.stride, sample.geometry.spacing).tolist())


def compute_grid_scores(fit: FrameFit, sample: FrameSample) -> np.ndarray:
    """Return the (K - 1, z, y, x) scores at the grid points, with NaN where excluded."""
    grid = sample.grid
    pixels = grid.blurred_values + max(1 - fit.blur**2, 0) * (grid.values - grid.blurred_values)
    pixels = np.where((grid.values == fit.padding).all(0), np.nan, pixels)
    to_frame = np.diag([*grid.layout.stride, 1.0])
    to_frame[:3, 3] = grid.layout.first
    surrounds = tuple(
        Surround(
            inner=each.inner.reshape(-1, 4) @ to_frame, outer=each.outer.reshape(-1, 4) @ to_frame
        )
        for each in fit.surrounds
    )
    update = {"blur": max(fit.blur**2 - 1, 0) ** 0.5, "surrounds": surrounds}
    geometry = FrameGeometry.from_shape(pixels.shape[1:], compute_grid_spacing(sample))
    return build_scorer(fit.model_copy(update=update), geometry)(Tile.from_frame(pixels))


def classify_grid(fit: FrameFit, sample: FrameSample) -> np.ndarray:
    """Return the (z, y, x) class index of each grid point, or -1 where it is excluded."""
    if not len(fit.weights):
        return np.full(sample.grid.values.shape[1:], -1)
    scores = compute_grid_scores(fit, sample)
    indices = np.concatenate([np.zeros_like(scores[:1]), scores]).argmax(0)
    return np.where(np.isnan(scores[0]), -1, indices)
