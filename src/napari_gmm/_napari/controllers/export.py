"""Export of the output layers of a run, with the user's edits and their calibration."""

from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import chain
from math import prod
from pathlib import Path

from napari.components import ViewerModel
from napari.layers import Layer

from napari_gmm._errors import InputError
from napari_gmm._napari.controllers.background_runner import TaskContext
from napari_gmm._napari.controllers.segmentation_task import RunState
from napari_gmm._napari.layers.output_layers import OUTPUT_KEY, OutputLayerManager, input_layers
from napari_gmm._napari.layers.snapshot import get_level_data
from napari_gmm._napari.layers.styles import is_objects_role
from napari_gmm._napari.layers.writer import LayerSaver, describe_dropped_transform
from napari_gmm.io._lazy_arrays import get_file_signature
from napari_gmm.io._writer import build_output_paths

_STANDARD_ROLES = (
    *("labels", "objects", "bias", "additive_background", "corrected", "membership"),
    *("volume_fractions", "uncertainty", "edges"),
)

# The signature of each file that this process exported, by (labels path, file path).
_exported_signatures: dict[tuple[Path, Path], object] = {}


def compute_export_sizes(viewer: ViewerModel, run_state: RunState) -> dict[str, int]:
    """Return the uncompressed byte count of each exportable layer, by role."""
    layers = OutputLayerManager(viewer, run_state.request.snapshot).list_layers()
    byte_counts = {}
    for role in _list_exportable_roles(layers):
        if role in layers:
            spec = run_state.derived_specs.get(role)
            data = spec.levels[0] if spec else get_level_data(layers[role], 0)
            byte_counts[role] = prod(data.shape) * data.dtype.itemsize
    return byte_counts


def create_export_task(
    viewer: ViewerModel, run_state: RunState, path: Path, roles: Collection[str]
) -> Callable[[TaskContext], tuple[list[Path], list[str]]]:
    """Return a task that saves the layers with `roles`, and returns their paths and any warnings.

    The labels are saved to `path`, and the other layers to the same directory. The dialog confirms
    `path` only, so another file is replaced only if an earlier export to `path` wrote it.
    """
    path = path.absolute()
    manager = OutputLayerManager(viewer, run_state.request.snapshot)
    exportable_roles = _list_exportable_roles(manager.list_layers())
    output_paths = build_output_paths(path, exportable_roles)
    selected_layers = chain.from_iterable(input_layers.values())
    input_paths = [layer.source.path for layer in selected_layers if layer.source.path]
    savers = {
        destination: LayerSaver(_get_complete_layer(manager, run_state, role), input_paths)
        for role, destination in zip(exportable_roles, output_paths, strict=True)
        if role in roles
    }
    for destination, saver in savers.items():
        if destination != path and destination.exists() and not _is_exported(path, destination):
            raise InputError(
                f"{destination} already exists, and the export to {path.name} would replace it. "
                "Choose another path, or delete that file."
            )
        saver.check_destination(destination)
    notes = []
    if transform_note := describe_dropped_transform(manager.find_layer("labels")):
        notes.append(transform_note)
    notes += [
        f"{output_path.name} is not part of this export, and may belong to other labels."
        for output_path in output_paths
        if output_path not in savers and output_path.exists()
    ]
    existing_paths = {destination for destination in savers if destination.exists()}

    def save_layers(context: TaskContext) -> tuple[list[Path], list[str]]:
        for destination, saver in savers.items():
            saver.save_layer(destination, destination in existing_paths, context.report_progress)
            _exported_signatures[path, destination] = get_file_signature(destination)
        return list(savers), notes

    return save_layers


def _list_exportable_roles(layer_roles: Collection[str]) -> list[str]:
    return list(dict.fromkeys([*_STANDARD_ROLES, *filter(is_objects_role, layer_roles)]))


def _get_complete_layer(manager: OutputLayerManager, run_state: RunState, role: str) -> Layer:
    """Return the layer with `role`, or a copy with all classes or channels if it shows only one."""
    layer = manager.find_layer(role)
    if layer.metadata[OUTPUT_KEY]["component"] is None:
        return layer
    spec = run_state.derived_specs[role]
    alignment = manager.snapshot.align_output(spec.axes)
    complete_layer = manager.create_layer(replace(spec, alignment=alignment))
    provenance = {"axes": spec.axes, "stand_ins": alignment.singleton_axes, "component": None}
    complete_layer.metadata = layer.metadata | {OUTPUT_KEY: layer.metadata[OUTPUT_KEY] | provenance}
    return complete_layer


def _is_exported(labels_path: Path, path: Path) -> bool:
    """Return whether `path` is unchanged since the export to `labels_path` wrote it."""
    expected_signature = _exported_signatures.get((labels_path, path))
    return labels_path.exists() and expected_signature == get_file_signature(path)
