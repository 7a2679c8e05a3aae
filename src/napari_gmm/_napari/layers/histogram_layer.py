"""The histogram as an RGB image layer over the input, with one plane per frame."""

from functools import partial

import numpy as np

from napari_gmm._core.inference.apply import get_class_labels
from napari_gmm._napari.controllers.background_runner import contain_rendering_error
from napari_gmm._napari.layers.lazy_array import ComputedArray
from napari_gmm._napari.layers.output_layers import LayerSpec
from napari_gmm._napari.layers.snapshot import LayerSnapshot, OutputAlignment
from napari_gmm._napari.layers.styles import get_layer_style
from napari_gmm._rendering.histogram import DEFAULT_HISTOGRAM_SIZE, draw_histogram
from napari_gmm._result import Result
from napari_gmm._utils.axis_codes import FRAME_AXES, select_axes
from napari_gmm.io._lazy_arrays import Region

_RGB_IMAGE_SHAPE = (DEFAULT_HISTOGRAM_SIZE[1], DEFAULT_HISTOGRAM_SIZE[0], 3)


def build_histogram_spec(snapshot: LayerSnapshot, result: Result) -> LayerSpec | None:
    """Return the histogram layer, or None if a frame axis is displayed and so has no slider."""
    frame_axes = snapshot.find_axis_indices(FRAME_AXES)
    if frame_axes and frame_axes[-1] >= len(snapshot.layer_axes) - 2:
        return None
    alignment = align_histogram(snapshot)
    if frame_axes:
        shape = (*result.axes.frame_shape, *_RGB_IMAGE_SHAPE)
        rgb_images = ComputedArray(shape, np.uint8, partial(_render_region, result))
        data = alignment.add_singleton_axes(rgb_images)
    else:
        data = _render_frame(result, [])
    return LayerSpec(
        role="histogram",
        layer_type="image",
        data=data,
        alignment=alignment,
        axes=select_axes(snapshot.layer_axes, FRAME_AXES) + "YXS",
        layer_style=get_layer_style("histogram", rgb=True),
        updated_attributes={"contrast_limits": (0, 255)},
    )


def align_histogram(snapshot: LayerSnapshot) -> OutputAlignment:
    """Return the alignment that puts the histogram over the image, on its frame sliders."""
    ndim = len(snapshot.layer_axes)
    frame_axes = snapshot.find_axis_indices(FRAME_AXES)
    first_axis = min(frame_axes, default=ndim - 2)
    missing_axes = [axis for axis in range(first_axis, ndim - 2) if axis not in frame_axes]
    factors = np.where(np.isin(range(ndim), missing_axes), snapshot.shape, 1)
    shape = np.floor_divide(snapshot.shape, factors).tolist()
    transform = (
        snapshot.transform.downsample_grid(factors)
        .compute_overlay_transform(shape, _RGB_IMAGE_SHAPE[:2])
        .select_last_axes(ndim - first_axis)
    )
    return OutputAlignment(transform, tuple(axis - first_axis for axis in missing_axes))


def _render_frame(result: Result, frame: list[int]) -> np.ndarray:
    histogram = result.histogram_of(frame)
    labels = get_class_labels(len(histogram.components), result.settings).tolist()
    return draw_histogram(histogram, labels)


def _render_region(result: Result, region: Region) -> np.ndarray:
    """Render `region`. A frame that fails is black, since an error would abort napari's slicing."""
    frame_slices = region[: -len(_RGB_IMAGE_SHAPE)]
    image_slices = region[-len(_RGB_IMAGE_SHAPE) :]
    rgb_images = np.zeros([axis_slice.stop - axis_slice.start for axis_slice in region], np.uint8)
    first_frame = [axis_slice.start for axis_slice in frame_slices]
    for index in np.ndindex(rgb_images.shape[: len(frame_slices)]):
        frame = np.add(first_frame, index).tolist()
        with contain_rendering_error("histogram"):
            rgb_images[index] = _render_frame(result, frame)[image_slices]
    return rgb_images
