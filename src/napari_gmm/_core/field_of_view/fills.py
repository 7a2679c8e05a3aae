"""Finds fills: pixels that software set to one value, such as padding and lettering.

A sensor also produces constant pixels, by clipping. Their neighbours are close to the clip value,
whereas the intensity jumps at the boundary of a fill.
"""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage as ndi

from napari_gmm._core.field_of_view.scene import (
    Scene,
    average_channels,
    dilate_mask,
    find_largest_component,
    get_quantile,
    get_subsample,
    sort_finite,
)

_MIN_PADDING_FRACTION = 0.003  # of the valid points
_MIN_CONNECTED_FRACTION = 0.9  # of the points that are not padding
_MIN_JUMP_TO_NOISE = 3  # the noise is a typical nonzero difference of adjacent pixels
_MIN_BOX_POINTS = 12  # smaller components are rectangular by chance
_MIN_PADDING_JUMP = 0.25  # relative to the distance from the fill to the median intensity
_MIN_LETTERING_JUMP = 0.45
_LETTERING_TOLERANCE = 0.05  # likewise; covers compression artifacts
_MIN_LETTERING_POINTS = 6
_MAX_LETTERING_FRACTION = 0.08  # of the valid points
_MAX_CENTRAL_FRACTION = 0.1  # of the lettering, in the middle half of Y and X


def iter_padding_values(scene: Scene) -> Iterator[float]:
    """Yield those of 0, the minimum and the maximum that are a fill with the shape of padding."""
    channels = scene.sample.grid.values
    for value in dict.fromkeys([0.0, *scene.extremes]):
        is_fill = channels[0] == value if len(channels) == 1 else (channels == value).all(0)
        if (
            np.count_nonzero(is_fill) > _MIN_PADDING_FRACTION * scene.point_count
            and _has_jump(scene, is_fill, (value, value), value, _MIN_PADDING_JUMP)
            and _has_padding_shape(is_fill, scene.is_valid)
        ):
            yield value


def iter_lettering_intervals(scene: Scene) -> Iterator[tuple[float, float]]:
    """Yield the darkest and the brightest intensities if they are a small, peripheral fill."""
    median = get_quantile(scene.sorted_blurred, 0.5)
    height, width = scene.values.shape[1:]
    for extreme in scene.extremes:
        level = extreme + _LETTERING_TOLERANCE * (median - extreme)
        interval = (-np.inf, level) if extreme < median else (level, np.inf)
        is_fill = scene.values <= level if extreme < median else scene.values >= level
        count = np.count_nonzero(is_fill)
        center = is_fill[:, height // 4 : height - height // 4, width // 4 : width - width // 4]
        if (
            _MIN_LETTERING_POINTS <= count <= _MAX_LETTERING_FRACTION * scene.point_count
            and np.count_nonzero(center) <= _MAX_CENTRAL_FRACTION * count
            and _has_jump(scene, is_fill, interval, extreme, _MIN_LETTERING_JUMP)
        ):
            yield interval


def count_box_points(mask: np.ndarray) -> int:
    """Return the number of points in the connected components of `mask` that are rectangles."""
    labels, _ = ndi.label(np.squeeze(mask))
    sizes = np.bincount(labels.ravel())[1:]
    box_sizes = np.array([labels[slices].size for slices in ndi.find_objects(labels)])
    return int(sizes[sizes >= np.maximum(0.95 * box_sizes, _MIN_BOX_POINTS)].sum())


def _has_jump(
    scene: Scene, is_fill: np.ndarray, interval: tuple[float, float], value: float, min_jump: float
) -> bool:
    """Return whether the pixels adjacent to the fill are far from its `value`, in a noisy image."""
    is_other = ~get_subsample(is_fill)
    others = get_subsample(scene.values)[is_other]
    next_values = get_subsample(average_channels(scene.sample.grid.next_x_values))[is_other]
    differences = sort_finite(np.abs(others - next_values))
    noise = get_quantile(differences[differences > 0], 0.4)
    distances = sort_finite(np.abs(others - value))
    if not get_quantile(distances, 0.1) > _MIN_JUMP_TO_NOISE * noise:
        return False
    pixels = scene.patch_values
    is_patch_fill = (pixels >= interval[0]) & (pixels <= interval[1])
    is_adjacent = dilate_mask(is_patch_fill, [0, 0, 1, 1]) & ~is_patch_fill
    neighbors = pixels[is_adjacent & scene.sample.patches.mask].astype(float)
    jump = get_quantile(sort_finite(np.abs(neighbors - value)), 0.4)
    return jump > max(min_jump * get_quantile(distances, 0.5), _MIN_JUMP_TO_NOISE * noise)


def _has_padding_shape(is_fill: np.ndarray, is_valid: np.ndarray) -> bool:
    """Return whether the fill is mostly exterior or rectangular, and the rest is connected."""
    is_other = is_valid & ~is_fill
    connected_count = np.count_nonzero(find_largest_component(is_other))
    if connected_count < _MIN_CONNECTED_FRACTION * np.count_nonzero(is_other):
        return False
    labels, _ = ndi.label(np.pad(np.squeeze(~is_other), 1, constant_values=True))
    is_hole = labels > 1  # label 1 is the exterior
    irregular_count = np.count_nonzero(is_hole) - count_box_points(is_hole)
    return bool(irregular_count < np.count_nonzero(is_fill) / 2)
