"""Reads Zeiss CZI. Each scene is an image, with its mosaic tiles composited."""

from collections import defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import czifile
import numpy as np

from napari_gmm._utils.axis_codes import SPACE_AXES
from napari_gmm._utils.units import TIME_UNITS, convert_value
from napari_gmm.io._calibration_builder import CalibrationBuilder
from napari_gmm.io._image import Image
from napari_gmm.io._lazy_arrays import Region, get_region_shape
from napari_gmm.io._plane_pixels import PlanePixels, build_image

PLANE_DIMENSIONS = ("Y", "X", "S")
OLE_EPOCH = np.datetime64("1899-12-30")


def read_images(path: Path) -> list[Image]:
    """Return one image per scene at full resolution, with lazily read pixels."""
    with czifile.CziFile(path, squeeze=False) as file:
        xml = file.xml_element
        scene_elements = [] if xml is None else xml.iterfind(".//Dimensions/S/Scenes/Scene")
        scene_names = {element.get("Index"): element.get("Name") for element in scene_elements}
        return [
            replace(_read_scene(path, file, key), name=scene_names.get(str(key)))
            for key in file.scenes
        ]


def _read_scene(path: Path, file: Any, scene_key: int) -> Image:
    scene = file.scenes[scene_key]
    builder = CalibrationBuilder()
    for code in SPACE_AXES:
        meters = abs(scene.coord_scales.get(code, 0.0))
        builder.add_spacing(code, convert_value(meters, "meter", "micrometer"), "um")
    starts = dict(zip(scene.dims, scene.start, strict=True))
    if (frame_count := scene.sizes.get("T", 1)) > 1:
        times = _read_timestamps(file, scene)[starts["T"] :][:frame_count]
        if len(times) == frame_count:
            builder.add_timestamps(times)
        if not builder.notices:  # uneven timestamps contradict the nominal interval
            builder.add_spacing("T", scene.coord_scales.get("T"), "s")
    channel_names = list(scene.channels)[starts.get("C", 0) :][: scene.sizes.get("C", 1)]
    pixels = CziPixels(path, scene_key, scene)
    image = build_image(path, pixels, pixels.dimensions, builder)
    return replace(image, channel_names=tuple(channel_names))


def _read_timestamps(file: Any, scene: Any) -> list[float]:
    """Return the times in seconds. Some programs store OLE dates instead, which are in days."""
    times = file.timestamps
    if times is None or not len(times):
        return []
    if scene.datetime is not None:
        acquisition_day = (scene.datetime - OLE_EPOCH) / np.timedelta64(1, "D")
        if abs(times[0] - acquisition_day) < 1:
            return np.round((times - times[0]) * TIME_UNITS["day"].size, 3).tolist()
    return times.tolist()


class _CziHandle:
    """An open file with its subblocks indexed by plane. czifile scans them all for each plane."""

    def __init__(self, path: Path) -> None:
        self.file = czifile.CziFile(path, squeeze=False)
        self._planes_by_scene: dict[int, dict[tuple[int, ...], tuple[list[Any], np.ndarray]]] = {}

    def close(self) -> None:
        self.file.close()

    def find_subblocks(
        self, scene_key: int, coordinates: dict[str, int], start: np.ndarray, stop: np.ndarray
    ) -> tuple[Any, ...]:
        """Return the entries of the plane at `coordinates` that overlap a (Y, X) box."""
        if scene_key not in self._planes_by_scene:
            self._planes_by_scene[scene_key] = self._index_planes(scene_key, list(coordinates))
        plane = self._planes_by_scene[scene_key].get(tuple(coordinates.values()))
        if plane is None:
            return ()
        entries, bounds = plane
        overlaps = ((bounds[:, 0] < stop) & (bounds[:, 1] > start)).all(axis=1)
        return tuple(entries[index] for index in np.flatnonzero(overlaps))

    def _index_planes(
        self, scene_key: int, outer_dimensions: list[str]
    ) -> dict[tuple[int, ...], tuple[list[Any], np.ndarray]]:
        entries = defaultdict(list)
        bounds = defaultdict(list)
        for entry in self.file.scenes[scene_key].directory_entries:
            ranges = {
                name: range(start, start + size)
                for name, start, size in zip(entry.dims, entry.start, entry.shape, strict=True)
            }
            rows = ranges["Y"]
            columns = ranges["X"]
            for key in product(*(ranges.get(name, (0,)) for name in outer_dimensions)):
                entries[key].append(entry)
                bounds[key].append(((rows.start, columns.start), (rows.stop, columns.stop)))
        return {key: (entries[key], np.array(bounds[key])) for key in entries}


class CziPixels(PlanePixels):
    """A scene, with Y, X and S last. Pixels that no subblock covers are 0."""

    def __init__(self, path: Path, scene_key: int, scene: Any) -> None:
        self._outer_dimensions = [name for name in scene.dims if name not in PLANE_DIMENSIONS]
        self.dimensions = (*self._outer_dimensions, *PLANE_DIMENSIONS)
        shape = tuple(scene.sizes.get(name, 1) for name in self.dimensions)
        super().__init__(path, shape, scene.dtype, len(self._outer_dimensions))
        self._scene_key = scene_key
        self._starts = dict(zip(scene.dims, scene.start, strict=True))
        self._pixel_type = scene.pixeltype
        tile_shape = tuple(scene.subblock_sizes.get(name, scene.sizes[name]) for name in "YX")
        self.chunks = (1,) * self.outer_ndim + tile_shape + shape[-1:]

    @staticmethod
    def open_file(path: Path) -> Any:
        return _CziHandle(path)

    def read_plane(self, handle: Any, index: tuple[int, ...], region: Region) -> np.ndarray:
        coordinates = {
            name: self._starts[name] + offset
            for name, offset in zip(self._outer_dimensions, index, strict=True)
        }
        height, width, _ = get_region_shape(region)
        top = self._starts["Y"] + region[0].start
        left = self._starts["X"] + region[1].start
        start = np.array((top, left))
        entries = handle.find_subblocks(
            self._scene_key, coordinates, start, np.add(start, (height, width))
        )
        if not entries:
            return np.zeros(get_region_shape(region), self.dtype)
        view = czifile.CziImage(
            handle.file,
            entries,
            squeeze=False,
            roi=(left, top, width, height),
            pixeltype=self._pixel_type,
        )
        key = tuple(
            coordinates[name] - first if name in coordinates else slice(None)
            for name, first in zip(view.dims, view.start, strict=True)
        )
        return view.asarray(maxworkers=1)[key].reshape(height, width, -1)[..., region[2]]
