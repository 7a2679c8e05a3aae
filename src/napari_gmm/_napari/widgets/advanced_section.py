"""The Advanced section: every field of a run that is not at the top of the dock."""

from magicgui.widgets import Container, PushButton, Widget

from napari_gmm._napari.widgets.flat_field_estimator import FlatFieldEstimator
from napari_gmm._napari.widgets.input_fields import InputFields
from napari_gmm._napari.widgets.layout import (
    align_captions,
    create_column,
    create_grid,
    create_heading,
    create_row,
)

TOP_FIELD_NAMES = ("channel", "stain", "background")
_CONTROL_WIDTH = 72
_LAST_FIELD_NAME = "published"
# Any other setting is listed under Model. The last three are in other sections.
_POSITIONED_FIELD_NAMES = (
    *(*TOP_FIELD_NAMES, "axes", "spacing", _LAST_FIELD_NAME),
    *("frame_interval", "boundary_offset", "object_diameter"),
)


class AdvancedSection:
    """`container` has the fields in three groups. `guessed_fields` belongs above Run."""

    def __init__(
        self, fields: InputFields, new_scribbles: PushButton, estimator: FlatFieldEstimator
    ) -> None:
        self._fields = fields
        settings_fields = fields.form.fields
        model_names = [name for name in settings_fields if name not in _POSITIONED_FIELD_NAMES]
        model_names.sort(key=lambda name: name != "classes")
        self._input_column = create_column(
            [
                settings_fields["axes"],
                settings_fields["spacing"],
                fields.unit,
                fields.level,
                fields.channels,
                fields.mask,
                _create_layer_row(fields.scribbles, new_scribbles),
                _create_layer_row(fields.dark_field, fields.dark_level),
                _create_layer_row(fields.flat_field, estimator.button),
            ]
        )
        checkboxes = create_grid(list(fields.outputs.values()), 2)
        self.container = create_column(
            [
                create_heading("Input"),
                self._input_column,
                estimator.runner.status_bar,
                create_heading("Model"),
                create_column([settings_fields[name] for name in (*model_names, _LAST_FIELD_NAME)]),
                create_heading("Layers"),
                checkboxes,
                create_column([fields.folder]),
            ],
            labels=False,
        )
        self.guessed_fields = create_column([])

    def move_axes_field(self) -> None:
        """Show Axes in `guessed_fields` if it is a guess, and otherwise in this section."""
        field = self._fields.form.fields["axes"]
        is_guessed = self._fields.has_guessed_axes
        source = self._input_column if is_guessed else self.guessed_fields
        target = self.guessed_fields if is_guessed else self._input_column
        if field in source:
            source.remove(field)
            target.insert(0, field)
            field.visible = True
            align_captions(target)
        self.guessed_fields.visible = is_guessed


def _create_layer_row(layer_field: Widget, control: Widget) -> Container:
    control.min_width = _CONTROL_WIDTH
    control.max_width = _CONTROL_WIDTH
    return create_row([layer_field, control], label=layer_field.label)
