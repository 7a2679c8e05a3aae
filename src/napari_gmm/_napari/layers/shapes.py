"""Rasterization of a Shapes layer to a mask on the pixel grid of the image."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from napari.layers import Shapes
from PIL import Image, ImageDraw

from napari_gmm._errors import InputError
from napari_gmm._napari.layers.lazy_array import ComputedArray
from napari_gmm._napari.layers.snapshot import LayerSnapshot
from napari_gmm._napari.layers.transform import LayerTransform
from napari_gmm._utils.axis_codes import CHANNEL_AXES
from napari_gmm.io._lazy_arrays import Region

_ELLIPSE_VERTEX_COUNT = 256


@dataclass(frozen=True)
class _Polygon:
    plane_index: tuple[int, ...]  # along the axes that are not in the polygon's plane
    vertices: np.ndarray  # shape (n, 2), along the two axes of its plane


def rasterize_shapes(layer: Shapes, snapshot: LayerSnapshot) -> ComputedArray:
    """Return a lazy mask of the union of the rectangles, ellipses and polygons of `layer`.

    If all shapes have the same index on an axis, such as T or Z, the mask is broadcast along that
    axis. Otherwise each shape applies at its own index.
    """
    vertex_arrays = []
    for vertices, shape_type in zip(layer.data, layer.shape_type, strict=True):
        if shape_type == "ellipse":
            vertices = _compute_ellipse_vertices(vertices)
        if shape_type in ("rectangle", "ellipse", "polygon"):
            vertex_arrays.append(_convert_to_pixel_coordinates(vertices, layer, snapshot))
    if not vertex_arrays:
        raise InputError(
            f"The mask {layer.name!r} encloses nothing: its shape types are "
            f"{sorted(set(layer.shape_type))}. Add a rectangle, ellipse or polygon to it."
        )
    extents = np.max([np.ptp(vertices, axis=0) for vertices in vertex_arrays], axis=0)
    plane_axes = np.sort(np.argsort(extents, kind="stable")[-2:])
    if np.delete(extents, plane_axes).max(initial=0) > 0.5:
        raise InputError(
            f"The shapes in {layer.name!r} do not all lie along the same two axes of the image: "
            f"they span {extents.round(1).tolist()} pixels along axes {snapshot.label_axes!r}. "
            "Draw them with the same displayed axes, or use a Labels layer as the mask."
        )
    positions = np.array([vertices[0] for vertices in vertex_arrays]).round().astype(int)
    is_broadcast = np.ptp(positions, axis=0) == 0
    positions[:, is_broadcast] = 0
    mask_shape = np.where(is_broadcast, 1, snapshot.label_shape)
    mask_shape[plane_axes] = np.take(snapshot.label_shape, plane_axes)
    polygons = [
        _Polygon(tuple(np.delete(position, plane_axes)), vertices[:, plane_axes])
        for position, vertices in zip(positions, vertex_arrays, strict=True)
    ]
    compute_region = partial(_rasterize_region, polygons, plane_axes.tolist())
    return ComputedArray(mask_shape.tolist(), bool, compute_region)


def _compute_ellipse_vertices(corners: np.ndarray) -> np.ndarray:
    """Approximate an ellipse, which napari stores as the four `corners` of its bounding box."""
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)[:, None]
    first_semi_axis = (corners[1] - corners[0]) / 2
    second_semi_axis = (corners[3] - corners[0]) / 2
    return corners.mean(0) + np.cos(angles) * first_semi_axis + np.sin(angles) * second_semi_axis


def _convert_to_pixel_coordinates(
    vertices: np.ndarray, layer: Shapes, snapshot: LayerSnapshot
) -> np.ndarray:
    """Convert `vertices` from the data coordinates of `layer` to those of the image's labels."""
    shared_ndim = min(layer.ndim, len(snapshot.shape))
    layer_to_world = LayerTransform.from_layer(layer).convert_matrix(snapshot.transform.units)
    image_to_world = snapshot.transform.select_last_axes(shared_ndim).matrix
    world_points = np.c_[vertices, np.ones(len(vertices))] @ layer_to_world.T
    image_points = np.linalg.solve(image_to_world, world_points[:, -shared_ndim - 1 :].T).T
    coordinates = np.zeros((len(vertices), len(snapshot.shape)))
    coordinates[:, -shared_ndim:] = image_points[:, :-1]
    return np.delete(coordinates, snapshot.find_axis_indices(CHANNEL_AXES), axis=1)


def _rasterize_region(
    polygons: list[_Polygon], plane_axes: list[int], region: Region
) -> np.ndarray:
    start = np.array([axis_slice.start for axis_slice in region])
    mask = np.zeros([axis_slice.stop - axis_slice.start for axis_slice in region], bool)
    planes = np.moveaxis(mask, plane_axes, (-2, -1))
    height, width = planes.shape[-2:]
    canvases: dict[tuple[int, ...], Image.Image] = {}
    for polygon in polygons:
        offsets = np.subtract(polygon.plane_index, np.delete(start, plane_axes)).astype(int)
        if ((offsets >= 0) & (offsets < planes.shape[:-2])).all():
            plane_index = tuple(offsets)
            if plane_index not in canvases:
                canvases[plane_index] = Image.new("L", (width, height))
            xy_points = (polygon.vertices.round() - start[plane_axes])[:, ::-1]
            ImageDraw.Draw(canvases[plane_index]).polygon(xy_points.ravel().tolist(), fill=1)
    for plane_index, canvas in canvases.items():
        planes[plane_index] = np.asarray(canvas)
    return mask
