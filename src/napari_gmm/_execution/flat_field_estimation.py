"""Estimates a flat field from a bounded sample of the frames of one or more images."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from math import prod

import numpy as np

from napari_gmm._core.flat_field.fit import fit_flat_field
from napari_gmm._core.flat_field.sampling import BoxGrid
from napari_gmm._core.temporal_smoothing import select_spaced_indices
from napari_gmm._core.tile import Index
from napari_gmm._errors import InputError
from napari_gmm._execution.block_grid import Block, unravel_index
from napari_gmm._execution.input_arrays import InputArrays
from napari_gmm._execution.request_validation import check_memory
from napari_gmm._execution.scheduler import ExecutionContext, ProgressCallback
from napari_gmm._execution.stream import ProgressTracker
from napari_gmm._inputs.channels import check_channel_count
from napari_gmm._utils.axis_codes import CHANNEL_AXES, FRAME_AXES, find_axis_indices, remove_axes

MAX_SAMPLED_FRAMES = 128
_POINT_COUNT = 2**19  # of all frames together, per channel
_MAX_POINTS_PER_FRAME = 2**15

type _Frame = tuple[InputArrays, Index]


def estimate_fields(
    images: Sequence[InputArrays], context: ExecutionContext, progress: ProgressCallback | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat field, and the offset of each channel, with the axes of one frame."""
    first = images[0]
    _check_frames_match(images)
    check_channel_count(first.channel_selection)
    axes = first.axes
    frame_axes = find_axis_indices(axes.axis_codes, FRAME_AXES)
    shape = [1 if axis in frame_axes else size for axis, size in enumerate(axes.shape)]
    check_memory("flat field", 8 * prod(shape))
    frames = _select_frames(images)
    point_count = min(_POINT_COUNT // len(frames), _MAX_POINTS_PER_FRAME)
    grid = BoxGrid.from_shape(axes.space_shape, point_count)
    step_count = len(frames) * first.grid.tiles_per_frame + first.channel_selection.channel_count
    tracker = ProgressTracker(progress, step_count, 0)
    samples = _sample_frames(frames, grid, context, tracker)
    flat_field = np.ones(shape, np.float32)  # an alpha sample stays 1
    channel_axes = [axes.axis_codes.index(code) for code in CHANNEL_AXES if code in axes.axis_codes]
    offsets = np.zeros([size if axis in channel_axes else 1 for axis, size in enumerate(shape)])
    channel_fields, channel_offsets = (
        np.moveaxis(array, channel_axes, range(len(channel_axes)))
        for array in (flat_field, offsets)
    )
    selection = first.channel_selection
    channel_shape = [
        len(selection.channels if code == "C" else selection.samples)
        for code in CHANNEL_AXES
        if code in axes.axis_codes
    ]
    for channel, channel_samples in zip(np.ndindex(*channel_shape), samples, strict=True):
        if np.isnan(channel_samples).all():
            raise InputError(
                f"There are no pixels to estimate a flat field from in {len(frames)} frame(s): all "
                "sampled pixels are NaN, infinite or outside the mask. Check images and mask."
            )
        field, channel_offsets[channel] = fit_flat_field(
            channel_samples, grid, first.dark_field is None, context.check_cancelled
        )
        values = field.evaluate([np.arange(size) for size in axes.space_shape])
        values /= values.mean(dtype=np.float64)
        channel_fields[channel] = axes.from_frame(values)
        tracker.record_labeled_block()
    return flat_field.squeeze(frame_axes), offsets.squeeze(frame_axes)


def _check_frames_match(images: Sequence[InputArrays]) -> None:
    def describe_frame(inputs: InputArrays) -> str:
        axes = inputs.axes
        return f"{axes.single_frame_shape} ({remove_axes(axes.axis_codes, FRAME_AXES)})"

    def get_name(inputs: InputArrays, default: str) -> str:
        return inputs.source.path.name if hasattr(inputs.source, "with_axes") else default

    expected = describe_frame(images[0])
    for inputs in images:
        if (actual := describe_frame(inputs)) != expected:
            raise InputError(
                f"The frames of {get_name(inputs, 'one image')} have shape {actual}, and those of "
                f"{get_name(images[0], 'the first')} {expected}. Give images of one camera setting."
            )


def _select_frames(images: Sequence[InputArrays]) -> list[_Frame]:
    """Return up to MAX_SAMPLED_FRAMES frames, evenly spaced over all `images`."""
    starts = list(accumulate((prod(inputs.axes.frame_shape) for inputs in images), initial=0))
    frames = []
    for index in select_spaced_indices(starts[-1], MAX_SAMPLED_FRAMES):
        image_index = int(np.searchsorted(starts, index, "right")) - 1
        inputs = images[image_index]
        frames.append((inputs, unravel_index(index - starts[image_index], inputs.axes.frame_shape)))
    return frames


def _sample_frames(
    frames: list[_Frame], grid: BoxGrid, context: ExecutionContext, tracker: ProgressTracker
) -> np.ndarray:
    """Return the (channels, frames, z, y, x) box means. Each block is read once."""
    channel_count = frames[0][0].channel_selection.channel_count
    samples = np.empty((channel_count, len(frames), *grid.shape))

    def sample_block(inputs: InputArrays, item: tuple[int, Block], _: ExecutionContext) -> None:
        index, block = item
        tile = inputs.read_tile(block.frame, block.box, (0, 0, 0), is_last_read=True)
        slices, values = grid.sample_tile(tile)
        samples[:, index][(slice(None), *slices)] = values

    for inputs in dict.fromkeys(inputs for inputs, _ in frames):
        items = [
            (index, block)
            for index, (frame_inputs, frame) in enumerate(frames)
            if frame_inputs is inputs
            for block in inputs.grid.get_frame_blocks(frame)
        ]
        try:
            context.run_tasks(
                partial(sample_block, inputs),
                items,
                lambda _: tracker.record_labeled_block(),
                item_count=len(items),
                working_bytes=8 * prod(inputs.grid.tile_shape) * channel_count,
                result_bytes=0,
            )
        finally:
            inputs.clear_caches()
    return samples
