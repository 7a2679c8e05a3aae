"""Finds and measures objects: the implementation of `Result.objects` and `measure_objects`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from threading import Event
from typing import Any

import numpy as np

from napari_gmm._core.tile import Index
from napari_gmm._errors import InputError
from napari_gmm._execution.block_grid import BlockGrid
from napari_gmm._execution.block_source import BlockSource
from napari_gmm._execution.engine import Engine
from napari_gmm._execution.image_stream import stream_image
from napari_gmm._execution.input_arrays import InputArrays
from napari_gmm._execution.request_validation import check_memory, check_threads
from napari_gmm._execution.scheduler import ExecutionContext, ProgressCallback
from napari_gmm._measure.frame_measurer import FrameMeasurer
from napari_gmm._measure.frame_times import get_frame_times
from napari_gmm._measure.intensity_images import IntensityImages
from napari_gmm._measure.object_labeler import ObjectLabeler
from napari_gmm._measure.object_request import ObjectRequest
from napari_gmm._measure.object_table import build_tables
from napari_gmm._measure.objects import (
    VALUES_PER_PIXEL,
    Objects,
    attach_children,
    read_object_labels,
)
from napari_gmm._measure.shape_properties import ShapeProperties
from napari_gmm._settings import ChildSegmentation
from napari_gmm._utils.memory_errors import report_memory_errors
lazy from napari_gmm._measure.label_store import store_labels

MAX_IN_MEMORY_PIXELS = 2**28

_BYTES_PER_LABEL = 8  # 4 for the uint32 label, and 4 of headroom for processing the tiles
_INHERITED_SETTINGS = ("axes", "spacing", "unit", "frame_interval")


def find_objects(
    inputs: InputArrays,
    result: BlockSource | None,
    create_result: Callable[[Engine], BlockSource] | None,
    /,
    *,
    unit: str | None = None,
    labels: Any = None,
    instances: bool | None = False,
    intensity_images: Mapping[str, Any] | None = None,
    channel_names: Sequence[str] | None = None,
    frame_times: Any = None,
    parent_objects: Any = None,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    cancel: Event | None = None,
    **keywords: Any,
) -> Objects:
    """Label and measure the objects of each frame, and then those of each child segmentation.

    `result` is the run on `inputs`, or None if only `labels` are measured. `create_result` starts
    the run of a child; it is None if `inputs` holds no image. The keywords are those of
    `Result.objects`.
    """
    request = ObjectRequest(inputs, unit, keywords)
    context = ExecutionContext(check_threads(threads), cancel)
    times = get_frame_times(inputs, frame_times)
    outputs = [] if create_result is None else ["image64"]
    if result is not None and "corrected" in result.outputs:
        outputs.append("corrected64")
    parents = None
    if parent_objects is not None:
        parents = read_object_labels(parent_objects, inputs.source, inputs.axes, "parent_objects")
    measurer = FrameMeasurer(
        inputs,
        IntensityImages(inputs, outputs, intensity_images, channel_names),
        ShapeProperties(request.settings.properties, inputs.axes, request.units),
        request.ring_width,
        parents,
        context,
    )
    definition = request.define_objects(result, labels, instances)
    children = request.settings.children
    if children and create_result is None:
        raise InputError("children are segmented from the image, but image is None. Pass it.")
    # Before any work, so that an invalid child is reported at once.
    child_engines = [_create_child_engine(inputs, child, context.threads) for child in children]

    def get_stage_progress(stage: int) -> ProgressCallback | None:
        if progress is None or not children:
            return progress
        return lambda done, total: progress(stage * total + done, (len(children) + 1) * total)

    stream = partial(stream_image, inputs, context.threads) if result is None else result.run_stream
    labeler = ObjectLabeler(stream, definition, measurer)
    has_lazy_labels = result is None and not (definition.labels and definition.labels.is_in_memory)
    with report_memory_errors(f"find the objects in labels of shape {inputs.axes.label_shape}"):
        object_labels = _write_labels(
            labeler,
            BlockGrid(inputs.axes, VALUES_PER_PIXEL),
            has_lazy_labels or not inputs.image.is_in_memory,
            get_stage_progress(0),
        )
        tables = build_tables(labeler.frames, measurer.images, inputs.axes, request.units, times)
    objects = Objects(object_labels, *tables, inputs.axes, definition.has_instances)
    for stage, (child, engine) in enumerate(zip(children, child_engines, strict=True), 1):
        assert create_result is not None
        child_objects = find_objects(
            engine.inputs,
            create_result(engine),
            create_result,
            unit=unit,
            intensity_images=intensity_images,
            channel_names=channel_names,
            frame_times=frame_times,
            parent_objects=objects,
            threads=threads,
            progress=get_stage_progress(stage),
            cancel=cancel,
        )
        objects = attach_children(objects, child.name, child_objects)
    return objects


def _create_child_engine(parent: InputArrays, child: ChildSegmentation, threads: int) -> Engine:
    inherited = {name: getattr(parent.settings, name) for name in _INHERITED_SETTINGS}
    settings = child.settings.model_copy(update=inherited)
    mask = parent.mask and parent.mask.array
    try:
        return Engine(InputArrays(parent.source, settings, mask, None, None), threads)
    except InputError as error:
        raise InputError(f"In the settings of the child {child.name!r}: {error}") from None


def _fits_in_memory(shape: Index) -> bool:
    try:
        check_memory("object labels", _BYTES_PER_LABEL * prod(shape))
    except InputError:
        return False
    return prod(shape) <= MAX_IN_MEMORY_PIXELS


def _write_labels(
    labeler: ObjectLabeler, tile_grid: BlockGrid, is_lazy: bool, progress: ProgressCallback | None
) -> Any:
    """Return the object labels in memory, or else as a dask array over a temporary store."""
    shape = tile_grid.axes.label_shape
    if not is_lazy and _fits_in_memory(shape):
        labels = np.zeros(shape, np.uint32)
        labeler.write_labels(labels, tile_grid, progress)
        return labels
    # Much smaller than a tile, because reading a halo decodes every chunk that it intersects.
    max_chunk_length = 64 if len(tile_grid.axes.space_axes) == 3 else 1024
    chunks = tuple(min(length, max_chunk_length) for length in tile_grid.chunks)
    return store_labels(
        shape, chunks, lambda target: labeler.write_labels(target, tile_grid, progress)
    )
