"""A sortable view of a column-oriented table that formats only the visible cells."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from qtpy.QtCore import QAbstractTableModel, QModelIndex, Qt, Signal
from qtpy.QtGui import QColor, QKeyEvent
from qtpy.QtWidgets import QHeaderView, QTableView

from napari_gmm._napari.widgets.formatting import format_number

_ROW_HEIGHT = 20


class _ColumnTableModel(QAbstractTableModel):
    def __init__(self) -> None:
        super().__init__()
        self.column_names: list[str] = []
        self.columns: list[Any] = []
        self.row_colors: Sequence[str] = ()
        self.row_order = np.arange(0)  # the table row of each displayed row

    def rowCount(self, parent: QModelIndex | None = None) -> int:
        return len(self.columns[0]) if self.columns else 0

    def columnCount(self, parent: QModelIndex | None = None) -> int:
        return len(self.columns)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = 0) -> Any:
        is_column_title = (
            role == Qt.ItemDataRole.DisplayRole and orientation == Qt.Orientation.Horizontal
        )
        return self.column_names[section] if is_column_title else None

    def data(self, index: QModelIndex, role: int = 0) -> Any:
        row = self.row_order[index.row()]
        if role == Qt.ItemDataRole.DisplayRole:
            return _format_cell(self.columns[index.column()][row])
        if role == Qt.ItemDataRole.TextAlignmentRole:
            return Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
        if role == Qt.ItemDataRole.DecorationRole and self.row_colors and not index.column():
            return QColor(self.row_colors[row])
        return None

    def sort(self, column: int, order: Qt.SortOrder = Qt.SortOrder.AscendingOrder) -> None:
        """Sort the rows by `column`, with NaN last. -1 restores the order of the table."""
        self.beginResetModel()
        self.row_order = np.arange(self.rowCount())
        if 0 <= column < len(self.columns):
            values = np.asarray(self.columns[column])
            self.row_order = np.argsort(values, kind="stable")
            if order == Qt.SortOrder.DescendingOrder:
                valid_count = np.count_nonzero(values == values)
                self.row_order[:valid_count] = self.row_order[:valid_count][::-1]
        self.endResetModel()


class TableView(QTableView):
    """Rows in signals and arguments are those of the table, whatever the displayed order."""

    row_activated = Signal(int)  # by the mouse or the keyboard, but not by `select_row`
    column_sorted = Signal(str)

    def __init__(self) -> None:
        super().__init__()
        self._table_model = _ColumnTableModel()
        self.setModel(self._table_model)
        row_header = self.verticalHeader()
        column_header = self.horizontalHeader()
        assert row_header is not None
        assert column_header is not None
        row_header.hide()
        row_header.setDefaultSectionSize(_ROW_HEIGHT)
        column_header.setResizeContentsPrecision(20)
        column_header.setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)
        column_header.setStretchLastSection(True)
        column_header.setSortIndicator(-1, Qt.SortOrder.AscendingOrder)
        column_header.sortIndicatorChanged.connect(self._on_sorted)
        self._column_header = column_header
        self._sort_column_name = ""
        self.setSortingEnabled(True)
        self.setSelectionBehavior(QTableView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QTableView.SelectionMode.SingleSelection)
        self.clicked.connect(self._emit_row_activated)

    @property
    def selected_row(self) -> int | None:
        indices = self.selectedIndexes()
        return int(self._table_model.row_order[indices[0].row()]) if indices else None

    def select_row(self, row: int) -> None:
        self.selectRow(int(np.argmax(self._table_model.row_order == row)))

    def keyPressEvent(self, event: QKeyEvent | None) -> None:
        previous_row = self.selected_row
        super().keyPressEvent(event)
        if self.selected_row != previous_row:
            self._emit_row_activated()

    def _emit_row_activated(self) -> None:
        if (row := self.selected_row) is not None:
            self.row_activated.emit(row)

    def _on_sorted(self, column: int) -> None:
        if column >= 0:
            self._sort_column_name = self._table_model.column_names[column]
            self.column_sorted.emit(self._sort_column_name)

    def show_table(self, table: Mapping[str, Any], row_colors: Sequence[str] = ()) -> None:
        """Display the columns of `table`. `row_colors` adds a swatch to each row's first cell."""
        self._table_model.beginResetModel()
        self._table_model.column_names = list(table)
        self._table_model.columns = list(table.values())
        self._table_model.row_colors = row_colors
        self._table_model.row_order = np.arange(self._table_model.rowCount())
        self._table_model.endResetModel()
        # A table that is measured again keeps its order.
        name = self._sort_column_name
        column = list(table).index(name) if name in table else -1
        self.sortByColumn(column, self._column_header.sortIndicatorOrder())


def _format_cell(value: Any) -> str:
    if not isinstance(value, float | np.floating):
        return str(value)
    return format_number(float(value))
