"""The "Not right?" section: the controls that correct a result."""

from contextlib import suppress
from functools import partial

from magicgui.widgets import Container, Label, PushButton
from napari.components import ViewerModel
from napari.layers import Labels
from psygnal import Signal
from qtpy.QtGui import QColor, QIcon, QPixmap
from qtpy.QtWidgets import QGridLayout

from napari_gmm._errors import InputError
from napari_gmm._inputs.validation import get_class_count
from napari_gmm._napari.controllers.background_runner import BackgroundRunner
from napari_gmm._napari.controllers.frame_task import FrameInspection
from napari_gmm._napari.layers.output_layers import move_to_top
from napari_gmm._napari.layers.paint_observer import PaintObserver
from napari_gmm._napari.layers.scribbles import (
    SCRIBBLE_COLORS,
    add_scribbles_layer,
    clear_scribbles,
)
from napari_gmm._napari.widgets.alternatives_row import AlternativesRow
from napari_gmm._napari.widgets.formatting import format_units
from napari_gmm._napari.widgets.input_fields import InputFields
from napari_gmm._napari.widgets.layout import (
    create_button,
    create_column,
    create_row,
    create_status_label,
)
from napari_gmm._napari.widgets.settings_form import TextField
from napari_gmm._utils.units import LENGTH_UNITS

_COLUMN_COUNT = 4
_SWATCH_SIDE = 10
_DIAMETER_WIDTH = 46
_NEUTRAL_VALUES = {"sensitivity": 0.0, "boundary_offset": 0.0, "object_diameter": None}
_HINT = "Click a picture, slide, or paint a stroke."
_CORRECTED_HINT = "Corrected. This applies to other images too."


class CorrectionPanel:
    """Has the alternatives, the outline's offset, the diameter, and a brush for each class.

    Every control changes `fields`, then emits `corrected` or `alternatives.adopted`.
    """

    corrected = Signal()  # the labels should be computed again

    def __init__(self, viewer: ViewerModel, fields: InputFields, runner: BackgroundRunner) -> None:
        self._viewer = viewer
        self._fields = fields
        self._runner = runner
        self.brushes: list[PushButton] = []  # brush i paints the value i + 1
        self.erase = create_button(
            "Erase", "Erase parts of strokes.", runner, partial(self._select_brush, 0)
        )
        self.erase.native.setCheckable(True)
        self.clear = create_button("Clear", "Remove all strokes.", runner, self._clear_strokes)
        self.hint = create_status_label()
        self.reset = create_button(
            "Reset",
            "Undo the chosen thumbnail, Outline and Diameter. The strokes stay.",
            runner,
            self._reset_settings,
        )
        self.reset.native.setStyleSheet("QPushButton { padding: 0 8px }")
        self.alternatives = AlternativesRow(fields)
        self._fitted_class_count = 2
        self._diameter: TextField | None = fields.form.fields.get("object_diameter")
        self.diameter_caption = Label(value="Diameter")
        self._brush_row = create_column([], labels=False)
        self._brush_layout = QGridLayout()
        self._brush_row.native.layout().addLayout(self._brush_layout)
        hint_row = create_row([self.hint, self.reset])
        hint_row.native.layout().setStretch(0, 1)
        self.container = create_column(
            [hint_row, self.alternatives.container, self._create_outline_row(), self._brush_row],
            labels=False,
        )
        self._paint_observer = PaintObserver(self.container.native, self.corrected.emit)
        fields.form.changed.connect(self._update_controls)
        fields.form.field_edited.connect(self._on_field_edited)
        fields.changed.connect(self._show_diameter_unit)
        fields.scribbles.changed.connect(self.observe_scribbles)
        self.container.native.destroyed.connect(self._disconnect_layer)
        self._layer: Labels | None = None
        self._update_controls()

    @property
    def is_busy(self) -> bool:
        return self._paint_observer.is_pending

    def show_frame(self, inspection: FrameInspection | None) -> None:
        self.alternatives.show_frame(inspection)
        if inspection is not None:
            self._fitted_class_count = get_class_count(inspection.result.settings)
            self._update_controls()

    def _create_outline_row(self) -> Container:
        slider = self._fields.form.fields["boundary_offset"]
        widgets = [Label(value=slider.label), slider]
        if self._diameter is not None:
            self._diameter.min_width = _DIAMETER_WIDTH
            self._diameter.max_width = _DIAMETER_WIDTH
            self._diameter.native.editingFinished.connect(self._on_diameter_entered)
            widgets += [self.diameter_caption, self._diameter]
        row = create_row(widgets)
        row.native.layout().setStretch(1, 1)
        return row

    def _show_diameter_unit(self) -> None:
        with suppress(InputError):  # invalid fields are reported when Run is clicked
            snapshot = self._fields.create_snapshot()
            spacing_override = self._fields.form.read_settings().spacing
            spacing, unit = self._fields.resolve_calibration(snapshot, spacing_override)
            symbol = LENGTH_UNITS[unit].symbol if unit else ""
            length_unit, _ = format_units(spacing or snapshot.spacing, symbol)
            self.diameter_caption.value = f"Diameter ({length_unit.replace('pixels', 'px')})"

    def _on_field_edited(self, name: str) -> None:
        if name == "boundary_offset":
            self.corrected.emit()

    def _on_diameter_entered(self) -> None:
        assert self._diameter is not None
        if self._diameter.native.isModified():
            self._diameter.native.setModified(False)
            self.corrected.emit()

    def _reset_settings(self) -> None:
        values = self.alternatives.replaced_values | _NEUTRAL_VALUES
        self.alternatives.replaced_values = {}
        self.alternatives.release_selection()
        self._fields.form.update(values)
        self.alternatives.adopted.emit()

    def _update_controls(self) -> None:
        """Disable the two-class corrections where they do not apply, and reset their values."""
        form = self._fields.form
        values = {name: field.value for name, field in form.fields.items()}
        is_applicable = values.get("classes", 2) == 2 and not values["published"]
        neutral_values = {name: _NEUTRAL_VALUES[name] for name in _NEUTRAL_VALUES.keys() & values}
        has_corrections = any(values[name] for name in neutral_values)
        for name in neutral_values:
            form.fields[name].enabled = is_applicable
        if has_corrections and not is_applicable:
            form.update(neutral_values)
            return
        replaced_values = self.alternatives.replaced_values
        is_corrected = has_corrections or any(
            values[name] != value for name, value in replaced_values.items()
        )
        self.reset.enabled = is_corrected
        self.hint.value = _CORRECTED_HINT if is_corrected else _HINT
        self._update_brushes()

    def observe_scribbles(self) -> None:
        """Follow the selected scribbles layer, and take its current strokes as applied."""
        self._disconnect_layer()
        layer = self._fields.scribbles.value
        self._layer = layer if isinstance(layer, Labels) else None
        self._paint_observer.observe_layer(self._layer)
        if self._layer is not None:
            self._layer.events.mode.connect(self._show_active_brush)
            self._layer.events.selected_label.connect(self._show_active_brush)
        self._show_active_brush()

    def add_scribbles_layer(self) -> Labels:
        """Add an empty scribbles layer, and select it in the Scribbles field."""
        layer = add_scribbles_layer(self._viewer, self._fields.create_snapshot())
        self._fields.reset_choices()
        self._fields.scribbles.value = layer
        return layer

    def _disconnect_layer(self) -> None:
        if self._layer is not None:
            self._layer.events.mode.disconnect(self._show_active_brush)
            self._layer.events.selected_label.disconnect(self._show_active_brush)

    def _list_brush_captions(self) -> list[str]:
        settings_fields = self._fields.form.fields
        class_count = settings_fields["classes"].value if "classes" in settings_fields else 2
        class_count = class_count if isinstance(class_count, int) else self._fitted_class_count
        if settings_fields["background"].value == "none":
            return [f"Label {index + 1}" for index in range(class_count)]
        captions = [f"Label {label}" for label in range(1, class_count)]
        return ["Background", *(captions if class_count > 2 else ["Objects"])]

    def _update_brushes(self) -> None:
        captions = self._list_brush_captions()
        if captions == [brush.text for brush in self.brushes]:
            return
        for brush in self.brushes:
            brush.native.setParent(None)
        self.brushes = [self._create_brush(*item) for item in enumerate(captions, 1)]
        for index, button in enumerate((*self.brushes, self.erase, self.clear)):
            self._brush_layout.addWidget(button.native, *divmod(index, _COLUMN_COUNT))
        self._show_active_brush()

    def _create_brush(self, value: int, caption: str) -> PushButton:
        brush = create_button(
            caption,
            "Paint on pixels of this class. The labels follow each stroke.",
            self._runner,
            partial(self._select_brush, value),
        )
        swatch = QPixmap(_SWATCH_SIDE, _SWATCH_SIDE)
        swatch.fill(QColor.fromRgbF(*SCRIBBLE_COLORS[value - 1]))
        brush.native.setIcon(QIcon(swatch))
        brush.native.setCheckable(True)
        return brush

    def _get_active_value(self) -> int | None:
        """Return the value that a stroke would paint, or None if no brush is active."""
        layer = self._layer
        return (
            None if layer is None else {"paint": layer.selected_label, "erase": 0}.get(layer.mode)
        )

    def _show_active_brush(self) -> None:
        active_value = self._get_active_value()
        for value, button in enumerate((self.erase, *self.brushes)):
            button.native.setChecked(value == active_value)
        self.erase.enabled = self._layer is not None
        self.clear.enabled = self._layer is not None

    def _select_brush(self, value: int) -> None:
        """Start painting `value`, where 0 erases. If that brush is active, return to panning."""
        is_active = value == self._get_active_value()
        self._show_active_brush()  # the click toggled the button, and the next line may raise
        layer = self._layer if self._layer is not None else self.add_scribbles_layer()
        if is_active:
            layer.mode = "pan_zoom"
            return
        self._viewer.dims.ndisplay = 2
        move_to_top(self._viewer, layer)
        self._viewer.layers.selection.active = layer
        layer.visible = True
        if value:
            layer.selected_label = value
        layer.mode = "paint" if value else "erase"
        self._show_active_brush()

    def _clear_strokes(self) -> None:
        assert self._layer is not None
        clear_scribbles(self._layer)
