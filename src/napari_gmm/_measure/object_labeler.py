"""Labels the objects of each frame, and passes them to a `FrameMeasurer`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count, groupby
from math import prod
from typing import Any, cast

import numpy as np

from napari_gmm._core.tile import Box, Index
from napari_gmm._execution.block_grid import Block, BlockGrid
from napari_gmm._execution.block_processor import Arrays
from napari_gmm._execution.image_stream import read_raw_pixels
from napari_gmm._execution.scheduler import ProgressCallback
from napari_gmm._execution.stream import StreamOptions
from napari_gmm._measure.components import ObjectFilter, fill_holes
from napari_gmm._measure.frame_measurer import BlockMeasurements, FrameMeasurements, FrameMeasurer
from napari_gmm._measure.label_array import LabelArray
from napari_gmm._measure.region_statistics import compute_region_statistics
from napari_gmm._measure.runs import Runs
lazy from napari_gmm._measure.split import split_objects
lazy from napari_gmm._measure.tiled_frame import TiledFrame

BYTES_PER_PIXEL = 40  # working memory of labeling and measuring a block


@dataclass(frozen=True)
class ObjectDefinition:
    """How a label image becomes objects."""

    labels: LabelArray | None  # None for the labels of the run
    has_instances: bool  # whether each value is an object; the next three fields are then unused
    classes: tuple[int, ...]  # empty for every non-zero value
    fill_holes: bool
    split: bool
    filter: ObjectFilter


class ObjectLabeler:
    """Writes object labels. Afterwards `frames` has the measurements of each frame.

    `stream` is `Result.run_stream`, or its equivalent for an image without a fit.
    """

    def __init__(
        self,
        stream: Callable[[StreamOptions], None],
        definition: ObjectDefinition,
        measurer: FrameMeasurer,
    ) -> None:
        self._run_stream = stream
        self._definition = definition
        self._measurer = measurer
        self._inputs = measurer.inputs
        self._axes = measurer.inputs.axes
        self._class_outputs = ("labels",) if definition.labels is None else ()
        self._label_offset = 0
        self.frames: list[FrameMeasurements] = []

    def write_labels(
        self, target: Any, tile_grid: BlockGrid, progress: ProgressCallback | None
    ) -> None:
        """Write the labels to the zeroed `target`. Frames of several blocks use `tile_grid`."""
        grid = self._inputs.grid
        if grid.tiles_per_frame == 1:
            options = StreamOptions(
                (*self._class_outputs, *self._measurer.images.outputs),
                partial(self._write_frame, target),
                transform=self._label_frame,
                transform_bytes=BYTES_PER_PIXEL * prod(self._axes.space_shape),
                progress=progress,
            )
            self._stream_blocks(options)
            return
        tile_pass_count = 4 if self._definition.fill_holes else 2
        step_count = 2 * len(grid) + tile_pass_count * len(tile_grid)
        completed_steps = count(1)

        def report_progress() -> None:
            if progress is not None:
                progress(next(completed_steps), step_count)

        for frame_index, blocks in groupby(grid, lambda block: block.frame):
            tiles = tile_grid.get_frame_blocks(frame_index)
            frame = TiledFrame(target, self._axes, tiles, self._measurer.context, report_progress)
            self._label_tiled_frame(list(blocks), frame, report_progress)

    def _read_foreground(self, block: Block, arrays: Arrays) -> np.ndarray:
        """Return the (Z, Y, X) instance labels, or else the mask of the selected classes."""
        definition = self._definition
        if definition.labels is None:
            labels = self._axes.to_frame(arrays["labels"])
        elif definition.has_instances:
            return definition.labels.read_instances(block)
        else:
            labels = self._axes.to_frame(definition.labels.read_block(block))
        if not definition.classes:
            return labels != 0
        mask = labels == definition.classes[0]
        for label in definition.classes[1:]:
            mask |= labels == label
        return mask

    def _find_regions(self, block: Block, arrays: Arrays) -> Runs:
        foreground = self._read_foreground(block, arrays)
        if self._definition.has_instances:
            return Runs.from_labels(foreground)
        mask = fill_holes(foreground) if self._definition.fill_holes else foreground
        if not self._definition.split:
            return Runs.from_mask(mask)
        images = self._measurer.images
        intensity = None
        if images.outputs:
            intensity = _average_channels(images.get_output_channels(arrays, "image64"))
        return Runs.from_labels(split_objects(mask, self._axes.relative_spacing, intensity))

    def _label_frame(self, block: Block, arrays: Arrays) -> tuple[Runs, FrameMeasurements]:
        """Label and measure a frame of one block. Components are numbered from 1."""
        runs = self._find_regions(block, arrays)
        statistics = compute_region_statistics(runs, (0, 0, 0), runs.shape)
        if self._definition.has_instances:
            rows = self._definition.filter.select_rows(statistics)
            runs = runs.select_regions(rows, runs.labels[rows])
        else:
            rows = self._definition.filter.select_components(statistics)
            runs = runs.select_regions(rows, np.arange(1, len(rows) + 1))
        decode_labels = cache(runs.decode_labels)  # the default columns need only the runs

        def read_labels(box: Box) -> np.ndarray:
            return decode_labels()[box.get_slices(block.box)]

        measurements = [self._measurer.measure_block(block, arrays, runs, read_labels)]
        return runs, self._measurer.merge_blocks(
            measurements, runs.labels, statistics.select_rows(rows), read_labels
        )

    def _write_frame(
        self, target: Any, block: Block, labeled_frame: tuple[Runs, FrameMeasurements]
    ) -> None:
        runs, measurements = labeled_frame
        view = self._axes.to_frame(target[block.slices]) if isinstance(target, np.ndarray) else None
        if view is not None and view.flags.c_contiguous:
            runs.decode_labels(self._label_offset, out=view)
        else:
            target[block.slices] = self._axes.from_frame(runs.decode_labels(self._label_offset))
        self._append_frame(measurements._replace(labels=runs.labels + self._label_offset))

    def _append_frame(self, measurements: FrameMeasurements) -> None:
        self.frames.append(measurements)
        if not self._definition.has_instances:
            self._label_offset += len(measurements.labels)

    def _read_split_intensity(self, frame: Index, box: Box) -> np.ndarray:
        return _average_channels(read_raw_pixels(self._inputs, frame, box))

    def _label_tiled_frame(
        self, blocks: list[Block], frame: TiledFrame, report_progress: Callable[[], None]
    ) -> None:
        definition = self._definition
        measurer = self._measurer
        block_measurements: list[BlockMeasurements] = []

        def write_foreground(block: Block, arrays: Arrays) -> None:
            frame.write_region(block.box, self._read_foreground(block, arrays))
            report_progress()

        def measure_block(block: Block, arrays: Arrays) -> BlockMeasurements:
            runs = Runs.from_labels(frame.read_region(block.box))
            return measurer.measure_block(block, arrays, runs, frame.read_region)

        def append_block(block: Block, measurements: Any) -> None:
            block_measurements.append(cast(BlockMeasurements, measurements))
            report_progress()

        self._stream_blocks(StreamOptions(self._class_outputs, write_foreground, blocks=blocks))
        if definition.has_instances:
            labels, statistics = frame.filter_instances(definition.filter)
        else:
            if definition.fill_holes:
                frame.fill_holes()
            read_intensity = None
            if measurer.images.outputs:
                read_intensity = partial(self._read_split_intensity, blocks[0].frame)
            statistics = frame.label_objects(
                definition.split, read_intensity, definition.filter, self._label_offset
            )
            labels = self._label_offset + np.arange(1, len(statistics) + 1)
        options = StreamOptions(
            tuple(measurer.images.outputs),
            append_block,
            transform=measure_block,
            transform_bytes=BYTES_PER_PIXEL * prod(blocks[0].box.shape),
            blocks=blocks,
        )
        self._stream_blocks(options)
        self._append_frame(
            measurer.merge_blocks(block_measurements, labels, statistics, frame.read_region)
        )

    def _stream_blocks(self, options: StreamOptions) -> None:
        self._run_stream(replace(options, cancel=self._measurer.context.cancel))


def _average_channels(channels: np.ndarray) -> np.ndarray:
    """Return the float32 mean of (C, Z, Y, X), summed in one order for any memory layout."""
    with np.errstate(over="ignore", invalid="ignore"):
        total = channels[0].astype(np.float32)
        for channel in channels[1:]:
            total += channel
    total /= len(channels)
    return total
