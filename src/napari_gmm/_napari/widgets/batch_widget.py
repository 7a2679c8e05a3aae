"""The Batch widget, which calls `run_batch` on a directory, with progress and cancellation."""

from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any, get_args

from magicgui.types import FileDialogMode
from magicgui.widgets import CheckBox, ComboBox, Container, FileEdit
from qtpy.QtCore import QUrl
from qtpy.QtGui import QDesktopServices

from napari_gmm._batch.options import CONTACT_SHEET_FILE_NAME, BatchOptions, BatchOutputName
from napari_gmm._errors import InputError
from napari_gmm._napari.controllers.background_runner import BackgroundRunner, TaskContext
from napari_gmm._napari.controllers.batch_inputs import BatchInputs
from napari_gmm._napari.widgets.dialogs import JSON_FILE_FILTER, get_open_path
from napari_gmm._napari.widgets.layout import (
    CollapsibleSection,
    create_button,
    create_column,
    create_grid,
    create_row,
    make_scrollable,
)
from napari_gmm._napari.widgets.object_form import SETTINGS_CLASS_BY_METHOD, ObjectForm
from napari_gmm._napari.widgets.settings_form import SettingsForm
from napari_gmm._settings import ObjectSettings, Settings
from napari_gmm._settings_file import load_settings
from napari_gmm._utils.auxiliary_roles import AUXILIARY_ROLES
lazy from napari_gmm._batch.run import BatchReport, run_batch

_BASIC_FIELD_NAMES = ("axes", "classes", "background", "channel", "stain")
_CAPTION_BY_FLAG = {
    "--axes": "Axes",
    "--overwrite": "Overwrite",
    "--unit": "Unit",
    "--spacing": "Spacing",
    "--stack-axis": "Stack files as",
    "--recursive": "Subfolders",
    "--outputs": "Also write",
}
_CAPTION_BY_OUTPUT = {
    "objects": "object table",
    "instances": "object image",
    "additive_background": "additive light",
}
_MAX_DISPLAYED_MESSAGES = 3


class BatchWidget(Container):
    """Segments every image in an input directory and writes the results to an output directory."""

    def __init__(self) -> None:
        super().__init__()
        self.runner = BackgroundRunner()
        self.folder = FileEdit(
            mode=FileDialogMode.EXISTING_DIRECTORY, label="Images", tooltip="The folder to segment."
        )
        self.output = FileEdit(
            mode=FileDialogMode.EXISTING_DIRECTORY,
            label="Results",
            tooltip="The folder for the results.",
        )
        self.method = ComboBox(label="Method", choices=list(SETTINGS_CLASS_BY_METHOD.items()))
        self.forms: dict[type, SettingsForm[Any]] = {
            settings_class: SettingsForm(settings_class)
            for settings_class in SETTINGS_CLASS_BY_METHOD.values()
        }
        self.batch = SettingsForm(BatchOptions, skip=("outputs", *AUXILIARY_ROLES))
        self.objects = ObjectForm()
        option_fields = BatchOptions.model_fields
        self.files = {
            name: FileEdit(
                label=option_fields[name].title, tooltip=f"<p>{option_fields[name].description}</p>"
            )
            for name in AUXILIARY_ROLES
        }
        outputs_tooltip = f"<p>{option_fields['outputs'].description}</p>"
        self.outputs = {
            name: CheckBox(
                text=_CAPTION_BY_OUTPUT.get(name, name.replace("_", " ")), tooltip=outputs_tooltip
            )
            for name in get_args(BatchOutputName)
            if name != "labels"
        }
        self.use_layers = CheckBox(visible=False)
        self.use_layers.min_width = 1
        self._layer_inputs: BatchInputs | None = None
        self.load = create_button(
            "Load settings…", "Fill in the fields from a file.", self.runner, self._load_settings
        )
        self.run = create_button(
            "Run", "Segment every image in the folder.", self.runner, self._start_batch
        )
        self.sheet = create_button(
            "Open contact sheet", "In your browser.", self.runner, self._open_contact_sheet
        )
        self.sheet.enabled = False
        self._last_output_directory = Path()
        self._build_layout()
        self.method.changed.connect(self._show_method_fields)
        self.runner.finished.connect(self._enable_buttons)
        self._show_method_fields()

    def _build_layout(self) -> None:
        basic_fields: list[Any] = []
        advanced_fields: list[Any] = []
        for form in self.forms.values():
            for name, field in form.fields.items():
                (basic_fields if name in _BASIC_FIELD_NAMES else advanced_fields).append(field)
                # A container looks widgets up by name, and both methods use many of the same
                # names. The label defaults to the name, so it is set explicitly first.
                field.label = field.label
                field.name = ""
        batch_fields = self.batch.fields
        basic_fields += [
            self.files["mask"],
            create_grid(list(self.outputs.values()), 2, label="Also write", gui_only=True),
            batch_fields["format"],
            batch_fields["recursive"],
            batch_fields["stack_axis"],
            batch_fields["overwrite"],
        ]
        advanced_fields += [batch_fields["unit"]]
        advanced_fields += [field for name, field in self.files.items() if name != "mask"]
        self.extend([self.folder, self.output, self.method, *basic_fields])
        *object_fields, children = self.objects.fields.values()
        children.add.visible = False  # they are added on an image, or come from a settings file
        button_row = create_row([self.load, self.run])
        self._containers = (
            create_column(
                [self.use_layers, button_row, self.runner.status_bar, self.sheet], labels=False
            ),
            create_column(advanced_fields),
            create_column([create_column(object_fields), children], labels=False),
        )
        run_controls, advanced_column, objects_column = self._containers
        self.folds = {
            "Advanced": CollapsibleSection("Advanced", advanced_column.native),
            "Objects": CollapsibleSection("Measure", objects_column.native),
        }
        for qt_widget in (run_controls.native, *self.folds.values()):
            self.native.layout().addWidget(qt_widget)
        make_scrollable(self)

    def _show_method_fields(self) -> None:
        for settings_class, form in self.forms.items():
            for field in form.fields.values():
                field.visible = settings_class is self.method.value

    def write_settings(self, settings: Settings) -> None:
        """Fill in all fields of the segmentation and the measurement from `settings`."""
        self.method.value = type(settings)
        self.forms[type(settings)].write_settings(settings)
        self.objects.write_settings(settings.objects or ObjectSettings())
        self.batch.update({"unit": settings.unit})
        if settings.objects is not None:
            self.outputs["objects"].value = True

    def set_layer_inputs(self, layer_inputs: BatchInputs | None) -> None:
        """Offer the strokes and camera fields of a segmentation widget, in place of any others."""
        self._layer_inputs = layer_inputs
        self.use_layers.value = layer_inputs is not None
        self.use_layers.visible = layer_inputs is not None
        if layer_inputs is not None:
            roles = ", ".join(role.replace("_", " ") for role in layer_inputs.layer_names)
            names = escape(", ".join(layer_inputs.layer_names.values()))
            self.use_layers.text = f"Use the viewer's {roles}"
            self.use_layers.tooltip = (
                f"<p>{names}. Each image is fitted with what the strokes taught, under its own "
                "exposure and shading. A flat or dark field is saved in Results.</p>"
            )

    def _load_settings(self) -> None:
        if path := get_open_path(self.native, "Load settings", JSON_FILE_FILTER):
            self.write_settings(load_settings(path))
            self.runner.show_message(f"Loaded {path}.")

    def _start_batch(self) -> None:
        input_directory = _get_entered_path(self.folder)
        output_directory = _get_entered_path(self.output)
        if input_directory is None or output_directory is None:
            empty_field = self.folder if input_directory is None else self.output
            raise InputError(
                f"The {empty_field.label} field is empty; expected a directory path. "
                "Choose the folder of images, and a folder for the results."
            )
        paths: dict[str, Any] = {
            name: _get_entered_path(field) for name, field in self.files.items()
        }
        with suppress(ValueError):  # it is empty, or a path
            paths["dark_field"] = float(self.files["dark_field"].line_edit.value)
        options = self.batch.read_settings(
            outputs=[name for name, checkbox in self.outputs.items() if checkbox.value],
            **paths,
        )
        settings = self.forms[self.method.value].read_settings()
        object_settings = self.objects.read_settings()

        layer_inputs = self._layer_inputs if self.use_layers.value else None

        def segment_directory(context: TaskContext) -> BatchReport:
            model = None
            field_paths: dict[str, Any] = {}
            if layer_inputs is not None:
                model = layer_inputs.fit_model(settings)
                field_paths = layer_inputs.save_camera_fields(output_directory)
            # This resolves the slow lazy import of `run_batch`, off the main thread.
            return run_batch(
                [input_directory],
                output_directory,
                settings,
                options.model_copy(update=field_paths | {"adapt": model is not None}),
                model=model,
                objects=object_settings,
                progress=context.report_progress,
            )

        self.runner.start_task(segment_directory, self._show_report, "Segmenting…")
        self.run.enabled = False
        self._last_output_directory = output_directory

    def _show_report(self, report: BatchReport) -> None:
        # Failures are listed first, so that truncation drops the notices.
        statuses = [*report.failures, *(status for status in report.outcomes if status.message)]
        messages = dict.fromkeys(f"{status.path.name}: {status.message}" for status in statuses)
        text = "\n".join([str(report), *report.notes, *list(messages)[:_MAX_DISPLAYED_MESSAGES]])
        # Batch messages name command-line flags; the widget shows the field captions instead.
        for flag, caption in _CAPTION_BY_FLAG.items():
            text = text.replace(flag, caption)
        self.runner.show_message(text, error=bool(report.failures))

    def _enable_buttons(self) -> None:
        self.run.enabled = True
        self.sheet.enabled = (self._last_output_directory / CONTACT_SHEET_FILE_NAME).exists()

    def _open_contact_sheet(self) -> None:
        path = (self._last_output_directory / CONTACT_SHEET_FILE_NAME).resolve()
        QDesktopServices.openUrl(QUrl.fromLocalFile(str(path)))


def _get_entered_path(field: FileEdit) -> Path | None:
    """Return the path in `field`, or None if it is empty (`field.value` would be ".")."""
    text = field.line_edit.value.strip()
    return Path(text).expanduser() if text else None
