"""Thresholds each object relative to its local maximum.

Boundary pixels are partial-volume mixtures of object and background, so the true boundary lies
near half of each object's peak intensity.
"""

from collections.abc import Callable

import numpy as np

from napari_gmm._core.bias_field import compute_box_coordinates, interpolate_grid
from napari_gmm._core.frame_fit import PeakRelativeThreshold
from napari_gmm._core.kernel import leaf_kernel
from napari_gmm._core.morphology import apply_maximum_filter
from napari_gmm._core.numerics import F32, select_max, select_min
from napari_gmm._core.tile import Box, FrameGeometry, Index

_PEAK_RADIUS_BY_NDIM = {1: 6, 2: 6, 3: 3}


def compute_peak_radius(geometry: FrameGeometry, radius: float | None = None) -> Index:
    """Return the radius of the local maximum filter for each axis."""
    radius = radius or _PEAK_RADIUS_BY_NDIM[geometry.ndim]
    return tuple(
        min(int(radius / axis_spacing + 0.5), size - 1)
        for axis_spacing, size in zip(geometry.spacing, geometry.shape, strict=True)
    )


@leaf_kernel
def _compute_margins(values: np.ndarray, peaks: np.ndarray, parameters: tuple[float, ...]) -> None:
    """Overwrite `values` with their scaled margins, which are positive inside objects."""
    peak_fraction = F32(parameters[0])
    offset = F32(parameters[1])
    min_threshold = F32(parameters[2])
    max_threshold = F32(parameters[3])
    scale = F32(parameters[4])
    for z in range(values.shape[0]):
        for y in range(values.shape[1]):
            row = values[z, y]
            peak_row = peaks[z, y]
            for x in range(len(row)):
                threshold = select_max(offset + peak_fraction * peak_row[x], min_threshold)
                threshold = select_min(threshold, max_threshold)
                row[x] = scale * select_min(peak_row[x] - F32(1), row[x] - threshold)


def build_peak_relative_scorer(
    rule: PeakRelativeThreshold, geometry: FrameGeometry, scale: float
) -> Callable[[np.ndarray, Box], None]:
    """Return a function that overwrites values on the scale of `rule` with `scale` * margin."""
    radius = compute_peak_radius(geometry, rule.radius)
    parameters = (rule.share, rule.lift, rule.floor, rule.ceiling, scale)
    contrast = None if rule.contrast is None else rule.contrast.astype(F32)

    def score_in_place(values: np.ndarray, box: Box) -> None:
        if contrast is not None:
            values /= interpolate_grid(contrast, *compute_box_coordinates(box, geometry))
        _compute_margins(values, apply_maximum_filter(values, radius), parameters)

    return score_in_place
