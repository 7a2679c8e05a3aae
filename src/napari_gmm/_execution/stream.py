"""One pass over a sequence of blocks. A small image is the case of one block."""

from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from math import prod
from threading import Event
from typing import Any

import numpy as np
from pydantic import ValidationError

from napari_gmm._core.frame_fit import FrameFit
from napari_gmm._core.histogram import Histogram
from napari_gmm._core.tile import Index
from napari_gmm._execution import outputs
from napari_gmm._execution.block_grid import Block
from napari_gmm._execution.block_processor import Arrays, BlockProcessor
from napari_gmm._execution.checkpoints import BlockCheckpoint, compute_tile_checksum
from napari_gmm._execution.fitter import SeriesFit
from napari_gmm._execution.request_validation import check_progress
from napari_gmm._execution.scheduler import ExecutionContext, ProgressCallback

Sink = Callable[[Block, Arrays], object]
Transform = Callable[[Block, Arrays], Any]
Checkpoints = MutableMapping[int, str]


@dataclass(frozen=True)
class StreamOptions:
    """The parameters of one pass, which `Result.stream` documents. `names` are its `outputs`."""

    names: tuple[str, ...]
    sink: Sink | None = None
    transform: Transform | None = None
    can_transform_remotely: bool = False
    transform_bytes: int = 0
    blocks: Iterable[Block] | None = None
    histograms: bool = False
    checkpoints: Checkpoints | None = None
    progress: ProgressCallback | None = None
    cancel: Event | None = None

    def __post_init__(self) -> None:
        check_progress(self.progress)


@dataclass(frozen=True)
class _TaskOptions:
    """The part of `StreamOptions` that the apply task needs. It is pickled for a cluster."""

    names: tuple[str, ...]
    with_histograms: bool
    with_checkpoints: bool
    transform: Transform | None  # None if it must run on the caller's thread


@dataclass(frozen=True)
class _BlockRequest:
    block: Block
    fit: FrameFit | None
    series_fit: SeriesFit | None  # a cluster worker may lack it
    checkpoint: str | None


@dataclass(frozen=True)
class BlockResult:
    """The return value of the apply task."""

    block: Block
    arrays: Any  # None if the checkpoint of the block is valid
    fit: FrameFit
    label_sums: np.ndarray | None = None
    histogram: Histogram | None = None
    checkpoint: str | None = None
    is_transformed: bool = False


def stream_blocks(
    processor: BlockProcessor, options: StreamOptions, context: ExecutionContext
) -> None:
    blocks = processor.inputs.grid if options.blocks is None else options.blocks
    checkpoints = {} if options.checkpoints is None else options.checkpoints
    block_count = len(blocks if isinstance(blocks, Sized) else processor.inputs.grid)
    tracker = ProgressTracker(
        options.progress, block_count, _count_tiles_to_sample(processor, blocks)
    )
    context = replace(context, on_tile_sampled=tracker.record_sampled_tile)
    fitter = processor.fitter
    if context.client is not None and fitter.time_mode == "smooth" and not processor.is_tiled:
        blocks = list(blocks)
        fitter.prefetch_unsmoothed_fits([block.frame for block in blocks], context)
    must_transform_locally = context.client is not None and not options.can_transform_remotely
    task_options = _TaskOptions(
        options.names,
        options.histograms,
        options.checkpoints is not None,
        None if must_transform_locally else options.transform,
    )
    task = partial(apply_block, processor, task_options)
    layouts = (
        outputs.get_layout(name, processor.inputs, processor.settings) for name in options.names
    )
    result_bytes = sum(prod(layout.chunks) * layout.dtype.itemsize for layout in layouts)
    working_bytes = fitter.block_bytes + max(result_bytes, options.transform_bytes)

    def deliver_result(result: BlockResult) -> None:
        _cache_block_result(processor, result)
        block = result.block
        if result.arrays is not None:
            if checkpoints.get(block.index):
                checkpoints[block.index] = ""  # the stored block is about to be replaced
            transform = None if result.is_transformed else options.transform
            arrays = transform(block, result.arrays) if transform else result.arrays
            if options.sink is not None:
                options.sink(block, arrays)
        if result.checkpoint is not None:
            checkpoints[block.index] = result.checkpoint
        tracker.record_labeled_block()

    try:
        for _, group in groupby(blocks, partial(_get_fit_group, processor)):
            context.run_tasks(
                task,
                _generate_requests(processor, options, group, checkpoints, context),
                deliver_result,
                item_count=block_count,
                working_bytes=working_bytes,
                result_bytes=result_bytes,
            )
    finally:
        processor.inputs.clear_caches()


def _get_fit_group(processor: BlockProcessor, block: Block) -> Index:
    """Return a key that is equal for blocks whose shared fit is made before their tasks."""
    if processor.is_tiled:
        return block.frame
    # With time as the last frame axis, each movie is finished before the next one is sampled.
    is_movie_contiguous = processor.inputs.axes.time_axis == len(block.frame) - 1
    if processor.fitter.time_mode != "independent" and is_movie_contiguous:
        return block.frame[:-1]
    return ()


def _count_tiles_to_sample(processor: BlockProcessor, blocks: Iterable[Block]) -> int:
    """Return the number of tiles to sample before `blocks` can be labeled."""
    if not processor.is_tiled:
        return 0
    frames: Iterable[Index] = np.ndindex(processor.inputs.axes.frame_shape)
    if isinstance(blocks, list | tuple):
        frames = {block.frame for block in blocks}
    unfitted_count = sum(processor.fitter.fits.get_cached(frame) is None for frame in frames)
    return unfitted_count * processor.inputs.grid.tiles_per_frame


def _generate_requests(
    processor: BlockProcessor,
    options: StreamOptions,
    blocks: Iterable[Block],
    checkpoints: Checkpoints,
    context: ExecutionContext,
) -> Iterator[_BlockRequest]:
    """Yield one request per block. Shared fits are computed here, to use every worker."""
    fitter = processor.fitter
    for block in blocks:
        series_fit = None
        if fitter.time_mode != "independent":
            series_fit = fitter.get_series_fit(block.frame, context)
        if processor.is_tiled or (context.client is not None and not processor.is_fitted_per_block):
            fitter.get_fit(block.frame, context)
        if processor.is_tiled and options.histograms:
            processor.get_histogram(block.frame, context)
        yield _BlockRequest(
            block,
            fitter.fits.get_cached(block.frame),
            series_fit if processor.is_fitted_per_block else None,
            checkpoints.get(block.index),
        )


def apply_block(
    processor: BlockProcessor,
    options: _TaskOptions,
    request: _BlockRequest,
    context: ExecutionContext,
) -> BlockResult:
    """The apply task. If `processor.is_fitted_per_block`, it samples and fits the block too."""
    block = request.block
    with_histogram = options.with_histograms and not processor.is_tiled
    processor.fitter.set_series_fit(block.frame, request.series_fit)
    if request.fit is not None:
        processor.fitter.fits[block.frame] = request.fit  # a cluster worker may lack it
        if not (options.names or with_histogram or options.with_checkpoints):
            return BlockResult(block, {}, request.fit)
    tile, fit = processor.load_block(block, context, request.fit)
    checksum = ""
    valid_checkpoint = None
    if options.with_checkpoints:
        if processor.fitter.saved_fits is not None:
            fit = processor.fitter.get_fit(block.frame, context, tile)
        is_fit_stored = processor.is_fitted_per_block and processor.fitter.saved_fits is None
        # A stored fit is a function of the tile, and of the reference fit if there is one.
        input_fit = (
            processor.fitter.get_reference_fit(block.frame, context) if is_fit_stored else fit
        )
        fit_json = "" if input_fit is None else input_fit.model_dump_json()
        checksum = compute_tile_checksum(
            tile, f"{processor.settings!r} {sorted(options.names)} {fit_json}"
        )
        valid_checkpoint = _parse_valid_checkpoint(request.checkpoint, checksum)
    if valid_checkpoint is not None and valid_checkpoint.fit is not None:
        processor.fitter.fits[block.frame] = valid_checkpoint.fit
    arrays = None
    if valid_checkpoint is None:
        arrays = processor.compute_block(options.names, block, tile, fit, context)
    label_sums = processor.label_sums.get(block.index)
    if valid_checkpoint is not None and valid_checkpoint.counts:
        label_sums = np.array(valid_checkpoint.counts)
    fit = processor.fitter.get_fit(block.frame, context, tile)
    histogram = processor.get_histogram(block.frame, context, tile) if with_histogram else None
    result = BlockResult(block, arrays, fit, label_sums, histogram)
    # A stale checkpoint must be invalidated, by the caller, before its block is stored again.
    if options.transform is not None and arrays is not None and not request.checkpoint:
        result = replace(result, arrays=options.transform(block, arrays), is_transformed=True)
    if valid_checkpoint or not options.with_checkpoints:
        return result
    counts = None if result.label_sums is None else result.label_sums.tolist()
    checkpoint = BlockCheckpoint(
        checksum=checksum, counts=counts, fit=result.fit if is_fit_stored else None
    )
    return replace(result, checkpoint=checkpoint.model_dump_json())


def _parse_valid_checkpoint(text: str | None, checksum: str) -> BlockCheckpoint | None:
    with suppress(ValidationError):  # a truncated checkpoint is invalid
        if text and (checkpoint := BlockCheckpoint.model_validate_json(text)).checksum == checksum:
            return checkpoint
    return None


def _cache_block_result(processor: BlockProcessor, result: BlockResult) -> None:
    processor.fitter.fits[result.block.frame] = result.fit
    if result.label_sums is not None:
        processor.label_sums[result.block.index] = result.label_sums
    if result.histogram is not None:
        processor.histograms[result.block.frame] = result.histogram


class ProgressTracker:
    """Reports progress as the number of sampled tiles plus the number of labeled blocks."""

    def __init__(
        self, progress: ProgressCallback | None, block_count: int, sample_count: int
    ) -> None:
        self._progress = progress
        self._remaining_samples = sample_count
        self._remaining_blocks = block_count
        self._completed_steps = 0
        self._total_steps = block_count + sample_count

    def record_sampled_tile(self) -> None:
        self._report_progress(self._remaining_samples > 0)
        self._remaining_samples -= 1

    def record_labeled_block(self) -> None:
        self._remaining_blocks -= 1
        self._report_progress(
            1 if self._remaining_blocks else self._total_steps - self._completed_steps
        )

    def _report_progress(self, step_count: int) -> None:
        self._completed_steps += step_count
        if self._progress is not None:
            self._progress(self._completed_steps, self._total_steps)
