"""The grid samples of one or more frames in normalized units, with invalid points excluded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

import numpy as np
from scipy import ndimage as ndi

from napari_gmm._core.bias_field import NormalizedCoordinates, compute_grid_coordinates
from napari_gmm._core.kernel import leaf_kernel
from napari_gmm._core.normalization import IntensityNormalization
from napari_gmm._core.numerics import select_min
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._core.sampling.grid_sample import FEATURE_RADIUS
from napari_gmm._core.tile import FrameGeometry, Index

_MIN_PAIR_COUNT = 6  # an intensity that fewer pairs of adjacent pixels reach is a sensor defect
_BLURRED_NOISE_BY_NDIM = {1: 0.52, 2: 0.27, 3: 0.17}  # the norm of the binomial filter


@dataclass(frozen=True)
class NormalizedSample:
    """Float32 features on the sampling grid, with NaN at the same excluded points.

    Attributes
    ----------
    values, blurred : ndarray of shape (C, frames, z, y, x)
        The pixel values, and their binomial means (a Gaussian blur of sigma 1).
    gradient : ndarray of shape (frames, z, y, x)
        The gradient magnitude of `blurred` per pixel, as the root mean square over channels.
    noise : ndarray of shape (C,)
        The standard deviation of white pixel noise in `blurred`.
    """

    values: np.ndarray
    blurred: np.ndarray
    gradient: np.ndarray
    noise: np.ndarray
    geometry: FrameGeometry
    coordinates: NormalizedCoordinates
    stride: Index

    @cached_property
    def point_count(self) -> int:
        """The number of points that are not excluded."""
        return self.gradient.size - int(np.count_nonzero(np.isnan(self.gradient)))


def normalize_samples(
    samples: Sequence[FrameSample], normalization: IntensityNormalization
) -> NormalizedSample:
    """Normalize the grids of `samples`, and exclude padding and hot or dead pixels."""
    grids = [sample.grid for sample in samples]
    frames = [grid.features for grid in grids]
    features = frames[0][:, :, None] if len(frames) == 1 else np.stack(frames, 2)
    unpadded = replace(normalization, padding=None)
    values = normalization.normalize_pixels(features[0])
    blurred = unpadded.normalize_pixels(features[1])
    next_values = normalization.normalize_pixels(features[2])
    gradients = replace(unpadded, origin=0 * normalization.origin).normalize_pixels(features[3])
    gradient = gradients[0] if len(gradients) == 1 else np.sqrt(np.square(gradients).mean(0))
    is_valid = np.logical_and.reduce(
        list(map(_is_in_intensity_range, values, next_values, blurred, gradients))
    )
    layout = grids[0].layout
    if normalization.padding is not None:  # the blurred value of a nearby point includes padding
        size = [1] + [2 * ceil(FEATURE_RADIUS / stride) + 1 for stride in layout.stride]
        is_valid &= ~ndi.maximum_filter((features[0] == normalization.padding).all(0), size)
    if not is_valid.any():  # such points are all that there is to fit
        blurred = values
        gradient = 0 * values[0]
    elif not is_valid.all():
        for feature in (values, blurred, gradient):
            np.copyto(feature, np.nan, where=~is_valid)
    geometry = samples[0].geometry
    noise = normalization.noise * _BLURRED_NOISE_BY_NDIM[geometry.ndim]
    coordinates = compute_grid_coordinates(layout, geometry)
    return NormalizedSample(values, blurred, gradient, noise, geometry, coordinates, layout.stride)


def _is_in_intensity_range(
    values: np.ndarray, next_values: np.ndarray, blurred: np.ndarray, gradient: np.ndarray
) -> np.ndarray:
    """Return where one channel is finite and near the range that pairs of adjacent pixels reach."""
    extremes = np.full((2, _MIN_PAIR_COUNT), -np.inf, np.float32)
    _collect_pair_extremes(values.ravel(), next_values.ravel(), extremes)
    high = extremes[0, -1]
    low = -extremes[1, -1]
    span = high - low
    if not span > 0 or values.size < 25 * _MIN_PAIR_COUNT:
        return np.isfinite(values + blurred + gradient)
    center = (low + high) / 2
    deviation = np.maximum(np.abs(values - center), np.abs(blurred - center))
    return (deviation <= 2 * span) & (gradient <= span)


@leaf_kernel
def _collect_pair_extremes(values: np.ndarray, next_values: np.ndarray, out: np.ndarray) -> None:
    """Insert pair minima into descending `out[0]`, and negated pair maxima into `out[1]`."""
    last = out.shape[1] - 1
    for side in range(2):
        sign = np.float32(1 - 2 * side)
        for i in range(len(values)):
            first = sign * values[i]
            second = sign * next_values[i]
            if (first > out[side, last]) & (second > out[side, last]):
                value = select_min(first, second)
                rank = last
                while rank > 0 and value > out[side, rank - 1]:
                    out[side, rank] = out[side, rank - 1]
                    rank -= 1
                out[side, rank] = value
