"""Writes the tables, the settings files and the contact sheet, for all runs into a directory."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from napari_gmm._batch.combined_tables import TableGroup, group_image_tables, write_combined_table
from napari_gmm._batch.contact_sheet import render_contact_sheet
from napari_gmm._batch.options import (
    CONTACT_SHEET_FILE_NAME,
    SUMMARY_FILE_NAME,
    BatchOptions,
)
from napari_gmm._batch.provenance import ImageRecord, ProvenanceStore, Row, compute_file_signature
from napari_gmm._batch.redaction import make_printable
from napari_gmm._batch.report_items import collect_report_items, get_natural_sort_key
from napari_gmm._errors import InputError
from napari_gmm._settings import Settings
from napari_gmm._settings_file import create_settings, load_settings, save_settings
from napari_gmm._utils.csv_file import write_csv
from napari_gmm.io import _staging

_SETTINGS_FILE_NAME = "settings.json"
_REPORT_FILE_NAMES = (SUMMARY_FILE_NAME, CONTACT_SHEET_FILE_NAME)
_FIRST_COLUMNS = (
    "file",
    "position",
    "position_name",
    "frame",
    "time_s",
    "status",
    "note",
    "quality",
)
_OPTIONAL_COLUMNS = ("position_name", "time_s")
_CLASS_COLUMN_PATTERNS = (r"threshold_\d+", r"size_(\d+|unit)", r"unmixed_size_\d+", r"mean_\d+")


def check_reports(provenance: ProvenanceStore, overwrite: bool) -> dict[str, str]:
    """Return the file signature of each existing report that the run may replace, by name.

    Raise InputError if the summary or the contact sheet was modified and `overwrite` is False.
    A combined table never stops a run, because users may have given its name to a file of theirs.
    """
    signatures = {}
    for name in _REPORT_FILE_NAMES:
        path = provenance.output_directory / name
        if path.exists() and not (overwrite or provenance.is_unmodified_report(path)):
            raise InputError(
                f"{path} already exists, and is not as a run left it: its size or modification "
                "time matches no record. Move it, choose another output directory, or replace it "
                "and any results with --overwrite."
            )
        _staging.check_overwrite_allowed(path, overwrite=True)
        if path.exists():
            signatures[name] = compute_file_signature(path)
    if overwrite:
        paths = provenance.output_directory.glob("objects*.csv")
        signatures |= {path.name: compute_file_signature(path) for path in paths if path.is_file()}
    return signatures


def write_reports(
    provenance: ProvenanceStore,
    is_input: Callable[[Path], bool],
    initial_signatures: Mapping[str, str],
    options: BatchOptions,
) -> list[str]:
    """Write the reports. Return notes about edited files, which are kept."""
    records = provenance.list_current_records()
    staging_directory = provenance.get_staging_directory("")
    notes = []
    with _staging.report_write_errors(provenance.output_directory / SUMMARY_FILE_NAME):
        _staging.remove_path(staging_directory)
        staging_directory.mkdir()
        settings_file_names = _stage_settings(records, provenance, staging_directory, is_input)
        items = collect_report_items(records, provenance.reports.failures, settings_file_names)
        rows = [row for item in items for row in item.build_summary_rows()]
        write_csv(staging_directory / SUMMARY_FILE_NAME, _convert_to_columns(rows))
        html = render_contact_sheet(items)
        (staging_directory / CONTACT_SHEET_FILE_NAME).write_text(html, encoding="utf-8")
        groups = group_image_tables(items, provenance)
        table_names = _stage_combined_tables(groups, staging_directory, options)
        notes += _describe_omitted_tables(groups)
        for name in (*_REPORT_FILE_NAMES, *table_names):
            destination = _choose_report_name(name, provenance, initial_signatures)
            if destination != name:
                (staging_directory / name).rename(staging_directory / destination)
                notes.append(
                    f"{name} was edited or written by another program and is kept, without this "
                    f"run's results. Those are in {destination}."
                )
        _publish_reports(provenance, staging_directory, set(settings_file_names.values()), is_input)
    return notes


def _stage_combined_tables(
    groups: Mapping[str, TableGroup], staging_directory: Path, options: BatchOptions
) -> list[str]:
    """Stage objects.csv and the table of each child segmentation, and return their file names."""
    tables_by_output = {name: group.tables for name, group in groups.items() if group.tables}
    if "objects" in options.outputs:
        tables_by_output.setdefault("objects", [])
    for output_name, tables in tables_by_output.items():
        write_combined_table(staging_directory / f"{output_name}.csv", tables)
    return [f"{output_name}.csv" for output_name in tables_by_output]


def _describe_omitted_tables(groups: Mapping[str, TableGroup]) -> list[str]:
    return [
        f"{output_name}.csv omits {len(group.invalid_names)} table(s) that were edited or "
        f"removed, such as {make_printable(group.invalid_names[0])}. To include them, run their "
        "images again with --objects --overwrite."
        for output_name, group in groups.items()
        if group.invalid_names
    ]


def _choose_report_name(
    name: str, provenance: ProvenanceStore, initial_signatures: Mapping[str, str]
) -> str:
    def is_replaceable(candidate: str) -> bool:
        path = provenance.output_directory / candidate
        if not path.exists() or provenance.is_unmodified_report(path):
            return True
        is_own_name = candidate == name  # --overwrite does not extend to the numbered variants
        return is_own_name and compute_file_signature(path) == initial_signatures.get(name)

    return next(filter(is_replaceable, _generate_names(name)))


def _stage_settings(
    records: list[ImageRecord],
    provenance: ProvenanceStore,
    staging_directory: Path,
    is_input: Callable[[Path], bool],
) -> dict[str, str]:
    """Stage one file per distinct settings, and return the file name for each record's `name`.

    A file that is an input or that no run wrote is reused if it has equal settings, never replaced.
    """
    key_by_name = {record.name: _get_settings_key(record) for record in records}
    file_name_by_key: dict[str, str] = {}
    for key in dict.fromkeys(key_by_name.values()):
        settings = create_settings(json.loads(key))
        for name in _generate_names(_SETTINGS_FILE_NAME):
            if name in file_name_by_key.values():
                continue
            path = provenance.output_directory / name
            if not path.exists() or (provenance.is_unmodified_report(path) and not is_input(path)):
                save_settings(settings, staging_directory / name)
                break
            if _has_settings(path, settings):
                break
        file_name_by_key[key] = name
    return {name: file_name_by_key[key] for name, key in key_by_name.items()}


def _get_settings_key(record: ImageRecord) -> str:
    """Return canonical JSON, so that equal settings have equal keys in every version."""
    return json.dumps(record.settings, sort_keys=True)


def _generate_names(name: str) -> Iterator[str]:
    """Yield `name` and its numbered variants: settings.json, settings_2.json and so on."""
    yield name
    yield from (name.replace(".", f"_{index}.") for index in count(2))


def _has_settings(path: Path, settings: Settings) -> bool:
    try:
        return load_settings(path) == settings
    except InputError:
        return False


def _convert_to_columns(rows: list[Row]) -> dict[str, list[Any]]:
    """Return the columns in the order of summary.csv, with None for missing values."""
    names = dict.fromkeys(name for row in rows for name in row)
    ordered_names = [
        name for name in _FIRST_COLUMNS if name in names or name not in _OPTIONAL_COLUMNS
    ]
    for pattern in _CLASS_COLUMN_PATTERNS:
        class_columns = [name for name in names if re.fullmatch(pattern, name)]
        ordered_names += sorted(class_columns, key=get_natural_sort_key)
    ordered_names += [name for name in names if name not in ordered_names]
    return {name: [row.get(name) for row in rows] for name in ordered_names}


def _publish_reports(
    provenance: ProvenanceStore,
    staging_directory: Path,
    used_settings_names: set[str],
    is_input: Callable[[Path], bool],
) -> None:
    staged_paths = {path.name: path for path in staging_directory.iterdir()}
    signatures = provenance.reports.stamps
    for name in signatures.keys() - staged_paths.keys() - used_settings_names:
        path = provenance.output_directory / name
        if provenance.is_unmodified_report(path) and not is_input(path):
            path.unlink()  # such as settings that no record refers to
    for name, staged_path in staged_paths.items():
        path = provenance.output_directory / name
        # The previous report stays valid, in case the run is killed before the rename.
        valid_paths = [path] if provenance.is_unmodified_report(path) else []
        signatures[name] = list(map(compute_file_signature, [*valid_paths, staged_path]))
    provenance.save_reports_record()
    for name, staged_path in staged_paths.items():
        _staging.replace_atomically(staged_path, provenance.output_directory / name)
    _staging.remove_path(staging_directory)
