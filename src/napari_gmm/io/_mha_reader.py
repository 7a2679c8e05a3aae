"""Reads MetaImage (MHA, MHD), with the axes in C order, such as Z, Y, X.

The format is a text header and one raw or zlib block. The metaimageio package is not used, because
it rejects the `TransformMatrix` that ITK writes for 2D and 4D images.
"""

import math
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from napari_gmm._errors import InputError
from napari_gmm._utils.axis_codes import UNKNOWN_AXIS
from napari_gmm.io._calibration import Calibration
from napari_gmm.io._image import Image
from napari_gmm.io._lazy_arrays import (
    FileArray,
    RawPixels,
    SingleChunkPixels,
    check_data_file_exists,
    make_corrupt_file_error,
)
from napari_gmm.io._volume_geometry import LPS_TO_RAS, build_affine, build_volume_calibration

DATA_FILE_KEY = "ElementDataFile"  # the last line of a header
DTYPE_BY_ELEMENT_TYPE = {
    "MET_CHAR": "i1",
    "MET_UCHAR": "u1",
    "MET_SHORT": "i2",
    "MET_USHORT": "u2",
    "MET_INT": "i4",
    "MET_UINT": "u4",
    "MET_LONG": "i4",
    "MET_ULONG": "u4",
    "MET_LONG_LONG": "i8",
    "MET_ULONG_LONG": "u8",
    "MET_FLOAT": "f4",
    "MET_DOUBLE": "f8",
}
CANONICAL_KEYS = {
    "Position": "Offset",
    "Origin": "Offset",
    "Orientation": "TransformMatrix",
    "Rotation": "TransformMatrix",
    "ElementByteOrderMSB": "BinaryDataByteOrderMSB",
}


def read_images(path: Path) -> list[Image]:
    """Return the single image of the file. Uncompressed pixels are read lazily."""
    header, header_bytes = _read_header(path)
    data_name = header[DATA_FILE_KEY]
    if data_name.startswith("LIST") or "%" in data_name or header.get("BinaryData") == "False":
        raise InputError(
            f"{path.name} stores its pixels as text or in several files ({DATA_FILE_KEY} = "
            f"{data_name}). Export it as one binary .mha file."
        )
    is_local = data_name.upper() == "LOCAL"
    data_path = path if is_local else path.parent / data_name
    check_data_file_exists(path, data_path)
    parts = () if is_local else (path, data_path)
    shape = tuple(map(int, reversed(header["DimSize"].split())))
    axes = f"{UNKNOWN_AXIS * len(shape)}ZYX"[-len(shape) :]
    calibration = _read_calibration(header, axes)
    if (channel_count := int(header.get("ElementNumberOfChannels", 1))) > 1:
        shape += (channel_count,)
        axes += "S" if channel_count == 3 and header["ElementType"] == "MET_UCHAR" else "C"
    byte_order = ">" if header.get("BinaryDataByteOrderMSB", "").lower() == "true" else "<"
    dtype = np.dtype(byte_order + DTYPE_BY_ELEMENT_TYPE[header["ElementType"]])
    skipped_bytes = int(header.get("HeaderSize", 0))
    offset = max(skipped_bytes, 0) + (header_bytes if is_local else 0)
    pixels: FileArray
    if header.get("CompressedData", "").lower() == "true":
        load = partial(_decompress_pixels, dtype, offset)
        pixels = SingleChunkPixels(data_path, shape, dtype, load, parts)
    else:
        if skipped_bytes == -1:  # the pixels end the file
            offset = max(data_path.stat().st_size - math.prod(shape) * dtype.itemsize, offset)
        pixels = RawPixels(data_path, shape, dtype, offset, parts)
    return [Image(pixels, axes, path, calibration, parts=parts)]


def _read_header(path: Path) -> tuple[dict[str, str], int]:
    """Return the fields of the header, and its length in bytes."""
    header = {}
    with path.open("rb") as file:
        for line in file:
            key, _, value = map(str.strip, line.decode(errors="replace").partition("="))
            header[CANONICAL_KEYS.get(key, key)] = value
            if key == DATA_FILE_KEY:
                return header, file.tell()
    raise make_corrupt_file_error(path, f"its header has no {DATA_FILE_KEY}")


def _decompress_pixels(dtype: np.dtype, offset: int, path: Path) -> np.ndarray:
    compressed = np.fromfile(path, np.uint8, offset=offset)
    return np.frombuffer(zlib.decompress(compressed, zlib.MAX_WBITS | 32), dtype)


def _read_calibration(header: dict[str, str], axes: str) -> Calibration:
    spacing_text = header.get("ElementSpacing", header.get("ElementSize"))
    if spacing_text is None:
        return Calibration()
    ndim = len(axes)
    spacing = np.array(spacing_text.split(), float)
    directions = np.eye(ndim)
    if "TransformMatrix" in header:
        directions = np.array(header["TransformMatrix"].split(), float).reshape(ndim, ndim)
    origin = np.array(header.get("Offset", "").split(), float)
    affine = build_affine((directions * spacing[:, None])[:3, :3], origin[:3], LPS_TO_RAS)
    return build_volume_calibration(affine, axes, header.get("DistanceUnits", "mm"))
