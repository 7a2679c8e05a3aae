"""Starts runs and adds their outputs as layers. All of this runs on the main thread."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

from napari.components import ViewerModel
from napari.layers import Labels, Layer
from psygnal import Signal, SignalInstance
from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QWidget

from napari_gmm._napari.controllers.background_runner import (
    BackgroundRunner,
    contain_rendering_error,
)
from napari_gmm._napari.controllers.request import RunRequest
from napari_gmm._napari.controllers.segmentation_task import RunState, SegmentationTask
from napari_gmm._napari.layers.components import (
    count_components,
    get_default_component,
    select_component,
)
from napari_gmm._napari.layers.output_layers import (
    LayerSpec,
    OutputLayerManager,
    find_output_layer,
    get_output_role,
    move_to_top,
    rename_output,
)
from napari_gmm._napari.widgets.formatting import format_run_summary

_REDRAW_INTERVAL_MS = 250
_UPDATE_INTERVAL_MS = 10
_UNFINISHED_SUFFIX = " (unfinished)"

# Keyed by the labels layer, so that the Threshold and Local GMM widgets share one state per image.
_RUN_STATES: WeakKeyDictionary[Labels, RunState] = WeakKeyDictionary()
run_state_changed = SignalInstance()  # emitted for any widget's run, complete or not


def get_run_state(viewer: ViewerModel, image: Layer | None) -> RunState | None:
    """Return the state of the run that produced the labels layer of `image`, or None."""
    labels = None if image is None else find_output_layer(viewer, str(image.unique_id), "labels")
    return None if labels is None else _RUN_STATES.get(labels)


def set_run_state(labels: Labels, run_state: RunState) -> None:
    _RUN_STATES[labels] = run_state
    run_state_changed.emit()


class RunController:
    """Runs a SegmentationTask in `runner`, and updates the output layers during and after it."""

    labels_updated = Signal()  # a repeated run has shown its labels, before its other layers

    def __init__(self, viewer: ViewerModel, runner: BackgroundRunner, parent: QWidget) -> None:
        self._viewer = viewer
        self._runner = runner
        self._active_task: SegmentationTask | None = None
        self._incomplete_labels: Labels | None = None
        self._early_labels: Labels | None = None  # complete, but newer than the other layers
        self.is_computing_early_labels = False
        self._active_paint_layer: Labels | None = None  # selected again after the run
        # Adding a layer blocks the event loop, so one update is applied per timer event.
        self._pending_updates: deque[Callable[[], object]] = deque()
        self._update_timer = _create_timer(parent, _UPDATE_INTERVAL_MS, self._apply_next_update)
        self._redraw_timer = _create_timer(parent, _REDRAW_INTERVAL_MS, self._redraw_labels)
        # The class or channel that the user chose, by (image id, role). None denotes all.
        self._chosen_components: dict[tuple[str, str], int | None] = {}
        runner.finished.connect(self._on_task_stopped)
        runner.cancelled.connect(self._on_task_stopped)

    @property
    def is_busy(self) -> bool:
        return self._runner.is_result_expected or bool(self._pending_updates)

    def start_run(self, request: RunRequest) -> None:
        manager = OutputLayerManager(self._viewer, request.snapshot)
        labels = manager.find_layer("labels")
        is_labels_first = labels is not None and request.is_small_frame and not request.is_large
        if is_labels_first and labels is self._early_labels:
            self._pending_updates.clear()  # this run replaces them
        else:
            while self._pending_updates:
                self._apply_next_update()
            self._complete_early_labels()
        self._mark_unfinished()
        current_frame = request.snapshot.get_current_frame(self._viewer)
        task = SegmentationTask(request, current_frame, is_labels_first)
        self.is_computing_early_labels = is_labels_first
        self._active_task = task
        layer = self._viewer.layers.selection.active
        is_painting = isinstance(layer, Labels) and layer.mode != "pan_zoom"
        self._active_paint_layer = layer if is_painting and get_output_role(layer) is None else None
        on_start = partial(
            self._show_early_labels if is_labels_first else self._show_incomplete_labels, manager
        )
        self._runner.start_task(
            lambda context: task.compute_outputs(context, on_start),
            lambda outputs: self._queue_layer_updates(manager, task, *outputs),
            "Segmenting…",
        )

    def show_component(self, run_state: RunState, role: str, index: int | None) -> Layer:
        """Show class or channel `index` in the layer with `role`, in later runs too."""
        snapshot = run_state.request.snapshot
        self._chosen_components[snapshot.layer_id, role] = index
        manager = OutputLayerManager(self._viewer, snapshot)
        self._show_derived_layer(manager, run_state, run_state.derived_specs[role])
        return manager.find_layer(role)

    def _show_derived_layer(
        self, manager: OutputLayerManager, run_state: RunState, spec: LayerSpec
    ) -> None:
        snapshot = run_state.request.snapshot
        default_index = get_default_component(spec)
        index = self._chosen_components.get((snapshot.layer_id, spec.role), default_index)
        if index is not None and index >= count_components(spec, snapshot):
            index = default_index
        if spec.role != "histogram":  # the image may have been recalibrated since the run
            spec = replace(spec, alignment=snapshot.align_output(spec.axes))
        with contain_rendering_error(spec.role, manager.notes):
            settings = run_state.result.settings.model_dump(mode="json")
            manager.add_or_update_layer(select_component(spec, snapshot, index), settings)

    def update_current_frame(self) -> None:
        """Make the active task compute the displayed frame next."""
        if task := self._active_task:
            task.current_frame = task.request.snapshot.get_current_frame(self._viewer)

    def on_layer_removed(self, layer: Layer) -> None:
        """Cancel the run if `layer` is its input image or its incomplete labels."""
        if self._active_task is None:
            return
        is_input = str(layer.unique_id) == self._active_task.request.snapshot.layer_id
        if is_input or layer is self._incomplete_labels:
            self._runner.cancel_task()
            self._runner.show_message(f"Stopped, because layer {layer.name!r} was removed.")
            self._pending_updates.clear()
            self._active_task = None

    def _show_incomplete_labels(
        self, manager: OutputLayerManager, run_state: RunState, spec: LayerSpec
    ) -> None:
        layer = _show_labels_layer(manager, run_state, spec)
        layer.editable = False  # the brush and the worker would overwrite each other's chunks
        self._incomplete_labels = layer
        self._redraw_timer.start()
        run_state_changed.emit()

    def _show_early_labels(
        self, manager: OutputLayerManager, run_state: RunState, spec: LayerSpec
    ) -> None:
        self._early_labels = _update_labels_layer(manager, run_state, spec)
        self.is_computing_early_labels = False
        self.labels_updated.emit()

    def _complete_early_labels(self) -> None:
        """Finish a run that stopped after its labels, by removing the previous run's layers."""
        layer = self._early_labels
        self._early_labels = None
        if layer is not None and layer in self._viewer.layers:
            run_state = _RUN_STATES[layer]
            OutputLayerManager(self._viewer, run_state.request.snapshot).remove_derived_layers()
            layer.features = {}
            set_run_state(layer, replace(run_state, is_complete=True))

    def _redraw_labels(self) -> None:
        task = self._active_task
        if task and self._incomplete_labels and task.current_frame in task.updated_frames:
            task.updated_frames.clear()
            self._incomplete_labels.refresh(extent=False)

    def _queue_layer_updates(
        self,
        manager: OutputLayerManager,
        task: SegmentationTask,
        run_state: RunState,
        labels_spec: LayerSpec,
    ) -> None:
        manager.notes += task.notes
        self._runner.show_message("Adding the layers…")
        self._redraw_timer.stop()
        self._incomplete_labels = None
        specs = run_state.derived_specs
        updates = self._pending_updates
        is_shown = task.is_labels_first or run_state.request.is_large
        if manager.find_layer("labels") is not None and not is_shown:
            # First, so that a correction shows before the hidden layers are updated.
            updates.append(partial(_update_labels_layer, manager, run_state, labels_spec))
        updates.append(partial(manager.remove_derived_layers, specs))
        for spec in specs.values():
            updates.append(partial(self._show_derived_layer, manager, run_state, spec))
        updates.append(
            partial(self._show_complete_labels, manager, task.store_path, run_state, labels_spec)
        )
        self._update_timer.start()

    def _apply_next_update(self) -> None:
        if self._pending_updates:
            self._runner.call_reporting_errors(self._pending_updates.popleft())
        # Restart the interval, so that the event loop runs between updates of any duration.
        self._update_timer.stop()
        if self._pending_updates:
            self._update_timer.start()

    def _show_complete_labels(
        self, manager: OutputLayerManager, store_path: str, run_state: RunState, spec: LayerSpec
    ) -> None:
        self._active_task = None
        self._early_labels = None
        layer = _show_labels_layer(manager, run_state, spec)
        layer.editable = not layer.multiscale
        paint_layer = self._active_paint_layer
        self._active_paint_layer = None
        if paint_layer in self._viewer.layers:
            move_to_top(self._viewer, paint_layer)
            self._viewer.layers.selection.active = paint_layer
        summary = format_run_summary(run_state, store_path)
        self._runner.show_message(" ".join([summary, *manager.notes]).strip())
        run_state_changed.emit()

    def _on_task_stopped(self) -> None:
        """Clean up after a run that was cancelled or failed, unless another run follows."""
        if self._runner.has_pending_task or self._pending_updates:
            return
        if self._incomplete_labels is not None and self._active_task is not None:
            manager = OutputLayerManager(self._viewer, self._active_task.request.snapshot)
            manager.remove_derived_layers()
        self._mark_unfinished()
        self._complete_early_labels()
        self.is_computing_early_labels = False
        self._active_task = None

    def _mark_unfinished(self) -> None:
        self._redraw_timer.stop()
        layer = self._incomplete_labels
        self._incomplete_labels = None
        if layer is not None and layer in self._viewer.layers:
            rename_output(layer, layer.name + _UNFINISHED_SUFFIX)
            layer.refresh(extent=False)
            del _RUN_STATES[layer]  # or the inspector would continue the fit of its frame
            run_state_changed.emit()


def _update_labels_layer(
    manager: OutputLayerManager, run_state: RunState, spec: LayerSpec
) -> Labels:
    layer = manager.add_or_update_layer(spec, run_state.result.settings.model_dump(mode="json"))
    _RUN_STATES[layer] = run_state
    return layer


def _show_labels_layer(manager: OutputLayerManager, run_state: RunState, spec: LayerSpec) -> Labels:
    """Add or update the labels layer, move it to the top of the layer list and select it."""
    layer = _update_labels_layer(manager, run_state, spec)
    rename_output(layer, layer.name.removesuffix(_UNFINISHED_SUFFIX))
    layer.visible = True
    layer.features = {}
    if (histogram := manager.find_layer("histogram")) is not None:
        histogram.visible = False  # it covers the image
    move_to_top(manager.viewer, layer)
    manager.viewer.layers.selection.active = layer
    return layer


def _create_timer(parent: QWidget, interval_ms: int, callback: Callable[[], None]) -> QTimer:
    timer = QTimer(parent)
    timer.setInterval(interval_ms)
    timer.timeout.connect(callback)
    return timer
