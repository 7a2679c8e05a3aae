"""The Show row: one button for each layer that explains the labels, and Keep."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from magicgui.widgets import ComboBox, PushButton
from napari.components import ViewerModel
from napari.layers import Layer

from napari_gmm._napari.controllers.background_runner import BackgroundRunner
from napari_gmm._napari.controllers.run_controller import RunController
from napari_gmm._napari.controllers.segmentation_task import RunState
from napari_gmm._napari.layers.components import count_components
from napari_gmm._napari.layers.output_layers import OUTPUT_KEY, OutputLayerManager
from napari_gmm._napari.layers.snapshot import format_channel_caption
from napari_gmm._napari.layers.styles import (
    PER_CLASS_ROLES,
    convert_output_to_role,
    is_objects_role,
)
from napari_gmm._napari.widgets.choice_fields import limit_combo_box_width
from napari_gmm._napari.widgets.layout import create_button, create_column, create_row

_TOOLTIP_BY_ROLE = {
    "histogram": "Show the histogram and the fitted classes in place of the image.",
    "bias": "Show the illumination: red is brighter than average, and blue is darker.",
    "membership": "Show how strongly each pixel belongs to the objects.",
}
_UNLISTED_ROLES = ("additive_background", "volume_fractions")  # no button, but a list of components


class LayerSwitcher:
    """Shows one explanatory layer at a time in place of the labels. A second click returns."""

    def __init__(
        self,
        viewer: ViewerModel,
        output_names: Collection[str],
        runner: BackgroundRunner,
        run_controller: RunController,
        get_run_state: Callable[[], RunState | None],
    ) -> None:
        self._viewer = viewer
        self._runner = runner
        self._run_controller = run_controller
        self._get_run_state = get_run_state
        available_roles = set(map(convert_output_to_role, output_names))
        self.buttons: dict[str, PushButton] = {
            role: create_button(
                role.capitalize(),
                f"{tooltip} Click again to return.",
                runner,
                partial(self._toggle_layer, role),
            )
            for role, tooltip in _TOOLTIP_BY_ROLE.items()
            if role in available_roles
        }
        for button in self.buttons.values():
            button.native.setCheckable(True)
        self.keep = create_button(
            "Keep", "Keep this run's layers, to compare them with the next.", runner, self._keep_run
        )
        self.component = ComboBox(tooltip="The class or channel that the layer shows.")
        limit_combo_box_width(self.component)
        self.container = create_column(
            [create_row([*self.buttons.values(), self.keep]), self.component], labels=False
        )
        self._layers: dict[str, Layer] = {}
        self._hidden_layers: list[Layer] = []
        self.component.native.activated.connect(self._on_component_activated)
        self.container.native.destroyed.connect(self._disconnect_layers)
        self.refresh_buttons()

    def refresh_buttons(self) -> None:
        """Follow the selected image's current output layers."""
        self._disconnect_layers()
        manager = self._create_manager()
        self._layers = {
            role: layer
            for role in (*self.buttons, *_UNLISTED_ROLES)
            if manager is not None and (layer := manager.find_layer(role)) is not None
        }
        for layer in self._layers.values():
            layer.events.visible.connect(self._on_visibility_changed)
        self.keep.enabled = manager is not None
        self._on_visibility_changed()

    def hide_histogram_in_3d(self) -> None:
        if self._viewer.dims.ndisplay == 3 and "histogram" in self._layers:
            self._layers["histogram"].visible = False

    def _disconnect_layers(self) -> None:
        for layer in self._layers.values():
            layer.events.visible.disconnect(self._on_visibility_changed)
        self._layers = {}

    def _create_manager(self) -> OutputLayerManager | None:
        run_state = self._get_run_state()
        if run_state is None or not run_state.is_complete:
            return None
        return OutputLayerManager(self._viewer, run_state.request.snapshot)

    def _get_visible_roles(self) -> list[str]:
        return [role for role, layer in self._layers.items() if layer.visible]

    def _toggle_layer(self, role: str) -> None:
        is_shown = not self._layers[role].visible
        for other_role, layer in self._layers.items():
            layer.visible = is_shown and other_role == role
        if is_shown:
            self._hide_labels()

    def _hide_labels(self) -> None:
        if manager := self._create_manager():
            for role, layer in manager.list_layers().items():
                if layer.visible and (role in ("labels", "preview") or is_objects_role(role)):
                    layer.visible = False
                    self._hidden_layers.append(layer)

    def _on_visibility_changed(self) -> None:
        visible_roles = self._get_visible_roles()
        for role, button in self.buttons.items():
            button.enabled = role in self._layers
            button.native.setChecked(role in visible_roles)
        if "histogram" in visible_roles:  # also after a click on its eye in the layer list
            self._viewer.dims.ndisplay = 2
            self._hide_labels()
        while self._hidden_layers and not visible_roles:
            self._hidden_layers.pop().visible = True
        self._list_components()

    def _list_components(self) -> None:
        run_state = self._get_run_state()
        role = next(reversed(self._get_visible_roles()), "")
        spec = run_state.derived_specs.get(role) if run_state else None
        choices: list[tuple[str, Any]] = []
        if run_state and spec and (count := count_components(spec, run_state.request.snapshot)):
            if role in PER_CLASS_ROLES:
                first_label = int(run_state.result.settings.background == "none")
                captions = [f"label {first_label + index}" for index in range(count)]
                captions = [*captions, "all classes, on a slider"]
            else:
                names = run_state.request.snapshot.get_channel_names()
                captions = [*map(format_channel_caption, names[:count]), "all channels"]
            choices = list(zip(captions, [*range(count), None], strict=True))
        self.component.visible = bool(choices)
        if choices:
            self.component.choices = choices
            self.component.value = self._layers[role].metadata[OUTPUT_KEY]["component"]

    def _on_component_activated(self) -> None:
        self._runner.call_reporting_errors(self._show_component)

    def _show_component(self) -> None:
        run_state = self._get_run_state()
        assert run_state is not None
        role = self._get_visible_roles()[-1]
        index = self.component.value
        layer = self._run_controller.show_component(run_state, role, index)
        layer.visible = True
        if role in PER_CLASS_ROLES and index is None:
            dims = self._viewer.dims
            dims.set_point(dims.ndim - layer.ndim, layer.data.shape[0] - 1)
        self.refresh_buttons()
        self._hide_labels()

    def _keep_run(self) -> None:
        manager = self._create_manager()
        assert manager is not None
        manager.keep_layers()
        self._runner.show_message(
            f"Kept as {manager.find_layer('labels').name!r}, drawn as outlines. The next run adds "
            "new layers."
        )
