"""Plots of a metric over time, and of the local GMM's energy per iteration."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
import pyqtgraph as pg
from qtpy.QtCore import Qt, Signal

from napari_gmm._napari.widgets.theme import ThemedPlot
from napari_gmm._rendering.palette import CLASS_COLORS

_FLAGGED_FRAME_COLOR = "#e5534b"
_MAX_ANTIALIASED_POINTS = 500  # wide, antialiased lines are slow to draw
_SNAP_DISTANCE_PIXELS = 6


class TimePlot(ThemedPlot):
    """One curve per label, with a marker above each flagged frame. A click selects a frame."""

    frame_clicked = Signal(int)  # the flat index of the frame

    def __init__(self) -> None:
        super().__init__()
        self.setLabel("bottom", "frame")
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        self.label_curves = [self.plot(connect="finite") for _ in CLASS_COLORS]
        self.flagged_frame_markers = pg.ScatterPlotItem(
            symbol="x", size=11, brush=_FLAGGED_FRAME_COLOR, pen=None
        )
        self.current_frame_line = pg.InfiniteLine()
        self.addItem(self.flagged_frame_markers)
        self.addItem(self.current_frame_line, ignoreBounds=True)
        self._frame_count = 0
        self.scene().sigMouseClicked.connect(self._on_mouse_clicked)

    def show_series(
        self,
        series_by_label: dict[int, np.ndarray],
        flagged_indices: Sequence[int],
        frame_count: int,
    ) -> None:
        """Plot `series_by_label`, whose arrays have shape (frame_count,) and NaN for no value."""
        self._frame_count = frame_count
        is_antialiased = frame_count <= _MAX_ANTIALIASED_POINTS
        for label, curve in enumerate(self.label_curves):
            curve.setData(series_by_label.get(label, []), antialias=is_antialiased)
            curve.setPen(self.get_label_color(label), width=2 if is_antialiased else 1)
        values = np.hstack([[], *series_by_label.values()])
        max_value = values[np.isfinite(values)].max(initial=0)
        self.flagged_frame_markers.setData(
            list(flagged_indices), [1.1 * max_value] * len(flagged_indices)
        )
        self.setXRange(0, max(frame_count - 1, 1))
        self.enableAutoRange(axis="y")

    def set_theme(self, theme_name: str) -> None:
        super().set_theme(theme_name)
        self.current_frame_line.setPen(self.get_translucent_text_color(160))

    def _on_mouse_clicked(self, event: Any) -> None:
        if not self._frame_count:
            return
        view_box = self.getViewBox()
        clicked_x = view_box.mapSceneToView(event.scenePos()).x()
        # A long series has many frames per screen pixel, so snap to a nearby flagged frame.
        flagged_indices = self.flagged_frame_markers.getData()[0]
        distances = np.abs(flagged_indices - clicked_x)
        max_distance = _SNAP_DISTANCE_PIXELS * view_box.viewPixelSize()[0]
        if distances.min(initial=np.inf) <= max_distance:
            clicked_x = flagged_indices[distances.argmin()]
        self.frame_clicked.emit(int(np.clip(round(clicked_x), 0, self._frame_count - 1)))


class ColumnPlot(ThemedPlot):
    """One column of a table against another."""

    def __init__(self) -> None:
        super().__init__()
        self.curve = self.plot(pen=pg.mkPen(CLASS_COLORS[1], width=2), connect="finite")

    def show_columns(self, table: Mapping[str, Any], x_name: str, y_name: str) -> None:
        is_antialiased = len(table[x_name]) <= _MAX_ANTIALIASED_POINTS
        x_values, y_values = (np.asarray(table[name], float) for name in (x_name, y_name))
        self.curve.setData(x_values, y_values, antialias=is_antialiased)
        self.setLabel("bottom", escape(x_name))
        self.setLabel("left", escape(y_name))


class EnergyPlot(ThemedPlot):
    """The energy of the local GMM after each iteration."""

    def __init__(self) -> None:
        super().__init__()
        self.setLabel("bottom", "round")
        self.curve = self.plot(pen=pg.mkPen(CLASS_COLORS[2], width=2), antialias=True)

    def show_energy(self, energy: Sequence[float]) -> None:
        self.curve.setData(np.arange(1, len(energy) + 1), np.asarray(energy, float))
