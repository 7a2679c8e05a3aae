"""Background tasks on a single frame: its histogram, its class statistics and its preview."""

from dataclasses import dataclass, replace
from math import prod
from threading import Event

import numpy as np

from napari_gmm._core.histogram import Histogram
from napari_gmm._core.inference.apply import get_class_labels
from napari_gmm._execution.frame_records import FrameRecord, create_record
from napari_gmm._napari.controllers.request import RunRequest
from napari_gmm._napari.controllers.segmentation_task import RunState
from napari_gmm._napari.layers.output_layers import LayerSpec
from napari_gmm._napari.layers.snapshot import LayerSnapshot
from napari_gmm._napari.layers.styles import get_layer_style
from napari_gmm._result import Result
from napari_gmm._settings import MAX_CLASSES
from napari_gmm._utils.axis_codes import FRAME_AXES, SPACE_AXES

MAX_PREVIEW_PIXELS = 4096**2


@dataclass(frozen=True, eq=False)
class FrameInspection:
    """What the inspector displays for one frame, and its preview layer if that is enabled."""

    run_state: RunState
    record: FrameRecord
    histogram: Histogram
    preview: LayerSpec | None = None

    @property
    def snapshot(self) -> LayerSnapshot:
        return self.run_state.request.snapshot

    @property
    def result(self) -> Result:
        return self.run_state.calibrated_result

    @property
    def is_complete(self) -> bool:
        """Whether the labels layer has this frame."""
        return self.run_state.is_complete

    @property
    def flat_index(self) -> int:
        return _compute_flat_index(self.record.index, self.result)

    @property
    def labels_by_brightness(self) -> list[int]:
        return get_class_labels(len(self.histogram.components), self.result.settings).tolist()


def is_preview_cropped(snapshot: LayerSnapshot) -> bool:
    """Return whether a frame has more than MAX_PREVIEW_PIXELS pixels."""
    return prod(snapshot.label_shape) > MAX_PREVIEW_PIXELS * snapshot.frame_count


def inspect_frame(run_state: RunState, frame: tuple[int, ...], cancel: Event) -> FrameInspection:
    snapshot = run_state.request.snapshot
    result = run_state.result
    histogram = result.histogram_of(frame, cancel)
    if run_state.is_complete:
        record = result.frames[_compute_flat_index(frame, result)]
    elif is_preview_cropped(snapshot):
        record = _estimate_record(result, frame, histogram)
    else:
        record = result.record(frame)
    return FrameInspection(run_state, record, histogram)


def _compute_flat_index(frame: tuple[int, ...], result: Result) -> int:
    # The extra axis of length 1 handles an image without frame axes.
    return int(np.ravel_multi_index((*frame, 0), (*result.axes.frame_shape, 1)))


def _estimate_record(result: Result, frame: tuple[int, ...], histogram: Histogram) -> FrameRecord:
    """Estimate class sizes from the fit's sample. Exact counts require labeling the whole frame."""
    fit = result.fit(frame)
    class_count = len(fit.weights)
    label_sums = np.zeros((MAX_CLASSES + 1, 1 + 2 * fit.means.shape[1]))
    if class_count:
        weights = fit.weights
        if histogram.sampled_name == "edge pixels":  # the fit's weights describe only those pixels
            class_by_bin = np.searchsorted(histogram.thresholds, histogram.centres)
            weights = np.bincount(class_by_bin, histogram.counts, class_count)
        pixel_counts = (weights / weights.sum() * histogram.counts.sum()).astype(np.int64)
        labels = get_class_labels(class_count, result.settings)
        # The sums of deviations are unknown without labels, so the statistics are the fit's.
        variances = np.diagonal(fit.covariances, axis1=1, axis2=2)
        label_sums[labels, 0] = pixel_counts
        label_sums[labels, 2::2] = pixel_counts[:, None] * variances
    record = create_record(frame, fit, label_sums, prod(result.axes.space_shape), result.settings)
    return replace(record, message=f"{record.message} Sizes are estimates.")


class PreviewCache:
    """Reuses one Result while the inputs are unchanged, so that each frame is fitted once."""

    def __init__(self) -> None:
        self._input_signature: tuple[object, ...] | None = None
        self._run_state: RunState | None = None

    def compute_preview(
        self, request: RunRequest, frame: tuple[int, ...], region: list[slice], cancel: Event
    ) -> FrameInspection:
        """Inspect `frame`, and label its `region`, which has one slice for each spatial axis."""
        run_state = self._get_run_state(request)
        snapshot = request.snapshot
        result = run_state.result
        labels = result.preview(frame, region, cancel=cancel)["labels"]
        start = np.zeros(len(snapshot.layer_axes))
        start[snapshot.find_axis_indices(FRAME_AXES)] = frame
        start[snapshot.find_axis_indices(SPACE_AXES)] = [axis_slice.start for axis_slice in region]
        crop_snapshot = replace(snapshot, transform=snapshot.transform.shift_origin(start))
        alignment = crop_snapshot.align_output(snapshot.label_axes)
        data = alignment.add_singleton_axes(np.expand_dims(labels, result.axes.frame_axes))
        layer_style = get_layer_style("preview")
        spec = LayerSpec("preview", "labels", data, alignment, snapshot.label_axes, layer_style)
        return replace(inspect_frame(run_state, frame, cancel), preview=spec)

    def _get_run_state(self, request: RunRequest) -> RunState:
        signature = request.compute_input_signature()
        if self._run_state is None or signature != self._input_signature:
            self._run_state = RunState(request, request.prepare_result(), is_complete=False)
            self._input_signature = signature
        elif request.settings != self._run_state.request.settings:
            result = self._run_state.result.with_settings(request.settings)
            self._run_state = RunState(request, result, is_complete=False)
        return self._run_state
