"""Validates the arguments and the memory requirement of a request before it is computed."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
lazy import psutil

from napari_gmm._errors import InputError, ResourceError
from napari_gmm._settings import Settings
from napari_gmm._utils.axis_codes import SPACE_AXES, find_axis_indices
from napari_gmm._utils.threads import get_available_thread_count
lazy from napari_gmm._core.tile import Box, Index
lazy from napari_gmm._execution.block_grid import OutputLayout, unravel_index
lazy from napari_gmm._inputs.axes import Axes
lazy from napari_gmm._inputs.validation import get_class_count

_MAX_UNCHECKED_BYTES = 2**26


def check_threads(threads: Any) -> int:
    if threads is None:
        return get_available_thread_count()
    if not isinstance(threads, Integral) or int(threads) < 1:
        raise InputError(
            f"threads is {threads!r}; expected an integer. Give 1 or more, or None for every core."
        )
    return int(threads)


def check_progress(progress: Any) -> None:
    if progress is not None and not callable(progress):
        raise InputError(
            f"progress is {progress!r}; expected a callable. Give a function of (done, total)."
        )


def check_thresholds(settings: Settings) -> None:
    if (thresholds := settings.thresholds) is None:
        return
    class_count = get_class_count(settings)
    if len(thresholds) != class_count - 1 or any(
        lower > upper for lower, upper in pairwise(thresholds)
    ):
        raise InputError(
            f"thresholds is {thresholds}, which does not separate {class_count} classes. Give "
            f"{class_count - 1} value(s), in ascending order."
        )


def check_applicable_settings(settings: Settings) -> None:
    """Raise InputError for a setting that another one would make ineffective."""
    values = {name: value for name, value in settings if value is not None}
    conflicts = []
    if values.get("bias") is False:
        conflicts.append(("bias", ["window", "shading"]))
    if values.get("classes", 2) != 2:
        conflicts.append(
            ("classes", ["targets", "shading"] if values.get("shading") == "haze" else ["targets"])
        )
    if settings.published:
        conflicts.append(("published", ["targets", "shading", "rims", "margins"]))
    for cause, is_given in (
        ("classes", values.get("classes", 2) != 2),
        ("published", settings.published),
    ):
        if is_given:
            conflicts.append((cause, ["sensitivity", "boundary_offset", "object_diameter"]))
    if settings.thresholds is not None:
        conflicts.append(("thresholds", ["sensitivity"]))
    for cause, names in conflicts:
        for name in names:
            if values.get(name):
                raise InputError(
                    f"{name}={values[name]!r} has no effect with {cause}={values[cause]!r}. Omit "
                    "one of them."
                )


def check_frame(frame: Any, axes: Axes) -> Index:
    """Return the indices along T and I of `frame`, given as those indices or as a flat index."""
    shape = axes.frame_shape
    if isinstance(frame, Integral) and -prod(shape) <= int(frame) < prod(shape):
        return unravel_index(int(frame), shape)
    index = None if isinstance(frame, Integral) else tuple(map(int, frame))
    if (
        index is None
        or len(index) != len(shape)
        or not all(0 <= value < size for value, size in zip(index, shape, strict=True))
    ):
        raise InputError(
            f"There is no frame {frame}: the T and I axes have shape {shape}. Give an index from "
            f"0 to {prod(shape) - 1}."
        )
    return index


def check_region(region: Sequence[slice] | None, axes: Axes) -> Box:
    spatial_axes = find_axis_indices(axes.label_axis_codes, SPACE_AXES)
    region = [slice(None)] * len(spatial_axes) if region is None else region
    spans = [range(size) for size in axes.label_shape]
    for axis, axis_slice in zip(spatial_axes, region, strict=False):
        spans[axis] = spans[axis][axis_slice]
    if len(region) != len(spatial_axes) or not all(span and span.step == 1 for span in spans):
        raise InputError(
            f"region={region} is not a box inside the frame. Give {len(spatial_axes)} non-empty "
            "slices, one for each spatial axis, with step 1."
        )
    spans = list(axes.select_spatial_values(spans, range(1)))
    return Box(tuple(span.start for span in spans), tuple(span.stop for span in spans))


def check_memory(name: str, nbytes: int) -> None:
    """Raise ResourceError if `nbytes` exceeds the available memory."""
    if nbytes > _MAX_UNCHECKED_BYTES and nbytes > _get_available_memory():
        raise ResourceError(
            f"The {name} would take {nbytes / 2**30:,.1f} GiB, more memory than is free. Use "
            "napari_gmm.prepare(...).save(path), which streams to a file, or pass a dask array."
        )


def allocate_output(name: str, layout: OutputLayout) -> np.ndarray:
    check_memory(name, prod(layout.shape) * layout.dtype.itemsize)
    return np.empty(layout.shape, layout.dtype)


def _get_available_memory() -> int:
    """Return the available bytes of memory, within the limits of this process and its container."""
    process = psutil.Process()
    usage = process.memory_info()
    limits = [psutil.virtual_memory().available]
    if hasattr(process, "rlimit") and (address_limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append(address_limit - usage.vms)
    cgroup_limit_path = Path("/sys/fs/cgroup/memory.max")
    if cgroup_limit_path.exists() and (text := cgroup_limit_path.read_text().strip()).isdigit():
        limits.append(int(text) - usage.rss)
    return int(min(limits))
