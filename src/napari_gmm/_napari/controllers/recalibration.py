"""Applies a calibration that changed after the run to its layers and its tables."""

from dataclasses import replace

from napari.components import ViewerModel
from napari.layers import Labels

from napari_gmm._errors import InputError
from napari_gmm._napari.controllers.run_controller import get_run_state, set_run_state
from napari_gmm._napari.controllers.segmentation_task import RunState
from napari_gmm._napari.layers.histogram_layer import align_histogram
from napari_gmm._napari.layers.output_layers import (
    OUTPUT_KEY,
    OutputLayerManager,
    get_output_role,
    set_transform,
)
from napari_gmm._napari.layers.snapshot import LayerSnapshot, get_level_transform
from napari_gmm._napari.widgets.input_fields import InputFields
from napari_gmm._settings import Settings
from napari_gmm._utils.axis_codes import SPACE_AXES, select_axes


def recalibrate_run(viewer: ViewerModel, fields: InputFields, run_state: RunState) -> RunState:
    """Return `run_state` with the current spacing and unit. The labels are not recomputed.

    A changed transform of the image is copied to the output layers. Otherwise the labels layer
    gives the calibration, since the user may have calibrated that layer instead.
    """
    request = run_state.request
    snapshot = request.snapshot
    image = fields.image.value
    labels = OutputLayerManager(viewer, snapshot).find_layer("labels")
    if image.ndim == snapshot.transform.ndim:
        transform = get_level_transform(image, snapshot.level)
        if not transform.is_equal(snapshot.transform):
            snapshot = replace(snapshot, transform=transform)
            _update_output_transforms(viewer, snapshot)
    if request.settings.method == fields.method:
        spacing_override = fields.form.read_settings().spacing
    else:  # the other widget started the run
        spacing_override = request.spacing_override
    labels_snapshot = _copy_labels_calibration(snapshot, labels)
    spacing, unit = fields.resolve_calibration(labels_snapshot, spacing_override)
    space_axes = select_axes(snapshot.layer_axes, SPACE_AXES)
    if spacing and len(spacing) != len(space_axes):
        raise InputError(
            f"Spacing has {len(spacing)} values (spacing={spacing}); expected 1 or "
            f"{len(space_axes)} for the spatial axes {space_axes!r}. Correct or clear Spacing."
        )
    if (snapshot, spacing, unit) != (request.snapshot, request.settings.spacing, request.unit):
        request = replace(
            request,
            snapshot=snapshot,
            settings=request.settings.model_copy(update={"spacing": spacing}),
            unit=unit,
            spacing_override=spacing_override,
        )
        run_state = replace(run_state, request=request)
        set_run_state(labels, run_state)
    return run_state


def read_measured_settings(fields: InputFields) -> Settings:
    """Return the form's settings with the calibration that the tables use."""
    has_image = fields.image.value is not None
    return fields.read_settings(find_calibration_snapshot(fields) if has_image else None)


def find_calibration_snapshot(fields: InputFields) -> LayerSnapshot:
    """Return the image's snapshot, with the calibration of its labels if only that has changed."""
    snapshot = fields.create_snapshot()
    run_state = get_run_state(fields.viewer, fields.image.value)
    if run_state is None:
        return snapshot
    run_snapshot = run_state.request.snapshot
    has_same_axes = snapshot.layer_axes == run_snapshot.layer_axes
    if not (has_same_axes and snapshot.transform.is_equal(run_snapshot.transform)):
        return snapshot
    labels = OutputLayerManager(fields.viewer, snapshot).find_layer("labels")
    return _copy_labels_calibration(snapshot, labels)


def _copy_labels_calibration(snapshot: LayerSnapshot, labels: Labels) -> LayerSnapshot:
    """Return a snapshot whose `spacing` and `unit` are those of the layer `labels`."""
    layer_axes = snapshot.layer_axes[-labels.ndim :]
    return replace(snapshot, layer_axes=layer_axes, transform=get_level_transform(labels, 0))


def _update_output_transforms(viewer: ViewerModel, snapshot: LayerSnapshot) -> None:
    for layer in viewer.layers:
        role = get_output_role(layer)
        if role in (None, "preview") or layer.metadata[OUTPUT_KEY]["source"] != snapshot.layer_id:
            continue
        if role == "histogram":
            alignment = align_histogram(snapshot)
        else:
            alignment = snapshot.align_output(layer.metadata[OUTPUT_KEY]["axes"])
        set_transform(layer, alignment.transform)
