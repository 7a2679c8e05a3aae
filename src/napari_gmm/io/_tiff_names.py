"""Reads the names of channels, positions and wells from the metadata of a TIFF file."""

import re
from string import ascii_uppercase
from xml.etree.ElementTree import Element

import tifffile

_DEFAULT_IMAGE_NAME = re.compile(r"Image:?\d+")
_BIO_FORMATS_SLICE_LABEL = re.compile(r"c:\d+/\d+")


def read_channel_names(
    file: tifffile.TiffFile, series: tifffile.TiffPageSeries, ome_image: Element | None
) -> tuple[str, ...]:
    """Return the channel names of `series`, with "" for an unnamed channel."""
    if ome_image is not None:
        names = tuple(item.get("Name", "") for item in ome_image.iterfind("{*}Pixels/{*}Channel"))
        if any(names) or series.kind == "ome":
            return names
    if "C" not in series.axes:
        return ()
    if series.kind == "lsm":
        return tuple((file.lsm_metadata or {}).get("ChannelColors", {}).get("ColorNames", ()))
    if series.kind == "mmstack":
        return tuple(series.attrs.get("ChNames") or ())
    if series.kind == "imagej":
        return _read_imagej_names(file, series.shape[series.axes.index("C")])
    return tuple(name for name in series.coords.get("C", ()) if isinstance(name, str))


def _read_imagej_names(file: tifffile.TiffFile, channel_count: int) -> tuple[str, ...]:
    """Return the first lines of the slice labels, if they depend only on the channel."""
    labels = (file.imagej_metadata or {}).get("Labels")
    if not isinstance(labels, list):
        return ()
    names = [label.partition("\n")[0] for label in labels]
    is_periodic = all(name in ("", names[i % channel_count]) for i, name in enumerate(names))
    if not is_periodic or any(map(_BIO_FORMATS_SLICE_LABEL.match, names[:channel_count])):
        return ()
    return tuple(names[:channel_count])


def get_position_name(ome_image: Element | None) -> str | None:
    """Return the stage label of an OME image, or else its name unless that is a default."""
    if ome_image is None:
        return None
    stage_label = ome_image.find("{*}StageLabel")
    name = (ome_image if stage_label is None else stage_label).get("Name")
    return None if not name or _DEFAULT_IMAGE_NAME.fullmatch(name) else name


def read_well_names(ome: Element) -> dict[str | None, str]:
    """Return "B3", or "B3_field0" in a well of several images, by the ID of each OME image."""
    names = {}
    for well in ome.iterfind("{*}Plate/{*}Well"):
        row = well.get("Row", "")
        column = well.get("Column", "")
        if not (row.isdecimal() and column.isdecimal() and int(row) < 26 * 27):
            continue
        prefix_index, letter_index = divmod(int(row), len(ascii_uppercase))
        letters = ["", *ascii_uppercase][prefix_index] + ascii_uppercase[letter_index]
        references = well.findall("{*}WellSample/{*}ImageRef")
        for index, reference in enumerate(references):
            field_suffix = f"_field{index}" if len(references) > 1 else ""
            names[reference.get("ID")] = f"{letters}{int(column) + 1}{field_suffix}"
    return names
