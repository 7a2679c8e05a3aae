"""Reads a DICOM file, or a directory of them. Each series is an image, sorted by slice position."""

from collections import defaultdict
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from napari_gmm._errors import InputError
from napari_gmm._utils.axis_codes import UNKNOWN_AXIS
from napari_gmm.io._calibration import Calibration
from napari_gmm.io._calibration_builder import CalibrationBuilder
from napari_gmm.io._dicom_frames import DicomFrame, read_frames
from napari_gmm.io._file_stack import list_image_files
from napari_gmm.io._image import Image
from napari_gmm.io._lazy_arrays import StackedArray
from napari_gmm.io._volume_geometry import LPS_TO_RAS, build_affine, build_volume_calibration

MAX_DIRECTION_ERROR = 1e-3  # between the direction cosines of one volume
MIN_SLICE_DISTANCE_MM = 1e-3  # closer frames are repetitions of one slice
MAX_POSITION_ERROR = 0.1  # from the regular grid, relative to the slice distance


def read_images(path: Path) -> list[Image]:
    """Return one image per series and orientation, in the order of the series numbers."""
    file_paths = list_image_files(path) if path.is_dir() else [path]
    frames = [
        frame for file_path in file_paths if file_path.is_file() for frame in read_frames(file_path)
    ]
    frames.sort(key=lambda frame: (frame.series_number, frame.series_uid, frame.instance_number))
    return [_build_image(path, group) for group in _group_frames(frames)]


def _group_frames(frames: list[DicomFrame]) -> list[list[DicomFrame]]:
    groups_by_key: dict[object, list[list[DicomFrame]]] = defaultdict(list)
    for frame in frames:
        has_geometry = _has_geometry(frame)
        groups = groups_by_key[frame.series_uid, frame.pixels.shape, has_geometry]
        for group in groups:
            error = np.subtract(frame.orientation or 0, group[0].orientation or 0)
            if not has_geometry or np.abs(error).max() <= MAX_DIRECTION_ERROR:
                group.append(frame)
                break
        else:
            groups.append([frame])
    return [group for groups in groups_by_key.values() for group in groups]


def _has_geometry(frame: DicomFrame) -> bool:
    return bool(frame.orientation and frame.position and frame.pixel_spacing)


def _build_image(path: Path, frames: list[DicomFrame]) -> Image:
    first_frame = frames[0]
    slices = _sort_slices(path, frames) if _has_geometry(first_frame) else [frames]
    repetition_axis, builder, channel_names = _describe_repetitions(slices[0])
    volumes: list[Any] = [
        StackedArray([frame.pixels for frame in volume]) if len(volume) > 1 else volume[0].pixels
        for volume in zip(*slices, strict=True)
    ]
    axes = repetition_axis + "Z" * (len(slices) > 1) + "YXS"[: first_frame.pixels.ndim]
    if first_frame.is_inverted:
        builder.notices.append("It is MONOCHROME1: low values are displayed as white elsewhere.")
    return Image(
        StackedArray(volumes) if repetition_axis else volumes[0],
        axes,
        path,
        _build_calibration(slices, axes, builder),
        parts=tuple(dict.fromkeys(frame.path for frame in frames)) if path.is_dir() else (),
        name=first_frame.series_name,
        notice=builder.notice,
        channel_names=channel_names,
        timestamps=builder.timestamps,
    )


def _sort_slices(path: Path, frames: list[DicomFrame]) -> list[list[DicomFrame]]:
    """Return the frames of each slice, along the normal. Raise `InputError` unless it is a grid."""
    normal = np.cross(*np.reshape(frames[0].orientation or (), (2, 3)))
    depths = np.array([frame.position for frame in frames]) @ normal
    order = np.argsort(depths, kind="stable")
    slice_indices = np.cumsum(np.diff(depths[order], prepend=-np.inf) > MIN_SLICE_DISTANCE_MM)
    slices = [
        [frames[index] for index in sorted(index for _, index in group)]
        for _, group in groupby(zip(slice_indices, order, strict=True), lambda pair: pair[0])
    ]
    description = f"The DICOM series {frames[0].series_name!r} in {path.name}"
    if len(counts := set(map(len, slices))) > 1:
        raise InputError(
            f"{description} has between {min(counts)} and {max(counts)} frames per slice position, "
            "so it is not a volume. Add the missing files, or remove the duplicates."
        )
    if len(slices) == 1:
        return slices
    positions = np.array([slice_frames[0].position for slice_frames in slices])
    grid, step = np.linspace(positions[0], positions[-1], len(positions), retstep=True)
    if np.linalg.norm(positions - grid, axis=1).max() > MAX_POSITION_ERROR * np.linalg.norm(step):
        distances = np.linalg.norm(np.diff(positions, axis=0), axis=1)
        raise InputError(
            f"{description} has gaps or uneven slice spacing ({distances.min():.4g} to "
            f"{distances.max():.4g} mm), so it is not a volume. Add the missing slices, or move "
            "the evenly spaced ones to their own directory."
        )
    return slices


def _describe_repetitions(
    frames: list[DicomFrame],
) -> tuple[str, CalibrationBuilder, tuple[str, ...]]:
    """Return the axis code, timestamps and channel names of the frames of one slice position."""
    builder = CalibrationBuilder()
    if len(frames) == 1:
        return "", builder, ()
    echo_times = [frame.echo_time for frame in frames if frame.echo_time is not None]
    if len(set(echo_times)) == len(frames):
        return "C", builder, tuple(f"TE {echo_time:g} ms" for echo_time in echo_times)
    times = [frame.time for frame in frames if frame.time is not None]
    is_one_slice = _has_geometry(frames[0]) or len({frame.path for frame in frames}) == 1
    if is_one_slice and len(times) == len(frames) and (np.diff(times) > 0).all():
        builder.add_timestamps(np.round(np.subtract(times, times[0]), 6).tolist())
        return "T", builder, ()
    return UNKNOWN_AXIS, builder, ()


def _build_calibration(
    slices: list[list[DicomFrame]], axes: str, builder: CalibrationBuilder
) -> Calibration:
    frame = slices[0][0]
    if not (frame.orientation and frame.position and frame.pixel_spacing):
        for code, step in zip("YX", frame.pixel_spacing or (), strict=False):
            builder.add_spacing(code, step, "mm")
        return builder.build_calibration(axes)
    steps = np.reshape(frame.pixel_spacing[::-1], (2, 1))
    directions = list(np.reshape(frame.orientation, (2, 3)) * steps)
    if len(slices) > 1:
        extent = np.subtract(slices[-1][0].position or (), frame.position)
        directions.append(extent / (len(slices) - 1))
    affine = build_affine(directions, frame.position, LPS_TO_RAS)
    return build_volume_calibration(affine, axes, "mm", builder.spacing.get("T", (0, None)))
