"""Convex polytopes as (n, 4) planes: (z, y, x) is inside if no `plane @ (z, y, x, 1)` is > 0."""

from collections.abc import Sequence

import numpy as np
lazy from scipy.spatial import ConvexHull

from napari_gmm._core.frame_fit import Surround
from napari_gmm._core.tile import Box

# The frame coordinates, in pixels, of the planes, rows and columns of an array.
AxisCoordinates = Sequence[np.ndarray]


def get_points(mask: np.ndarray, coordinates: AxisCoordinates) -> np.ndarray:
    """Return the (n, 3) frame coordinates at which `mask` is true."""
    indices = np.unravel_index(np.flatnonzero(mask), mask.shape)
    return np.column_stack([axis[index] for axis, index in zip(coordinates, indices, strict=True)])


def compute_hull_planes(mask: np.ndarray, coordinates: AxisCoordinates) -> np.ndarray:
    """Return the convex hull of `mask`, with unit normals. Two axes must be longer than 1."""
    is_row_end = mask.copy()
    is_row_end[..., 1:-1] &= ~(mask[..., :-2] & mask[..., 2:])
    axes = np.flatnonzero(np.greater(mask.shape, 1))
    # A row end is widened to a quarter-pixel cross, so that a flat mask has a hull too.
    offsets = np.vstack([np.eye(len(axes)), -np.eye(len(axes))]) / 4
    points = get_points(is_row_end, coordinates)[:, axes]
    is_flat = np.linalg.matrix_rank(points - points[0]) < len(axes)
    hull = ConvexHull((points[:, None] + offsets).reshape(-1, len(axes)) if is_flat else points)
    planes = np.zeros((len(hull.equations), 4))
    planes[:, [*axes, 3]] = hull.equations
    return np.unique(planes.round(6), axis=0)


def expand_polytope(planes: np.ndarray, distance: float) -> np.ndarray:
    """Return `planes` moved outwards by `distance` pixels, or inwards if it is negative."""
    return planes.reshape(-1, 4) - (0, 0, 0, distance)


def select_cutting_planes(planes: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the planes that have at least one of the (n, 3) `points` outside them."""
    return planes[(planes[:, :3] @ points.T).max(1, initial=-np.inf) + planes[:, 3] > 0]


def compute_polytope_mask(planes: np.ndarray, coordinates: AxisCoordinates) -> np.ndarray:
    """Return the (z, y, x) mask of the polytope. A pixel's value does not depend on the tiling."""
    z, y, x = coordinates
    z_normals, y_normals, x_normals, offsets = planes.reshape(-1, 4).T
    slack = -(z[:, None, None] * z_normals + y[:, None] * y_normals + offsets)
    limits = slack / np.where(x_normals == 0, 1e-30, x_normals)
    min_x = limits[..., x_normals < 0].max(2, initial=-np.inf, keepdims=True)
    max_x = limits[..., x_normals >= 0].min(2, initial=np.inf, keepdims=True)
    return (x >= min_x) & (x <= max_x)


def compute_surround_mask(
    surrounds: Sequence[Surround], coordinates: AxisCoordinates
) -> np.ndarray:
    """Return the (z, y, x) mask of the pixels that belong to any of `surrounds`."""
    mask = np.zeros(tuple(map(len, coordinates)), bool)
    for surround in surrounds:
        is_in_field = compute_polytope_mask(surround.inner, coordinates)
        mask |= compute_polytope_mask(surround.outer, coordinates) & ~is_in_field
    return mask


def compute_box_surround_mask(surrounds: Sequence[Surround], box: Box) -> np.ndarray:
    """Return `compute_surround_mask` for the pixels in `box`."""
    return compute_surround_mask(surrounds, list(map(np.arange, box.start, box.stop)))
