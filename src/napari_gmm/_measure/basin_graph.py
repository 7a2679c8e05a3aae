"""The region adjacency graph of watershed basins, with statistics that add up under merging."""

from typing import NamedTuple

import numpy as np
from numba import int64
from numba.typed import Dict

from napari_gmm._core.kernel import kernel
from napari_gmm._measure.basins import PixelFeatures

# Columns of both regions and boundaries. All but MAX_DISTANCE are sums. SIZE is the pixel count
# of a region and the area of a boundary.
MAX_DISTANCE = 0
SIZE = 1
DISTANCE = 2
LAPLACIAN = 3
# The last column of boundaries.
GRADIENT = 4
# Further columns of regions.
ABSOLUTE_LAPLACIAN = 4
FIRST_MOMENTS = 5  # z, y, x
SECOND_MOMENTS = 8  # zz, yy, xx, zy, yx, xz

_BOUNDARY_COLUMN_COUNT = 5
_REGION_COLUMN_COUNT = 14
_CACHE_SIZE = 2**12
_DIAGONAL_CONTACT_AREA = 1e-3  # links basins that share no pixel face


class BasinGraph(NamedTuple):
    """Row n of `regions` is basin n + 1. Row k of `boundaries` joins the regions `pairs[k]`."""

    regions: np.ndarray
    pairs: np.ndarray
    boundaries: np.ndarray


def build_basin_graph(
    basins: np.ndarray, features: PixelFeatures, spacing: tuple[float, ...], origin: tuple[int, ...]
) -> BasinGraph:
    """Return the graph of `basins`, whose first pixel has the frame coordinates `origin`.

    Moments use frame coordinates, so that their rounding does not depend on the window.
    """
    regions = np.zeros((basins.max(initial=0), _REGION_COLUMN_COUNT))
    _accumulate_regions(basins, features, np.array(origin, float), regions)
    # The neighbors that follow a pixel in raster order, with the three face neighbors first.
    offsets = (np.argwhere(np.ones((3, 3, 3))) - 1)[14:]
    offsets = offsets[np.argsort(abs(offsets).sum(1), kind="stable")]
    areas = np.full(len(offsets), _DIAGONAL_CONTACT_AREA)
    areas[:3] = offsets[:3] @ np.reciprocal(spacing, dtype=float)
    is_used = (abs(offsets) < basins.shape).all(1)
    pairs, boundaries = _accumulate_boundaries(
        basins,
        features,
        offsets[is_used],
        areas[is_used],
        int(is_used[:3].sum()),
        max(spacing) + 1e-3,
    )
    return BasinGraph(regions, pairs, boundaries)


@kernel
def merge_rows(statistics: np.ndarray, target: int, source: int) -> None:
    """Add the row `source` of region or boundary `statistics` to the row `target`."""
    statistics[target, MAX_DISTANCE] = max(
        statistics[target, MAX_DISTANCE], statistics[source, MAX_DISTANCE]
    )
    for column in range(SIZE, statistics.shape[1]):
        statistics[target, column] += statistics[source, column]


@kernel
def _accumulate_regions(
    basins: np.ndarray, features: PixelFeatures, origin: np.ndarray, regions: np.ndarray
) -> None:
    """Add each run of one basin along X to its row. A run's moments have a closed form."""
    depth, height, width = basins.shape
    distance, _, laplacian = features
    for z in range(depth):
        for y in range(height):
            stop = 0
            while stop < width:
                start = stop
                basin = basins[z, y, start]
                while stop < width and basins[z, y, stop] == basin:
                    stop += 1
                if basin == 0:
                    continue
                max_distance = regions[basin - 1, MAX_DISTANCE]
                distance_sum = laplacian_sum = absolute_laplacian_sum = 0.0
                for x in range(start, stop):
                    max_distance = max(max_distance, distance[z, y, x])
                    distance_sum += distance[z, y, x]
                    laplacian_sum += laplacian[z, y, x]
                    absolute_laplacian_sum += abs(laplacian[z, y, x])
                row = basin - 1
                length = stop - start
                regions[row, MAX_DISTANCE] = max_distance
                regions[row, SIZE] += length
                regions[row, DISTANCE] += distance_sum
                regions[row, LAPLACIAN] += laplacian_sum
                regions[row, ABSOLUTE_LAPLACIAN] += absolute_laplacian_sum
                center = (z + origin[0], y + origin[1], (start + stop - 1) / 2 + origin[2])
                for axis in range(3):
                    moment = length * center[axis]
                    regions[row, FIRST_MOMENTS + axis] += moment
                    regions[row, SECOND_MOMENTS + axis] += moment * center[axis]
                    regions[row, SECOND_MOMENTS + 3 + axis] += moment * center[(axis + 1) % 3]
                regions[row, SECOND_MOMENTS + 2] += length * (length**2 - 1) / 12


@kernel
def _accumulate_boundaries(
    basins: np.ndarray,
    features: PixelFeatures,
    offsets: np.ndarray,
    areas: np.ndarray,
    face_count: int,
    max_outline_distance: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of adjacent regions, in raster order of first contact, and their statistics.

    The diagonal `offsets`, from index `face_count`, are visited only within `max_outline_distance`
    of the background. Elsewhere a path through pixel faces connects such neighbors.
    """
    depth, height, width = basins.shape
    distance, gradient_magnitude, laplacian = features
    row_by_key = Dict.empty(int64, int64)
    cached_rows = np.zeros(_CACHE_SIZE, np.int64)  # direct-mapped; saves most dictionary lookups
    pairs = np.zeros((64, 2), np.int64)
    boundaries = np.zeros((64, _BOUNDARY_COLUMN_COUNT))
    for z in range(depth):
        for y in range(height):
            while len(pairs) < len(row_by_key) + len(offsets) * width:
                pairs = np.concatenate((pairs, pairs))
                boundaries = np.concatenate((boundaries, np.zeros_like(boundaries)))
            for x in range(width):
                pixel = (z, y, x)
                basin = basins[pixel]
                if basin == 0:
                    continue
                is_interior = distance[pixel] > max_outline_distance
                for index in range(face_count if is_interior else len(offsets)):
                    other = (z + offsets[index, 0], y + offsets[index, 1], x + offsets[index, 2])
                    if not (other[0] < depth and 0 <= other[1] < height and 0 <= other[2] < width):
                        continue
                    other_basin = basins[other]
                    if other_basin == 0 or other_basin == basin:
                        continue
                    first = np.int64(min(basin, other_basin) - 1)
                    second = np.int64(max(basin, other_basin) - 1)
                    slot = (first * 31 + second) & (_CACHE_SIZE - 1)
                    row = cached_rows[slot]
                    if pairs[row, 0] != first or pairs[row, 1] != second:
                        row = row_by_key.setdefault(first << 32 | second, len(row_by_key))
                        cached_rows[slot] = row
                        pairs[row, 0] = first
                        pairs[row, 1] = second
                    area = areas[index]
                    midpoint_distance = (distance[pixel] + distance[other]) / 2
                    boundaries[row, MAX_DISTANCE] = max(
                        boundaries[row, MAX_DISTANCE], midpoint_distance
                    )
                    boundaries[row, SIZE] += area
                    boundaries[row, DISTANCE] += area * midpoint_distance
                    boundaries[row, GRADIENT] += (
                        area * (gradient_magnitude[pixel] + gradient_magnitude[other]) / 2
                    )
                    boundaries[row, LAPLACIAN] += area * (laplacian[pixel] + laplacian[other]) / 2
    return pairs[: len(row_by_key)].copy(), boundaries[: len(row_by_key)].copy()
