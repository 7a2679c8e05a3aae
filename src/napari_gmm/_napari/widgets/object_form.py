"""The form of `ObjectSettings`, with its list of child segmentations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from magicgui.widgets import ComboBox, Container, LineEdit, PushButton
from pydantic import ValidationError
from qtpy.QtWidgets import QMenu

from napari_gmm._errors import InputError
from napari_gmm._napari.widgets.layout import align_captions, create_column, create_row
from napari_gmm._napari.widgets.settings_form import SettingsForm
from napari_gmm._settings import (
    ChildSegmentation,
    CommonSettings,
    LocalGmmSettings,
    ObjectSettings,
    ThresholdSettings,
)

SETTINGS_CLASS_BY_METHOD = {"Local GMM": LocalGmmSettings, "Threshold": ThresholdSettings}
_SIZE_FIELD_NAMES = ("min_size", "max_size")

# Returns the segmentations that can be added, by caption.
type ChildSource = Callable[[], dict[str, ChildSegmentation]]


class ChildRow:
    """The name, method and minimum size of one child. Its other settings are kept as given."""

    def __init__(self, child: ChildSegmentation) -> None:
        settings = child.settings
        self._settings = settings
        source = settings.stain or f"channel {settings.channel}"
        self.name = LineEdit(value=child.name, tooltip=f"The name of the objects in {source}.")
        self.method = ComboBox(choices=list(SETTINGS_CLASS_BY_METHOD.items()), value=type(settings))
        self.form = SettingsForm(ObjectSettings, only=("min_size",))
        self.form.write_settings(settings.objects or ObjectSettings())
        self.min_size = self.form.fields["min_size"]
        self.remove = PushButton(text="\N{MULTIPLICATION SIGN}", tooltip="Remove.")
        self.remove.max_width = 24
        self._size_column = create_column([self.min_size])
        self.container = create_column(
            [create_row([self.name, self.method, self.remove]), self._size_column], labels=False
        )
        self.container.margins = (12, 0, 0, 0)

    def read_child(self) -> ChildSegmentation:
        values = dict(self._settings)
        if self.method.value is not type(self._settings):
            values = {name: values[name] for name in CommonSettings.model_fields}
        object_settings = self.form.read_settings(
            **dict(self._settings.objects or ObjectSettings())
        )
        values["objects"] = None if object_settings == ObjectSettings() else object_settings
        try:
            return ChildSegmentation(name=self.name.value, settings=self.method.value(**values))
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise InputError(f"Count inside cannot have {self.name.value!r}: {cause}.") from None


class ChildListField(Container):
    """The field of `ObjectSettings.children`: a menu that adds a child, and a row for each."""

    def __init__(self, get_candidates: ChildSource) -> None:
        self.rows: list[ChildRow] = []
        self.add = PushButton(text="Count inside each object")
        super().__init__(
            widgets=[self.add],
            labels=False,
            name="children",
            label="Count inside",
            tooltip="<p>Also segment another channel or stain, and count its objects in each of "
            "these. If that channel's layer has been run, its settings are used.</p>",
        )
        self.margins = (0, 0, 0, 0)
        self._get_candidates = get_candidates
        self._size_unit = ""
        self.menu = QMenu(self.add.native)
        self.menu.aboutToShow.connect(self._fill_menu)
        self.add.native.setMenu(self.menu)

    @property
    def value(self) -> Sequence[ChildSegmentation]:
        return tuple(row.read_child() for row in self.rows)

    @value.setter
    def value(self, children: Sequence[ChildSegmentation]) -> None:
        for row in list(self.rows):
            self._remove_row(row)
        for child in children:
            self._add_row(child)

    def show_size_unit(self, unit: str) -> None:
        self._size_unit = unit
        for row in self.rows:
            row.min_size.label = f"Minimum size ({unit})" if unit else "Minimum size"
            align_captions(row.container)

    def _fill_menu(self) -> None:
        self.menu.clear()
        for caption, child in self._get_candidates().items():
            self.menu.addAction(caption.replace("&", "&&"), partial(self._add_row, child))
        if self.menu.isEmpty() and (action := self.menu.addAction("No other channel or stain")):
            action.setEnabled(False)

    def _add_row(self, child: ChildSegmentation) -> None:
        row = ChildRow(child)
        row.remove.clicked.connect(lambda: self._remove_row(row))
        self.rows.append(row)
        self.append(row.container)
        self.show_size_unit(self._size_unit)
        self.changed.emit(self)

    def _remove_row(self, row: ChildRow) -> None:
        self.rows.remove(row)
        self.remove(row.container)
        self.changed.emit(self)


class ObjectForm(SettingsForm[ObjectSettings]):
    """The fields of `ObjectSettings`. `get_child_candidates` fills the menu of `children`."""

    def __init__(self, get_child_candidates: ChildSource = dict) -> None:
        custom_fields: dict[str, Any] = {"children": ChildListField(get_child_candidates)}
        super().__init__(ObjectSettings, custom_fields=custom_fields)
        self._captions = {name: field.label for name, field in self.fields.items()}
        self.units = ("", "")  # of lengths and of sizes, as shown

    def show_units(self, length_unit: str, size_unit: str) -> None:
        """Add the unit to the caption of each length, area or volume."""
        units = dict.fromkeys(_SIZE_FIELD_NAMES, size_unit) | {"ring_width": length_unit}
        for name, unit in units.items():
            self.fields[name].label = f"{self._captions[name]} ({unit})"
        self.fields["children"].show_size_unit(size_unit)
        self.units = (length_unit, size_unit)
