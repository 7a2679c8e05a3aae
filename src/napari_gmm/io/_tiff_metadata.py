"""Builds the ImageJ or OME metadata of a TIFF output."""

import math
from fractions import Fraction
from typing import Any
from uuid import uuid4

import numpy as np
import tifffile

from napari_gmm._utils.axis_codes import SPACE_AXES, select_axes
from napari_gmm._utils.units import LENGTH_UNITS, TIME_UNITS, convert_value
from napari_gmm.io._array_spec import ArraySpec
from napari_gmm.io._calibration import Calibration
from napari_gmm.io._embedded_metadata import METADATA_KEY

MAX_TAG_INTEGER = 2**31 - 1  # ImageJ reads the numerator and denominator of a tag as signed
# OME needs one XML element per plane. With more planes, only the embedded metadata has the origin.
MAX_POSITIONED_PLANES = 10**4
_IMAGEJ_UNITS = {"micrometer": "um", "inch": "inch", "second": "sec"}


def build_imagej_options(array_spec: ArraySpec, axes: str) -> dict[str, Any]:
    """Return keywords for `TiffWriter.write`. `axes` names the stored axes, from "TZCYX"."""
    calibration = _convert_to_storable_unit(array_spec.calibration)
    spacing = {
        code: value for code, value in calibration.spacing.items() if code in array_spec.axes
    }
    entries: dict[str, Any] = {"mode": "composite" if array_spec.is_rgb else "grayscale"}
    options: dict[str, Any] = {}
    # A spacing without a unit is stored only in the embedded metadata.
    if (unit := calibration.unit) and spacing.keys() & set(SPACE_AXES):
        resolution = [_compute_resolution(spacing.get(code)) for code in "XY"]
        options = {"resolution": resolution, "resolutionunit": "NONE"}
        entries["unit"] = _IMAGEJ_UNITS.get(unit, LENGTH_UNITS[unit].symbol)
        if "Z" in spacing:
            entries["spacing"] = spacing["Z"]
        for code in SPACE_AXES:
            if code in spacing and code in calibration.origin:
                entries[f"{code.lower()}origin"] = -calibration.origin[code] / spacing[code]
    if "T" in spacing and (time_unit := calibration.time_unit):
        entries["finterval"] = spacing["T"]
        entries["tunit"] = _IMAGEJ_UNITS.get(time_unit, TIME_UNITS[time_unit].symbol)
    entries[METADATA_KEY] = array_spec.embedded_metadata.model_dump_json()
    # tifffile's `imagej=True` rejects int32 and float64, although ImageJ can read them.
    description = tifffile.imagej_description(array_spec.shape, axes, rgb=False, **entries)
    return options | {"description": description, "metadata": None}


def _convert_to_storable_unit(calibration: Calibration) -> Calibration:
    """Return `calibration` in the first unit whose X and Y spacing fit the resolution tags."""
    if not calibration.unit:
        return calibration
    for unit in (calibration.unit, "micrometer", *LENGTH_UNITS):
        candidate = calibration.convert_unit(unit)
        if all(_is_storable_spacing(candidate.spacing.get(code, 1)) for code in "XY"):
            return candidate
    return calibration


def _is_storable_spacing(spacing: float) -> bool:
    return 2**-24 < spacing < 2**24


def _compute_resolution(spacing: float | None) -> tuple[int, int]:
    """Return 1 / `spacing` as a tag's numerator and denominator. A resolution of 0 is unknown."""
    if spacing is None or not _is_storable_spacing(spacing):
        return 0, 1
    ratio = Fraction(spacing).limit_denominator(int(MAX_TAG_INTEGER / max(spacing, 1)))
    return ratio.denominator, ratio.numerator


def build_ome_options(array_spec: ArraySpec, axes: str) -> dict[str, Any]:
    """Return keywords for `TiffWriter.write`. `axes` names the stored axes, as tifffile does."""
    metadata: dict[str, Any] = {
        "axes": axes,
        "Name": array_spec.output,
        "UUID": str(uuid4()),  # the default, a version 1 UUID, contains the host's MAC address
        "MapAnnotation": {METADATA_KEY: array_spec.embedded_metadata.model_dump_json()},
        "Plane": _build_plane_positions(array_spec),
    }
    for code, spacing in array_spec.calibration.spacing.items():
        # OME defaults to micrometers, so only the embedded metadata has a spacing without a unit.
        if code in array_spec.axes and (unit := array_spec.calibration.unit_of(code)):
            key = f"PhysicalSize{code}" if code in SPACE_AXES else "TimeIncrement"
            metadata[key] = spacing
            metadata[f"{key}Unit"] = (LENGTH_UNITS | TIME_UNITS)[unit].symbol
    return {"metadata": metadata} | _build_resolution_tags(array_spec.calibration)


def _build_plane_positions(array_spec: ArraySpec) -> dict[str, list[Any]]:
    """Return the `Position*` attributes of OME's `Plane` elements, with one value per plane."""
    calibration = array_spec.calibration
    plane_count = math.prod(array_spec.shape[:-2])
    if plane_count > MAX_POSITIONED_PLANES:
        return {}
    attributes: dict[str, list[Any]] = {}
    for code in select_axes(SPACE_AXES, array_spec.axes):
        has_position = code in calibration.origin or code in calibration.flipped_axes
        if has_position and (unit := calibration.unit_of(code)):
            positions = np.full(plane_count, calibration.origin.get(code, 0.0))
            if code == "Z":
                z_indices = np.indices(array_spec.shape[:-2])[array_spec.axes.index("Z")].ravel()
                positions += z_indices * calibration.get_signed_step("Z")
            attributes[f"Position{code}"] = positions.tolist()
            attributes[f"Position{code}Unit"] = [LENGTH_UNITS[unit].symbol] * plane_count
    return attributes


def _build_resolution_tags(calibration: Calibration) -> dict[str, Any]:
    """Return keywords for the resolution tags, for programs that do not read OME-XML."""
    spacing = calibration.steps("XY")
    unit = calibration.unit
    if spacing is None or unit is None:
        return {}
    resolution = tuple(1 / convert_value(value, unit, "centimeter") for value in spacing)
    is_storable = all(1 / MAX_TAG_INTEGER < value < MAX_TAG_INTEGER for value in resolution)
    return {"resolution": resolution, "resolutionunit": "CENTIMETER"} if is_storable else {}
