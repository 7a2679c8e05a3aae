"""The line below Run: the count, the size and the confidence of the frame on screen."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from napari.components import ViewerModel

from napari_gmm._api import measure_objects
from napari_gmm._errors import InputError
from napari_gmm._inputs.validation import get_class_count
from napari_gmm._napari.controllers.background_runner import BackgroundRunner, TaskContext
from napari_gmm._napari.controllers.frame_task import FrameInspection, is_preview_cropped
from napari_gmm._napari.controllers.measurement_request import get_label_array
from napari_gmm._napari.layers.output_layers import OutputLayerManager
from napari_gmm._napari.widgets.formatting import (
    format_number,
    format_object_count,
    format_size_unit,
)
from napari_gmm._napari.widgets.layout import create_status_label
from napari_gmm._napari.widgets.measure_panel import MeasurePanel
from napari_gmm._settings import AUTO, ObjectSettings
from napari_gmm._utils.axis_codes import FRAME_AXES, SPACE_AXES, select_axes
lazy from napari_gmm._measure.class_table import list_class_labels
lazy from napari_gmm._measure.column_units import resolve_column_units

# The fields of ObjectSettings that decide which objects there are.
_COUNT_SETTING_NAMES = ("min_size", "max_size", "exclude_border", "fill_holes", "split")
_TOOLTIP = (
    "<p>The objects of the frame on screen, with the sizes and splitting set under Measure. "
    "The last figure is the expected overlap (Dice) with a careful manual outline.</p>"
)


class ResultSummary:
    """Counts the objects of the inspected frame in the background, and shows one line."""

    def __init__(self, viewer: ViewerModel, measure: MeasurePanel) -> None:
        self._viewer = viewer
        self._measure = measure
        self._inspection: FrameInspection | None = None
        self.runner = BackgroundRunner()
        self.label = create_status_label()
        self.label.tooltip = _TOOLTIP
        self.label.native.setStyleSheet("QLabel { font-weight: bold; padding: 2px 0 }")
        self.advice = create_status_label()
        self.show_frame(None)
        measure.form.changed.connect(self._refresh_line)
        measure.measured.connect(self._refresh_line)

    def show_frame(self, inspection: FrameInspection | None) -> None:
        self._inspection = inspection
        self.advice.value = "" if inspection is None else inspection.record.advice
        self.advice.visible = bool(self.advice.value)
        self._refresh_line()

    def _refresh_line(self) -> None:
        inspection = self._inspection
        self.runner.cancel_task()
        self.label.visible = inspection is not None
        if inspection is None:
            self.label.value = ""
            return
        settings = ObjectSettings()
        with suppress(InputError):  # reported by Measure objects
            settings = self._measure.form.read_settings()
        class_labels = np.atleast_1d(
            settings.label or list_class_labels(inspection.result.settings)[-1]
        )
        if summary := self._get_measured_summary(inspection, settings):
            self._show_summary(inspection, class_labels, inspection.flat_index, summary)
        elif (labels := self._get_labels(inspection)) is not None:
            count_objects = partial(_count_objects, inspection, labels, settings, class_labels)
            on_done = partial(self._show_summary, inspection, class_labels, 0)
            self.runner.start_task(count_objects, on_done)
        else:
            self._show_summary(inspection, class_labels, 0, None)

    def _get_measured_summary(
        self, inspection: FrameInspection, settings: ObjectSettings
    ) -> Mapping[str, Any] | None:
        """Return the summary of the Measure section if it has the inspected objects."""
        request = self._measure.request
        measurement = self._measure.measurement
        if measurement is None or request is None or request.run_state is None:
            return None
        is_same_run = request.run_state.calibrated_result is inspection.result
        is_current = request.has_edited_objects or request.object_settings == settings
        return measurement.objects.summary if is_same_run and is_current else None

    def _get_labels(self, inspection: FrameInspection) -> Any:
        """Return the labels that contain the inspected frame, or None if they are too large."""
        snapshot = inspection.snapshot
        if is_preview_cropped(snapshot):
            return None
        if inspection.preview is not None:
            return inspection.preview.alignment.drop_singleton_axes(inspection.preview.data)
        layer = OutputLayerManager(self._viewer, snapshot).find_layer("labels")
        return get_label_array(layer, snapshot) if layer and inspection.is_complete else None

    def _show_summary(
        self,
        inspection: FrameInspection,
        class_labels: np.ndarray,
        row: int,
        summary: Mapping[str, Any] | None,
    ) -> None:
        """Show `row` of `Objects.summary`, or without one the size of the classes."""
        record = inspection.record
        result = inspection.result
        pixel_size = resolve_column_units(result).pixel_size
        parts = []
        class_size = pixel_size * int(np.isin(record.labels, class_labels) @ record.sizes)
        size = class_size
        if summary is not None:
            size = _get_total_size(summary)[row]
            parts.append(format_object_count(int(summary["object_count"][row])))
        fraction = size / max(pixel_size * sum(record.sizes), pixel_size)
        parts.append(f"{format_number(size)} {format_size_unit(result)} ({fraction:.1%})")
        text = ", ".join(parts)
        if len(record.labels) > 2 or result.settings.background == "none":
            text = f"Label {', '.join(map(str, class_labels))}: {text}"
        if getattr(inspection.run_state.request.settings, "classes", None) == AUTO:
            text = f"{get_class_count(result.settings)} classes found. {text}"
        if record.status in ("ok", "fewer classes"):
            text += f", {record.quality:.0%} sure"
        if record.status != "ok":
            text += f". {record.message.removesuffix(record.advice).rstrip()}"
        elif class_size and not size:
            text += ". The filters under Measure drop every object."
        self.label.value = text


def _count_objects(
    inspection: FrameInspection,
    labels: Any,
    settings: ObjectSettings,
    class_labels: np.ndarray,
    context: TaskContext,
) -> Mapping[str, Any]:
    """Return `Objects.summary` of the inspected frame. A preview has no other frame."""
    axes = inspection.snapshot.label_axes
    frame_indices = iter(inspection.record.index)
    key = [
        (0 if inspection.preview else next(frame_indices)) if code in FRAME_AXES else slice(None)
        for code in axes
    ]
    result_settings = inspection.result.settings
    return measure_objects(
        np.isin(np.asarray(labels[*key]), class_labels),
        axes=select_axes(axes, SPACE_AXES),
        spacing=result_settings.spacing,
        instances=False,
        cancel=context.cancel_event,
        **{name: getattr(settings, name) for name in _COUNT_SETTING_NAMES},
    ).summary


def _get_total_size(summary: Mapping[str, Any]) -> np.ndarray:
    prefixes = ("object_length", "object_area", "object_volume")
    return next(
        summary[name] for name in summary if name.startswith(prefixes) and "fraction" not in name
    )
