"""Renders a thumbnail of an image with its labels outlined."""

from typing import Any

import numpy as np
from PIL import Image

from napari_gmm._rendering.palette import get_label_color
from napari_gmm._utils.axis_codes import CHANNEL_AXES, SPACE_AXES, remove_axes, select_axes

_FILL_OPACITY = 46  # out of 255


def read_middle_plane(
    image: Any, labels: Any, axes: str, size: int = 1024, channel: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Read only the middle YX plane of `image` and `labels`, strided to under `2 * size` a side.

    `axes` are those of `image`. Its plane keeps `S` as the last axis, and is averaged over `C`.
    Z replaces Y or X if that axis has length 1.
    """
    axes = axes.upper()
    lengths = dict(zip(axes, image.shape, strict=True))
    preferred_axes = sorted(select_axes("YXZ", axes), key=lambda axis: lengths[axis] == 1)
    plane_axes = select_axes(SPACE_AXES, "".join(preferred_axes[:2]))
    stride = max(max(lengths[axis] for axis in plane_axes) // size, 1)
    channel_slice = slice(None) if channel is None else slice(channel, channel + 1)
    slices = dict.fromkeys(plane_axes, slice(None, None, stride))
    slices |= dict.fromkeys(CHANNEL_AXES, channel_slice)

    def read_plane(array: Any, array_axes: str) -> np.ndarray:
        index = tuple(
            slices.get(axis, length // 2)
            for axis, length in zip(array_axes, array.shape, strict=True)
        )
        sliced_axes = select_axes(array_axes, plane_axes + CHANNEL_AXES)
        output_axes = select_axes(plane_axes + "SC", sliced_axes)
        plane = np.asarray(array[index]).transpose([sliced_axes.index(a) for a in output_axes])
        if "C" in sliced_axes:
            with np.errstate(over="ignore", invalid="ignore"):
                plane = plane.mean(-1)
        return plane if len(plane_axes) == 2 else plane[None]

    return read_plane(image, axes), read_plane(labels, remove_axes(axes, CHANNEL_AXES))


def draw_outlines(image: np.ndarray, labels: np.ndarray, size: int = 320) -> np.ndarray:
    """Return a (height, width, 3) uint8 RGB image whose longer side is `size`.

    `image` has shape (Y, X) or (Y, X, channels), and `labels` has shape (Y, X).
    """
    height, width = (max(round(length * size / max(labels.shape)), 1) for length in labels.shape)
    rgb_image = Image.fromarray(draw_image(image, (width, height)))
    rows = _compute_nearest_indices(labels.shape[0], height)
    columns = _compute_nearest_indices(labels.shape[1], width)
    labels = labels[rows][:, columns]
    label_values, color_indices = np.unique(labels, return_inverse=True)
    colors = np.array([get_label_color(int(label)) for label in label_values], np.uint8)
    opacity = np.maximum(
        (labels > 0) * np.uint8(_FILL_OPACITY), _find_boundaries(labels) * np.uint8(255)
    )
    rgb_image.paste(Image.fromarray(colors.take(color_indices, 0)), mask=Image.fromarray(opacity))
    return np.asarray(rgb_image)


def draw_image(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return `image` as contrast-stretched uint8 RGB, resized to `size` (width, height)."""
    values = np.atleast_3d(image)
    values = values[..., :3] if values.shape[2] >= 3 else values[..., 0]
    sample = values[:: 1 + len(values) // 256, :: 1 + values.shape[1] // 256].astype(float)
    sample = sample[np.isfinite(sample)]
    with np.errstate(over="ignore", invalid="ignore"):
        low, high = np.quantile(sample, [0.001, 0.999]) if sample.size else (0.0, 0.0)
        if low == high and sample.size:
            low = sample.min()
            high = sample.max()
        normalized = np.nan_to_num((values - np.float64(low)) / (high - low or 1)).clip(0, 1)
    stretched = Image.fromarray((normalized * 255).astype(np.uint8))
    return np.asarray(stretched.resize(size, Image.Resampling.HAMMING).convert("RGB"))


def _compute_nearest_indices(input_length: int, output_length: int) -> np.ndarray:
    """Return the input index of each output pixel under nearest-neighbor resampling."""
    return ((np.arange(output_length) + 0.5) * input_length / output_length).astype(int)


def _find_boundaries(labels: np.ndarray) -> np.ndarray:
    """Return a mask of the pixels with a lower-labeled 4-neighbor: one side of each boundary."""
    padded = np.pad(labels, 1, mode="edge")
    neighbors = (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:])
    return np.minimum.reduce(neighbors) < labels
