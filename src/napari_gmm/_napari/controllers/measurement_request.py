"""The inputs of a measurement, collected on the main thread from a run or from any Labels layer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from napari.layers import Labels

from napari_gmm._api import measure_objects
from napari_gmm._batch.object_sizes import get_object_sizes
from napari_gmm._errors import InputError
from napari_gmm._napari.controllers.request import RunRequest
from napari_gmm._napari.controllers.segmentation_task import RunState
from napari_gmm._napari.layers.auxiliary import resample_to_labels
from napari_gmm._napari.layers.axis_inference import infer_axes
from napari_gmm._napari.layers.file_channels import get_file_channels
from napari_gmm._napari.layers.frame_times import compute_frame_times
from napari_gmm._napari.layers.output_layers import (
    OUTPUT_KEY,
    OutputLayerManager,
    compute_fingerprint,
    is_painted,
)
from napari_gmm._napari.layers.reader import get_file_view
from napari_gmm._napari.layers.snapshot import LayerSnapshot, get_level_data
from napari_gmm._napari.layers.styles import is_objects_role
from napari_gmm._napari.widgets.measure_fields import MeasureFields
from napari_gmm._settings import ObjectSettings
lazy from napari_gmm._measure.objects import Objects

_CLASS_ONLY_SETTING_NAMES = ("label", "split", "fill_holes")


@dataclass(frozen=True, eq=False)
class MeasurementRequest:
    """What to measure. A worker thread may use everything but `layer`."""

    snapshot: LayerSnapshot  # the pixel grid; its `layer_id` and `name` are for the objects layer
    layer: Labels  # whose data is measured
    spacing: tuple[float, ...] | None
    unit: str | None
    frame_times: tuple[float, ...] | None
    find_objects: Callable[..., Objects]  # takes the keywords of `Result.objects`
    options: dict[str, Any]  # those keywords
    object_settings: ObjectSettings
    run_state: RunState | None
    note: str = ""
    signature: tuple[Any, ...] = ()  # equal for two requests only if their tables are equal

    @property
    def has_edited_objects(self) -> bool:
        """Whether `layer` is the painted objects layer of `snapshot`."""
        return self.layer.metadata.get(OUTPUT_KEY, {}).get("source") == self.snapshot.layer_id and (
            self.options["instances"] is True
        )


def create_measurement_request(
    fields: MeasureFields, settings: ObjectSettings, get_completed_run: Callable[[], RunState]
) -> MeasurementRequest:
    """Return the request for the layer in Labels, or else for the completed run."""
    if (layer := fields.get_selected_layer(fields.labels)) is None:
        request = _create_run_request(fields, settings, get_completed_run())
    else:
        request = _create_layer_request(fields, settings, layer)
    snapshot = request.snapshot
    sizes = get_object_sizes(fields.inputs.form.settings_class(objects=settings))
    if sizes and request.unit and not request.spacing:
        raise InputError(
            f"The sizes {sizes} are in Unit={request.unit}, but layer {snapshot.name!r} has no "
            "pixel size. Enter Spacing, or set Unit to auto for sizes in pixels."
        )
    layer = request.layer
    options = request.options | dict(settings)
    objects_layer = OutputLayerManager(fields.viewer, snapshot).find_layer("objects")
    if objects_layer is not None and is_painted(objects_layer):
        layer = objects_layer
        options |= {"labels": get_label_array(layer, snapshot), "instances": True}
    if options["instances"]:
        options = {key: options[key] for key in options if key not in _CLASS_ONLY_SETTING_NAMES}
    input_layers = [layer]
    if (parents := fields.get_selected_layer(fields.parents)) is not None:
        options["parent_objects"] = resample_to_labels(parents, snapshot)
        input_layers.append(parents)
    for image in () if request.note else fields.intensity_images.value:
        images = options.get("intensity_images", {})
        options["intensity_images"] = images | {image.name: get_level_data(image, snapshot.level)}
    signature = (
        request.run_state,
        request.spacing,
        request.unit,
        request.frame_times,
        list(options.get("intensity_images", ())),
        [(item.unique_id, compute_fingerprint(get_level_data(item, 0))) for item in input_layers],
    )
    options["frame_times"] = request.frame_times
    return replace(request, layer=layer, options=options, signature=signature)


def get_label_array(layer: Labels, snapshot: LayerSnapshot) -> Any:
    """Return the data of an output layer of `snapshot`, with the axes of the labels."""
    alignment = snapshot.align_output(snapshot.label_axes)
    return alignment.drop_singleton_axes(get_level_data(layer, 0))


def _create_run_request(
    fields: MeasureFields, settings: ObjectSettings, run_state: RunState
) -> MeasurementRequest:
    request = run_state.request
    snapshot = request.snapshot
    layer = OutputLayerManager(fields.viewer, snapshot).find_layer("labels")
    spacing = request.settings.spacing
    unit = request.unit if spacing else None
    options: dict[str, Any] = {
        "labels": get_label_array(layer, snapshot),
        "instances": False,
        "unit": unit,
    }
    changes: dict[str, Any] = {"unit": unit}
    image_snapshot = snapshot
    file_channels = get_file_channels(fields.viewer, fields.inputs.image.value, snapshot.level)
    if file_channels and snapshot.channel_names != tuple(file_channels):
        if not settings.children:
            options["intensity_images"] = file_channels
        elif len(snapshot.channels) > 1:
            raise InputError(
                "Count inside needs one channel of the file, or all of them in order, but the run "
                f"used {list(snapshot.channel_names)}. Change More channels, and run again."
            )
        else:  # a child refers to its channel by the index in the file
            image_snapshot, selection = _stack_file_channels(snapshot, file_channels)
            changes |= selection
    options |= _get_channel_keywords(image_snapshot)
    if len(snapshot.channels) == 1 and "intensity_images" in options:
        # `intensity_images` replaces a channel of the same name. With the name of the file's first
        # channel, the columns have the order that they have for the whole file.
        options["channel_names"] = list(file_channels)[:1]
    run_settings = run_state.result.settings
    is_recalibrated = run_settings.spacing != spacing or run_settings.unit not in (None, unit)
    find_objects: Callable[..., Objects] = run_state.result.objects
    if is_recalibrated or image_snapshot is not snapshot:  # the labels stay as they are
        new_settings = request.settings.model_copy(update=changes)
        new_request = replace(request, snapshot=image_snapshot, settings=new_settings)
        find_objects = partial(_find_objects_of_request, new_request)
    return MeasurementRequest(
        snapshot=snapshot,
        layer=layer,
        spacing=spacing,
        unit=request.unit,
        frame_times=compute_frame_times(
            snapshot, fields.inputs.form.read_settings().frame_interval
        ),
        find_objects=find_objects,
        options=options,
        object_settings=settings,
        run_state=run_state,
    )


def _create_layer_request(
    fields: MeasureFields, settings: ObjectSettings, layer: Labels
) -> MeasurementRequest:
    inputs = fields.inputs
    form_settings = inputs.form.read_settings()
    snapshot, labels, note = find_measured_grid(fields, layer)
    spacing, unit = inputs.resolve_calibration(snapshot, form_settings.spacing)
    options: dict[str, Any] = {
        "labels": labels,
        "axes": snapshot.axes,
        "spacing": spacing,
        "unit": unit if spacing else None,
        "instances": _has_instances(layer),
    }
    find_objects: Callable[..., Objects] = measure_objects
    if snapshot.layer_id != str(layer.unique_id):
        image_snapshot = snapshot
        options |= {"channel": form_settings.channel, "stain": form_settings.stain}
        if file_channels := get_file_channels(fields.viewer, inputs.image.value, snapshot.level):
            image_snapshot, selection = _stack_file_channels(snapshot, file_channels)
            options |= selection
        options |= _get_channel_keywords(image_snapshot)
        find_objects = partial(_measure_in_snapshot, image_snapshot)
    frame_times = compute_frame_times(snapshot, form_settings.frame_interval)
    snapshot = replace(snapshot, layer_id=str(layer.unique_id), name=layer.name)
    return MeasurementRequest(
        snapshot, layer, spacing, unit, frame_times, find_objects, options, settings, None, note
    )


def find_measured_grid(fields: MeasureFields, layer: Labels) -> tuple[LayerSnapshot, Any, str]:
    """Return the grid on which `layer` is measured, its labels on that grid, and a warning.

    The grid is the selected image's if that covers `layer`, and otherwise the layer's own.
    """
    inputs = fields.inputs
    axes = inputs.form.fields["axes"].value
    warning = ""
    if inputs.image.value is not None:
        snapshot = inputs.create_snapshot()
        data = get_level_data(layer, snapshot.level)
        own_snapshot = LayerSnapshot.from_layer(layer, infer_axes(layer).axes, snapshot.level)
        is_plain_array = np.array_equal(snapshot.transform.matrix, np.eye(len(snapshot.shape) + 1))
        has_same_shape = tuple(data.shape) == snapshot.shape == snapshot.label_shape
        if has_same_shape and is_plain_array and not snapshot.unit:  # use the labels' calibration
            return replace(snapshot, transform=own_snapshot.transform), data, ""
        try:
            return snapshot, resample_to_labels(layer, snapshot), ""
        except InputError:
            warning = f"Intensities are not measured: {snapshot.name!r} has another extent."
            axes = None
    if axes is None or len(axes) != layer.ndim:
        inferred = infer_axes(layer)
        axes = inferred.axes
        warning = f"{warning} {inferred.warning}".strip()
    snapshot = LayerSnapshot.from_layer(layer, axes)
    return snapshot, snapshot.pixels, warning


def _has_instances(layer: Labels) -> bool | None:
    """Return whether the values of `layer` are objects and not classes, or None if unknown."""
    if role := layer.metadata.get(OUTPUT_KEY, {}).get("role"):
        return is_objects_role(role)
    view = get_file_view(layer)
    return True if view is not None and view.image.output == "instances" else None


def _get_channel_keywords(snapshot: LayerSnapshot) -> dict[str, Any]:
    is_named = snapshot.channel_names and len(snapshot.channel_names) == max(
        len(snapshot.get_channel_names()), 1
    )
    return {"channel_names": snapshot.channel_names} if is_named else {}


def _stack_file_channels(
    snapshot: LayerSnapshot, channels: dict[str, Any]
) -> tuple[LayerSnapshot, dict[str, Any]]:
    """Return a snapshot of all `channels`, and the `axes` and `channel` that select its own."""
    stack = replace(snapshot, channels=tuple(channels.values()), channel_names=tuple(channels))
    return stack, {"axes": stack.axes, "channel": list(channels).index(snapshot.channel_names[0])}


def _find_objects_of_request(request: RunRequest, **options: Any) -> Objects:
    return request.prepare_result().objects(**options)


def _measure_in_snapshot(snapshot: LayerSnapshot, **options: Any) -> Objects:
    return measure_objects(image=snapshot.pixels, **options)
