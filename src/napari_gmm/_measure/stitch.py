"""Merges the connected components of adjacent tiles."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from napari_gmm._core.tile import Box, Index
from napari_gmm._measure.region_statistics import RegionStatistics, concatenate_statistics


def add_tile_overlap(tile: Box, frame_box: Box) -> Box:
    """Extend `tile` by one plane at the end of each axis, so that adjacent tiles overlap.

    Any two adjacent pixels of the frame then lie in a common extended tile.
    """
    return Box(tile.start, tuple(stop + 1 for stop in tile.stop)) & frame_box


class TileStitcher:
    """Takes a frame's tiles in raster order, and stores only the overlaps with future tiles."""

    def __init__(self) -> None:
        self._tile_statistics: list[RegionStatistics] = []
        # Pairs of frame-wide component indices that belong to the same object.
        self._equivalences = [np.empty((2, 0), np.int64)]
        # (axis, start of the next tile) -> (label offset, components in the overlap plane)
        self._pending_overlaps: dict[tuple[int, Index], tuple[int, np.ndarray]] = {}
        self._component_count = 0

    def add_tile(self, tile: Box, components: np.ndarray, statistics: RegionStatistics) -> None:
        """Add the next tile. `components` includes its overlap, and `statistics` excludes it."""
        label_offset = self._component_count
        for axis in range(3):
            if tile.start[axis]:
                previous_offset, previous_plane = self._pending_overlaps.pop((axis, tile.start))
                is_labeled = previous_plane > 0
                current_plane = components.take(0, axis)
                # Each pair is packed in one complex number, so that `unique` sorts a 1D array.
                pairs = np.unique(previous_plane[is_labeled] + 1j * current_plane[is_labeled])
                frame_labels = [pairs.real + previous_offset, pairs.imag + label_offset]
                self._equivalences.append(np.array(frame_labels, np.int64) - 1)
            if components.shape[axis] > tile.shape[axis]:
                next_start = (*tile.start[:axis], tile.stop[axis], *tile.start[axis + 1 :])
                self._pending_overlaps[axis, next_start] = (label_offset, components.take(-1, axis))
        self._tile_statistics.append(statistics)
        self._component_count += len(statistics)

    def merge_components(self) -> tuple[RegionStatistics, list[np.ndarray]]:
        """Return the merged statistics and, per tile, the merged row of each of its components."""
        edges = np.hstack(self._equivalences)
        graph_shape = (self._component_count, self._component_count)
        graph = coo_array((np.ones(edges.shape[1], bool), edges), graph_shape)
        merged_count, merged_rows = connected_components(graph, directed=False)
        merged = concatenate_statistics(self._tile_statistics).merge_rows(merged_rows, merged_count)
        tile_stops = np.cumsum([len(statistics) for statistics in self._tile_statistics])
        return merged, np.split(merged_rows, tile_stops[:-1])
