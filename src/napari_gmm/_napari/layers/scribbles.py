"""Creation of an empty scribbles layer that is aligned with the image."""

from colorsys import hsv_to_rgb
from math import prod

import numpy as np
from napari.components import ViewerModel
from napari.layers import Labels
from napari.utils.colormaps import CyclicLabelColormap
lazy import zarr

from napari_gmm._napari.controllers.request import MAX_IN_MEMORY_PIXELS
from napari_gmm._napari.layers.snapshot import LayerSnapshot
from napari_gmm._settings import MAX_CLASSES
lazy from napari_gmm._napari.layers.disk_store import (
    compute_display_chunks,
    compute_level_shape,
    compute_pyramid_strides,
)

# Saturated hues starting at magenta, distinct from stains and the class colors.
SCRIBBLE_COLORS = [
    (*hsv_to_rgb((5 / 6 - 3 * index / MAX_CLASSES) % 1, 1, 1), 1.0) for index in range(MAX_CLASSES)
]
_IMAGE_KEY = "napari_gmm_scribbled_image"


def add_scribbles_layer(viewer: ViewerModel, snapshot: LayerSnapshot) -> Labels:
    """Add an empty Labels layer, selected and in paint mode, and return it."""
    alignment = snapshot.align_output(snapshot.label_axes)
    full_shape = alignment.insert_singleton_entries(snapshot.label_shape, 1)
    # napari cannot paint on a pyramid, so a plane that needs one gets only its coarsest level.
    strides = compute_pyramid_strides(full_shape, len(full_shape))[-1]
    shape = compute_level_shape(full_shape, strides)
    data: np.ndarray | zarr.Array
    if prod(shape) <= MAX_IN_MEMORY_PIXELS:
        data = np.zeros(shape, np.uint8)
    else:  # allocates memory only for painted chunks
        data = zarr.zeros(shape, chunks=compute_display_chunks(shape), dtype=np.uint8)
    transform = alignment.transform.downsample_grid(np.divide(full_shape, shape))
    layer = Labels(
        data,
        name=f"{snapshot.name} scribbles",
        opacity=1.0,
        colormap=CyclicLabelColormap(colors=[(0, 0, 0, 0), *SCRIBBLE_COLORS]),
        metadata={_IMAGE_KEY: snapshot.layer_id},
        **transform.get_layer_options(),
    )
    viewer.add_layer(layer)
    layer.brush_size = max(min(shape[-2:]) // 60, 2)
    layer.mode = "paint"
    return layer


def clear_scribbles(layer: Labels) -> None:
    """Erase all strokes. For a layer in memory, napari's undo restores them."""
    if isinstance(layer.data, np.ndarray):
        layer.data_setitem(np.nonzero(layer.data), 0)
    else:
        layer.data = zarr.zeros_like(layer.data)


def get_scribbled_image_id(layer: object) -> str | None:
    """Return the `unique_id` of the image for which `layer` was added, or None."""
    return layer.metadata.get(_IMAGE_KEY) if isinstance(layer, Labels) else None
