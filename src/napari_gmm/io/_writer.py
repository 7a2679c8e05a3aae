"""Saves results and arrays, in the format that the suffix of the path selects."""

import math
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from functools import cache, partial
from os import PathLike
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from napari_gmm._errors import Cancelled, InputError
from napari_gmm._execution.scheduler import ProgressCallback
from napari_gmm._inputs.validation import convert_to_array
from napari_gmm._utils.axis_codes import remove_axes
from napari_gmm.io._array_spec import ArraySpec, choose_block_shape, iterate_regions
from napari_gmm.io._calibration import Calibration
from napari_gmm.io._destination import check_destination, check_outside_inputs, get_output_format
from napari_gmm.io._formats import split_suffix
from napari_gmm.io._source_files import find_source_files
from napari_gmm.io._staged_output import OutputFileSpec, StagedOutput, stage_output
from napari_gmm.io._staging import report_write_errors
lazy from napari_gmm._execution.block_source import BlockSource, CalibratedSource

# No output has this name, so `save_array` never reuses the staged arrays of a result.
_ARRAY_OUTPUT_NAME = "array"
_STORAGE_DTYPES = {"bool": "uint8", "float16": "float32", "int64": "int32", "uint64": "uint32"}


def save_result(
    result: BlockSource,
    path: str | PathLike[str],
    outputs: Iterable[str] = ("labels",),
    *,
    calibration: Calibration | None = None,
    overwrite: bool = False,
    replace_confirmed: bool = False,
    inputs: Iterable[Any] = (),
    progress: ProgressCallback | None = None,
    cancel: Event | None = None,
) -> list[Path]:
    """Write outputs of a result in one pass over the image. This implements `Result.save`.

    No file appears until all are complete. After an interruption, the same call keeps the blocks
    whose pixels and settings are unchanged.

    Parameters
    ----------
    result : Result
        The result. The files of its image, mask, scribbles and flat field are never replaced.
    path : path-like
        The file of the first output. The others are written to the same directory: for
        "a_labels.ome.zarr" or "a.ome.zarr", the bias field goes to "a_bias.ome.zarr".
    outputs : iterable of str, default ("labels",)
        Names from `Result.outputs`.
    calibration : Calibration, optional
        The default is that of the input file, with the spacing of the run.
    overwrite, replace_confirmed, inputs, progress, cancel
        As for `save_array`. `replace_confirmed` applies only to `path`.

    Returns
    -------
    list of Path
        One path for each output.
    """
    names = [outputs] if isinstance(outputs, str) else list(dict.fromkeys(outputs))
    if not names:
        raise InputError(
            f"outputs is empty, so there is no output to save. Choose from "
            f"{', '.join(result.outputs)}."
        )
    layouts = {name: result.layout(name) for name in names}
    calibration = calibration or get_result_calibration(result)
    file_specs = {}
    for name, output_path in zip(names, build_output_paths(path, names), strict=True):
        layout = layouts[name]
        array_spec = ArraySpec.from_axes(name, layout.axes, layout.shape, layout.dtype, calibration)
        file_specs[name] = OutputFileSpec(output_path, array_spec, layout.chunks)
    sources = [result.source, result.image, *result.auxiliary_inputs, *_list_inputs(inputs)]
    with _open_staged_output(file_specs, overwrite, replace_confirmed, sources) as staged_output:
        staged_output.write_result(result, layouts, progress, cancel)
        staged_output.publish_files(
            cache(lambda: result.model.to_json()), partial(_report_progress, progress, cancel)
        )
    return [spec.path for spec in file_specs.values()]


def save_array(
    data: Any,
    path: str | PathLike[str],
    axes: str,
    *,
    output: str = "labels",
    calibration: Calibration | None = None,
    overwrite: bool = False,
    replace_confirmed: bool = False,
    inputs: Iterable[Any] = (),
    progress: ProgressCallback | None = None,
    cancel: Event | None = None,
) -> Path:
    """Write an array, such as edited labels, to OME-Zarr, TIFF or NIfTI, block by block.

    The file appears only when it is complete.

    Parameters
    ----------
    data : array-like of any shape
        A NumPy, dask, Zarr or xarray array. bool is stored as uint8, float16 as float32, and
        64-bit integers as 32-bit integers.
    path : path-like
        The output file. Its suffix selects the format: .ome.tif, .tif, .ome.zarr, .nii or .nii.gz.
    axes : str
        One code for each axis of `data`: T (time), I (unrelated images), C (channels), S (RGB
        samples), Z, Y or X. Only I may repeat.
    output : str, default "labels"
        The name of the contents, which is embedded in the file. "labels" and "instances" open in
        napari as labels.
    calibration : Calibration, optional
        The spacing, origin and units to store.
    overwrite : bool, default False
        Whether to replace a file that napari-gmm saved for the same `output`.
    replace_confirmed : bool, default False
        Whether to replace the file at `path` regardless of what wrote it. It is for programs whose
        user has confirmed that in a dialog.
    inputs : iterable of path-like, Image or array-like, optional
        Inputs whose files must never be replaced, in addition to those of `data`.
    progress : callable, optional
        Called as ``progress(done, total)`` on this thread.
    cancel : threading.Event, optional
        Setting it raises `Cancelled` within one block.

    Returns
    -------
    Path
        The path of the file.

    Raises
    ------
    InputError
        If `axes` does not match `data` or the format, if an integer needs more than 32 bits, or if
        `path` may not be replaced or cannot be written.
    ResourceError
        If the disk is full or memory runs out.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_gmm as gmm
    >>> from napari_gmm.io import save_array
    >>> calibration = gmm.Calibration(spacing={"Y": 0.5, "X": 0.5}, unit="um")
    >>> labels = np.eye(8, dtype=np.uint8)
    >>> path = save_array(labels, "edited.ome.tif", "YX", calibration=calibration)
    >>> image = gmm.read(path)
    >>> image.axes, image.spacing, image.output
    ('YX', (0.5, 0.5), 'labels')
    """
    sources = [data, *_list_inputs(inputs)]
    data = convert_to_array(data, "array")
    if 0 in data.shape:
        raise InputError(f"The array is empty: data has shape {data.shape}. Pass one with pixels.")
    dtype = _get_storage_dtype(data.dtype)
    array_spec = ArraySpec.from_axes(
        output, axes.upper(), data.shape, dtype, calibration or Calibration()
    )
    _check_axes(axes, array_spec)
    block_shape = choose_block_shape(data, array_spec.axes)
    file_spec = OutputFileSpec(Path(path).expanduser(), array_spec, block_shape)
    file_specs = {_ARRAY_OUTPUT_NAME: file_spec}
    regions = list(iterate_regions(array_spec.shape, block_shape))
    with _open_staged_output(file_specs, overwrite, replace_confirmed, sources) as staged_output:
        for done_count, region in enumerate(regions, 1):
            values = _convert_to_storage_dtype(data[region], dtype)
            staged_output.write_region(_ARRAY_OUTPUT_NAME, region, values)
            _report_progress(progress, cancel, done_count, len(regions))
        staged_output.publish_files(lambda: None, partial(_report_progress, progress, cancel))
    return file_spec.path


def get_result_calibration(result: BlockSource) -> Calibration:
    """Return the calibration of the input file, if any, with the spacing that the run used."""
    calibration = get_source_calibration(result)
    if result.settings.spacing is None or (calibration.unit and has_file_spacing(result)):
        return calibration
    return calibration.convert_unit(result.settings.unit).with_spacing(result.axes.spacing)


def get_source_calibration(result: CalibratedSource) -> Calibration:
    """Return the calibration of the input file, or an empty one if the input is an array."""
    calibration = getattr(result.source, "calibration", None)
    return calibration if isinstance(calibration, Calibration) else Calibration()


def has_file_spacing(result: CalibratedSource) -> bool:
    """Return whether the run used the file's spacing, at most converted to `settings.unit`."""
    file_spacing = get_source_calibration(result).convert_unit(result.settings.unit).spacing
    return all(
        math.isclose(step, file_spacing.get(axis, 0), rel_tol=1e-9)
        for axis, step in result.axes.spacing.items()
    )


def build_output_paths(path: str | PathLike[str], names: list[str]) -> list[Path]:
    """Return `path` for the first of the outputs `names`, and a sibling path for each other one."""
    path = Path(path).expanduser()
    stem, suffix = split_suffix(path)
    stem = stem.removesuffix(f"_{names[0]}")
    return [path, *(path.with_name(f"{stem}_{name}{suffix}") for name in names[1:])]


def _list_inputs(inputs: Iterable[Any]) -> list[Any]:
    """Return `inputs` as a list. A single path or array is one input, and is not iterated."""
    is_single_input = isinstance(inputs, str) or hasattr(inputs, "shape")
    return [inputs] if is_single_input or not isinstance(inputs, Iterable) else list(inputs)


def _check_axes(requested_axes: str, array_spec: ArraySpec) -> None:
    axes = array_spec.axes
    has_duplicates = any(axes.count(axis) > 1 for axis in "TCZYX")
    if len(axes) != len(array_spec.shape) or has_duplicates or remove_axes(axes, "TICZYX"):
        raise InputError(
            f"The axes {requested_axes!r} do not fit an array of shape {array_spec.shape}. Give "
            f"axes {len(array_spec.shape)} letters from T, I, C, Z, Y, X; only I may repeat."
        )


def _open_staged_output(
    file_specs: Mapping[str, OutputFileSpec],
    overwrite: bool,
    replace_confirmed: bool,
    inputs: list[Any],
) -> AbstractContextManager[StagedOutput]:
    first_path = next(iter(file_specs.values())).path
    input_paths = find_source_files(inputs)
    with report_write_errors(first_path):  # before the staging directory is created beside it
        check_outside_inputs(first_path, input_paths)

    def check_destinations() -> None:
        for spec in file_specs.values():
            is_confirmed = replace_confirmed and spec.path == first_path
            output = spec.array_spec.output
            check_destination(spec.path, output, overwrite, is_confirmed, input_paths)

    return stage_output(get_output_format(first_path), file_specs, check_destinations)


def _get_storage_dtype(dtype: DTypeLike) -> np.dtype:
    """Return the closest dtype that every format supports, in native byte order."""
    native_dtype = np.dtype(dtype).newbyteorder("=")
    return np.dtype(_STORAGE_DTYPES.get(native_dtype.name, native_dtype))


def _convert_to_storage_dtype(block: ArrayLike, dtype: np.dtype) -> np.ndarray:
    values = np.asarray(block)
    converted = values.astype(dtype, copy=False)
    if values.dtype.itemsize > dtype.itemsize and not np.array_equal(values, converted):
        raise InputError(
            f"The array has integers beyond 32 bits: {values[values != converted][0]} is outside "
            f"the range of {dtype}. Renumber them, or convert data to floats."
        )
    return converted


def _report_progress(
    progress: ProgressCallback | None,
    cancel: Event | None,
    done_count: int = 1,
    total_count: int = 1,
) -> None:
    """Raise `Cancelled` if `cancel` is set, and otherwise call `progress`."""
    if cancel is not None and cancel.is_set():
        raise Cancelled
    if progress is not None:
        progress(done_count, total_count)
