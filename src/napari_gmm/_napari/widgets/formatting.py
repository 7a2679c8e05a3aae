"""Status messages, table columns and plot series that are derived from results."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from napari_gmm._execution.frame_records import FrameRecord
from napari_gmm._measure.column_units import resolve_column_units
from napari_gmm._napari.controllers.segmentation_task import RunState
from napari_gmm._result import Result

_EXPONENT_BY_NDIM = {1: "", 2: "²", 3: "³"}
_BYTE_UNITS = ("bytes", "kB", "MB", "GB", "TB")


def format_run_summary(run_state: RunState, store_path: str) -> str:
    """Return the status message of a completed run. `store_path` is "" for in-memory labels."""
    records = run_state.result.frames
    flagged_count = len(run_state.result.odd_frames)
    summary = "" if len(records) == 1 else f"Segmented {len(records):,} frames."
    if flagged_count and len(records) > 1:
        summary += f" {flagged_count:,} to check: see Inspect > Time."
    elif flagged_count and not records[0].advice:  # the advice has its own line
        summary = records[0].message
    missing_outputs = set(run_state.request.outputs) - set(run_state.result.outputs)
    if missing_outputs & {"corrected", "additive_background"}:
        summary += " A corrected image needs Remove background or a flat field."
    if store_path and run_state.request.store_directory:
        summary += f" The labels are stored in {store_path}."
    elif store_path:
        summary += f" The labels are in {store_path}, which is deleted unless you paint on them."
    return summary.strip()


def format_frame_status(record: FrameRecord) -> str:
    """Return the frame's index, status and warnings as one message."""
    prefix = f"Frame {', '.join(map(str, record.index))}: " if record.index else ""
    sentences = [record.message]
    if record.odd not in record.message:
        sentences.append(record.odd)
    if not record.converged:
        sentences.append("The fit had not converged when it stopped.")
    return prefix + " ".join(filter(None, sentences))


def format_size_unit(result: Result) -> str:
    """Return the unit of an area or volume, such as µm²."""
    units = resolve_column_units(result)
    return format_units(tuple(units.spacing.values()), units.symbol.replace("um", "µm"))[1]


def format_units(spacing: Sequence[float], symbol: str) -> tuple[str, str]:
    """Return the unit of a length, and of an area or volume. `symbol` is "" without a unit."""
    if not symbol and set(spacing) <= {1}:
        return "pixels", "voxels" if len(spacing) == 3 else "pixels"
    length_unit = symbol or "units"
    return length_unit, length_unit + _EXPONENT_BY_NDIM.get(len(spacing), "")


def format_byte_count(byte_count: int) -> str:
    """Return a size with at most 3 significant digits, such as "1.1 GB"."""
    size = float(f"{byte_count:.3g}")
    exponent = min(int(np.log10(max(size, 1))) // 3, len(_BYTE_UNITS) - 1)
    return f"{size / 1000**exponent:g} {_BYTE_UNITS[exponent]}"


def format_number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"


def format_object_count(object_count: int) -> str:
    return f"{object_count:,} object{'s' * (object_count != 1)}"


def build_class_columns(record: FrameRecord, result: Result) -> dict[str, Any]:
    """Return the columns of the Statistics tab by caption, with one row per class."""
    pixel_counts = np.array(record.sizes, float)
    fractions = pixel_counts / max(pixel_counts.sum(), 1)
    return {
        "label": record.labels,
        "mean": [_format_channel_values(means) for means in record.means],
        "spread": [_format_channel_values(sigmas) for sigmas in record.sigmas],
        format_size_unit(result): pixel_counts * resolve_column_units(result).pixel_size,
        "share": [f"{fraction:.1%}" for fraction in fractions],
    }


def build_time_series(result: Result, metric: str) -> dict[int, np.ndarray]:
    """Return the per-frame values of `metric` by label, with NaN where a label is absent.

    `metric` is "size", "mean" or "quality". Quality is not per label, and has the key 0.
    """
    records = result.frames
    if metric == "quality":
        return {0: np.array([record.quality for record in records])}
    pixel_size = resolve_column_units(result).pixel_size
    series_by_label: dict[int, np.ndarray] = {}
    for flat_index, record in enumerate(records):
        values = record.means.mean(1) if metric == "mean" else np.multiply(record.sizes, pixel_size)
        for label, value in zip(record.labels, values, strict=True):
            if label not in series_by_label:
                series_by_label[label] = np.full(len(records), np.nan)
            series_by_label[label][flat_index] = value
    if metric == "size":  # the background's size would dominate the y range
        series_by_label.pop(0, None)
    return series_by_label


def _format_channel_values(values: np.ndarray) -> float | str:
    """Join the values of several channels. A single value is left for the table to format."""
    return float(values[0]) if len(values) == 1 else ", ".join(f"{value:.3g}" for value in values)
