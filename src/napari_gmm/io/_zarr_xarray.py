"""The conventions of Zarr stores that xarray writes: packed values and coordinate arrays."""

import base64
import math
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr

from napari_gmm._utils.coordinates import compute_uniform_step
from napari_gmm._utils.units import TIME_UNITS, parse_unit_name


@dataclass(frozen=True)
class ValuePacking:
    """A stored value decodes to `value * scale + offset`, or to NaN if in `missing_values`."""

    scale: float
    offset: float
    missing_values: tuple[float, ...]
    dtype: np.dtype

    def unpack_values(self, stored_values: np.ndarray) -> np.ndarray:
        values = stored_values.astype(self.dtype)
        values *= self.scale
        values += self.offset
        for missing_value in self.missing_values:
            values[stored_values == missing_value] = np.nan
        return values


def read_packing(array: zarr.Array) -> ValuePacking | None:
    """Return the CF packing that the attributes of `array` describe, if it changes any value."""
    attributes: dict[str, Any] = array.attrs.asdict()
    scale = np.asarray(attributes.get("scale_factor", 1), float).item()
    offset = np.asarray(attributes.get("add_offset", 0), float).item()
    is_scaled = (scale, offset) != (1, 0)
    markers = [attributes.get("_FillValue"), *np.ravel(attributes.get("missing_value", []))]
    if array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attributes:
        markers.append(array.fill_value)  # where xarray keeps _FillValue in this format
    fill_values = [_parse_fill_value(marker) for marker in markers if marker is not None]
    # Other libraries write a fill value of 0 for the background, which is not missing.
    missing_values = tuple(
        value for value in fill_values if not math.isnan(value) and (value != 0 or is_scaled)
    )
    if not (is_scaled or missing_values):
        return None
    dtype = np.result_type(array.dtype, np.float64 if is_scaled else np.float32)
    return ValuePacking(scale, offset, missing_values, dtype)


def _parse_fill_value(marker: Any) -> float:
    try:
        return float(marker)
    except ValueError:  # in Zarr format 3, xarray stores a float as the base64 of a double
        return struct.unpack("<d", base64.standard_b64decode(marker))[0]


def get_dimension_names(array: zarr.Array) -> list[Any] | None:
    """Return the name of each axis, from Zarr format 3 or xarray's attribute, if there are any."""
    names: Any = getattr(array.metadata, "dimension_names", None)
    names = names or array.attrs.get("_ARRAY_DIMENSIONS")
    return list(names) if names and len(names) == array.ndim else None


def read_coordinate(array: zarr.Array) -> tuple[float, float, str | None]:
    """Return the step, origin and unit of a coordinate array. The step is NaN unless uniform."""
    values, unit = _read_quantities(array)
    step = compute_uniform_step(values, array.dtype)
    if step is None:
        return math.nan, 0.0, None
    return step, float(values[0]), unit or None


def read_timestamps(array: zarr.Array) -> tuple[float, ...]:
    """Return the values of a time coordinate in seconds, or none if it has no unit of time."""
    values, unit_text = _read_quantities(array)
    unit = parse_unit_name(unit_text, TIME_UNITS)
    return () if unit is None else tuple(((values - values[0]) * TIME_UNITS[unit].size).tolist())


def _read_quantities(array: zarr.Array) -> tuple[np.ndarray, str]:
    packing = read_packing(array)
    stored_values = np.asarray(array[:])
    values = stored_values if packing is None else packing.unpack_values(stored_values)
    unit = str(array.attrs.get("units", array.attrs.get("unit", ""))).partition(" since ")[0]
    return values.astype(float), unit
