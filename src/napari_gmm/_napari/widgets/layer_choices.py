"""Fields that select layers, and keep the selection when a layer is renamed or reordered."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from magicgui.widgets import CheckBox, ComboBox, Container
from napari.components import LayerList
from napari.layers import Layer

from napari_gmm._napari.widgets.choice_fields import limit_combo_box_width


@dataclass(frozen=True)
class RemovedLayer:
    """The placeholder value of an optional field whose selected layer was removed."""

    name: str


class LayerComboBox(ComboBox):
    """Selects one of the `layers` that satisfy `predicate`, or None if `is_optional`."""

    def __init__(
        self,
        layers: LayerList,
        predicate: Callable[[Layer], bool],
        is_optional: bool,
        empty_caption: str = "(none)",
        **options: Any,
    ) -> None:
        def get_choices(_: Any) -> list[tuple[str, Any]]:
            layer_choices = [(layer.name, layer) for layer in reversed(layers) if predicate(layer)]
            if not is_optional:
                return layer_choices
            placeholder_choices: list[tuple[str, Any]] = [(empty_caption, None)]
            if removed_layer := self._removed_layer:
                placeholder_choices.append((f"(removed) {removed_layer.name}", removed_layer))
            return placeholder_choices + layer_choices

        self._is_selectable = lambda layer: layer in layers and predicate(layer)
        self._removed_layer: RemovedLayer | None = None
        super().__init__(choices=get_choices, **options)
        limit_combo_box_width(self)

    def reset_choices(self, *_: Any) -> None:
        previous_value = self.value
        new_value = previous_value
        if isinstance(previous_value, Layer) and not self._is_selectable(previous_value):
            new_value = RemovedLayer(previous_value.name)
        self._removed_layer = new_value if isinstance(new_value, RemovedLayer) else None
        with self.changed.blocked():
            super().reset_choices()
            if new_value in self.choices:
                self.value = new_value
        if self.value is not previous_value:
            self.changed.emit(self.value)


class LayerCheckBoxList(Container):
    """A checkbox for each of the `layers` that satisfies `predicate`. Hidden while it is empty.

    The checkbox of a removed layer remains for as long as it is checked.
    """

    def __init__(
        self, layers: LayerList, predicate: Callable[[Layer], bool], **options: Any
    ) -> None:
        self._get_selectable_layers = lambda: [layer for layer in layers if predicate(layer)]
        self._layers = layers
        self._checkbox_by_layer: dict[Layer, CheckBox] = {}
        super().__init__(labels=False, **options)
        self.margins = (0, 0, 0, 0)

    @property
    def value(self) -> list[Layer]:
        return [layer for layer, checkbox in self._checkbox_by_layer.items() if checkbox.value]

    @value.setter
    def value(self, layers: list[Layer]) -> None:
        for layer, checkbox in self._checkbox_by_layer.items():
            checkbox.value = layer in layers

    def reset_choices(self, *_: Any) -> None:
        previous_value = self.value
        removed_layers = [layer for layer in previous_value if layer not in self._layers]
        listed_layers = self._get_selectable_layers() + removed_layers
        for layer in self._checkbox_by_layer.keys() - set(listed_layers):
            self.remove(self._checkbox_by_layer.pop(layer))
        for layer in listed_layers:
            if layer not in self._checkbox_by_layer:
                self._checkbox_by_layer[layer] = CheckBox()
                self._checkbox_by_layer[layer].min_width = 1  # a long name is clipped
                self.append(self._checkbox_by_layer[layer])
            prefix = "(removed) " if layer in removed_layers else ""
            self._checkbox_by_layer[layer].text = prefix + layer.name.replace("&", "&&")
        self.visible = bool(listed_layers)
        if self.value != previous_value:
            self.changed.emit(self)
