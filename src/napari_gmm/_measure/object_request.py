"""Resolves the keywords of `Result.objects` against the saved settings and the units."""

from math import inf
from typing import Any

from pydantic import ValidationError

from napari_gmm._errors import InputError
from napari_gmm._execution.block_source import BlockSource
from napari_gmm._execution.input_arrays import InputArrays
from napari_gmm._measure.class_table import list_class_labels
from napari_gmm._measure.column_units import resolve_column_units
from napari_gmm._measure.components import ObjectFilter
from napari_gmm._measure.label_array import LabelArray
from napari_gmm._measure.object_labeler import ObjectDefinition
from napari_gmm._settings import ObjectSettings
from napari_gmm._utils.versioned_json import format_validation_error

_CLASS_KEYWORDS = ("label", "fill_holes", "split")
_SIZE_TOLERANCE = 1e-9  # keeps an object of exactly `min_size` or `max_size` despite rounding


class ObjectRequest:
    """The saved object settings, updated by `keywords`, whose sizes are in the table's `unit`."""

    def __init__(self, inputs: InputArrays, unit: str | None, keywords: dict[str, Any]) -> None:
        self._inputs = inputs
        self._unit = unit
        self._keywords = keywords
        self.units = resolve_column_units(inputs, unit)
        saved = inputs.settings.objects or ObjectSettings()
        self._spacing_units = resolve_column_units(inputs) if unit else self.units
        # The table's unit of length per unit of the spacing.
        self._scale = min(self.units.spacing.values()) / min(self._spacing_units.spacing.values())
        values = dict(saved) | {"min_size": saved.min_size * self._get_scale("min_size")}
        for name in ("max_size", "ring_width"):
            if values[name] is not None:
                values[name] *= self._get_scale(name)
        try:
            self.settings = ObjectSettings(**values | keywords)
        except ValidationError as error:
            field_names = list(ObjectSettings.model_fields)
            raise InputError(format_validation_error(error, field_names)) from None
        self._check_has_spacing()

    @property
    def ring_width(self) -> float | None:
        """The width in the unit of the spacing."""
        return self.settings.ring_width and self.settings.ring_width / self._scale

    def define_objects(
        self, result: BlockSource | None, labels: Any, instances: bool | None
    ) -> ObjectDefinition:
        """Return how `labels`, or else those of `result`, become objects."""
        settings = self.settings
        inputs = self._inputs
        if instances and labels is None and result is not None:
            labels = result.labels
        label_array = None if labels is None else LabelArray(labels, inputs.source, inputs.axes)
        if instances is None and label_array is not None:
            instances = settings.label is None and label_array.has_several_values(inputs.grid)
        object_filter = ObjectFilter(
            settings.min_size / self.units.pixel_size * (1 - _SIZE_TOLERANCE),
            (settings.max_size or inf) / self.units.pixel_size * (1 + _SIZE_TOLERANCE),
            settings.exclude_border,
        )
        if instances:
            self._check_no_class_keywords()
            return ObjectDefinition(label_array, True, (), False, False, object_filter)
        classes = (settings.label,) if isinstance(settings.label, int) else settings.label or ()
        if result is not None:
            max_label = list_class_labels(result.settings)[-1]
            classes = classes or (max_label,)
            if classes[-1] > max_label and labels is None and not result.has_edited_labels:
                raise InputError(
                    f"No class has the label {classes[-1]}. Set label from 1 to {max_label}."
                )
        return ObjectDefinition(
            label_array, False, classes, settings.fill_holes, settings.split, object_filter
        )

    def _get_scale(self, name: str) -> float:
        """Return the factor that converts the saved setting `name` to the table's unit."""
        if name == "ring_width":
            return self._scale
        return self.units.pixel_size / self._spacing_units.pixel_size

    def _check_has_spacing(self) -> None:
        settings = self._inputs.settings
        if settings.unit is None or settings.spacing is not None:
            return
        for name in ("min_size", "max_size", "ring_width"):
            if (size := getattr(self.settings, name)) and not (
                self._unit and name in self._keywords
            ):
                raise InputError(
                    f"{name}={size:g} is in {settings.unit}, but the image has no pixel size "
                    "(spacing=None). Give spacing, or omit unit to count pixels."
                )

    def _check_no_class_keywords(self) -> None:
        for name in _CLASS_KEYWORDS:
            if name in self._keywords and (value := getattr(self.settings, name)):
                raise InputError(
                    f"{name}={value} applies to classes, but each value of labels is taken as one "
                    f"object. Omit {name}, or pass instances=False to find the objects again."
                )
