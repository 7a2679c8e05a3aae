"""The layers and the features that show a measurement."""

from dataclasses import replace
from typing import Any

import numpy as np
from napari.layers import Labels

from napari_gmm._napari.layers.output_layers import LayerSpec, OutputLayerManager, get_output_role
from napari_gmm._napari.layers.styles import is_objects_role
from napari_gmm._napari.layers.transform import LayerTransform
from napari_gmm.io._lazy_arrays import LazyArray
lazy from napari_gmm._measure.column_units import Table
lazy from napari_gmm._measure.objects import Objects


def show_objects_layers(
    manager: OutputLayerManager,
    measured_layer: Labels,
    objects: Objects,
    spec: LayerSpec | None,
    child_specs: dict[str, LayerSpec],
    settings: dict[str, Any],
) -> tuple[Labels, dict[str, Labels]]:
    """Return the layer of `objects` and those of its children, added or updated as needed.

    If `spec` is None, `measured_layer` has the numbers of the objects, and is that layer.
    """
    viewer_layers = manager.viewer.layers
    selection = list(viewer_layers.selection)
    labels_layer = manager.find_layer("labels")

    def show_layer(layer_spec: LayerSpec, layer_objects: Objects) -> Labels:
        if labels_layer is not None:  # it may have been recalibrated since the run
            transform = LayerTransform.from_layer(labels_layer)
            alignment = replace(layer_spec.alignment, transform=transform)
            layer_spec = replace(layer_spec, alignment=alignment)
        layer = manager.add_or_update_layer(layer_spec, settings)
        layer.features = layer_objects.features
        layer.visible = layer_spec.layer_style["visible"]
        return layer

    kept_roles = {"objects", *(child_spec.role for child_spec in child_specs.values())}
    manager.remove_layers(set(filter(is_objects_role, manager.list_layers())) - kept_roles)
    if spec is None:
        layer = measured_layer
        if get_output_role(layer) is not None:  # another plugin's features must not be replaced
            layer.features = objects.features
    else:
        layer = show_layer(spec, objects)
        layer.editable = not isinstance(spec.data, LazyArray)
        measured_layer.visible = not layer.visible
        selection = [layer]
    child_layers = {
        name: show_layer(child_spec, objects.children[name])
        for name, child_spec in child_specs.items()
    }
    for child_layer in child_layers.values():
        child_layer.editable = False  # each measurement segments the children again
        child_layer.contour = 1  # so that the parents remain visible
    viewer_layers.selection = [selected for selected in selection if selected in viewer_layers]
    return layer, child_layers


def set_class_features(layer: Labels, table: Table, frame_count: int) -> None:
    """Attach a table of classes. For one frame, row n is label n, as napari's table expects."""
    if frame_count > 1:
        layer.features = {"index": table["label"]} | table
        return
    labels = np.arange(table["label"].max() + 1)
    features = {name: np.zeros(len(labels), values.dtype) for name, values in table.items()}
    for name, values in table.items():
        features[name][table["label"]] = values
    layer.features = {"index": labels} | features | {"label": labels}
