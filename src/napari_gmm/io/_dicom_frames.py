"""The header fields and pixels of single DICOM frames, from classic or multi-frame files."""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.pixels import get_decoder, pixel_array
from pydicom.valuerep import DA, TM

from napari_gmm._errors import InputError
from napari_gmm.io._calibration_builder import parse_finite_float
from napari_gmm.io._dicom_codecs import register_plugin
from napari_gmm.io._lazy_arrays import (
    FileArray,
    Region,
    make_corrupt_file_error,
    translate_read_errors,
)

SECONDS_PER_DAY = 86400

register_plugin()


class DicomPixels(FileArray):
    """One frame, with the rescale slope and intercept applied. Color is converted to RGB."""

    def __init__(self, path: Path, header: Any, index: int, slope: float, intercept: float) -> None:
        sample_count = header.get("SamplesPerPixel", 1)
        shape = (header.Rows, header.Columns) + ((sample_count,) if sample_count > 1 else ())
        dtype = pydicom.pixels.utils.pixel_dtype(header, as_float="BitsStored" not in header)
        self._index = index
        self._is_deflated = header.file_meta.TransferSyntaxUID.is_deflated
        self._rescale = None if (slope, intercept) == (1, 0) else (slope, intercept)
        super().__init__(path, shape, np.result_type(dtype, np.float32) if self._rescale else dtype)
        self.chunks = self.shape

    def decode(self, region: Region) -> np.ndarray:
        # `pixel_array` reads only one frame of a path, but cannot inflate a whole file.
        source = pydicom.dcmread(self.path) if self._is_deflated else self.path
        values = pixel_array(source, index=self._index)[region]
        if self._rescale is None:
            return values
        slope, intercept = self._rescale
        return (values * slope + intercept).astype(self.dtype)


@dataclass(frozen=True, eq=False)
class DicomFrame:
    """One frame. Lengths are in millimeters in LPS coordinates, and times in seconds."""

    path: Path
    pixels: DicomPixels
    series_uid: str
    series_name: str
    series_number: float
    instance_number: float
    orientation: tuple[float, ...] | None  # the directions of X, then of Y
    position: tuple[float, ...] | None
    pixel_spacing: tuple[float, ...] | None  # Y, X
    echo_time: float | None
    time: float | None
    is_inverted: bool


def read_frames(path: Path) -> list[DicomFrame]:
    """Return the frames of a file without decoding them; none for a report or other non-image."""
    with translate_read_errors(path):
        header = pydicom.dcmread(path, stop_before_pixels=True)
        if "Rows" not in header:
            sop_class = header.file_meta.get("MediaStorageSOPClassUID")
            if not sop_class or "Image Storage" in sop_class.name:
                raise make_corrupt_file_error(path, "its header has no Rows element")
            return []
        _check_decodable(path, header)
        frame_count = int(header.get("NumberOfFrames") or 1)
        if frame_count > path.stat().st_size:
            raise make_corrupt_file_error(path, f"its header claims {frame_count:,} frames")
        return [_read_frame(path, header, index) for index in range(frame_count)]


def _check_decodable(path: Path, header: Any) -> None:
    syntax = header.file_meta.TransferSyntaxUID
    decoder = get_decoder(syntax)
    if not decoder.is_available:
        raise InputError(
            f"{path.name} is compressed as {syntax.name}, which needs a pydicom plugin: "
            f"{'; '.join(decoder.missing_dependencies)}. Install one, or decompress the file."
        )
    if header.get("PhotometricInterpretation") == "PALETTE COLOR":
        raise InputError(f"{path.name} holds palette indices, not intensities. Export it as RGB.")


def _read_frame(path: Path, header: Any, index: int) -> DicomFrame:
    # An enhanced file has the elements of a frame in functional groups.
    groups = [
        *header.get("PerFrameFunctionalGroupsSequence", [])[index : index + 1],
        *header.get("SharedFunctionalGroupsSequence", []),
    ]
    macros = [item for element in chain(*groups) if element.VR == "SQ" for item in element.value]

    def get_value(keyword: str) -> Any:
        values = (dataset.get(keyword) for dataset in (*macros, header))
        return next((value for value in values if value not in (None, "")), None)

    def get_number(keyword: str) -> float | None:
        return parse_finite_float(get_value(keyword))

    def get_vector(keyword: str) -> tuple[float, ...] | None:
        return tuple(map(float, value)) if (value := get_value(keyword)) else None

    slope = get_number("RescaleSlope") or 1.0
    intercept = get_number("RescaleIntercept") or 0.0
    has_own_position = bool(groups) or int(header.get("NumberOfFrames") or 1) == 1
    frame_time_ms = get_number("FrameTime")
    series_number = get_number("SeriesNumber") or 0
    return DicomFrame(
        path=path,
        pixels=DicomPixels(path, header, index, slope, intercept),
        series_uid=str(get_value("SeriesInstanceUID")),
        series_name=get_value("SeriesDescription") or f"series {series_number:g}",
        series_number=series_number,
        instance_number=get_number("InstanceNumber") or 0,
        orientation=get_vector("ImageOrientationPatient"),
        position=get_vector("ImagePositionPatient") if has_own_position else None,
        pixel_spacing=get_vector("PixelSpacing") or get_vector("ImagerPixelSpacing"),
        echo_time=get_number("EchoTime") or get_number("EffectiveEchoTime"),
        time=index * frame_time_ms / 1000 if frame_time_ms else _get_acquisition_time(header),
        is_inverted=header.get("PhotometricInterpretation") == "MONOCHROME1",
    )


def _get_acquisition_time(header: Any) -> float | None:
    """Return the time in seconds from an arbitrary epoch, or None if it is missing or invalid."""
    try:
        time = TM(header.get("AcquisitionTime") or "")
        date = DA(header.get("AcquisitionDate") or "")
    except ValueError:
        return None
    if time is None:
        return None
    # A recent epoch keeps the microseconds within the precision of a float.
    day_count = 0 if date is None else (date - DA("20200101")).days
    seconds = time.hour * 3600 + time.minute * 60 + time.second + time.microsecond / 1e6
    return day_count * SECONDS_PER_DAY + seconds
