"""Concatenates the object tables of all images into one CSV file, row by row."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, repeat
from pathlib import Path
from typing import TextIO

from napari_gmm._batch.output_names import parse_output_name, split_output_name
from napari_gmm._batch.provenance import ProvenanceStore, Row
from napari_gmm._batch.report_items import ReportItem
from napari_gmm._utils.csv_file import format_row

_ENCODING = "utf-8-sig"
_REPLACED_COLUMN = "name"  # `file` and `position` identify the image instead


@dataclass(frozen=True)
class ImageTable:
    """The CSV file of one image. Its rows are sorted by frame, with `frame_row_counts` in each."""

    path: Path
    identity: Row
    frame_row_counts: list[int]


@dataclass
class TableGroup:
    """The tables of one output, and the file names of those that were edited or removed."""

    tables: list[ImageTable] = field(default_factory=list)
    invalid_names: list[str] = field(default_factory=list)


def group_image_tables(
    items: Iterable[ReportItem], provenance: ProvenanceStore
) -> defaultdict[str, TableGroup]:
    """Return the tables by output name. As in summary.csv, a failed image has none."""
    groups = defaultdict[str, TableGroup](TableGroup)
    for item in items:
        if (record := item.record) is None:
            continue
        for file_name in record.files:
            output_name = parse_output_name(file_name, record.name)
            kind, child_name = split_output_name(output_name)
            # A name with a separator, from an edited record, could point outside the directory.
            if kind != "objects" or Path(file_name).name != file_name:
                continue
            path = provenance.output_directory / file_name
            if provenance.get_parameter_hash(record.name, path) is None:
                groups[output_name].invalid_names.append(file_name)
                continue
            count_column = f"{child_name}_count" if child_name else "objects"
            row_counts = [row[count_column] for row in record.rows]
            groups[output_name].tables.append(ImageTable(path, item.identity, row_counts))
    return groups


def write_combined_table(path: Path, tables: Sequence[ImageTable]) -> None:
    """Write the union of the columns of `tables`, with an empty cell where one lacks a column."""
    identity_columns = ["file", "position"]
    if any("position_name" in table.identity for table in tables):
        identity_columns.append("position_name")
    columns = _merge_headers(map(_read_header, tables))
    with path.open("w", encoding=_ENCODING) as file:
        file.write(format_row([*identity_columns, "frame", *columns]))
        for table in tables:
            identity_cells = format_row([table.identity.get(name) for name in identity_columns])
            _copy_rows(table, identity_cells.removesuffix("\n"), columns, file)


@contextmanager
def _open_rows(table: ImageTable) -> Iterator[Iterator[list[str]]]:
    with table.path.open(encoding=_ENCODING, newline="") as file:
        yield csv.reader(file)


def _read_header(table: ImageTable) -> tuple[str, ...]:
    with _open_rows(table) as rows:
        return tuple(name for name in next(rows) if name != _REPLACED_COLUMN)


def _merge_headers(headers: Iterable[tuple[str, ...]]) -> list[str]:
    """Return the distinct column names. A new one is inserted after its predecessor."""
    columns = ["object"]
    for header in dict.fromkeys(headers):
        index = 0
        for name in header:
            if name not in columns:
                columns.insert(index, name)
            index = columns.index(name) + 1
    return columns


def _copy_rows(table: ImageTable, identity_cells: str, columns: list[str], file: TextIO) -> None:
    """Append the rows of `table`, whose cells `write_csv` has already escaped."""
    writer = csv.writer(file, lineterminator="\n")
    frame_indices = chain.from_iterable(
        repeat(frame_index, count) for frame_index, count in enumerate(table.frame_row_counts)
    )
    with _open_rows(table) as rows:
        index_by_name = {name: index for index, name in enumerate(next(rows))}
        cell_indices = [index_by_name.get(name, -1) for name in columns]
        for frame_index, cells in zip(frame_indices, rows, strict=False):
            cells.append("")  # at index -1
            file.write(f"{identity_cells},{frame_index},")
            writer.writerow([cells[index] for index in cell_indices])
