"""The names and physical units of table columns."""

from dataclasses import dataclass
from math import prod

import numpy as np

from napari_gmm._errors import InputError
from napari_gmm._execution.block_source import CalibratedSource
from napari_gmm._inputs.axes import Axes
from napari_gmm._utils.axis_codes import SPACE_AXES
from napari_gmm._utils.units import LENGTH_UNITS, convert_value, parse_unit_name
from napari_gmm.io._writer import get_source_calibration, has_file_spacing

Table = dict[str, np.ndarray]

_PIXEL_UNITS = ("pixel", "pixels", "px", "voxel", "voxels")


@dataclass(frozen=True)
class ColumnUnits:
    """The spacing and the length unit in which a table is expressed."""

    spacing: dict[str, float]  # pixel size along each measured axis, in Z, Y, X order
    symbol: str  # of the length unit; empty for pixels or an unnamed unit

    @property
    def pixel_size(self) -> float:
        """The length, area or volume of one pixel."""
        return prod(self.spacing.values())

    def get_column_name(self, quantity: str, power: int = 1) -> str:
        """Return `quantity` with its unit as a suffix, such as "area_um2" for `power=2`."""
        if not self.symbol:
            return quantity
        return f"{quantity}_{self.symbol}{power if power > 1 else ''}"

    @property
    def size_quantity(self) -> str:
        return ("length", "area", "volume")[len(self.spacing) - 1]

    @property
    def size_column(self) -> str:
        """The name of the column of `size_quantity`, such as "area_um2"."""
        return self.get_column_name(self.size_quantity, len(self.spacing))

    def build_size_columns(self, pixel_counts: np.ndarray) -> Table:
        """Return the "pixels" column and the corresponding length, area or volume column."""
        return {"pixels": pixel_counts, self.size_column: pixel_counts * self.pixel_size}


def resolve_column_units(result: CalibratedSource, unit: str | None = None) -> ColumnUnits:
    """Return the column units for `unit`, which defaults to the unit of the spacing.

    If the spacing has no unit, `unit` names it without conversion. A volume with a single plane
    is measured in 2D.
    """
    axes = result.axes
    spacing = {axis: axes.spacing[axis] for axis in SPACE_AXES if axis in axes.spacing}
    if len(spacing) == 3:
        singleton_axes = [axis for axis in spacing if axes.get_length(axis) == 1]
        if singleton_axes:
            del spacing[singleton_axes[0]]
    spacing_unit = _get_spacing_unit(result, has_requested_unit=bool(unit))
    if not unit:
        return ColumnUnits(spacing, _get_unit_symbol(spacing_unit))
    if str(unit).strip().lower() in _PIXEL_UNITS:
        return ColumnUnits(dict.fromkeys(spacing, 1.0) if spacing_unit else spacing, "")
    if result.settings.spacing is None:
        raise InputError(
            f"unit={unit!r} needs a pixel size, but the image has no spacing for one or more of "
            f"the axes {''.join(spacing)!r}. Give spacing when you segment it, or omit unit to "
            "measure in pixels."
        )
    table_unit = parse_unit_name(unit, LENGTH_UNITS)
    if spacing_unit is None:
        return ColumnUnits(spacing, _get_unit_symbol(table_unit) or str(unit))
    if table_unit is None:
        raise InputError(
            f"The spacing is in {spacing_unit}, which cannot be converted to unit={unit!r}. Use a "
            "unit of length such as nm, um or mm, or 'pixel'."
        )
    converted_spacing = {
        axis: convert_value(size, spacing_unit, table_unit) for axis, size in spacing.items()
    }
    return ColumnUnits(converted_spacing, _get_unit_symbol(table_unit))


def _get_spacing_unit(result: CalibratedSource, has_requested_unit: bool) -> str | None:
    """Return the unit of the result's spacing, or None if it has none.

    A spacing that overrides the file's inherits the file's unit, unless `has_requested_unit`.
    """
    if result.settings.spacing is None:
        return None
    if result.settings.unit:
        return parse_unit_name(result.settings.unit, LENGTH_UNITS)
    if has_requested_unit and not has_file_spacing(result):
        return None
    return parse_unit_name(get_source_calibration(result).unit, LENGTH_UNITS)


def _get_unit_symbol(unit: str | None) -> str:
    return LENGTH_UNITS[unit].symbol.replace("µ", "u") if unit else ""


def build_frame_columns(
    axes: Axes, rows_per_frame: np.ndarray, frame_times: np.ndarray | None = None
) -> Table:
    """Return each row's index along T (`t`) and along each I axis (`image`, `image_2`, ...).

    `frame_times`, the seconds at each index of T, adds the column `time_s`.
    """
    frame_ndim = len(axes.frame_shape)
    frame_indices = np.indices(axes.frame_shape).reshape(frame_ndim, len(rows_per_frame))
    image_column_names = iter(["image", *(f"image_{index + 2}" for index in range(frame_ndim))])
    columns = {}
    for axis, indices in zip(axes.frame_axes, frame_indices, strict=True):
        name = "t" if axes.label_axis_codes[axis] == "T" else next(image_column_names)
        columns[name] = indices.repeat(rows_per_frame)
        if name == "t" and frame_times is not None:
            columns["time_s"] = frame_times[columns[name]]
    return columns
