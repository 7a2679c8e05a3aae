"""Validation of the input arrays. Lazy arrays are validated without being read."""

import mmap
from math import prod
from typing import Any

import numpy as np

from napari_gmm._core.tile import Index
from napari_gmm._errors import InputError
from napari_gmm._inputs.axes import Axes, get_xarray_axis_codes
from napari_gmm._settings import MAX_CLASSES, Settings
from napari_gmm._utils.axis_codes import FRAME_AXES, find_axis_indices

MAX_PIXELS = 2**44
MAX_FRAMES = 10**7
MIN_CHUNK_PIXELS = 64
MAX_TINY_CHUNKS = 4096


def convert_to_array(values: Any, name: str) -> Any:
    """Return a real-valued NumPy array, or a lazy array with `shape`, `dtype` and slicing."""
    if hasattr(values, "coords") and hasattr(values, "variable"):
        # xarray's `data` would load a variable that is still in its file.
        is_file_backed = values.chunks is None and not values.variable._in_memory
        values = values.variable if is_file_backed else values.data
    is_intensity = name.startswith(("image", "flat field", "dark field", "intensity image"))
    fill_value = np.float32("nan") if is_intensity else False
    if isinstance(values, np.ma.MaskedArray):
        values = _fill_masked_values(values, fill_value)
    elif isinstance(getattr(values, "_meta", None), np.ma.MaskedArray):  # of a dask array
        values = values.map_blocks(
            _fill_masked_values, fill_value, meta=_fill_masked_values(values._meta, fill_value)
        )
    if isinstance(values, str | bytes) or hasattr(values, "__fspath__"):
        raise InputError(
            f"The {name} is text or a path ({type(values).__name__}); expected an array. Pass "
            "napari_gmm.read(path)."
        )
    if hasattr(values, "nnz"):
        raise InputError(
            f"The {name} is a sparse matrix ({type(values).__name__}). Pass it as a dense array."
        )
    try:
        is_sliceable = all(
            hasattr(values, attribute) for attribute in ("shape", "dtype", "__getitem__")
        )
        if not is_sliceable or not isinstance(values.dtype, np.dtype) or is_in_memory(values):
            values = np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The {name} is not an array: converting the {type(values).__name__} failed "
            f"({error}). Pass a NumPy array."
        ) from None
    if values.dtype.kind not in "biuf":
        raise InputError(
            f"The {name} has dtype {values.dtype}. Pass an array of real numbers or booleans; "
            "for complex data, take the magnitude."
        )
    if any(size != size for size in values.shape):
        raise InputError(
            f"The {name} has unknown chunk sizes (shape={values.shape}). Call "
            "compute_chunk_sizes() on it."
        )
    return values


def _fill_masked_values(values: np.ma.MaskedArray, fill_value: Any) -> np.ndarray:
    return np.where(np.ma.getmaskarray(values), fill_value, np.ma.getdata(values))


def get_memory_map(array: Any) -> mmap.mmap | None:
    """Return the memory map that `array` is a view of, or None."""
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) else None


def is_in_memory(array: Any) -> bool:
    return isinstance(array, np.ndarray | np.generic) and get_memory_map(array) is None


def check_image(image: Any) -> Any:
    image = convert_to_array(image, "image")
    if not len(image.shape) or 0 in image.shape:
        raise InputError(
            f"The image is empty: its shape is {image.shape}. Pass an array with at least one "
            "axis, and no axis of length 0."
        )
    if prod(image.shape) > MAX_PIXELS:
        raise InputError(
            f"The image has shape {image.shape}, above the limit of {MAX_PIXELS:.1e} pixels. "
            "Segment a part of it."
        )
    return image


def check_chunk_count(name: str, shape: Index, chunks: Index) -> None:
    """Raise InputError if `chunks` is so small that per-chunk overhead would dominate."""
    sizes = list(zip(shape, chunks, strict=True))
    chunk_count = prod(-(-size // max(chunk_size, 1)) for size, chunk_size in sizes)
    has_whole_planes = sum(chunk_size >= size > 1 for size, chunk_size in sizes) > 1
    if chunk_count > MAX_TINY_CHUNKS and prod(chunks) < MIN_CHUNK_PIXELS and not has_whole_planes:
        raise InputError(
            f"The {name} is stored as {chunk_count:,} chunks of shape {tuple(chunks)}; the limit "
            f"for chunks under {MIN_CHUNK_PIXELS} pixels is {MAX_TINY_CHUNKS:,}. Save it with "
            "larger chunks, such as 256 x 256."
        )


def check_frame_count(axes: Axes) -> None:
    if prod(axes.frame_shape) > MAX_FRAMES:
        raise InputError(
            f"axes={axes.axis_codes!r} gives {prod(axes.frame_shape):,} frames, above the limit of "
            f"{MAX_FRAMES:,}. Check the order of the letters, or segment a part of the stack."
        )


def check_mask(mask: Any, axes: Axes) -> Any:
    mask = check_label_shape(mask, "mask", axes)
    if is_in_memory(mask):
        mask = binarize_mask(mask)  # a copy, so painting on the original cannot change the result
        if not mask.any():
            raise InputError(
                f"The mask is empty: all {mask.size:,} values are 0 or NaN. Set the pixels to "
                "segment to a non-zero value, or pass mask=None."
            )
    return mask


def binarize_mask(mask: np.ndarray) -> np.ndarray:
    """Return a bool array that is True where `mask`, of any dtype, is neither 0 nor NaN."""
    return np.asarray(np.abs(mask) > 0 if mask.dtype.kind == "f" else mask.astype(bool))


def check_scribbles(scribbles: Any, axes: Axes, settings: Settings) -> Any:
    """Return lazy scribbles unchanged, and in-memory ones as a uint8 copy (None if all 0)."""
    scribbles = check_label_shape(scribbles, "scribbles array", axes)
    if scribbles.dtype.kind == "f":
        raise InputError(
            f"The scribbles are floats (dtype={scribbles.dtype}). Pass integers: 0 for unmarked "
            "pixels, and one value per class."
        )
    if not is_in_memory(scribbles):
        return scribbles
    is_scribbled = scribbles != 0
    values, ranks = np.unique(scribbles[is_scribbled], return_inverse=True)
    if len(values) > (class_count := get_class_count(settings)):
        raise InputError(
            f"The scribbles have {len(values)} different values, but there are {class_count} "
            "classes. Use one value for each class, or increase classes in local_gmm."
        )
    uint8_scribbles = np.zeros(scribbles.shape, np.uint8)
    fits_uint8 = not len(values) or (values[0] > 0 and values[-1] <= 255)
    uint8_scribbles[is_scribbled] = values[ranks] if fits_uint8 else ranks + 1
    return uint8_scribbles if len(values) else None


def cast_scribbles_to_uint8(values: np.ndarray) -> np.ndarray:
    """Cast a block of scribbles to uint8. Lazy ones cannot be renumbered, so they must fit."""
    if values.dtype != np.uint8 and (values.min() < 0 or values.max() > 255):
        raise InputError(
            "Scribbles that are not in memory must be 0 to 255, but a block has values from "
            f"{values.min()} to {values.max()}. Renumber them."
        )
    return values.astype(np.uint8, copy=False)


def check_camera_field(field: Any, name: str, axes: Axes) -> Any:
    """Return a flat or dark field that broadcasts to the labels or, if per channel, to the image.

    An array with the axes of one frame applies to every frame, wherever T and I are in `axes`.
    """
    array = convert_to_array(field, name)
    if not array.shape and not np.isfinite(array):
        raise InputError(f"The {name} is {array}. Give a finite number, or an image.")
    frame_shape = axes.single_frame_shape
    is_frame = len(array.shape) == len(frame_shape) and _is_broadcastable(array.shape, frame_shape)
    if is_frame and isinstance(field, np.ndarray):
        return np.expand_dims(array, find_axis_indices(axes.axis_codes, FRAME_AXES))
    if is_broadcastable_to_labels(array, axes) or not _is_broadcastable(array.shape, axes.shape):
        array = check_label_shape(field, name, axes)
    return array


def is_broadcastable_to_labels(array: Any, axes: Axes) -> bool:
    return _is_broadcastable(array.shape, axes.label_shape)


def get_class_count(settings: Settings) -> int:
    """Return the number of classes or, while it is still "auto", its upper bound."""
    class_count = getattr(settings, "classes", 2)
    return class_count if isinstance(class_count, int) else MAX_CLASSES


def check_label_shape(values: Any, name: str, axes: Axes) -> Any:
    """Return `values` as an array that broadcasts to the labels."""
    named_axes = get_xarray_axis_codes(values)
    if (
        named_axes
        and set(named_axes) <= set(axes.label_axis_codes)
        and "I" not in axes.label_axis_codes
    ):
        dim_by_code = dict(zip(named_axes, values.dims, strict=True))
        order = [dim_by_code.get(code, code) for code in axes.label_axis_codes]
        values = values.expand_dims([dim for dim in order if dim not in values.dims])
        values = values.transpose(*order)
    array = convert_to_array(values, name)
    if not is_broadcastable_to_labels(array, axes):
        raise InputError(
            f"The {name} has shape {tuple(array.shape)}, which does not match the labels' shape "
            f"{axes.label_shape} (axes {axes.label_axis_codes}). Give one of that shape, or of its "
            "last axes."
        )
    return array


def _is_broadcastable(shape: Index, target_shape: Index) -> bool:
    pairs = zip(shape[::-1], target_shape[::-1], strict=False)
    return len(shape) <= len(target_shape) and all(
        size in (1, target_size) for size, target_size in pairs
    )
