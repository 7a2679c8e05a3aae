"""Opens the files of a directory as the slices or frames of one image."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_gmm._errors import InputError
from napari_gmm._utils.axis_codes import UNKNOWN_AXIS, remove_axes
from napari_gmm.io._calibration import Calibration
from napari_gmm.io._formats import detect_format, is_nifti_pair_data_file
from napari_gmm.io._image import Image
from napari_gmm.io._lazy_arrays import StackedArray, rearrange_axes, translate_read_errors


def list_image_files(directory: Path) -> list[Path]:
    """Return the visible image files and stores in `directory`, in natural sort order."""
    with translate_read_errors(directory):
        paths = [path for path in directory.iterdir() if not path.name.startswith(".")]
    image_paths = [
        path for path in paths if detect_format(path) and not is_nifti_pair_data_file(path)
    ]
    return sorted(image_paths, key=_get_natural_key)


def has_only_dicom_images(directory: Path) -> bool:
    """Return whether `directory` has DICOM files and no other image. It may have subdirectories."""
    file_formats = map(detect_format, filter(Path.is_file, list_image_files(directory)))
    return set(file_formats) == {"dicom"}


def _get_natural_key(path: Path) -> tuple[list[int | str], str]:
    """Return a sort key that ignores case and compares digit sequences as integers."""
    parts = re.split(r"(\d+)", path.name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name


def stack_files(directory: Path, images_by_file: list[list[Image]], stack_axis: str) -> list[Image]:
    """Return one stack per position of the files, or raise `InputError` if their layouts differ."""
    if not images_by_file:
        raise InputError(f"{directory.name} holds no image file to stack. Check the path.")
    first_images = images_by_file[0]
    for images in images_by_file:
        if difference := _find_difference(first_images, images):
            raise InputError(
                f"The files of {directory.name} cannot be stacked: {images[0].path.name} differs "
                f"from {first_images[0].path.name} in {difference}. Move it to another directory."
            )
    for image in first_images:
        if (length := image.get_axis_length(stack_axis)) > 1:
            raise InputError(
                f"stack_axis={stack_axis!r}, but {image.path.name} has that axis, of length "
                f"{length}. Choose another stack_axis, or open the file itself."
            )
    return [
        stack_images(directory, images, stack_axis) for images in zip(*images_by_file, strict=True)
    ]


def _find_difference(expected_images: list[Image], actual_images: list[Image]) -> str | None:
    """Return a phrase for the first property that prevents stacking, or None."""
    if len(actual_images) != len(expected_images):
        return f"its image count ({len(actual_images)}, expected {len(expected_images)})"
    for expected, actual in zip(expected_images, actual_images, strict=True):
        for name, expected_value, actual_value in (
            ("shape", expected.data.shape, actual.data.shape),
            ("axes", expected.axes, actual.axes),
            ("dtype", expected.data.dtype, actual.data.dtype),
            ("output name", expected.output, actual.output),
        ):
            if actual_value != expected_value:
                return f"its {name} ({actual_value}, expected {expected_value})"
        shape_by_axis = dict(zip(expected.axes, expected.data.shape, strict=True))
        if expected.calibration.find_grid_mismatch(
            actual.calibration, shape_by_axis, check_position=False
        ):
            return f"its pixel size ({actual.spacing}, expected {expected.spacing})"
    return None


def stack_images(directory: Path, images: Sequence[Image], stack_axis: str) -> Image:
    """Stack images of one layout along a first axis, which replaces a singleton `stack_axis`."""
    first_image = images[0]
    dropped_axis = "" if stack_axis == UNKNOWN_AXIS else stack_axis
    pixel_axes = remove_axes(first_image.axes, "S")

    def stack_arrays(arrays: list[Any], axes: str) -> StackedArray:
        axis_order = [axis for axis, code in enumerate(axes) if code != dropped_axis]
        return StackedArray([rearrange_axes(array, axis_order) for array in arrays])

    opaque = None
    indices = None
    if any(image.opaque is not None for image in images):
        all_opaque = np.broadcast_to(True, tuple(map(first_image.get_axis_length, pixel_axes)))
        masks = [all_opaque if image.opaque is None else image.opaque for image in images]
        opaque = stack_arrays(masks, pixel_axes)
    if all(image.indices is not None for image in images):
        indices = stack_arrays([image.indices for image in images], pixel_axes)
    return replace(
        first_image,
        data=stack_arrays([image.data for image in images], first_image.axes),
        axes=stack_axis + remove_axes(first_image.axes, dropped_axis),
        path=directory,
        calibration=_get_stack_calibration(first_image, stack_axis),
        parts=tuple(part for image in images for part in image.parts or (image.path,)),
        opaque=opaque,
        indices=indices,
        levels=(),
        level_calibrations=(),
    )


def _get_stack_calibration(image: Image, stack_axis: str) -> Calibration:
    """Return the calibration of `image`, with the step of `stack_axis` if the file states one."""
    calibration = image.stack_calibration or image.calibration
    codes = image.axes + stack_axis
    if image.stack_calibration is None and calibration.spacing.get(stack_axis) == 1:
        codes = remove_axes(codes, stack_axis)  # formats write 1 for an axis of length 1
    return calibration.renamed(dict(zip(codes, codes, strict=True)))
