"""Reads TIFF: plain, ImageJ, OME, BigTIFF, Micro-Manager and vendor variants."""

from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import tifffile

from napari_gmm._errors import InputError
from napari_gmm._utils.axis_codes import SPACE_AXES, UNKNOWN_AXIS
from napari_gmm.io import _tiff_sets
from napari_gmm.io._derived_pixels import ORIENTATION_TAG, apply_orientation
from napari_gmm.io._embedded_metadata import (
    METADATA_KEY,
    TIFF_CAPABILITIES,
    FormatCapabilities,
    merge_embedded_metadata,
)
from napari_gmm.io._image import Image
from napari_gmm.io._lazy_arrays import FileArray, RearrangedArray
from napari_gmm.io._tiff_calibration import collect_calibration
from napari_gmm.io._tiff_checks import (
    check_pages,
    check_plane_count,
    make_incomplete_set_error,
    validate_series_files,
)
from napari_gmm.io._tiff_names import get_position_name, read_channel_names, read_well_names
from napari_gmm.io._tiff_pixels import ContiguousTiffPixels, PagedTiffPixels
from napari_gmm.io._tiff_values import interpret_samples

# The series in which slide scanners store overview and label images.
ASSOCIATED_IMAGE_NAMES = ("Thumbnail", "Label", "Macro", "Map", "label image", "macro image")
LSM_POSITION_AXES = "MP"  # mosaic tiles and stage positions
SUPPORTED_TIFFFILE_AXES = "TZCYXS"  # tifffile's other letters, I included, are unknown axes


def read_images(path: Path) -> list[Image]:
    """Return the images of `path`, or of the OME file set that contains it, with lazy pixels."""
    with _open_tiff(path) as file:
        check_pages(path, file)
        ome = _parse_ome(file)
        if not _tiff_sets.has_index_map(file):
            return _read_ome_file_set(path, file, ome) or _read_single_file(path, file, ome)
        # Micro-Manager's OME-XML refers to files by name only, which fails once they are renamed.
        try:
            images = _read_ome_file_set(path, file, ome)
        except InputError:
            images = []
    return images or _read_by_index_map(path, ome)


def _open_tiff(path: Path, **options: Any) -> tifffile.TiffFile:
    # tifffile's Micro-Manager series includes other files by name, and fills gaps with zeros.
    return tifffile.TiffFile(path, is_mmstack=False, **options)


def _parse_ome(file: tifffile.TiffFile) -> Element | None:
    return ElementTree.fromstring(file.ome_metadata or "") if file.is_ome else None


def _read_ome_file_set(path: Path, file: tifffile.TiffFile, ome: Element | None) -> list[Image]:
    """Return all images of the OME-XML, or an empty list if none has pixels in `path`."""
    if ome is None:
        return []
    metadata_path = _tiff_sets.find_metadata_file(path, ome)
    if metadata_path is None:
        if _tiff_sets.has_index_map(file) or not _tiff_sets.is_renamed(path, ome):
            images = _read_series(path, file, ome)
            is_valid = file.series[0].kind == "ome" or not _tiff_sets.has_index_map(file)
            return images if is_valid and _has_source_file(images, path) else []
        ome_file = _open_tiff(path, omexml=_tiff_sets.remove_file_references(ome))
    elif not metadata_path.is_file():
        return []
    elif metadata_path.suffix.lower() in (".ome", ".xml"):
        ome_file = _open_tiff(path, omexml=metadata_path.read_text("utf-8"))
    else:
        ome_file = _open_tiff(metadata_path)
    with ome_file:
        images = _read_series(path, ome_file, _parse_ome(ome_file))
    return images if _has_source_file(images, path) else []


def _has_source_file(images: list[Image], path: Path) -> bool:
    """Return whether any of `images` has pixels in `path`."""
    return any(not image.parts or path.resolve() in image.parts for image in images)


def _read_single_file(path: Path, file: tifffile.TiffFile, ome: Element | None) -> list[Image]:
    if ome is None and _is_appended_stack(file):
        with _open_tiff(path, is_shaped=False) as stack_file:
            return _read_series(path, stack_file, None)
    images = _read_series(path, file, ome)
    if metadata_path := _tiff_sets.find_metadata_file(path, ome):
        notice = f"Its metadata file {metadata_path.name} is missing or does not list it."
        return [image.add_notice(notice) for image in images]
    return images


def _read_by_index_map(path: Path, ome: Element | None) -> list[Image]:
    """Return one image per position in a Micro-Manager file's index map."""
    ome_images = {} if ome is None else dict(enumerate(ome.findall("{*}Image")))
    with _open_tiff(path) as file:
        images = []
        for position, series in _tiff_sets.build_indexed_series(path, file).items():
            image = _build_image(path, file, series, ome_images.get(position))
            images.append(image.add_notice(_tiff_sets.describe_missing_planes(series)))
        # An acquisition that crashed has an empty index map.
        return images or _read_single_file(path, file, ome)


def _read_series(path: Path, file: tifffile.TiffFile, ome: Element | None) -> list[Image]:
    """Return the images in `file.series`, except associated and reduced-resolution images."""
    ome_images: list[Any] = [] if ome is None else ome.findall("{*}Image")
    check_plane_count(path, file, ome_images)
    if file.series[0].kind != "ome" or not ome_images:
        ome_images = [None] * len(file.series)
    if len(file.series) != len(ome_images):
        raise make_incomplete_set_error(path, "images")
    well_names = {} if ome is None else read_well_names(ome)
    images = []
    for series, ome_image in zip(file.series, ome_images, strict=True):
        if series is file.series[0] or not _is_associated_image(series):
            image = _build_image(path, file, series, ome_image)
            if ome_image is not None and (well_name := well_names.get(ome_image.get("ID"))):
                image = replace(image, name=well_name, is_well=True)
            images += _split_positions(image, series)
    if ome is None:
        metadata_json = (file.imagej_metadata or {}).get(METADATA_KEY)
    else:
        metadata_json = ome.findtext(f".//{{*}}M[@K='{METADATA_KEY}']")
    if metadata_json is None:
        return images
    return [
        merge_embedded_metadata(image, metadata_json, _get_format_capabilities(image, ome))
        for image in images
    ]


def _is_associated_image(series: tifffile.TiffPageSeries) -> bool:
    return series.name in ASSOCIATED_IMAGE_NAMES or series.keyframe.is_reduced


def _get_format_capabilities(image: Image, ome: Element | None) -> FormatCapabilities:
    """Return what the ImageJ or OME metadata expresses in a file that napari-gmm wrote."""
    origin_axes = "".join(
        code
        for code in SPACE_AXES
        if code in image.calibration.spacing
        and (ome is None or ome.find(f".//{{*}}Plane[@Position{code}]") is not None)
    )
    # With modulo axes, which are read as unknown, the I axes take their letters in any order.
    axis_codes = image.axes if UNKNOWN_AXIS in image.axes else TIFF_CAPABILITIES.image_axis_codes
    return replace(TIFF_CAPABILITIES, image_axis_codes=axis_codes, origin_axes=origin_axes)


def _is_appended_stack(file: tifffile.TiffFile) -> bool:
    """Return whether all series are equal single pages, as `imwrite(append=True)` creates."""
    layouts = {(series.kind, len(series), series.shape, series.dtype) for series in file.series}
    return len(file.series) > 1 and len(layouts) == 1 and layouts.pop()[:2] == ("shaped", 1)


def _build_image(
    path: Path,
    file: tifffile.TiffFile,
    series: tifffile.TiffPageSeries,
    ome_image: Element | None,
) -> Image:
    parts = validate_series_files(path, series)
    levels: list[FileArray] = [
        ContiguousTiffPixels(path, level)
        if level.dataoffset is not None and not parts
        else PagedTiffPixels(path, level)
        for level in series.levels
    ]
    axes = _get_axes(file, series)
    builder = collect_calibration(file, series, ome_image)
    is_stack_member = builder.spacing.keys() - set(axes) and UNKNOWN_AXIS not in axes
    image = Image(
        levels[0],
        axes,
        path,
        builder.build_calibration(axes),
        levels=tuple(levels[1:]),
        parts=parts,
        name=get_position_name(ome_image),
        notice=builder.notice,
        channel_names=read_channel_names(file, series, ome_image),
        timestamps=builder.timestamps,
        stack_calibration=builder.build_calibration("TZYX") if is_stack_member else None,
    )
    image = interpret_samples(image, file, series.keyframe)
    orientation = series.keyframe.tags.valueof(ORIENTATION_TAG, 1)
    if orientation != 1 and (file.is_imagej or file.is_ome):
        return image.add_notice("As in ImageJ, the file's orientation tag was not applied.")
    return apply_orientation(image, orientation)


def _get_axes(file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> str:
    axes = series.axes
    metadata = file.imagej_metadata if series.kind == "imagej" else None
    # ImageJ stores the planes of every plain stack as Z slices, even those of a time series.
    if metadata and axes in ("ZYX", "ZYXS") and not {"hyperstack", "spacing"} & metadata.keys():
        axes = axes.replace("Z", UNKNOWN_AXIS)
    return "".join(code if code in SUPPORTED_TIFFFILE_AXES else UNKNOWN_AXIS for code in axes)


def _split_positions(image: Image, series: tifffile.TiffPageSeries) -> list[Image]:
    """Return one image per index of the leading position axes of an LSM series."""
    axis_count = len(series.axes) - len(series.axes.lstrip(LSM_POSITION_AXES))
    if series.kind != "lsm" or not axis_count:
        return [image]
    axis_order = range(axis_count, image.data.ndim)
    return [
        replace(
            image,
            data=RearrangedArray(image.data, axis_order, dict(enumerate(index))),
            axes=image.axes[axis_count:],
            indices=None,
        )
        for index in np.ndindex(series.shape[:axis_count])
    ]
