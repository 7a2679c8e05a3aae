"""Reads the axes and calibration of OME-Zarr multiscales."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from napari_gmm._errors import InputError
from napari_gmm._utils.axis_codes import SPACE_AXES, UNKNOWN_AXIS
from napari_gmm._utils.units import LENGTH_UNITS, TIME_UNITS, parse_unit_name
from napari_gmm.io._calibration import Calibration
from napari_gmm.io._lazy_arrays import make_corrupt_file_error

SUPPORTED_VERSIONS = re.compile(r"0\.[1-6](?!\d)")  # with any pre-release suffix
AXIS_CODE_BY_TYPE = {"time": "T", "channel": "C"}


def get_axis_codes(axes: list[Any]) -> str:
    """Return an axis code for each NGFF axis or dimension name."""

    def get_axis_code(axis: dict[str, Any]) -> str:
        name = str(axis["name"]).lower()
        code = AXIS_CODE_BY_TYPE.get(axis.get("type") or name, name.upper())
        return code if code in set("TCZYX") else UNKNOWN_AXIS

    return "".join(map(get_axis_code, _normalize_axes(axes)))


def _normalize_axes(axes: list[Any]) -> list[dict[str, Any]]:
    return [axis if isinstance(axis, dict) else {"name": axis} for axis in axes]


def check_version(path: Path, ome: dict[str, Any]) -> None:
    """Raise `InputError` if `ome` states an unsupported OME-Zarr version."""
    version = ome.get("version") or ome["multiscales"][0].get("version")
    if version is not None and not SUPPORTED_VERSIONS.match(str(version)):
        raise InputError(
            f"{path.name} is OME-Zarr version {version}, but only versions 0.1 to 0.6 can be read. "
            "Upgrade napari-gmm, or export the image as OME-Zarr 0.5."
        )


def read_channel_names(ome: dict[str, Any]) -> tuple[str, ...]:
    """Return the labels in the `omero` metadata. Invalid ones must not reject the image."""
    try:
        return tuple(channel.get("label") or "" for channel in ome["omero"]["channels"])
    except KeyError, TypeError, AttributeError:
        return ()


def read_geometry(
    path: Path, multiscale: dict[str, Any], shape: tuple[int, ...]
) -> tuple[str, list[Calibration]]:
    """Return the axis codes and each level's calibration, or level 0's if others have none."""
    axis_count = len(shape)
    axes, shared_transforms = _get_coordinate_system(multiscale, axis_count)
    if len(axes) != axis_count:
        raise make_corrupt_file_error(
            path, f"it names {len(axes)} axes for an array that has {axis_count}, of shape {shape}"
        )
    axis_codes = get_axis_codes(axes)
    units = [axis.get("unit") for axis in _normalize_axes(axes)]
    transforms = [level.get("coordinateTransformations") or [] for level in multiscale["datasets"]]
    levels = [
        _compose_transforms(path, [*level_transforms, *shared_transforms], axis_count)
        for level_transforms in (transforms if all(transforms) else transforms[:1])
    ]
    return axis_codes, build_calibrations(axis_codes, shape, units, levels)


def _get_coordinate_system(
    multiscale: dict[str, Any], axis_count: int
) -> tuple[list[Any], list[Any]]:
    """Return the axes of the physical coordinates, and the transforms that all levels share."""
    transforms = multiscale.get("coordinateTransformations") or []
    if "coordinateSystems" not in multiscale:
        return multiscale.get("axes", list("tczyx"[-axis_count:])), transforms
    systems = {system["name"]: system["axes"] for system in multiscale["coordinateSystems"]}
    level_transform = multiscale["datasets"][0]["coordinateTransformations"][-1]
    intrinsic_name = _get_system_name(level_transform.get("output")) or next(iter(systems))
    outgoing_transforms = [
        transform
        for transform in transforms
        if _get_system_name(transform.get("input")) == intrinsic_name
        and _get_system_name(transform.get("output")) in systems
    ]
    # With several, each is an alternative view of the intrinsic system, which is physical.
    if len(outgoing_transforms) != 1:
        return systems[intrinsic_name], []
    return systems[_get_system_name(outgoing_transforms[0]["output"])], outgoing_transforms


def _get_system_name(reference: Any) -> str | None:
    """Return the name of a coordinate system of this image. Pre-releases of 0.6 use strings."""
    if isinstance(reference, dict):
        return None if reference.get("path") else reference.get("name")
    return reference


def _flatten_sequences(transforms: list[Any]) -> Iterator[dict[str, Any]]:
    for transform in transforms:
        if transform.get("type") == "sequence":
            yield from _flatten_sequences(transform["transformations"])
        else:
            yield transform


def _compose_transforms(
    path: Path, transforms: list[Any], axis_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and the translation that result from applying `transforms` in order."""
    scale = np.ones(axis_count)
    origin = np.zeros(axis_count)
    for transform in _flatten_sequences(transforms):
        transform_type = transform.get("type")
        if transform_type == "identity":
            continue
        if transform_type not in ("scale", "translation") or transform_type not in transform:
            raise InputError(
                f"{path.name} has a coordinate transformation of type {transform_type!r} that "
                "cannot be read, so its pixel size is not known. Export it with only an inline "
                "scale and translation, or open an array inside it and give axes and spacing."
            )
        values = np.array(transform[transform_type], float)
        if values.shape != scale.shape:
            raise make_corrupt_file_error(
                path, f"its {transform_type} has {values.size} values for {axis_count} axes"
            )
        if transform_type == "scale":
            scale = scale * values
            origin = origin * values
        else:
            origin = origin + values
    return scale, origin


def build_calibrations(
    axis_codes: str,
    shape: tuple[int, ...],
    units: list[Any],
    levels: list[tuple[np.ndarray, np.ndarray]],
) -> list[Calibration]:
    """Return a calibration for each level's (scale, translation). A NaN scale is unknown."""
    indices = {axis: index for index, axis in enumerate(axis_codes) if axis in f"T{SPACE_AXES}"}
    has_unit = {
        axis: bool(parse_unit_name(units[index], TIME_UNITS if axis == "T" else LENGTH_UNITS))
        for axis, index in indices.items()
    }
    base_scale, _ = levels[0]
    has_length_unit = any(has_unit.get(axis) for axis in SPACE_AXES)

    def is_step_known(axis: str, scale: np.ndarray) -> bool:
        """Return whether the step is real: NGFF prescribes a scale of 1 for an unknown one."""
        index = indices[axis]
        if has_unit[axis]:
            return True
        if axis == "T":
            return abs(base_scale[index]) != 1
        if has_length_unit:
            return not units[index] and abs(base_scale[index]) != 1
        steps = (scale[indices[code]] for code in SPACE_AXES if code in indices)
        return any(abs(step) != 1 and np.isfinite(step) for step in steps)

    calibrations = []
    for scale, origin in levels:
        known_steps = {
            axis: (scale[index], units[index])
            for axis, index in indices.items()
            if is_step_known(axis, scale)
        }
        origin_by_axis = {axis: origin[index] for axis, index in indices.items()}
        calibration = Calibration.from_axes(known_steps, origin_by_axis)
        calibration = calibration.fill_singleton_steps(axis_codes, shape)
        flipped_axes = "".join(sorted(axis for axis, index in indices.items() if scale[index] < 0))
        calibrations.append(calibration.model_copy(update={"flipped_axes": flipped_axes}))
    return calibrations
