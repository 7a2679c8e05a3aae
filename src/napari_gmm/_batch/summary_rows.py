"""Builds the rows of summary.csv for one image: one row per frame."""

from math import isnan

import numpy as np

from napari_gmm._batch.provenance import Row
from napari_gmm._measure.class_table import list_class_labels
from napari_gmm._measure.column_units import Table, build_frame_columns, resolve_column_units
from napari_gmm._measure.frame_times import get_frame_times
from napari_gmm._result import Result


def build_frame_rows(
    result: Result, object_summary: Table | None, unmixed_counts: np.ndarray | None
) -> list[Row]:
    """`object_summary` is `Objects.summary`, or None if objects were not requested.

    `unmixed_counts` is from `sum_volume_fractions`, or None if those were not requested.
    """
    units = resolve_column_units(result)
    min_size = result.settings.objects.min_size if result.settings.objects else 0
    ndim = len(units.spacing)
    size_unit = f"{units.symbol or 'spacing'}{ndim if ndim > 1 else ''}"
    if result.settings.spacing is None or (units.pixel_size == 1 and not units.symbol):
        size_unit = "pixels"
    frame_columns = build_frame_columns(
        result.axes, np.ones(len(result.frames), int), get_frame_times(result)
    )
    object_columns = {
        "objects" if name == "object_count" else name: column.tolist()
        for name, column in (object_summary or {}).items()
        if name not in frame_columns
    }
    labels = list_class_labels(result.settings)
    rows = []
    for frame_index, frame in enumerate(result.frames):
        sizes = dict(zip(frame.labels, frame.sizes, strict=True))
        means = dict(zip(frame.labels, frame.means.mean(1).tolist(), strict=True))
        row: Row = {"frame": frame_index, "status": frame.status, "note": frame.odd}
        if "time_s" in frame_columns:
            row["time_s"] = float(frame_columns["time_s"][frame_index])
        if "classes" in frame.chosen:
            row["classes"] = frame.chosen["classes"]
        row["quality"] = frame.quality
        row |= {f"threshold_{index}": value for index, value in enumerate(frame.thresholds, 1)}
        row |= {f"size_{label}": sizes.get(label, 0) * units.pixel_size for label in labels}
        if unmixed_counts is not None:
            for label, count in zip(labels, unmixed_counts[frame_index].tolist(), strict=True):
                row[f"unmixed_size_{label}"] = count * units.pixel_size
        row["size_unit"] = size_unit
        row |= {f"mean_{label}": means.get(label) for label in labels}
        for name, values in object_columns.items():
            row[name] = None if isnan(values[frame_index]) else values[frame_index]
        if object_columns and min_size:
            row["min_size"] = min_size
        row["axes"] = result.axes.axis_codes
        row["spacing"] = " ".join(f"{value:.7g}" for value in result.settings.spacing or ())
        rows.append(row)
    return rows
