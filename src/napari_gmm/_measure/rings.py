"""The band of background around each object, in which each pixel has its nearest object's label."""

from collections.abc import Callable
from math import floor

import numpy as np
lazy from skimage.segmentation import expand_labels

from napari_gmm._core.tile import Box
from napari_gmm._inputs.axes import Axes

# For 1, 2 and 3 spatial dimensions. The distance transform takes about 50 bytes per pixel.
SUBTILE_LENGTHS = (2**20, 1024, 128)


def label_rings(
    read_labels: Callable[[Box], np.ndarray], box: Box, axes: Axes, width: float
) -> np.ndarray:
    """Return the (Z, Y, X) ring labels in `box`, for a `width` in the unit of `axes.spacing`."""
    rings = np.zeros(box.shape, np.uint32)
    spacing = [axes.spacing[axes.label_axis_codes[axis]] for axis in axes.space_axes]
    ndim = len(spacing)
    if not ndim:
        return rings
    distance = width * (1 + 1e-9)  # includes a pixel at exactly `width` despite rounding
    halo = [0] * (3 - ndim) + [floor(distance / size) for size in spacing]
    outer_box = box.add_halo(halo) & Box((0, 0, 0), axes.space_shape)
    labels = read_labels(outer_box)
    # At least four halos long, which bounds the ratio of a window to its subtile.
    for subtile in box.split_by_shape([max(SUBTILE_LENGTHS[ndim - 1], 4 * size) for size in halo]):
        window = subtile.add_halo(halo) & outer_box
        objects = labels[window.get_slices(outer_box)]
        if objects.any():
            expanded = expand_labels(objects.reshape(window.shape[-ndim:]), distance, spacing)
            ring_window = np.where(objects, 0, expanded.reshape(window.shape))
            rings[subtile.get_slices(box)] = ring_window[subtile.get_slices(window)]
    return rings
