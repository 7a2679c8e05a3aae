"""The background tasks of the Measure section, which return tables and the specs of layers."""

from dataclasses import dataclass
from math import prod

import numpy as np

from napari_gmm._api import measure_objects
from napari_gmm._napari.controllers.background_runner import TaskContext
from napari_gmm._napari.controllers.measurement_request import MeasurementRequest
from napari_gmm._napari.layers.output_layers import LayerSpec
from napari_gmm._napari.layers.snapshot import LayerSnapshot
lazy from napari_gmm._measure.column_units import Table
lazy from napari_gmm._measure.objects import Objects
lazy from napari_gmm._napari.layers.disk_store import MAX_PLANE_PIXELS


@dataclass(frozen=True, eq=False)
class Measurement:
    objects: Objects
    layer_spec: LayerSpec | None  # None if the measured layer has the objects' numbers already
    child_specs: dict[str, LayerSpec]  # by the name of the child
    parent_table: Table | None  # of the objects in the Parents layer


def compute_measurement(request: MeasurementRequest, context: TaskContext) -> Measurement:
    execution = {"progress": context.report_progress, "cancel": context.cancel_event}
    objects = request.find_objects(**request.options, **execution)
    snapshot = request.snapshot
    parent_table = None
    if (parent_labels := request.options.get("parent_objects")) is not None:
        parents = measure_objects(
            parent_labels,
            axes=snapshot.label_axes,
            spacing=request.spacing,
            unit=request.unit if request.spacing else None,
            frame_times=request.frame_times,
            instances=True,
            **execution,
        )
        parent_table = parents.table | {"child_count": parents.count_children(objects)}
    return Measurement(
        objects,
        None if objects.keeps_numbers else _create_layer_spec("objects", snapshot, objects),
        {
            name: _create_layer_spec(f"{name}_objects", snapshot, child)
            for name, child in objects.children.items()
        },
        parent_table,
    )


def _create_layer_spec(role: str, snapshot: LayerSnapshot, objects: Objects) -> LayerSpec:
    alignment = snapshot.align_output(snapshot.label_axes)
    # For wider dtypes, napari compiles a color-mapping kernel on the main thread. Half of the
    # range is left for objects that the user paints.
    labels = objects.labels.astype(np.uint16) if len(objects) < 2**15 else objects.labels
    # The layer is not multiscale, so it is initially hidden if its planes are too large.
    layer_style = {"visible": prod(snapshot.shape[-2:]) <= MAX_PLANE_PIXELS}
    data = alignment.add_singleton_axes(labels)
    return LayerSpec(role, "labels", data, alignment, snapshot.label_axes, layer_style)
