"""Updates the preview and the frame inspection when the slider, camera or settings change."""

from functools import partial

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Layer
from psygnal import Signal
from qtpy.QtWidgets import QWidget
from superqt.utils import QSignalThrottler

from napari_gmm._napari.controllers.background_runner import BackgroundRunner
from napari_gmm._napari.controllers.frame_task import (
    MAX_PREVIEW_PIXELS,
    FrameInspection,
    PreviewCache,
    inspect_frame,
    is_preview_cropped,
)
from napari_gmm._napari.controllers.run_controller import get_run_state
from napari_gmm._napari.layers.output_layers import OutputLayerManager
from napari_gmm._napari.layers.snapshot import LayerSnapshot
from napari_gmm._napari.widgets.input_fields import InputFields
from napari_gmm._utils.axis_codes import SPACE_AXES

_THROTTLE_INTERVAL_MS = 40  # changes within this interval cause one request


class PreviewController:
    """Inspects the displayed frame in the background, and owns the preview layer."""

    frame_inspected = Signal(object)  # a FrameInspection, or None if there is no preview or run

    def __init__(self, viewer: ViewerModel, fields: InputFields, parent: QWidget) -> None:
        self._viewer = viewer
        self._fields = fields
        self.runner = BackgroundRunner()
        self._preview_cache: PreviewCache | None = None  # None while the preview is disabled
        self._layer_manager: OutputLayerManager | None = None
        self._preview_layer: Layer | None = None
        self._hidden_labels: Layer | None = None
        self._request_key: tuple[object, ...] | None = None
        self._is_refresh_deferred = False
        self._is_refresh_scheduled = False
        self._throttler = QSignalThrottler(QSignalThrottler.EmissionPolicy.Trailing, parent)
        self._throttler.setTimeout(_THROTTLE_INTERVAL_MS)
        self._throttler.triggered.connect(self._on_throttler_triggered)
        self.runner.finished.connect(self._on_task_stopped)
        self.runner.failed.connect(self._cancel_preview)

    @property
    def is_busy(self) -> bool:
        return self._is_refresh_scheduled or self.runner.is_result_expected

    def is_live_preview(self, layer: Layer) -> bool:
        """Return whether `layer` is the preview layer that this controller updates."""
        return layer is self._preview_layer

    def set_preview_enabled(self, enabled: bool) -> None:
        self._preview_cache = PreviewCache() if enabled else None
        self._cancel_preview()
        self.schedule_refresh()

    def schedule_refresh(self) -> None:
        self._is_refresh_scheduled = True
        self._throttler.throttle()

    def on_camera_changed(self) -> None:
        if self._layer_manager is not None and is_preview_cropped(self._layer_manager.snapshot):
            self.schedule_refresh()

    def _on_throttler_triggered(self) -> None:
        self._is_refresh_scheduled = False
        self.runner.call_reporting_errors(self._request_inspection)

    def _request_inspection(self) -> None:
        image = self._fields.image.value
        request_key: tuple[object, ...]
        if self._preview_cache is not None and image is not None:
            request = self._fields.create_request()
            frame = request.snapshot.get_current_frame(self._viewer)
            region = _compute_preview_region(self._viewer, image, request.snapshot)
            # Without the offset, or dragging its slider would cancel every preview.
            settings = request.settings.model_copy(update={"boundary_offset": 0.0})
            request_key = (request.version, settings, frame)
            task = partial(self._preview_cache.compute_preview, request, frame, region)
        elif run_state := get_run_state(self._viewer, image):
            frame = run_state.request.snapshot.get_current_frame(self._viewer)
            request_key = (id(run_state), frame)
            task = partial(inspect_frame, run_state, frame)
        else:
            self._cancel_preview()
            self.frame_inspected.emit(None)
            return
        # Panning must not cancel the fit of a large frame, since the new region needs the same fit.
        is_same_request = request_key == self._request_key
        self._is_refresh_deferred = is_same_request and self.runner.is_result_expected
        if not self._is_refresh_deferred:
            self._request_key = request_key
            self.runner.start_task(
                lambda context: task(context.cancel_event), self._show_inspection
            )

    def _on_task_stopped(self) -> None:
        if self._is_refresh_deferred:
            self._is_refresh_deferred = False
            self.schedule_refresh()

    def _show_inspection(self, inspection: FrameInspection) -> None:
        image = self._fields.image.value
        if image is None or str(image.unique_id) != inspection.snapshot.layer_id:
            return
        if inspection.preview is not None:
            self._show_preview(inspection)
        self.frame_inspected.emit(inspection)

    def _show_preview(self, inspection: FrameInspection) -> None:
        assert inspection.preview is not None
        snapshot = inspection.snapshot
        if self._layer_manager and self._layer_manager.snapshot.layer_id != snapshot.layer_id:
            self._remove_preview()
        self._layer_manager = OutputLayerManager(self._viewer, snapshot)
        previous_selection = list(self._viewer.layers.selection)
        settings = inspection.result.settings.model_dump(mode="json")
        self._preview_layer = None  # so that its replacement is not handled as a user's removal
        layer = self._layer_manager.add_or_update_layer(inspection.preview, settings)
        self._preview_layer = layer
        layer.editable = False
        if layer not in previous_selection and layer in self._viewer.layers.selection:
            self._viewer.layers.selection = previous_selection  # the user may be painting
        labels = self._layer_manager.find_layer("labels")
        if labels is not None and labels.visible and self._hidden_labels is None:
            labels.visible = False
            self._hidden_labels = labels

    def _cancel_preview(self) -> None:
        self.runner.cancel_task()
        self._remove_preview()

    def _remove_preview(self) -> None:
        layer_manager = self._layer_manager
        hidden_labels = self._hidden_labels
        # Cleared first, since removing the layer emits events that call this controller.
        self._layer_manager = None
        self._hidden_labels = None
        self._preview_layer = None
        if layer_manager is not None:
            layer_manager.remove_layers(["preview"])
        if hidden_labels is not None:
            hidden_labels.visible = True


def _compute_preview_region(
    viewer: ViewerModel, image: Image, snapshot: LayerSnapshot
) -> list[slice]:
    """Return one slice for each spatial axis.

    The region is the whole frame if that has at most MAX_PREVIEW_PIXELS pixels, and otherwise at
    most that many pixels around the center of the visible area.
    """
    start = np.zeros(len(snapshot.shape), int)
    stop = np.array(snapshot.shape)
    if is_preview_cropped(snapshot):
        displayed_axes = np.subtract(viewer.dims.displayed, viewer.dims.ndim - image.ndim)
        displayed_axes = displayed_axes[displayed_axes >= 0]
        factors = image.downsample_factors[:, displayed_axes]
        level_ratio = factors[image.data_level] / factors[snapshot.level]
        low, high = (image.corner_pixels[:, displayed_axes] + [[0], [1]]) * level_ratio
        center = (low + high) / 2
        radius = np.minimum(high - low, MAX_PREVIEW_PIXELS ** (1 / len(displayed_axes))) / 2
        sizes = np.take(snapshot.shape, displayed_axes)
        start = snapshot.get_current_pixel(viewer)
        stop = start + 1
        start[displayed_axes] = np.floor(center - radius).clip(0, sizes - 1)
        stop[displayed_axes] = np.ceil(center + radius).clip(start[displayed_axes] + 1, sizes)
    space_axes = snapshot.find_axis_indices(SPACE_AXES)
    return [slice(int(start[axis]), int(stop[axis])) for axis in space_axes]
