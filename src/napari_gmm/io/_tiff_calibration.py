"""Reads pixel size, time step and origin from the metadata of a TIFF file."""

import math
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import tifffile
from tifffile import RESUNIT

from napari_gmm._utils.axis_codes import SPACE_AXES, remove_axes
from napari_gmm._utils.units import LENGTH_UNITS, TIME_UNITS, convert_value, parse_unit_name
from napari_gmm.io._calibration_builder import CalibrationBuilder, parse_finite_float
from napari_gmm.io._embedded_metadata import METADATA_KEY

MAX_PRINT_DPI = 2400
MICROMETERS_PER_INCH = 25400
NON_VENDOR_SERIES_KINDS = ("ome", "imagej", "shaped", "generic", "uniform")


def collect_calibration(
    file: tifffile.TiffFile, series: tifffile.TiffPageSeries, ome_image: Element | None
) -> CalibrationBuilder:
    """Return the steps, origin and timestamps of `series`, and notices about unused metadata."""
    builder = CalibrationBuilder()
    if ome_image is not None and (ome_pixels := ome_image.find("{*}Pixels")) is not None:
        _add_ome_calibration(builder, ome_pixels)
    _add_vendor_calibration(builder, file, series)
    if file.imagej_metadata:
        _add_imagej_calibration(builder, file.imagej_metadata, series)
    if not builder.spacing.keys() & {"X", "Y"}:
        _add_resolution_tags(builder, series.keyframe)
    return builder


def _add_ome_calibration(builder: CalibrationBuilder, ome_pixels: Element) -> None:
    for code in SPACE_AXES:
        key = f"PhysicalSize{code}"
        builder.add_spacing(code, ome_pixels.get(key), ome_pixels.get(f"{key}Unit", "µm"))
    builder.add_spacing(
        "T", ome_pixels.get("TimeIncrement"), ome_pixels.get("TimeIncrementUnit", "s")
    )
    planes = ome_pixels.findall("{*}Plane")
    times, time_unit = _read_plane_values(ome_pixels, planes, "DeltaT", "T", "second")
    builder.add_timestamps(times, time_unit)
    for code in SPACE_AXES:
        key = f"Position{code}"
        positions, position_unit = _read_plane_values(ome_pixels, planes, key, "Z", "micrometer")
        if code == "Z":
            builder.add_coordinates("Z", positions, position_unit)
        spacing, unit_text = builder.spacing.get(code, (0.0, None))
        if positions and (spacing_unit := parse_unit_name(unit_text, LENGTH_UNITS)):
            builder.origin[code] = convert_value(positions[0], position_unit, spacing_unit)
            if code == "Z" and positions[-1] < positions[0]:
                builder.spacing["Z"] = (-abs(spacing), spacing_unit)


def _read_plane_values(
    ome_pixels: Element, planes: list[Element], key: str, axis_code: str, default_unit: str
) -> tuple[list[float], str]:
    """Return attribute `key` of the `planes` along `axis_code`, and the unit of the values.

    If some planes lack a valid value, only the first plane's value is returned.
    """
    units = TIME_UNITS if axis_code == "T" else LENGTH_UNITS
    other_index_keys = [f"The{code}" for code in remove_axes("TZC", axis_code)]
    quantities: dict[int, tuple[float, str]] = {}
    for plane in planes:
        value = parse_finite_float(plane.get(key))
        if value is None or any(int(plane.get(name, 0)) for name in other_index_keys):
            continue
        if unit := parse_unit_name(plane.get(f"{key}Unit", default_unit), units):
            quantities[int(plane.get(f"The{axis_code}", 0))] = (value, unit)
    if 0 not in quantities:
        return [], default_unit
    indices = range(int(ome_pixels.attrib[f"Size{axis_code}"]))
    if not all(index in quantities for index in indices):
        indices = range(1)
    _, first_unit = quantities[0]
    return [convert_value(*quantities[index], first_unit) for index in indices], first_unit


def _add_vendor_calibration(
    builder: CalibrationBuilder, file: tifffile.TiffFile, series: tifffile.TiffPageSeries
) -> None:
    if series.kind == "lsm" and file.lsm_metadata:
        _add_lsm_calibration(builder, file.lsm_metadata)
    elif series.kind == "stk" and file.stk_metadata:
        _add_stk_calibration(builder, file.stk_metadata, series)
    elif series.kind == "mmstack":
        _add_micro_manager_calibration(builder, series.attrs)
    elif series.kind not in NON_VENDOR_SERIES_KINDS and series.mpp:
        # Slide scanners and others. Without vendor metadata, `mpp` is from the resolution tags.
        for code, spacing in zip("XY", series.mpp, strict=True):
            if spacing and not _is_print_resolution(MICROMETERS_PER_INCH / spacing):
                builder.add_spacing(code, f"{spacing:.9g}", "um")


def _add_lsm_calibration(builder: CalibrationBuilder, metadata: dict[str, Any]) -> None:
    for code in SPACE_AXES:
        spacing = convert_value(metadata[f"VoxelSize{code}"], "meter", "micrometer")
        builder.add_spacing(code, spacing, "um")
    times = list(metadata.get("TimeStamps", ()))
    if len(times) == metadata["DimensionTime"]:
        builder.add_timestamps(times)
    if not builder.notices:  # uneven timestamps contradict the nominal interval
        builder.add_spacing("T", metadata.get("TimeIntervall"), "s")


def _add_stk_calibration(
    builder: CalibrationBuilder, metadata: dict[str, Any], series: tifffile.TiffPageSeries
) -> None:
    unit = parse_unit_name(metadata.get("CalibrationUnits"), LENGTH_UNITS)
    if metadata.get("SpatialCalibration") and unit:
        for code in "YX":
            builder.add_spacing(code, metadata.get(f"{code}Calibration"), unit)
        builder.add_coordinates("Z", np.cumsum(np.abs(metadata["ZDistance"])).tolist(), unit)
    if "T" in series.axes and "T" in series.coords:
        builder.add_timestamps(series.coords["T"].tolist())


def _add_micro_manager_calibration(builder: CalibrationBuilder, summary: dict[str, Any]) -> None:
    for code in "YX":
        builder.add_spacing(code, summary.get("PixelSize_um"), "um")
    builder.add_spacing("Z", abs(parse_finite_float(summary.get("z-step_um")) or 0), "um")
    builder.add_spacing("T", summary.get("Interval_ms"), "ms")


def _add_imagej_calibration(
    builder: CalibrationBuilder, metadata: dict[str, Any], series: tifffile.TiffPageSeries
) -> None:
    builder.add_spacing("T", metadata.get("finterval"), metadata.get("tunit", "sec"))
    if "unit" not in metadata and "spacing" not in metadata:
        return
    page = series.keyframe
    has_embedded_metadata = METADATA_KEY in metadata
    unit_text = metadata.get("unit")
    unit = parse_unit_name(unit_text, LENGTH_UNITS)
    if has_embedded_metadata:  # one division of the tag's integers restores the spacing exactly
        ratios = [page.tags.valueof(f"{code}Resolution", (1, 1)) for code in "XY"]
    else:
        ratios = [(resolution, 1) for resolution in page.resolution]
    spacing = {
        code: length / pixel_count if pixel_count else 0.0
        for code, (pixel_count, length) in zip("XY", ratios, strict=True)
    }
    is_dpi = unit == "inch" and not has_embedded_metadata and spacing["X"]
    if is_dpi and _is_print_resolution(1 / spacing["X"]):
        return  # ImageJ keeps the dpi of a file that it opened
    # Micro-Manager's tags are per centimeter, and its `unit` is only the display unit.
    is_per_centimeter = page.resolutionunit == RESUNIT.CENTIMETER
    if is_per_centimeter and unit and (unit_text == "um" or spacing["X"] < 0.01):
        for code, value in spacing.items():
            # Without a calibration it stores 1, or the saturated result of a division by 0.
            is_calibrated = value != 1 and value > 2**-31
            spacing[code] = convert_value(value, "centimeter", unit) if is_calibrated else 0.0
    # ImageJ omits a Z spacing of 1. Other writers omit an unknown one.
    is_imagej_stack = series.kind == "imagej" and "Z" in series.axes
    default_z_spacing = 1.0 if is_imagej_stack and not has_embedded_metadata else 0.0
    spacing["Z"] = abs(parse_finite_float(metadata.get("spacing", default_z_spacing)) or 0)
    for code, value in spacing.items():
        axis_unit = metadata.get(f"{code.lower()}unit", unit_text)
        is_accepted = builder.add_spacing(code, value, axis_unit)
        pixel_offset = parse_finite_float(metadata.get(f"{code.lower()}origin"))
        if is_accepted and pixel_offset:
            builder.origin[code] = float(f"{-pixel_offset * value:.12g}")


def _add_resolution_tags(builder: CalibrationBuilder, page: tifffile.TiffPage) -> None:
    if page.resolutionunit == RESUNIT.NONE or not all(page.resolution):
        return
    if page.resolution[0] == 1 and page.resolutionunit in (RESUNIT.INCH, RESUNIT.CENTIMETER):
        return
    resolution_dpi = page.get_resolution(RESUNIT.INCH)
    if not _is_print_resolution(resolution_dpi[0]) and page.resolution[0] < 2**31 - 1:
        for code, dpi in zip("XY", resolution_dpi, strict=True):
            builder.add_spacing(code, f"{MICROMETERS_PER_INCH / dpi:.7g}", "um")


def _is_print_resolution(dpi: float) -> bool:
    """Return whether `dpi` is an integer, as written by programs that have no pixel size.

    Multiples of 127 dpi are excluded: they are round metric sizes, such as 50 µm for 508 dpi.
    """
    rounded_dpi = round(dpi)
    # Common values also occur rounded per centimeter: 72 dpi as 28.35, and 300 dpi even as 118.
    is_common = any(rounded_dpi % divisor == 0 for divisor in (10, 12, 25))
    is_integer = abs(dpi - rounded_dpi) < (0.03 if is_common else 1e-3)
    is_integer |= any(math.isclose(dpi, nominal, rel_tol=1e-3) for nominal in (150, 300, 600))
    return is_integer and rounded_dpi <= MAX_PRINT_DPI and rounded_dpi % 127 != 0
