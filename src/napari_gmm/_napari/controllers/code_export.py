"""Export of the input fields as Python, a command line or settings that reproduce the labels."""

from napari.layers import Layer

from napari_gmm._batch import code_generation
from napari_gmm._napari.controllers.recalibration import read_measured_settings
from napari_gmm._napari.layers.auxiliary import exclude_transparent
from napari_gmm._napari.layers.reader import find_png_jpeg_view, get_file_view
from napari_gmm._napari.layers.snapshot import get_level_data
from napari_gmm._napari.widgets.input_fields import InputFields, convert_auxiliary_layer
from napari_gmm._settings import Settings
from napari_gmm._utils.auxiliary_roles import CAMERA_FIELD_ROLES
from napari_gmm.io._file_view import FileView
from napari_gmm.io._formats import detect_format


def generate_python_code(fields: InputFields) -> str:
    """Return a script if the only input is one file, and otherwise a call for napari's console."""
    settings = read_measured_settings(fields)
    snapshot = fields.create_snapshot()
    file_input = _get_file_settings(fields)
    dark_level = fields.read_dark_level()
    expressions = {} if dark_level is None else {"dark_field": repr(dark_level)}
    if file_input and not fields.get_auxiliary_layers():
        view, file_settings = file_input
        return code_generation.generate_python_call(
            file_settings, view.path, position=view.position, arrays=expressions
        )
    imports = set()
    channels = [_format_data_expression(layer, snapshot.level) for layer in fields.image_layers]
    image_expression = channels[0]
    if len(channels) > 1:
        imports.add("import numpy as np\n")
        image_expression = f"np.stack([{', '.join(channels)}])"
    image_layer = fields.image_layers[0]
    axes = snapshot.layer_axes + snapshot.rgb_axis_code
    grid_arguments = f"{_format_layer_expression(image_layer)}, {axes!r}, {snapshot.level}"
    for name, layer in fields.get_auxiliary_layers().items():
        if convert_auxiliary_layer(name, layer, snapshot) is get_level_data(layer, snapshot.level):
            expressions[name] = _format_data_expression(layer, snapshot.level)
        else:
            function = "align_camera_field" if name in CAMERA_FIELD_ROLES else "resample_layer"
            imports.add(f"from napari_gmm.layers import {function}\n")
            layer_expression = _format_layer_expression(layer)
            expressions[name] = f"{function}({layer_expression}, {grid_arguments})"
    if exclude_transparent(None, image_layer, snapshot) is not None:
        imports.add("from napari_gmm.layers import exclude_transparent_pixels\n")
        mask_argument = f", mask={expressions['mask']}" if "mask" in expressions else ""
        expressions["mask"] = f"exclude_transparent_pixels({grid_arguments}{mask_argument})"
    if file_input and file_input[0].channel is not None and settings.objects is not None:
        view, file_settings = file_input  # the table has the file's other channels too
        call = code_generation.generate_python_call(
            file_settings, view.path, position=view.position, arrays=expressions
        )
    else:
        call = code_generation.generate_python_call(
            settings, image=image_expression, arrays=expressions
        )
    return "".join(sorted(imports)) + call


def generate_command(fields: InputFields) -> tuple[str, str]:
    """Return the command line, and instructions if it contains placeholders for paths."""
    placeholders = {name: f"{name.upper()}_FILE" for name in fields.get_auxiliary_layers()}
    if file_input := _get_file_settings(fields):
        view, settings = file_input
        path = view.path
    else:
        settings = read_measured_settings(fields)
        path = None
    command = code_generation.generate_command_line(settings, path, files=placeholders)
    if (dark_level := fields.read_dark_level()) is not None:
        command += f" --dark-field={dark_level!r}"
    if path is not None and not placeholders:
        return command, ""
    return (
        command,
        "Save the input layers, and replace the uppercase placeholders with their paths.",
    )


def get_settings_to_save(fields: InputFields) -> Settings:
    """Return the settings, without a redundant `spacing`, which would override every file's."""
    if file_input := _get_file_settings(fields):
        _, settings = file_input
        return settings
    settings = read_measured_settings(fields)
    view = get_file_view(fields.image_layers[0]) if len(fields.image_layers) == 1 else None
    if view is not None and view.channel is not None:  # of a directory or a pyramid level
        settings = settings.model_copy(update={"axes": None, "channel": view.channel})
    is_isotropic = len(set(settings.spacing or ())) < 2
    if fields.form.fields["spacing"].value is None and is_isotropic and settings.unit is None:
        return settings.model_copy(update={"spacing": None})
    return settings


def _get_file_settings(fields: InputFields) -> tuple[FileView, Settings] | None:
    """Return the image's file and the equivalent settings for it, or None if there is none."""
    if fields.level.value:
        return None
    settings = read_measured_settings(fields)
    views = [view for layer in fields.image_layers if (view := _find_view(layer, settings))]
    if not views or len(views) < len(fields.image_layers):
        return None
    if detect_format(views[0].path) is None:  # a stack of the files in a directory
        return None
    file_settings = code_generation.convert_layer_settings(settings, views)
    return None if file_settings is None else (views[0], file_settings)


def _find_view(layer: Layer, settings: Settings) -> FileView | None:
    """Return the view of the file that has the values which `settings` select from `layer`."""
    if view := get_file_view(layer):
        return view
    if layer.data.shape[-1] == 4 and layer.rgb and not (settings.axes or "").endswith("S"):
        return None  # the fourth sample is declared a channel, but the file reader drops it
    return find_png_jpeg_view(layer)


def _format_layer_expression(layer: Layer) -> str:
    return f"viewer.layers[{layer.name!r}]"


def _format_data_expression(layer: Layer, level: int) -> str:
    level_index = f"[{min(level, len(layer.data) - 1)}]" if layer.multiscale else ""
    return f"{_format_layer_expression(layer)}.data{level_index}"
