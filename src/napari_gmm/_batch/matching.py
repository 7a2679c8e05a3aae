"""Finds the record of a previous run for each input, even if the input was moved."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from napari_gmm._batch.provenance import ImageRecord, ProvenanceStore, compute_file_signature
from napari_gmm._batch.redaction import make_source_key
from napari_gmm._batch.sources import ContentHashCache, ImageSource
from napari_gmm._errors import InputError


def match_records(
    sources: list[ImageSource],
    file_names: Mapping[Path, str],
    provenance: ProvenanceStore,
    content_hashes: ContentHashCache,
    check_cancelled: Callable[[], object],
) -> dict[ImageSource, ImageRecord]:
    """Match by path, and then by file name and content. Update the records of moved inputs."""
    source_keys = {source: make_source_key(source.path) for source in sources}
    current_keys = set(source_keys.values())
    records_by_path = _RecordIndex()
    records_by_file_name = _RecordIndex()
    for record in provenance.records.values():
        if record.source in current_keys:
            records_by_path.add_record(record.source, record)
        else:
            records_by_file_name.add_record(record.source.partition("/")[2], record)
    matches = {}
    for source, key in source_keys.items():
        if records := records_by_path.find_records(key, source):
            matches[source] = records[0]
            records_by_path.remove_record(records[0])
            continue
        with suppress(InputError):  # the image's task reports the read error
            for record in records_by_file_name.find_records(source.path.name, source):
                if has_same_content(record, source, content_hashes, check_cancelled):
                    provenance.update_record(record, source=key, file=file_names[source.path])
                    matches[source] = record
                    records_by_file_name.remove_record(record)
                    break
    return matches


class _RecordIndex:
    """Looks up records by a file key and a position, in constant time."""

    def __init__(self) -> None:
        self._records: dict[tuple[str, int | str | None], list[ImageRecord]] = defaultdict(list)
        self._removed_names: set[str] = set()

    def add_record(self, file_key: str, record: ImageRecord) -> None:
        self._records[file_key, record.position].append(record)
        if record.position_name:
            self._records[file_key, record.position_name].append(record)

    def remove_record(self, record: ImageRecord) -> None:
        self._removed_names.add(record.name)

    def find_records(self, file_key: str, source: ImageSource) -> list[ImageRecord]:
        """Compare wells by name, because adding wells to a plate changes their indices."""
        image = source.image
        records = self._records[file_key, image.position]
        if image.is_well:
            unnamed_records = [record for record in records if not record.position_name]
            records = self._records[file_key, image.name] + unnamed_records
        return [record for record in records if record.name not in self._removed_names]


def has_same_content(
    record: ImageRecord,
    source: ImageSource,
    content_hashes: ContentHashCache,
    check_cancelled: Callable[[], object],
) -> bool:
    """Compare content hashes or, for a record of release 0.1.0, file signatures."""
    if "image" in record.inputs:
        return record.inputs["image"]["hash"] == content_hashes.get_hash(source, check_cancelled)
    with suppress(OSError):
        paths = source.image.parts or [source.image.path]
        return record.source_stamp == compute_file_signature(*paths)
    return False
