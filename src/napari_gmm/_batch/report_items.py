"""Collects the data of each image for summary.csv and the contact sheet."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from napari_gmm._batch.provenance import ImageRecord, Row
from napari_gmm._batch.redaction import count_common_parts, make_printable


@dataclass(frozen=True)
class ReportItem:
    """One image in the reports. If it failed, `record` is None and `failure` is the message."""

    identity: Row  # the columns file, position and, for a well, position_name
    record: ImageRecord | None = None
    settings_file_name: str = ""
    failure: str = ""

    def build_summary_rows(self) -> list[Row]:
        if self.record is None:
            return [self.identity | {"status": "failed", "note": self.failure}]
        file_columns = {
            "labels": make_printable(self.record.labels),
            "settings": self.settings_file_name,
        }
        rows = []
        for frame_row in self.record.rows:
            note = " ".join(filter(None, (frame_row["note"], self.record.notice)))
            rows.append(self.identity | frame_row | {"note": note} | file_columns)
        return rows


def collect_report_items(
    records: list[ImageRecord], failures: list[Row], settings_file_names: Mapping[str, str]
) -> list[ReportItem]:
    """Return an item for each record and failure, in the natural sort order of their file names.

    `settings_file_names` maps each record's `name` to the name of its settings file.
    """
    recorded_keys = {(record.source, record.position) for record in records}
    failures = [row for row in failures if (row["source"], row["position"]) not in recorded_keys]
    directories = [fields["file"].split("/")[:-1] for fields in (*map(vars, records), *failures)]
    common_count = count_common_parts(directories)

    def build_identity(fields: Row) -> Row:
        file_name = make_printable(fields["file"].split("/", common_count)[-1])
        identity = {"file": file_name, "position": fields["position"]}
        if position_name := fields.get("position_name"):
            identity["position_name"] = make_printable(position_name)
        return identity

    items = [
        ReportItem(build_identity(vars(record)), record, settings_file_names[record.name])
        for record in records
        if not record.failure
    ]
    messages = [(vars(record), record.failure) for record in records if record.failure]
    messages += [(failure, failure["message"]) for failure in failures]
    for fields, message in messages:
        items.append(ReportItem(build_identity(fields), failure=make_printable(message)))
    return sorted(items, key=_get_item_sort_key)


def get_natural_sort_key(text: str) -> list[int | str]:
    """Return a key that sorts image2 before image10."""
    parts = re.split(r"(\d+)", text.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _get_item_sort_key(item: ReportItem) -> tuple[list[int | str], int]:
    return get_natural_sort_key(item.identity["file"]), item.identity["position"] or 0
