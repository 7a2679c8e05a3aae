"""Flat and dark field layers, which are fixed to the camera and not to world coordinates."""

from functools import partial
from math import prod
from typing import Any

import numpy as np
from napari.layers import Image

from napari_gmm._core.temporal_smoothing import select_spaced_indices
from napari_gmm._napari.layers.auxiliary import resample_to_snapshot
from napari_gmm._napari.layers.lazy_array import ComputedArray
from napari_gmm._napari.layers.reader import OUTPUT_KEY, get_file_view
from napari_gmm._napari.layers.snapshot import LayerSnapshot, get_level_data
from napari_gmm._utils.axis_codes import (
    CHANNEL_AXES,
    FRAME_AXES,
    SPACE_AXES,
    find_axis_indices,
    remove_axes,
    select_axes,
)
from napari_gmm.io._lazy_arrays import Region, rearrange_axes

_MAX_AVERAGED_FRAMES = 16


def align_camera_field(layer: Image, image: Image, axes: str, level: int = 0) -> Any:
    """Return a layer as the `flat_field` or `dark_field` of an Image layer, as the widgets do.

    Parameters
    ----------
    layer : napari.layers.Image
        The field. If it has the frame shape of `image`, its scale and position are ignored, and the
        frames of another stack are averaged. Otherwise it is resampled as by `resample_layer`.
    image : napari.layers.Image
        The layer to segment.
    axes : str
        One letter for each axis of `image.data`.
    level : int
        The pyramid level of a multiscale `image`.

    Returns
    -------
    array-like
        It broadcasts to the labels of `image` or, if it has channels, to `image`.

    Raises
    ------
    InputError
        If the two layers differ both in frame shape and in world extent.

    Examples
    --------
    >>> import numpy as np
    >>> from napari.layers import Image
    >>> from napari_gmm.layers import align_camera_field
    >>> moved_image = Image(np.zeros((5, 2, 4)), translate=(0, 100, 100))
    >>> align_camera_field(Image(np.ones((2, 4))), moved_image, "TYX").shape
    (2, 4)
    """
    return align_field_to_snapshot(layer, LayerSnapshot.from_layer(image, axes, level))


def align_field_to_snapshot(layer: Image, snapshot: LayerSnapshot) -> Any:
    """Implement `align_camera_field`. No pixel is read until the array is indexed."""
    data, axes = _get_data_and_axes(layer, snapshot)
    if _get_space_sizes(data.shape, axes) != _get_space_sizes(snapshot.shape, snapshot.layer_axes):
        return resample_to_snapshot(layer, snapshot)
    is_own_output = layer.metadata.get(OUTPUT_KEY, {}).get("source") == snapshot.layer_id
    has_same_frames = _get_frame_sizes(data.shape, axes) == _get_frame_sizes(
        snapshot.shape, snapshot.layer_axes
    )
    is_per_frame = has_same_frames and (is_own_output or OUTPUT_KEY not in layer.metadata)
    if select_axes(axes, FRAME_AXES) and not is_per_frame:
        shape = np.delete(data.shape, find_axis_indices(axes, FRAME_AXES)).tolist()
        data = ComputedArray(shape, np.float32, partial(_read_frame_mean, data, axes))
        axes = remove_axes(axes, FRAME_AXES)
    target_axes = snapshot.label_axes
    if select_axes(axes, CHANNEL_AXES):
        image_axes = snapshot.layer_axes + snapshot.rgb_axis_code
        target_axes = remove_axes(axes, image_axes) + image_axes  # channel layers add a leading C
    first_axis = min(map(target_axes.index, axes))
    axis_order = [axes.index(code) if code in axes else None for code in target_axes[first_axis:]]
    if select_axes(axes, CHANNEL_AXES):  # all axes, so that C is not taken for a frame axis
        axis_order = [None] * first_axis + axis_order
    return rearrange_axes(data, axis_order)


def _get_data_and_axes(layer: Image, snapshot: LayerSnapshot) -> tuple[Any, str]:
    """Return the array of `layer` without inserted singleton axes, and its axis codes."""
    data = get_level_data(layer, snapshot.level)
    ndim = len(data.shape)
    metadata = layer.metadata.get(OUTPUT_KEY, {})
    kept_axes = [axis for axis in range(ndim) if axis not in metadata.get("stand_ins", ())]
    if len(metadata.get("axes", "")) == len(kept_axes):
        return rearrange_axes(data, kept_axes), metadata["axes"]
    view = get_file_view(layer)
    if view is not None and view.image.output and len(view.axes) == ndim:
        return data, view.axes
    space_axes = select_axes(snapshot.layer_axes, SPACE_AXES)
    axes = space_axes if layer.ndim == len(space_axes) else snapshot.layer_axes[-layer.ndim :]
    axes += (snapshot.rgb_axis_code or "S") * layer.rgb
    return data, axes if len(axes) == ndim else ""


def _get_space_sizes(shape: tuple[int, ...], axes: str) -> dict[str, int]:
    return {axes[axis]: shape[axis] for axis in find_axis_indices(axes, SPACE_AXES)}


def _get_frame_sizes(shape: tuple[int, ...], axes: str) -> dict[str, int]:
    return {axes[axis]: shape[axis] for axis in find_axis_indices(axes, FRAME_AXES)}


def _read_frame_mean(data: Any, axes: str, region: Region) -> np.ndarray:
    """Return the mean of `region` over at most _MAX_AVERAGED_FRAMES evenly spaced frames."""
    frame_axes = find_axis_indices(axes, FRAME_AXES)
    frame_shape = [data.shape[axis] for axis in frame_axes]
    flat_indices = select_spaced_indices(prod(frame_shape), _MAX_AVERAGED_FRAMES)
    total = np.zeros((), np.float32)
    for flat_index in flat_indices:
        key: list[int | slice] = list(region)
        for axis, index in zip(frame_axes, np.unravel_index(flat_index, frame_shape), strict=True):
            key.insert(axis, int(index))
        total = total + np.asarray(data[tuple(key)], np.float32)
    return total / len(flat_indices)
