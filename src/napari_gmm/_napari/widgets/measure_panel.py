"""The Measure section: its fields, the objects layers, and the tables."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from napari.components import ViewerModel
from napari.layers import Labels
from psygnal import Signal

from napari_gmm._errors import InputError
from napari_gmm._napari.controllers.background_runner import BackgroundRunner
from napari_gmm._napari.controllers.measurement_request import (
    MeasurementRequest,
    create_measurement_request,
    find_measured_grid,
    get_label_array,
)
from napari_gmm._napari.controllers.measurement_task import Measurement, compute_measurement
from napari_gmm._napari.controllers.object_locator import ObjectLocator
from napari_gmm._napari.controllers.recalibration import find_calibration_snapshot
from napari_gmm._napari.controllers.run_controller import get_run_state
from napari_gmm._napari.controllers.segmentation_task import RunState
from napari_gmm._napari.layers.objects_layers import set_class_features, show_objects_layers
from napari_gmm._napari.layers.output_layers import (
    OutputLayerManager,
    compute_fingerprint,
    is_painted,
)
from napari_gmm._napari.layers.paint_observer import PaintObserver
from napari_gmm._napari.layers.snapshot import get_level_data
from napari_gmm._napari.widgets.dialogs import get_save_path
from napari_gmm._napari.widgets.formatting import format_object_count, format_units
from napari_gmm._napari.widgets.input_fields import InputFields
from napari_gmm._napari.widgets.layout import (
    CollapsibleSection,
    align_captions,
    create_button,
    create_column,
    create_row,
)
from napari_gmm._napari.widgets.measure_fields import MeasureFields
from napari_gmm._napari.widgets.table_panel import MeasuredTable, TablePanel
from napari_gmm._settings import ObjectSettings
from napari_gmm._utils.csv_file import write_csv
from napari_gmm._utils.units import LENGTH_UNITS
lazy from napari_gmm._measure.column_units import Table

_BASIC_FIELD_NAMES = ("min_size", "split")
_CLASSES_CAPTION = "Size of each label"
_MAX_REMEASURED_PIXELS = 2**25  # larger layers are not measured after every stroke


class MeasurePanel:
    """Measures the current data of a Labels layer, including manual edits."""

    measured = Signal()  # the tables have changed

    def __init__(
        self, viewer: ViewerModel, inputs: InputFields, get_completed_run: Callable[[], RunState]
    ) -> None:
        self._viewer = viewer
        self._inputs = inputs
        self._get_completed_run = get_completed_run
        self.runner = BackgroundRunner()
        self.form = inputs.objects
        self.fields = MeasureFields(viewer, inputs)
        self.objects = create_button(
            "Measure objects",
            "Number the separate objects, and measure each of them.",
            self.runner,
            self._on_objects_clicked,
        )
        self.classes = create_button(
            "Total sizes",
            "Measure the whole area or volume of each label.",
            self.runner,
            self._on_classes_clicked,
        )
        self.export = create_button(
            "Save CSV…", "Save the table below.", self.runner, self._export_table
        )
        self.tables = TablePanel(viewer, self.export)
        self._build_layout()
        self.request: MeasurementRequest | None = None  # of the tables
        self.measurement: Measurement | None = None  # None for the table of classes
        self._paint_observer = PaintObserver(self.container.native, self._on_objects_edited)
        self.fields.labels.changed.connect(self.show_units)
        inputs.changed.connect(self.show_units)

    @property
    def is_busy(self) -> bool:
        return self.runner.is_busy or self._paint_observer.is_pending

    def _build_layout(self) -> None:
        form_fields = self.form.fields
        self._basic_column = create_column(
            [self.fields.labels, *(form_fields[name] for name in _BASIC_FIELD_NAMES)]
        )
        positioned_names = (*_BASIC_FIELD_NAMES, "children")
        self._options_column = create_column(
            [
                *(field for name, field in form_fields.items() if name not in positioned_names),
                self._inputs.form.fields["frame_interval"],
                self.fields.intensity_images,
                self.fields.parents,
            ]
        )
        self._more_options = create_column(
            [self._options_column, form_fields["children"]], labels=False
        )
        self.options = CollapsibleSection("More options", self._more_options.native, nested=True)
        self.container = create_column(
            [
                self._basic_column,
                create_row([self.objects, self.classes]),
                self.runner.status_bar,
                self.tables.container,
            ],
            labels=False,
        )
        self.container.native.layout().insertWidget(1, self.options)

    def clear_table(self) -> None:
        """Cancel any measurement, and discard the tables and the message."""
        self.runner.cancel_task()
        self.runner.show_message("")
        self._show_tables({}, None, None)

    def show_units(self) -> None:
        """Show the unit of the sizes, which is that of the layer to measure."""
        with suppress(InputError):  # reported by the next run or measurement
            if (layer := self.fields.get_selected_layer(self.fields.labels)) is None:
                snapshot = find_calibration_snapshot(self._inputs)
            else:
                snapshot, _, _ = find_measured_grid(self.fields, layer)
            spacing_override = self._inputs.form.read_settings().spacing
            spacing, unit = self._inputs.resolve_calibration(snapshot, spacing_override)
            symbol = LENGTH_UNITS[unit].symbol if unit else ""
            if (units := format_units(spacing or snapshot.spacing, symbol)) != self.form.units:
                self.form.show_units(*units)
                for column in (self._basic_column, self._options_column):
                    align_captions(column)

    def _create_request(self, settings: ObjectSettings) -> MeasurementRequest:
        return create_measurement_request(self.fields, settings, self._get_completed_run)

    def _on_objects_clicked(self) -> None:
        labels_field = self.fields.labels
        active_layer = self._viewer.layers.selection.active
        has_choice = labels_field.value is not None or get_run_state(
            self._viewer, self._inputs.image.value
        )
        if not has_choice and active_layer in labels_field.choices:
            labels_field.value = active_layer
        self._measure_objects(self._create_request(self.form.read_settings()))

    def _on_objects_edited(self) -> None:
        if self.request is not None:
            settings = self.request.object_settings
            self.runner.call_reporting_errors(
                lambda: self._measure_objects(self._create_request(settings))
            )

    def _measure_objects(self, request: MeasurementRequest, csv_path: Path | None = None) -> None:
        on_done = partial(self._show_objects, request, csv_path)
        self.runner.start_task(partial(compute_measurement, request), on_done, "Measuring…")

    def _show_objects(
        self, request: MeasurementRequest, csv_path: Path | None, measurement: Measurement
    ) -> None:
        snapshot = request.snapshot
        objects = measurement.objects
        manager = OutputLayerManager(self._viewer, snapshot)
        settings = {"objects": request.object_settings.model_dump(mode="json")}
        if request.run_state is not None:
            settings |= request.run_state.calibrated_result.settings.model_dump(mode="json")
        layer, child_layers = show_objects_layers(
            manager,
            request.layer,
            objects,
            measurement.layer_spec,
            measurement.child_specs,
            settings,
        )
        is_time_series = snapshot.frame_count > 1 and "I" not in snapshot.layer_axes
        tables = {
            "Objects": MeasuredTable(objects.table, "objects", layer),
            "Per frame": MeasuredTable(objects.summary, "frames", is_plotted=is_time_series),
        }
        for name, child in objects.children.items():
            tables[f"{name} objects"] = MeasuredTable(child.table, name, child_layers[name])
        if measurement.parent_table is not None:
            parents = self.fields.parents.value
            parent_layer = parents if isinstance(parents, Labels) else None
            tables["Parents"] = MeasuredTable(measurement.parent_table, "parents", parent_layer)
        sentences = [_format_found_objects(len(objects), snapshot.frame_count), request.note]
        if request.has_edited_objects:
            sentences.append(f"Your edits count. Delete {layer.name!r} to discard them.")
        self.runner.show_message(" ".join(filter(None, [*sentences, *manager.notes])))
        self._inputs.measures_objects = True
        self._show_tables(tables, request, measurement, csv_path)
        if layer.data.size <= _MAX_REMEASURED_PIXELS:
            self._paint_observer.observe_layer(layer)

    def _on_classes_clicked(self) -> None:
        self._measure_classes(self._create_class_request())

    def _create_class_request(self) -> MeasurementRequest:
        if (layer := self.fields.get_selected_layer(self.fields.labels)) is not None:
            raise InputError(
                f"Total sizes needs the classes of a run, but Labels is {layer.name!r}. Press "
                "Measure objects and choose Per frame for its total size."
            )
        request = self._create_request(ObjectSettings())
        layer = OutputLayerManager(self._viewer, request.snapshot).find_layer("labels")
        signature = (request.signature, compute_fingerprint(get_level_data(layer, 0)))
        return replace(request, layer=layer, signature=signature)

    def _measure_classes(self, request: MeasurementRequest, csv_path: Path | None = None) -> None:
        assert request.run_state is not None
        result = request.run_state.calibrated_result
        # For unedited labels, the result already has the pixel counts.
        is_edited = is_painted(request.layer)
        labels = get_label_array(request.layer, request.snapshot) if is_edited else None
        self.runner.start_task(
            lambda context: result.class_table(
                labels=labels,
                frame_times=request.frame_times,
                progress=context.report_progress,
                cancel=context.cancel_event,
            ),
            partial(self._show_classes, request, csv_path),
            "Measuring…",
        )

    def _show_classes(
        self, request: MeasurementRequest, csv_path: Path | None, table: Table
    ) -> None:
        set_class_features(request.layer, table, request.snapshot.frame_count)
        tables = {_CLASSES_CAPTION: MeasuredTable(table, "classes")}
        self._show_tables(tables, request, None, csv_path)

    def _show_tables(
        self,
        tables: dict[str, MeasuredTable],
        request: MeasurementRequest | None,
        measurement: Measurement | None,
        csv_path: Path | None = None,
    ) -> None:
        self.request = request
        self.measurement = measurement
        self._paint_observer.observe_layer(None)
        locator = (
            ObjectLocator(self._viewer, request.snapshot, request.spacing) if request else None
        )
        self.tables.show_tables(tables, locator)
        self.show_units()
        self.measured.emit()
        if csv_path is not None:
            self._save_table(csv_path)

    def _export_table(self) -> None:
        """Save the table, after measuring again if the labels or their calibration changed."""
        table = self.tables.current_table
        assert table is not None
        assert self.request is not None
        default_name = f"{self.request.snapshot.name} {table.file_suffix}.csv"
        if not (path := get_save_path(self.tables.view, "Save table", default_name, "CSV (*.csv)")):
            return
        signature = self.request.signature
        if self.measurement is None:
            request = self._create_class_request()
            measure = self._measure_classes
        else:
            request = self._create_request(self.request.object_settings)
            measure = self._measure_objects
        if request.signature == signature:
            self._save_table(path)
        else:
            measure(request, path)

    def _save_table(self, path: Path) -> None:
        table = self.tables.current_table
        assert table is not None
        self.runner.start_task(
            lambda _: write_csv(path, table.columns),
            lambda _: self.runner.show_message(f"Saved {path}."),
        )


def _format_found_objects(object_count: int, frame_count: int) -> str:
    text = f"Found {format_object_count(object_count)}"
    if frame_count > 1:
        text += f" in {frame_count:,} frames, {object_count / frame_count:,.1f} a frame"
    return f"{text}."
