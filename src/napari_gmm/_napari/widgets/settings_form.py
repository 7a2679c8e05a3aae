"""Form fields generated from a pydantic model's names, defaults, limits and descriptions."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from magicgui.widgets import CheckBox, ComboBox, LineEdit
from psygnal import Signal
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from napari_gmm._errors import InputError
from napari_gmm._napari.widgets.choice_fields import (
    MultiChoiceField,
    limit_combo_box_width,
)
from napari_gmm._settings import AUTO, MAX_CLASSES
from napari_gmm._utils.typed_values import check_number, split_list

_CAPTION_BY_BOOL = {True: "on", False: "off"}
_TEXT_BY_CONSTRAINT = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
_NONE = "none"
_UNSET_FIELD_NAMES = ("stain", "max_size", "ring_width", "stack_axis", "dark_level")  # not "auto"
_WIDGET_NAME_BY_SETTING = {"margins": "exclude_margins"}  # every container has `margins`
_CHOICE_CAPTIONS_BY_FIELD = {
    "background": {
        "dark": "bright on dark background",
        "bright": "dark on bright background",
        "none": "every class",
    }
}


class TextField(LineEdit):
    """A field for text, a number or a list of numbers. Empty text means "auto" (value None).

    A spin box is unsuitable, because intensities range from about 1e-6 to 1e9.
    """

    def __init__(self, value_type: type, **options: Any) -> None:
        self._value_type = value_type
        super().__init__(**options)
        self.show_automatic_value(None)

    @property
    def value(self) -> Any:
        try:
            return self.parse_text()
        except InputError:  # reported by `SettingsForm.read_settings`
            return self.native.text().strip()

    @value.setter
    def value(self, value: Any) -> None:
        self.native.setText(", ".join(map(str, _convert_to_sequence(value))))

    def parse_text(self) -> Any:
        """Return the parsed value. An ambiguous comma, as in "1,25", raises InputError."""
        text = self.native.text().strip()
        if text.lower() in ("", AUTO, _format_empty_caption(self.name)):
            return None
        if self._value_type is str:
            return text
        tokens = split_list(text, self.label) if self._value_type is tuple else None
        if tokens is None:
            check_number(text, self.label)
        with suppress(ValueError):  # pydantic's validation reports the unparsed text
            return self._value_type(text) if tokens is None else tuple(map(float, tokens))
        return text

    def show_automatic_value(self, value: Any) -> None:
        """Show the value that "auto" currently resolves to, as placeholder text."""
        self.native.setPlaceholderText(_format_empty_caption(self.name, value))


class SettingsForm[SettingsT: BaseModel]:
    """One magicgui widget in `fields` for each field of `settings_class` that has a title.

    `skip` and `only` select among those fields. `custom_fields` replace or add widgets by name.
    """

    changed = Signal()
    field_edited = Signal(str)  # the name of a field that was set directly, and not by `update`

    def __init__(
        self,
        settings_class: type[SettingsT],
        skip: Collection[str] = (),
        only: Collection[str] | None = None,
        custom_fields: Mapping[str, Any] | None = None,
    ) -> None:
        self.settings_class = settings_class
        self.fields: dict[str, Any] = {
            name: _create_field_widget(name, field)
            for name, field in settings_class.model_fields.items()
            if field.title and name not in skip and (only is None or name in only)
        } | dict(custom_fields or {})
        for name, widget in self.fields.items():
            widget.changed.connect(partial(self._emit_changed, name), max_args=0)

    def read_settings(self, **fallbacks: Any) -> SettingsT:
        """Return the validated settings. `fallbacks` supplies the fields that are on "auto"."""
        field_values = {
            name: widget.parse_text() if isinstance(widget, TextField) else widget.value
            for name, widget in self.fields.items()
        }
        overrides = {name: value for name, value in field_values.items() if value is not None}
        try:
            return self.settings_class(**(fallbacks | overrides))
        except ValidationError as error:
            raise InputError(self._format_validation_error(error)) from None

    def write_settings(self, settings: SettingsT) -> None:
        self.update({name: getattr(settings, name) for name in self.fields})

    def update(self, values: Mapping[str, Any]) -> None:
        """Set the fields named in `values`, ignoring other keys, and emit `changed` once."""
        with self.changed.blocked(), self.field_edited.blocked():
            for name in self.fields.keys() & values.keys():
                self.fields[name].value = values[name]
        self.changed.emit()

    def show_automatic_values(self, automatic_values: Mapping[str, Any]) -> None:
        """Show `automatic_values` in the "auto" text of the fields with the same names."""
        for name, widget in self.fields.items():
            if isinstance(widget, TextField):
                widget.show_automatic_value(automatic_values.get(name))
            elif type(widget) is ComboBox and None in widget.choices:
                caption = _format_empty_caption(name, automatic_values.get(name))
                widget.native.setItemText(0, caption)

    def _emit_changed(self, name: str) -> None:
        self.changed.emit()
        self.field_edited.emit(name)

    def _format_validation_error(self, error: ValidationError) -> str:
        first_error = error.errors()[0]
        if not first_error["loc"]:
            return first_error["msg"].removeprefix("Value error, ")
        name = str(first_error["loc"][0])
        cause = first_error["msg"].removeprefix("Value error, ").rstrip(".")
        if first_error["type"] == "tuple_type":
            cause = "Input should be comma-separated numbers"
        if name == "children":
            return f"{self.fields[name].label}: {cause}."
        title = self.settings_class.model_fields[name].title
        value = first_error["input"]
        empty_caption = _format_empty_caption(name)
        return f"{title} cannot be {value!r}. {cause}. Correct it, or clear it for {empty_caption}."


def _convert_to_sequence(value: Any) -> Sequence[Any]:
    if value is None:
        return []
    return value if isinstance(value, tuple | list) else [value]


def _format_empty_caption(name: str, value: Any = None) -> str:
    """Return the caption of the value None in the field `name`, which resolves to `value`."""
    if name in _UNSET_FIELD_NAMES:
        return _NONE
    if isinstance(value, bool):
        value = _CAPTION_BY_BOOL[value]
    tokens = [
        f"{item:.4g}" if isinstance(item, float) else str(item)
        for item in _convert_to_sequence(value)
    ]
    return f"{AUTO} ({', '.join(tokens)})" if tokens else AUTO


def _create_field_widget(name: str, field: FieldInfo) -> Any:
    is_union = get_origin(field.annotation) in (Union, UnionType)
    member_types = get_args(field.annotation) if is_union else (field.annotation,)
    value_type: Any = member_types[0]
    is_optional = NoneType in member_types
    limits = {
        key: getattr(constraint, key)
        for constraint in field.metadata
        for key in _TEXT_BY_CONSTRAINT
        if hasattr(constraint, key)
    }
    options: dict[str, Any] = {"label": field.title, "value": field.default}
    options["name"] = _WIDGET_NAME_BY_SETTING.get(name, name)
    options["tooltip"] = _format_tooltip(
        field, limits, is_optional and name not in _UNSET_FIELD_NAMES
    )
    if name == "classes":
        return ComboBox(choices=[AUTO, *range(2, MAX_CLASSES + 1)], **options)
    if get_origin(value_type) is tuple and get_origin(get_args(value_type)[0]) is Literal:
        return MultiChoiceField(get_args(get_args(value_type)[0]), **options)
    if value_type is bool and not is_optional:
        return CheckBox(**options)
    if value_type is bool or get_origin(value_type) is Literal:
        captions = _CHOICE_CAPTIONS_BY_FIELD.get(name, {})
        choices = [(captions.get(choice, str(choice)), choice) for choice in get_args(value_type)]
        choices = choices or [(caption, state) for state, caption in _CAPTION_BY_BOOL.items()]
        empty_choices = [(_format_empty_caption(name), None)] * is_optional
        combo_box = ComboBox(choices=empty_choices + choices, **options)
        limit_combo_box_width(combo_box)
        return combo_box
    return TextField(get_origin(value_type) or value_type, **options)


def _format_tooltip(field: FieldInfo, limits: Mapping[str, float], is_automatic: bool) -> str:
    range_text = " and ".join(
        f"{_TEXT_BY_CONSTRAINT[key]} {limit:g}" for key, limit in limits.items()
    )
    sentences = [field.description] if field.description else []
    if range_text:
        sentences.append(f"Must be {range_text}.")
    if is_automatic:
        sentences.append("Automatic unless set.")
    # Qt wraps a tooltip only if it is rich text.
    return f"<p>{' '.join(sentences)}</p>"
