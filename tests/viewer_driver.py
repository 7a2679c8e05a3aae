"""Simulated user input for the docked widgets, and test data shared by the viewer tests."""

import threading

import dask.array as da
import numpy as np
from qtpy.QtCore import QPointF, Qt
from qtpy.QtGui import QMouseEvent
from qtpy.QtWidgets import QApplication

TIMEOUT_MS = 300_000  # includes JIT compilation of the kernels
_MOUSE_EVENT_INTERVAL_MS = 20  # pyqtgraph discards move events above its rate limit
LAYER_TRANSFORM = {
    "scale": (0.5, -0.25),
    "translate": (7.0, -3.0),
    "rotate": 20,
    "shear": (0.2,),
    "affine": [[1, 0, 4], [0, 1, -9], [0, 0, 1]],
    "units": ("um", "um"),
    "axis_labels": ("y", "x"),
}


class WidgetDriver:
    """Sends mouse events to a segmentation widget and waits for its background tasks."""

    def __init__(self, viewer, widget, qtbot):
        self.viewer = viewer
        self.widget = widget
        self.qtbot = qtbot

    @property
    def message(self):
        """The status message below the Run button."""
        return self.widget.runner.message_label.value

    def wait_until(self, condition):
        self.qtbot.waitUntil(condition, timeout=TIMEOUT_MS)

    def wait_until_idle(self):
        self.wait_until(lambda: not self.widget.busy)

    def click_button(self, button, wait=True):
        self.qtbot.mouseClick(button.native, Qt.MouseButton.LeftButton)
        if wait:
            self.wait_until_idle()

    def run_segmentation(self):
        """Click Run, and return the labels layer of the selected image."""
        self.click_button(self.widget.run)
        layer_name = f"{self.widget.image.value.name} labels"
        assert layer_name in self.viewer.layers, self.message
        assert "Unexpected" not in self.message
        return self.viewer.layers[layer_name]

    def show_all_components(self, role):
        """Show the layer with `role`, choose all classes or channels, and return the layer."""
        switcher = self.widget.switcher
        self.click_button(switcher.buttons[role])
        choose_item(switcher.component, len(switcher.component.choices) - 1)
        return self.viewer.layers[f"{self.widget.image.value.name} {role}"]

    def measure_objects(self, table="Objects", **settings):
        """Set fields of the Measure section, click Measure objects, and return a table."""
        measure = self.widget.measure
        measure.form.update(settings)
        self.click_button(measure.objects)
        message = measure.runner.message_label.value
        assert message.startswith("Found"), message
        measure.tables.chooser.value = table
        return measure.tables.current_table.columns

    def drag_mouse(self, plot, *x_values):
        """Press at the first of `x_values` (in plot coordinates), move to each, and release."""
        left_button = Qt.MouseButton.LeftButton
        no_button = Qt.MouseButton.NoButton
        events = [
            (QMouseEvent.Type.MouseMove, x_values[0], no_button, no_button),
            (QMouseEvent.Type.MouseButtonPress, x_values[0], left_button, left_button),
            *((QMouseEvent.Type.MouseMove, x, no_button, left_button) for x in x_values[1:]),
            (QMouseEvent.Type.MouseButtonRelease, x_values[-1], left_button, no_button),
        ]
        for event_type, x, button, pressed_buttons in events:
            view_position = QPointF(x, np.mean(plot.viewRange()[1]))
            position = QPointF(plot.mapFromScene(plot.getViewBox().mapViewToScene(view_position)))
            event = QMouseEvent(
                event_type,
                position,
                plot.viewport().mapToGlobal(position),
                button,
                pressed_buttons,
                Qt.KeyboardModifier.NoModifier,
            )
            QApplication.sendEvent(plot.viewport(), event)
            self.qtbot.wait(_MOUSE_EVENT_INTERVAL_MS)
        self.wait_until_idle()

    def stop_runners(self):
        """Cancel all background tasks, and wait until they have stopped."""
        runners = self.widget.runners
        for runner in runners:
            runner.cancel_task()
        self.wait_until(lambda: not any(runner.is_busy for runner in runners))


def choose_item(combo_box, index):
    """Select an item as a click does, which also emits `activated`."""
    combo_box.native.setCurrentIndex(index)
    combo_box.native.activated.emit(index)


def assert_aligned(layer, image):
    """Assert that both layers map pixel indices to the same world coordinates and units."""
    for pixel_index in ((0, 0), (63, 0), (11, 79)):
        actual = layer.data_to_world((0,) * (layer.ndim - 2) + pixel_index)
        expected = image.data_to_world((0,) * (image.ndim - 2) + pixel_index)
        np.testing.assert_allclose(actual[-2:], expected[-2:], atol=1e-6)
    assert layer.units[-2:] == image.units[-2:]
    assert layer.axis_labels[-2:] == image.axis_labels[-2:]


class BlockingTimeSeries:
    """A lazy time series, `data`, whose reads block until the frame is in `allowed_frames`."""

    def __init__(self, pixels):
        self.pixels = pixels
        self.read_frame_indices = []
        self.allowed_frames = set(range(len(pixels)))
        self._condition = threading.Condition()
        self.data = da.map_blocks(
            self._read_frame,
            chunks=((1,) * len(pixels), *zip(pixels.shape[1:])),
            meta=pixels[:0],
            name=f"blocking-{id(self)}",
        )

    def allow_frames(self, frame_indices):
        """Replace `allowed_frames`, and wake the blocked reads."""
        with self._condition:
            self.allowed_frames = set(frame_indices)
            self._condition.notify_all()

    def _read_frame(self, block_id=None):
        frame_index = block_id[0]
        with self._condition:
            self.read_frame_indices.append(frame_index)
            self._condition.wait_for(lambda: frame_index in self.allowed_frames, timeout=60)
        return self.pixels[frame_index : frame_index + 1]
