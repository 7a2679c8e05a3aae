"""The Inspect section: histogram, class table, time plot and energy plot."""

from magicgui.widgets import CheckBox, ComboBox, PushButton
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QTabWidget, QWidget

from napari_gmm._napari.controllers.frame_task import FrameInspection
from napari_gmm._napari.controllers.segmentation_task import RunState
from napari_gmm._napari.widgets import formatting
from napari_gmm._napari.widgets.histogram_plot import HistogramPlot
from napari_gmm._napari.widgets.layout import (
    create_row,
    create_status_label,
    create_vertical_layout,
)
from napari_gmm._napari.widgets.series_plots import EnergyPlot, TimePlot
from napari_gmm._napari.widgets.table_view import TableView
from napari_gmm._napari.widgets.theme import PLOT_HEIGHT
from napari_gmm._rendering.palette import CLASS_COLORS

_METRIC_CHOICES = [("Class sizes", "size"), ("Class means", "mean"), ("Confidence", "quality")]


class InspectorPanel(QWidget):
    """Shows the fit of the current frame and, for a time series, per-frame metrics."""

    frame_selected = Signal(tuple)  # the index of the frame that was clicked in the time plot

    def __init__(self) -> None:
        super().__init__()
        self.histogram_plot = HistogramPlot()
        self.time_plot = TimePlot()
        self.energy_plot = EnergyPlot()
        self.class_table_view = TableView()
        self.class_table_view.setFixedHeight(PLOT_HEIGHT)
        self.status = create_status_label()
        self.log = CheckBox(
            text="log scale",
            tooltip="Logarithms instead of square roots.",
        )
        self.automatic = PushButton(
            text="Back to automatic", tooltip="Forget the dragged thresholds.", enabled=False
        )
        self.figure = ComboBox(choices=_METRIC_CHOICES, tooltip="What to plot through time.")
        self._histogram_controls = create_row([self.log, self.automatic])
        self.tabs = QTabWidget()
        self.tabs.addTab(
            _create_tab_page(self.histogram_plot, self._histogram_controls.native), "Histogram"
        )
        self.tabs.addTab(_create_tab_page(self.class_table_view), "Statistics")
        self._time_tab_index = self.tabs.addTab(
            _create_tab_page(self.time_plot, self.figure.native), "Time"
        )
        self._energy_tab_index = self.tabs.addTab(_create_tab_page(self.energy_plot), "Energy")
        self.setLayout(create_vertical_layout(self.tabs, self.status.native))
        self._run_state: RunState | None = None
        self.log.changed.connect(self.histogram_plot.set_log_scale)
        self.figure.changed.connect(self._draw_time_plot)
        self.time_plot.frame_clicked.connect(self._on_frame_clicked)
        self.show_frame(None)
        self.show_run_state(None)

    def set_theme(self, theme_name: str) -> None:
        for plot in (self.histogram_plot, self.time_plot, self.energy_plot):
            plot.set_theme(theme_name)
        self._draw_time_plot()

    def show_frame(self, inspection: FrameInspection | None) -> None:
        self.tabs.setVisible(inspection is not None)
        if inspection is None:
            self.status.value = "Press Run, or turn on Live preview."
            return
        record = inspection.record
        self.status.value = formatting.format_frame_status(record)
        self.histogram_plot.show_histogram(inspection.histogram, inspection.labels_by_brightness)
        self.class_table_view.show_table(
            formatting.build_class_columns(record, inspection.result),
            [CLASS_COLORS[label] for label in record.labels],
        )
        self.energy_plot.show_energy(record.energy)
        self.tabs.setTabVisible(
            self._energy_tab_index, inspection.result.settings.method == "local_gmm"
        )
        self.time_plot.current_frame_line.setValue(inspection.flat_index)

    def show_run_state(self, run_state: RunState | None) -> None:
        """Show the Time tab if the run is complete and has several frames; otherwise hide it."""
        has_time_series = (
            run_state is not None and run_state.is_complete and len(run_state.result.frames) > 1
        )
        self._run_state = run_state if has_time_series else None
        self.tabs.setTabVisible(self._time_tab_index, has_time_series)
        self._draw_time_plot()

    def _draw_time_plot(self) -> None:
        if self._run_state is None:
            return
        result = self._run_state.calibrated_result
        metric = self.figure.value
        series_by_label = formatting.build_time_series(result, metric)
        flagged_indices = [index for index, record in enumerate(result.frames) if record.odd]
        self.time_plot.show_series(series_by_label, flagged_indices, len(result.frames))
        size_unit = formatting.format_size_unit(result)
        self.time_plot.setLabel(
            "left", {"size": size_unit, "mean": "intensity", "quality": "confidence"}[metric]
        )

    def _on_frame_clicked(self, flat_index: int) -> None:
        if self._run_state is not None:
            self.frame_selected.emit(self._run_state.result.frames[flat_index].index)


def _create_tab_page(*widgets: QWidget) -> QWidget:
    page = QWidget()
    layout = create_vertical_layout(*widgets)
    layout.addStretch()
    page.setLayout(layout)
    return page
