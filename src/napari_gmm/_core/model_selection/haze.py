"""Additive backgrounds that a polynomial cannot follow, such as haze, stains and clouds.

Objects begin at sharp edges, so a surface that follows every other gradient is background. That
surface drifts over long distances. Objects lie on one side of their background, so a gray opening
of the residual, wider than they are, removes the drift and keeps them.
"""

from functools import lru_cache

import numpy as np
from scipy import fft
from scipy import ndimage as ndi

from napari_gmm._core.blur import blur_block
from napari_gmm._core.model_selection.node_grid import NodeGrid
from napari_gmm._core.model_selection.statistics import estimate_quantile
from napari_gmm._core.numerics import F32
from napari_gmm._core.tile import Index

_ITERATIONS = 3
_EDGE_SCALE = 1.3  # a difference this many median deviations from the local trend counts as an edge
_STRIPE_POINT_COUNT = 32  # on each row or column
_TREND_TAPS = (np.full(1, 0.22, F32),) * 3


class HazeEstimator:
    """Estimates additive backgrounds of (frames, z, y, x) `values`, on `grid`."""

    def __init__(self, values: np.ndarray, grid: NodeGrid) -> None:
        self.grid = grid
        stripes = _estimate_stripes(values)
        self.surface = _integrate_trends(_estimate_trends(values - stripes, grid), grid)
        if stripes.any():  # they would pass for edges, and the surface would drift across them
            ones = np.ones_like(values)
            self.surface += grid.sum_points(stripes * ones) / grid.sum_points(ones)
        is_valid = ~np.isnan(values)
        counts = grid.sum_points(is_valid.astype(F32))
        means = grid.sum_points(np.where(is_valid, values, F32(0))) / np.maximum(counts, 1)
        self._residual = means - self.surface
        self._has_points = counts > 0
        if not self._has_points.all():
            nearest = ndi.distance_transform_edt(
                ~self._has_points, return_distances=False, return_indices=True
            )
            self._residual = self._residual[tuple(nearest)]

    def estimate_background(self, radius: int, polarity: int) -> np.ndarray:
        """Return the zero-mean background under objects of up to 2 * `radius` nodes across."""
        axes = [axis for axis in range(3) if self.grid.shape[axis] > 1]
        opened = polarity * self._residual
        for extremum_filter in (ndi.minimum_filter1d, ndi.maximum_filter1d):
            for axis in axes:  # a third of the time of ndi.grey_opening
                opened = extremum_filter(opened, 2 * radius + 1, axis, mode="nearest")
        background = self.surface + polarity * opened
        return background - background[self._has_points].mean()


def _estimate_stripes(values: np.ndarray) -> np.ndarray:
    """Return the offsets of rows or columns, if they vary more than the pixels along them."""
    stripes = np.zeros(1, F32)
    if min(values.shape[2:]) < _STRIPE_POINT_COUNT:
        return stripes
    plane = values[len(values) // 2, values.shape[1] // 2]
    for lines, shape in ((plane, (-1, 1)), (plane.T, (-1,))):
        steps = np.sort(np.diff(lines[:, :: lines.shape[1] // _STRIPE_POINT_COUNT], axis=0))
        medians = steps[np.arange(len(steps)), np.isfinite(steps).sum(1) // 2]
        deviation = estimate_quantile(np.abs(steps - medians[:, None]), 0.5)
        weight = estimate_quantile(np.abs(np.diff(medians)), 0.5) / (deviation + 1e-6) - 1
        if weight > 0:
            offsets = np.cumulative_sum(np.nan_to_num(medians), include_initial=True)
            stripes = stripes + F32(min(weight, 1)) * offsets.reshape(shape)
    return stripes


def _estimate_trends(values: np.ndarray, grid: NodeGrid) -> dict[int, np.ndarray]:
    """Return, by axis, the robust mean difference between consecutive points at each node."""
    axes = [axis for axis in range(3) if grid.shape[axis] > 1]
    differences = np.array([np.gradient(values, axis=axis + 1) for axis in axes] or [values])
    squared_deviations = np.square(differences).sum(0)
    is_valid = ~np.isnan(squared_deviations)
    np.copyto(differences, 0, where=~is_valid)
    trends: dict[int, np.ndarray] = {}
    for iteration in range(_ITERATIONS):
        if iteration:
            squared_deviations *= 0  # keeps the NaN of excluded points
            for axis, difference in zip(axes, differences, strict=False):
                squared_deviations += np.square(difference - grid.expand_nodes(trends[axis]))
        scale = F32(_EDGE_SCALE**2 * estimate_quantile(squared_deviations, 0.5) + 1e-8)
        weights = np.fmax(np.square(scale / (squared_deviations + scale)), F32(0))
        totals = blur_block(grid.sum_points(weights), _TREND_TAPS) + F32(1e-6)
        for axis, difference in zip(axes, differences, strict=False):
            trends[axis] = blur_block(grid.sum_points(weights * difference), _TREND_TAPS) / totals
    return trends


def _integrate_trends(trends: dict[int, np.ndarray], grid: NodeGrid) -> np.ndarray:
    """Return the surface whose gradient is nearest to `trends`, by solving Poisson's equation."""
    divergence = np.zeros(grid.shape, F32)
    for axis, trend in trends.items():
        lines = trend.swapaxes(0, axis)
        points_per_node = grid.point_shape[axis] / (len(lines) - 1)
        increments = (lines[1:] + lines[:-1]) * F32(points_per_node / 2)
        divergence.swapaxes(0, axis)[:-1] -= increments
        divergence.swapaxes(0, axis)[1:] += increments
    return fft.idctn(fft.dctn(divergence) / _compute_laplacian_eigenvalues(grid.shape))


@lru_cache(maxsize=32)
def _compute_laplacian_eigenvalues(shape: Index) -> np.ndarray:
    terms = np.ix_(*(2 - 2 * np.cos(np.pi * np.arange(length) / length) for length in shape))
    eigenvalues = np.asarray(sum(terms), F32)
    eigenvalues[0, 0, 0] = 1  # the constant term, whose coefficient is 0
    return eigenvalues
