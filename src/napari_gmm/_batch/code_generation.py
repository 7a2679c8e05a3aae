"""Generates the Python call and the command line that reproduce a run."""

import json
import math
import os
import shlex
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from napari_gmm._batch.object_sizes import get_object_sizes
from napari_gmm._settings import Settings
from napari_gmm._utils.axis_codes import SPACE_AXES, UNKNOWN_AXIS, select_axes
from napari_gmm._utils.units import convert_value
from napari_gmm.io._file_view import FileView
from napari_gmm.io._image import Image

FilePath = str | PathLike[str]

# PowerShell also ends a single-quoted string at a typographic quote.
_POWERSHELL_QUOTES = "'\u2018\u2019\u201a\u201b"


def generate_python_call(
    settings: Settings,
    path: FilePath | None = None,
    *,
    position: int | None = None,
    stack_axis: str | None = None,
    image: str = "image",
    arrays: Mapping[str, str] | None = None,
) -> str:
    """Return a script that segments the file at `path`, or else the expression `image`.

    `arrays` maps "mask", "scribbles" and "flat_field" to Python expressions.
    """
    keywords = {name: repr(value) for name, value in _get_non_default_values(settings).items()}
    keywords.update(arrays or {})
    if path is not None:
        read_keywords = {"axes": settings.axes, "position": position, "stack_axis": stack_axis}
        read_arguments = [f", {name}={value!r}" for name, value in read_keywords.items() if value]
        image = f"gmm.read({os.fspath(path)!r}{''.join(read_arguments)})"
        keywords.pop("axes", None)
    arguments = "".join(f", {name}={value}" for name, value in keywords.items())
    script = f"import napari_gmm as gmm\n\nresult = gmm.{settings.method}({image}{arguments})"
    return script if settings.objects is None else f"{script}\nobjects = result.objects()"


def generate_command_line(
    settings: Settings,
    path: FilePath | None = None,
    *,
    stack_axis: str | None = None,
    files: Mapping[str, FilePath] | None = None,
) -> str:
    """Return a command that segments `path`, quoted for this platform's shell.

    `files` maps "mask", "scribbles" and "flat_field" to paths.
    """
    input_token = "IMAGE_OR_FOLDER" if path is None else _format_path_argument(path)
    tokens = ["napari-gmm", _hyphenate_name(settings.method), input_token, "--output", "results"]
    flags = _get_non_default_values(settings)
    if stack_axis is not None:
        flags["stack_axis"] = stack_axis
    if settings.objects is not None:
        object_flags = flags.pop("objects")
        flags |= {"outputs": "objects"} | object_flags
    for name, value in flags.items():
        if isinstance(value, bool):
            tokens.append(f"--{'' if value else 'no-'}{_hyphenate_name(name)}")
        elif name == "children":
            tokens += ["--children", json.dumps(value)]
        else:
            values = value if isinstance(value, tuple) else (value,)
            tokens += [f"--{_hyphenate_name(name)}", *map(str, values)]
    for role, auxiliary_path in (files or {}).items():
        tokens += [f"--{_hyphenate_name(role)}", _format_path_argument(auxiliary_path)]
    return " ".join(map(_quote_for_powershell if os.name == "nt" else shlex.quote, tokens))


def convert_layer_settings(settings: Settings, views: Sequence[FileView]) -> Settings | None:
    """Convert the `settings` of a run on layers to the axes of the file that `views` display.

    Several views are channels, and `settings.axes` then starts with C. Return None if no settings
    select the same pixels from the file.
    """
    view = views[0]
    image = view.image
    is_multichannel = len(views) > 1
    layer_axes = (settings.axes or "").upper()
    if is_multichannel:
        layer_axes = layer_axes[1:]
    if len(layer_axes) != len(view.axis_order) or any(other.image is not image for other in views):
        return None
    changes: dict[str, Any] = {}
    if is_multichannel:
        channel_count = image.data.shape[image.axes.index("C")] if "C" in image.axes else 0
        if [other.channel for other in views] != list(range(channel_count)):
            return None
    elif view.channel is not None:
        if settings.channel is not None:
            return None
        changes["channel"] = view.channel
    # An axis that the layer lacks keeps its code, unless that is unknown or used by the layer.
    axis_codes = ["I" if code in layer_axes + UNKNOWN_AXIS else code for code in image.axes]
    for axis, code in zip(view.axis_order, layer_axes, strict=True):
        axis_codes[axis] = code
    file_axes = "".join(axis_codes)
    changes["axes"] = None if file_axes == image.axes else file_axes
    space_axes = select_axes(layer_axes, SPACE_AXES)
    spacing_by_axis = dict(zip(space_axes, settings.spacing or (), strict=False))
    changes |= _resolve_spacing(settings, spacing_by_axis, image.with_axes(file_axes))
    return settings.model_copy(update=changes)


def _resolve_spacing(
    settings: Settings, spacing_by_axis: dict[str, float], image: Image
) -> dict[str, Any]:
    """Return `spacing` and `unit`, each None where the file's calibration gives the same values."""
    file_unit = image.calibration.unit
    unit = settings.unit or file_unit
    file_spacing = {
        axis: convert_value(pixel_size, file_unit, unit) if file_unit and unit else pixel_size
        for axis, pixel_size in image.calibration.spacing.items()
        if axis in SPACE_AXES
    }
    space_axes = select_axes(image.axes, SPACE_AXES)
    spacing = tuple((file_spacing | spacing_by_axis).get(axis, 1.0) for axis in space_axes)
    if image.spacing is None:
        is_implied = settings.unit is None and set(spacing) == {1.0}
    else:
        is_implied = all(map(math.isclose, spacing, (file_spacing[axis] for axis in space_axes)))
    if not is_implied:
        return {"spacing": spacing, "unit": settings.unit}
    # Object sizes keep their unit, so that they are converted for files that have another unit.
    needs_unit = image.spacing is not None and (get_object_sizes(settings) or unit != file_unit)
    return {"spacing": None, "unit": unit if needs_unit else None}


def _get_non_default_values(settings: Settings) -> dict[str, Any]:
    values = settings.model_dump(exclude_defaults=True)
    children = settings.objects.children if settings.objects else ()
    for index, child in enumerate(children):  # `method` is a default, but selects the class
        values["objects"]["children"][index]["settings"]["method"] = child.settings.method
    return values


def _hyphenate_name(name: str) -> str:
    return name.replace("_", "-")


def _format_path_argument(path: FilePath) -> str:
    """Prefix "./" to a `path` that starts with a hyphen, which would be parsed as a flag."""
    text = os.fspath(path)
    return f"./{text}" if text.startswith("-") else text


def _quote_for_powershell(token: str) -> str:
    if token and all(character.isalnum() or character in "-_./:\\" for character in token):
        return token
    for quote in _POWERSHELL_QUOTES:
        token = token.replace(quote, 2 * quote)
    return f"'{token}'"
