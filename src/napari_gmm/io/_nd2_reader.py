"""Reads Nikon ND2. Each stage position is an image."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import nd2
import numpy as np

from napari_gmm.io._calibration_builder import CalibrationBuilder
from napari_gmm.io._image import Image
from napari_gmm.io._lazy_arrays import Region
from napari_gmm.io._plane_pixels import PlanePixels, build_image

POSITION_DIMENSION = "P"
PLANE_DIMENSIONS = "CYXS"  # the file stores all channels of a plane together


def read_images(path: Path) -> list[Image]:
    """Return one image per stage position, with lazily read pixels."""
    with nd2.ND2File(path) as file:
        pixels = Nd2Pixels(path, file)
        channels = getattr(file.metadata, "channels", None) or []
        channel_names = tuple(channel.channel.name for channel in channels)
        position_names = {
            index: point.name
            for loop in file.experiment
            if loop.type == "XYPosLoop"
            for index, point in enumerate(loop.parameters.points)
        }
        expected_count = np.prod(pixels.shape[: pixels.outer_ndim], dtype=int)
        missing_count = expected_count - file.attributes.sequenceCount
        images = []
        for position in range(file.sizes.get(POSITION_DIMENSION, 1)):
            builder = _collect_calibration(file, channels, pixels, position)
            if missing_count > 0:
                builder.notices.append(
                    f"{missing_count} of its {expected_count} planes were not acquired, and are 0."
                )
            image = build_image(
                path, pixels, pixels.dimensions, builder, {POSITION_DIMENSION: position}
            )
            name = position_names.get(position) or None
            images.append(replace(image, name=name, channel_names=channel_names))
        return images


def _collect_calibration(
    file: Any, channels: list[Any], pixels: Nd2Pixels, position: int
) -> CalibrationBuilder:
    builder = CalibrationBuilder()
    if channels:
        volume = channels[0].volume
        # An axis that is not calibrated has a step of 1.
        for code, step, is_calibrated in zip(
            "XYZ", volume.axesCalibration, volume.axesCalibrated, strict=True
        ):
            if is_calibrated:
                builder.add_spacing(code, abs(step), "um")
    # The period that was set is not used: it may be 0, or shorter than one acquisition.
    if "T" in file.sizes and not file.is_legacy:
        builder.add_timestamps(_read_timestamps(file, pixels, position))
    return builder


def _read_timestamps(file: Any, pixels: Nd2Pixels, position: int) -> list[float]:
    """Return the time of the first plane of each frame in seconds, or [] if one is missing."""
    times = []
    for frame in range(file.sizes["T"]):
        indices = {"T": frame, POSITION_DIMENSION: position}
        index = tuple(indices.get(name, 0) for name in pixels.dimensions[: pixels.outer_ndim])
        try:
            metadata = file.frame_metadata(pixels.get_sequence_index(index))
        except IndexError:
            return []
        times.append(metadata.channels[0].time.relativeTimeMs / 1000)
    return times


class Nd2Pixels(PlanePixels):
    def __init__(self, path: Path, file: Any) -> None:
        self.dimensions = tuple(file.sizes)
        outer_ndim = sum(name not in PLANE_DIMENSIONS for name in self.dimensions)
        super().__init__(path, tuple(file.sizes.values()), file.dtype, outer_ndim)
        if not file.is_legacy and file.attributes.compressionType != "lossless":
            self.chunks = None  # planes are memory-mapped

    @staticmethod
    def open_file(path: Path) -> Any:
        return nd2.ND2File(path)

    def get_sequence_index(self, index: tuple[int, ...]) -> int:
        return int(np.ravel_multi_index(index, self.shape[: self.outer_ndim])) if index else 0

    def read_plane(self, handle: Any, index: tuple[int, ...], region: Region) -> np.ndarray:
        plane = handle.read_frame(self.get_sequence_index(index))
        if "S" in self.dimensions and not handle.is_legacy:
            plane = plane[..., ::-1]  # color is stored as BGR, except in JPEG 2000 files
        return plane[region]
