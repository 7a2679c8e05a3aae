"""The base class of plots that use the colors of napari's theme."""

import pyqtgraph as pg
from napari.utils.theme import get_theme
from qtpy.QtGui import QColor

from napari_gmm._rendering.palette import CLASS_COLORS

PLOT_HEIGHT = 160


class ThemedPlot(pg.PlotWidget):
    """A small plot that neither pans nor zooms, so that the mouse wheel still scrolls the dock."""

    def __init__(self) -> None:
        super().__init__(enableMenu=False)
        self.text_color = QColor("gray")
        self.setMouseEnabled(False, False)
        self.hideButtons()
        self.setFixedHeight(PLOT_HEIGHT)
        self.setStyleSheet(f"padding: 0; border: none; min-height: {PLOT_HEIGHT}px")
        for axis_name in ("left", "bottom"):
            self.getAxis(axis_name).enableAutoSIPrefix(False)
            self.getAxis(axis_name).setStyle(maxTickLevel=1, maxTextLevel=0)

    def set_theme(self, theme_name: str) -> None:
        theme = get_theme(theme_name)
        self.text_color = QColor(theme.text.as_hex())
        self.setBackground(theme.background.as_hex())
        for axis_name in ("left", "bottom"):
            self.getAxis(axis_name).setPen(self.get_translucent_text_color(110))
            self.getAxis(axis_name).setTextPen(self.text_color)

    def get_label_color(self, label: int) -> QColor:
        """Return the labels layer's color for `label`, or the text color for transparent 0."""
        return QColor(CLASS_COLORS[label]) if label else self.text_color

    def get_translucent_text_color(self, alpha: int) -> QColor:
        color = QColor(self.text_color)
        color.setAlpha(alpha)
        return color

    def wheelEvent(self, event: pg.QtGui.QWheelEvent) -> None:
        event.ignore()
