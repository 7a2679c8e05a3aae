"""Aligns auxiliary images (masks, scribbles, flat fields and labels) with a reference image."""

from typing import Any

import numpy as np

from napari_gmm._errors import InputError
from napari_gmm._utils.auxiliary_roles import CAMERA_FIELD_ROLES
from napari_gmm._utils.axis_codes import CHANNEL_AXES, remove_axes
from napari_gmm.io._lazy_arrays import rearrange_axes
lazy from napari_gmm.io._image import Image

# The label value of opaque black on a transparent layer. As the lowest, it marks the background.
BLACK_CODE = -1


def align_auxiliary_image(image: Image, axes: str, role: str, reference: Image | None) -> Any:
    """Implement `Image.align_to`."""
    description = f"The {role.replace('_', ' ')} {image.path.name}"
    if role in (*CAMERA_FIELD_ROLES, "intensity_images"):
        data = image.loaded_if_small().data
        file_axes = image.axes
    else:
        data = _read_label_values(image, role)
        file_axes = remove_axes(image.axes, "S")
    nonsingleton_axes = [axis for axis, length in enumerate(data.shape) if length > 1]
    if not any(file_axes[axis] in CHANNEL_AXES for axis in nonsingleton_axes):
        axes = remove_axes(axes, CHANNEL_AXES)
    if len(nonsingleton_axes) > len(axes):
        raise InputError(
            f"{description} has shape {data.shape}, with more axes than the image ({axes}): "
            f"{len(nonsingleton_axes)} are longer than 1; expected at most {len(axes)}. "
            "Give a file with the image's shape."
        )
    axis_order = _match_axes(file_axes, nonsingleton_axes, axes)
    if reference is not None:
        length_by_code = {
            code: data.shape[axis]
            for code, axis in zip(axes, axis_order, strict=True)
            if axis is not None and code == file_axes[axis]
        }
        mismatch = reference.calibration.find_grid_mismatch(
            image.calibration, length_by_code, check_position=role not in CAMERA_FIELD_ROLES
        )
        if mismatch:
            raise InputError(
                f"{description} {mismatch}, so it is not on the grid of {reference.path.name}. "
                "Resample it to the image's grid."
            )
    return rearrange_axes(data, axis_order)


def _match_axes(file_axes: str, axis_indices: list[int], target_axes: str) -> list[int | None]:
    """Return, for each letter of `target_axes`, the matching entry of `axis_indices` or None.

    Axes match by letter first. The others take the last unmatched targets, as in broadcasting.
    """
    axis_order: list[int | None] = [None] * len(target_axes)
    for axis in sorted(axis_indices, key=lambda axis: (file_axes[axis] not in target_axes, -axis)):
        unmatched = [index for index, source in enumerate(axis_order) if source is None]
        same_code = [index for index in unmatched if target_axes[index] == file_axes[axis]]
        axis_order[(same_code or unmatched)[-1]] = axis
    return axis_order


def _read_label_values(image: Image, role: str) -> Any:
    """Return one value per pixel, without the S axis. Unlabeled pixels are 0."""
    if image.indices is not None:
        values = np.asarray(image.indices)
    elif "S" in image.axes:
        values = _pack_colors(image.data, image.axes.index("S"))
    else:
        values = image.loaded_if_small().data
    if image.opaque is None or (opaque := np.asarray(image.opaque)).all():
        return values
    values = np.asarray(values)
    is_black = opaque & (values == 0)
    values = np.where(opaque, values, values.dtype.type(0))
    # On a transparent layer, opaque black is a label: one class of scribbles that are mostly
    # transparent, or the foreground of a mask that has no other color.
    is_black_label = is_black.sum() < (~opaque).sum() if role == "scribbles" else not values.any()
    if is_black_label and is_black.any():
        return np.where(is_black, np.int64(BLACK_CODE if values.any() else 1), values)
    return values


def _pack_colors(data: Any, sample_axis: int) -> np.ndarray:
    """Return one integer per RGB color, with 16 bits per sample. Black is 0."""
    samples = np.moveaxis(np.asarray(data), sample_axis, 0)[:3]
    if samples.dtype.kind == "f":  # in the range 0 to 1
        samples = np.nan_to_num(samples) * 255
    codes = np.zeros(samples.shape[1:], np.int64)
    for index, plane in enumerate(samples):
        codes += plane.astype(np.int64) << 16 * index
    return codes
