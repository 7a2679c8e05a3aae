"""Storage of each per-pixel output of a run: in memory, on disk, or computed on demand."""

from functools import partial
from math import prod
from typing import Any

import numpy as np

from napari_gmm._execution.block_grid import Block
from napari_gmm._napari.controllers.request import RunRequest
from napari_gmm._napari.layers.lazy_array import ComputedArray
from napari_gmm._napari.layers.output_layers import LayerSpec
from napari_gmm._napari.layers.styles import (
    compute_contrast_limits,
    convert_output_to_role,
    get_layer_style,
)
from napari_gmm._result import Result
from napari_gmm._utils.axis_codes import FRAME_AXES, SPACE_AXES, find_axis_indices
from napari_gmm.io._lazy_arrays import Region
lazy from napari_gmm._napari.layers.disk_store import DiskPyramid, compute_pyramid_strides

_MAX_EAGER_PIXELS = 2**22  # up to this size, eager evaluation is cheaper than lazy evaluation
_SAMPLE_SIZE = 100_000
_BIAS_SAMPLE_SIDE = 128


class OutputBuffer:
    """One output of a run. The run writes it to `sink`, which is None for a fully lazy output."""

    def __init__(self, name: str, request: RunRequest, result: Result) -> None:
        self.name = name
        self.role = convert_output_to_role(name)
        self.sink: Any = None  # an ndarray or a DiskPyramid
        self._result = result
        self._layout = result.layout(name)
        self._alignment = request.snapshot.align_output(self._layout.axes)
        self._shape = self._alignment.insert_singleton_entries(self._layout.shape, 1)
        self._levels: list[Any] = []
        # The limits of the bias field cover all frames, so the run computes it even if it is lazy.
        self._block_extrema: list[float] | None = [] if name == "bias" else None
        strides = compute_pyramid_strides(self._shape, self._alignment.transform.ndim)
        is_small = prod(result.axes.label_shape) <= _MAX_EAGER_PIXELS
        if not request.is_large and (is_small or name == "labels"):
            self.sink = np.zeros(self._shape, self._layout.dtype)
            self._levels = [self.sink]
        elif name == "labels":
            self._allocate_on_disk(request, strides)
        else:
            compute_region = partial(_compute_output_region, result, name)
            lazy_output = ComputedArray(self._layout.shape, self._layout.dtype, compute_region)
            self._levels = [self._alignment.add_singleton_axes(lazy_output)]
            if len(strides) > 1:  # store the coarse levels, so that zooming out computes nothing
                self._allocate_on_disk(request, strides[1:])

    def _allocate_on_disk(self, request: RunRequest, strides: list[np.ndarray]) -> None:
        block_shape = self._alignment.insert_singleton_entries(self._layout.chunks, 1)
        name = f"{request.snapshot.name} {self.role}"
        self.sink = DiskPyramid(
            name, self._shape, block_shape, self._layout.dtype, strides, request.store_directory
        )
        self._levels += self.sink.levels

    @property
    def is_streamed(self) -> bool:
        """Whether the run must pass every block to `write_block`."""
        return self.sink is not None or self._block_extrema is not None

    def write_block(self, block: Block, values: np.ndarray) -> None:
        if self._block_extrema is not None:
            strides = [size // _BIAS_SAMPLE_SIDE + 1 for size in values.shape]
            sample = values[*(slice(None, None, stride) for stride in strides)]
            self._block_extrema += [np.fmin.reduce(sample, None), np.fmax.reduce(sample, None)]
        if self.sink is None:
            return
        region = self._alignment.insert_singleton_entries(self._layout.key(block), slice(0, 1))
        self.sink[region] = self._alignment.add_singleton_axes(values)

    def build_layer_spec(self) -> LayerSpec:
        is_labels = self.name == "labels"
        is_rgb = len(self._shape) > self._alignment.transform.ndim
        attributes = {}
        if not is_labels:
            attributes["contrast_limits"] = compute_contrast_limits(self.name, self._sample_values)
        return LayerSpec(
            role=self.role,
            layer_type="labels" if is_labels else "image",
            data=self._levels if len(self._levels) > 1 else self._levels[0],
            alignment=self._alignment,
            axes=self._layout.axes,
            layer_style=get_layer_style(self.role, rgb=is_rgb),
            updated_attributes=attributes,
        )

    def _sample_values(self) -> np.ndarray:
        """Return the blocks' extrema, or else a subsample of the best frame's middle plane."""
        if self._block_extrema is not None:
            return np.array(self._block_extrema)
        level = self._levels[-1]
        best_record = max(
            self._result.frames, key=lambda record: (record.status == "ok", record.quality)
        )
        frame_indices = iter(best_record.index)
        axes = self._alignment.insert_singleton_entries(self._layout.axes, " ")
        key: list[int | slice] = []
        for axis, code in enumerate(axes):
            if code in FRAME_AXES:
                key.append(next(frame_indices))
            elif axis < self._alignment.transform.ndim - 2:
                key.append(level.shape[axis] // 2)
            else:
                key.append(slice(None))
        values = np.asarray(level[tuple(key)]).ravel()
        return values[:: values.size // _SAMPLE_SIZE | 1]


def _compute_output_region(result: Result, name: str, region: Region) -> np.ndarray:
    layout = result.layout(name)
    frame_axes = find_axis_indices(layout.axes, FRAME_AXES)
    first_frame = [region[axis].start for axis in frame_axes]
    space_slices = [region[axis] for axis in find_axis_indices(layout.axes, SPACE_AXES)]
    # `preview` returns all classes or channels, so those axes are sliced afterward.
    preview_slices = tuple(
        slice(None) if code in SPACE_AXES else axis_slice
        for axis_slice, code in zip(region, layout.axes, strict=True)
        if code not in FRAME_AXES
    )
    values = np.empty([axis_slice.stop - axis_slice.start for axis_slice in region], layout.dtype)
    values_by_frame = np.moveaxis(values, frame_axes, range(len(frame_axes)))
    for index in np.ndindex(values_by_frame.shape[: len(frame_axes)]):
        frame = np.add(first_frame, index).tolist()
        values_by_frame[index] = result.preview(frame, space_slices, [name])[name][preview_slices]
    return values
