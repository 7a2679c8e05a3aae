"""The records of an output directory: which run wrote each file, and from which inputs.

A file counts as unmodified only while its signature equals the recorded one. Signatures are
recorded before files are published, so a run that is killed leaves no unrecorded file.
"""

import json
import os
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any

from napari_gmm._batch.migration import migrate_records
from napari_gmm._utils.filesystem import is_system_file
from napari_gmm._utils.versioned_json import write_atomically
from napari_gmm.io import _staging

PROVENANCE_DIRECTORY_NAME = ".napari-gmm"

Row = dict[str, Any]
# The "name", content "hash" and metadata "signature" of the image, mask, model and so on, by role.
InputRecords = dict[str, dict[str, str]]


def compute_json_hash(*values: object) -> str:
    return sha256(json.dumps(values, default=str).encode()).hexdigest()[:32]


def compute_file_signature(*paths: Path) -> str:
    """Hash the size and mtime of each file, or of all files in a store. A rename preserves it."""
    metadata = []
    for path in paths:
        files = _list_store_files(path) if path.is_dir() else [path]
        metadata.append(sorted((stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, files)))
    return compute_json_hash(metadata)


def _list_store_files(store: Path) -> list[Path]:
    return [
        Path(directory, name)
        for directory, _, names in os.walk(store)
        for name in names
        if not is_system_file(name)
    ]


@dataclass
class ImageRecord:
    """The provenance of one image's outputs. The field names are the keys of its JSON file."""

    name: str  # the result name
    source: str  # from `make_source_key`
    position: int | None
    settings: dict[str, Any]
    labels: str  # the file name of the labels
    files: dict[str, list[str]]  # [parameter hash, file signature] by file name
    rows: list[Row]
    card: dict[str, Any]  # the "frame" on the contact sheet, and its thumbnails
    file: str = ""  # the shortened path of the image
    position_name: str | None = None
    inputs: InputRecords = field(default_factory=dict)
    version: str = ""
    source_stamp: str = ""  # the image's file signature in records of 0.1.0, which lack `inputs`
    notice: str = ""
    failure: str = ""  # the error message, if the latest run could not update the outputs


@dataclass
class ReportsRecord:
    """The provenance of the reports. The field names are the keys of reports.json."""

    failures: list[Row] = field(default_factory=list)  # images that have no outputs
    stamps: dict[str, list[str]] = field(default_factory=dict)  # valid signatures by file name


class ProvenanceStore:
    """Reads and writes the records in `output_directory`. The caller holds its write lock."""

    def __init__(self, output_directory: Path) -> None:
        self.output_directory = output_directory
        self.directory = output_directory / PROVENANCE_DIRECTORY_NAME
        self._records_directory = self.directory / "images"
        self._records_directory.mkdir(parents=True, exist_ok=True)
        self._reports_path = self.directory / "reports.json"
        self.records = {record.name: record for record in load_image_records(output_directory)}
        self.reports = _load_record(ReportsRecord, self._reports_path) or ReportsRecord()
        self._migrate_records()

    def _migrate_records(self) -> None:
        records = [record for record in self.records.values() if not record.file]
        failures = [failure for failure in self.reports.failures if "file" not in failure]
        migrate_records([*map(vars, records), *failures], self.output_directory.resolve())
        for record in records:
            self.save_record(record)
        if failures:
            self.save_reports_record()
        for directory in self.directory.glob("work-*"):  # incomplete output of 0.1.0 cannot resume
            _staging.remove_path(directory)

    def save_record(self, record: ImageRecord) -> None:
        path = self._records_directory / f"{compute_json_hash(record.name)}.json"
        write_atomically(path, json.dumps(vars(record)))
        self.records[record.name] = record

    def update_record(self, record: ImageRecord, **changes: Any) -> None:
        """Apply `changes` to the fields of `record`, and save it if any value differs."""
        if any(getattr(record, name) != value for name, value in changes.items()):
            vars(record).update(changes)
            self.save_record(record)

    def save_reports_record(self) -> None:
        write_atomically(self._reports_path, json.dumps(asdict(self.reports)))

    def get_staging_directory(self, result_name: str) -> Path:
        """Return the directory for incomplete output. It persists, so that a save can resume."""
        # A short name, because Windows limits a path to 260 characters.
        return self.directory / compute_json_hash(result_name)[:12]

    def get_parameter_hash(self, result_name: str, path: Path) -> str | None:
        """Return the parameter hash of `path`, or None if it is unrecorded, missing or modified."""
        record = self.records.get(result_name)
        if record is None or path.name not in record.files or not path.exists():
            return None
        parameter_hash, file_signature = record.files[path.name]
        return parameter_hash if file_signature == compute_file_signature(path) else None

    def is_unmodified_report(self, path: Path) -> bool:
        valid_signatures = self.reports.stamps.get(path.name, [])
        return path.exists() and compute_file_signature(path) in valid_signatures

    def list_current_records(self) -> list[ImageRecord]:
        """Return the records whose labels file still exists."""
        records = self.records.values()
        return [record for record in records if (self.output_directory / record.labels).exists()]

    def get_content_hashes(self) -> dict[str, str]:
        """Map the metadata signature of each recorded input to its content hash."""
        return {
            input_record["signature"]: input_record["hash"]
            for record in self.records.values()
            for input_record in record.inputs.values()
            if "signature" in input_record
        }


def load_image_records(output_directory: Path) -> list[ImageRecord]:
    paths = sorted((output_directory / PROVENANCE_DIRECTORY_NAME / "images").glob("*.json"))
    return [record for path in paths if (record := _load_record(ImageRecord, path))]


def _load_record[Record](record_type: type[Record], path: Path) -> Record | None:
    """Return None for a missing or corrupt record, whose files then count as unrecorded."""
    try:
        return record_type(**json.loads(path.read_bytes()))
    except OSError, ValueError, TypeError:
        return None
