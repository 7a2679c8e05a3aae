"""The per-pixel outputs: their layouts, and their values on one tile."""

from collections.abc import Collection
from typing import Any

import numpy as np

from napari_gmm._core.frame_fit import FrameFit
from napari_gmm._core.inference.apply import write_correction_outputs
from napari_gmm._core.pipeline import apply_fit
from napari_gmm._core.threshold.edge_pixels import compute_edge_mask
from napari_gmm._core.tile import Box, Index, Tile
from napari_gmm._core.transferred_fit import TransferredFit
from napari_gmm._execution.block_grid import OutputLayout
from napari_gmm._execution.input_arrays import InputArrays
from napari_gmm._inputs.validation import get_class_count
from napari_gmm._settings import Settings
from napari_gmm._utils.axis_codes import CHANNEL_AXES, CLASS_AXIS, remove_axes
from napari_gmm._utils.threads import map_in_threads

# For measurements: as "image" and "corrected", but in a dtype that does not round the input.
# "image64" may be a view of the input, with its dtype.
_PRECISE_OUTPUTS = ("image64", "corrected64")
INTERNAL_OUTPUTS = ("image", *_PRECISE_OUTPUTS)

_CORRECTION_OUTPUTS = ("bias", "corrected", "additive_background")
_PER_CHANNEL_OUTPUTS = (*_CORRECTION_OUTPUTS, *INTERNAL_OUTPUTS)
_SUBTILE_PIXELS = 2**17
_PER_CLASS_OUTPUTS = ("memberships", "volume_fractions")
_APPLY_OUTPUTS = ("labels", *_PER_CLASS_OUTPUTS, *_CORRECTION_OUTPUTS)


def get_output_names(inputs: InputArrays, settings: Settings) -> tuple[str, ...]:
    names = ("labels", "memberships", "uncertainty")
    if settings.method == "local_gmm":
        return (*names, *_CORRECTION_OUTPUTS, "volume_fractions")
    has_correction = settings.remove_background or inputs.flat_field or inputs.dark_field
    return (*names, "edges", *(_CORRECTION_OUTPUTS if has_correction else ()))


def get_layout(name: str, inputs: InputArrays, settings: Settings) -> OutputLayout:
    axes = inputs.axes
    dtype = np.dtype({"labels": np.uint8, "edges": np.uint8}.get(name, np.float32))
    if name in _PRECISE_OUTPUTS:
        dtype = np.result_type(inputs.image.array.dtype, dtype)
    channel_count = inputs.channel_selection.channel_count
    if name in _PER_CLASS_OUTPUTS:
        code = CLASS_AXIS
        axis = 0
        size = get_class_count(settings)
    elif name in _PER_CHANNEL_OUTPUTS and channel_count > 1:
        code = "C" if len(inputs.channel_selection.channels) > 1 else "S"
        preceding_codes = axes.axis_codes[: axes.axis_codes.index(code)]
        axis = len(remove_axes(preceding_codes, CHANNEL_AXES))
        size = channel_count
    else:
        return OutputLayout(
            axes.label_axis_codes, axes.label_shape, dtype, inputs.grid.chunks, None
        )
    axis_codes = axes.label_axis_codes[:axis] + code + axes.label_axis_codes[axis:]
    shape = (*axes.label_shape[:axis], size, *axes.label_shape[axis:])
    chunks = (*inputs.grid.chunks[:axis], size, *inputs.grid.chunks[axis:])
    return OutputLayout(axis_codes, shape, dtype, chunks, axis)


def compute_tile_outputs(
    names: Collection[str],
    inputs: InputArrays,
    frame: Index,
    tile: Tile,
    fit: FrameFit,
    settings: Settings,
    threads: int,
) -> dict[str, np.ndarray]:
    """Return the outputs `names` on the core of `tile`, each with the axes of its layout."""
    geometry = inputs.get_geometry(frame)
    required = {"memberships" if name == "uncertainty" else name for name in names}
    requested: Any = [name for name in _APPLY_OUTPUTS if name in required]
    arrays: dict[Any, np.ndarray] = {}
    if isinstance(fit, TransferredFit):
        if class_outputs := [name for name in requested if name not in _PER_CHANNEL_OUTPUTS]:
            arrays = apply_fit(tile, geometry, fit, settings, class_outputs, threads)
        requested = [name for name in requested if name in _PER_CHANNEL_OUTPUTS]
    if requested:
        arrays |= apply_fit(
            tile, geometry, _substitute_frame_field(fit), settings, requested, threads
        )
    if "uncertainty" in names:
        arrays["uncertainty"] = _compute_uncertainty(arrays["memberships"])
    if "edges" in names:
        arrays["edges"] = compute_edge_mask(tile, geometry, fit, settings).view(np.uint8)
    core = tile.get_subtile(tile.core, (0, 0, 0))
    if "image" in names:
        arrays["image"] = core.pixels.astype(np.float32)
    if "image64" in names:
        arrays["image64"] = core.pixels
    if "corrected64" in names:
        arrays["corrected64"] = compute_precise_corrected(inputs, frame, core, fit, threads)
    if "bias" in names:
        arrays["bias"] = _multiply_by_gain(inputs, frame, tile.core, arrays["bias"])
    for name in required & {"additive_background", "image", "image64"}:
        arrays[name] = undo_camera_correction(inputs, frame, tile.core, arrays[name])
    return {
        name: arrange_output_axes(arrays[name], get_layout(name, inputs, settings), inputs)
        for name in names
    }


def undo_camera_correction(
    inputs: InputArrays, frame: Index, box: Box, values: np.ndarray
) -> np.ndarray:
    """Multiply the (C, Z, Y, X) `values` of `box` by the flat field, and add the dark field."""
    values = _multiply_by_gain(inputs, frame, box, values)
    if inputs.dark_field is None:
        return values
    return np.add(values, inputs.read_dark(frame, box), dtype=values.dtype)


def _multiply_by_gain(
    inputs: InputArrays, frame: Index, box: Box, values: np.ndarray
) -> np.ndarray:
    """Multiply the (C, Z, Y, X) `values` of `box` by the gain that its tile was divided by."""
    if inputs.flat_field is None:
        return values
    return values * np.nan_to_num(inputs.read_gain(frame, box), nan=1)


def compute_precise_corrected(
    inputs: InputArrays, frame: Index, core: Tile, fit: FrameFit, threads: int
) -> np.ndarray:
    """Return the (C, Z, Y, X) corrected pixels in a dtype that does not round the input."""
    corrected = np.empty(core.pixels.shape, get_layout("image64", inputs, inputs.settings).dtype)
    geometry = inputs.get_geometry(frame)
    fit = _substitute_frame_field(fit)

    def correct_subtile(box: Box) -> None:
        target = corrected[box.get_trailing_slices(core.box)]
        write_correction_outputs(
            core.get_subtile(box, (0, 0, 0)), geometry, fit, {"corrected": target}
        )

    map_in_threads(correct_subtile, core.box.split_into_subtiles(_SUBTILE_PIXELS), threads)
    return corrected


def _substitute_frame_field(fit: FrameFit) -> FrameFit:
    if isinstance(fit, TransferredFit):
        return fit.model_copy(update={"field": fit.frame_field})
    return fit


def arrange_output_axes(
    values: np.ndarray, layout: OutputLayout, inputs: InputArrays
) -> np.ndarray:
    """Return a view of (Z, Y, X) or (C, Z, Y, X) `values` with the axes of `layout`."""
    if layout.extra_dim is None:
        return inputs.axes.from_frame(values[0] if values.ndim > 3 else values)
    return np.moveaxis(inputs.axes.from_frame(values), 0, layout.extra_dim)


def _compute_uncertainty(memberships: np.ndarray) -> np.ndarray:
    """Return 1 minus the difference of the two largest memberships, and 0 where excluded."""
    largest = memberships[0].copy()
    second_largest = np.zeros_like(largest)
    for membership in memberships[1:]:
        np.maximum(second_largest, np.minimum(largest, membership), out=second_largest)
        np.maximum(largest, membership, out=largest)
    uncertainty = np.subtract(second_largest, largest, out=second_largest)
    uncertainty += largest > 0
    return uncertainty
