"""The tables of a measurement, linked in both directions to the objects in the viewer."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from magicgui.widgets import ComboBox, PushButton
from napari.components import ViewerModel
from napari.layers import Labels

from napari_gmm._napari.controllers.object_locator import ObjectLocator, get_clicked_object
from napari_gmm._napari.widgets.choice_fields import limit_combo_box_width
from napari_gmm._napari.widgets.layout import create_column, create_row
from napari_gmm._napari.widgets.series_plots import ColumnPlot
from napari_gmm._napari.widgets.table_view import TableView

_TABLE_HEIGHT = 170
_MAX_CLICK_DISTANCE = 4  # screen pixels; a longer move is a drag


@dataclass(frozen=True, eq=False)
class MeasuredTable:
    columns: Mapping[str, Any]
    file_suffix: str  # of the default CSV file name
    layer: Labels | None = None  # whose values are the `object` column
    is_plotted: bool = False  # whether it has one row per frame of a time series


class TablePanel:
    """Shows one of several tables. A click on a row shows its object, and the reverse."""

    def __init__(self, viewer: ViewerModel, save_button: PushButton) -> None:
        self._viewer = viewer
        self.tables: dict[str, MeasuredTable] = {}
        self._locator: ObjectLocator | None = None
        self.chooser = ComboBox(tooltip="The table to show and to save.")
        limit_combo_box_width(self.chooser)
        self.view = TableView()
        self.view.setFixedHeight(_TABLE_HEIGHT)
        self.view.setToolTip("Click a header to sort, or a row to show it in the viewer.")
        self.plot = ColumnPlot()
        self._save_button = save_button
        self.container = create_column([create_row([self.chooser, save_button])], labels=False)
        for qt_widget in (self.view, self.plot):
            self.container.native.layout().addWidget(qt_widget)
        self.chooser.changed.connect(self._show_current_table)
        self.view.row_activated.connect(self._on_row_activated)
        self.view.column_sorted.connect(self._plot_column)
        viewer.mouse_drag_callbacks.append(self._on_mouse_pressed)
        self.container.native.destroyed.connect(self._disconnect_viewer)
        self.show_tables({}, None)

    @property
    def current_table(self) -> MeasuredTable | None:
        return self.tables.get(self.chooser.value)

    def show_tables(self, tables: dict[str, MeasuredTable], locator: ObjectLocator | None) -> None:
        """List `tables` by caption. The chosen caption is kept if it is among them."""
        if self._locator is not None:
            self._locator.remove_marker()
        self._disconnect_layers()
        self.tables = tables
        self._locator = locator
        for table in tables.values():
            if table.layer is not None:
                table.layer.events.selected_label.connect(self._on_label_selected)
        caption = self.chooser.value
        with self.chooser.changed.blocked():
            self.chooser.choices = []
            self.chooser.choices = list(tables)
            if caption in tables:
                self.chooser.value = caption
        self.container.visible = bool(tables)
        self._save_button.enabled = bool(tables)
        self._show_current_table()

    def _disconnect_layers(self) -> None:
        for table in self.tables.values():
            if table.layer is not None:
                table.layer.events.selected_label.disconnect(self._on_label_selected)

    def _disconnect_viewer(self) -> None:
        self._disconnect_layers()
        with suppress(ValueError):  # a closed viewer has cleared its callbacks
            self._viewer.mouse_drag_callbacks.remove(self._on_mouse_pressed)

    def _show_current_table(self) -> None:
        table = self.current_table
        self.view.show_table({} if table is None else table.columns)
        self.plot.setVisible(table is not None and table.is_plotted)
        self._plot_column("object_count")

    def _plot_column(self, name: str) -> None:
        if (table := self.current_table) is not None and table.is_plotted:
            time_name = "time_s" if "time_s" in table.columns else "t"
            self.plot.show_columns(table.columns, time_name, name)

    def _on_row_activated(self, row: int) -> None:
        table = self.current_table
        assert table is not None
        assert self._locator is not None
        self._locator.show_row(table.columns, row)
        if table.layer is not None:
            with table.layer.events.selected_label.blocker(self._on_label_selected):
                table.layer.selected_label = int(table.columns["object"][row])

    def _on_label_selected(self, event: Any) -> None:
        for caption, table in self.tables.items():
            if table.layer is event.source:
                self._select_object(caption, table.layer.selected_label)

    def _select_object(self, caption: str, object_number: int) -> bool:
        """Select the row of an object in the table `caption`. Return whether it has one."""
        assert self._locator is not None
        row = self._locator.find_row(self.tables[caption].columns, object_number)
        if row is not None:
            self.chooser.value = caption
            self.view.select_row(row)
        return row is not None

    def _on_mouse_pressed(self, viewer: ViewerModel, event: Any) -> Iterator[None]:
        """A napari drag callback, which is resumed at each move and at the release."""
        start = event.pos
        is_click = True
        yield
        while event.type == "mouse_move":
            is_click &= abs(event.pos - start).max() <= _MAX_CLICK_DISTANCE
            yield
        active_layer = viewer.layers.selection.active
        is_panning = active_layer is None or active_layer.mode == "pan_zoom"
        if not (is_click and is_panning) or self._locator is None:
            return
        self._locator.remove_marker()
        self.view.clearSelection()
        # The table on display has priority, since a child lies within its parent.
        for caption in dict.fromkeys([self.chooser.value, *self.tables]):
            layer = self.tables[caption].layer
            is_shown = layer is not None and layer.visible and layer in viewer.layers
            if is_shown and self._select_object(caption, get_clicked_object(layer, event)):
                return
