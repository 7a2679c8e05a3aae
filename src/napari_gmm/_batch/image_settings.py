"""Resolves the settings of a batch for each image, whose file may define axes and spacing."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from napari_gmm._batch.object_sizes import get_object_sizes
from napari_gmm._batch.sources import detect_image_format
from napari_gmm._errors import InputError
from napari_gmm._settings import Settings
from napari_gmm._utils.axis_codes import SPACE_AXES, UNKNOWN_AXIS, remove_axes, select_axes
from napari_gmm.io import Image

if TYPE_CHECKING:
    from napari_gmm._result import Model


def is_single_plane(image: Image) -> bool:
    return image.axes in ("YX", "YXS")


def has_stacks(images: Sequence[Image]) -> bool:
    return not all(map(is_single_plane, images))


def has_unitless_sizes(settings: Settings, has_objects: bool) -> bool:
    """Return whether the unit of sizes such as `min_size` depends on each image's calibration."""
    sizes = get_object_sizes(settings)
    if not (sizes and (has_objects or "object_diameter" in sizes)):
        return False
    return settings.unit is None and settings.spacing is None


def resolve_unit(
    settings: Settings, images: Sequence[Image], model: Model | None, has_objects: bool
) -> Settings:
    """Return `settings` with the files' unit, if `spacing` or a size is set without `unit`."""
    has_unitless_spacing = settings.unit is None and settings.spacing is not None
    if not (has_unitless_spacing or has_unitless_sizes(settings, has_objects)):
        return settings
    batch_has_stacks = has_stacks(images)
    file_name_by_unit: dict[str | None, str] = {}
    for unresolved_image in images:
        with suppress(InputError):  # the image's task reports the error
            image, _ = resolve_image_settings(unresolved_image, settings, model, batch_has_stacks)
            unit = image.calibration.unit if settings.spacing or image.spacing else None
            file_name_by_unit.setdefault(unit, image.path.name)
    if len(file_name_by_unit) > 1:
        name = "spacing" if settings.spacing else next(iter(get_object_sizes(settings)))
        flag = name if "." in name else f"--{name.replace('_', '-')}"
        units = ", ".join(f"{name}: {unit or 'none'}" for unit, name in file_name_by_unit.items())
        raise InputError(
            f"{flag} is ambiguous, because the files have different units ({units}). Give its "
            "unit with --unit, as in --unit um, or run the files of each unit separately."
        )
    return settings.model_copy(update={"unit": next(iter(file_name_by_unit), None)})


def resolve_image_settings(
    image: Image, settings: Settings, model: Model | None, batch_has_stacks: bool
) -> tuple[Image, Settings]:
    """Return `image` and `settings` with the final axes, and `spacing` in the order of those."""
    axes = settings.axes and settings.axes.upper()
    spacing = settings.spacing
    if axes is None and model is not None and UNKNOWN_AXIS in image.axes:
        model_axes = model.settings.axes or ""
        axes = model_axes if len(model_axes) == len(image.axes) else None
    if axes is not None and _is_axes_override_ignored(image, axes, batch_has_stacks):
        requested_axes = select_axes(axes, SPACE_AXES)
        file_axes = select_axes(image.axes, SPACE_AXES)
        if spacing and len(spacing) == len(requested_axes) and set(file_axes) <= set(axes):
            spacing = tuple(spacing[requested_axes.index(axis)] for axis in file_axes)
        axes = None
    image = image.with_axes(axes)
    return image, settings.model_copy(update={"axes": image.axes, "spacing": spacing})


def describe_spacing_override(image: Image, settings: Settings) -> str:
    """Return a notice if `settings.spacing` differs from the file's spacing, and otherwise "".

    Without it, settings that were saved for one image would silently rescale another.
    """
    file_spacing = image.spacing
    spacing = settings.spacing
    if file_spacing is None or spacing is None or image.calibration.unit is None:
        return ""
    converted = image.calibration.convert_unit(settings.unit).steps(image.axes) or file_spacing
    is_comparable = len(spacing) in (1, len(file_spacing))
    if is_comparable and np.allclose(converted, spacing, rtol=1e-4, atol=0):
        return ""
    values = " ".join(f"{pixel_size:.4g}" for pixel_size in file_spacing)
    unit = image.calibration.unit
    return f"The spacing given replaces its own ({values} {unit}): spacing={spacing} is used."


def describe_size_unit(image: Image, settings: Settings) -> str:
    """Return a notice of the unit in which unitless sizes, such as `min_size`, apply to `image`.

    A settings file cannot store "pixels": in released files, no unit means that of each image.
    """
    sizes = ", ".join(f"{name}={value:g}" for name, value in get_object_sizes(settings).items())
    if image.spacing is None:
        return (
            f"{sizes} is in pixels, because the image has no pixel size. It is saved without a "
            "unit, so on a calibrated image it would be in the file's unit, such as µm²."
        )
    return (
        f"{sizes} has no unit, so it is in the unit of this file's pixel size "
        f"({image.calibration.unit or 'unnamed'}), not in pixels. To set its unit, give --unit."
    )


def _is_axes_override_ignored(image: Image, axes: str, batch_has_stacks: bool) -> bool:
    """Return whether `image` keeps the axes of its file although the settings have `axes`."""
    if detect_image_format(image) in ("nifti", "mgh"):  # a viewer displays their XYZ as ZYX
        requested_pattern = re.sub(f"[{SPACE_AXES}]", ".", axes)
        file_pattern = re.sub(f"[{SPACE_AXES}]", ".", image.axes)
        is_permutation = sorted(axes) == sorted(image.axes)
        return is_permutation and requested_pattern in (file_pattern, file_pattern[::-1])
    # Axes that describe the stacks of a batch do not apply to its 2D images.
    return batch_has_stacks and is_single_plane(image) and len(remove_axes(axes, "S")) > 2
