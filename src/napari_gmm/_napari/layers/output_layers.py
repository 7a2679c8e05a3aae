"""The output layers of one image.

A later run updates them in place, except for a layer that the user has painted on, renamed or
selected as an input.
"""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
from napari.components import ViewerModel
from napari.layers import Labels, Layer

from napari_gmm._execution.checksums import compute_checksum
from napari_gmm._inputs.validation import is_in_memory
from napari_gmm._napari.layers.reader import FILE_KEY, OUTPUT_KEY
from napari_gmm._napari.layers.removal import remove_layer
from napari_gmm._napari.layers.snapshot import LayerSnapshot, OutputAlignment, get_level_data
from napari_gmm._napari.layers.styles import COLORBAR_ROLES, apply_comparison_style, is_objects_role
from napari_gmm._napari.layers.transform import LayerTransform

# The layers that each widget has selected as its image, channels, mask, scribbles or camera fields.
input_layers: WeakKeyDictionary[object, list[Layer]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class LayerSpec:
    """The data and options of an output layer. A worker thread can create it."""

    role: str  # the suffix of the layer name
    layer_type: Literal["labels", "image"]
    data: Any  # an array, or a list of pyramid levels
    alignment: OutputAlignment
    axes: str
    layer_style: dict[str, Any] = field(default_factory=dict)  # applied to a new layer only
    updated_attributes: dict[str, Any] = field(default_factory=dict)  # applied at every run
    component: int | None = None  # the index of the class or channel, if `data` has only that one

    @property
    def is_multiscale(self) -> bool:
        return isinstance(self.data, list)

    @property
    def levels(self) -> list[Any]:
        return self.data if self.is_multiscale else [self.data]


def get_output_role(layer: Layer) -> str | None:
    """Return the role of an output layer, or None for any other layer.

    A duplicate of an output layer has the same metadata but another `unique_id`, and so no role.
    """
    metadata = layer.metadata.get(OUTPUT_KEY, {})
    return metadata.get("role") if metadata.get("layer") == str(layer.unique_id) else None


def has_intensities(layer: Layer) -> bool:
    """Return whether `layer` is anything but a current or kept output other than `corrected`."""
    return layer.metadata.get(OUTPUT_KEY, {}).get("role") in (None, "corrected")


def is_renamed(layer: Layer) -> bool:
    """Return whether the user has renamed this output layer."""
    return layer.name != layer.metadata[OUTPUT_KEY]["name"]


def rename_output(layer: Layer, name: str) -> None:
    """Rename an output layer without changing the value of `is_renamed`."""
    was_renamed = is_renamed(layer)
    layer.name = name
    if not was_renamed:
        layer.metadata[OUTPUT_KEY] = layer.metadata[OUTPUT_KEY] | {"name": layer.name}


def find_output_layer(viewer: ViewerModel, image_id: str, role: str) -> Any:
    """Return the output layer with `role` of the image whose `unique_id` is `image_id`, or None."""
    for layer in viewer.layers:
        if get_output_role(layer) == role and layer.metadata[OUTPUT_KEY]["source"] == image_id:
            return layer
    return None


def move_to_top(viewer: ViewerModel, layer: Layer) -> None:
    viewer.layers.move(viewer.layers.index(layer), len(viewer.layers))


class OutputLayerManager:
    """Finds, adds and replaces the output layers of `snapshot`. Use it on the main thread only."""

    def __init__(self, viewer: ViewerModel, snapshot: LayerSnapshot) -> None:
        self.viewer = viewer
        self.snapshot = snapshot
        self.notes: list[str] = []

    def find_layer(self, role: str) -> Any:
        """Return the output layer with `role`, or None."""
        return find_output_layer(self.viewer, self.snapshot.layer_id, role)

    def list_layers(self) -> dict[str, Any]:
        """Return all output layers of the image, by role."""
        return {
            role: layer
            for layer in self.viewer.layers
            if (role := get_output_role(layer))
            and layer.metadata[OUTPUT_KEY]["source"] == self.snapshot.layer_id
        }

    def remove_derived_layers(self, kept_roles: Collection[str] = ()) -> None:
        """Remove the layers that are stale once the labels are replaced, except `kept_roles`."""
        self.remove_layers(self.list_layers().keys() - {"labels", "preview", *kept_roles})

    def add_or_update_layer(self, spec: LayerSpec, settings: dict[str, Any]) -> Any:
        """Return the layer that shows `spec`, with `settings` recorded in its metadata."""
        layer = self._find_reusable_layer(spec)
        is_new = layer is None
        if is_new:
            layer = self.create_layer(spec)
        else:
            _update_layer(layer, spec)
        layer.metadata[OUTPUT_KEY] = {
            "role": spec.role,
            "axes": spec.axes,
            "component": spec.component,
            "stand_ins": spec.alignment.singleton_axes,
            "settings": settings,
            "source": self.snapshot.layer_id,
            "source_path": self.snapshot.path,
            "layer": str(layer.unique_id),
            "name": layer.name if is_new else layer.metadata[OUTPUT_KEY]["name"],
        }
        if FILE_KEY in self.snapshot.metadata:
            layer.metadata[FILE_KEY] = self.snapshot.metadata[FILE_KEY]
        if isinstance(layer, Labels):
            fingerprint = compute_fingerprint(get_level_data(layer, 0))
            layer.metadata[OUTPUT_KEY]["fingerprint"] = fingerprint
        if is_new:  # added after its metadata is set, so that no input field lists it
            self.viewer.add_layer(layer)
            layer.metadata[OUTPUT_KEY]["name"] = layer.name  # napari makes names unique
        return layer

    def add_permanent_layer(self, spec: LayerSpec) -> Any:
        """Add a layer that no run updates or removes. The selection of layers is unchanged."""
        selection = list(self.viewer.layers.selection)
        layer = self.add_or_update_layer(spec, {})
        self._release_layer(layer)
        self.viewer.layers.selection = selection
        return layer

    def remove_layers(self, roles: Collection[str]) -> None:
        """Remove the output layers with `roles`, except those that must be preserved."""
        for role in roles:
            if (layer := self._find_replaceable_layer(role)) is not None:
                remove_layer(self.viewer, layer)

    def keep_layers(self) -> None:
        """Rename the output layers, so that later runs preserve them."""
        suffixes = (f" (run {index})" for index in count(1))
        own_names = [
            layer.name
            for layer in self.viewer.layers
            if layer.metadata.get(OUTPUT_KEY, {}).get("source") == self.snapshot.layer_id
        ]
        suffix = next(text for text in suffixes if not any(text in name for name in own_names))
        for role, layer in self.list_layers().items():
            if role != "preview" and not is_renamed(layer):
                layer.name += suffix
                if role == "labels":
                    apply_comparison_style(layer)

    def _find_replaceable_layer(self, role: str) -> Any:
        """Return the layer with `role`. If it must be preserved, release it and return None."""
        layer = self.find_layer(role)
        if layer is None:
            return None
        if is_renamed(layer):
            self._release_layer(layer)
        elif isinstance(layer, Labels) and is_painted(layer):
            self._release_layer(layer, "painted")
        elif any(layer in layers for layers in input_layers.values()):
            self._release_layer(layer, "used as input")
        else:
            return layer
        return None

    def _release_layer(self, layer: Layer, reason: str = "") -> None:
        """Clear the layer's role, so that later runs ignore it. `reason` is added to its name."""
        role = layer.metadata[OUTPUT_KEY]["role"]
        layer.metadata[OUTPUT_KEY] = layer.metadata[OUTPUT_KEY] | {"layer": None}
        if reason:
            layer.name = f"{layer.name} ({reason})"
            if isinstance(layer, Labels):  # it would be visible through its replacement
                layer.visible = False
            self.notes.append(f"The earlier {role} layer is kept as {layer.name!r}.")
        if role in ("histogram", *COLORBAR_ROLES) or is_objects_role(role):
            layer.visible = False  # it would obscure the new layers
        if role == "preview":
            layer.editable = True

    def _find_reusable_layer(self, spec: LayerSpec) -> Any:
        """Return the layer to update with `spec`, or None. An incompatible layer is removed."""
        layer = self.find_layer(spec.role)
        if layer is not None and get_level_data(layer, 0) is spec.levels[0]:
            return layer  # it was added, with this array, at the start of the run
        layer = self._find_replaceable_layer(spec.role)
        if layer is None:
            return None
        # napari cannot change these three attributes of an existing layer.
        if (
            layer.ndim == spec.alignment.transform.ndim
            and layer.multiscale == spec.is_multiscale
            and getattr(layer, "rgb", False) == spec.layer_style.get("rgb", False)
        ):
            return layer
        remove_layer(self.viewer, layer)
        return None

    def create_layer(self, spec: LayerSpec) -> Layer:
        """Return a new layer for `spec`, without adding it to the viewer."""
        options = spec.alignment.transform.get_layer_options()
        options |= spec.layer_style | spec.updated_attributes
        options["name"] = f"{self.snapshot.name} {spec.role}"
        options["multiscale"] = spec.is_multiscale
        layer = Layer.create(spec.data, options, spec.layer_type)
        if spec.role in COLORBAR_ROLES and not layer.rgb:
            layer.colorbar.visible = True
        return layer


def _update_layer(layer: Layer, spec: LayerSpec) -> None:
    # Hidden during the update, so that a lazy layer is computed once and not for each attribute.
    was_visible = layer.visible
    layer.visible = False
    layer.data = spec.data
    set_transform(layer, spec.alignment.transform)
    for name, value in spec.updated_attributes.items():
        setattr(layer, name, value)
    layer.visible = was_visible


def set_transform(layer: Layer, transform: LayerTransform) -> None:
    """Set the attributes of `layer` that differ from `transform`."""
    for name, value in transform.get_layer_options().items():
        if not np.array_equal(getattr(LayerTransform.from_layer(layer), name), value):
            setattr(layer, name, value)
    # A hidden layer keeps its cached extent, and so the slider ranges, unless its scale is set.
    layer.scale = transform.scale.copy()


def is_painted(layer: Labels) -> bool:
    """Return whether this output layer's data has changed since the run."""
    fingerprint = compute_fingerprint(get_level_data(layer, 0))
    return fingerprint != layer.metadata[OUTPUT_KEY]["fingerprint"]


def compute_fingerprint(data: Any) -> Hashable:
    """Return a value that changes whenever the array `data` is written to."""
    if is_in_memory(data):
        return compute_checksum(data)
    if lifetime := getattr(getattr(data, "store", None), "lifetime", None):
        return f"{lifetime.directory.path}:{hash(lifetime.find_edits())}"
    return getattr(data, "name", None)  # dask renames an array when it is written to
