"""The channels and stains of an image whose objects can be counted in its segmented objects."""

import re
from typing import Any, get_args

from napari.components import ViewerModel
from napari.layers import Image

from napari_gmm._napari.layers.file_channels import find_channel_layers, get_file_channels
from napari_gmm._napari.layers.output_layers import OUTPUT_KEY, find_output_layer
from napari_gmm._napari.layers.snapshot import LayerSnapshot, format_channel_caption
from napari_gmm._settings import ChildSegmentation, Settings, Stain, ThresholdSettings
from napari_gmm._settings_file import create_settings

_INHERITED_SETTINGS = dict.fromkeys(("axes", "spacing", "unit", "frame_interval"))


def list_child_candidates(
    viewer: ViewerModel, image: Image, snapshot: LayerSnapshot, settings: Settings
) -> dict[str, ChildSegmentation]:
    """Return a child for each channel and stain that `settings` does not segment, by caption."""
    candidates: dict[str, Settings] = {}
    if snapshot.rgb_axis_code == "S" and (settings.stain or settings.background == "bright"):
        candidates = {
            stain: ThresholdSettings(stain=stain)
            for stain in get_args(Stain)
            if stain != settings.stain
        }
    layers = find_channel_layers(viewer, image)
    names = list(get_file_channels(viewer, image, snapshot.level)) or snapshot.get_channel_names()
    for index, name in enumerate(names):
        layer = layers.get(index)
        if layer is not image and index != settings.channel:
            run_settings = None if layer is None else _read_run_settings(viewer, layer)
            run_settings = run_settings or ThresholdSettings(background=settings.background)
            child_settings = run_settings.model_copy(update={"channel": index})
            candidates[format_channel_caption(name)] = child_settings
    return {
        caption: ChildSegmentation(name=_convert_to_identifier(caption), settings=child_settings)
        for caption, child_settings in candidates.items()
    }


def _read_run_settings(viewer: ViewerModel, image: Image) -> Settings | None:
    """Return the settings of the objects of `image`, or else of its labels, or None."""
    for role in ("objects", "labels"):
        if (layer := find_output_layer(viewer, str(image.unique_id), role)) is not None:
            values: dict[str, Any] = layer.metadata[OUTPUT_KEY]["settings"] | _INHERITED_SETTINGS
            if "objects" in values:
                values["objects"] = values["objects"] | {"children": ()}
            return create_settings(values)
    return None


def _convert_to_identifier(caption: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", caption).strip("_")
    return name if name[:1].isalpha() and not name.startswith("object") else f"channel_{name}"
