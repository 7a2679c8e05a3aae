"""Writes tables as CSV, with text escaped so that a spreadsheet evaluates no formula."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain, repeat
from typing import Any

import numpy as np

from napari_gmm._errors import InputError
from napari_gmm._utils.versioned_json import CSV_BOM, PathLike, write_atomically

Rows = Iterable[Mapping[str, Any]]
Columns = Mapping[str, Any]

# Spreadsheets accept the full-width forms of = + - @ too.
_FORMULA = r'(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])'
_FORMULA_AT_START = re.compile(f"^{_FORMULA}")
# Where ; or tab is the delimiter, quotes protect only the first cell of a row.
_FORMULA_AFTER_DELIMITER = re.compile(rf"(?:^|(?<=[;\t\n])){_FORMULA}")
_NEEDS_QUOTES = re.compile(r'[,;\t\n"]')


def write_csv(path: PathLike, table: Columns | Rows) -> None:
    """Write a table to a CSV file atomically, in UTF-8 with the byte order mark that Excel needs.

    Floats have at least 15 significant digits. NaN and None become empty cells. Text that a
    spreadsheet would evaluate as a formula is prefixed with an apostrophe.

    Parameters
    ----------
    path : path-like
        The output file. An existing file is replaced only if it is empty or a CSV file.
    table : mapping of str to array-like of shape (n_rows,), or iterable of mapping
        The columns by name, such as `Objects.table`, or the rows, each of which maps column names
        to values. A column that a row omits gets an empty cell.

    Raises
    ------
    InputError
        If the columns differ in length, if `path` is a file of another kind, or if it cannot be
        written.
    ResourceError
        If the disk is full.

    Examples
    --------
    >>> from pathlib import Path
    >>> import napari_gmm as gmm
    >>> gmm.write_csv("areas.csv", {"label": [1, 2], "area": [12.5, 40.0]})
    >>> Path("areas.csv").read_text("utf-8-sig").splitlines()
    ['label,area', '1,12.5', '2,40']
    """
    columns = table if isinstance(table, Mapping) else _convert_to_columns(list(table))
    row_counts = {name: len(data) for name, data in columns.items() if isinstance(data, Sized)}
    if len(set(row_counts.values())) > 1:
        raise InputError(
            f"The columns of table differ in length: {row_counts}. Give each the same length."
        )
    cell_columns = map(_format_column, columns.values(), _iterate_formula_patterns())
    lines = map(_join_cells, zip(*cell_columns, strict=True))
    write_atomically(path, CSV_BOM + format_row(columns) + "".join(lines))


def format_row(row: Iterable[Any]) -> str:
    """Return one line of a CSV file, with its newline."""
    return _join_cells(tuple(map(_format_cell, row, _iterate_formula_patterns())))


def _iterate_formula_patterns() -> Iterator[re.Pattern[str]]:
    return chain([_FORMULA_AT_START], repeat(_FORMULA_AFTER_DELIMITER))


def _join_cells(cells: tuple[str, ...]) -> str:
    return '""\n' if cells == ("",) else ",".join(cells) + "\n"


def _format_column(values: Any, formula_pattern: re.Pattern[str]) -> Iterator[str]:
    """Format the cells of one column. A numeric array needs no type check for each cell."""
    if isinstance(values, np.ndarray) and values.ndim == 1:
        if values.dtype == np.float64:
            return map(_format_float, values.tolist())
        if values.dtype.kind in "biu":
            return map(str, values.tolist())
    return map(_format_cell, values, repeat(formula_pattern))


def _format_float(value: float) -> str:
    if -1e9 < value < 1e9:
        return f"{value:.15g}"  # 15 digits omit the rounding error of float64
    return "" if value != value else f"{value:.17g}"


def _convert_to_columns(rows: list[Mapping[str, Any]]) -> Columns:
    column_names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in column_names}


def _format_cell(value: Any, formula_pattern: re.Pattern[str]) -> str:
    if isinstance(value, float):  # includes float64
        return _format_float(value)
    if isinstance(value, np.floating):
        return _format_cell(float(str(value)), formula_pattern)
    if value is None or isinstance(value, int | np.integer | np.bool):
        return "" if value is None else str(value)
    # A bare carriage return would start a new row, and a file name need not be valid Unicode.
    text = str(value).replace("\r", "\n").encode(errors="backslashreplace").decode()
    text = formula_pattern.sub("'", text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
