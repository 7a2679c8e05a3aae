"""The evidence that the boundary between two adjacent regions separates two objects.

The score is a weighted sum of dimensionless terms. The boundary is a cut if it is positive.
"""

from typing import NamedTuple

import numpy as np

from napari_gmm._core.kernel import kernel
from napari_gmm._measure.basin_graph import (
    ABSOLUTE_LAPLACIAN,
    DISTANCE,
    FIRST_MOMENTS,
    GRADIENT,
    LAPLACIAN,
    MAX_DISTANCE,
    SECOND_MOMENTS,
    SIZE,
)


class CutWeights(NamedTuple):
    """The weights of the terms of `score_cut`.

    The defaults maximize the mean F1 over labeled nuclei, particles and generated rods and cells,
    in 2D and 3D, with and without intensity.
    """

    bias: float = -2.95
    neck: float = 3.8
    mean_neck: float = 0.55
    valley: float = 2.3
    edge: float = 1.45
    union_residual: float = 5.2
    smaller_residual: float = -6.9
    larger_residual: float = -4.7
    union_size: float = 3.05
    fragment: float = -3.0
    resolution: float = -8.4


CUT_WEIGHTS = CutWeights()

# In units of the contrast between objects and background.
_LAPLACIAN_FLOOR = 0.005
_HALF_SATURATION_GRADIENT = 0.2

_DISTANCE_TOLERANCE = 0.5  # in pixels; shallower necks are discretization artifacts
_HALF_SATURATION_NECK = 0.3  # depth over radius

_MAX_ELLIPSOID_RESIDUAL = 0.3
_PIXEL_VARIANCE = 1 / 12  # of a uniform distribution over one pixel
# The size of a solid ellipsoid over the root of the determinant of its 3 x 3 covariance, for 1, 2
# and 3 dimensions. Each absent dimension has `_PIXEL_VARIANCE`.
_ELLIPSOID_SIZE_FACTORS = (12**1.5, 4 * np.pi * 12**0.5, 4 / 3 * np.pi * 5**1.5)


@kernel
def compute_ellipsoid_residual(regions: np.ndarray, first: int, second: int, ndim: int) -> float:
    """Return how far the union of two regions is from an ellipsoid. They may be the same region.

    An ellipsoid is the largest shape with a given covariance. The residual is the root of the
    fraction of that size which the union lacks, so it is invariant to elongation and spacing.
    """
    size = regions[first, SIZE] + regions[second, SIZE]

    def get_mean(column: int) -> float:
        return (regions[first, column] + regions[second, column]) / size

    z = get_mean(FIRST_MOMENTS)
    y = get_mean(FIRST_MOMENTS + 1)
    x = get_mean(FIRST_MOMENTS + 2)
    zz = get_mean(SECOND_MOMENTS) - z * z + _PIXEL_VARIANCE
    yy = get_mean(SECOND_MOMENTS + 1) - y * y + _PIXEL_VARIANCE
    xx = get_mean(SECOND_MOMENTS + 2) - x * x + _PIXEL_VARIANCE
    zy = get_mean(SECOND_MOMENTS + 3) - z * y
    yx = get_mean(SECOND_MOMENTS + 4) - y * x
    xz = get_mean(SECOND_MOMENTS + 5) - x * z
    determinant = zz * yy * xx + 2 * zy * yx * xz - zz * yx**2 - yy * xz**2 - xx * zy**2
    ellipsoid_size = _ELLIPSOID_SIZE_FACTORS[ndim - 1] * np.sqrt(determinant)
    pixel_count = size / 2 if first == second else size
    deficit = (1 - pixel_count / ellipsoid_size) * 2 / ndim
    return np.sqrt(min(max(deficit, 0.0), _MAX_ELLIPSOID_RESIDUAL))


@kernel
def score_cut(
    regions: np.ndarray,
    boundaries: np.ndarray,
    first: int,
    second: int,
    boundary: int,
    typical_size: float,
    ndim: int,
    weights: CutWeights,
) -> float:
    """Return the score of the `boundary` between the regions `first` and `second`.

    `typical_size` is the pixel count of a typical object.
    """
    area = boundaries[boundary, SIZE]
    union_size = regions[first, SIZE] + regions[second, SIZE]
    smaller = first if regions[first, SIZE] < regions[second, SIZE] else second
    larger = first + second - smaller
    min_size = regions[smaller, SIZE]

    def get_union_mean(column: int) -> float:
        return (regions[first, column] + regions[second, column]) / union_size

    # Necks: the boundary is nearer to the background than both regions are.
    min_radius = min(regions[first, MAX_DISTANCE], regions[second, MAX_DISTANCE])
    neck_depth = max(min_radius - boundaries[boundary, MAX_DISTANCE] - _DISTANCE_TOLERANCE, 0.0)
    neck = neck_depth / (neck_depth + _HALF_SATURATION_NECK * min_radius)
    min_mean_distance = min(
        regions[first, DISTANCE] / regions[first, SIZE],
        regions[second, DISTANCE] / regions[second, SIZE],
    )
    mean_neck = max(1 - boundaries[boundary, DISTANCE] / area / min_mean_distance, -1.0)
    score = weights.bias + weights.neck * neck + weights.mean_neck * mean_neck

    # A valley is measured against the texture of the regions, and an edge against the contrast.
    valley = boundaries[boundary, LAPLACIAN] / area - get_union_mean(LAPLACIAN)
    valley /= get_union_mean(ABSOLUTE_LAPLACIAN) + _LAPLACIAN_FLOOR
    score += weights.valley * valley / (1 + abs(valley) / 3)
    gradient = boundaries[boundary, GRADIENT] / area
    score += weights.edge * gradient / (gradient + _HALF_SATURATION_GRADIENT)

    # Shape: the regions are nearer to ellipsoids than their union is.
    score += weights.union_residual * compute_ellipsoid_residual(regions, first, second, ndim)
    score += weights.smaller_residual * compute_ellipsoid_residual(regions, smaller, smaller, ndim)
    score += weights.larger_residual * compute_ellipsoid_residual(regions, larger, larger, ndim)

    # Size. Both terms saturate, so an unusually large object is no likelier to be cut than a pair.
    score += weights.resolution / np.sqrt(min_size)
    score += weights.union_size * min(np.sqrt(union_size / typical_size / 2), 1.0)
    score += weights.fragment * max(1 - np.sqrt(2 * min_size / typical_size), 0.0)
    return score
