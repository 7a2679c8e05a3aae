"""Writes OME-Zarr 0.5. Its arrays also stage large TIFF and NIfTI outputs."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import zarr
lazy from yaozarrs import v05

from napari_gmm._errors import InputError
from napari_gmm._utils.axis_codes import SPACE_AXES
from napari_gmm.io._array_spec import (
    MAX_STRIP_BYTES,
    STRIP_ROW_COUNT,
    ArraySpec,
    AxisOrder,
    iterate_regions,
)
from napari_gmm.io._embedded_metadata import LABEL_OUTPUTS, METADATA_KEY
from napari_gmm.io._zarr_store import create_zarr_array

MAX_CHUNK_LENGTH = 2 * STRIP_ROW_COUNT
MAX_COARSEST_LEVEL_LENGTH = 2048  # pyramid levels are added until Y and X are at most this long
MODEL_FILE = "model.json"

_AXIS_TYPES = {"T": "time", "C": "channel", "I": "image"} | dict.fromkeys(SPACE_AXES, "space")


def get_stored_axis_order(array_spec: ArraySpec, path: Path) -> AxisOrder:
    """Return the axes in NGFF's order: T, then C or I, then Z, Y and X."""
    custom_axes = array_spec.find_axis_indices("I") + array_spec.find_axis_indices("C")
    if len(custom_axes) > 1:
        custom_axes = array_spec.drop_singleton_image_axes(custom_axes)
    if len(custom_axes) > 1:
        raise InputError(
            f"Cannot write {path.name}: besides time and space, OME-Zarr holds one axis of "
            f"channels, classes or images, and the {array_spec.output} with "
            f"axes={array_spec.axes!r} have {len(custom_axes)}. {array_spec.suggest_format()}"
        )
    return [
        *array_spec.find_axis_indices("T"),
        *custom_axes,
        *array_spec.find_axis_indices("Z"),
        *array_spec.get_axis_indices("YX"),
    ]


def compute_aligned_chunks(array_spec: ArraySpec, block_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a chunk shape that divides `block_shape`: two writers would corrupt a shared chunk."""

    def choose_chunk_length(axis: int, max_length: int) -> int:
        block_length = block_shape[axis]
        if block_length >= array_spec.shape[axis]:
            return min(array_spec.shape[axis], max_length)
        divisor = max(length for length in range(1, max_length + 1) if block_length % length == 0)
        return divisor if divisor * 4 > max_length else block_length

    plane_chunks = tuple(choose_chunk_length(axis, MAX_CHUNK_LENGTH) for axis in (-2, -1))
    if array_spec.axes[-3:-2] != "Z":
        return (1,) * (len(block_shape) - 2) + plane_chunks
    plane_bytes = math.prod(array_spec.shape[-2:]) * array_spec.dtype.itemsize
    planes_per_chunk = MAX_CHUNK_LENGTH**2 // math.prod(plane_chunks)
    max_depth = max(min(planes_per_chunk, MAX_STRIP_BYTES // plane_bytes), 1)
    depth = choose_chunk_length(-3, max_depth)
    return (1,) * (len(block_shape) - 3) + (depth if depth <= max_depth else 1, *plane_chunks)


def create_level(
    directory: Path, level: int, array_spec: ArraySpec, chunks: tuple[int, ...]
) -> zarr.Array:
    """Create the array of a pyramid level, whose Y and X are shorter by a factor of 2**`level`."""
    plane_shape = (-(-length // 2**level) for length in array_spec.shape[-2:])
    shape = (*array_spec.shape[:-2], *plane_shape)
    return create_zarr_array(
        directory / str(level),
        shape,
        tuple(map(min, chunks, shape)),
        array_spec.dtype,
        purpose="output",
        dimension_names=[axis["name"] for axis in _build_axes_metadata(array_spec)],
    )


def reopen_base_level(directory: Path) -> zarr.Array:
    """Open level 0 of an interrupted save, and remove the partial chunks of a killed process."""
    for partial_chunk in directory.rglob("*.partial"):
        partial_chunk.unlink()
    return zarr.open_array(directory / "0", mode="r+")


def finalize_store(
    directory: Path,
    array_spec: ArraySpec,
    model_json: str | None,
    report_progress: Callable[[], None],
) -> None:
    """Build the pyramid from level 0, then write the metadata that makes the store an image."""
    levels = [zarr.open_array(directory / "0", mode="r")]
    while max(levels[-1].shape[-2:]) > MAX_COARSEST_LEVEL_LENGTH:
        levels.append(create_level(directory, len(levels), array_spec, levels[0].chunks))
        _downsample_level(levels[-2], levels[-1], report_progress)
    attributes: dict[str, Any] = {
        "ome": _build_ome_metadata(array_spec, len(levels)),
        METADATA_KEY: array_spec.embedded_metadata.model_dump(mode="json"),
    }
    if model_json is not None:
        (directory / MODEL_FILE).write_text(model_json, encoding="utf-8")
        attributes["model"] = MODEL_FILE
    zarr.open_group(directory, mode="a", zarr_format=3).update_attributes(attributes)


def _downsample_level(
    fine_level: zarr.Array, coarse_level: zarr.Array, report_progress: Callable[[], None]
) -> None:
    """Subsample Y and X with a stride of 2. Unlike a mean, that preserves labels and the origin."""
    for region in iterate_regions(coarse_level.shape, coarse_level.chunks):
        strided_slices = (slice(2 * span.start, 2 * span.stop, 2) for span in region[-2:])
        coarse_level[region] = fine_level[*region[:-2], *strided_slices]
        report_progress()


def _build_axes_metadata(array_spec: ArraySpec) -> list[dict[str, Any]]:
    return [
        {
            "name": f"image{index or ''}" if axis == "I" else axis.lower(),
            "type": _AXIS_TYPES[axis],
            "unit": array_spec.calibration.unit_of(axis),
        }
        for index, axis in enumerate(array_spec.axes)
    ]


def _build_ome_metadata(array_spec: ArraySpec, level_count: int) -> dict[str, Any]:
    calibration = array_spec.calibration
    # Validators require scales that grow from level to level, so the signs of the axes that are
    # downsampled go into a transformation that all levels share.
    shared_flips = set("YX" if level_count > 1 else "") & set(calibration.flipped_axes)
    signs = {axis: -1.0 if axis in shared_flips else 1.0 for axis in array_spec.axes}
    scale = [signs[axis] * calibration.get_signed_step(axis) for axis in array_spec.axes]
    origin = [signs[axis] * calibration.origin.get(axis, 0.0) for axis in array_spec.axes]
    datasets = [
        {
            "path": str(level),
            "coordinateTransformations": [
                {"type": "scale", "scale": scale[:-2] + [step * 2**level for step in scale[-2:]]},
                {"type": "translation", "translation": origin},
            ],
        }
        for level in range(level_count)
    ]
    multiscale = {
        "name": array_spec.output,
        "axes": _build_axes_metadata(array_spec),
        "datasets": datasets,
    }
    if shared_flips:
        multiscale["coordinateTransformations"] = [{"type": "scale", "scale": [*signs.values()]}]
    metadata = {"multiscales": [multiscale]}
    image = (
        v05.LabelImage.model_validate(metadata | {"image-label": {}})
        if array_spec.output in LABEL_OUTPUTS
        else v05.Image.model_validate(metadata)
    )
    return image.model_dump(mode="json", by_alias=True, exclude_none=True)
