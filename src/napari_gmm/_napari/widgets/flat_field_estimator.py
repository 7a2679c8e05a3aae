"""The Estimate button beside Flat field."""

from functools import partial
from typing import Any

import numpy as np
from napari.layers import Image

from napari_gmm._napari.controllers.background_runner import BackgroundRunner, TaskContext
from napari_gmm._napari.controllers.request import RunRequest
from napari_gmm._napari.layers.output_layers import LayerSpec, OutputLayerManager
from napari_gmm._napari.layers.snapshot import LayerSnapshot
from napari_gmm._napari.layers.styles import compute_contrast_limits, get_layer_style
from napari_gmm._napari.widgets.input_fields import InputFields
from napari_gmm._napari.widgets.layout import create_button
from napari_gmm._utils.axis_codes import FRAME_AXES, remove_axes
lazy from napari_gmm._flat_field import estimate_flat_and_dark_field, estimate_flat_field

type _Fields = tuple[np.ndarray, float | np.ndarray]  # the flat field and the camera offset


class FlatFieldEstimator:
    """Estimates the illumination of the selected stack, and selects it as the flat field."""

    def __init__(self, fields: InputFields) -> None:
        self._fields = fields
        self.runner = BackgroundRunner()
        self.button = create_button(
            "Estimate",
            "Estimate one illumination from all frames of the image. It then serves any image of "
            "the same frame shape. An empty Dark field is filled in too.",
            self.runner,
            self._start_estimation,
        )

    def _start_estimation(self) -> None:
        request = self._fields.create_request(ignored_inputs=("flat_field", "scribbles"))
        self.runner.start_task(
            partial(_estimate_fields, request),
            partial(self._select_fields, request.snapshot),
            "Estimating the flat field…",
        )

    def _select_fields(self, snapshot: LayerSnapshot, estimates: _Fields) -> None:
        flat_field, offset = estimates
        fields = self._fields
        fields.flat_field.value = self._add_layer(snapshot, "flat_field", flat_field)
        message = f"Estimated from a stack of {snapshot.frame_count:,}. Press Run to use it."
        if isinstance(offset, np.ndarray) and offset.any():
            dark_field = np.broadcast_to(offset, flat_field.shape).astype(np.float32)
            fields.dark_field.value = self._add_layer(snapshot, "dark_field", dark_field)
        elif np.any(offset):
            fields.dark_level.value = float(f"{offset:.5g}")
        self.runner.show_message(message)

    def _add_layer(self, snapshot: LayerSnapshot, role: str, values: np.ndarray) -> Image:
        axes = remove_axes(snapshot.axes, FRAME_AXES)
        alignment = snapshot.align_output(axes)
        data = alignment.add_singleton_axes(values)
        style = get_layer_style(role, rgb=data.ndim > alignment.transform.ndim)
        style["contrast_limits"] = compute_contrast_limits(role, lambda: values)
        spec = LayerSpec(role, "image", data, alignment, axes, style)
        layer = OutputLayerManager(self._fields.viewer, snapshot).add_permanent_layer(spec)
        self._fields.reset_choices()
        return layer


def _estimate_fields(request: RunRequest, context: TaskContext) -> _Fields:
    """The returned offset is 0 if `request` has a dark field."""
    pixels = request.snapshot.pixels
    options: dict[str, Any] = request.read_auxiliary_arrays() | {
        "axes": request.snapshot.axes,
        "progress": context.report_progress,
        "cancel": context.cancel_event,
    }
    if "dark_field" in options:
        return estimate_flat_field(pixels, **options), 0.0
    return estimate_flat_and_dark_field(pixels, **options)
