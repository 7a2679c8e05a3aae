"""Reads NRRD, with the axes in C order, such as Z, Y, X."""

import io
import math
from functools import partial
from pathlib import Path
from typing import Any

import nrrd
import numpy as np

from napari_gmm._utils.axis_codes import UNKNOWN_AXIS
from napari_gmm.io._calibration import Calibration
from napari_gmm.io._image import Image
from napari_gmm.io._lazy_arrays import (
    FileArray,
    RawPixels,
    SingleChunkPixels,
    check_data_file_exists,
    make_size_mismatch_error,
)
from napari_gmm.io._volume_geometry import LPS_TO_RAS, build_affine, build_volume_calibration

SPATIAL_KINDS = ("domain", "space", "???", "none")
AXIS_CODE_BY_KIND = {"time": "T", "rgb-color": "S", "rgba-color": "S", "3-color": "S"}
SIGNS_BY_SPACE = {
    "right-anterior-superior": (1.0, 1.0, 1.0),
    "left-anterior-superior": (-1.0, 1.0, 1.0),
    "left-posterior-superior": LPS_TO_RAS,
}
SIGNS_BY_SPACE |= dict(zip(("ras", "las", "lps"), SIGNS_BY_SPACE.values(), strict=True))


def read_images(path: Path) -> list[Image]:
    """Return the single image of the file. Raw pixels are read lazily."""
    with path.open("rb") as file:
        header = nrrd.read_header(file)
        header_bytes = file.tell()
    data_name = header.get("data file", header.get("datafile"))
    data_path = path.parent / data_name if data_name else path
    check_data_file_exists(path, data_path)
    parts = (path, data_path) if data_name else ()
    shape = tuple(map(int, header["sizes"][::-1]))
    dtype = _get_dtype(header)
    pixels: FileArray
    if header["encoding"] == "raw":  # the pixels end the file, after any skipped lines or bytes
        byte_count = math.prod(shape) * dtype.itemsize
        offset = data_path.stat().st_size - byte_count
        skipped_bytes = header.get("byte skip", header.get("byteskip", 0))
        start = max(skipped_bytes, 0) + (0 if data_name else header_bytes)
        is_start_exact = skipped_bytes >= 0 and not header.get("line skip", header.get("lineskip"))
        if offset < start:
            raise make_size_mismatch_error(data_path, byte_count)
        pixels = RawPixels(data_path, shape, dtype, start if is_start_exact else offset, parts)
    else:
        load = partial(_load_pixels, path.absolute())
        pixels = SingleChunkPixels(data_path, shape, dtype, load, parts)
    axes = _get_axes(header)
    return [Image(pixels, axes[::-1], path, _read_calibration(header, axes), parts=parts)]


def _load_pixels(header_path: Path, data_path: Path) -> np.ndarray:
    return nrrd.read(str(header_path), index_order="C")[0]


def _get_dtype(header: dict[str, Any]) -> np.dtype:
    """Return the stored dtype. pynrrd exposes it only through data, so one value is decoded."""
    fields: dict[str, Any] = {name: header[name] for name in ("type", "endian") if name in header}
    fields |= {"dimension": 1, "sizes": np.array([1]), "encoding": "raw"}
    return nrrd.read_data(fields, io.BytesIO(bytes(8))).dtype


def _get_directions(header: dict[str, Any]) -> list[np.ndarray | None]:
    """Return the step vector of each axis in file order, or None for an axis that has none."""
    directions = header.get("space directions", [None] * header["dimension"])
    return [
        None if vector is None or np.isnan(vector).any() else np.asarray(vector)
        for vector in directions
    ]


def _get_axes(header: dict[str, Any]) -> str:
    """Return the axis codes in file order, in which the first axis varies fastest."""
    kinds = [str(kind).lower() for kind in header.get("kinds", ["none"] * header["dimension"])]
    directions = _get_directions(header)
    has_directions = any(vector is not None for vector in directions)
    spatial_codes = iter("XYZ")
    axes = ""
    for kind, direction in zip(kinds, directions, strict=True):
        if kind in AXIS_CODE_BY_KIND:
            code = AXIS_CODE_BY_KIND[kind]
        elif direction is not None or (kind in SPATIAL_KINDS and not has_directions):
            code = next(spatial_codes, UNKNOWN_AXIS)
        else:  # components are interleaved; a later list may be time, as in Slicer's sequences
            code = "C" if not axes or kind == "vector" else UNKNOWN_AXIS
        axes += UNKNOWN_AXIS if code in axes else code
    return axes


def _read_calibration(header: dict[str, Any], axes: str) -> Calibration:
    units = header.get("units", [None] * len(axes))
    steps = dict(zip(axes, zip(header.get("spacings", ()), units, strict=False), strict=False))
    steps = {code: step for code, step in steps.items() if code in "XYZT"}
    directions = [
        vector[:3]
        for code, vector in zip(axes, _get_directions(header), strict=True)
        if code in "XYZ" and vector is not None
    ]
    if len(directions) < 2:
        return Calibration.from_axes(steps)
    space = header.get("space", "").lower().removesuffix("-time")
    # Like ITK, assume LPS for a space that is not anatomical.
    affine = build_affine(
        directions, header.get("space origin", ())[:3], SIGNS_BY_SPACE.get(space, LPS_TO_RAS)
    )
    unit = header.get("space units", ["mm" if space in SIGNS_BY_SPACE else None])[0]
    return build_volume_calibration(affine, axes, unit, steps.get("T", (0, None)))
