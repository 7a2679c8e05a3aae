"""Validates that a TIFF file contains the pages and bytes that its header declares.

tifffile fills missing data with zeros, so a truncated file would otherwise be read as a smaller,
darker or uncalibrated image.
"""

import math
import struct
from pathlib import Path
from typing import Any

import tifffile

from napari_gmm._errors import InputError
from napari_gmm.io._lazy_arrays import make_corrupt_file_error, make_size_mismatch_error

MAX_SEGMENT_BYTES = 4 * 2**30
MAX_PLANES = 10**7
DESCRIPTION_TAG = 270


def make_incomplete_set_error(path: Path, item_name: str) -> InputError:
    """Return the error for missing "images" or "planes"."""
    return make_corrupt_file_error(
        path,
        f"{item_name} that its metadata lists are missing, or a file of its set is missing or "
        "lacks read permissions",
    )


def check_pages(path: Path, file: tifffile.TiffFile) -> None:
    """Raise InputError if the IFD chain or the first page's description is truncated."""
    if not len(file.pages):
        raise make_corrupt_file_error(path, "it has no pages")
    layout = file.tiff
    if _read_integer(file, file.pages.next_page_offset or 0, layout.offsetformat) != 0:
        raise make_corrupt_file_error(path, f"its IFD chain is broken after page {len(file.pages)}")
    first_page = file.pages.first
    tag_count = _read_integer(file, first_page.offset, layout.tagnoformat) or 0
    first_tag_offset = first_page.offset + layout.tagnosize
    tag_codes = {
        _read_integer(file, first_tag_offset + index * layout.tagsize, f"{layout.byteorder}H")
        for index in range(tag_count)
    }
    if DESCRIPTION_TAG in tag_codes and DESCRIPTION_TAG not in first_page.tags:
        raise make_corrupt_file_error(path, "the value of its ImageDescription tag is missing")


def _read_integer(file: tifffile.TiffFile, offset: int, struct_format: str) -> int | None:
    """Return the integer at byte `offset`, or None if the file ends before it."""
    byte_count = struct.calcsize(struct_format)
    file.filehandle.seek(offset)
    buffer = file.filehandle.read(byte_count)
    return struct.unpack(struct_format, buffer)[0] if len(buffer) == byte_count else None


def check_plane_count(path: Path, file: tifffile.TiffFile, ome_images: list[Any]) -> None:
    """Raise InputError if the OME or ImageJ metadata declares too many planes.

    Call it before accessing `file.series`, which allocates a list entry per declared plane.
    """
    plane_count = 0
    for ome_image in ome_images:
        attributes = ome_image.find("{*}Pixels").attrib
        plane_count += math.prod(int(attributes[f"Size{code}"]) for code in "ZCT")
    if plane_count > MAX_PLANES:
        raise make_corrupt_file_error(
            path, f"its header claims {plane_count:,} planes; the limit is {MAX_PLANES:,}"
        )
    if ome_images:
        return
    plane_count = (file.imagej_metadata or {}).get("images", 1)
    first_page = file.pages.first
    if file.series[0].size < plane_count * first_page.imagelength * first_page.imagewidth:
        raise make_corrupt_file_error(
            path, f"its header claims {plane_count:,} planes, more than the file contains"
        )


def validate_series_files(path: Path, series: tifffile.TiffPageSeries) -> tuple[Path, ...]:
    """Raise InputError unless every strip or tile of `series` lies within its file.

    Return the files that hold the pixels, or an empty tuple if `path` is the only one.
    """
    keyframe = series.keyframe
    if series.dataoffset is not None:
        if series.dataoffset + series.nbytes > keyframe.parent.filehandle.size:
            raise make_size_mismatch_error(path, series.nbytes)
    elif (
        math.prod(keyframe.chunks) * series.dtype.itemsize > MAX_SEGMENT_BYTES
        or series.size > len(series) * keyframe.size
    ):
        raise make_size_mismatch_error(path, series.nbytes)
    file_paths: dict[str, None] = {}  # an ordered set
    for page in [keyframe] if series.dataoffset is not None else series:
        if page is None:
            raise make_incomplete_set_error(path, "planes")
        handle = page.parent.filehandle
        segments = zip(page.dataoffsets, page.databytecounts, strict=False)
        end_offsets = [offset + byte_count for offset, byte_count in segments]
        if len(end_offsets) < math.prod(keyframe.chunked) or max(end_offsets) > handle.size:
            raise make_size_mismatch_error(path, series.nbytes)
        file_paths[handle.path] = None
    parts = tuple(Path(file_path).resolve() for file_path in file_paths)
    return () if parts == (path.resolve(),) else parts
