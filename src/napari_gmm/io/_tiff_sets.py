"""Locates the pages of multi-file acquisitions, and of files that were renamed."""

import math
import struct
from pathlib import Path, PureWindowsPath
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from napari_gmm.io._tiff_checks import make_incomplete_set_error

INDEX_MAP_MARKER = 54773648  # follows the 8-byte TIFF header in a Micro-Manager stack
# An index map has one row per plane: its C, Z and T index, position index and page offset.
INDEX_MAP_AXIS_COLUMNS = {"T": 2, "Z": 1, "C": 0}
INDEX_MAP_POSITION_COLUMN = 3
INDEX_MAP_OFFSET_COLUMN = 4
SUMMARY_KEYS = {"T": "Frames", "Z": "Slices", "C": "Channels"}


def find_metadata_file(path: Path, ome: ElementTree.Element | None) -> Path | None:
    """Return the path that a `BinaryOnly` element names, whether or not it exists."""
    binary_only = None if ome is None else ome.find("{*}BinaryOnly")
    if binary_only is None:
        return None
    return path.resolve().parent / PureWindowsPath(binary_only.get("MetadataFile", "")).name


def is_renamed(path: Path, ome: ElementTree.Element) -> bool:
    """Return whether `ome` has no UUID and refers to a single file name other than `path.name`."""
    names = {reference.get("FileName") for reference in ome.findall(".//{*}TiffData/{*}UUID")}
    return len(names) == 1 and path.name not in names and "UUID" not in ome.attrib


def remove_file_references(ome: ElementTree.Element) -> str:
    """Make every `TiffData` in `ome` refer to the containing file, in place. Return the XML."""
    for tiff_data in ome.findall(".//{*}TiffData"):
        del tiff_data[:]
    return ElementTree.tostring(ome, encoding="unicode")


def has_index_map(file: tifffile.TiffFile) -> bool:
    file.filehandle.seek(8)
    return file.filehandle.read(4) == struct.pack(f"{file.byteorder}I", INDEX_MAP_MARKER)


def build_indexed_series(path: Path, file: tifffile.TiffFile) -> dict[int, tifffile.TiffPageSeries]:
    """Return a series for each position index in a Micro-Manager file's index map.

    The `attrs` of each series are the acquisition's summary metadata.
    """
    metadata = tifffile.read_micromanager_metadata(file.filehandle, {"Summary", "IndexMap"})
    index_map = metadata.get("IndexMap", np.zeros((0, 5))).astype(np.int64)
    index_map = index_map[index_map[:, INDEX_MAP_OFFSET_COLUMN] != 0]  # unused rows are 0
    file.pages.useframes = True
    file.pages.set_keyframe(0)
    page_by_offset: dict[int, Any] = {page.offset: page for page in file.pages}
    first_page = file.pages.first
    positions = index_map[:, INDEX_MAP_POSITION_COLUMN]
    series_by_position = {}
    for position in np.unique(positions).tolist():
        rows = index_map[positions == position]
        plane_indices = rows[:, :INDEX_MAP_POSITION_COLUMN]
        offsets = rows[np.lexsort(plane_indices.T), INDEX_MAP_OFFSET_COLUMN]  # in TZC order
        pages = [page_by_offset.get(offset) for offset in offsets.tolist()]
        lengths = {
            code: len(np.unique(rows[:, column])) for code, column in INDEX_MAP_AXIS_COLUMNS.items()
        }
        plane_count = len(np.unique(plane_indices, axis=0))
        if not len(pages) == plane_count == math.prod(lengths.values()) or None in pages:
            raise make_incomplete_set_error(path, "planes")
        lengths = {code: length for code, length in lengths.items() if length > 1}
        series_by_position[position] = tifffile.TiffPageSeries(
            pages,
            (*lengths.values(), *first_page.shape),
            first_page.dtype,
            "".join(lengths) + first_page.axes,
            parent=file,
            kind="mmstack",
            attrs=metadata.get("Summary"),
        )
    return series_by_position


def describe_missing_planes(series: tifffile.TiffPageSeries) -> str:
    """Return a notice if an indexed series is shorter than its summary declares, or else ""."""
    lengths = dict(zip(series.axes, series.shape, strict=True))
    descriptions = []
    for code, key in SUMMARY_KEYS.items():
        actual = lengths.get(code, 1)
        expected = series.attrs.get(key)
        if isinstance(expected, int) and actual < expected:
            descriptions.append(f"{actual} of {expected} {key.lower()}")
    if not descriptions:
        return ""
    return f"The file holds {' and '.join(descriptions)} of its acquisition."
