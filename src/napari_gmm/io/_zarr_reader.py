"""Reads OME-Zarr up to 0.6, plates included, and plain Zarr arrays, from a directory or a ZIP."""

import json
import math
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from threading import Lock
from typing import Any
from zipfile import ZipFile

import numpy as np
import zarr
from zarr.errors import ContainsArrayError, NodeNotFoundError
from zarr.storage import ZipStore

from napari_gmm._errors import InputError
from napari_gmm._inputs.validation import check_chunk_count
from napari_gmm._utils.axis_codes import SPACE_AXES, UNKNOWN_AXIS
from napari_gmm.io._embedded_metadata import (
    METADATA_KEY,
    FormatCapabilities,
    merge_embedded_metadata,
)
from napari_gmm.io._formats import ZARR_METADATA_FILES, is_zarr_store
from napari_gmm.io._image import Image
from napari_gmm.io._zarr_metadata import (
    build_calibrations,
    check_version,
    get_axis_codes,
    read_channel_names,
    read_geometry,
)
from napari_gmm.io._zarr_pixels import ZarrPixels
from napari_gmm.io._zarr_xarray import get_dimension_names, read_coordinate, read_timestamps

type ZarrNode = zarr.Array | zarr.Group

ZARR_CAPABILITIES = FormatCapabilities(origin_axes="TZYX", signed_axes="TZYX")
_CONFIG_LOCK = Lock()  # zarr's configuration is global


def read_images(path: Path) -> list[Image]:
    """Return every image in the store at `path`, with lazily read pixels."""
    with (
        _CONFIG_LOCK,
        zarr.config.set({"array.rectilinear_chunks": True}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Object at .* is not recognized")  # such as .DS_Store
        return _ZarrStoreReader(path).read_images()


class _ZarrStoreReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._opened_ns = time.time_ns()
        self._directory = path.resolve() if path.is_dir() else None

    def read_images(self) -> list[Image]:
        if self._directory is None:
            root = _open_node(ZipStore(self._path.resolve(), mode="r"), _find_zip_root(self._path))
        else:
            root = _open_node(self._directory)
        if isinstance(root, zarr.Array):
            return [self._read_array(root, self._open_parent())]
        if images := list(self._read_group(root)):
            return images
        variables = [
            array for _, array in root.arrays() if array.ndim > 1 and get_dimension_names(array)
        ]
        if len(variables) != 1:
            raise InputError(
                f"{self._path.name} holds no OME-Zarr image, and {len(variables)} arrays with 2 or "
                "more named dimensions; expected 1. Choose an array inside it."
            )
        return [self._read_array(variables[0], root)]

    def _open_parent(self) -> ZarrNode | None:
        """Return the parent group of the opened array, which may hold its coordinates."""
        if self._directory is None:
            return None
        parent = self._directory.parent
        return _open_node(parent) if is_zarr_store(parent) else None

    def _read_group(self, group: zarr.Group, is_in_plate: bool = False) -> Iterator[Image]:
        ome = _get_ome_metadata(group)
        if "multiscales" in ome:
            yield self._read_multiscale(group)
            return
        children = sorted(group.groups(), key=lambda child: (len(child[0]), child[0]))
        is_well = is_in_plate and any(
            "multiscales" in _get_ome_metadata(child) for _, child in children
        )
        for name, child in children:
            for image in self._read_group(child, is_in_plate or "plate" in ome):
                field_suffix = f"_field{name}" if len(children) > 1 else ""
                if is_well:
                    image = replace(image, name=_get_well_name(group) + field_suffix, is_well=True)
                yield image

    def _open_pixels(self, array: zarr.Array) -> ZarrPixels:
        directory = None if self._directory is None else self._directory / array.path
        return ZarrPixels(self._path, array, directory, self._opened_ns)

    def _open_full_resolution(self, array: zarr.Array, is_result: bool = False) -> ZarrPixels:
        pixels = self._open_pixels(array)
        if not is_result:  # labels with few objects have almost only empty chunks
            pixels.check_stored_fraction()
        check_chunk_count(f"image {self._path.name}", pixels.shape, pixels.chunks)
        return pixels

    def _read_array(self, array: zarr.Array, parent: ZarrNode | None) -> Image:
        pixels = self._open_full_resolution(array)
        names = get_dimension_names(array)
        if names is None:
            return Image(pixels, (UNKNOWN_AXIS * array.ndim + "YX")[-array.ndim :], self._path)
        axes = get_axis_codes(names)
        scale = np.full(array.ndim, math.nan)
        origin = np.zeros(array.ndim)
        units: list[str | None] = [None] * array.ndim
        notice = ""
        channel_names: tuple[str, ...] = ()
        timestamps: tuple[float, ...] = ()
        for index, (name, size) in enumerate(zip(names, array.shape, strict=True)):
            coordinate = _find_coordinate(parent, name, size)
            if coordinate is None:
                continue
            if axes[index] == "C" and coordinate.dtype.kind in "UTO":
                channel_names = tuple(map(str, np.asarray(coordinate[:])))
            if coordinate.dtype.kind not in "iuf":
                continue
            scale[index], origin[index], units[index] = read_coordinate(coordinate)
            if math.isnan(scale[index]) and axes[index] in SPACE_AXES:
                notice = f"Its {name} coordinates are not evenly spaced, and give no pixel size."
            if math.isnan(scale[index]) and axes[index] == "T":
                timestamps = read_timestamps(coordinate)
        (calibration,) = build_calibrations(axes, array.shape, units, [(scale, origin)])
        return Image(
            pixels,
            axes,
            self._path,
            calibration,
            notice=notice,
            channel_names=channel_names,
            timestamps=timestamps,
        )

    def _read_multiscale(self, group: zarr.Group) -> Image:
        ome = _get_ome_metadata(group)
        check_version(self._path, ome)
        multiscale = ome["multiscales"][0]
        arrays: list[Any] = [group[level["path"]] for level in multiscale["datasets"]]
        pixels = self._open_full_resolution(arrays[0], is_result=METADATA_KEY in group.attrs)
        axes, calibrations = read_geometry(self._path, multiscale, pixels.shape)
        image = Image(
            pixels,
            axes,
            self._path,
            calibrations[0],
            levels=tuple(map(self._open_pixels, arrays[1:])),
            level_calibrations=tuple(calibrations[1:]),
            output="labels" if "image-label" in ome else None,
            name=str(multiscale.get("name") or "").strip("/") or None,
            channel_names=read_channel_names(ome),
        )
        return merge_embedded_metadata(
            image, json.dumps(group.attrs.get(METADATA_KEY)), ZARR_CAPABILITIES
        )


def _open_node(store: Path | ZipStore, path: str = "") -> ZarrNode:
    try:
        # Consolidated metadata is a copy, which programs that edit a store leave out of date.
        return zarr.open_group(store, mode="r", path=path, use_consolidated=False)
    except NodeNotFoundError, ContainsArrayError:
        return zarr.open_array(store, mode="r", path=path)


def _find_zip_root(path: Path) -> str:
    """Return the prefix of the store in a ZIP file: zipping a directory adds its name."""
    with ZipFile(path) as archive:
        entries = map(PurePosixPath, archive.namelist())
        node_paths = [entry.parent.parts for entry in entries if entry.name in ZARR_METADATA_FILES]
    root_parts = min(node_paths, key=len, default=())
    return "/".join(root_parts)


def _get_ome_metadata(group: zarr.Group) -> dict[str, Any]:
    attributes: dict[str, Any] = group.attrs.asdict()
    return attributes.get("ome", attributes)


def _get_well_name(well: zarr.Group) -> str:
    row, _, column = "/".join(well.path.split("/")[-2:]).rpartition("/")
    return f"{row}_{column}" if row[-1:].isdigit() else row + column


def _find_coordinate(group: ZarrNode | None, name: str | None, size: int) -> zarr.Array | None:
    """Return the coordinate array of a dimension longer than 1, if `group` has one."""
    array = group.get(name) if isinstance(group, zarr.Group) and name and size > 1 else None
    if isinstance(array, zarr.Array) and array.shape == (size,):
        return array
    return None
