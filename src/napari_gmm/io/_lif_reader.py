"""Reads Leica LIF. Each series, and each tile of a tile scan, is an image."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import liffile
import numpy as np

from napari_gmm._utils.axis_codes import SPACE_AXES
from napari_gmm._utils.units import convert_value
from napari_gmm.io._calibration_builder import CalibrationBuilder
from napari_gmm.io._image import Image
from napari_gmm.io._lazy_arrays import Region, make_size_mismatch_error
from napari_gmm.io._plane_pixels import PlanePixels, build_image

TILE_DIMENSION = "M"
WAVELENGTH_DIMENSIONS = ("λ", "Λ")  # emission and excitation
_DEFAULT_CHANNEL_NAME = re.compile(r"Ch\d+")
_DIMENSION_IDS = {"X": "1", "Y": "2", "Z": "3"}


def read_images(path: Path) -> list[Image]:
    """Return every series but raw FLIM data and 1D profiles, with lazily read pixels."""
    with liffile.LifFile(path) as file:
        return [
            image
            for index, series in enumerate(file.images)
            if not series.is_flim and series.ndim > 1
            for image in _read_series(path, index, series)
        ]


def _read_series(path: Path, index: int, series: Any) -> Iterator[Image]:
    pixels = LifPixels(path, index, series)
    block = series.memory_block
    if block.size < series.nbytes or block.offset + block.size > path.stat().st_size:
        raise make_size_mismatch_error(path, series.nbytes)
    dimensions = list(series.dims)
    channel_names = [str(name) for name in series.coords.get("C", ())]
    if all(map(_DEFAULT_CHANNEL_NAME.fullmatch, channel_names)):
        channel_names = []
    for name in WAVELENGTH_DIMENSIONS:
        if name in dimensions and "C" not in dimensions:
            dimensions[dimensions.index(name)] = "C"
            channel_names = [f"{meters * 1e9:.4g} nm" for meters in series.coords.get(name, ())]
    tile_count = series.sizes.get(TILE_DIMENSION, 1)
    for tile in range(tile_count):
        builder = _collect_calibration(series, tile)
        yield replace(
            build_image(path, pixels, dimensions, builder, {TILE_DIMENSION: tile}),
            name=f"{series.path} tile {tile + 1}" if tile_count > 1 else series.path,
            channel_names=tuple(channel_names),
        )


def _collect_calibration(series: Any, tile: int) -> CalibrationBuilder:
    builder = CalibrationBuilder()
    for code in SPACE_AXES:
        description = series.xml_element.find(
            f"./Data/Image//DimensionDescription[@DimID='{_DIMENSION_IDS[code]}']"
        )
        coordinates = series.coords.get(code, ())
        if len(coordinates) > 1 and description.get("Unit") == "m":
            # The sign of a step is only the direction of the scan.
            meters = abs(coordinates[-1] - coordinates[0]) / (len(coordinates) - 1)
            builder.add_spacing(code, convert_value(meters, "meter", "micrometer"), "um")
    if "T" in series.sizes:
        builder.add_timestamps(_read_timestamps(series, tile))
    return builder


def _read_timestamps(series: Any, tile: int) -> list[float]:
    """Return the time of the first plane of each frame in seconds, or else the nominal times."""
    plane_sizes = {
        name: size for name, size in series.sizes.items() if name not in series.frames.frame_dims
    }
    timestamps = series.timestamps
    if "T" not in plane_sizes or np.size(timestamps) != len(series.frames):
        return list(series.coords.get("T", ()))
    indices = {"T": slice(None), TILE_DIMENSION: tile}
    key = tuple(indices.get(name, 0) for name in plane_sizes)
    times = timestamps.reshape(tuple(plane_sizes.values()))[key]
    return ((times - times[0]) / np.timedelta64(1, "s")).tolist()


class LifPixels(PlanePixels):
    def __init__(self, path: Path, series_index: int, series: Any) -> None:
        outer_ndim = series.ndim - len(series.frames.frame_dims)
        super().__init__(path, series.shape, series.dtype, outer_ndim)
        self._series_index = series_index
        self._outer_dimensions = series.dims[:outer_ndim]

    @staticmethod
    def open_file(path: Path) -> Any:
        return liffile.LifFile(path)

    def read_plane(self, handle: Any, index: tuple[int, ...], region: Region) -> np.ndarray:
        indices = dict(zip(self._outer_dimensions, index, strict=True))
        return handle.images[self._series_index].frame(**indices)[region]
