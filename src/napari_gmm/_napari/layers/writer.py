"""The napari writers: a layer is saved block by block, with its calibration."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from napari import current_viewer
from napari.layers import Labels, Layer
from napari.utils.notifications import show_warning

from napari_gmm._errors import InputError
from napari_gmm._inputs.validation import convert_to_array
from napari_gmm._napari.layers.axis_inference import infer_axes
from napari_gmm._napari.layers.reader import FILE_KEY, OUTPUT_KEY
from napari_gmm._napari.layers.snapshot import get_level_data
from napari_gmm._napari.layers.styles import convert_role_to_output
from napari_gmm._napari.layers.transform import LayerTransform
from napari_gmm._utils.axis_codes import SPACE_AXES
from napari_gmm.io import Calibration, save_array
from napari_gmm.io._destination import check_destination
from napari_gmm.io._file_view import FileView
from napari_gmm.io._lazy_arrays import rearrange_axes
from napari_gmm.io._source_files import find_source_files
from napari_gmm.io._staging import has_path_overlap


def write_labels(path: str, data: Any, options: dict[str, Any]) -> list[str]:
    return _write_layer(path, data, options, "labels")


def write_image(path: str, data: Any, options: dict[str, Any]) -> list[str]:
    return _write_layer(path, data, options, "image")


def _write_layer(path: str, data: Any, options: dict[str, Any], layer_type: str) -> list[str]:
    # napari reads no pixels of a hidden layer.
    layer = Layer.create(data, dict(options) | {"visible": False}, layer_type)
    try:
        # napari's dialog has already asked whether to replace `path`.
        saved_path = LayerSaver(layer).save_layer(Path(path), replace_confirmed=True)
    except InputError as error:  # napari reports a ValueError as the lack of a suitable writer
        raise OSError(str(error)) from error
    if note := describe_dropped_transform(layer):
        show_warning(note)  # napari's dialog discards the warnings of a successful save
        warnings.warn(note, stacklevel=1)
    return [str(saved_path)]


class LayerSaver:
    """A snapshot of a layer that a worker thread can save. It never replaces one of `inputs`."""

    def __init__(self, layer: Any, inputs: Sequence[Any] = ()) -> None:
        metadata = layer.metadata.get(OUTPUT_KEY, {})
        singleton_axes = metadata.get("stand_ins", ())
        view = layer.metadata.get(FILE_KEY)
        data = get_level_data(layer, 0)
        axis_indices = list(range(len(data.shape)))
        if len(metadata.get("axes", "")) + len(singleton_axes) == len(axis_indices):
            axis_indices = [axis for axis in axis_indices if axis not in singleton_axes]
            self._axes = metadata["axes"]
        elif view is not None and len(view.axes) == len(axis_indices) and view.image.output:
            self._axes = view.axes
        else:
            self._axes = infer_axes(layer).axes
        self._data = rearrange_axes(convert_to_array(data, "layer"), axis_indices)
        self._output_name = _get_output_name(layer)
        codes_by_axis = dict(zip(axis_indices, self._axes, strict=True))
        self._calibration = _build_calibration(layer, codes_by_axis)
        self._inputs = [self._data, *inputs]
        # An output layer has the FileView of its input image, whose files it must never replace.
        self._image_files: list[Path] = []
        if view and (metadata or not view.image.output):
            self._image_files += find_source_files(view.image)
        if metadata.get("source_path"):
            self._image_files.append(Path(metadata["source_path"]))

    def check_destination(self, path: Path) -> None:
        """Raise InputError if `path` may not be written even with the user's confirmation."""
        for image_file in self._image_files:
            if has_path_overlap(path, image_file):
                raise InputError(
                    f"Saving to {path} would replace the image's own file, {image_file.name}. "
                    "Choose another path."
                )
        check_destination(path, self._output_name, replace_confirmed=True, inputs=self._inputs)

    def save_layer(
        self,
        path: Path,
        replace_confirmed: bool,
        progress: Callable[[int, int], object] | None = None,
    ) -> Path:
        self.check_destination(path)
        return save_array(
            self._data,
            path,
            self._axes,
            output=self._output_name,
            calibration=self._calibration,
            replace_confirmed=replace_confirmed,
            progress=progress,
        )


def describe_dropped_transform(layer: Layer) -> str:
    """Return a note if the layer's transform is more than a scale and a translation, or ""."""
    if _is_axis_aligned(LayerTransform.from_layer(layer).matrix[:-1, :-1]):
        return ""
    return (
        f"The rotation, shear or affine of {layer.name!r} was not saved. The file stores only "
        "the pixels, their spacing and the origin."
    )


def _is_axis_aligned(linear_matrix: np.ndarray) -> bool:
    directions = linear_matrix / np.linalg.norm(linear_matrix, axis=0)
    return np.allclose(np.abs(directions), np.eye(len(linear_matrix)), rtol=0, atol=1e-6)


def _get_output_name(layer: Layer) -> str:
    """Return the `output` argument of `save_array` for `layer`."""
    role = layer.metadata.get(OUTPUT_KEY, {}).get("role")
    view = layer.metadata.get(FILE_KEY)
    output_name = convert_role_to_output(role) if role else view and view.image.output
    if isinstance(layer, Labels):
        return "instances" if output_name == "instances" else "labels"
    return output_name if output_name not in (None, "labels", "instances") else "image"


def _build_calibration(layer: Layer, codes_by_axis: dict[int, str]) -> Calibration:
    """Return the layer's calibration, with the affine of its NIfTI file if that still applies."""
    calibration = _convert_transform_to_calibration(layer, codes_by_axis)
    view = _find_view_with_affine(layer)
    if view is None:
        return calibration
    new_codes = dict(zip(reversed(view.axes), reversed(codes_by_axis.values()), strict=False))
    file_calibration = view.calibration.renamed(new_codes).convert_unit(calibration.unit)
    origin_shifts = [
        calibration.origin.get(code, 0) - file_calibration.origin.get(code, 0)
        for code in SPACE_AXES
    ]
    is_translated = not np.allclose(origin_shifts, 0, atol=1e-6)
    if is_translated or calibration.flipped_axes != file_calibration.flipped_axes:
        return calibration
    units = calibration.model_dump(include={"unit", "time_unit"})
    return file_calibration.with_spacing(calibration.spacing).model_copy(update=units)


def _convert_transform_to_calibration(layer: Layer, codes_by_axis: dict[int, str]) -> Calibration:
    """Return the spacing, origin and units of the time axis and the spatial axes."""
    axes_by_code = {code: axis for axis, code in codes_by_axis.items() if code in "T" + SPACE_AXES}
    transform = LayerTransform.from_layer(layer)
    linear_matrix = transform.matrix[:-1, :-1]
    origin = transform.matrix[:-1, -1]
    signs = np.sign(np.diag(linear_matrix) if _is_axis_aligned(linear_matrix) else transform.scale)
    spacing = [float(f"{value:.12g}") for value in signs * np.linalg.norm(linear_matrix, axis=0)]
    calibrated_codes = {
        code
        for code, axis in axes_by_code.items()
        if spacing[axis] != 1 or str(layer.units[axis]) != "pixel"
    }
    if not calibrated_codes.isdisjoint(SPACE_AXES):  # a spacing of 1 then is a real value
        calibrated_codes.update(SPACE_AXES)
    return Calibration.from_axes(
        {
            code: (spacing[axis], layer.units[axis])
            for code, axis in axes_by_code.items()
            if code in calibrated_codes
        },
        {code: float(origin[axis]) for code, axis in axes_by_code.items()},
    )


def _find_view_with_affine(layer: Layer) -> FileView | None:
    """Return the FileView whose affine applies to `layer`, or None.

    A layer without a file, such as manually painted labels, uses the open layers with the same
    shape and scale, provided that they all have the same affine.
    """
    viewer = current_viewer()
    candidates = [layer] if FILE_KEY in layer.metadata or viewer is None else viewer.layers
    views = [
        candidate.metadata[FILE_KEY]
        for candidate in candidates
        if FILE_KEY in candidate.metadata
        and candidate.data.shape[-3:] == layer.data.shape[-3:]
        and np.allclose(candidate.scale[-3:], layer.scale[-3:])
    ]
    affines = {view.calibration.affine for view in views}
    return views[0] if len(affines) == 1 and None not in affines else None
