"""Interpolates a coarse bias field at frame coordinates, and removes it from pixels."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy import ndimage as ndi

from napari_gmm._core.frame_fit import BiasField, FrameFit
from napari_gmm._core.kernel import as_kernel_input, kernel_helper, leaf_kernel
from napari_gmm._core.numerics import F32, select_max, select_min
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._core.sampling.grid_sample import GridLayout
from napari_gmm._core.tile import Box, FrameGeometry

MIN_GAIN = 0.05  # keeps the correction finite and monotonically increasing

# One array for each axis, from 0 at the first pixel of the frame's region to 1 at the last.
NormalizedCoordinates = tuple[np.ndarray, ...]


def _normalize_coordinates(
    coordinates: Sequence[np.ndarray], geometry: FrameGeometry
) -> NormalizedCoordinates:
    region = geometry.region
    return tuple(
        (indices - start) / max(size - 1, 1)
        for indices, start, size in zip(coordinates, region.start, region.shape, strict=True)
    )


@lru_cache(maxsize=128)
def compute_box_coordinates(box: Box, geometry: FrameGeometry) -> NormalizedCoordinates:
    """Return the normalized coordinates of the pixels in `box`."""
    return _normalize_coordinates(list(map(np.arange, box.start, box.stop)), geometry)


@lru_cache(maxsize=64)
def compute_grid_coordinates(layout: GridLayout, geometry: FrameGeometry) -> NormalizedCoordinates:
    """Return the normalized coordinates of the grid points in `layout`."""
    coordinates = [
        first + stride * np.arange(count)
        for first, stride, count in zip(layout.first, layout.stride, layout.shape, strict=True)
    ]
    return _normalize_coordinates(coordinates, geometry)


@kernel_helper
def _find_bracketing_nodes(
    coordinate: float, node_count: int
) -> tuple[np.intp, np.intp, np.float32]:
    """Return the node indices on both sides of `coordinate`, and the weight of the upper one."""
    position = select_min(select_max(coordinate, 0.0), 1.0) * (node_count - 1)
    lower = np.intp(position)
    return lower, lower + (lower < node_count - 1), np.float32(position - lower)


@leaf_kernel
def _interpolate_nodes(
    nodes: np.ndarray,
    zs: np.ndarray,
    ys: np.ndarray,
    xs: np.ndarray,
    columns: np.ndarray,
    x_weights: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out`. The buffers hold the nodes around `xs`, and the node rows interpolated there."""
    depth, height, width = nodes.shape
    min_z = _find_bracketing_nodes(zs[0], depth)[0]
    max_z = _find_bracketing_nodes(zs[-1], depth)[1]
    min_y = _find_bracketing_nodes(ys[0], height)[0]
    max_y = _find_bracketing_nodes(ys[-1], height)[1]
    for x in range(len(xs)):
        columns[0, x], columns[1, x], x_weights[x] = _find_bracketing_nodes(xs[x], width)
    for i in range(min_z, max_z + 1):
        for j in range(min_y, max_y + 1):
            node_row = nodes[i, j]
            row = rows[i, j]
            for x in range(len(xs)):
                left = node_row[columns[0, x]]
                row[x] = left + x_weights[x] * (node_row[columns[1, x]] - left)
    for z in range(len(zs)):
        z0, z1, z_weight = _find_bracketing_nodes(zs[z], depth)
        for y in range(len(ys)):
            y0, y1, y_weight = _find_bracketing_nodes(ys[y], height)
            row00 = rows[z0, y0]
            row01 = rows[z0, y1]
            row10 = rows[z1, y0]
            row11 = rows[z1, y1]
            row = out[z, y]
            for x in range(len(xs)):
                row[x] = row00[x] + y_weight * (row01[x] - row00[x])
            for x in range(len(xs) if z_weight else 0):
                row[x] += z_weight * (row10[x] + y_weight * (row11[x] - row10[x]) - row[x])


def interpolate_grid(
    nodes: np.ndarray, zs: np.ndarray, ys: np.ndarray, xs: np.ndarray
) -> np.ndarray:
    """Interpolate float32 (z, y, x) `nodes` linearly on the outer product of `zs`, `ys` and `xs`.

    The coordinates are normalized and must be ascending.
    """
    out = np.empty((len(zs), len(ys), len(xs)), F32)
    if out.size:
        columns = np.empty((2, len(xs)), np.uintp)
        x_weights = np.empty(len(xs), F32)
        rows = np.empty((*nodes.shape[:2], len(xs)), F32)
        _interpolate_nodes(np.ascontiguousarray(nodes), zs, ys, xs, columns, x_weights, rows, out)
    return out


@leaf_kernel
def _remove_offsets(
    values: np.ndarray, offsets: np.ndarray, pivot: float, gain_coefficient: float
) -> None:
    center = F32(pivot)
    for i in range(len(offsets)):
        gain = select_max(F32(1) + F32(gain_coefficient) * offsets[i], F32(MIN_GAIN))
        values[i] = center + (values[i] - center - offsets[i]) / gain


def remove_bias_field_in_place(
    values: np.ndarray,
    nodes: np.ndarray,
    coordinates: NormalizedCoordinates,
    pivot: float,
    gain_coefficient: float,
) -> np.ndarray:
    """Correct flat float32 `values`, and return the field offsets at `coordinates`.

    `values` may hold several consecutive frames that share the coordinates.
    """
    offsets = interpolate_grid(nodes, *coordinates).ravel()
    for start in range(0, len(values), max(len(offsets), 1)):
        _remove_offsets(values[start:], offsets, float(pivot), float(gain_coefficient))
    return offsets


def _interpolate_channels(nodes: np.ndarray, coordinates: NormalizedCoordinates) -> np.ndarray:
    return np.array([interpolate_grid(grid.astype(F32), *coordinates) for grid in nodes])


def compute_bias(field: BiasField, coordinates: NormalizedCoordinates) -> np.ndarray:
    """Return the (C, z, y, x) multiplicative illumination. Its mean over the frame is 1."""
    return _interpolate_channels(np.maximum(field.compute_gain_nodes(), MIN_GAIN), coordinates)


def compute_additive_background(field: BiasField, coordinates: NormalizedCoordinates) -> np.ndarray:
    """Return the (C, z, y, x) term in ``pixel = bias * corrected + additive_background``."""
    return _interpolate_channels(_compute_additive_nodes(field), coordinates)


def _compute_additive_nodes(field: BiasField) -> np.ndarray:
    gains = np.maximum(field.compute_gain_nodes(), MIN_GAIN)
    nodes = field.shift - field.pivot[:, None, None, None] * (gains - 1)
    return np.where(np.abs(nodes) < 1e-6 * np.abs(field.shift), 0, nodes)  # a rounding error


def remove_bias_field(
    pixels: np.ndarray, field: BiasField, coordinates: NormalizedCoordinates
) -> np.ndarray:
    """Return the corrected float64 values of the (C, z, y, x) `pixels` at `coordinates`."""
    gains = np.maximum(field.compute_gain_nodes(), MIN_GAIN)
    offsets = _compute_additive_nodes(field)
    corrected = np.empty(pixels.shape)
    for channel, level in enumerate(field.level):
        _subtract_and_divide(
            as_kernel_input(pixels[channel]).ravel(),
            interpolate_grid((offsets[channel] / level).astype(F32), *coordinates).ravel(),
            level,
            interpolate_grid(gains[channel].astype(F32), *coordinates).ravel(),
            corrected[channel].ravel(),
        )
    return corrected


@leaf_kernel
def _subtract_and_divide(
    pixels: np.ndarray, offsets: np.ndarray, scale: float, gains: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(out)):
        out[i] = (pixels[i] - scale * offsets[i]) / gains[i]


def interpolate_at_positions(
    nodes: np.ndarray, positions: np.ndarray, geometry: FrameGeometry
) -> np.ndarray:
    """Interpolate (z, y, x) `nodes` linearly at the (3, n) frame coordinates `positions`."""
    coordinates = np.array(_normalize_coordinates(list(positions), geometry))
    indices = coordinates * (np.array(nodes.shape)[:, None] - 1)
    return ndi.map_coordinates(nodes, indices, order=1, mode="nearest")


def correct_points(
    pixels: np.ndarray, positions: np.ndarray, geometry: FrameGeometry, field: BiasField
) -> np.ndarray:
    """Return the corrected values of (C, n) `pixels` at (3, n) frame `positions`."""
    shifts = np.array([interpolate_at_positions(grid, positions, geometry) for grid in field.shift])
    pivot = field.pivot[:, None]
    gains = np.maximum(1 + field.slope[:, None] * shifts, MIN_GAIN)
    return pivot + (pixels - pivot - shifts) / gains


def correct_grid_sample(sample: FrameSample, fit: FrameFit, blurred: bool = False) -> np.ndarray:
    """Return the corrected (C, z, y, x) values of `sample.grid`, with NaN where excluded."""
    values = sample.grid.blurred_values if blurred else sample.grid.values
    if fit.padding is not None:
        values = np.where((sample.grid.values == fit.padding).all(0), np.nan, values)
    if fit.field is None:
        return values
    coordinates = compute_grid_coordinates(sample.grid.layout, sample.geometry)
    return remove_bias_field(values, fit.field.model_copy(update={"gain": None}), coordinates)
