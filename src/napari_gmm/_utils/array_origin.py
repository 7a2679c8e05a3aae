"""Traces the arrays, stores and paths that the array types of other libraries wrap."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

# dask's data nodes, xarray's variables and indexing adapters, and its Zarr backend.
_WRAPPER_ATTRIBUTES = ("variable", "_data", "value", "array", "_array")
_WRAPPER_PACKAGES = ("dask", "xarray")
# The attributes that lead from a package's array proxy or store to the path of its file.
_FILE_ATTRIBUTES_BY_PACKAGE = {
    "nibabel": ("file_like",),
    "tifffile": ("_data", "parent", "filehandle", "path"),
    "zarr": ("root", "path"),
}


def find_wrapped_arrays(array: Any) -> Iterator[Any]:
    """Yield the innermost objects that `array` reads from, or `array` itself if it wraps none."""
    if isinstance(array, np.ndarray) or not _is_wrapper(array):
        yield array
        return
    for inner_object in _list_inner_objects(array):
        yield from find_wrapped_arrays(inner_object)


def list_pixel_sources(array: Any) -> list[Any]:
    """Return the paths, or the objects closer to them, that `array` reads. Items may be None."""
    if isinstance(array, np.ndarray):
        return [array.filename if isinstance(array, np.memmap) else array.base]
    if _is_wrapper(array):
        return _list_inner_objects(array)
    package_name = type(array).__module__.partition(".")[0]
    if package_name == "zarr" and hasattr(array, "store"):
        return [get_zarr_directory(array) or array.store]
    attribute_names = _FILE_ATTRIBUTES_BY_PACKAGE.get(package_name, ())
    return [getattr(array, name, None) for name in attribute_names]


def get_zarr_directory(array: Any) -> Path | None:
    """Return the directory of a Zarr array in a local store, and None for any other object."""
    store: Any = getattr(array, "store", None)
    if hasattr(store, "fs"):  # fsspec, through which dask opens a path
        protocol = store.fs.protocol
        protocols = (protocol,) if isinstance(protocol, str) else protocol
        return Path(store.path, array.path) if "file" in protocols else None
    root = getattr(store, "root", None)
    return Path(root, array.path) if isinstance(root, Path) else None


def _is_wrapper(array: object) -> bool:
    return type(array).__module__.startswith(_WRAPPER_PACKAGES)


def _list_inner_objects(wrapper: Any) -> list[Any]:
    """Return the objects that a dask or xarray object wraps directly."""
    if type(wrapper).__name__ != "Array":
        for name in _WRAPPER_ATTRIBUTES:
            if hasattr(wrapper, name):
                return [getattr(wrapper, name)]
        return []
    if hasattr(wrapper, "expr"):  # with dask's array.query-planning
        return [
            operand
            for node in wrapper.expr.walk()
            for operand in node.operands
            if hasattr(operand, "shape") and not hasattr(operand, "operands")
        ]
    layers = wrapper.dask.layers
    return [layer[name] for name, layer in layers.items() if name.startswith("original-")]
