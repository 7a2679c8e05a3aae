"""The two Channel fields: for a layer's channel axis, and for the layers of a file's channels."""

from collections.abc import Sequence
from typing import Any

from magicgui.widgets import ComboBox
from napari.components import ViewerModel

from napari_gmm._napari.layers.file_channels import find_channel_layers
from napari_gmm._napari.layers.snapshot import (
    LayerSnapshot,
    format_channel_caption,
    read_channel_names,
)
from napari_gmm._napari.widgets.choice_fields import limit_combo_box_width

_TOOLTIP = "The channel to segment."


class ChannelComboBox(ComboBox):
    """Selects a channel by name. The value is its index, or None for all channels."""

    def __init__(self, method: str) -> None:
        self._method = method
        self._empty_caption = ""
        self._captions: list[str] = []
        super().__init__(
            choices=self._get_choices, name="channel", label="Channel", tooltip=_TOOLTIP
        )
        limit_combo_box_width(self)

    @property
    def value(self) -> Any:
        return super().value

    @value.setter
    def value(self, index: Any) -> None:
        # An index that the image lacks is listed too, so that Run reports it.
        if isinstance(index, int) and index >= len(self._captions):
            self._captions += [f"channel {i}" for i in range(len(self._captions), index + 1)]
            self.reset_choices()
        ComboBox.value.fset(self, index)  # type: ignore[attr-defined]

    def list_channels(self, snapshot: LayerSnapshot | None) -> None:
        """List the channels of `snapshot`, and hide the field unless there is a choice."""
        index = self.value
        names = [] if snapshot is None else snapshot.get_channel_names()
        self._captions = list(map(format_channel_caption, names))
        self._empty_caption = "all, jointly"
        if self._method == "threshold":
            self._empty_caption = (
                "(choose one)" if snapshot and "C" in snapshot.axes else "luminance"
            )
        self.visible = len(names) > 1 or index is not None
        with self.changed.blocked():
            self.choices = []
            self.reset_choices()
            self.value = index

    def _get_choices(self, _: Any = None) -> list[tuple[str, int | None]]:
        choices = [(caption, index) for index, caption in enumerate(self._captions)]
        return [(self._empty_caption, None), *choices]


class FileChannelComboBox(ComboBox):
    """Selects one of the layers of a file's channels by name, by changing `image_field`."""

    def __init__(self, viewer: ViewerModel, image_field: ComboBox) -> None:
        super().__init__(label="Channel", tooltip=_TOOLTIP, gui_only=True)
        self._viewer = viewer
        limit_combo_box_width(self)
        self._image_field = image_field
        self.native.activated.connect(self._select_image)

    def list_layers(self, image_layers: Sequence[Any]) -> None:
        """List the file's channels if `image_layers` is one of them, and otherwise hide."""
        is_one_layer = len(image_layers) == 1
        layers = find_channel_layers(self._viewer, image_layers[0]) if is_one_layer else {}
        self.choices = []
        self.choices = [
            (format_channel_caption(read_channel_names(layers[index])[0]), layers[index])
            for index in sorted(layers)
        ]
        self.visible = len(layers) > 1
        if self._image_field.value in self.choices:
            self.value = self._image_field.value

    def _select_image(self) -> None:
        self._image_field.value = self.value
