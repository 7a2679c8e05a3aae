"""Decides whether an output may be written to a path."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from napari_gmm._errors import InputError
from napari_gmm._utils.filesystem import is_system_file
from napari_gmm.io import _staging
from napari_gmm.io._embedded_metadata import METADATA_KEY
from napari_gmm.io._formats import SUFFIXES, split_suffix
from napari_gmm.io._reader import read_all
from napari_gmm.io._source_files import find_source_files

_STORE_FILES = ("zarr.json", "model.json")  # the entries of a saved store, besides its levels


def get_output_format(path: Path) -> str:
    """Return the format that the suffix of `path` selects."""
    _, suffix = split_suffix(path)
    for output_format in ("tiff", "nifti", "zarr"):
        if suffix in SUFFIXES[output_format]:
            return output_format
    raise InputError(
        f"The suffix of path={path.name!r} does not say which format to write. End it in "
        ".ome.tif, .ome.zarr, .nii or .nii.gz."
    )


def check_destination(
    path: str | PathLike[str],
    output: str,
    overwrite: bool = False,
    replace_confirmed: bool = False,
    inputs: Iterable[Any] = (),
) -> None:
    """Raise `InputError` unless `output` may be written to `path`.

    `overwrite` permits replacing an earlier save of the same output, and `replace_confirmed` any
    file or store. Neither permits changing `inputs`, which are paths, images or arrays.
    """
    path = Path(path).expanduser()
    get_output_format(path)
    with _staging.report_write_errors(path):
        check_outside_inputs(path, inputs)
        _staging.check_overwrite_allowed(path, overwrite or replace_confirmed)
        if os.path.lexists(path) and not replace_confirmed and not _is_empty(path):
            _check_saved_output(path, output)


def check_outside_inputs(path: Path, inputs: Iterable[Any]) -> None:
    """Raise `InputError` if `path` is, contains or lies inside a file or store of `inputs`."""
    for input_path in find_source_files(list(inputs)):
        if _staging.has_path_overlap(path, input_path):
            raise InputError(
                f"{path} would replace or change the input {input_path}. Choose another path."
            )


def _list_entry_names(directory: Path) -> list[str]:
    return sorted(child.name for child in directory.iterdir() if not is_system_file(child.name))


def _is_empty(path: Path) -> bool:
    if path.is_dir():
        return not _list_entry_names(path)
    return path.is_file() and not path.stat().st_size


def _read_saved_output(path: Path) -> str | None:
    """Return the output name in the embedded metadata of `path`, or None if it has none."""
    with suppress(ValueError, KeyError, TypeError, FileNotFoundError):  # includes InputError
        if path.is_dir():  # `Image.output` is "labels" for other programs' label stores too
            attributes = json.loads((path / "zarr.json").read_bytes())["attributes"]
            return attributes[METADATA_KEY]["output"]
        if path.is_file():
            return read_all(path)[0].output
    return None


def _check_saved_output(path: Path, expected_output: str) -> None:
    actual_output = _read_saved_output(path)
    entry_names = _list_entry_names(path) if path.is_dir() else []
    added_names = [name for name in entry_names if not (name.isdecimal() or name in _STORE_FILES)]
    if actual_output is None:
        reason = "napari-gmm did not write it, and it may be the input"
    elif actual_output != expected_output:
        reason = f"it holds the output '{actual_output}', not '{expected_output}'"
    elif added_names:
        reason = f"'{added_names[0]}' was added to it after it was saved"
    else:
        return
    raise InputError(
        f"{path} already exists and is not replaced: {reason}. Choose another path, or remove it."
    )
