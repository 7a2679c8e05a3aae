"""The input layer fields and settings forms, and the `RunRequest` that is built from them."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from types import UnionType
from typing import Any

import numpy as np
from magicgui.types import FileDialogMode
from magicgui.widgets import CheckBox, ComboBox, FileEdit
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer, Shapes
from psygnal import Signal

from napari_gmm._batch.object_sizes import get_object_sizes
from napari_gmm._errors import InputError
from napari_gmm._napari.controllers.child_candidates import list_child_candidates
from napari_gmm._napari.controllers.request import RunRequest
from napari_gmm._napari.layers.auxiliary import exclude_transparent, resample_to_snapshot
from napari_gmm._napari.layers.axis_inference import infer_axes
from napari_gmm._napari.layers.background_inference import is_brightfield
from napari_gmm._napari.layers.camera_fields import align_field_to_snapshot
from napari_gmm._napari.layers.file_channels import find_channel_layers
from napari_gmm._napari.layers.output_layers import (
    get_output_role,
    has_intensities,
    input_layers,
    is_renamed,
)
from napari_gmm._napari.layers.reader import get_file_view
from napari_gmm._napari.layers.scribbles import get_scribbled_image_id
from napari_gmm._napari.layers.snapshot import (
    LayerSnapshot,
)
from napari_gmm._napari.widgets.channel_fields import ChannelComboBox, FileChannelComboBox
from napari_gmm._napari.widgets.layer_choices import LayerCheckBoxList, LayerComboBox, RemovedLayer
from napari_gmm._napari.widgets.object_form import ObjectForm
from napari_gmm._napari.widgets.offset_slider import OffsetSlider
from napari_gmm._napari.widgets.settings_form import SettingsForm, TextField
from napari_gmm._settings import AUTO, ChildSegmentation, ObjectSettings, Settings
from napari_gmm._utils.auxiliary_roles import CAMERA_FIELD_ROLES
from napari_gmm._utils.axis_codes import CHANNEL_AXES, select_axes
from napari_gmm._utils.units import LENGTH_UNITS, convert_value

_DEFAULT_AND_TOOLTIP_BY_OUTPUT = {
    "histogram": (True, "A picture of the histogram and the fitted classes."),
    "bias": (True, "The uneven illumination that was found."),
    "memberships": (True, "How strongly each pixel belongs to each class."),
    "corrected": (False, "The image without the uneven illumination."),
    "additive_background": (False, "The out-of-focus light and dark field that were subtracted."),
    "volume_fractions": (False, "The fraction of each pixel that each class fills."),
    "uncertainty": (False, "Bright where two classes are about as likely: look there first."),
    "edges": (False, "The edge pixels whose histogram was fitted."),
}
_OUTPUTS_BY_METHOD = {
    "threshold": ("histogram", "edges", "uncertainty", "corrected", "additive_background"),
    "local_gmm": (
        *("histogram", "bias", "memberships", "corrected", "uncertainty"),
        *("volume_fractions", "additive_background"),
    ),
}
_EDIT_EVENT_NAMES = ("data", "paint", "scale", "translate", "rotate", "shear", "affine", "units")
_AXIS_EVENT_NAMES = ("data", "axis_labels", "scale", "units")
_PER_IMAGE_SETTING_NAMES = ("axes", "spacing", "channel", "stain", "thresholds", "frame_interval")


class InputFields:
    """The fields of a segmentation widget that determine a run: layers, settings and outputs."""

    changed = Signal()  # on any change that may affect the labels
    image_changed = Signal(str)  # carries the reader's or the axis inference's warning, or ""

    def __init__(self, viewer: ViewerModel, settings_class: type[Settings]) -> None:
        self.method: str = settings_class.model_fields["method"].default
        self.channel = ChannelComboBox(self.method)
        description = settings_class.model_fields["boundary_offset"].description
        slider = OffsetSlider(
            name="boundary_offset", label="Outline", tooltip=f"<p>{description}</p>"
        )
        self.form = SettingsForm(
            settings_class, custom_fields={"channel": self.channel, "boundary_offset": slider}
        )
        self.objects = ObjectForm(self._list_child_candidates)
        self.measures_objects = False  # whether saved settings include even default `objects`
        self.has_guessed_axes = False
        self.viewer = viewer
        self._create_layer_fields(viewer)
        self.file_channel = FileChannelComboBox(viewer, self.image)
        self.unit = ComboBox(
            choices=[(AUTO, None), *((unit.symbol, name) for name, unit in LENGTH_UNITS.items())],
            name="unit",
            label="Unit",
            tooltip="<p>The unit of Spacing, of object sizes and of the tables. Automatic takes "
            "the layer's.</p>",
        )
        self.level = ComboBox(
            choices=self._get_level_choices,
            name="level",
            label="Resolution",
            tooltip="The level of a multiscale image to segment.",
        )
        self.folder = FileEdit(
            mode=FileDialogMode.EXISTING_DIRECTORY,
            name="folder",
            label="Store in",
            tooltip="The folder in which large labels are kept. Left empty, they are temporary.",
        )
        self.outputs = {
            name: CheckBox(
                value=_DEFAULT_AND_TOOLTIP_BY_OUTPUT[name][0],
                text=name.replace("_", " "),
                tooltip=_DEFAULT_AND_TOOLTIP_BY_OUTPUT[name][1],
            )
            for name in _OUTPUTS_BY_METHOD[self.method]
        }
        self._auxiliary_fields = (self.mask, self.scribbles, self.flat_field, self.dark_field)
        self._observed_layers: list[Layer] = []
        self._input_version = 0
        self._inferred_axes = ""
        self._suggested_settings: dict[str, Any] = {}
        if viewer.layers.selection.active in self.image.choices:
            self.image.value = viewer.layers.selection.active
        self.image.changed.connect(self.reset_image_fields)
        for field in (*self._auxiliary_fields, self.channels, self.level):
            field.changed.connect(self._on_selection_changed)
        self.form.changed.connect(self.changed.emit)
        self.form.fields["axes"].changed.connect(self._show_axis_fields)
        self.channels.changed.connect(self._show_axis_fields)
        self.unit.changed.connect(self._emit_changed)
        self.dark_level.changed.connect(self._on_layer_edited)

    def _create_layer_fields(self, viewer: ViewerModel) -> None:
        def create_combo_box(
            name: str, layer_type: type | UnionType, output_roles: tuple[str, ...], tooltip: str
        ) -> LayerComboBox:
            return LayerComboBox(
                viewer.layers,
                lambda layer: (
                    isinstance(layer, layer_type)
                    and (get_output_role(layer) in (None, *output_roles) or is_renamed(layer))
                ),
                is_optional=name != "image",
                name=name,
                label=name.replace("_", " ").capitalize(),
                tooltip=f"<p>{tooltip}</p>",
            )

        self.image = create_combo_box("image", Image, ("corrected",), "The layer to segment.")
        self.mask = create_combo_box(
            "mask",
            Labels | Shapes,
            ("labels", "objects"),
            "Segment only inside these labels or shapes.",
        )
        self.scribbles = create_combo_box(
            "scribbles", Labels, (), "A few strokes, one colour for each class, that steer the fit."
        )
        self.flat_field = create_combo_box(
            "flat_field",
            Image,
            ("bias",),
            "A known illumination, used instead of an estimate: any layer of the frame's shape.",
        )
        self.dark_field = create_combo_box(
            "dark_field",
            Image,
            ("additive_background",),
            "The signal without light, which is subtracted first.",
        )
        self.dark_level = TextField(
            float,
            name="dark_level",
            label="Dark field",
            tooltip="<p>The camera's offset, if no layer is chosen as Dark field.</p>",
        )
        self.channels = LayerCheckBoxList(
            viewer.layers,
            self._is_channel_candidate,
            name="channels",
            label="More channels",
            tooltip="Other layers of the same scene, such as T2 beside T1, to model jointly.",
        )

    def _is_channel_candidate(self, layer: Layer) -> bool:
        image = self.image.value
        if self.method != "local_gmm" or image is None or layer is image:
            return False
        is_image = layer in self.image.choices and has_intensities(layer)
        return is_image and layer.data.shape == image.data.shape

    def _get_level_choices(self, _: Any = None) -> list[tuple[str, int]]:
        shapes = [] if self.image.value is None else self.image.value.level_shapes
        captions = [" x ".join(map(str, shape[-2:])) for shape in shapes[1:]]
        return [
            ("full", 0),
            *((f"{level}: {text}", level) for level, text in enumerate(captions, 1)),
        ]

    def reset_image_fields(self) -> None:
        """Reset the per-image fields for the selected image, and emit `image_changed`."""
        image = self.image.value
        warning = ""
        self.has_guessed_axes = False
        if not self._observed_layers or self._observed_layers[0] not in self.viewer.layers:
            self._clear_removed_auxiliary_layers()
        self.level.reset_choices()
        self.level.value = 0
        self.level.visible = len(self.level.choices) > 1
        self.channels.value = []
        self.channels.reset_choices()
        # Restore the defaults of the settings that the previous image's metadata suggested.
        defaults = dict(self.form.settings_class())
        values = {name: defaults[name] for name in defaults.keys() & self._suggested_settings}
        self._suggested_settings = _suggest_settings(image) if image else {}
        values |= self._suggested_settings | dict.fromkeys(_PER_IMAGE_SETTING_NAMES)
        self._select_own_scribbles()
        if image is not None:
            inferred = infer_axes(image)
            values["axes"] = inferred.axes
            self._inferred_axes = inferred.axes
            warning = inferred.warning
            self.has_guessed_axes = bool(warning)
            if file_view := get_file_view(image):
                warning = f"{file_view.image.notice} {warning}".strip()
        self.form.update(values)
        self._show_axis_fields()
        self._on_selection_changed()
        self.image_changed.emit(warning)

    def _select_own_scribbles(self) -> None:
        """Replace the strokes that were painted on another image with this image's, if any."""
        image_id = None if self.image.value is None else str(self.image.value.unique_id)
        if self.scribbles.value is None or get_scribbled_image_id(self.scribbles.value):
            own_layers = (
                layer
                for layer in self.scribbles.choices
                if image_id and get_scribbled_image_id(layer) == image_id
            )
            self.scribbles.value = next(own_layers, None)

    def _show_axis_fields(self) -> None:
        """Show Channel, Stain and Frame interval only if the image has such an axis."""
        snapshot = None
        with suppress(InputError):  # invalid axes are reported when Run is clicked
            snapshot = self.create_snapshot()
        self.channel.list_channels(snapshot)
        self.file_channel.list_layers(self.image_layers)
        stain = self.form.fields["stain"]
        stain.visible = stain.value is not None or bool(snapshot and "S" in snapshot.axes)
        self.form.fields["frame_interval"].visible = snapshot is None or "T" in snapshot.axes

    def _list_child_candidates(self) -> dict[str, ChildSegmentation]:
        with suppress(InputError):  # reported when Run is clicked
            return list_child_candidates(
                self.viewer, self.image.value, self.create_snapshot(), self.form.read_settings()
            )
        return {}

    def _clear_removed_auxiliary_layers(self) -> None:
        """Reset `RemovedLayer` values, so that they do not block runs on the next image."""
        for field in self._auxiliary_fields:
            field.reset_choices()
            if isinstance(field.value, RemovedLayer):
                field.value = None
                field.reset_choices()

    @property
    def image_layers(self) -> list[Image]:
        """The selected image layer, followed by the additional channel layers."""
        return [] if self.image.value is None else [self.image.value, *self.channels.value]

    def get_auxiliary_layers(self, ignored_inputs: Collection[str] = ()) -> dict[str, Layer]:
        """The selected mask, scribbles, flat-field and dark-field layers, by field name.

        Raises InputError if an input layer was removed, because omitting it changes the labels.
        """
        fields = [field for field in self._auxiliary_fields if field.name not in ignored_inputs]
        for field in fields:
            if isinstance(field.value, RemovedLayer):
                raise InputError(
                    f"The {field.label} layer {field.value.name!r} was removed. Set {field.label} "
                    "to another layer, or to (none)."
                )
        for layer in self.channels.value:
            if layer not in self.viewer.layers:
                raise InputError(
                    f"The channel layer {layer.name!r} was removed. Uncheck it in More channels."
                )
        return {field.name: field.value for field in fields if field.value is not None}

    def read_dark_level(self) -> float | None:
        """Return the number in Dark field, or None if it is empty or a layer replaces it."""
        level = None if self.dark_field.value is not None else self.dark_level.parse_text()
        if isinstance(level, str) or not np.isfinite(level or 0):
            raise InputError(f"Dark field cannot be {level!r}. Enter a finite number, or clear it.")
        return level

    def create_snapshot(self) -> LayerSnapshot:
        image = self.image.value
        if image is None:
            raise InputError(
                "The Image field is empty, so there is no image to segment. Open an image file, "
                "or use File > Open Sample."
            )
        axes = self.form.fields["axes"].value or infer_axes(image).axes
        return LayerSnapshot.from_layer(image, axes, self.level.value, self.channels.value)

    def read_settings(self, calibration_snapshot: LayerSnapshot | None = None) -> Settings:
        """Return the validated settings, with the axes and calibration of the selected image.

        `calibration_snapshot`, if given, supplies the calibration instead.
        """
        settings = self.form.read_settings()
        object_settings = self.objects.read_settings()
        unit = self.unit.value
        has_objects = self.measures_objects or object_settings != ObjectSettings()
        updates: dict[str, Any] = {"objects": object_settings if has_objects else None}
        if self.image.value is not None:
            snapshot = self.create_snapshot()
            spacing, effective_unit = self.resolve_calibration(
                calibration_snapshot or snapshot, settings.spacing
            )
            settings = self.form.read_settings(spacing=spacing)
            updates |= {"axes": snapshot.axes, "spacing": spacing}
            if get_object_sizes(settings.model_copy(update=updates)):
                unit = effective_unit
        return settings.model_copy(update=updates | {"unit": unit})

    def resolve_calibration(
        self, snapshot: LayerSnapshot, spacing_override: tuple[float, ...] | None
    ) -> tuple[tuple[float, ...] | None, str | None]:
        """Return the spacing and its unit. The Spacing and Unit fields override the layer."""
        unit = self.unit.value or snapshot.unit
        if spacing_override:
            repeat_count = len(snapshot.spacing) if len(spacing_override) == 1 else 1
            return spacing_override * repeat_count, unit
        if snapshot.unit:
            target_unit = unit or snapshot.unit
            spacing = [convert_value(size, snapshot.unit, target_unit) for size in snapshot.spacing]
            return tuple(spacing), unit
        if unit and set(snapshot.spacing) == {1}:
            return None, unit  # a pixel of an uncalibrated layer is not 1 `unit` wide
        return snapshot.spacing or None, unit

    def load_measurement_settings(self, settings: Settings) -> None:
        """Copy `settings.objects` and `settings.unit` to their fields."""
        self.objects.write_settings(settings.objects or ObjectSettings())
        self.measures_objects = settings.objects is not None
        self.unit.value = settings.unit

    def load_settings(self, settings: Settings) -> None:
        """Copy `settings` to the fields, except where the layer's axes or spacing override them."""
        if settings.method != self.method:
            raise InputError(
                f"The settings have method={settings.method!r}; expected {self.method!r}. "
                "Load them in that method's widget."
            )
        values = dict(settings)
        if self.image.value is not None and settings.channel is not None:
            channel_layers = find_channel_layers(self.viewer, self.image.value)
            self.image.value = channel_layers.get(settings.channel, self.image.value)
        image = self.image.value
        if image is not None:
            if len(settings.axes or "") != len(image.data.shape):
                values["axes"] = self.form.fields["axes"].value
            snapshot = LayerSnapshot.from_layer(image, values["axes"] or infer_axes(image).axes)
            if not select_axes(snapshot.axes, CHANNEL_AXES) and not self.channels.value:
                values["channel"] = None  # the reader has split the channels into layers
            is_calibrated = snapshot.unit or set(snapshot.spacing) != {1}
            if is_calibrated or len(settings.spacing or ()) not in (1, len(snapshot.spacing)):
                values["spacing"] = None
        self.load_measurement_settings(settings)
        self.form.update(values)
        self._show_axis_fields()

    def show_automatic_values(self, automatic_values: dict[str, Any]) -> None:
        """Show the values that "auto" resolves to, including the layer's spacing and unit."""
        with suppress(InputError):  # invalid axes are reported when Run is clicked
            snapshot = self.create_snapshot()
            automatic_values = automatic_values | {
                "spacing": self.resolve_calibration(snapshot, None)[0]
            }
            symbol = LENGTH_UNITS[snapshot.unit].symbol if snapshot.unit else "pixel"
            self.unit.native.setItemText(0, f"{AUTO} ({symbol})")
        self.form.show_automatic_values(automatic_values)

    def reset_choices(self) -> None:
        for field in (self.image, *self._auxiliary_fields, self.channels):
            field.reset_choices()
        self.file_channel.list_layers(self.image_layers)

    def create_request(self, ignored_inputs: Collection[str] = ()) -> RunRequest:
        snapshot = self.create_snapshot()
        auxiliary_layers = self.get_auxiliary_layers(ignored_inputs)
        settings = self.read_settings()
        auxiliary_arrays = {
            name: convert_auxiliary_layer(name, layer, snapshot)
            for name, layer in auxiliary_layers.items()
        }
        if (dark_level := self.read_dark_level()) is not None:
            auxiliary_arrays["dark_field"] = np.array(dark_level)
        mask = exclude_transparent(auxiliary_arrays.get("mask"), self.image.value, snapshot)
        if mask is not None:
            auxiliary_arrays["mask"] = mask
        return RunRequest(
            snapshot,
            settings,
            auxiliary_arrays=auxiliary_arrays,
            outputs=tuple(name for name, checkbox in self.outputs.items() if checkbox.value),
            store_directory=self._get_store_directory(),
            auxiliary_layer_data={
                str(layer.unique_id): layer.data for layer in auxiliary_layers.values()
            },
            version=self._input_version,
            unit=self.unit.value or snapshot.unit,
            spacing_override=self.form.read_settings().spacing,
        )

    def _get_store_directory(self) -> Path | None:
        if not (text := self.folder.line_edit.value.strip()):
            return None
        if not (directory := Path(text).expanduser()).is_dir():
            raise InputError(
                f"The 'Store in' path {directory} is not a folder. Enter an existing directory, "
                "or clear the field."
            )
        return directory

    def _on_selection_changed(self) -> None:
        self.dark_level.enabled = self.dark_field.value is None
        values = (*self.image_layers, *(field.value for field in self._auxiliary_fields))
        self.observe_layers([value for value in values if isinstance(value, Layer)])
        self._on_layer_edited()

    def observe_layers(self, layers: list[Layer]) -> None:
        """Observe edits to exactly `layers`, and register them as inputs that runs preserve."""
        for layer in self._observed_layers:
            for emitter, slot in self._get_event_connections(layer):
                emitter.disconnect(slot)
        self._observed_layers = layers
        input_layers[self] = layers
        for layer in layers:
            for emitter, slot in self._get_event_connections(layer):
                emitter.connect(slot)

    def _get_event_connections(self, layer: Layer) -> list[tuple[Any, Any]]:
        connections = [
            (layer.events[name], self._on_layer_edited)
            for name in _EDIT_EVENT_NAMES
            if name in layer.events
        ]
        if isinstance(layer, Labels | Image):  # undo and in-place edits emit only set_data
            connections.append((layer.events.set_data, self._emit_changed))
        if isinstance(layer, Image):
            connections += [
                (layer.events[name], self._update_inferred_axes) for name in _AXIS_EVENT_NAMES
            ]
        return connections

    def _on_layer_edited(self) -> None:
        self._input_version += 1
        self.changed.emit()

    def _emit_changed(self) -> None:
        self.changed.emit()

    def _update_inferred_axes(self) -> None:
        """Infer the axes again from the layer, unless the user has edited the Axes field."""
        axes_field = self.form.fields["axes"]
        if self.image.value is not None and axes_field.value == self._inferred_axes:
            axes = infer_axes(self.image.value).axes
            axes_field.value = axes
            self._inferred_axes = axes


def convert_auxiliary_layer(name: str, layer: Any, snapshot: LayerSnapshot) -> Any:
    """Return `layer` as the argument `name` of a run on `snapshot`."""
    is_camera_field = name in CAMERA_FIELD_ROLES
    return (align_field_to_snapshot if is_camera_field else resample_to_snapshot)(layer, snapshot)


def _suggest_settings(image: Image) -> dict[str, Any]:
    """Return the settings in the metadata of a sample, or the background of a slide."""
    if "suggested_settings" in image.metadata:
        return image.metadata["suggested_settings"]
    return {"background": "bright"} if is_brightfield(image) else {}
