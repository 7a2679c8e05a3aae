"""Streams the pixels of an image without a fit, to measure labels that come from elsewhere."""

from math import prod
from typing import Any

import numpy as np

from napari_gmm._core.tile import Box, Index
from napari_gmm._execution import outputs
from napari_gmm._execution.block_grid import Block
from napari_gmm._execution.input_arrays import InputArrays
from napari_gmm._execution.scheduler import ExecutionContext
from napari_gmm._execution.stream import ProgressTracker, StreamOptions


def read_raw_pixels(
    inputs: InputArrays, frame: Index, box: Box, is_last_read: bool = False
) -> np.ndarray:
    """Return the output "image64" in `box`, as (C, Z, Y, X)."""
    core = inputs.read_tile(frame, box, (0, 0, 0), is_last_read).get_subtile(box, (0, 0, 0))
    return outputs.undo_camera_correction(inputs, frame, box, core.pixels)


def stream_image(inputs: InputArrays, threads: int, options: StreamOptions) -> None:
    """As `Result.run_stream`, for `options.names` that are empty or "image64"."""
    blocks = inputs.grid if options.blocks is None else list(options.blocks)
    tracker = ProgressTracker(options.progress, len(blocks), 0)

    def process_block(block: Block, _: ExecutionContext) -> tuple[Block, Any]:
        arrays = {
            name: outputs.arrange_output_axes(
                read_raw_pixels(inputs, block.frame, block.box, is_last_read=True),
                outputs.get_layout(name, inputs, inputs.settings),
                inputs,
            )
            for name in options.names
        }
        return block, options.transform(block, arrays) if options.transform else arrays

    def deliver_block(processed: tuple[Block, Any]) -> None:
        if options.sink is not None:
            options.sink(*processed)
        tracker.record_labeled_block()

    block_bytes = 8 * prod(inputs.grid.tile_shape) * inputs.channel_selection.channel_count
    try:
        ExecutionContext(threads, options.cancel).run_tasks(
            process_block,
            blocks,
            deliver_block,
            item_count=len(blocks),
            working_bytes=block_bytes + options.transform_bytes,
            result_bytes=block_bytes,
        )
    finally:
        inputs.clear_caches()
