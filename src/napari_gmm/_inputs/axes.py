"""The axis codes of an image, and the mapping of its frames to (C, Z, Y, X) arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from napari_gmm._core.tile import Box, Index
from napari_gmm._errors import InputError
from napari_gmm._settings import Settings
from napari_gmm._utils.axis_codes import (
    CHANNEL_AXES,
    FRAME_AXES,
    IMAGE_AXES,
    SPACE_AXES,
    find_axis_indices,
    remove_axes,
    select_axes,
)

MAX_ANISOTROPY = 1e4
_AXIS_CODES_HELP = "Z, Y, X for space, T time, C channels, S RGB(A) samples, I unrelated images"
_CODE_BY_DIMENSION_NAME = {"time": "T", "channel": "C", "channels": "C", "rgb": "S", "samples": "S"}


@dataclass(frozen=True)
class Axes:
    """The code and length of each image axis, and the pixel size along the spatial axes."""

    axis_codes: str
    shape: Index
    spacing_values: tuple[float, ...]

    @cached_property
    def spacing(self) -> dict[str, float]:
        return dict(zip(select_axes(self.axis_codes, SPACE_AXES), self.spacing_values, strict=True))

    @cached_property
    def label_axis_codes(self) -> str:
        return remove_axes(self.axis_codes, CHANNEL_AXES)

    @cached_property
    def label_shape(self) -> Index:
        return self.drop_channel_axes(self.shape)

    @cached_property
    def frame_axes(self) -> Index:
        """The indices of the T and I axes in the labels."""
        return find_axis_indices(self.label_axis_codes, FRAME_AXES)

    @cached_property
    def frame_shape(self) -> Index:
        """The lengths of T and I; empty for a single frame."""
        return tuple(self.label_shape[axis] for axis in self.frame_axes)

    @cached_property
    def single_frame_shape(self) -> Index:
        """The shape of the image without its T and I axes."""
        pairs = zip(self.shape, self.axis_codes, strict=True)
        return tuple(size for size, code in pairs if code not in FRAME_AXES)

    @cached_property
    def time_axis(self) -> int | None:
        """The position of T in a frame index, or None without a T axis."""
        frame_codes = select_axes(self.label_axis_codes, FRAME_AXES)
        return frame_codes.index("T") if "T" in frame_codes else None

    @cached_property
    def space_axes(self) -> Index:
        """The indices in the labels of the spatial axes longer than 1, in Z, Y, X order.

        They become the last axes of a frame, so the methods receive any 2D image as (1, Y, X).
        """
        indices = (self.label_axis_codes.find(code) for code in SPACE_AXES)
        return tuple(axis for axis in indices if axis >= 0 and self.label_shape[axis] > 1)

    @cached_property
    def space_shape(self) -> Index:
        return self.select_spatial_values(self.label_shape, 1)

    @cached_property
    def relative_spacing(self) -> tuple[float, ...]:
        """(Z, Y, X) spacing over its minimum, rounded so that the unit cannot change a label."""
        spacing = [self.spacing[self.label_axis_codes[axis]] for axis in self.space_axes]
        ratios = (float(f"{min(size / min(spacing), MAX_ANISOTROPY):.6g}") for size in spacing)
        return (1.0,) * (3 - len(spacing)) + tuple(ratios)

    def get_length(self, code: str) -> int:
        return self.shape[self.axis_codes.index(code)] if code in self.axis_codes else 1

    def drop_channel_axes(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Reduce one value per image axis to one value per label axis."""
        pairs = zip(values, self.axis_codes, strict=True)
        return tuple(value for value, code in pairs if code not in CHANNEL_AXES)

    def select_spatial_values(self, values: Sequence[Any], fill_value: Any) -> tuple[Any, ...]:
        """Reduce one value per label axis to (Z, Y, X), padded on the left with `fill_value`."""
        return (fill_value,) * (3 - len(self.space_axes)) + tuple(
            values[axis] for axis in self.space_axes
        )

    def get_slices(self, frame: Index, box: Box) -> tuple[slice, ...]:
        """Return the slices of the labels that `box` of `frame` covers."""
        slices = [slice(0, 1)] * len(self.label_shape)
        for axis, index in zip(self.frame_axes, frame, strict=True):
            slices[axis] = slice(index, index + 1)
        for axis, start, stop in zip(
            self.space_axes[::-1], box.start[::-1], box.stop[::-1], strict=False
        ):
            slices[axis] = slice(start, stop)
        return tuple(slices)

    @cached_property
    def _transpose_order(self) -> list[int]:
        non_spatial_axes = [
            axis for axis in range(len(self.label_shape)) if axis not in self.space_axes
        ]
        return [*non_spatial_axes, *self.space_axes]

    def to_frame(self, block: np.ndarray) -> np.ndarray:
        """Return a view of (leading axes..., label axes...) as (leading axes..., Z, Y, X)."""
        leading_ndim = block.ndim - len(self._transpose_order)
        transposed = block.transpose(
            *range(leading_ndim), *(leading_ndim + axis for axis in self._transpose_order)
        )
        return transposed.reshape(
            block.shape[:leading_ndim] + self.select_spatial_values(block.shape[leading_ndim:], 1)
        )

    def from_frame(self, block: np.ndarray) -> np.ndarray:
        """Invert `to_frame`."""
        leading_ndim = block.ndim - 3
        spatial_ndim = len(self.space_axes)
        spatial_shape = block.shape[block.ndim - spatial_ndim :]
        label_shape = (1,) * (len(self._transpose_order) - spatial_ndim) + spatial_shape
        inverse_order = (
            leading_ndim + self._transpose_order.index(axis)
            for axis in range(len(self._transpose_order))
        )
        return block.reshape(block.shape[:leading_ndim] + label_shape).transpose(
            *range(leading_ndim), *inverse_order
        )


def resolve_axes(shape: Index, named_axes: str | None, settings: Settings) -> Axes:
    """Return the axes from `settings.axes`, else `named_axes`, else an unambiguous `shape`."""
    shape = tuple(map(int, shape))
    axis_codes = settings.axes or named_axes or _infer_axis_codes(shape)
    return _create_validated_axes(axis_codes.strip().upper(), shape, settings.spacing)


def get_xarray_axis_codes(image: Any) -> str | None:
    """Return the axis codes of an xarray's dimension names, or None unless all are known."""
    names = [str(name).lower() for name in image.dims] if hasattr(image, "coords") else []
    axis_codes = [_CODE_BY_DIMENSION_NAME.get(name, name.upper()) for name in names]
    return "".join(axis_codes) if axis_codes and set(axis_codes) <= set(IMAGE_AXES) else None


def _infer_axis_codes(shape: Index) -> str:
    if sum(size > 1 for size in shape) > 2:
        examples = {3: "'TYX' for a movie, 'ZYX' for a volume, 'YXS' for RGB"}
        raise InputError(
            f"The image has shape {shape}, and its axes could be depth, time or colour. Give "
            f"axes, one letter each: {examples.get(len(shape), _AXIS_CODES_HELP)}."
        )
    singleton_axes = [axis for axis, size in enumerate(shape) if size == 1]
    unrelated_axes = singleton_axes[: max(len(shape) - 3, 0)]
    spatial_codes = iter(SPACE_AXES[-len(shape) :])
    return "".join(
        "I" if axis in unrelated_axes else next(spatial_codes) for axis in range(len(shape))
    )


@lru_cache(maxsize=64)
def _create_validated_axes(
    axis_codes: str, shape: Index, spacing: tuple[float, ...] | None
) -> Axes:
    if unknown := remove_axes(axis_codes, IMAGE_AXES):
        raise InputError(
            f"axes={axis_codes!r} has the unknown letter {unknown[0]!r}. Use {_AXIS_CODES_HELP}."
        )
    if len(axis_codes) != len(shape):
        raise InputError(
            f"axes={axis_codes!r} names {len(axis_codes)} axes, but the image has {len(shape)}, "
            f"with shape {shape}. Give one letter per axis."
        )
    if repeated := [code for code in axis_codes if code != "I" and axis_codes.count(code) > 1]:
        raise InputError(f"axes={axis_codes!r} has {repeated[0]} twice. Only I may be repeated.")
    spatial_codes = select_axes(axis_codes, SPACE_AXES)
    if not spatial_codes:
        raise InputError(f"axes={axis_codes!r} has no spatial axis. Include Y and X.")
    if spacing is not None and len(spacing) == 1:
        spacing *= len(spatial_codes)
    if spacing is not None and len(spacing) != len(spatial_codes):
        raise InputError(
            f"spacing has {len(spacing)} values {spacing}, but axes={axis_codes!r} has "
            f"{len(spatial_codes)} spatial axes. Give one pixel size for each of "
            f"{', '.join(spatial_codes)}."
        )
    axes = Axes(axis_codes, shape, spacing or (1.0,) * len(spatial_codes))
    if axes.get_length("S") > 4:
        raise InputError(
            f"axes={axis_codes!r} assigns S (RGB(A) samples) to an axis of length "
            f"{axes.get_length('S')}; expected at most 4. Check the order of the letters, or use C "
            "for channels."
        )
    return axes
