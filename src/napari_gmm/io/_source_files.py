"""Finds the files that an array is read from, so that a save never replaces its input.

The search is incomplete, since an array can read its files in arbitrary code. Files that this
package did not write are therefore protected independently, in `_destination.py`.
"""

import os
from pathlib import Path

from napari_gmm._utils.array_origin import list_pixel_sources
from napari_gmm.io._image import Image
from napari_gmm.io._lazy_arrays import FileArray, LazyArray, StackedArray


def find_source_files(source: object) -> list[Path]:
    """Return the files and stores of a path, an `Image`, an array, or a list of those."""
    paths: list[Path] = []
    pending = [source]
    visited: dict[int, object] = {}  # references each object, so that its id is not reused
    while pending:
        item = pending.pop()
        if isinstance(item, str | os.PathLike):
            # `Path.expanduser` raises for a name such as "~scan.tif".
            paths.append(Path(os.path.expanduser(item)))  # noqa: PTH111
        elif item is not None and id(item) not in visited:
            visited[id(item)] = item
            pending.extend(_list_direct_sources(item))
    return list(dict.fromkeys(paths))


def _list_direct_sources(item: object) -> list[object]:
    """Return the paths and objects that `item` reads its pixels from."""
    if isinstance(item, list | tuple):
        return list(item)
    if isinstance(item, Image):
        return [item.path, *item.parts]
    if isinstance(item, FileArray):
        return [item.path, *item.signatures]
    if isinstance(item, StackedArray):
        return item.arrays
    if isinstance(item, LazyArray):
        return [value for value in vars(item).values() if hasattr(value, "shape")]
    return list_pixel_sources(item)
