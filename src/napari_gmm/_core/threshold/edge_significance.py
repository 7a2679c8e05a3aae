"""Weights each edge by the probability that it is not due to noise."""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from napari_gmm._core.blur import compute_side_taps
from napari_gmm._core.threshold.edges import (
    MIN_GRADIENT_RATIO,
    ROUNDING_TOLERANCE,
    Edges,
    find_edges,
    select_edge_ends,
)
from napari_gmm._core.threshold.patch_batch import PatchBatch
from napari_gmm._core.threshold.patch_filters import apply_edge_blur, clip_speckles

DEFAULT_EDGE_SCALE = 1.75
_OTHER_SCALES = (0.4, 3.5)  # for fine patterns, and for heavy or correlated noise
_FINE_PATTERN_DENSITY = (
    0.05  # edges per pixel; fewer at the fine scale can be noise with heavy tails
)
_CLEAR_SIGNIFICANCE = 5.0  # the other scales have no weight above this, and full weight below half
_NOISE_SUBSAMPLE_SIZE = 6000
_HALF_NORMAL_QUARTILE = 0.3186
_BLUR_PER_NOISE = 5.5  # sigma over noise / contrast, which leaves a contrast of 19 times the noise
_MAX_BLUR = 3.0
# The L3 norm of the speckle heights of unit white noise, by the number of neighbours.
_SPECKLE_NORMS = {2: 1.13, 8: 0.76, 26: 0.43}
_MIN_Z_SCORE = 2.5  # the weight of a weaker edge is negligible in any frame
_MIN_EDGE_COUNT = 6
_NOISE_MARGIN = 1.2  # covers the error of the noise estimate, and tails that are not Gaussian
_NOISE_COUNT_MARGIN = 3.0  # edges are counted as real above this multiple of those of noise
_NOISE_FRACTION = 0.1  # the weights fall where noise explains this fraction of the edges
_CORRELATED_NOISE_FRACTION = 0.27  # of the white noise that would give the same gradients
_BORDER_NOISE_GAIN = 2.0  # a blur leaves up to this factor more noise next to excluded pixels


class WeightedEdges(NamedTuple):
    """E edges that passed steps 1 to 4 at one scale."""

    ends: np.ndarray  # (2, E) indices into the flattened batch: dark, then bright
    values: np.ndarray  # (2, E) the values at `ends`, under the blur of sigma `scale`
    unblurred_heights: np.ndarray  # (E,) the differences between the ends without that blur
    gradients: np.ndarray  # (E,) the gradient magnitude
    weights: np.ndarray  # (E,) the expected number of the frame's real edges that each represents
    scale: float
    strength: float  # L0
    gradient_noise: float  # the std of the derivative on the noisiest axis
    pixel_noise: float  # the std of the pixels
    density: float  # real edges per pixel
    significance: float  # above 1, noise cannot explain the edges

    @property
    def contrast(self) -> float:
        """The weighted geometric mean of the differences between the ends."""
        heights = self.values[1] - self.values[0]
        return float(np.exp(self.weights @ np.log(heights) / self.weights.sum()))

    @property
    def required_blur(self) -> float:
        """The sigma of the blur under which noise rarely crosses the threshold."""
        contrast = self.contrast
        heights = self.values[1] - self.values[0]
        weights = self.weights / (heights + contrast)
        contrast *= max(weights @ self.unblurred_heights / (weights @ heights), 1)  # thin objects
        return min(_BLUR_PER_NOISE * self.pixel_noise / contrast, _MAX_BLUR)


def find_significant_edges(
    batch: PatchBatch, scale: float | None, strength: float | None
) -> WeightedEdges | None:
    """Return the edges of `batch`, or None if noise explains them. None selects an argument."""
    values, speckle_heights = clip_speckles(batch.values, batch.offsets.neighbors)
    noise = _estimate_patch_noise(batch, speckle_heights)
    weight_edges = partial(_weight_edges, batch._replace(values=values), noise, strength)
    edges = weight_edges(DEFAULT_EDGE_SCALE if scale is None else scale)
    if scale is None and edges.significance < _CLEAR_SIGNIFICANCE:
        fade = min(2 - 2 * edges.significance / _CLEAR_SIGNIFICANCE, 1)
        fine, coarse = map(weight_edges, _OTHER_SCALES)
        fine_significance = fine.significance * min(fine.density / _FINE_PATTERN_DENSITY, 1) ** 2
        significances = edges.significance, fade * fine_significance, fade * coarse.significance
        scale_weights = np.power(significances, 4)
        if scale_weights.max() > 1:
            edges = weight_edges(float(np.average([edges.scale, *_OTHER_SCALES], 0, scale_weights)))
    is_adjustable = scale is None and edges.significance > 1
    if is_adjustable and DEFAULT_EDGE_SCALE <= edges.scale < edges.required_blur:
        coarser_edges = weight_edges(edges.required_blur)
        edges = coarser_edges if coarser_edges.significance > 1 else edges
    return edges if edges.significance > 1 else None


def _estimate_patch_noise(batch: PatchBatch, speckle_heights: np.ndarray) -> np.ndarray:
    """Return each patch's noise std, which edges do not affect, or NaN if it is fully masked.

    The third moment gives a larger std to noise with heavy tails, such as single photons.
    """
    patch_count = len(batch.sampling_weights)
    is_valid = batch.core_mask & ~np.isnan(batch.values.ravel())
    heights = (np.abs(speckle_heights.ravel()) * is_valid).reshape(-1, patch_count)
    counts = is_valid.reshape(-1, patch_count).sum(0, np.int32)
    counts = np.where(counts > 0, counts, np.nan if counts.any() else 1)
    norms = np.cbrt((heights * heights * heights).sum(0) / counts)
    return norms / _SPECKLE_NORMS[len(batch.offsets.neighbors)]


def estimate_gradient_noise(blurred: np.ndarray, batch: PatchBatch) -> np.ndarray:
    """Return the std of the derivative on each scanned axis, from its lower quartile."""
    indices = _get_subsample_indices(len(blurred) - int(batch.offsets.strides[0]))
    quartiles = []
    for stride in batch.offsets.strides:
        differences = np.sort(np.abs(blurred[indices + stride] - blurred[indices]))
        quartiles.append(differences[differences.searchsorted(np.nan) // 4])
    return np.fmax(quartiles, 0) / _HALF_NORMAL_QUARTILE / batch.offsets.spacing


@lru_cache(maxsize=16)
def _get_subsample_indices(size: int) -> np.ndarray:
    """Return sorted golden-ratio indices below `size`, which alias with no row length."""
    return np.unique((np.arange(_NOISE_SUBSAMPLE_SIZE) * 0.6180339887 % 1 * size).astype(np.intp))


@lru_cache(maxsize=16)
def _compute_gradient_gain(scale: float, spacing: tuple[float, ...]) -> float:
    """Return the std of the derivative of unit white noise under a blur of sigma `scale`."""
    side_taps = [compute_side_taps(scale / axis_spacing) for axis_spacing in sorted(spacing)]
    filters = [np.hstack([0, taps[::-1], 1 - 2 * taps.sum(), taps, 0]) for taps in side_taps]
    return float(np.prod([np.linalg.norm(taps) for taps in (np.diff(filters[0]), *filters[1:])]))


def _weight_edges(
    batch: PatchBatch, patch_noise: np.ndarray, strength: float | None, scale: float
) -> WeightedEdges:
    """Return the edges of `batch` under a blur of sigma `scale`, with L0 = `strength`."""
    offsets = batch.offsets
    blurred = apply_edge_blur(batch.values, scale, batch.spacing).ravel()
    axis_noise = np.maximum(estimate_gradient_noise(blurred, batch), ROUNDING_TOLERANCE)
    edges = find_edges(
        blurred, batch.core_mask, offsets, False, _MIN_Z_SCORE / 2 * axis_noise.min()
    )
    patches = edges.ends[0] % len(batch.sampling_weights)
    gain = _compute_gradient_gain(scale, batch.spacing)
    white_noise = float(np.sort(patch_noise)[np.count_nonzero(patch_noise >= 0) // 2])
    noise = np.fmax(axis_noise[:, None], gain * patch_noise[patches])
    z_scores = np.linalg.norm(edges.gradients / noise, axis=0)
    indices = np.flatnonzero(z_scores > _MIN_Z_SCORE)
    edges = Edges(*(array.take(indices, 1) for array in edges))
    nearby = edges.ends + np.outer((-2, 2), offsets.strides).reshape(-1, 1, 1)
    is_border = np.isnan(blurred.take(nearby, mode="clip")).any((0, 1))
    z_scores = z_scores[indices] / np.where(is_border, _BORDER_NOISE_GAIN, 1)
    weights = batch.sampling_weights[patches[indices]]
    real_count, significance = _count_real_edges(z_scores, weights, batch)
    log_tolerated_count = np.log(_NOISE_FRACTION * real_count)
    weights *= expit(log_tolerated_count - _compute_log_noise_counts(z_scores, batch)) ** 2
    if strength is None:  # the z-score at which the weights rise
        min_z_score = np.sqrt(2 * max(np.log(batch.pixel_count) - log_tolerated_count, 0))
        strength = min_z_score * max(axis_noise.min(), gain * white_noise) / MIN_GRADIENT_RATIO
    is_selected = select_edge_ends(edges, offsets, strength, published=False).all(0)
    ends = edges.ends.compress(is_selected, 1)
    return WeightedEdges(
        ends=ends,
        values=blurred[ends].astype(float),
        unblurred_heights=np.diff(batch.values.take(ends), axis=0)[0],
        gradients=np.linalg.norm(edges.gradients, axis=0)[is_selected],
        weights=weights[is_selected],
        scale=scale,
        strength=float(strength),
        gradient_noise=max(axis_noise.max(), gain * white_noise),
        pixel_noise=max(white_noise, _CORRELATED_NOISE_FRACTION * axis_noise.max() / gain),
        density=weights @ is_selected / batch.pixel_count,
        significance=significance if ends.size else 0.0,
    )


def _compute_log_noise_counts(z_scores: np.ndarray, batch: PatchBatch) -> np.ndarray:
    """Return ln of the number of pixels whose gradient noise exceeds each of `z_scores`."""
    tail_factors = z_scores ** (len(batch.offsets.strides) - 2)
    return np.maximum(np.log(batch.pixel_count * tail_factors) - z_scores**2 / 2, -50)


def _count_real_edges(
    z_scores: np.ndarray, sampling_weights: np.ndarray, batch: PatchBatch
) -> tuple[float, float]:
    """Return how many of the frame's edges noise does not explain, and their significance."""
    order = np.argsort(-z_scores)
    counts = sampling_weights[order].cumsum()
    noise_counts, max_noise_counts = (
        np.exp(_compute_log_noise_counts(z_scores[order] / margin, batch))
        for margin in (1, _NOISE_MARGIN)
    )
    # An edge with a large sampling weight is still one observation.
    min_count = np.clip(batch.offsets.cross_section / 3, 1, _MIN_EDGE_COUNT) - 0.5
    significances = (1 - min_count / np.arange(1, len(counts) + 1)) * counts / max_noise_counts
    real_count = (counts - _NOISE_COUNT_MARGIN * noise_counts).max(initial=1)
    return real_count, float(significances.max(initial=0))
