"""Removes thin layers of a class, which are partial-volume pixels between two other classes."""

from collections.abc import Mapping, Sequence

import numpy as np

from napari_gmm._core.inference.scores import MAX_SCORE
from napari_gmm._core.inference.smoothing import compute_labels
from napari_gmm._core.tile import Index


def compute_axis_radii(radius: int, spacing: Sequence[float]) -> Index:
    """Return `radius`, which is in pixels of the finest axis, for each axis."""
    return tuple(int(radius / axis_spacing + 0.5) for axis_spacing in spacing)


def dilate_mask(mask: np.ndarray, radii: Index) -> np.ndarray:
    """Dilate a (Z, Y, X) `mask` with a box. It takes a tenth of the time of scipy.ndimage."""
    for axis, radius in enumerate(radii):
        source = np.moveaxis(mask, axis, 0)
        mask = mask.copy()
        target = np.moveaxis(mask, axis, 0)
        for shift in range(1, radius + 1):
            target[shift:] |= source[:-shift]
            target[:-shift] |= source[shift:]
    return mask


def suppress_thin_layers(
    scores: np.ndarray, radius_by_class: Mapping[int, int], spacing: Sequence[float]
) -> None:
    """Rule out each class in `scores` outside its morphological opening. The halo is two radii."""
    labels = compute_labels(scores, np.arange(1, len(scores) + 2, dtype=np.uint8))
    for index, radius in radius_by_class.items():
        if 0 < index < len(scores):  # only a class between two others can be such a layer
            radii = compute_axis_radii(radius, spacing)
            is_member = labels == index + 1
            is_core = is_member & ~dilate_mask(~is_member & (labels > 0), radii)
            # NaN, which marks an excluded pixel, survives the subtraction.
            scores[index - 1] -= ~dilate_mask(is_core, radii) * np.float32(MAX_SCORE)
