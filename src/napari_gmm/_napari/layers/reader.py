"""The napari reader: files open with their calibration, and saved outputs in their own style."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
lazy from napari.utils.notifications import show_info
lazy from napari_builtins.io import magic_imread

from napari_gmm._errors import InputError
from napari_gmm._napari.layers.directory_reader import stack_matching_images
from napari_gmm._utils.axis_codes import SPACE_AXES, UNKNOWN_AXIS
from napari_gmm.io import read_all
from napari_gmm.io._embedded_metadata import LABEL_OUTPUTS
from napari_gmm.io._file_stack import has_only_dicom_images
from napari_gmm.io._file_view import FileView, build_file_views
from napari_gmm.io._formats import detect_format, is_zarr_store, split_suffix
from napari_gmm.io._image import Image
from napari_gmm.io._reader import read_directory
lazy from napari_gmm._napari.layers.styles import (
    compute_contrast_limits,
    convert_output_to_role,
    get_layer_style,
)

LayerData = tuple[Any, dict[str, Any], str]

# Keys of `layer.metadata`: the provenance of an output layer, and the FileView of an opened file.
OUTPUT_KEY = "napari_gmm"
_PER_CLASS_OUTPUTS = ("memberships", "volume_fractions")
_COLORMAPPED_OUTPUTS = (*_PER_CLASS_OUTPUTS, "bias", "flat_field", "uncertainty", "edges")
FILE_KEY = "napari_gmm_file"
_AXIS_LABELS = {"I": "image", "C": "channel", "S": "channel"}
_CHANNEL_COLORMAPS = ("gray", "magenta", "cyan", "yellow", "red", "blue")  # green is for labels
# Up to this side length, labels open without their pyramid, since napari cannot paint on one.
_MAX_PAINTABLE_SIDE = 8192
_MAX_EAGER_POSITIONS = 8
_MAX_SAMPLE_SIDE = 1024


def get_file_view(layer: Any) -> FileView | None:
    """Return the view of the file that `layer` was read from, or None.

    An output layer has the FILE_KEY of its image, but was not read from that file.
    """
    view = layer.metadata.get(FILE_KEY)
    if view is None or OUTPUT_KEY in layer.metadata:
        return None
    shape = tuple(view.image.data.shape[axis] for axis in view.axis_order)
    return view if tuple(layer.data.shape) == shape else None


def find_png_jpeg_view(layer: Any) -> FileView | None:
    """Return a view of the PNG or JPEG file from which another plugin read `layer`, or None.

    The file is decoded, and must have the pixels and the transparency of `layer`. Readers differ in
    EXIF orientation, 16-bit color and palettes, and `layer.data` may have been edited.
    """
    path = layer.source.path
    if not path or layer.multiscale or detect_format(Path(path)) != "png_jpeg":
        return None
    has_alpha = layer.rgb and layer.data.shape[-1] == 4
    try:
        (image,) = read_all(path)
        if image.data.shape != ((*layer.data.shape[:-1], 3) if has_alpha else layer.data.shape):
            return None
        file_pixels = np.asarray(image.data)
        file_opaque = True if image.opaque is None else np.asarray(image.opaque)
        pixels = np.asarray(layer.data)
    except InputError, OSError:
        return None
    opaque = pixels[..., 3] != 0 if has_alpha else True
    colors = pixels[..., :3] if has_alpha else pixels
    if colors.dtype != file_pixels.dtype or not np.array_equal(colors, file_pixels):
        return None
    return FileView(image, tuple(range(pixels.ndim))) if np.all(opaque == file_opaque) else None


def get_reader(path: str | list[str]) -> Callable[[str], list[LayerData]] | None:
    """Return the reader of `path`, or None for URLs, PNG, JPEG and a list of files to stack."""
    if isinstance(path, list) or "://" in str(path):
        return None
    file_format = detect_format(Path(path))
    if file_format is None and Path(path).is_dir() and not has_only_dicom_images(Path(path)):
        return read_directory_layers
    return None if file_format in (None, "png_jpeg") and not Path(path).is_dir() else read_layers


def read_layers(path: str) -> list[LayerData]:
    return _build_file_layers(Path(path), read_all(path))


def read_directory_layers(path: str) -> list[LayerData]:
    """Return one stack if all images have one layout, and otherwise the layers of each file."""
    directory = Path(path)
    images_by_file = read_directory(directory)
    if not images_by_file:  # it is empty, or has only formats that `read_all` does not support
        return [(magic_imread(path), {"name": directory.name}, "image")]
    if stack := stack_matching_images(directory, list(chain(*images_by_file))):
        return list(_iter_layer_data([stack], split_suffix(directory)[0]))
    return [
        layer for images in images_by_file for layer in _build_file_layers(images[0].path, images)
    ]


def _build_file_layers(path: Path, images: list[Image]) -> list[LayerData]:
    stem = split_suffix(path)[0]
    layers = list(_iter_layer_data(images, stem))
    labels_directory = path / "labels"  # the OME-Zarr group of the image's labels
    if labels_directory.is_dir():
        for store in filter(is_zarr_store, sorted(labels_directory.iterdir())):
            layers += _iter_layer_data(read_all(store), f"{stem} {store.name}")
    return layers


def _iter_layer_data(images: list[Image], stem: str) -> Iterator[LayerData]:
    for notice in dict.fromkeys(image.notice for image in images if image.notice):
        show_info(f"{stem}: {notice}")
    for image in images:
        pixels = (image.loaded_if_small() if len(images) <= _MAX_EAGER_POSITIONS else image).data
        layer_type = "labels" if image.output in LABEL_OUTPUTS else "image"
        for view in map(_hide_alpha, build_file_views(image)):
            levels = [view.arrange_pixels(level) for level in (pixels, *image.levels)]
            if layer_type == "labels" and max(levels[0].shape[-2:]) <= _MAX_PAINTABLE_SIDE:
                del levels[1:]
            options = _get_transform_options(view) | _get_style_options(view, levels[-1])
            options |= {"name": _format_layer_name(stem, view), "metadata": {FILE_KEY: view}}
            options |= {"multiscale": len(levels) > 1, "visible": (image.position or 1) == 1}
            yield (levels if len(levels) > 1 else levels[0]), options, layer_type


def _hide_alpha(view: FileView) -> FileView:
    """Select the gray sample of a gray-alpha image. Its alpha is in `Image.opaque`."""
    axes = view.image.axes
    if view.image.opaque is None or "S" not in axes or _is_rgb(view):
        return view
    return replace(view, axis_order=tuple(axis for axis in view.axis_order if axes[axis] != "S"))


def _format_layer_name(stem: str, view: FileView) -> str:
    parts = [stem]
    if view.image.name or view.position:
        parts.append(view.image.name or f"position {view.position}")
    if view.channel is not None:
        names = view.image.channel_names
        parts.append(names[view.channel] if names else f"channel {view.channel}")
    return " ".join(parts)


def _is_rgb(view: FileView) -> bool:
    return view.axes.endswith("S")


def _get_transform_options(view: FileView) -> dict[str, Any]:
    axes = view.axes.removesuffix("S")
    calibration = view.calibration
    # A spatial axis of unknown spacing, usually Z, is displayed with the spacing of X.
    default_spacing = dict.fromkeys(SPACE_AXES, calibration.spacing.get("X", 1.0))
    axis_labels = _AXIS_LABELS | ({"C": "class"} if view.image.output in _PER_CLASS_OUTPUTS else {})
    return {
        "scale": [
            calibration.get_signed_step(code, default_spacing.get(code, 1.0)) for code in axes
        ],
        "translate": [calibration.origin.get(code, 0.0) for code in axes],
        "units": [
            (calibration.unit if code in SPACE_AXES else calibration.unit_of(code)) or "pixel"
            for code in axes
        ],
        "axis_labels": [
            f"axis {index}" if code == UNKNOWN_AXIS else axis_labels.get(code, code.lower())
            for index, code in enumerate(axes)
        ],
    }


def _get_style_options(view: FileView, coarsest_level: Any) -> dict[str, Any]:
    output_name = view.image.output
    if output_name in LABEL_OUTPUTS:
        return get_layer_style("labels") if output_name == "labels" else {}
    options: dict[str, Any] = {"rgb": _is_rgb(view)}
    read_sample = partial(_read_center_crop, coarsest_level, _is_rgb(view))
    if output_name in _COLORMAPPED_OUTPUTS:
        options["colormap"] = get_layer_style(convert_output_to_role(output_name))["colormap"]
        options["contrast_limits"] = compute_contrast_limits(output_name, read_sample)
        return options
    if view.channel is not None:
        options["colormap"] = _CHANNEL_COLORMAPS[view.channel % len(_CHANNEL_COLORMAPS)]
        options["blending"] = "additive"
    if not isinstance(coarsest_level, np.ndarray):  # napari would read many planes to find limits
        options["contrast_limits"] = compute_contrast_limits("corrected", read_sample)
    return options


def _read_center_crop(data: Any, is_rgb: bool) -> np.ndarray:
    """Return the center of the middle plane, at most `_MAX_SAMPLE_SIDE` pixels on a side."""
    shape = data.shape[: len(data.shape) - is_rgb]
    plane_index = [size // 2 for size in shape[:-2]]
    crop_slices = [
        slice(max((size - _MAX_SAMPLE_SIDE) // 2, 0), (size + _MAX_SAMPLE_SIDE) // 2)
        for size in shape[-2:]
    ]
    return np.asarray(data[*plane_index, *crop_slices], float)
