"""Renders how one segmentation differs from another."""

import numpy as np
from PIL import Image

from napari_gmm._rendering.outline import draw_image
from napari_gmm._rendering.palette import get_label_color

ADDED_COLOR = (255, 225, 60)
REMOVED_COLOR = (235, 70, 70)
_OPACITY = 0.75


def draw_comparison(
    image: np.ndarray, labels: np.ndarray, reference_labels: np.ndarray
) -> Image.Image:
    """Return `image`, of shape (Y, X) or (Y, X, channels), with `labels` filled in.

    If both have one foreground label, the pixels that `labels` adds to `reference_labels` or
    removes from it have their own colors, so that the difference survives downsampling.
    """
    palette = np.array([get_label_color(label) for label in range(int(labels.max()) + 1)])
    colors = palette[labels]
    is_filled = labels > 0
    if max(labels.max(), reference_labels.max()) == 1:
        colors[labels > reference_labels] = ADDED_COLOR
        colors[labels < reference_labels] = REMOVED_COLOR
        is_filled |= reference_labels > 0
    rgb_image = Image.fromarray(draw_image(image, labels.shape[::-1]))
    opacity = is_filled * np.uint8(255 * _OPACITY)
    rgb_image.paste(Image.fromarray(colors.astype(np.uint8)), mask=Image.fromarray(opacity))
    return rgb_image
