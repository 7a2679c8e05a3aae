"""Samples a frame at a regular stride. The result does not depend on the tiling."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from napari_gmm._core.kernel import kernel_helper, leaf_kernel
from napari_gmm._core.sampling.scribble_sample import (
    ScribbleSample,
    merge_scribble_samples,
    sample_scribbles,
)
from napari_gmm._core.tile import Box, FrameGeometry, Index, Tile
from napari_gmm._utils.threads import map_in_threads

GRID_POINT_COUNT = 66_000
FEATURE_RADIUS = 2
_BINOMIAL_TAPS = (1 / 16, 4 / 16, 6 / 16, 4 / 16, 1 / 16)
_SUBTILE_PIXELS = 2**20
_MAX_SPARSENESS = 8  # bounds the grid size for a mask that fills little of its bounding box

# The slices of a subtile in its tile, and the `plan` argument of `_gather_features`.
_GatherPlan = tuple[tuple[slice, ...], np.ndarray]


@dataclass(frozen=True)
class GridLayout:
    """Point (i, j, k) has the frame coordinates `first + stride * (i, j, k)`."""

    first: Index
    stride: Index
    shape: Index


@dataclass(frozen=True)
class GridSample:
    """A box of grid points from index `start`.

    `features` is (4, C, z, y, x), with NaN where a point is excluded.
    """

    layout: GridLayout
    start: Index
    features: np.ndarray
    scribbles: ScribbleSample | None = None

    @property
    def values(self) -> np.ndarray:
        """The raw pixel value at each point."""
        return self.features[0]

    @property
    def blurred_values(self) -> np.ndarray:
        """The binomial mean around each point, which approximates a Gaussian blur of sigma 1."""
        return self.features[1]

    @property
    def next_x_values(self) -> np.ndarray:
        """The next pixel along X, for estimating the noise."""
        return self.features[2]

    @property
    def gradient_magnitude(self) -> np.ndarray:
        """The gradient magnitude of the blurred image, per pixel of the finest axis."""
        return self.features[3]


@lru_cache(maxsize=64)
def compute_grid_layout(geometry: FrameGeometry, point_count: int) -> GridLayout:
    """Return a physically near-isotropic grid with about `point_count` points or fewer."""
    sizes = np.array(geometry.region.shape)
    mask_fraction = geometry.pixel_count / max(sizes.prod(dtype=float), 1)
    mask_fraction = max(mask_fraction, 1 / _MAX_SPARSENESS)
    stride = np.ones(3, int)
    while np.ceil(sizes / stride).prod() * mask_fraction > point_count:
        axis = np.argmin(np.where(stride < sizes, (stride + 1) * geometry.spacing, np.inf))
        stride[axis] += 1 + stride[axis] // 32
    shape = -(-sizes // stride)
    first = geometry.region.start + (sizes - 1 - (shape - 1) * stride) // 2
    return GridLayout(tuple(first.tolist()), tuple(stride.tolist()), tuple(shape.tolist()))


@kernel_helper
def _subtract_if_finite(value: float, center: float) -> float:
    difference = np.float64(value) - center
    return difference if abs(difference) < np.inf else np.float64(0)


@kernel_helper
def _filter_across_rows(
    pixels: np.ndarray, z: int, y: int, spacing: np.ndarray, out: np.ndarray
) -> None:
    """Set the three rows of `out` to the Z-Y blur, Z derivative and Y derivative of one row.

    A missing neighbour takes the pixel's value.
    """
    depth, height, width = pixels.shape
    center = pixels[z, y]
    mean = out[0]
    gradient_z = out[1]
    gradient_y = out[2]
    for x in range(width):
        mean[x] = center[x]
        gradient_z[x] = 0.0
        gradient_y[x] = 0.0
    z_side_tap = 0.25 / (spacing[0] * spacing[0]) if depth > 1 else 0.0
    for z1 in range(z - (z > 0), z + 1 + (z + 1 < depth)):
        tap = (1 - 2 * z_side_tap if z1 == z else z_side_tap) / 16
        z_tap = (z1 - z) / (32 * spacing[0])
        y_tap = tap / spacing[1]
        row0 = pixels[z1, y - 2] if y > 1 else center
        row1 = pixels[z1, y - 1] if y > 0 else center
        row2 = pixels[z1, y]
        row3 = pixels[z1, y + 1] if y + 1 < height else center
        row4 = pixels[z1, y + 2] if y + 2 < height else center
        for x in range(width):
            value = np.float64(center[x])
            a = _subtract_if_finite(row0[x], value)
            b = _subtract_if_finite(row1[x], value)
            c = _subtract_if_finite(row2[x], value)
            d = _subtract_if_finite(row3[x], value)
            e = _subtract_if_finite(row4[x], value)
            binomial_sum = (a + e) + 4 * (b + d) + 6 * c
            mean[x] += tap * binomial_sum
            gradient_z[x] += z_tap * binomial_sum
            gradient_y[x] += y_tap * (2 * (e - a) + 4 * (d - b))


@leaf_kernel
def _gather_features(
    pixels: np.ndarray,
    plan: np.ndarray,
    spacing: np.ndarray,
    rows: np.ndarray,
    channel: int,
    out: np.ndarray,
) -> None:
    """Fill `out[:, channel]` for the grid indices from start to stop.

    The rows of `plan` are first, stride, start and stop. Index i is at pixel first + stride * i.
    `rows` is a buffer for `_filter_across_rows`.
    """
    width = pixels.shape[2]
    first = plan[0]
    stride = plan[1]
    x_spacing = spacing[2]
    for i in range(plan[2, 0], plan[3, 0]):
        for j in range(plan[2, 1], plan[3, 1]):
            z = first[0] + i * stride[0]
            y = first[1] + j * stride[1]
            _filter_across_rows(pixels, z, y, spacing, rows)
            row = pixels[z, y]
            features = out[:, channel, i, j]
            x = first[2] + (plan[2, 2] - 1) * stride[2]
            x_stride = stride[2]
            for k in range(np.uintp(plan[2, 2]), np.uintp(plan[3, 2])):
                x += x_stride
                center = rows[0, np.uintp(x)]
                mean = center
                gradient_z = 0.0
                gradient_y = 0.0
                gradient_x = 0.0
                for offset in range(-2, 3):
                    x1 = np.uintp(x + offset if np.uintp(x + offset) < np.uintp(width) else x)
                    difference = rows[0, x1] - center
                    if abs(difference) < np.inf:
                        mean += _BINOMIAL_TAPS[offset + 2] * difference
                        gradient_x += _BINOMIAL_TAPS[offset + 2] * offset * difference
                        gradient_z += _BINOMIAL_TAPS[offset + 2] * rows[1, x1]
                        gradient_y += _BINOMIAL_TAPS[offset + 2] * rows[2, x1]
                gradient_x /= x_spacing
                # The squares are in range for every image that the normalization accepts.
                squares = (
                    gradient_z * gradient_z + gradient_y * gradient_y + gradient_x * gradient_x
                )
                nan_if_excluded = center - center
                next_value = row[np.uintp(x + 1)] if x + 1 < width else np.nan
                features[0, k] = row[np.uintp(x)] + nan_if_excluded
                features[1, k] = mean + nan_if_excluded
                features[2, k] = next_value + nan_if_excluded
                features[3, k] = np.sqrt(squares) + nan_if_excluded


def _count_points_before(corner: Index, layout: GridLayout) -> Index:
    """Return for each axis the number of grid points with a coordinate below that of `corner`."""
    return tuple(
        min(max(-((first - coordinate) // stride), 0), count)
        for coordinate, first, stride, count in zip(
            corner, layout.first, layout.stride, layout.shape, strict=True
        )
    )


def _find_points_in_box(box: Box, layout: GridLayout) -> Box:
    """Return the grid indices of the points that lie in `box`."""
    return Box(_count_points_before(box.start, layout), _count_points_before(box.stop, layout))


@lru_cache(maxsize=16)
def _plan_subtiles(
    box: Box, core: Box, geometry: FrameGeometry, point_count: int
) -> tuple[Box, list[_GatherPlan]]:
    """Return the grid indices in `core`, and a plan for each subtile that contains points."""
    layout = compute_grid_layout(geometry, point_count)
    core_indices = _find_points_in_box(core, layout)
    stride = np.array(layout.stride)
    plans = []
    for subtile in (core & geometry.region).split_into_subtiles(_SUBTILE_PIXELS):
        indices = _find_points_in_box(subtile, layout)
        input_box = subtile.add_halo((FEATURE_RADIUS,) * 3) & box & geometry.region
        if 0 not in indices.shape:
            first = layout.first + stride * core_indices.start - input_box.start
            bounds = np.subtract([indices.start, indices.stop], core_indices.start)
            plans.append((input_box.get_slices(box), np.vstack([first, stride, bounds])))
    return core_indices, plans


def sample_grid(
    tile: Tile, geometry: FrameGeometry, threads: int = 1, point_count: int = GRID_POINT_COUNT
) -> GridSample:
    """Sample the tile's core on a grid that has about `point_count` points in the whole frame."""
    core_indices, plans = _plan_subtiles(tile.box, tile.core, geometry, point_count)
    features = np.empty((4, len(tile.pixels), *core_indices.shape))
    spacing = np.array(geometry.spacing, float)

    def sample_subtile(gather_plan: _GatherPlan) -> None:
        slices, plan = gather_plan
        for channel, pixels in enumerate(tile.iter_channels(slices)):
            rows = np.empty((3, pixels.shape[2]))
            _gather_features(pixels, plan, spacing, rows, channel, features)

    map_in_threads(sample_subtile, plans, threads)
    layout = compute_grid_layout(geometry, point_count)
    return GridSample(layout, core_indices.start, features, sample_scribbles(tile))


def merge_grid_samples(grids: list[GridSample]) -> GridSample:
    """Return one sample over the bounding box of `grids`, with NaN at points that none covers."""
    scribbles = merge_scribble_samples([grid.scribbles for grid in grids if grid.scribbles])
    grids = [grid for grid in grids if grid.values.size] or grids[:1]
    starts = [grid.start for grid in grids]
    stops = [tuple(np.add(grid.start, grid.values.shape[1:]).tolist()) for grid in grids]
    bounding_box = Box(tuple(np.min(starts, 0).tolist()), tuple(np.max(stops, 0).tolist()))
    features = np.full((*grids[0].features.shape[:2], *bounding_box.shape), np.nan)
    for grid, stop in zip(grids, stops, strict=True):
        slices = Box(grid.start, stop).get_trailing_slices(bounding_box)
        np.copyto(features[slices], grid.features, where=~np.isnan(grid.features))
    return GridSample(grids[0].layout, bounding_box.start, features, scribbles)
