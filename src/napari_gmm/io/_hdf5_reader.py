"""Reads HDF5. Each numeric dataset with 2 or more axes is an image."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyfive

from napari_gmm._errors import InputError
from napari_gmm._utils.axis_codes import SPACE_AXES, UNKNOWN_AXIS, select_axes
from napari_gmm.io._calibration import Calibration
from napari_gmm.io._handle_pool import acquire_handle
from napari_gmm.io._image import Image
from napari_gmm.io._lazy_arrays import FileArray, Region
from napari_gmm.io._zarr_metadata import get_axis_codes

MAX_GROUP_DEPTH = 16  # links can form a cycle


def read_images(path: Path) -> list[Image]:
    """Return the datasets in the order of their paths, with lazily read pixels."""
    with report_unsupported_features(path), pyfive.File(str(path)) as file:
        return [_build_image(path, dataset) for dataset in _iterate_datasets(file)]


@contextmanager
def report_unsupported_features(path: Path) -> Iterator[None]:
    """Translate the exceptions that pyfive raises for valid files that it cannot parse."""
    try:
        yield
    except (AssertionError, NotImplementedError) as error:
        raise InputError(
            f"{path.name} is damaged, or uses an HDF5 feature that pyfive cannot read, such as an "
            f'external link or libver="latest" ({error!r}). Write it with the default HDF5 '
            "options, or export it as OME-TIFF."
        ) from error


def decode_attribute(value: Any) -> str:
    """Return the text of an attribute, which may be a string, bytes or an array of characters."""
    if isinstance(value, np.ndarray):
        value = b"".join(item.encode() if isinstance(item, str) else item for item in value.flat)
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _iterate_datasets(group: Any, depth: int = 0) -> Iterator[Any]:
    for name in sorted(group):
        node = group.get(name)  # None for a dangling link
        if isinstance(node, pyfive.Group) and depth < MAX_GROUP_DEPTH:
            yield from _iterate_datasets(node, depth + 1)
        elif isinstance(node, pyfive.Dataset) and _is_image(node):
            yield node


def _is_image(dataset: Any) -> bool:
    shape = dataset.shape or ()
    return len(shape) > 1 and 0 not in shape and np.dtype(dataset.dtype).kind in "biuf"


def _build_image(path: Path, dataset: Any) -> Image:
    axes = _get_axes(dataset)
    # The attribute of Fiji's HDF5 plugin and of ilastik, in the order Z, Y, X.
    sizes = np.ravel(dataset.attrs.get("element_size_um", ()))
    steps = {
        code: (float(str(size)), "um")
        for code, size in zip(reversed(SPACE_AXES), sizes[::-1], strict=False)
        if code in axes
    }
    return Image(
        Hdf5Pixels(path, dataset),
        axes,
        path,
        Calibration.from_axes(steps),
        name=dataset.name.strip("/"),
    )


def _get_axes(dataset: Any) -> str:
    """Return the axes from ilastik's tags, dimension labels or an `axes` attribute."""
    attributes = dataset.attrs
    names: list[str] = []
    if "axistags" in attributes:
        names = [tag["key"] for tag in json.loads(decode_attribute(attributes["axistags"]))["axes"]]
    elif "DIMENSION_LABELS" in attributes:
        names = list(map(decode_attribute, attributes["DIMENSION_LABELS"]))
    elif isinstance(attributes.get("axes"), str | bytes):
        names = list(decode_attribute(attributes["axes"]))
    if len(names) == dataset.ndim and len(select_axes(axes := get_axis_codes(names), "YX")) == 2:
        return axes
    if dataset.ndim == np.size(attributes.get("element_size_um")) == len(SPACE_AXES):
        return SPACE_AXES
    return UNKNOWN_AXIS * (dataset.ndim - 2) + "YX"


class Hdf5Handle:
    """An open file that parses each group once. pyfive parses all its links on every lookup."""

    def __init__(self, path: Path) -> None:
        self._file = pyfive.File(str(path))
        self.get_node = cache(self._open_node)

    def _open_node(self, node_path: str) -> Any:
        parent_path, _, name = node_path.strip("/").rpartition("/")
        return (self.get_node(parent_path) if parent_path else self._file)[name]

    def close(self) -> None:
        self.get_node.cache_clear()
        self._file.close()


class Hdf5Pixels(FileArray):
    def __init__(self, path: Path, dataset: Any) -> None:
        super().__init__(path, dataset.shape, dataset.dtype)
        self._dataset_path = dataset.name
        self.chunks = dataset.chunks

    def decode(self, region: Region) -> np.ndarray:
        with acquire_handle(Hdf5Handle, self.path, self.signatures[self.path]) as handle:
            return np.array(handle.get_node(self._dataset_path)[region], self.dtype)
