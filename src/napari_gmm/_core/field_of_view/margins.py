"""Finds margins and rims: an intensity class that lies only outside one large, convex field."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage as ndi

from napari_gmm._core.field_of_view import polytope
from napari_gmm._core.field_of_view.scene import (
    Scene,
    find_largest_component,
    get_quantile,
    get_subsample,
    sort_finite,
)
from napari_gmm._core.frame_fit import Surround
from napari_gmm._core.sampling.grid_sample import FEATURE_RADIUS

_BIN_COUNT = 48
_MIN_MARGIN_FRACTION = 0.012  # of the valid points
_MAX_VALLEY_HEIGHT = 0.15  # relative to the histogram peak of the margin
_MIN_FIELD_FRACTION = 0.4  # of the valid points
_MAX_INSIDE_FRACTION = 0.06  # of the margin's class, inside the convex hull of the field
_MAX_CONCAVITY = 0.025  # the same points, relative to the field
_MIN_EDGE_HEIGHT = 0.1  # relative to the range of the intensities
_MIN_EDGE_TO_SPREAD = 5  # the spread is the interquartile range of the margin
_MAX_EDGE_WIDTH = 0.08  # relative to the larger side of the frame
_MAX_EDGE_SLOPE = 0.02  # the intensity change per grid step, relative to the height of the edge
_MIN_SIDE_POINTS = 24


def iter_margin_intervals(scene: Scene) -> Iterator[tuple[float, float]]:
    """Yield the darkest and the brightest histogram mode, if a valley separates it from the rest.

    Each is an interval of blurred intensities that does not include the frame's center.
    """
    if min(scene.values.shape[1:]) < _MIN_SIDE_POINTS:
        return
    center_level = get_quantile(sort_finite(get_subsample(_get_center(scene.blurred))), 0.5)
    for sign in (1, -1):
        values = sign * scene.sorted_blurred[::sign]
        extreme = get_quantile(values, _MIN_MARGIN_FRACTION / 3)
        if not extreme < sign * center_level:
            continue
        edges = np.linspace(extreme, sign * center_level, _BIN_COUNT + 1)[1:]
        totals = values.searchsorted(edges)
        counts = np.diff(totals, prepend=0)
        is_valley = counts < _MAX_VALLEY_HEIGHT * np.maximum.accumulate(counts)
        is_valley &= totals > _MIN_MARGIN_FRACTION * len(values)
        if is_valley[:-2].any():
            level = sign * float(edges[is_valley.argmax() + 1])
            yield (-np.inf, level) if sign > 0 else (level, np.inf)


def find_margin(scene: Scene, low: float, high: float) -> Surround | None:
    """Return the surround that the blurred intensities from `low` to `high` form, if any."""
    is_margin = (scene.blurred >= low) & (scene.blurred <= high)
    margin_count = np.count_nonzero(is_margin)
    max_inside_count = min(
        _MAX_INSIDE_FRACTION * margin_count, _MAX_CONCAVITY * (scene.point_count - margin_count)
    )
    if np.count_nonzero(_get_center(is_margin)) >= max_inside_count / 2 or not _is_extended(
        is_margin
    ):
        return None
    is_field = find_largest_component(scene.is_valid & ~is_margin)
    if np.count_nonzero(is_field) < _MIN_FIELD_FRACTION * scene.point_count:
        return None
    # The span of each row is part of the hull, and takes a fraction of its time.
    is_after_start = np.logical_or.accumulate(is_field, 2)
    is_before_end = np.logical_or.accumulate(is_field[..., ::-1], 2)[..., ::-1]
    if np.count_nonzero(is_margin & is_after_start & is_before_end) > max_inside_count:
        return None
    hull = polytope.expand_polytope(polytope.compute_hull_planes(is_field, scene.coordinates), 0.01)
    is_inside = polytope.compute_polytope_mask(hull, scene.coordinates)
    step = max(scene.sample.grid.layout.stride[1:])
    is_deep = polytope.compute_polytope_mask(
        polytope.expand_polytope(hull, -step), scene.coordinates
    )
    if np.count_nonzero(is_margin & is_deep) > max_inside_count:
        return None
    is_margin &= ~is_inside
    if np.count_nonzero(is_margin) < margin_count / 2:
        return None
    edge_width = _measure_edge_width(scene, is_inside, sort_finite(scene.blurred[is_margin]))
    if edge_width is None:
        return None
    outer = polytope.compute_hull_planes(is_margin, scene.coordinates)
    outer = polytope.expand_polytope(outer, edge_width + step)
    # A plane along the border of the frame or of its mask bounds nothing.
    outside_points = polytope.get_points(scene.is_valid & ~is_inside, scene.coordinates)
    inner = polytope.select_cutting_planes(hull, outside_points)
    return Surround(
        inner=polytope.expand_polytope(inner, -edge_width).round(6),
        outer=polytope.select_cutting_planes(outer, outside_points).round(6),
    )


def _get_center(array: np.ndarray) -> np.ndarray:
    """Return a view of the middle quarter of each axis."""
    return array[tuple(slice(3 * size // 8, -(-5 * size // 8)) for size in array.shape)]


def _is_extended(is_margin: np.ndarray) -> bool:
    """Return whether the points could line a side of the frame or enclose its center."""
    projection = is_margin.any(0)
    if max(side.mean() for side in (*projection[[0, -1]], *projection.T[[0, -1]])) > 0.2:
        return True
    return bool(min(projection.any(0).mean(), projection.any(1).mean()) > 0.6)


def _measure_edge_width(
    scene: Scene, is_inside: np.ndarray, margin_values: np.ndarray
) -> float | None:
    """Return the depth in pixels at which the median intensity of the field stops changing.

    Return None unless it changes by a step from the ascending `margin_values`, unlike shading.
    """
    stride = scene.sample.grid.layout.stride
    step = max(stride[1:])
    depths = ndi.distance_transform_edt(is_inside | ~scene.is_valid, stride)
    is_near_edge = scene.is_valid & is_inside
    is_near_edge &= depths <= step * (_MAX_EDGE_WIDTH * max(is_inside.shape) + 2)
    ring_indices = np.ceil(depths[is_near_edge] / step)
    values = scene.values[is_near_edge]
    margin_level = get_quantile(margin_values, 0.5)
    spread = get_quantile(margin_values, 0.75) - get_quantile(margin_values, 0.25)
    span = get_quantile(scene.sorted_blurred, 0.995) - get_quantile(scene.sorted_blurred, 0.005)
    min_height = max(_MIN_EDGE_TO_SPREAD * spread, _MIN_EDGE_HEIGHT * span)
    previous_level = margin_level
    for ring_index in np.unique(ring_indices):
        level = float(np.median(values[ring_indices == ring_index]))
        height = abs(level - margin_level)
        if height > min_height and abs(level - previous_level) < _MAX_EDGE_SLOPE * height:
            # The hull includes the pixels of the margin that the blur mixes with the field.
            return max(float(ring_index - 2.25) * step, FEATURE_RADIUS + 0.1)
        previous_level = level
    return None
