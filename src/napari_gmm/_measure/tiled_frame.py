"""Labels a frame that is too large for memory, using the output array as working storage.

`dask_image.ndmeasure.label` is not used. Its numbering depends on the chunks, whereas these labels
are in raster order for any tiling. Its final relabeling also depends on every labeled chunk, so
the scheduler holds the whole frame; here memory is bounded by a few tiles and their overlaps.
"""

from collections.abc import Callable, Sequence
from math import prod
from threading import Lock
from typing import Any

import numpy as np

from napari_gmm._core.tile import Box
from napari_gmm._execution.block_grid import Block
from napari_gmm._execution.scheduler import ExecutionContext
from napari_gmm._inputs.axes import Axes
from napari_gmm._measure.components import (
    ObjectFilter,
    label_background,
    label_foreground,
    relabel_components,
)
from napari_gmm._measure.region_statistics import (
    RegionStatistics,
    compute_region_statistics,
    concatenate_statistics,
)
from napari_gmm._measure.runs import Runs
from napari_gmm._measure.stitch import TileStitcher, add_tile_overlap
lazy from napari_gmm._measure.split_window import FrameSplitter

_BYTES_PER_PIXEL = 40  # working memory of labeling a tile


class TiledFrame:
    """One frame of `target`. Write the class mask with `write_region`, then label it in place."""

    def __init__(
        self,
        target: Any,
        axes: Axes,
        tiles: Sequence[Block],
        context: ExecutionContext,
        report_progress: Callable[[], None],
    ) -> None:
        self._target = target
        self._axes = axes
        self._context = context
        self._report_progress = report_progress
        self._frame_index = tiles[0].frame
        self._tiles = [tile.box for tile in tiles]
        self._frame_box = Box((0, 0, 0), axes.space_shape)
        self._lock = Lock()  # one task may read a halo while another tile is written

    def read_region(self, box: Box) -> np.ndarray:
        with self._lock:
            return self._axes.to_frame(self._target[self._axes.get_slices(self._frame_index, box)])

    def write_region(self, box: Box, values: np.ndarray) -> None:
        with self._lock:
            self._target[self._axes.get_slices(self._frame_index, box)] = self._axes.from_frame(
                values
            )

    def fill_holes(self) -> None:
        """Add to the mask every background component that does not touch the frame's border."""
        # Safe in place: a tile's overlap lies in later tiles, which still hold the mask.
        background, rows_by_tile = self._label_tiles(
            lambda box: label_background(self._read_mask(box))
        )
        self._relabel_tiles(rows_by_tile, ~background.touches_border, zero_label=1)

    def label_objects(
        self,
        split: bool,
        read_intensity: Callable[[Box], np.ndarray] | None,
        object_filter: ObjectFilter,
        label_offset: int,
    ) -> RegionStatistics:
        """Replace the mask with labels from `label_offset + 1`, and return their statistics."""
        label_region: Callable[[Box], np.ndarray] = self._label_connected
        if split:
            label_region = FrameSplitter(
                self._read_mask, read_intensity, self._frame_box, self._axes.relative_spacing
            ).label_region
        statistics, rows_by_tile = self._label_tiles(label_region)
        rows = object_filter.select_components(statistics)
        label_map = np.zeros(len(statistics), np.uint32)
        label_map[rows] = label_offset + 1 + np.arange(len(rows))
        self._relabel_tiles(rows_by_tile, label_map, zero_label=0)
        return statistics.select_rows(rows)

    def filter_instances(self, object_filter: ObjectFilter) -> tuple[np.ndarray, RegionStatistics]:
        """Erase the instances that are not objects. Return the others' labels and statistics."""
        parts: list[tuple[np.ndarray, RegionStatistics]] = []

        def measure_tile(tile: Box, _: ExecutionContext) -> tuple[np.ndarray, RegionStatistics]:
            runs = Runs.from_labels(self.read_region(tile))
            return runs.labels, compute_region_statistics(runs, tile.start, self._frame_box.shape)

        self._run_tasks(measure_tile, self._tiles, lambda *part: parts.append(part))
        tile_labels, tile_statistics = zip(*parts, strict=True)
        labels, merged_rows = np.unique(np.concatenate(tile_labels), return_inverse=True)
        statistics = concatenate_statistics(tile_statistics).merge_rows(merged_rows, len(labels))
        rows = object_filter.select_rows(statistics)
        is_object = np.zeros(len(labels), bool)
        is_object[rows] = True
        for tile, present_labels in zip(self._tiles, tile_labels, strict=True):
            self._context.check_cancelled()
            kept_rows = np.flatnonzero(is_object[np.searchsorted(labels, present_labels)])
            if len(kept_rows) < len(present_labels):
                runs = Runs.from_labels(self.read_region(tile))
                runs = runs.select_regions(kept_rows, present_labels[kept_rows])
                self.write_region(tile, runs.decode_labels())
            self._report_progress()
        return labels[rows], statistics.select_rows(rows)

    def _read_mask(self, box: Box) -> np.ndarray:
        return self.read_region(box) > 0

    def _label_connected(self, box: Box) -> np.ndarray:
        return label_foreground(self._read_mask(box))

    def _label_tiles(
        self, label_region: Callable[[Box], np.ndarray]
    ) -> tuple[RegionStatistics, list[np.ndarray]]:
        """Write tile-local component labels, and return `TileStitcher.merge_components()`."""
        stitcher = TileStitcher()

        def label_tile(tile: Box, _: ExecutionContext) -> tuple[Box, np.ndarray, RegionStatistics]:
            components = label_region(add_tile_overlap(tile, self._frame_box))
            runs = Runs.from_labels(components[tile.get_slices(tile)], int(components.max()))
            statistics = compute_region_statistics(runs, tile.start, self._frame_box.shape)
            return tile, components, statistics

        def store_tile(tile: Box, components: np.ndarray, statistics: RegionStatistics) -> None:
            stitcher.add_tile(tile, components, statistics)
            self.write_region(tile, components[tile.get_slices(tile)])

        self._run_tasks(label_tile, self._tiles, store_tile)
        return stitcher.merge_components()

    def _relabel_tiles(
        self, rows_by_tile: list[np.ndarray], label_map: np.ndarray, zero_label: int
    ) -> None:
        """Replace each tile-local label with the `label_map` entry of its merged row."""

        def relabel_tile(tile_index: int, _: ExecutionContext) -> tuple[Box, np.ndarray]:
            tile = self._tiles[tile_index]
            tile_label_map = label_map[rows_by_tile[tile_index]]
            return tile, relabel_components(self.read_region(tile), tile_label_map, zero_label)

        self._run_tasks(relabel_tile, range(len(rows_by_tile)), self.write_region)

    def _run_tasks(
        self,
        task: Callable[[Any, ExecutionContext], Any],
        items: Sequence[Any],
        store_result: Callable[..., None],
    ) -> None:
        """Run `task` on `items` in parallel, and unpack each result in order to `store_result`."""

        def handle_result(arguments: tuple[Any, ...]) -> None:
            store_result(*arguments)
            self._report_progress()

        pixel_count = prod(self._tiles[0].shape)
        self._context.run_tasks(
            task,
            items,
            handle_result,
            item_count=len(items),
            working_bytes=_BYTES_PER_PIXEL * pixel_count,
            result_bytes=np.dtype(np.uint32).itemsize * pixel_count,
        )
