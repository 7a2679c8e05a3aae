"""The local GMM as Liu and Zhang state it, run on the sampling grid."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import ndimage as ndi
lazy from scipy.signal import fftconvolve

from napari_gmm._core.frame_fit import BiasField, FrameFit, get_fit_status
from napari_gmm._core.inference.smoothing import compute_neighbor_mean
from napari_gmm._core.mixture.em import (
    Classes,
    ConstantField,
    EnergyTerms,
    Field,
    Observations,
    compute_expected_dice,
    initialize_mixture,
    run_em,
)
from napari_gmm._core.normalization import IntensityNormalization
from napari_gmm._core.numerics import F32
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._errors import InputError
from napari_gmm._settings import LocalGmmSettings

_MAX_ITERATIONS = 150
_TOLERANCE = 1e-6
_DEFAULT_SMOOTHING = 2.0
_WINDOWS_PER_FRAME = 8
_NODE_COUNT_BY_NDIM = {1: 257, 2: 65, 3: 17}


@dataclass(frozen=True)
class WindowField:
    """The multiplicative field beta at the n valid grid points, seen through the window G."""

    image: np.ndarray  # (n,)
    beta: np.ndarray  # (n,)
    is_valid: np.ndarray  # (z, y, x)
    apply_window: Callable[[np.ndarray], np.ndarray]  # from (n,) to (z, y, x)

    def _average(self, values: np.ndarray) -> np.ndarray:
        return self.apply_window(values)[self.is_valid]

    @cached_property
    def observations(self) -> Observations:
        """The paper's residual D, as (f G(1/beta) - c)^2 plus a variance that no class changes."""
        inverse = self._average(1 / self.beta)
        variance = self.image**2 * np.maximum(self._average(self.beta**-2) - inverse**2, 0)
        values = (self.image * inverse)[None]
        return Observations(
            values, np.ones_like(values), variance, self._average(np.log(self.beta))
        )

    def update(self, classes: Classes, masses: np.ndarray, residuals: np.ndarray) -> Self:
        precisions = masses * len(self.image) / classes.covariances[:, 0]
        s = self._average(self.image * (classes.means[:, 0] @ precisions))
        t = np.maximum(self._average(self.image**2 * precisions.sum(0)), 0)
        return replace(self, beta=np.maximum((np.sqrt(s**2 + 4 * t) - s) / 2, 1e-3))

    def compute_gain_nodes(self, node_count: int) -> np.ndarray:
        """Return the gain at which D is least, relative to the mean of beta, on a coarse grid."""
        beta = self.beta / self.beta.mean()
        inverse_square = self.apply_window(beta**-2)
        gain = self.apply_window(1 / beta) / np.maximum(inverse_square, 1e-3)
        gain[inverse_square <= 1e-3] = 1  # far outside a mask
        zoom = [min(node_count / size, 1) for size in gain.shape]
        return ndi.zoom(gain, zoom, order=1, mode="nearest")


def _fill_grid(values: np.ndarray, is_valid: np.ndarray, fill_value: float) -> np.ndarray:
    grid = np.full(is_valid.shape, fill_value)
    grid[is_valid] = values
    return grid


def _build_window(is_valid: np.ndarray, sigmas: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return G: the Gaussian mean of values at the valid points."""

    def convolve(grid: np.ndarray) -> np.ndarray:
        for axis in np.flatnonzero(np.array(grid.shape) > 1):
            offsets = np.arange(1 - grid.shape[axis], grid.shape[axis]) / sigmas[axis]
            taps = np.exp(-0.5 * offsets**2).reshape(np.roll((-1, 1, 1), axis))
            grid = fftconvolve(grid, taps, "same", axes=axis)
        return grid

    total = np.maximum(convolve(is_valid * 1.0), 1e-6)
    return lambda values: convolve(_fill_grid(values, is_valid, 0.0)) / total


def _run_k_means(values: np.ndarray, class_count: int) -> np.ndarray:
    """Return the class indices of 1D `values`, by Lloyd's algorithm on their quantiles."""
    quantiles = np.sort(values)[:: len(values) // 4096 + 1]
    centers = np.quantile(np.unique(quantiles), (np.arange(class_count) + 0.5) / class_count)
    for _ in range(50):
        indices = np.searchsorted((centers[1:] + centers[:-1]) / 2, quantiles)
        sizes = np.bincount(indices)
        centers = np.bincount(indices, quantiles)[sizes > 0] / sizes[sizes > 0]
    return np.searchsorted((centers[1:] + centers[:-1]) / 2, values)


def fit_published(
    sample: FrameSample, settings: LocalGmmSettings, normalization: IntensityNormalization
) -> FrameFit:
    """Minimize the published energy from a k-means initialization."""
    if len(normalization.unit) > 1:
        raise InputError("The published local GMM takes one channel. Pick one with `channel`.")
    unit = normalization.unit[0]
    is_valid = np.isfinite(sample.grid.values[0])
    image = sample.grid.values[0][is_valid] / unit
    has_bias = settings.bias is not False
    if has_bias and image.mean() <= 0:
        raise InputError(
            "The published bias field multiplies, so it needs positive intensities. "
            "Turn `published` or `bias` off."
        )
    steps = np.multiply(sample.grid.layout.stride, sample.geometry.spacing)
    window = settings.window or max((steps * is_valid.shape).max() / _WINDOWS_PER_FRAME, 2.0)
    smoothing = _DEFAULT_SMOOTHING if settings.smoothing is None else settings.smoothing
    spacing = tuple(np.maximum(steps / steps[np.argmax(is_valid.shape)], 1.0).tolist())

    def average_neighbors(memberships: np.ndarray) -> np.ndarray:
        grids = (_fill_grid(row, is_valid, np.nan).astype(F32) for row in memberships)
        return np.array([compute_neighbor_mean(grid, spacing)[is_valid] for grid in grids], float)

    terms = EnergyTerms(smoothing=smoothing, average_neighbors=average_neighbors)
    field: Field = ConstantField(Observations(image[None], np.ones((1, len(image)))))
    if has_bias:
        apply_window = _build_window(is_valid, window / steps)
        field = WindowField(image, np.ones_like(image), is_valid, apply_window)
    weights = np.full(len(image), 1 / len(image))
    start = initialize_mixture(field, _run_k_means(image, settings.class_count), weights, terms)
    mixture = run_em(start, weights, terms, _MAX_ITERATIONS, _TOLERANCE)

    bias_field = None
    if isinstance(mixture.field, WindowField):
        level = np.array([image.mean() * unit])
        gain = mixture.field.compute_gain_nodes(_NODE_COUNT_BY_NDIM[sample.geometry.ndim])
        bias_field = BiasField(
            shift=(gain[None] - 1) * level, pivot=level, slope=1 / level, level=level
        )
        unit *= mixture.field.beta.mean()  # beta and the classes share a free scale
    order = np.argsort(mixture.classes.means[:, 0])
    means = mixture.classes.means[order] * unit
    return FrameFit(
        status=get_fit_status(len(means), settings.class_count),
        means=means,
        covariances=mixture.classes.covariances[order] * unit**2,
        weights=mixture.classes.weights[order, 0],
        thresholds=(means[1:, 0] + means[:-1, 0]) / 2,
        joint=True,
        field=bias_field,
        blur=settings.blur or 0.0,
        smoothing=smoothing,
        quality=compute_expected_dice(mixture.memberships),
        energy=mixture.energies,
        converged=mixture.converged,
        chosen={"bias": has_bias, "window": float(window), "smoothing": smoothing},
    )
