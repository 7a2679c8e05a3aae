"""The histogram plot: all pixels, the fitted sample, class curves and draggable thresholds."""

from collections.abc import Sequence

import numpy as np
import pyqtgraph as pg
from qtpy.QtCore import Qt, Signal
from qtpy.QtGui import QColor

from napari_gmm._napari.widgets.theme import ThemedPlot
from napari_gmm._settings import MAX_CLASSES
lazy from napari_gmm._core.histogram import Histogram

_SAMPLED_COLOR = QColor(90, 140, 200, 130)
_MAX_Y = 1.3  # the peak is at y=1, and the legend is above it


class HistogramPlot(ThemedPlot):
    """Plots counts on a square-root or log scale, with each histogram normalized to its peak."""

    thresholds_dragged = Signal(tuple)  # all thresholds, on each mouse move
    thresholds_released = Signal(tuple)  # all thresholds, when the drag ends

    def __init__(self) -> None:
        super().__init__()
        self.hideAxis("left")
        self._plot_data: tuple[Histogram, Sequence[int]] | None = None
        self._is_log_scale = False
        self.all_pixels_curve = self.plot(stepMode="center", fillLevel=0, pen=None)
        self.sampled_curve = self.plot(
            stepMode="center", fillLevel=0, pen=None, brush=_SAMPLED_COLOR
        )
        self.class_curves = [self.plot(antialias=True) for _ in range(MAX_CLASSES)]
        self._all_threshold_lines = [self._add_threshold_line() for _ in range(MAX_CLASSES - 1)]
        self._legend = pg.TextItem(anchor=(0, 0))
        self._legend.setParentItem(self.getViewBox())

    @property
    def threshold_lines(self) -> list[pg.InfiniteLine]:
        """The visible threshold lines, in ascending order."""
        return [line for line in self._all_threshold_lines if line.isVisible()]

    def show_histogram(self, histogram: Histogram, labels: Sequence[int]) -> None:
        """Plot `histogram`. `labels` has the label of each fitted class, by ascending mean."""
        self._plot_data = histogram, labels
        # Redrawing changes the x range, which must stay fixed during a drag.
        if not any(line.moving for line in self._all_threshold_lines):
            self._draw_histogram()

    def set_log_scale(self, is_log_scale: bool) -> None:
        self._is_log_scale = is_log_scale
        self._draw_histogram()

    def set_theme(self, theme_name: str) -> None:
        super().set_theme(theme_name)
        self.all_pixels_curve.setFillBrush(self.get_translucent_text_color(60))
        for line in self._all_threshold_lines:
            line.setPen(self.text_color, width=2, style=Qt.PenStyle.DashLine)
            line.setHoverPen(self.text_color, width=4)
            line.label.setColor(self.text_color)
        self._draw_histogram()

    def _add_threshold_line(self) -> pg.InfiniteLine:
        line = pg.InfiniteLine(movable=True, label="{value:.4g}", span=(0, 0.85))
        line.setCursor(Qt.CursorShape.SizeHorCursor)
        line.setVisible(False)
        line.sigDragged.connect(self._on_line_dragged)
        line.sigPositionChangeFinished.connect(self._on_line_released)
        self.addItem(line, ignoreBounds=True)
        return line

    def _on_line_dragged(self) -> None:
        self.thresholds_dragged.emit(self._get_thresholds())

    def _on_line_released(self) -> None:
        self.thresholds_released.emit(self._get_thresholds())

    def _get_thresholds(self) -> tuple[float, ...]:
        """Return the line positions, rounded to 1e-4 of the x range (less than a screen pixel)."""
        decimals = 4 - int(np.floor(np.log10(np.ptp(self.viewRange()[0]))))
        return tuple(sorted(round(float(line.value()), decimals) for line in self.threshold_lines))

    def _draw_histogram(self) -> None:
        if self._plot_data is None:
            return
        histogram, labels = self._plot_data
        bin_edges = histogram.bin_edges
        peak_count = max(histogram.sampled.max(), histogram.components.max(initial=0))
        self.all_pixels_curve.setData(
            bin_edges, self._compute_heights(histogram.counts, histogram.counts.max())
        )
        self.sampled_curve.setData(bin_edges, self._compute_heights(histogram.sampled, peak_count))
        for curve in self.class_curves[len(labels) :]:
            curve.setData([], [])
        for curve, label, counts in zip(
            self.class_curves, labels, histogram.components, strict=False
        ):
            heights = self._compute_heights(counts, peak_count)
            # Omit the tails below 0.01, except for one bin on each side.
            is_drawn = np.convolve(heights > 0.01, np.ones(3))[1:-1] > 0
            curve.setData(histogram.centres[is_drawn], heights[is_drawn])
            curve.setPen(self.get_label_color(label), width=2)
        self._update_threshold_lines(histogram.thresholds, bin_edges)
        all_pixels_color = self.get_translucent_text_color(90).name(QColor.NameFormat.HexArgb)
        self._legend.setHtml(
            f'<span style="color: {self.text_color.name()}">'
            f'<span style="color: {all_pixels_color}">■</span> '
            f'all pixels &nbsp; <span style="color: {_SAMPLED_COLOR.name()}">■</span> '
            f"{histogram.sampled_name}</span>"
        )
        self.setRange(xRange=(bin_edges[0], bin_edges[-1]), yRange=(0, _MAX_Y), padding=0.01)

    def _update_threshold_lines(self, thresholds: np.ndarray, bin_edges: np.ndarray) -> None:
        """Position the lines, and bound each by its neighbors to preserve the class order."""
        min_gap = (bin_edges[-1] - bin_edges[0]) / 1000
        positions = [bin_edges[0] - min_gap, *thresholds, bin_edges[-1] + min_gap]
        for index, line in enumerate(self._all_threshold_lines):
            line.setVisible(index < len(thresholds))
            if index < len(thresholds):
                lower, threshold, upper = positions[index : index + 3]
                line.setBounds((min(lower + min_gap, threshold), max(upper - min_gap, threshold)))
                line.setValue(threshold)
                line.label.valueChanged()
                line.label.setPosition(0.94 - 0.13 * (index % 3))

    def _compute_heights(self, counts: np.ndarray, peak_count: float) -> np.ndarray:
        fractions = counts / (peak_count or 1)
        return (
            np.log1p(1e4 * fractions) / np.log1p(1e4) if self._is_log_scale else np.sqrt(fractions)
        )
