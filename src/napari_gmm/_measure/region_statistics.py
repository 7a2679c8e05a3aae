"""The size, position and bounding box of each region, in a form that merges across tiles."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_gmm._core.kernel import kernel
from napari_gmm._core.tile import Box, Index
from napari_gmm._measure.runs import Runs

# Columns of `RegionStatistics.sums`.
_PIXEL_COUNT_COLUMN = 0
_BORDER_COLUMN = 1  # number of pixel runs that touch the frame's border
_Z_COLUMN = 2
_Y_COLUMN = 3
_X_COLUMN = 4
_SUM_COLUMN_COUNT = 5

# Columns of `RegionStatistics.minima`.
_FIRST_INDEX_COLUMN = 0  # raster index in the frame of the region's first pixel
_START_COLUMN = 1  # to 3: the (Z, Y, X) start of the bounding box
_NEGATED_STOP_COLUMN = 4  # to 6
_MINIMUM_COLUMN_COUNT = 7

_MAX_INDEX = np.iinfo(np.int64).max


@dataclass(frozen=True)
class RegionStatistics:
    """Geometric sums and minima, with one row per region."""

    minima: np.ndarray
    sums: np.ndarray

    def __len__(self) -> int:
        return len(self.sums)

    @property
    def first_indices(self) -> np.ndarray:
        return self.minima[:, _FIRST_INDEX_COLUMN]

    @property
    def pixel_counts(self) -> np.ndarray:
        return self.sums[:, _PIXEL_COUNT_COLUMN].astype(np.int64)

    @property
    def touches_border(self) -> np.ndarray:
        return self.sums[:, _BORDER_COLUMN] > 0

    @property
    def centroids(self) -> np.ndarray:
        """The mean (z, y, x) pixel coordinates, with shape (regions, 3)."""
        return self.sums[:, _Z_COLUMN:] / self.sums[:, [_PIXEL_COUNT_COLUMN]]

    def get_bounding_box(self, row: int) -> Box:
        start = self.minima[row, _START_COLUMN:_NEGATED_STOP_COLUMN]
        stop = -self.minima[row, _NEGATED_STOP_COLUMN:]
        return Box(tuple(start.tolist()), tuple(stop.tolist()))

    def select_rows(self, rows: np.ndarray) -> RegionStatistics:
        return RegionStatistics(self.minima[rows], self.sums[rows])

    def merge_rows(self, group_indices: np.ndarray, group_count: int) -> RegionStatistics:
        """Return statistics whose row g combines all rows with `group_indices == g`."""
        merged = _create_empty_statistics(group_count)
        np.minimum.at(merged.minima, group_indices, self.minima)
        np.add.at(merged.sums, group_indices, self.sums)
        return merged


def _create_empty_statistics(region_count: int) -> RegionStatistics:
    return RegionStatistics(
        np.full((region_count, _MINIMUM_COLUMN_COUNT), _MAX_INDEX),
        np.zeros((region_count, _SUM_COLUMN_COUNT)),
    )


def concatenate_statistics(parts: Sequence[RegionStatistics]) -> RegionStatistics:
    return RegionStatistics(
        np.vstack([part.minima for part in parts]), np.vstack([part.sums for part in parts])
    )


def compute_region_statistics(
    runs: Runs, tile_start: Index, frame_shape: Index
) -> RegionStatistics:
    """Return the statistics of each of `runs.labels`, for a tile at `tile_start`."""
    statistics = _create_empty_statistics(len(runs.labels))
    geometry = np.array([runs.shape, tile_start, frame_shape])
    _accumulate_geometry(
        runs.starts, runs.stops, runs.rows, geometry, statistics.minima, statistics.sums
    )
    return statistics


@kernel
def _accumulate_geometry(
    starts: np.ndarray,
    stops: np.ndarray,
    rows: np.ndarray,
    geometry: np.ndarray,
    minima: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add each run. The rows of `geometry` are the tile shape, tile start and frame shape."""
    depth = geometry[2, 0]
    height = geometry[2, 1]
    width = geometry[2, 2]
    for run in range(len(starts)):
        row = rows[run]
        length = stops[run] - starts[run]
        line = starts[run] // geometry[0, 2]
        plane = line // geometry[0, 1]
        z = geometry[1, 0] + plane
        y = geometry[1, 1] + line - plane * geometry[0, 1]
        x = geometry[1, 2] + starts[run] - line * geometry[0, 2]
        is_border_plane = depth > 1 and (z == 0 or z == depth - 1)
        touches_border = is_border_plane or y == 0 or y == height - 1
        sums[row, _PIXEL_COUNT_COLUMN] += length
        sums[row, _BORDER_COLUMN] += touches_border or x == 0 or x + length == width
        sums[row, _Z_COLUMN] += z * length
        sums[row, _Y_COLUMN] += y * length
        sums[row, _X_COLUMN] += (x + (length - 1) / 2) * length
        values = ((z * height + y) * width + x, z, y, x, -z - 1, -y - 1, -x - length)
        for column in range(_MINIMUM_COLUMN_COUNT):
            minima[row, column] = min(minima[row, column], values[column])
