"""The weighted points on which the default form is fitted."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage as ndi

from napari_gmm._core.normalization import IntensityNormalization
from napari_gmm._core.normalized_sample import normalize_samples
from napari_gmm._core.numerics import F32
from napari_gmm._core.sampling.frame_sample import FrameSample

_MIN_FLAT_FRACTION = 0.15  # of the points; they have nearly full weight, however noisy the image
_CELL_SIDE_BY_NDIM = {1: 16, 2: 4, 3: 2}  # in lattice positions
_DETAIL_NOISE_GAIN = 0.8  # the variance of white noise in `raw - blurred`


@dataclass(frozen=True)
class Points:
    """n points of a lattice, in normalized units.

    Attributes
    ----------
    raw, blurred, values : ndarray of shape (C, n)
        The pixels, their binomial means, and the denoised values between the two, which are fitted.
    noise : ndarray of shape (C,)
        The standard deviation of the pixel noise.
    gradient : ndarray of shape (n,)
        The gradient magnitude of `blurred`.
    coordinates : ndarray of shape (3, n)
        From -1 to 1 across the frame's region.
    indices : ndarray of shape (frames, z, y, x)
        The index of the point at each lattice position, or -1 if it is excluded.
    """

    raw: np.ndarray
    blurred: np.ndarray
    values: np.ndarray
    noise: np.ndarray
    gradient: np.ndarray
    coordinates: np.ndarray
    indices: np.ndarray

    @property
    def ndim(self) -> int:
        return max(sum(size > 1 for size in self.indices.shape[1:]), 1)

    def compute_flatness(self, max_gradient: float, exponent: int) -> np.ndarray:
        """Return (n,) weights that sum to 1 and fall above `max_gradient`, where classes mix."""
        ratios = self.gradient / max(max_gradient, np.quantile(self.gradient, _MIN_FLAT_FRACTION))
        weights = 1 / (1 + np.minimum(ratios, 100) ** exponent)
        return (weights / weights.sum()).astype(F32)

    @cached_property
    def cells(self) -> np.ndarray:
        """The (n,) index of each point's cell of neighbouring lattice positions."""
        positions = np.array((self.indices >= 0).nonzero())
        positions[1:] //= _CELL_SIDE_BY_NDIM[self.ndim]
        flat_indices = np.ravel_multi_index(tuple(positions), self.indices.shape)
        return (np.bincount(flat_indices) > 0).cumsum()[flat_indices] - 1

    def find_mask_edge(self) -> np.ndarray:
        """Return for each point whether a lattice position next to it is excluded."""
        is_excluded = self.indices < 0
        cross = ndi.generate_binary_structure(3, 1)[None]
        return ndi.binary_dilation(is_excluded, cross)[~is_excluded]

    def find_neighbor_pairs(self) -> np.ndarray:
        """Return the (2, m) indices of the points that are adjacent on the lattice."""
        lattices = [np.moveaxis(self.indices, axis, 0) for axis in (1, 2, 3)]
        pairs = np.hstack([[lattice[1:].ravel(), lattice[:-1].ravel()] for lattice in lattices])
        return pairs[:, pairs.min(0) >= 0]


def select_points(
    samples: Sequence[FrameSample],
    normalization: IntensityNormalization,
    point_counts: Sequence[int],
) -> list[Points]:
    """Return a lattice of about each of `point_counts` points, or of all if there are fewer."""
    sample = normalize_samples(samples, normalization)
    channel_gradients = np.stack([frame.grid.gradient_magnitude for frame in samples], 1)
    is_valid = ~np.isnan(sample.gradient)
    frame_count, *shape = is_valid.shape

    def select_lattice(point_count: int) -> Points:
        surplus = sample.point_count / (point_count * frame_count**0.5)
        step = max(surplus, 1) ** (1 / sample.geometry.ndim)
        lines = [np.linspace(0.5, size - 0.5, -int(-size // step)).astype(int) for size in shape]
        is_selected = is_valid[np.ix_(range(frame_count), *lines)]
        if not is_selected.any():
            return select_lattice(sample.point_count)
        frames, *positions = is_selected.nonzero()
        positions = [line[position] for line, position in zip(lines, positions, strict=True)]
        flat_indices = np.ravel_multi_index((frames, *positions), is_valid.shape)
        raw, blurred, gradients = (
            feature.reshape(len(feature), -1).take(flat_indices, 1)
            for feature in (sample.values, sample.blurred, channel_gradients)
        )
        gradients = np.nan_to_num(gradients / normalization.unit[:, None]).clip(0, 1e6).astype(F32)
        coordinates = [
            2 * axis[i] - 1 for axis, i in zip(sample.coordinates, positions, strict=True)
        ]
        indices = np.where(is_selected, is_selected.cumsum().reshape(is_selected.shape) - 1, -1)
        return _denoise_points(raw, blurred, gradients, np.array(coordinates, F32), indices)

    return [select_lattice(point_count) for point_count in point_counts]


def _denoise_points(
    raw: np.ndarray,
    blurred: np.ndarray,
    gradients: np.ndarray,
    coordinates: np.ndarray,
    indices: np.ndarray,
) -> Points:
    detail = raw - blurred
    squared_detail = np.minimum(np.square(detail), 1)
    is_flat = gradients <= np.quantile(gradients, 0.25, axis=1, keepdims=True)
    noise_variance = np.mean(squared_detail, 1, where=is_flat) + 1e-8
    signal_fraction = np.maximum(1 - noise_variance / (squared_detail.mean(1) + 1e-8), 0)
    values = blurred + np.sqrt(signal_fraction)[:, None] * detail
    # A channel of noise loses most of its variance to the blur, and says little about edges.
    reliability = (blurred.clip(-2, 2).var(1) / (raw.clip(-2, 2).var(1) + 1e-8)) ** 4 + 1e-8
    gradient = np.sqrt(np.average(np.square(gradients), 0, reliability))
    noise = np.sqrt(noise_variance / _DETAIL_NOISE_GAIN)
    return Points(raw, blurred, values.astype(F32), noise, gradient, coordinates, indices)
