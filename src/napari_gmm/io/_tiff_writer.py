"""Writes ImageJ TIFF or OME-TIFF sequentially, by plane or by strip."""

from collections.abc import Iterator
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from imagecodecs import zlibng_encode

from napari_gmm._errors import InputError
from napari_gmm._utils.axis_codes import remove_axes
from napari_gmm.io._array_spec import (
    MAX_TIFF_AXES,
    STRIP_ROW_COUNT,
    ArraySpec,
    AxisOrder,
    is_large_plane,
)
from napari_gmm.io._formats import split_suffix
from napari_gmm.io._tiff_metadata import build_imagej_options, build_ome_options

# Offsets in classic TIFF end at 4 GiB, which must include the page headers.
MAX_CLASSIC_TIFF_BYTES = 2**31
STRIP_BYTES = 2**19
ZLIB_LEVEL = 2
IMAGEJ_SUFFIXES = (".tif", ".tiff")
PLANE_AXES = "TZC"  # the axes that both formats have besides Y and X, in ImageJ's order
MODULO_AXES = "RAP"  # OME can subdivide each of `PLANE_AXES` once


def get_stored_axis_order(array_spec: ArraySpec, path: Path) -> AxisOrder:
    """Return Y and X last, and the other axes in input order if the format of `path` allows it."""
    outer_axes = [
        axis
        for axis, code in enumerate(array_spec.axes)
        if code in PLANE_AXES or (code == "I" and array_spec.shape[axis] > 1)
    ]
    axis_count = len(outer_axes) + len("YX")
    if axis_count > MAX_TIFF_AXES:
        raise InputError(
            f"The {array_spec.output} array has {axis_count} axes ({array_spec.axes}); TIFF "
            f"(.ome.tif) holds at most {MAX_TIFF_AXES}, and no other format holds more. Reshape "
            "the I axes into one, and save as .ome.tif."
        )
    is_imagej = _is_imagej(path, len(outer_axes))
    image_axes = [axis for axis in outer_axes if array_spec.axes[axis] == "I"]

    def is_storable(axis_order: tuple[int, ...]) -> bool:
        codes = _assign_axis_codes("".join(array_spec.axes[axis] for axis in axis_order))
        if codes is None or [axis for axis in axis_order if axis in image_axes] != image_axes:
            return False
        return not is_imagej or _is_in_imagej_order(codes)

    outer_order = next(filter(is_storable, permutations(outer_axes)))
    return [*outer_order, *array_spec.get_axis_indices("YX")]


def _is_imagej(path: Path, outer_axis_count: int) -> bool:
    _, suffix = split_suffix(path)
    return suffix in IMAGEJ_SUFFIXES and outer_axis_count <= len(PLANE_AXES)


def _is_in_imagej_order(codes: str) -> bool:
    return list(codes) == sorted(codes, key=PLANE_AXES.index)


def _assign_axis_codes(axes: str) -> str | None:
    """Replace each I, which neither format has, by an unused plane axis or an OME modulo axis.

    Return None if the order of `axes` prevents it: a modulo axis must follow a plane axis.
    """
    codes = list(axes)
    modulo_codes = list(MODULO_AXES[: max(len(axes) - len(PLANE_AXES), 0)])
    for index in reversed(range(1, len(codes))):
        is_next_modulo = index + 1 < len(codes) and codes[index + 1] in MODULO_AXES
        if modulo_codes and codes[index] == "I" and not is_next_modulo:
            codes[index] = modulo_codes.pop()
    if modulo_codes:
        return None
    unused_codes = iter(remove_axes(PLANE_AXES, axes))
    return "".join(next(unused_codes) if code == "I" else code for code in codes)


def write_file(path: Path, array_spec: ArraySpec, strips: Iterator[np.ndarray]) -> None:
    """Write the array that `strips` yields in C order. `array_spec` has the stored axis order."""
    codes = _assign_axis_codes(array_spec.axes[:-2]) or ""
    is_imagej = _is_imagej(path, len(codes)) and _is_in_imagej_order(codes)
    build_options = build_imagej_options if is_imagej else build_ome_options
    options = build_options(array_spec, f"{codes}YX")
    segments, segment_options = _encode_segments(array_spec, strips, is_imagej)
    options |= segment_options
    is_bigtiff = array_spec.nbytes > MAX_CLASSIC_TIFF_BYTES
    try:
        with tifffile.TiffWriter(path, bigtiff=is_bigtiff, ome=not is_imagej) as file:
            file.write(
                segments,
                shape=array_spec.shape,
                dtype=array_spec.dtype,
                photometric="minisblack",
                buffersize=2**25,
                **options,
            )
    except Exception as error:
        # Closing an incomplete file raises too, which would mask the cause, such as a full disk.
        cause: BaseException = error
        while cause.__context__ is not None and not isinstance(cause, OSError | InputError):
            cause = cause.__context__
        if isinstance(cause, OSError | InputError):
            raise cause from cause.__cause__
        raise


def _encode_segments(
    array_spec: ArraySpec, strips: Iterator[np.ndarray], is_imagej: bool
) -> tuple[Iterator[Any], dict[str, Any]]:
    """Return the data for `TiffWriter.write`, and the keywords that describe its segments."""
    # Floating-point outputs compress poorly and would take much longer to write.
    zlib_level = 0 if array_spec.dtype.kind == "f" else ZLIB_LEVEL
    options: dict[str, Any] = {}
    if not is_large_plane(array_spec.shape, array_spec.dtype):
        if not zlib_level:
            return strips, options
        row_bytes = array_spec.shape[-1] * array_spec.dtype.itemsize
        row_count = min(max(STRIP_BYTES // row_bytes, 1), array_spec.shape[-2])
    elif is_imagej:  # ImageJ cannot read tiles
        row_count = STRIP_ROW_COUNT
    else:
        if zlib_level:
            options = {"compression": "zlib", "compressionargs": {"level": zlib_level}}
        return _split_tiles(strips), options | {"tile": (STRIP_ROW_COUNT, STRIP_ROW_COUNT)}
    # zlib-ng writes the same format as tifffile's encoder, 3 to 5 times faster on labels.
    segments = (
        zlibng_encode(np.ascontiguousarray(strip), zlib_level)
        for strip in _split_strips(strips, row_count)
    )
    return segments, {"compression": "zlib", "rowsperstrip": row_count}


def _split_strips(strips: Iterator[np.ndarray], row_count: int) -> Iterator[np.ndarray]:
    """Yield `row_count` rows at a time. Planes that share a chunk arrive as one strip."""
    for strip in strips:
        for row in range(0, len(strip), row_count):
            yield strip[row : row + row_count]


def _split_tiles(strips: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    for strip in _split_strips(strips, STRIP_ROW_COUNT):
        for column in range(0, strip.shape[1], STRIP_ROW_COUNT):
            yield strip[:, column : column + STRIP_ROW_COUNT]
