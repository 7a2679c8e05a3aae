"""Converts the records of release 0.1.0, which identify each input by its absolute path."""

from collections.abc import Iterable
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

from napari_gmm._batch.redaction import make_source_key, redact_paths, shorten_paths


def migrate_records(records: Iterable[dict[str, Any]], output_directory: Path) -> None:
    """Update in place the records of images and of failures that lack the key `file`."""
    record_paths = [(record, _parse_path(record["source"])) for record in records]
    file_names = shorten_paths((path for _, path in record_paths), output_directory)
    for record, path in record_paths:
        record["source"] = make_source_key(path)
        record["file"] = file_names[path]
        if "message" in record:
            record["message"] = redact_paths(record["message"], [path, output_directory])


def _parse_path(text: str) -> PurePath:
    """Parse an absolute path, which may have been recorded on another operating system."""
    return PurePosixPath(text) if text.startswith("/") else PureWindowsPath(text)
