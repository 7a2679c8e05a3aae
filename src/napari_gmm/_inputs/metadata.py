"""Metadata of the inputs: the calibration and alpha of a file, and xarray coordinates."""

from typing import Any

import numpy as np

from napari_gmm._errors import InputError
from napari_gmm._inputs.axes import Axes
from napari_gmm._utils.auxiliary_roles import CAMERA_FIELD_ROLES
from napari_gmm._utils.axis_codes import CHANNEL_AXES, SPACE_AXES, find_axis_indices, remove_axes
from napari_gmm._utils.coordinates import COORDINATE_TOLERANCE, compute_uniform_step
from napari_gmm._utils.units import (
    LENGTH_UNITS,
    TIME_UNITS,
    UnitDefinition,
    convert_value,
    parse_unit_name,
)


def get_image_spacing(image: Any, axes: str, unit: str | None) -> dict[str, Any]:
    """Return the settings `spacing` and `unit` from the image's metadata, in `unit` if set."""
    if hasattr(image, "calibration"):
        spacing = image.spacing
        if spacing and unit and image.calibration.unit:
            spacing = tuple(convert_value(step, image.calibration.unit, unit) for step in spacing)
        return {"spacing": spacing}
    if not hasattr(image, "coords"):
        return {}
    names = [name for name, axis in zip(image.dims, axes, strict=True) if axis in SPACE_AXES]
    steps = {name: _get_coordinate_step(image, name) for name in names}
    if any(steps[name] is None and image.sizes[name] > 1 for name in names):
        return {}
    units = {name: _get_coordinate_unit(image, name) for name in names if steps[name]}
    known_units = list(filter(None, units.values()))
    if not units or 0 < len(known_units) < len(units):
        return {}
    unit = unit or next(reversed(known_units), None)
    spacing = []
    for name in names:
        step = steps[name] or 1.0
        spacing.append(convert_value(step, units.get(name) or unit, unit) if unit else step)
    return {"spacing": tuple(spacing), "unit": unit}


def get_channel_names(image: Any, axes: Axes) -> list[str]:
    """Return the name of each index of C from the image's metadata, or an empty list."""
    if hasattr(image, "calibration"):
        return list(image.channel_names)
    coordinates = _get_axis_coordinates(image, axes, "C")
    if coordinates is None or coordinates.dtype.kind not in "UOT":
        return []
    return [str(name) for name in coordinates.values]


def get_image_times(image: Any, axes: Axes) -> np.ndarray | None:
    """Return the seconds at each index of T from the image's metadata, or None."""
    if hasattr(image, "calibration"):
        return None if image.frame_times is None else np.array(image.frame_times, float)
    if (coordinates := _get_axis_coordinates(image, axes, "T")) is None:
        return None
    times = coordinates.values
    if times.dtype.kind in "mM":
        return (times - times[0] if times.dtype.kind == "M" else times) / np.timedelta64(1, "s")
    unit = _get_coordinate_unit(image, coordinates.name, TIME_UNITS)
    return (
        times * convert_value(1.0, unit, "second") if unit and times.dtype.kind in "iuf" else None
    )


def _get_axis_coordinates(image: Any, axes: Axes, axis_code: str) -> Any:
    """Return the coordinates of an xarray along one axis, or None."""
    if not hasattr(image, "coords") or axis_code not in axes.axis_codes:
        return None
    name = image.dims[axes.axis_codes.index(axis_code)]
    return image.coords[name] if name in image.coords else None


def _get_coordinates(array: Any, name: Any) -> np.ndarray | None:
    has_numbers = name in array.coords and array.coords[name].dtype.kind in "iuf"
    return np.asarray(array.coords[name], float) if has_numbers else None


def _get_coordinate_unit(
    array: Any, name: Any, units: dict[str, UnitDefinition] = LENGTH_UNITS
) -> str | None:
    attributes = array.coords[name].attrs
    return parse_unit_name(attributes.get("units", attributes.get("unit")), units)


def _get_coordinate_step(image: Any, name: Any) -> float | None:
    coordinates = _get_coordinates(image, name)
    if coordinates is None or len(coordinates) < 2:
        return None
    step = compute_uniform_step(coordinates, image.coords[name].dtype)
    if step is None:
        raise InputError(
            f"The image's coordinates along {name!r} are not evenly spaced, so they give no pixel "
            "size. Resample the image, or give spacing."
        )
    return abs(step)


def get_opaque_pixels(image: Any, axes: Axes) -> Any:
    """Return where an image from a file is not transparent, shaped like the labels, or None."""
    opaque = getattr(image, "opaque", None) if hasattr(image, "calibration") else None
    if opaque is None:
        return None
    axis_codes = axes.axis_codes
    if opaque.ndim < len(axis_codes):
        axis_codes = remove_axes(axis_codes, "S")
    channel_axes = find_axis_indices(axis_codes, CHANNEL_AXES)
    return np.all(opaque, channel_axes) if channel_axes else opaque


def align_auxiliary(auxiliary: Any, role: str, image: Any, axes: Axes) -> Any:
    """Return the argument of the parameter `role`, such as "mask", on the image's pixel grid.

    An image from a file is arranged by its axes, and an xarray is flipped to match the image's
    coordinates. Raises InputError if either lies on another grid. Other arrays are returned as is.
    """
    if hasattr(auxiliary, "align_to"):
        reference = image if hasattr(image, "calibration") else None
        return auxiliary.align_to(axes.axis_codes, role, reference)
    if not (hasattr(auxiliary, "coords") and hasattr(image, "coords")):
        return auxiliary
    for name, axis in zip(image.dims, axes.axis_codes, strict=True):
        if axis in SPACE_AXES and auxiliary.sizes.get(name) == image.sizes[name] > 1:
            auxiliary = _align_coordinates(auxiliary, role, image, name)
    if set(auxiliary.dims) <= set(image.dims):
        return auxiliary.transpose(*image.dims, missing_dims="ignore")
    return auxiliary


def _align_coordinates(auxiliary: Any, role: str, image: Any, name: Any) -> Any:
    expected = _get_coordinates(image, name)
    actual = _get_coordinates(auxiliary, name)
    if expected is None or actual is None:
        return auxiliary
    if (source := _get_coordinate_unit(auxiliary, name)) and (
        target := _get_coordinate_unit(image, name)
    ):
        actual = actual * convert_value(1.0, source, target)
    if (actual[-1] - actual[0]) * (expected[-1] - expected[0]) < 0:
        auxiliary = auxiliary.isel({name: slice(None, None, -1)})
        actual = actual[::-1]
    if role in CAMERA_FIELD_ROLES:
        actual = actual - actual[0] + expected[0]
    if np.abs(actual - expected).max() > COORDINATE_TOLERANCE * np.abs(np.diff(expected)).mean():
        raise InputError(
            f"The coordinates of {role} along {name!r} run from {actual[0]:g} to {actual[-1]:g}, "
            f"and the image's from {expected[0]:g} to {expected[-1]:g}. Resample it to the "
            "image's grid, or pass its .data to ignore its coordinates."
        )
    return auxiliary
