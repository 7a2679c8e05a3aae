"""The table of class sizes per frame."""

from collections import Counter
from collections.abc import Iterator
from math import prod
from threading import Event
from typing import Any

import numpy as np

from napari_gmm._core.inference.apply import get_class_labels
from napari_gmm._core.tile import Index
from napari_gmm._execution.block_grid import Block
from napari_gmm._execution.block_processor import Arrays
from napari_gmm._execution.block_source import BlockSource
from napari_gmm._execution.frame_records import FrameRecord
from napari_gmm._execution.scheduler import ExecutionContext, ProgressCallback
from napari_gmm._execution.stream import StreamOptions
from napari_gmm._inputs.validation import get_class_count
from napari_gmm._measure.column_units import Table, build_frame_columns, resolve_column_units
from napari_gmm._measure.frame_times import get_frame_times
from napari_gmm._measure.label_array import LabelArray
from napari_gmm._settings import Settings
from napari_gmm._utils.memory_errors import report_memory_errors


def list_class_labels(settings: Settings) -> list[int]:
    """Return the label of every class that `settings` requests, in ascending order."""
    return sorted(get_class_labels(get_class_count(settings), settings).tolist())


@report_memory_errors("count the pixels of each class")
def compute_class_table(
    result: BlockSource,
    *,
    unit: str | None = None,
    labels: Any = None,
    frame_times: Any = None,
    progress: ProgressCallback | None = None,
    cancel: Event | None = None,
) -> Table:
    """Return a table with one row per frame and class: its area or volume, and its fraction.

    Excluded pixels count towards neither. `unit` is the length unit of the table. `labels`, such
    as painted ones, are counted instead of `result.labels`.
    """
    units = resolve_column_units(result, unit)
    times = get_frame_times(result, frame_times)
    if labels is None and result.has_edited_labels:
        labels = result.labels
    unmixed_counts = None
    if labels is None and "volume_fractions" in result.outputs:
        unmixed_counts = sum_volume_fractions(result, progress, cancel)
        progress = None  # that pass has also counted the labels
    if labels is None:
        frame_counts = [
            Counter(dict(zip(record.labels, record.sizes, strict=True)))
            for record in _iterate_frame_records(result, progress, cancel)
        ]
    else:
        edited_labels = LabelArray(labels, result.source, result.axes)
        frame_counts = _count_edited_labels(result, edited_labels, progress, cancel)
    label_values = sorted(set(list_class_labels(result.settings)).union(*frame_counts))
    pixel_counts = np.array([[counts[label] for label in label_values] for counts in frame_counts])
    frame_totals = np.maximum(pixel_counts.sum(1, keepdims=True), 1)
    table = {
        **build_frame_columns(result.axes, np.full(len(frame_counts), len(label_values)), times),
        "label": np.tile(label_values, len(frame_counts)),
        **units.build_size_columns(pixel_counts.ravel()),
        "fraction": (pixel_counts / frame_totals).ravel(),
    }
    if unmixed_counts is not None:
        columns = units.build_size_columns(unmixed_counts.ravel())
        columns["fraction"] = (unmixed_counts / frame_totals).ravel()
        table |= {f"unmixed_{name}": column for name, column in columns.items()}
    return table


def sum_volume_fractions(
    result: BlockSource, progress: ProgressCallback | None, cancel: Event | None
) -> np.ndarray:
    """Return the (frames, classes) sums of the output "volume_fractions", in label order."""
    sums = np.zeros((*result.axes.frame_shape, get_class_count(result.settings)))

    def add_block_sums(block: Block, block_sums: Any) -> None:
        sums[block.frame] += block_sums

    options = StreamOptions(
        # A lazy result gets its frame records from the same read.
        ("volume_fractions", "labels") if result.lazy else ("volume_fractions",),
        add_block_sums,
        transform=_sum_block_fractions,
        can_transform_remotely=True,
        progress=progress,
        cancel=cancel,
    )
    result.run_stream(options)
    return sums.reshape(-1, sums.shape[-1])


def _sum_block_fractions(_: Block, arrays: Arrays) -> np.ndarray:
    return np.array([fractions.sum(dtype=float) for fractions in arrays["volume_fractions"]])


def _iterate_frame_records(
    result: BlockSource, progress: ProgressCallback | None, cancel: Event | None
) -> Iterator[FrameRecord]:
    """Yield each frame's record, which labels the frames of a lazy result.

    With `progress` or `cancel` the frames are processed one at a time, otherwise in one run.
    """
    if progress is None and cancel is None:
        yield from result.frames
        return
    frame_count = prod(result.axes.frame_shape)
    for frame_index in range(frame_count):
        ExecutionContext(cancel=cancel).check_cancelled()
        yield result.record(frame_index)
        if progress is not None:
            progress(frame_index + 1, frame_count)


def _count_edited_labels(
    result: BlockSource,
    edited_labels: LabelArray,
    progress: ProgressCallback | None,
    cancel: Event | None,
) -> list[Counter[int]]:
    """Return, for each frame, the pixel count of each value in `edited_labels`."""
    frame_counts: dict[Index, Counter[int]] = {record.index: Counter() for record in result.frames}
    has_background = result.settings.background != "none"
    # Excluded pixels also have label 0. Only their all-zero memberships distinguish them from the
    # background.
    needs_memberships = has_background and any(record.excluded for record in result.frames)

    def count_block(block: Block, arrays: Arrays) -> None:
        labels = edited_labels.read_block(block)
        counts = frame_counts[block.frame]
        is_labeled = labels != 0
        label_values, pixel_counts = np.unique(labels[is_labeled], return_counts=True)
        counts.update(dict(zip(map(int, label_values), pixel_counts.tolist(), strict=True)))
        if has_background:
            is_background = ~is_labeled
            if needs_memberships:
                is_background &= arrays["memberships"].any(0)
            counts[0] += int(np.count_nonzero(is_background))

    outputs = ("memberships",) if needs_memberships else ()
    result.run_stream(StreamOptions(outputs, count_block, progress=progress, cancel=cancel))
    return list(frame_counts.values())
