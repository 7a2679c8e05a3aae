"""The background task of a run: computes all outputs, starting with the displayed frame."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from napari_gmm._errors import InputError
from napari_gmm._execution.block_grid import Block
from napari_gmm._execution.block_processor import Arrays
from napari_gmm._napari.controllers.background_runner import TaskContext, contain_rendering_error
from napari_gmm._napari.controllers.output_buffers import OutputBuffer
from napari_gmm._napari.controllers.request import RunRequest
from napari_gmm._napari.layers.histogram_layer import build_histogram_spec
from napari_gmm._napari.layers.output_layers import LayerSpec
from napari_gmm._result import Result
lazy from napari_gmm._napari.layers.disk_store import DiskPyramid


@dataclass(frozen=True, eq=False)
class RunState:
    """The request and result of a run. Until `is_complete`, only the labels have a layer."""

    request: RunRequest
    result: Result
    is_complete: bool
    # By role, with all classes and channels. See `select_component`.
    derived_specs: dict[str, LayerSpec] = field(default_factory=dict)

    @cached_property
    def calibrated_result(self) -> Result:
        """`result` with the request's spacing and unit, which can change after the run."""
        spacing = self.request.settings.spacing
        unit = self.request.unit if spacing else None
        result = copy(self.result)
        result.axes = replace(
            result.axes, spacing_values=spacing or (1.0,) * len(result.axes.spacing_values)
        )
        changes = {"spacing": spacing, "unit": unit, "objects": None}
        result.settings = result.settings.model_copy(update=changes)
        return result


class _FrameChanged(Exception):
    """The displayed frame has changed to one that is not yet computed."""


class SegmentationTask:
    """One run. The main thread sets `current_frame`, and redraws if it is in `updated_frames`."""

    def __init__(
        self, request: RunRequest, current_frame: tuple[int, ...], is_labels_first: bool
    ) -> None:
        self.request = request
        self.is_labels_first = is_labels_first
        self.current_frame = current_frame
        self.updated_frames: set[tuple[int, ...]] = set()
        self.store_path = ""
        self.notes: list[str] = []

    def compute_outputs(
        self, context: TaskContext, on_start: Callable[[RunState, LayerSpec], None]
    ) -> tuple[RunState, LayerSpec]:
        """Return the completed run and the spec of its labels layer.

        If `request.is_large`, `on_start` is first called on the main thread with the empty labels.
        If `is_labels_first`, it is called with the complete labels, before the other outputs.
        """
        request = self.request
        result = request.prepare_result()
        derived_buffers = [
            OutputBuffer(name, request, result)
            for name in request.outputs
            if name in result.outputs
        ]
        labels_buffer = OutputBuffer("labels", request, result)
        buffers = [buffer for buffer in derived_buffers if buffer.is_streamed]
        if self.is_labels_first:
            self._fill_buffers(context, result, [labels_buffer], histograms=False)
            _check_has_pixels(request, result)
        else:
            buffers.append(labels_buffer)
        if request.is_large:
            self.store_path = str(labels_buffer.sink.directory)
        if request.is_large or self.is_labels_first:
            run_state = RunState(request, result, is_complete=False)
            context.post_to_main_thread(on_start, run_state, labels_buffer.build_layer_spec())
        try:
            if buffers:
                self._fill_buffers(context, result, buffers, histograms=True)
        finally:
            for buffer in buffers:
                if isinstance(buffer.sink, DiskPyramid):
                    buffer.sink.lifetime.record_baseline()
        _check_has_pixels(request, result)
        specs: list[LayerSpec] = []
        if "histogram" in request.outputs:
            with contain_rendering_error("histogram", self.notes):
                if histogram_spec := build_histogram_spec(request.snapshot, result):
                    specs.append(histogram_spec)
        for buffer in derived_buffers:
            with contain_rendering_error(buffer.role, self.notes):
                specs.append(buffer.build_layer_spec())
        context.raise_if_cancelled()
        if isinstance(labels_buffer.sink, DiskPyramid):
            labels_buffer.sink.mark_complete()
        derived_specs = {spec.role: spec for spec in specs}
        return RunState(request, result, True, derived_specs), labels_buffer.build_layer_spec()

    def _fill_buffers(
        self, context: TaskContext, result: Result, buffers: list[OutputBuffer], histograms: bool
    ) -> None:
        """Write every block once, restarting at `current_frame` whenever that changes."""
        is_written = np.zeros(len(result.blocks), bool)
        is_written_by_frame = is_written.reshape(*result.axes.frame_shape, -1)
        start_frame = self.current_frame

        def write_block(block: Block, arrays: Arrays) -> None:
            for buffer in buffers:
                buffer.write_block(block, arrays[buffer.name])
            is_written[block.index] = True
            self.updated_frames.add(block.frame)
            frame = self.current_frame
            if frame not in (start_frame, block.frame) and not is_written_by_frame[frame].all():
                raise _FrameChanged

        def report_progress(offset: int, completed_count: int, total_count: int) -> None:
            context.report_progress(offset + completed_count, total_count)

        while not is_written.all():
            start_frame = self.current_frame
            start_index = np.ravel_multi_index((*start_frame, 0), is_written_by_frame.shape)
            block_order = np.roll(np.arange(len(is_written)), -start_index)
            remaining_indices = block_order[~is_written[block_order]].tolist()
            with suppress(_FrameChanged):
                result.stream(
                    [buffer.name for buffer in buffers],
                    write_block,
                    blocks=(result.blocks[index] for index in remaining_indices),
                    histograms=histograms,
                    progress=partial(report_progress, int(is_written.sum())),
                    cancel=context.cancel_event,
                )


def _check_has_pixels(request: RunRequest, result: Result) -> None:
    if all(record.status == "no pixels" for record in result.frames):
        raise InputError(
            f"{result.frames[0].message} Check the image {request.snapshot.name!r} and the mask."
        )
