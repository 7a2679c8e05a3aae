"""A snapshot of the layer to segment, which a worker thread can use after the layer is removed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer

from napari_gmm._errors import InputError
from napari_gmm._inputs.validation import convert_to_array, is_in_memory
from napari_gmm._napari.layers.reader import get_file_view
from napari_gmm._napari.layers.transform import LayerTransform
from napari_gmm._utils.axis_codes import (
    CHANNEL_AXES,
    CLASS_AXIS,
    FRAME_AXES,
    SPACE_AXES,
    find_axis_indices,
    remove_axes,
    select_axes,
)
from napari_gmm._utils.units import LENGTH_UNITS, parse_unit_name
from napari_gmm.io._lazy_arrays import StackedArray, rearrange_axes

_RGB_NAMES = ("red", "green", "blue")


@dataclass(frozen=True, eq=False)
class OutputAlignment:
    """The transform of an output layer, and the indices of the axes that the output array lacks.

    napari aligns axes from the right, so a missing inner axis, such as the C of TCYX, would shift
    the others. It is inserted with length 1, and scaled to the image's whole range.
    """

    transform: LayerTransform
    singleton_axes: tuple[int, ...]

    def insert_singleton_entries(self, entries: Sequence[Any], fill_value: Any) -> tuple[Any, ...]:
        """Convert a shape or an index of the output array to one of the layer's data."""
        layer_entries = list(entries)
        for axis in self.singleton_axes:
            layer_entries.insert(axis, fill_value)
        return tuple(layer_entries)

    def add_singleton_axes(self, output: Any) -> Any:
        """Return a view of the array `output` with the axes of the layer."""
        return rearrange_axes(output, self.insert_singleton_entries(range(output.ndim), None))

    def drop_singleton_axes(self, data: Any) -> Any:
        """Return a view of the layer's `data` with the axes of the output array."""
        output_axes = [axis for axis in range(data.ndim) if axis not in self.singleton_axes]
        return rearrange_axes(data, output_axes)


@dataclass(frozen=True, eq=False)
class LayerSnapshot:
    """One pyramid level of an Image layer, and of any layers that are additional channels."""

    layer_id: str
    name: str
    channels: tuple[Any, ...]  # one array for each layer
    layer_axes: str  # `layer.ndim` axis codes, which exclude the sample axis of an RGB layer
    rgb_axis_code: str  # of that sample axis, or ""
    transform: LayerTransform
    level: int
    metadata: dict[str, Any]
    path: str | None  # of the layer's file, whichever plugin read it
    channel_names: tuple[str, ...]  # of `pixels`; empty if neither a file nor layers name them

    @classmethod
    def from_layer(
        cls, layer: Image | Labels, axes: str, level: int = 0, channel_layers: Sequence[Image] = ()
    ) -> LayerSnapshot:
        axes = axes.upper()
        _validate_axes(layer, axes)
        channels = tuple(get_level_data(image, level) for image in (layer, *channel_layers))
        _validate_channels(layer, channel_layers, channels, axes)
        return cls(
            layer_id=str(layer.unique_id),
            name=layer.name,
            channels=channels,
            layer_axes=axes[: layer.ndim],
            rgb_axis_code=axes[layer.ndim :],
            transform=get_level_transform(layer, level),
            level=level,
            metadata=dict(layer.metadata),
            path=layer.source.path,
            channel_names=read_channel_names(layer, channel_layers),
        )

    @property
    def axes(self) -> str:
        """The axis codes of `pixels`. Additional channel layers add a leading C."""
        return "C" * (len(self.channels) > 1) + self.layer_axes + self.rgb_axis_code

    @property
    def pixels(self) -> Any:
        """The array to segment."""
        if len(self.channels) == 1:
            return self.channels[0]
        if self.is_in_memory:  # a copy, so that later edits of a layer do not affect the result
            return np.stack(self.channels)
        return StackedArray(self.channels)

    @property
    def is_in_memory(self) -> bool:
        return all(is_in_memory(convert_to_array(channel, "image")) for channel in self.channels)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis in `layer_axes`."""
        return tuple(self.channels[0].shape[: len(self.layer_axes)])

    @property
    def label_axes(self) -> str:
        return remove_axes(self.layer_axes, CHANNEL_AXES)

    @property
    def label_shape(self) -> tuple[int, ...]:
        return tuple(np.take(self.shape, self.find_axis_indices(SPACE_AXES + FRAME_AXES)).tolist())

    @property
    def frame_count(self) -> int:
        return prod(self.shape[axis] for axis in self.find_axis_indices(FRAME_AXES))

    def get_channel_names(self) -> list[str]:
        """Return a name, or else the index, for each selectable channel of `pixels`."""
        shape = (len(self.channels),) * (len(self.channels) > 1) + tuple(self.channels[0].shape)
        if "C" not in self.axes:
            count = shape[self.axes.index("S")] if "S" in self.axes else 0
            return list(_RGB_NAMES if count >= len(_RGB_NAMES) else map(str, range(count)))
        count = shape[self.axes.index("C")]
        is_named = len(self.channel_names) == count
        return list(self.channel_names if is_named else map(str, range(count)))

    def find_axis_indices(self, codes: str) -> list[int]:
        """Return the indices in `layer_axes` of `codes`, as a list for NumPy's fancy indexing."""
        return list(find_axis_indices(self.layer_axes, codes))

    @property
    def unit(self) -> str | None:
        """The unit of `spacing`, or None unless every spatial axis has a length unit."""
        units = [self.transform.units[axis] for axis in self.find_axis_indices(SPACE_AXES)]
        if units and all(unit.dimensionality == "[length]" for unit in units):
            return parse_unit_name(units[-1], LENGTH_UNITS) or "meter"
        return None

    @property
    def spacing(self) -> tuple[float, ...]:
        """The world distance between adjacent pixels along each spatial axis, in `unit`."""
        spacing = np.abs(self.transform.scale) * self._compute_affine_scale()
        space_axes = self.find_axis_indices(SPACE_AXES)
        if not self.unit:
            return tuple(spacing[space_axes].tolist())
        units = self.transform.units
        return tuple((float(spacing[axis]) * units[axis]).m_as(self.unit) for axis in space_axes)

    def _compute_affine_scale(self) -> np.ndarray:
        # Rounded, so that a pure rotation gives exactly 1 and does not change `spacing`.
        matrix = self.transform.affine[:-1, :-1] @ self.transform.rotate
        return np.array([float(f"{norm:.7g}") for norm in np.linalg.norm(matrix, axis=0)])

    def align_output(self, output_axes: str) -> OutputAlignment:
        """Return the alignment with the image of an output array that has `output_axes`."""
        output_axes = output_axes.removesuffix(self.rgb_axis_code)
        leading_axes = remove_axes(output_axes, self.layer_axes)
        first_axis = 0 if leading_axes else self.layer_axes.index(output_axes[0])
        is_missing = [code not in output_axes for code in self.layer_axes]
        transform = self.transform.downsample_grid(np.where(is_missing, self.shape, 1))
        transform = transform.select_last_axes(len(self.layer_axes) - first_axis)
        for code in reversed(leading_axes):
            transform = transform.prepend_axis("class" if code == CLASS_AXIS else "channel")
        singleton_axes = np.flatnonzero(is_missing[first_axis:]) + len(leading_axes)
        return OutputAlignment(transform, tuple(singleton_axes.tolist()))

    def get_current_pixel(self, viewer: ViewerModel) -> np.ndarray:
        """Return the index of the pixel that is nearest to `viewer.dims.point`."""
        ndim = len(self.layer_axes)
        # The viewer's ndim depends on its current layers, so it can be above or below `ndim`.
        point = np.r_[np.zeros(ndim), viewer.dims.point, 1][-ndim - 1 :]
        pixel = np.linalg.solve(self.transform.convert_matrix(viewer.layers.units), point)[:-1]
        return pixel.round().clip(0, np.subtract(self.shape, 1)).astype(int)

    def get_current_frame(self, viewer: ViewerModel) -> tuple[int, ...]:
        """Return the index of the displayed frame."""
        return tuple(self.get_current_pixel(viewer)[self.find_axis_indices(FRAME_AXES)].tolist())

    def compute_world_point(self, frame: Sequence[int], viewer: ViewerModel) -> tuple[float, ...]:
        """Return the value of `viewer.dims.point` that displays `frame`."""
        frame_axes = self.find_axis_indices(FRAME_AXES)
        pixel_offset = np.zeros(len(self.layer_axes))
        pixel_offset[frame_axes] = np.subtract(frame, self.get_current_frame(viewer))
        linear_matrix = self.transform.convert_matrix(viewer.layers.units)[:-1, :-1]
        point = np.array(viewer.dims.point, float)
        point[-len(pixel_offset) :] += linear_matrix @ pixel_offset
        return tuple(point.tolist())


def get_level_data(layer: Layer, level: int) -> Any:
    """Return the array of a pyramid level. `np.asarray(layer.data)` would give the coarsest."""
    return layer.data[min(level, len(layer.data) - 1)] if layer.multiscale else layer.data


def get_level_transform(layer: Layer, level: int) -> LayerTransform:
    """Return the transform of a pyramid level.

    The level's scale and origin are those in the layer's file if it has them, and otherwise those
    with which napari displays the level.
    """
    transform = LayerTransform.from_layer(layer)
    level = min(level, len(layer.downsample_factors) - 1)
    factors = np.array(layer.downsample_factors[level][: layer.ndim], float)
    view = get_file_view(layer)
    if not level or view is None or level > len(view.image.level_calibrations):
        return transform.downsample_grid(factors)
    base_calibration = view.calibration
    calibration = view.image.level_calibrations[level - 1].convert_unit(base_calibration.unit)
    offsets = (factors - 1) / 2
    for axis, code in enumerate(view.axes[: layer.ndim]):
        if code in base_calibration.spacing and code in calibration.spacing:
            base_spacing = base_calibration.get_signed_step(code)
            origin_shift = calibration.origin.get(code, 0) - base_calibration.origin.get(code, 0)
            factors[axis] = calibration.get_signed_step(code) / base_spacing
            offsets[axis] = origin_shift / base_spacing
    return replace(transform.shift_origin(offsets), scale=transform.scale * factors)


def format_channel_caption(name: str) -> str:
    return f"channel {name}" if name.isdigit() else name


def read_channel_names(layer: Layer, channel_layers: Sequence[Image] = ()) -> tuple[str, ...]:
    """Return the names in the file, or else the layers' names if there are several layers."""
    view = get_file_view(layer)
    if view is None or view.channel is None:
        if channel_layers:
            return tuple(image.name for image in (layer, *channel_layers))
        return view.image.channel_names if view and "C" in view.axes else ()
    names = []
    for image in (layer, *channel_layers):
        other_view = get_file_view(image)
        if other_view and other_view.image is view.image and other_view.channel is not None:
            file_names = view.image.channel_names
            name = file_names[other_view.channel] if file_names else str(other_view.channel)
            names.append(image.name if name in names else name)  # a duplicated layer
        else:
            names.append(image.name)
    return tuple(names)


def _validate_axes(layer: Layer, axes: str) -> None:
    shape = tuple(layer.data.shape)
    if len(axes) != len(shape):
        raise InputError(
            f"axes={axes!r} has {len(axes)} letters, but layer {layer.name!r} has shape {shape}. "
            f"Give {len(shape)} letters in Axes: T time, Z depth, Y, X, C channels, S RGB samples."
        )
    if getattr(layer, "rgb", False) and axes[-1] not in CHANNEL_AXES:
        raise InputError(
            f"Layer {layer.name!r} has rgb=True, so its last axis must be S, but axes={axes!r}. "
            "Correct Axes, or add the image again with rgb=False."
        )


def _validate_channels(
    layer: Layer, channel_layers: Sequence[Image], channels: Sequence[Any], axes: str
) -> None:
    if channel_layers and select_axes(axes, CHANNEL_AXES):
        raise InputError(
            f"Layer {layer.name!r} has a channel axis (axes={axes!r}), so other layers cannot be "
            "added as channels. Uncheck them in More channels, under Advanced."
        )
    for channel_layer, data in zip(channel_layers, channels[1:], strict=True):
        if data.shape != channels[0].shape:
            raise InputError(
                f"The channel {channel_layer.name!r} has shape {data.shape}; expected "
                f"{channels[0].shape}, the shape of {layer.name!r}. Uncheck it in More channels, "
                "under Advanced, or resample it first."
            )
