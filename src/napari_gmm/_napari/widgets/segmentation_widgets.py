"""The Threshold and Local GMM widgets, which differ only in their settings class."""

from typing import Any, ClassVar

import numpy as np
from magicgui.widgets import CheckBox, Container
from napari.viewer import Viewer

from napari_gmm._errors import InputError
from napari_gmm._napari.controllers.background_runner import BackgroundRunner
from napari_gmm._napari.controllers.frame_task import FrameInspection, is_preview_cropped
from napari_gmm._napari.controllers.preview_controller import PreviewController
from napari_gmm._napari.controllers.recalibration import recalibrate_run
from napari_gmm._napari.controllers.request import RunRequest
from napari_gmm._napari.controllers.run_controller import (
    RunController,
    get_run_state,
    run_state_changed,
)
from napari_gmm._napari.controllers.segmentation_task import RunState
from napari_gmm._napari.controllers.warm_up import start_warm_up
from napari_gmm._napari.layers.removal import make_canvas_current
from napari_gmm._napari.widgets.advanced_section import TOP_FIELD_NAMES, AdvancedSection
from napari_gmm._napari.widgets.batch_handover import open_batch_widget
from napari_gmm._napari.widgets.correction_panel import CorrectionPanel
from napari_gmm._napari.widgets.flat_field_estimator import FlatFieldEstimator
from napari_gmm._napari.widgets.input_fields import InputFields
from napari_gmm._napari.widgets.inspector import InspectorPanel
from napari_gmm._napari.widgets.layer_switcher import LayerSwitcher
from napari_gmm._napari.widgets.layout import (
    CollapsibleSection,
    ScrollFollower,
    create_button,
    create_column,
    create_row,
    make_scrollable,
)
from napari_gmm._napari.widgets.measure_panel import MeasurePanel
from napari_gmm._napari.widgets.result_summary import ResultSummary
from napari_gmm._napari.widgets.reuse_panel import ReusePanel
from napari_gmm._settings import LocalGmmSettings, Settings, ThresholdSettings
from napari_gmm._utils.auxiliary_roles import AUXILIARY_ROLES

_SECTION_SPACING = 2
_STATUS_HEIGHT = 26
_COMPILATION_NOTE = "The first run also compiles."


class SegmentationWidget(Container):
    """The base class of the Threshold and Local GMM widgets.

    Each settings field is an attribute with the name of its setting, such as `classes`.

    Parameters
    ----------
    napari_viewer : napari.Viewer
        The viewer that provides the input layers and receives the output layers.

    Attributes
    ----------
    image, mask, scribbles, flat_field, dark_field : magicgui.widgets.ComboBox
        The input layers.
    outputs : dict of str to magicgui.widgets.CheckBox
        The optional output layers, by name.
    preview : magicgui.widgets.CheckBox
        Whether the current frame is segmented after every change.
    run : magicgui.widgets.PushButton
        Starts a run in a background thread. `busy` is True until its layers have been added.
    """

    settings_class: ClassVar[type[Settings]]

    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__()
        # napari's proxy would slow each redraw, and break comparisons between layers.
        viewer = getattr(napari_viewer, "__wrapped__", napari_viewer)
        self.viewer = viewer
        self.fields = InputFields(viewer, self.settings_class)
        self.runner = BackgroundRunner()
        self.run_controller = RunController(viewer, self.runner, self.native)
        self.preview_controller = PreviewController(viewer, self.fields, self.native)
        self.inspector = InspectorPanel()
        self.correction = CorrectionPanel(viewer, self.fields, self.runner)
        self.measure = MeasurePanel(viewer, self.fields, self._get_completed_run)
        self.summary = ResultSummary(viewer, self.measure)
        self.switcher = LayerSwitcher(
            viewer, self.fields.outputs, self.runner, self.run_controller, self.get_run_state
        )
        self.reuse = ReusePanel(viewer, self.fields, self._get_completed_run, self._start_run)
        self.estimator = FlatFieldEstimator(self.fields)
        self.runners = (
            self.estimator.runner,
            self.runner,
            self.preview_controller.runner,
            self.summary.runner,
            self.correction.alternatives.runner,
            self.measure.runner,
            self.reuse.runner,
        )
        self._displayed_run_state: RunState | None = None
        self._is_correction_deferred = False
        self._build_layout()
        self._connect_signals()
        self._on_theme_changed()
        self.fields.reset_image_fields()

    @property
    def busy(self) -> bool:
        """Whether a run, preview, measurement or file operation is in progress."""
        components = (
            self.run_controller,
            self.preview_controller,
            self.correction,
            self.measure,
            self.reuse.runner,
            self.estimator.runner,
        )
        is_counting = self.summary.runner.is_result_expected
        return is_counting or any(component.is_busy for component in components)

    def _build_layout(self) -> None:
        fields = self.fields
        settings_fields = fields.form.fields
        self.run = create_button(
            "Run", "Segment the whole image.", self.runner, self._on_run_clicked
        )
        self.run.name = "run"
        self.run.native.setStyleSheet("QPushButton { font-weight: bold }")
        self.preview = CheckBox(
            text="Live preview", tooltip="Segment only the frame on screen, at every change."
        )
        self.use_on_folder = create_button(
            "Use on a folder…",
            "Open Batch with these settings and measurements.",
            self.runner,
            self._open_batch_widget,
        )
        self.outputs = fields.outputs
        self.new_scribbles = create_button(
            "New", "Add a layer to scribble in.", self.runner, self.correction.add_scribbles_layer
        )
        self.estimate_flat_field = self.estimator.button
        self.advanced = AdvancedSection(fields, self.new_scribbles, self.estimator)
        # A field in a section is not a child of this container, so it needs an attribute.
        for field in settings_fields.values():
            setattr(self, field.name, field)
        for name in (*AUXILIARY_ROLES, "dark_level", "channels", "unit", "level", "folder"):
            setattr(self, name, getattr(fields, name))
        top_fields = [settings_fields[name] for name in TOP_FIELD_NAMES]
        self.extend([fields.image, fields.file_channel, *top_fields])
        run_row = create_row([self.run, self.preview])
        run_row.native.layout().setStretch(0, 1)
        # Reserved, so that the progress bar does not move the slider while it is dragged.
        self.runner.status_bar.min_height = _STATUS_HEIGHT
        self._run_controls = create_column(
            [
                self.advanced.guessed_fields,
                run_row,
                self.summary.label,
                self.summary.advice,
                self.runner.status_bar,
                self.switcher.container,
            ],
            labels=False,
        )
        self.folds = {
            "Not right?": CollapsibleSection("Not right?", self.correction.container.native),
            "Measure": CollapsibleSection("Measure", self.measure.container.native),
            "Inspect": CollapsibleSection("Inspect", self.inspector),
            "Advanced": CollapsibleSection("Advanced", self.advanced.container.native),
            "Reuse": CollapsibleSection("Export and reuse", self.reuse.container.native),
        }
        correction, measure, *folded_sections = self.folds.values()
        layout = self.native.layout()
        layout.addWidget(self._run_controls.native)
        for qt_widget in (correction, measure, self.use_on_folder.native, folded_sections[0]):
            layout.addSpacing(_SECTION_SPACING)
            layout.addWidget(qt_widget)
        for section in folded_sections[1:]:
            layout.addWidget(section)
        correction.set_open(True)
        measure.set_open(True)
        self._table_follower = ScrollFollower(
            make_scrollable(self), self.measure.tables.container.native
        )

    def _connect_signals(self) -> None:
        viewer = self.viewer
        fields = self.fields
        inspector = self.inspector
        self._event_connections: list[tuple[Any, Any]] = [
            (viewer.dims.events.point, self._on_slider_moved),
            (viewer.dims.events.order, self._on_camera_changed),
            (viewer.scene.camera.events.center, self._on_camera_changed),
            (viewer.scene.camera.events.zoom, self._on_camera_changed),
            (viewer.dims.events.ndisplay, self.switcher.hide_histogram_in_3d),
            (viewer.events.theme, self._on_theme_changed),
            (viewer.layers.events.removing, self._on_layer_removing),
            (viewer.layers.events.removed, self._on_layer_removed),
            (run_state_changed, self._on_run_state_changed),
        ]
        for emitter, slot in self._event_connections:
            emitter.connect(slot)
        self.native.destroyed.connect(self._disconnect_signals)
        self.native_parent_changed.connect(self._on_parent_changed)
        fields.changed.connect(self._on_fields_changed)
        fields.image_changed.connect(self._on_image_changed)
        self.correction.corrected.connect(self._apply_correction)
        self.correction.alternatives.adopted.connect(self._apply_alternative)
        self.run_controller.labels_updated.connect(self._apply_deferred_correction)
        for signal in (self.runner.failed, self.runner.cancelled):  # restarts the alternatives
            signal.connect(self.preview_controller.schedule_refresh, max_args=0)
        self.measure.measured.connect(self._on_measured)
        self.measure.tables.chooser.changed.connect(self._on_measured)
        self.preview.changed.connect(self._on_preview_toggled)
        self.preview_controller.frame_inspected.connect(self._on_frame_inspected)
        self.preview_controller.runner.failed.connect(self._on_preview_failed)
        inspector.histogram_plot.thresholds_dragged.connect(self._set_thresholds)
        inspector.histogram_plot.thresholds_released.connect(self._apply_thresholds)
        inspector.automatic.clicked.connect(self._reset_thresholds)
        inspector.frame_selected.connect(self._select_frame)

    def reset_choices(self, *_: Any) -> None:
        """Update the layer fields. napari calls this whenever the layer list changes."""
        # `_event_connections` is missing during construction, and empty after deletion.
        if getattr(self, "_event_connections", None):
            self.fields.reset_choices()
            self.measure.fields.reset_choices()
            self._refresh_output_controls()

    def _refresh_output_controls(self) -> None:
        self.switcher.refresh_buttons()
        self.reuse.refresh_export_sizes(self.get_run_state())

    def get_run_state(self) -> RunState | None:
        """Return the state of the selected image's latest run, or None if it has no run."""
        return get_run_state(self.viewer, self.fields.image.value)

    def _get_completed_run(self) -> RunState:
        run_state = self.get_run_state()
        if run_state is None or not run_state.is_complete:
            raise InputError(
                "The layer selected in Image has no finished labels. Press Run first, and wait "
                "until the run completes. To measure another layer, choose it in Labels."
            )
        return recalibrate_run(self.viewer, self.fields, run_state)

    def _on_run_clicked(self) -> None:
        self.correction.alternatives.release_selection()
        self._run_segmentation()

    def _run_segmentation(self) -> None:
        self._start_run(self.fields.create_request())

    def _start_run(self, request: RunRequest) -> None:
        self.preview.value = False
        self._is_correction_deferred = False
        self.correction.alternatives.cancel_task()
        self.correction.observe_scribbles()
        self.measure.fields.labels.value = None
        self.run_controller.start_run(request)
        if self._warm_up_thread.is_alive():
            self.runner.show_message(f"Segmenting… {_COMPILATION_NOTE}")

    def _apply_correction(self) -> None:
        """Update the labels: by a run for one small frame, and otherwise by the live preview."""
        run_state = self.get_run_state()
        if run_state is None or self.preview.value:
            return
        if run_state.request.is_large or not run_state.request.is_small_frame:
            self.preview.value = True
        elif self.run_controller.is_computing_early_labels and self.runner.is_result_expected:
            self._is_correction_deferred = True  # or dragging the slider would cancel every run
        else:
            self.runner.call_reporting_errors(self._run_segmentation)

    def _apply_deferred_correction(self) -> None:
        if self._is_correction_deferred:
            self._is_correction_deferred = False
            self._apply_correction()

    def _apply_alternative(self) -> None:
        """Run on the whole image, unless there is only a preview, which follows by itself."""
        if self.get_run_state() is not None:
            self.runner.call_reporting_errors(self._run_segmentation)

    def _open_batch_widget(self) -> None:
        open_batch_widget(self.viewer, self.measure.fields)

    def _set_thresholds(self, thresholds: tuple[float, ...] | None) -> None:
        # A threshold replaces the level that `sensitivity` shifts.
        values = {"thresholds": thresholds} | ({"sensitivity": 0.0} if thresholds else {})
        self.fields.form.update(values)

    def _reset_thresholds(self) -> None:
        self._apply_thresholds(None)

    def _apply_thresholds(self, thresholds: tuple[float, ...] | None) -> None:
        """Set `thresholds` and run again, or use the live preview if the image is large."""
        self._set_thresholds(thresholds)
        run_state = self.get_run_state()
        if not self.preview.value and run_state and not run_state.request.is_large:
            self.runner.call_reporting_errors(self._run_segmentation)
        else:
            self.preview.value = True

    def _select_frame(self, frame_index: tuple[int, ...]) -> None:
        if run_state := self.get_run_state():
            self.viewer.dims.point = run_state.request.snapshot.compute_world_point(
                frame_index, self.viewer
            )

    def _on_fields_changed(self) -> None:
        self.inspector.automatic.enabled = self.fields.form.fields["thresholds"].value is not None
        if self.preview.value:
            self.preview_controller.schedule_refresh()

    def _on_image_changed(self, warning: str) -> None:
        if not (self.run_controller.is_busy or self.runner.is_busy):  # keep why a run is stopping
            self.runner.show_message(warning)
        self.advanced.move_axes_field()
        self.measure.fields.reset_choices()
        self.fields.show_automatic_values({})
        self.preview_controller.schedule_refresh()
        self._on_run_state_changed()
        image = self.fields.image.value
        dtype = image.dtype if image else np.uint16
        is_rgb = image.rgb if image else False
        self._warm_up_thread = start_warm_up(self.settings_class, np.dtype(dtype), is_rgb)

    def _on_run_state_changed(self) -> None:
        if (run_state := self.get_run_state()) is self._displayed_run_state:
            return
        self._displayed_run_state = run_state
        self._refresh_output_controls()
        self.inspector.show_run_state(run_state)
        self.measure.clear_table()
        self.preview_controller.schedule_refresh()
        if run_state is not None:
            self.reuse.update_model(run_state)

    def _on_frame_inspected(self, inspection: FrameInspection | None) -> None:
        self.summary.show_frame(inspection)
        self.inspector.show_frame(inspection)
        self.correction.show_frame(inspection)
        if inspection is None:
            return
        # The inspected run may come from the other method's widget.
        is_same_method = inspection.result.settings.method == self.fields.method
        self.inspector.histogram_plot.setInteractive(is_same_method)
        automatic_values = inspection.record.chosen | {"thresholds": inspection.record.thresholds}
        self.fields.show_automatic_values(automatic_values if is_same_method else {})
        if inspection.preview is not None and not self.run_controller.is_busy:
            is_partial = inspection.snapshot.frame_count > 1 or is_preview_cropped(
                inspection.snapshot
            )
            self.runner.show_message("This is a preview. Run applies it everywhere." * is_partial)

    def _on_measured(self) -> None:
        request = self.measure.request
        # Not after a stroke, which would move the dock while the user paints.
        if request is not None and not request.has_edited_objects:
            self._table_follower.reveal_target()

    def _on_preview_toggled(self, is_enabled: bool) -> None:
        self.preview_controller.set_preview_enabled(is_enabled)
        if not self.run_controller.is_busy:
            note = _COMPILATION_NOTE if self._warm_up_thread.is_alive() else ""
            self.runner.show_message(f"Preparing the preview… {note}".strip() * is_enabled)

    def _on_preview_failed(self, message: str) -> None:
        if not self.run_controller.is_busy and self.preview.value:
            self.runner.show_message(message, error=True)

    def _on_slider_moved(self) -> None:
        self.run_controller.update_current_frame()
        self.preview_controller.schedule_refresh()

    def _on_camera_changed(self) -> None:
        self.preview_controller.on_camera_changed()

    def _on_theme_changed(self) -> None:
        self.inspector.set_theme(self.viewer.theme)
        self.measure.tables.plot.set_theme(self.viewer.theme)

    def _on_layer_removing(self) -> None:
        """Prevent the crash described in `make_canvas_current` when the user removes a layer."""
        make_canvas_current(self.viewer)

    def _on_layer_removed(self, event: Any) -> None:
        self.run_controller.on_layer_removed(event.value)
        if self.preview_controller.is_live_preview(event.value):
            self.preview.value = False
        self._on_run_state_changed()

    def _on_parent_changed(self) -> None:
        if self.native.parent() is None:  # the dock was closed
            self.preview.value = False
            self.correction.alternatives.cancel_task()
            for runner in self.runners:
                runner.cancel_task()

    def _disconnect_signals(self) -> None:
        """Close the runners and disconnect when Qt deletes the dock. No field may be read here."""
        for runner in self.runners:
            runner.close()
        for emitter, slot in self._event_connections:
            emitter.disconnect(slot)
        self._event_connections = []
        self.fields.observe_layers([])


class ThresholdWidget(SegmentationWidget):
    """The widget of `napari_gmm.threshold`. See `SegmentationWidget`."""

    settings_class = ThresholdSettings


class LocalGmmWidget(SegmentationWidget):
    """The widget of `napari_gmm.local_gmm`. See `SegmentationWidget`."""

    settings_class = LocalGmmSettings
