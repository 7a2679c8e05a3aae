"""Oversegments a mask into watershed basins, whose boundaries are the candidate cuts of a split.

The relief is low at necks, in intensity valleys and on edges. Each pixel follows its steepest
ascent to a local maximum. Unlike the priority flood of `skimage.segmentation.watershed`, this needs
neither markers nor a sort, and it is local, so overlapping windows get the same basins.
"""

from math import ceil
from typing import NamedTuple

import numpy as np
from scipy import ndimage as ndi

from napari_gmm._core.kernel import kernel
from napari_gmm._measure.distance import compute_squared_distances

_SMOOTHING_TRUNCATION = 3.0  # the radius of the Gaussian filter, in sigmas

# The weights in the relief of the log distance, intensity, gradient magnitude and Laplacian.
_RELIEF_WEIGHTS = (0.35, 0.1, -0.7, -1.5)

_PRIOR_WEIGHT = np.float32(1e-6)  # of the intensity 1, which applies where no pixel is valid


class PixelFeatures(NamedTuple):
    """(Z, Y, X) float32 arrays, valid inside the mask. Derivatives are per smoothing sigma."""

    distance: np.ndarray
    gradient_magnitude: np.ndarray
    laplacian: np.ndarray


def compute_context_margin(sigma: float, axis_spacing: float) -> int:
    """Return how many pixels beyond a component the filter and the derivatives read on an axis."""
    return ceil(_SMOOTHING_TRUNCATION * sigma / axis_spacing) + 1


def label_basins(
    mask: np.ndarray, intensity: np.ndarray | None, spacing: tuple[float, ...], sigma: float
) -> tuple[np.ndarray, PixelFeatures]:
    """Return the int32 basin labels of a (Z, Y, X) mask, from 1, and the features of its pixels.

    `intensity` is float32, about 0 in the background and 1 in objects, and is overwritten. It is
    smoothed with `sigma`, in pixels of the finest axis.
    """
    mask = np.ascontiguousarray(mask)
    if intensity is None:
        smoothed = np.ones(mask.shape, np.float32)
    else:
        smoothed = _smooth_inside_mask(intensity, mask, spacing, sigma)
    distance = compute_squared_distances(mask, spacing)
    np.sqrt(distance, out=distance)
    features = PixelFeatures(distance, np.empty_like(distance), np.empty_like(distance))

    # A margin of -inf lets the ascent use flat offsets without bounds checks.
    margins = np.greater(mask.shape, 1).astype(int)
    relief = np.full(mask.shape + 2 * margins, -np.inf, np.float32)
    core = tuple(map(slice, margins, margins + mask.shape))
    scales = sigma / np.array(spacing, float)
    _compute_relief(smoothed, features, scales, _RELIEF_WEIGHTS, margins, relief)
    del smoothed

    offsets = np.argwhere(np.ones(1 + 2 * margins)) - margins
    offsets = offsets[offsets.any(1)]
    basins = _ascend_relief(
        relief.ravel(),
        offsets @ (np.array(relief.strides) // relief.itemsize),
        (1 / np.linalg.norm(offsets * spacing, axis=1)).astype(np.float32),
    )
    return np.ascontiguousarray(basins.reshape(relief.shape)[core]), features


def _smooth_inside_mask(
    intensity: np.ndarray, mask: np.ndarray, spacing: tuple[float, ...], sigma: float
) -> np.ndarray:
    """Smooth `intensity` in place by normalized convolution over the finite pixels of `mask`.

    The background is excluded, so the outline of a uniform object has no gradient.
    """
    is_valid = mask & np.isfinite(intensity)
    np.copyto(intensity, 0, where=~is_valid)
    weights = is_valid.astype(np.float32)
    sigmas = sigma / np.array(spacing) * np.greater(mask.shape, 1)
    for array in (intensity, weights):
        ndi.gaussian_filter(
            array, sigmas, output=array, mode="nearest", truncate=_SMOOTHING_TRUNCATION
        )
        array += _PRIOR_WEIGHT
    intensity /= weights
    return intensity


@kernel
def _compute_relief(
    smoothed: np.ndarray,
    features: PixelFeatures,
    scales: np.ndarray,
    weights: tuple[float, float, float, float],
    margins: np.ndarray,
    relief: np.ndarray,
) -> None:
    """Fill the derivatives in `features` and the padded `relief`, where the distance is not 0."""
    depth, height, width = smoothed.shape
    distance, gradient_magnitude, laplacian = features
    for z in range(depth):
        for y in range(height):
            for x in range(width):
                if distance[z, y, x] == 0:
                    continue
                center = smoothed[z, y, x]
                neighbor_pairs = (
                    (smoothed[max(z - 1, 0), y, x], smoothed[min(z + 1, depth - 1), y, x]),
                    (smoothed[z, max(y - 1, 0), x], smoothed[z, min(y + 1, height - 1), x]),
                    (smoothed[z, y, max(x - 1, 0)], smoothed[z, y, min(x + 1, width - 1)]),
                )
                squared_gradient = 0.0
                curvature = 0.0
                for axis in range(3):
                    previous, following = neighbor_pairs[axis]
                    squared_gradient += ((following - previous) * scales[axis] / 2) ** 2
                    curvature += (following + previous - 2 * center) * scales[axis] ** 2
                gradient_magnitude[z, y, x] = np.sqrt(squared_gradient)
                laplacian[z, y, x] = curvature
                relief[z + margins[0], y + margins[1], x + margins[2]] = (
                    weights[0] * np.log(distance[z, y, x] + np.float32(1))
                    + weights[1] * center
                    + weights[2] * gradient_magnitude[z, y, x]
                    + weights[3] * curvature
                )


@kernel
def _ascend_relief(
    relief: np.ndarray, neighbor_offsets: np.ndarray, inverse_distances: np.ndarray
) -> np.ndarray:
    """Label each finite pixel with the local maximum that its steepest ascent reaches.

    Maxima are numbered in raster order. A plateau drains towards its first pixel.
    """
    # A negative entry -n means that the pixel's parent is at `neighbor_offsets[n - 1]`.
    basins = np.zeros(len(relief), np.int32)
    basin_count = 0
    for index in range(len(relief)):
        if not relief[index] > -np.inf:
            continue
        max_slope = np.float32(-np.inf)
        steepest = 0
        for neighbor in range(len(neighbor_offsets)):
            rise = relief[np.uintp(index + neighbor_offsets[neighbor])] - relief[index]
            slope = rise * inverse_distances[neighbor]
            steepest = neighbor if slope > max_slope else steepest
            max_slope = slope if slope > max_slope else max_slope
        if max_slope > 0 or (max_slope == 0 and neighbor_offsets[steepest] < 0):
            basins[index] = -steepest - 1
        else:
            basin_count += 1
            basins[index] = basin_count
    for start in range(len(basins)):
        end = start
        while basins[end] < 0:
            end += neighbor_offsets[-basins[end] - 1]
        index = start
        while basins[index] < 0:
            offset = neighbor_offsets[-basins[index] - 1]
            basins[index] = basins[end]
            index += offset
    return basins
