"""Writes NIfTI sequentially, in planes or strips."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from gzip import GzipFile
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from napari_gmm._errors import InputError
from napari_gmm._utils.axis_codes import FRAME_AXES, SPACE_AXES
from napari_gmm.io._array_spec import ArraySpec, AxisOrder
from napari_gmm.io._embedded_metadata import LABEL_OUTPUTS, METADATA_KEY
from napari_gmm.io._formats import is_gzipped
from napari_gmm.io._nifti_geometry import get_voxel_axes, write_calibration

MAX_NIFTI1_AXIS_LENGTH = 32767
MAX_NIFTI_AXES = 7


def get_stored_axis_order(array_spec: ArraySpec, path: Path) -> AxisOrder:
    """Return the axes in C order. NIfTI's first axis varies fastest, so it comes last."""
    voxel_axes: AxisOrder = []
    for index in array_spec.get_axis_indices(get_voxel_axes(array_spec.calibration)):
        voxel_axes.append(None if index in voxel_axes else index)
    other_axes = [
        index
        for codes in (SPACE_AXES, FRAME_AXES, "C")
        for index in array_spec.find_axis_indices(codes)
        if index not in voxel_axes
    ]
    if len(voxel_axes + other_axes) > MAX_NIFTI_AXES:
        other_axes = array_spec.drop_singleton_image_axes(other_axes)
    nifti_axes = voxel_axes + other_axes
    if len(nifti_axes) > MAX_NIFTI_AXES:
        raise InputError(
            f"Cannot write {path.name}: NIfTI holds at most {MAX_NIFTI_AXES} axes, of which 3 are "
            f"spatial, and the {array_spec.output} with axes={array_spec.axes!r} need "
            f"{len(nifti_axes)}. {array_spec.suggest_format()}"
        )
    is_2d = voxel_axes[2] is None and not other_axes
    return (voxel_axes[:2] if is_2d else nifti_axes)[::-1]


def write_file(path: Path, array_spec: ArraySpec, strips: Iterator[np.ndarray]) -> None:
    """Write `strips`, which cover the array in C order. `array_spec` is in stored order."""
    header = _build_header(array_spec)
    with (
        path.open("wb") as raw_file,
        # The gzip header gets no name, so that `gunzip -N` does not restore the staging name.
        GzipFile("", "wb", 1, raw_file) if is_gzipped(path) else nullcontext(raw_file) as file,
    ):
        header.write_to(file)
        for strip in strips:
            file.write(np.ascontiguousarray(strip, array_spec.dtype).data)


def _build_header(array_spec: ArraySpec) -> Any:
    nifti_spec = replace(array_spec, axes=array_spec.axes[::-1], shape=array_spec.shape[::-1])
    is_nifti1 = max(nifti_spec.shape) <= MAX_NIFTI1_AXIS_LENGTH
    header: Any = nibabel.Nifti1Header() if is_nifti1 else nibabel.Nifti2Header()
    header.set_data_shape(nifti_spec.shape)
    header.set_data_dtype(nifti_spec.dtype)
    header.set_slope_inter(1, 0)
    write_calibration(header, nifti_spec.calibration, has_time_axis=nifti_spec.axes[3:4] == "T")
    if nifti_spec.output in LABEL_OUTPUTS:
        header.set_intent("label")
    comment = (METADATA_KEY + nifti_spec.embedded_metadata.model_dump_json()).encode()
    header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", comment))
    return header
