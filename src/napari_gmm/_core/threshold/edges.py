"""Selective sampling: finds the pixels on both sides of edges. docs/threshold.md lists the steps.

The input is an interleaved array: float32 (Z, Y, X, N) for N images, so that loops vectorize for
any image size. Excluded pixels are NaN. Each axis longer than 1 has a NaN border, so that every
neighbour is at a fixed offset in the flattened array.
"""

from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from napari_gmm._core.kernel import kernel_helper, leaf_kernel

MAX_RUN_LENGTH = 8
MIN_GRADIENT_RATIO = 2.0  # an edge's gradient magnitude must exceed this multiple of L0
ROUNDING_TOLERANCE = np.float32(2e-6)  # normalized values that differ by less are equal
_END_SLOPE_FRACTION = 0.3  # an edge ends where its slope falls to this fraction of the central
_MIN_AXIS_LENGTH = 7  # shorter axes consist of border pixels, and are not scanned


class NeighborOffsets(NamedTuple):
    """Index offsets in a flattened interleaved array."""

    strides: np.ndarray  # of each scanned axis
    spacing: np.ndarray  # of each scanned axis
    neighbors: np.ndarray  # the ascending offsets of the 2, 8 or 26 neighbours
    cross_section: int  # pixels perpendicular to the longest axis: the size of a bisecting edge


class Edges(NamedTuple):
    """E edges, each along one axis."""

    ends: np.ndarray  # (2, E) the flat indices of the dark ends, then of the bright ends
    run_sums: np.ndarray  # (2, E) the summed Laplacian at each end
    gradients: np.ndarray  # (scanned axes, E) the gradient at the centre


def interleave_images(images: np.ndarray) -> np.ndarray:
    """Return (N, Z, Y, X) `images` as an interleaved array with a NaN border."""
    shape = [size + 2 * (size > 1) for size in images.shape[1:]]
    interleaved = np.full((*shape, len(images)), np.nan, np.float32)
    strip_nan_border(interleaved)[:] = images.transpose(1, 2, 3, 0)
    return interleaved


def strip_nan_border(interleaved: np.ndarray) -> np.ndarray:
    """Return a view of an interleaved array without its border."""
    slices = tuple(slice(1, -1) if size > 1 else slice(None) for size in interleaved.shape[:3])
    return interleaved[slices]


@lru_cache(maxsize=64)
def compute_neighbor_offsets(shape: tuple[int, ...], spacing: tuple[float, ...]) -> NeighborOffsets:
    """Return the offsets for an interleaved array of `shape`."""
    axes = [axis for axis in range(3) if shape[axis] > 1]
    strides = np.array([prod(shape[axis + 1 :]) for axis in axes], np.intp)
    directions = product((-1, 0, 1), repeat=len(axes))
    neighbors = [strides @ direction for direction in directions if any(direction)]
    sizes = np.array([shape[axis] - 2 for axis in axes])
    is_scanned = sizes >= min(_MIN_AXIS_LENGTH, sizes.max())
    return NeighborOffsets(
        strides=strides[is_scanned],
        spacing=np.array(spacing, np.float32)[axes][is_scanned],
        neighbors=np.array(neighbors, np.intp),
        cross_section=int(sizes.prod() // sizes.max()),
    )


@kernel_helper
def _zero_if_negligible(difference: np.float32) -> np.float32:
    """Return 0 for a rounding error or NaN, so a missing neighbour takes the pixel's value."""
    return difference if abs(difference) > ROUNDING_TOLERANCE else np.float32(0)


@leaf_kernel
def _add_second_differences(values: np.ndarray, stride: int, scale: float, out: np.ndarray) -> None:
    center = values[stride:]
    after = values[2 * stride :]
    target = out[stride:]
    for i in range(len(after)):
        backward = _zero_if_negligible(values[i] - center[i])
        forward = _zero_if_negligible(after[i] - center[i])
        target[i] = _zero_if_negligible(target[i] + np.float32(scale) * (backward + forward))


def compute_laplacian(values: np.ndarray, strides: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Step 1: return the 5-point Laplacian (7-point in 3D) of a flattened interleaved array."""
    out = np.zeros_like(values)
    for stride, axis_spacing in zip(strides.tolist(), spacing.tolist(), strict=True):
        _add_second_differences(values, stride, 1 / axis_spacing**2, out)
    return out


@leaf_kernel
def _merge_runs(
    values: np.ndarray,
    laplacian: np.ndarray,
    centers: np.ndarray,
    axes: np.ndarray,
    offsets: NeighborOffsets,
    end_slope_fraction: float,
    out: Edges,
) -> None:
    """Step 2: fill `out` with the edges that lie after the pixels `centers` along `axes`."""
    for edge in range(len(centers)):
        first = centers[edge]
        second = first + offsets.strides[axes[edge]]
        slope = values[second] - values[first]
        for axis in range(len(offsets.strides)):
            stride = offsets.strides[axis]
            difference = _zero_if_negligible(values[first + stride] - values[first - stride])
            difference += _zero_if_negligible(values[second + stride] - values[second - stride])
            derivative = slope if axis == axes[edge] else difference / 4
            out.gradients[axis, edge] = derivative / offsets.spacing[axis]
        min_slope = end_slope_fraction * abs(slope) + ROUNDING_TOLERANCE
        for side in range(2):
            sign = 1 - 2 * side
            index = first if sign * slope > 0 else second
            stride = 2 * index - first - second
            run_sum = laplacian[index]
            for _ in range(MAX_RUN_LENGTH):
                is_monotonic = sign * (values[index] - values[index + stride]) > min_slope
                if not (is_monotonic and sign * laplacian[index + stride] >= 0):
                    break
                index += stride
                run_sum += laplacian[index]
            out.ends[side, edge] = index
            out.run_sums[side, edge] = run_sum * offsets.spacing[axes[edge]]


def find_edges(
    values: np.ndarray,
    mask: np.ndarray,
    offsets: NeighborOffsets,
    published: bool,
    min_gradient: float = 0.0,
) -> Edges:
    """Steps 1 and 2: return the edges of flat `values` whose centres are in `mask`.

    An edge is skipped unless its gradient along the scanned axis exceeds `min_gradient`.
    """
    laplacian = compute_laplacian(values, offsets.strides, offsets.spacing)
    is_convex = laplacian > 0
    is_concave = laplacian < 0
    centers_by_axis = []
    for stride, spacing in zip(offsets.strides, offsets.spacing, strict=True):
        min_slope = np.float32(min_gradient * spacing + ROUNDING_TOLERANCE)
        slopes = values[stride:] - values[:-stride]
        is_rising = (slopes > min_slope) & (is_convex[:-stride] > is_convex[stride:])
        is_falling = (slopes < -min_slope) & (is_concave[:-stride] > is_concave[stride:])
        centers_by_axis.append(np.flatnonzero((is_rising | is_falling) & mask[:-stride]))
    centers = np.concatenate(centers_by_axis)
    axes = np.repeat(np.arange(len(centers_by_axis)), list(map(len, centers_by_axis)))
    edges = Edges(
        ends=np.empty((2, len(centers)), np.intp),
        run_sums=np.empty((2, len(centers))),
        gradients=np.empty((len(offsets.strides), len(centers))),
    )
    end_slope_fraction = 0.0 if published else _END_SLOPE_FRACTION
    _merge_runs(values, laplacian, centers, axes, offsets, end_slope_fraction, edges)
    return edges


def select_edge_ends(
    edges: Edges, offsets: NeighborOffsets, strength: float, published: bool
) -> np.ndarray:
    """Steps 3 and 4 with L0 = `strength`: return a (2, E) mask of the sampled edge ends."""
    is_edge = (edges.run_sums[0] > 0) & (edges.run_sums[1] < 0)
    if not published:
        is_edge &= np.square(edges.gradients).sum(0) > (MIN_GRADIENT_RATIO * strength) ** 2
    is_selected = is_edge & (np.abs(edges.run_sums) > strength + ROUNDING_TOLERANCE)
    max_offset = offsets.neighbors[-1]
    size = edges.ends.max(initial=0) + 1
    is_strong = np.zeros(size + 2 * max_offset, np.uint8)
    is_strong[edges.ends[is_selected] + max_offset] = 1
    neighbor_counts = np.zeros(size, np.uint8)
    for offset in offsets.neighbors:
        neighbor_counts += is_strong[max_offset + offset :][:size]
    min_neighbor_count = min(2, offsets.cross_section // 2)  # a thin frame has fewer neighbours
    return is_selected & (neighbor_counts[edges.ends] >= min_neighbor_count)
