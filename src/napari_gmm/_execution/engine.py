"""One segmentation of one input: its fits, records and outputs, each computed on request."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from math import prod
from threading import Event
from typing import Any

import numpy as np

from napari_gmm._core.frame_fit import FrameFit
from napari_gmm._core.histogram import Histogram
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._core.tile import Box, Index
from napari_gmm._errors import InputError
from napari_gmm._execution import outputs, request_validation
from napari_gmm._execution.block_grid import Block, OutputLayout
from napari_gmm._execution.block_processor import Arrays, BlockProcessor
from napari_gmm._execution.class_count import resolve_class_count
from napari_gmm._execution.fitter import FrameFitter, SavedFitSource
from napari_gmm._execution.frame_records import FrameRecord, create_record, flag_frames
from napari_gmm._execution.input_arrays import InputArrays
from napari_gmm._execution.scheduler import ExecutionContext, ProgressCallback, get_active_client
from napari_gmm._execution.stream import StreamOptions, stream_blocks
from napari_gmm._inputs.channels import check_channel_count
from napari_gmm._settings import AUTO, Settings
lazy from napari_gmm._execution.dask_outputs import OutputGraph


class Engine:
    """Runs the sample, fit and apply tasks. It caches only small records, never an output array."""

    def __init__(
        self, inputs: InputArrays, threads: int | None, saved_fits: SavedFitSource | None = None
    ) -> None:
        check_channel_count(inputs.channel_selection)
        if saved_fits is None:  # earlier releases ignored such settings, and stored them
            request_validation.check_applicable_settings(inputs.settings)
        self.threads = request_validation.check_threads(threads)
        self.inputs = inputs
        self._chosen: dict[str, Any] = {}  # for all frames
        inputs.record_checksums(self.threads)
        fitter = FrameFitter(inputs, inputs.fit_settings, saved_fits)
        if getattr(inputs.settings, "classes", None) == AUTO:
            self._chosen["classes"] = resolve_class_count(fitter, self._create_context(None))
            inputs = inputs.with_settings(inputs.settings.model_copy(update=self._chosen))
            self.inputs = inputs
            inputs.record_checksums(self.threads)
            samples = fitter.samples
            fitter = FrameFitter(inputs, inputs.fit_settings, saved_fits)
            fitter.samples = samples
        request_validation.check_thresholds(inputs.settings)
        self.output_names = outputs.get_output_names(inputs, inputs.settings)
        self._processor = BlockProcessor(fitter)

    def with_settings(self, settings: Settings) -> Engine:
        """Return an engine for the same arrays. It reuses the samples if it reuses the readers."""
        engine = Engine(self.inputs.with_settings(settings), self.threads)
        if engine.inputs.image is self.inputs.image:
            engine._processor.fitter.share_samples(self._processor.fitter)
        return engine

    def check_output_names(self, requested: Iterable[str]) -> tuple[str, ...]:
        names = (requested,) if isinstance(requested, str) else tuple(dict.fromkeys(requested))
        valid_names = (*self.output_names, *outputs.INTERNAL_OUTPUTS)
        if unknown := [name for name in names if name not in valid_names]:
            raise InputError(
                f"This result has no output {unknown[0]!r} (method="
                f"{self.inputs.settings.method!r}). Choose from {', '.join(self.output_names)}."
            )
        return names

    def get_layout(self, name: str) -> OutputLayout:
        return outputs.get_layout(
            self.check_output_names(name)[0], self.inputs, self.inputs.settings
        )

    def get_fit(self, frame: Index, cancel: Event | None = None) -> FrameFit:
        fitter = self._processor.fitter
        return fitter.fits.get_cached(frame) or fitter.get_fit(frame, self._create_context(cancel))

    def get_sample(self, frame: Index, cancel: Event | None = None) -> FrameSample:
        return self._processor.fitter.get_sample(frame, self._create_context(cancel))

    def get_distinct_fits(self) -> tuple[Index, dict[Index, FrameFit]]:
        """Return the lengths of T and I, with 1 where one fit serves the axis, and those fits."""
        fitter = self._processor.fitter
        shape = list(self.inputs.axes.frame_shape)
        if fitter.time_mode == "shared":
            shape[self.inputs.axes.time_axis or 0] = 1
        frames = list(np.ndindex(*shape))
        missing_frames = [frame for frame in frames if fitter.fits.get_cached(frame) is None]
        if missing_frames and not self._processor.is_tiled and fitter.time_mode != "shared":
            blocks = [self.inputs.grid.get_frame_blocks(frame)[0] for frame in missing_frames]
            self.stream(StreamOptions((), blocks=blocks))
        return tuple(shape), {frame: self.get_fit(frame) for frame in frames}

    def get_histogram(self, frame: Index, cancel: Event | None = None) -> Histogram:
        processor = self._processor
        return processor.histograms.get_cached(frame) or processor.get_histogram(
            frame, self._create_context(cancel)
        )

    def get_record(self, frame: Index) -> FrameRecord:
        blocks = self.inputs.grid.get_frame_blocks(frame)
        self._label_missing_blocks(blocks)
        label_sums = np.sum([self._processor.label_sums[block.index] for block in blocks], 0)
        pixel_count = prod(self.inputs.axes.space_shape)
        record = create_record(
            frame, self.get_fit(frame), label_sums, pixel_count, self.inputs.settings
        )
        return replace(record, chosen=self._chosen | record.chosen)

    def get_records(self) -> list[FrameRecord]:
        self._label_missing_blocks(self.inputs.grid)
        records = list(map(self.get_record, np.ndindex(self.inputs.axes.frame_shape)))
        return flag_frames(records, self.inputs.axes.time_axis)

    def _label_missing_blocks(self, blocks: Sequence[Block]) -> None:
        label_sums = self._processor.label_sums
        if missing_blocks := [block for block in blocks if block.index not in label_sums]:
            self.stream(StreamOptions(("labels",), blocks=missing_blocks))

    def compute_region(
        self, names: tuple[str, ...], frame: Index, box: Box, cancel: Event | None
    ) -> Arrays:
        request_validation.check_memory("region", 4 * prod(box.shape) * len(names))
        task = partial(self._processor.compute_region, names, frame)
        return self._create_context(cancel).run_task(task, box)

    def compute_array(
        self, name: str, progress: ProgressCallback | None, cancel: Event | None
    ) -> np.ndarray:
        """Return a whole output in memory."""
        options = StreamOptions((name,), progress=progress, cancel=cancel)
        if len(self.inputs.grid) == 1:  # the block's array is the output, so nothing is copied
            arrays: Arrays = {}
            self.stream(replace(options, sink=lambda _, block_arrays: arrays.update(block_arrays)))
            return np.ascontiguousarray(arrays[name])
        layout = self.get_layout(name)
        array = request_validation.allocate_output(name, layout)
        transform = partial(write_block, {name: array}, {name: layout})
        self.stream(replace(options, transform=transform))
        return array

    def create_dask_array(self, name: str) -> Any:
        return self._graph.create_array(self.check_output_names(name)[0])

    @cached_property
    def _graph(self) -> OutputGraph:
        return OutputGraph(self._processor, self.threads)

    def stream(self, options: StreamOptions) -> None:
        """Run the apply task on `options.blocks`."""
        stream_blocks(self._processor, options, self._create_context(options.cancel))
        self._processor.check_has_pixels()

    def _create_context(self, cancel: Event | None) -> ExecutionContext:
        # A memory map is a file on this machine, which workers may not see.
        is_local = isinstance(self.inputs.image.array, np.ndarray)
        return ExecutionContext(self.threads, cancel, None if is_local else get_active_client())


def write_block(
    targets: Mapping[str, Any], layouts: Mapping[str, OutputLayout], block: Block, arrays: Arrays
) -> Arrays:
    """Copy the arrays of a block to the `targets` of their names, and return the other arrays."""
    for name, target in targets.items():
        target[layouts[name].key(block)] = arrays[name]
    return {name: values for name, values in arrays.items() if name not in targets}
