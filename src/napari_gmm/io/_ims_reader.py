"""Reads Imaris 5.5 files, which are HDF5 with one padded volume per level, frame and channel."""

from contextlib import closing
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from napari_gmm.io._calibration_builder import CalibrationBuilder, parse_finite_float
from napari_gmm.io._hdf5_reader import Hdf5Handle, decode_attribute, report_unsupported_features
from napari_gmm.io._image import Image
from napari_gmm.io._lazy_arrays import Region
from napari_gmm.io._plane_pixels import PlanePixels, build_image

DIMENSIONS = "TCZYX"
UNNAMED_CHANNEL = "(name not specified)"


def read_images(path: Path) -> list[Image]:
    """Return the single image of the file with its pyramid, with lazily read pixels."""
    with report_unsupported_features(path), closing(Hdf5Handle(path)) as handle:
        levels = [
            ImarisPixels(path, handle, level) for level in range(len(handle.get_node("DataSet")))
        ]
        frame_count, channel_count = levels[0].shape[:2]
        extents = _read_info(handle, "Image")
        times = _parse_timestamps(_read_info(handle, "TimeInfo"), frame_count)
        names = [
            _read_info(handle, f"Channel {index}").get("Name", "") for index in range(channel_count)
        ]
    image, *level_images = (
        build_image(path, pixels, DIMENSIONS, _collect_calibration(extents, pixels.shape, times))
        for pixels in levels
    )
    level_images = [level for level in level_images if level.axes == image.axes]
    return [
        replace(
            image,
            levels=tuple(level.data for level in level_images),
            level_calibrations=tuple(level.calibration for level in level_images),
            channel_names=tuple(name.removeprefix(UNNAMED_CHANNEL) for name in names),
        )
    ]


def _read_info(handle: Hdf5Handle, group_name: str) -> dict[str, str]:
    """Return the attributes of a group in `DataSetInfo`, or none if it is missing."""
    try:
        attributes = handle.get_node(f"DataSetInfo/{group_name}").attrs
    except KeyError:
        return {}
    return {name: decode_attribute(value) for name, value in attributes.items()}


def _parse_timestamps(time_info: dict[str, str], frame_count: int) -> list[float]:
    try:
        dates = [
            datetime.fromisoformat(time_info[f"TimePoint{index + 1}"])
            for index in range(frame_count)
        ]
    except KeyError, ValueError:
        return []
    return [(date - dates[0]).total_seconds() for date in dates]


def _collect_calibration(
    extents: dict[str, str], shape: tuple[int, ...], times: list[float]
) -> CalibrationBuilder:
    """Derive the steps from the extents, which are the outer borders of the image."""
    builder = CalibrationBuilder()
    for index, code in enumerate("XYZ"):
        lower = parse_finite_float(extents.get(f"ExtMin{index}"))
        upper = parse_finite_float(extents.get(f"ExtMax{index}"))
        if lower is not None and upper is not None:
            step = abs(upper - lower) / shape[DIMENSIONS.index(code)]
            builder.add_spacing(code, f"{step:.9g}", extents.get("Unit", "um"))
    builder.add_timestamps(times)
    return builder


class ImarisPixels(PlanePixels):
    """One resolution level, without the padding to whole chunks."""

    def __init__(self, path: Path, handle: Hdf5Handle, level: int) -> None:
        self._level_path = f"DataSet/ResolutionLevel {level}"
        frame_count = len(handle.get_node(self._level_path))
        first_frame = handle.get_node(f"{self._level_path}/TimePoint 0")
        first_channel = first_frame["Channel 0"]
        sizes = [int(decode_attribute(first_channel.attrs[f"ImageSize{code}"])) for code in "ZYX"]
        dataset = first_channel["Data"]
        super().__init__(path, (frame_count, len(first_frame), *sizes), dataset.dtype, 2)
        self.chunks = dataset.chunks and (1, 1, *map(min, dataset.chunks, sizes))

    @staticmethod
    def open_file(path: Path) -> Any:
        return Hdf5Handle(path)

    def read_plane(self, handle: Any, index: tuple[int, ...], region: Region) -> np.ndarray:
        frame, channel = index
        dataset_path = f"{self._level_path}/TimePoint {frame}/Channel {channel}/Data"
        return handle.get_node(dataset_path)[region]
