"""The other channels of a layer's file, which the reader opens as separate layers."""

from dataclasses import replace
from typing import Any

from napari.components import ViewerModel
from napari.layers import Image

from napari_gmm._napari.layers.reader import get_file_view
from napari_gmm._napari.layers.snapshot import get_level_data


def find_channel_layers(viewer: ViewerModel, layer: Image) -> dict[int, Image]:
    """Return the open layers of the file of `layer` by channel index, including `layer`.

    The result is empty unless `layer` is one channel of a file.
    """
    view = get_file_view(layer)
    if view is None or view.channel is None:
        return {}
    return {
        other_view.channel: other
        for other in (*reversed(viewer.layers), layer)
        if isinstance(other, Image)
        and (other_view := get_file_view(other))
        and other_view.image is view.image
        and other_view.channel is not None
    }


def get_file_channels(viewer: ViewerModel, layer: Image, level: int) -> dict[str, Any]:
    """Return the array of each channel of the file of `layer` by name, in the file's order.

    A channel whose layer was removed is read from the file. The result is empty unless `layer` is
    one channel of a file.
    """
    view = get_file_view(layer)
    if view is None or view.channel is None:
        return {}
    image = view.image
    layers = find_channel_layers(viewer, layer)
    names = image.channel_names or map(str, range(image.get_axis_length("C")))
    return {
        name: get_level_data(layers[index], level)
        if index in layers
        else replace(view, channel=index).arrange_pixels((image.data, *image.levels)[level])
        for index, name in enumerate(names)
    }
