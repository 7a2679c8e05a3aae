"""Use on a folder: opens the Batch widget with the settings of a segmentation widget."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from napari.viewer import Viewer

from napari_gmm._napari.controllers.batch_inputs import BatchInputs
from napari_gmm._napari.controllers.code_export import get_settings_to_save
from napari_gmm._napari.layers.camera_fields import align_field_to_snapshot
from napari_gmm._napari.widgets.input_fields import InputFields
from napari_gmm._napari.widgets.measure_fields import MeasureFields
from napari_gmm._utils.auxiliary_roles import CAMERA_FIELD_ROLES


def open_batch_widget(viewer: Viewer, fields: MeasureFields) -> None:
    """Show the Batch widget, filled in with the settings, the strokes and the camera fields."""
    inputs = fields.inputs
    settings = get_settings_to_save(inputs)
    batch_inputs = _collect_batch_inputs(inputs)
    unused_layers = [inputs.mask.value, *fields.intensity_images.value]
    unused_layers.append(fields.get_selected_layer(fields.parents))
    dock, batch = viewer.window.add_plugin_dock_widget("napari-gmm", "Batch", tabify=True)
    batch.write_settings(settings)
    batch.set_layer_inputs(batch_inputs)
    if (dark_level := inputs.read_dark_level()) is not None:
        batch.files["dark_field"].line_edit.value = str(dark_level)
    image = inputs.image.value
    if image is not None and image.source.path and not batch.folder.line_edit.value:
        batch.folder.value = Path(image.source.path).parent
    message = "The settings are filled in. Choose the folders, and press Run."
    if names := [layer.name for layer in unused_layers if layer is not None]:
        message += f" These layers are not used: {', '.join(names)}."
    batch.runner.show_message(message)
    dock.show()
    dock.raise_()


def _collect_batch_inputs(inputs: InputFields) -> BatchInputs | None:
    layers = inputs.get_auxiliary_layers(ignored_inputs=("mask",))
    scribbles = layers.get("scribbles")
    if (
        scribbles is not None
        and isinstance(scribbles.data, np.ndarray)
        and not scribbles.data.any()
    ):
        del layers["scribbles"]
    if not layers or inputs.image.value is None:
        return None
    request = inputs.create_request()
    # Without the image's identity, the frames of its own bias layer are averaged too.
    snapshot = replace(request.snapshot, layer_id="")
    camera_fields = {
        role: align_field_to_snapshot(layers[role], snapshot)
        for role in layers.keys() & CAMERA_FIELD_ROLES
    }
    request = replace(request, auxiliary_arrays=request.auxiliary_arrays | camera_fields)
    return BatchInputs(request, {role: layer.name for role, layer in layers.items()})
