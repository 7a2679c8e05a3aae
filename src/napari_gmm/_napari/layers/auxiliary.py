"""Resampling of auxiliary layers (mask, scribbles, flat field) to the pixel grid of the image."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from napari.layers import Image, Layer, Shapes

from napari_gmm._errors import InputError
from napari_gmm._napari.layers.lazy_array import ComputedArray
from napari_gmm._napari.layers.reader import get_file_view
from napari_gmm._napari.layers.shapes import rasterize_shapes
from napari_gmm._napari.layers.snapshot import LayerSnapshot, get_level_data, get_level_transform
from napari_gmm._napari.layers.transform import LayerTransform
from napari_gmm._utils.axis_codes import CHANNEL_AXES, FRAME_AXES, SPACE_AXES, find_axis_indices
from napari_gmm.io._lazy_arrays import Region, get_region_shape, rearrange_axes

# The extents of two layers may differ by this many pixels of the coarser layer.
_MAX_EXTENT_ERROR = 0.99


def resample_layer(layer: Layer, image: Image, axes: str, level: int = 0) -> Any:
    """Resample a layer to the pixel grid of an Image layer, as the widgets do for a mask.

    Parameters
    ----------
    layer : napari.layers.Layer
        A Shapes layer, or a Labels or Image layer of any resolution and unit.
    image : napari.layers.Image
        The layer to segment.
    axes : str
        One letter for each axis of `image.data`.
    level : int
        The pyramid level of a multiscale `image`.

    Returns
    -------
    array-like
        Nearest-neighbor values, computed on access. The array broadcasts to the labels of `image`,
        so it can be passed as `mask` or `scribbles`.

    Raises
    ------
    InputError
        If the two layers have different world extents, or a Shapes layer has no closed shape.

    Examples
    --------
    >>> import numpy as np
    >>> from napari.layers import Image, Labels
    >>> from napari_gmm.layers import resample_layer
    >>> mask = Labels(np.array([[0, 1]]), scale=(2, 2), translate=(0.5, 0.5))
    >>> np.asarray(resample_layer(mask, Image(np.zeros((2, 4))), "YX")).tolist()
    [[0, 0, 1, 1], [0, 0, 1, 1]]
    """
    return resample_to_snapshot(layer, LayerSnapshot.from_layer(image, axes, level))


def exclude_transparent_pixels(image: Image, axes: str, level: int = 0, mask: Any = None) -> Any:
    """Return a mask without the fully transparent pixels of a layer, as the widgets use it.

    Parameters
    ----------
    image : napari.layers.Image
        The layer to segment: RGBA, or opened from a file that has an alpha channel.
    axes : str
        One letter for each axis of `image.data`.
    level : int
        The pyramid level of a multiscale `image`.
    mask : array-like, optional
        A mask that broadcasts to the labels of `image`, such as a result of `resample_layer`.

    Returns
    -------
    array-like or None
        A boolean array with the shape of the labels, computed on access: True where alpha and
        `mask` are both nonzero. It can be `mask` itself if `image` has no transparent pixel.

    Examples
    --------
    >>> import numpy as np
    >>> from napari.layers import Image
    >>> from napari_gmm.layers import exclude_transparent_pixels
    >>> rgba = np.array([[[9, 9, 9, 255], [9, 9, 9, 0]]], np.uint8)
    >>> np.asarray(exclude_transparent_pixels(Image(rgba, rgb=True), "YXS")).tolist()
    [[True, False]]
    """
    return exclude_transparent(mask, image, LayerSnapshot.from_layer(image, axes, level))


def resample_to_snapshot(layer: Layer, snapshot: LayerSnapshot) -> Any:
    """Return the values of `layer` as an array that broadcasts to `snapshot.label_shape`.

    No pixel is read until the array is indexed.
    """
    if isinstance(layer, Shapes):
        return rasterize_shapes(layer, snapshot)
    data = get_level_data(layer, snapshot.level)
    if _has_default_transform(layer) and data.shape == snapshot.label_shape[-data.ndim :]:
        return data
    indices_by_axis = _compute_nearest_indices(layer, snapshot)
    is_identity = all(
        np.array_equal(indices, range(size))
        for indices, size in zip(indices_by_axis, data.shape, strict=True)
    )
    if not is_identity:
        shape = [len(indices) for indices in indices_by_axis]
        data = ComputedArray(shape, data.dtype, partial(_take_indices, data, indices_by_axis))
    if isinstance(layer, Image):
        return data
    # A label on any channel, or at any index of an axis that the image lacks, applies to the pixel.
    axes = snapshot.layer_axes.rjust(data.ndim, "C")[-data.ndim :]
    projected_axes = find_axis_indices(axes, CHANNEL_AXES)
    if not projected_axes:
        return data
    shape = np.delete(data.shape, projected_axes).tolist()
    return ComputedArray(shape, data.dtype, partial(_read_max_projection, data, projected_axes))


def resample_to_labels(layer: Layer, snapshot: LayerSnapshot) -> Any:
    """Like `resample_to_snapshot`, but with exactly the shape `snapshot.label_shape`."""
    data = resample_to_snapshot(layer, snapshot)
    if tuple(data.shape) == snapshot.label_shape:
        return data
    return ComputedArray(snapshot.label_shape, data.dtype, partial(_read_broadcast, data))


def _read_broadcast(data: Any, region: Region) -> np.ndarray:
    """Return `region` of `data` after broadcasting."""
    data_region = tuple(
        axis_slice if size > 1 else slice(None)
        for axis_slice, size in zip(region[-data.ndim :], data.shape, strict=True)
    )
    return np.broadcast_to(np.asarray(data[data_region]), get_region_shape(region))


def exclude_transparent(mask: Any, layer: Image, snapshot: LayerSnapshot) -> Any:
    """Return `mask`, which may be None, without the fully transparent pixels of `layer`."""
    opaque = _get_opaque_mask(layer, snapshot)
    if opaque is None:
        return mask
    # The alpha of a file has full resolution, also when `snapshot` is a coarser pyramid level.
    indices_by_axis = [
        np.arange(size) * full_size // size
        for full_size, size in zip(opaque.shape, snapshot.label_shape, strict=True)
    ]
    compute_region = partial(_intersect_masks, opaque, indices_by_axis, mask)
    return ComputedArray(snapshot.label_shape, bool, compute_region)


def _get_opaque_mask(layer: Image, snapshot: LayerSnapshot) -> Any:
    """Return an array with the label axes that is 0 where `layer` is transparent, or None."""
    if layer.rgb and layer.data.shape[-1] == 4:
        if snapshot.rgb_axis_code != "S":  # the user has declared the fourth sample a channel
            return None
        label_axis_indices = snapshot.find_axis_indices(SPACE_AXES + FRAME_AXES)
        alpha = rearrange_axes(snapshot.channels[0], label_axis_indices, {layer.ndim: 3})
        return None if isinstance(alpha, np.ndarray) and alpha.all() else alpha
    view = get_file_view(layer)
    if view is None or view.image.opaque is None:
        return None
    opaque_axes = [axis for axis, code in enumerate(view.image.axes) if code != "S"]
    axis_order = [
        opaque_axes.index(axis) if axis in opaque_axes else None
        for axis, code in zip(view.axis_order, snapshot.layer_axes, strict=False)
        if code not in CHANNEL_AXES
    ]
    return rearrange_axes(view.image.opaque, axis_order)


def _intersect_masks(
    opaque: Any, indices_by_axis: Sequence[np.ndarray], mask: Any, region: Region
) -> np.ndarray:
    is_opaque = _take_indices(opaque, indices_by_axis, region) != 0
    return is_opaque if mask is None else is_opaque & (_read_broadcast(mask, region) != 0)


def _has_default_transform(layer: Layer) -> bool:
    """Return whether `layer` has an identity transform and no units, like a plain array."""
    has_units = any(str(unit) != "pixel" for unit in layer.units)
    matrix = LayerTransform.from_layer(layer).matrix
    return not has_units and np.array_equal(matrix, np.eye(layer.ndim + 1))


def _compute_nearest_indices(layer: Layer, snapshot: LayerSnapshot) -> list[np.ndarray]:
    """Return, for each axis of `layer`, the index that is nearest to each pixel of `snapshot`.

    Raises InputError unless both have the same world extent and orientation.
    """
    shared_ndim = min(layer.ndim, len(snapshot.shape))
    shared_axes = range(layer.ndim - shared_ndim, layer.ndim)
    layer_transform = get_level_transform(layer, snapshot.level).select_last_axes(shared_ndim)
    image_to_layer = np.linalg.solve(
        layer_transform.convert_matrix(snapshot.transform.units),
        snapshot.transform.select_last_axes(shared_ndim).matrix,
    )
    scales = np.diag(image_to_layer)[:-1]
    offsets = image_to_layer[:-1, -1]
    layer_shape = tuple(get_level_data(layer, snapshot.level).shape)
    layer_sizes = np.take(layer_shape, shared_axes)
    image_sizes = np.array(snapshot.shape[-shared_ndim:])
    image_extent = np.sort([offsets - scales / 2, offsets + scales * (image_sizes - 0.5)], axis=0)
    extent_errors = np.abs(image_extent + 0.5 - [np.zeros_like(layer_sizes), layer_sizes])
    is_rotated = not np.allclose(image_to_layer[:-1, :-1], np.diag(scales), atol=1e-6)
    if is_rotated or (extent_errors > _MAX_EXTENT_ERROR * np.maximum(np.abs(scales), 1)).any():
        raise InputError(
            f"The world extent of layer {layer.name!r} (shape={layer_shape}) does not cover the "
            f"same ground as that of image {snapshot.name!r} (shape={snapshot.shape}). Set its "
            "shape, scale, units and translate to those of the image."
        )
    indices_by_axis = [np.arange(size) for size in layer_shape]
    for axis, size, scale, offset in zip(shared_axes, image_sizes, scales, offsets, strict=True):
        nearest = np.floor(offset + scale * np.arange(size) + 0.5)
        indices_by_axis[axis] = nearest.clip(0, layer_shape[axis] - 1).astype(int)
    return indices_by_axis


def _take_indices(data: Any, indices_by_axis: Sequence[np.ndarray], region: Region) -> np.ndarray:
    """Return `data[np.ix_(*indices_by_axis)][region]`, reading only its bounding box."""
    region_indices = [
        indices[axis_slice] for indices, axis_slice in zip(indices_by_axis, region, strict=True)
    ]
    bounding_box = tuple(slice(indices.min(), indices.max() + 1) for indices in region_indices)
    values = np.asarray(data[bounding_box])
    for axis, indices in enumerate(region_indices):
        values = values.take(indices - indices.min(), axis)
    return values


def _read_max_projection(data: Any, projected_axes: tuple[int, ...], region: Region) -> np.ndarray:
    slices = list(region)
    for axis in projected_axes:
        slices.insert(axis, slice(None))
    return np.asarray(data[tuple(slices)]).max(projected_axes)
