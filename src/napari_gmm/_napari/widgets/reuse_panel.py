"""The "Export and reuse" section: settings, models, exported results and generated code."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from napari.components import ViewerModel
from qtpy.QtWidgets import QApplication

from napari_gmm._errors import InputError
from napari_gmm._napari.controllers.background_runner import BackgroundRunner
from napari_gmm._napari.controllers.code_export import (
    generate_command,
    generate_python_code,
    get_settings_to_save,
)
from napari_gmm._napari.controllers.export import compute_export_sizes, create_export_task
from napari_gmm._napari.controllers.recalibration import read_measured_settings
from napari_gmm._napari.controllers.request import RunRequest
from napari_gmm._napari.controllers.segmentation_task import RunState
from napari_gmm._napari.widgets.dialogs import JSON_FILE_FILTER, get_open_path, get_save_path
from napari_gmm._napari.widgets.export_choices import ExportChoices
from napari_gmm._napari.widgets.input_fields import InputFields
from napari_gmm._napari.widgets.layout import create_button, create_column, create_grid
from napari_gmm._result import Model, load_model
from napari_gmm._settings_file import load_settings, save_settings

_EXPORT_FILE_FILTER = "OME-TIFF (*.ome.tif);;OME-Zarr (*.ome.zarr);;NIfTI (*.nii.gz *.nii)"


class ReusePanel:
    """Saves and loads settings and models, exports output layers, and copies equivalent code."""

    def __init__(
        self,
        viewer: ViewerModel,
        fields: InputFields,
        get_completed_run: Callable[[], RunState],
        start_run: Callable[[RunRequest], None],
    ) -> None:
        self._viewer = viewer
        self._fields = fields
        self._get_completed_run = get_completed_run
        self._start_run = start_run
        self.runner = BackgroundRunner()
        self._get_model: Callable[[], Model] | None = None
        actions: dict[str, tuple[Callable[[], None], str]] = {
            "Save settings…": (self._save_settings, "For this widget, Python or the command line."),
            "Load settings…": (self._load_settings, "Fill in the fields from a settings file."),
            "Save model…": (self._save_model, "Save the classes that were fitted to this image."),
            "Load model…": (self._load_model, "Read a saved model, to apply it."),
            "Export results…": (
                self._export_results,
                "Save the ticked layers with their calibration.",
            ),
            "Copy Python": (self._copy_python, "Copy the call that gives the same labels."),
            "Copy command": (self._copy_command, "Copy the command that gives the same labels."),
            "Apply model": (
                self._apply_model,
                "Label the chosen image with the model that was last fitted or loaded.",
            ),
            "Adapt model": (
                partial(self._apply_model, adapts_model=True),
                "Fit the chosen image with what that model's strokes and settings taught.",
            ),
        }
        self.buttons = {
            text.rstrip("…"): create_button(text, tooltip, self.runner, action)
            for text, (action, tooltip) in actions.items()
        }
        self.export_choices = ExportChoices()
        export_button = self.buttons["Export results"]
        other_buttons = [button for button in self.buttons.values() if button is not export_button]
        self.container = create_column(
            [
                self.export_choices.container,
                export_button,
                create_grid(other_buttons, 2),
                self.runner.status_bar,
            ],
            labels=False,
        )

    def refresh_export_sizes(self, run_state: RunState | None) -> None:
        byte_counts = {}
        if run_state is not None and run_state.is_complete:
            byte_counts = compute_export_sizes(self._viewer, run_state)
        self.export_choices.show_sizes(byte_counts)

    def update_model(self, run_state: RunState) -> None:
        """Select the model of a completed run for Apply model, if that run fitted one."""
        if run_state.is_complete and run_state.request.model is None:
            self._get_model = lambda: run_state.result.model

    def _save_settings(self) -> None:
        settings = get_settings_to_save(self._fields)
        if path := get_save_path(
            self.container.native, "Save settings", "settings.json", JSON_FILE_FILTER
        ):
            save_settings(settings, path)
            self._show_saved_paths([path])

    def _load_settings(self) -> None:
        if path := get_open_path(self.container.native, "Load settings", JSON_FILE_FILTER):
            self._fields.load_settings(load_settings(path))
            self.runner.show_message(f"Loaded {path}.")

    def _save_model(self) -> None:
        run_state = self._get_completed_run()
        settings = read_measured_settings(self._fields)
        updates = {
            "spacing": run_state.request.settings.spacing,
            "unit": settings.unit,
            "objects": settings.objects,
        }

        def write_model(path: Path) -> None:
            model = run_state.result.model
            replace(model, settings=model.settings.model_copy(update=updates)).save(path)

        if path := get_save_path(
            self.container.native, "Save model", "model.json", JSON_FILE_FILTER
        ):
            self.runner.start_task(
                lambda _: write_model(path), lambda _: self._show_saved_paths([path])
            )

    def _load_model(self) -> None:
        def on_model_loaded(model: Model) -> None:
            self._get_model = lambda: model
            if model.settings.objects is not None:
                self._fields.load_measurement_settings(model.settings)
            self.runner.show_message(f"Loaded {path}. Choose an image and press Apply model.")

        if path := get_open_path(self.container.native, "Load model", JSON_FILE_FILTER):
            self.runner.start_task(lambda _: load_model(path), on_model_loaded, "Loading…")

    def _apply_model(self, adapts_model: bool = False) -> None:
        if self._get_model is None:
            raise InputError(
                "Apply model has no model: none has been fitted or loaded. Press Run on an image, "
                "or press Load model."
            )
        request = replace(self._fields.create_request(), adapts_model=adapts_model)
        get_model = self._get_model
        self.runner.start_task(lambda _: replace(request, model=get_model()), self._start_run)

    def _export_results(self) -> None:
        run_state = self._get_completed_run()
        default_name = f"{run_state.request.snapshot.name}_labels.ome.tif"
        if path := get_save_path(
            self.container.native, "Export results", default_name, _EXPORT_FILE_FILTER
        ):
            roles = self.export_choices.selected_roles
            export_task = create_export_task(self._viewer, run_state, path, roles)
            self.runner.start_task(
                export_task, lambda result: self._show_saved_paths(*result), "Saving…"
            )

    def _show_saved_paths(self, paths: list[Path], notes: Sequence[str] = ()) -> None:
        file_names = ", ".join(path.name for path in paths)
        self.runner.show_message(" ".join([f"Saved {file_names} in {paths[0].parent}.", *notes]))

    def _copy_python(self) -> None:
        self._copy_to_clipboard(generate_python_code(self._fields))

    def _copy_command(self) -> None:
        self._copy_to_clipboard(*generate_command(self._fields))

    def _copy_to_clipboard(self, text: str, note: str = "") -> None:
        if clipboard := QApplication.clipboard():
            clipboard.setText(text)
        self.runner.show_message(f"Copied. {note}\n{text}")
