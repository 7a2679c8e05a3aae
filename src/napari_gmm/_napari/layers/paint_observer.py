"""Notification of completed brush strokes, and of their undo and redo."""

from collections.abc import Callable, Hashable
from math import prod

from napari.layers import Labels
from qtpy.QtCore import Qt, QTimer
from qtpy.QtWidgets import QApplication, QWidget

from napari_gmm._napari.layers.output_layers import compute_fingerprint

_DEBOUNCE_INTERVAL_MS = 30
_MAX_CHECKSUM_PIXELS = 2**25  # larger layers would delay every move of a slider


class PaintObserver:
    """Calls `on_edited` after the data of the observed layer has changed and the mouse is up."""

    def __init__(self, parent: QWidget, on_edited: Callable[[], None]) -> None:
        self.layer: Labels | None = None
        self._on_edited = on_edited
        self._fingerprint: Hashable = None
        self._is_edited = False
        self._timer = QTimer(parent)
        self._timer.setSingleShot(True)
        self._timer.setInterval(_DEBOUNCE_INTERVAL_MS)
        self._timer.timeout.connect(self._on_timeout)
        parent.destroyed.connect(self._disconnect_layer)

    @property
    def is_pending(self) -> bool:
        return self._timer.isActive()

    def observe_layer(self, layer: Labels | None) -> None:
        """Observe only `layer`, and take its current data as unedited."""
        self._disconnect_layer()
        self._timer.stop()
        self.layer = layer
        self._is_edited = False
        self._fingerprint = self._compute_fingerprint()
        if layer is not None:
            layer.events.paint.connect(self._on_painted)
            layer.events.data.connect(self._on_painted)
            layer.events.set_data.connect(self._on_redrawn)

    def _disconnect_layer(self) -> None:
        if self.layer is not None:
            self.layer.events.paint.disconnect(self._on_painted)
            self.layer.events.data.disconnect(self._on_painted)
            self.layer.events.set_data.disconnect(self._on_redrawn)
            self.layer = None

    def _compute_fingerprint(self) -> Hashable:
        if self.layer is None or prod(self.layer.data.shape) > _MAX_CHECKSUM_PIXELS:
            return None
        return compute_fingerprint(self.layer.data)

    def _on_painted(self) -> None:
        self._is_edited = True
        self._timer.start()

    def _on_redrawn(self) -> None:
        """Undo and redo emit only `set_data`, which every move of a slider emits too."""
        self._timer.start()

    def _on_timeout(self) -> None:
        if QApplication.mouseButtons() != Qt.MouseButton.NoButton:
            self._timer.start()
            return
        fingerprint = self._compute_fingerprint()
        if self._is_edited or fingerprint != self._fingerprint:
            self._is_edited = False
            self._fingerprint = fingerprint
            self._on_edited()
