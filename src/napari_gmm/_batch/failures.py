"""Records the images that a run could not segment, for the reports."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from napari_gmm._batch.provenance import ProvenanceStore, Row
from napari_gmm._batch.redaction import hash_directory, make_source_key, redact_paths
from napari_gmm._batch.scheduling import ImageStatus


def record_failures(
    provenance: ProvenanceStore,
    statuses: list[ImageStatus],
    file_names: Mapping[Path, str],
    scanned_directories: Iterable[Path],
    known_paths: Collection[Path],
) -> None:
    """Record the failures among `statuses`, and drop the previous ones that this run supersedes.

    `known_paths` are the paths, besides an image's own, that must be redacted from its message.
    """
    # A file that cannot be opened has result_name=None, and fails at all of its positions.
    records_by_key = defaultdict(list)
    for record in provenance.list_current_records():
        for result_name in (None, record.name):
            records_by_key[record.source, result_name].append(record)
    failures = []
    for status in statuses:
        if status.status != "failed" or status.keeps_earlier_rows:
            continue
        source_key = make_source_key(status.path)
        message = redact_paths(status.message, [status.path, *known_paths])
        failed_records = records_by_key[source_key, status.result_name]
        for record in failed_records:
            provenance.update_record(record, failure=message)
        if not failed_records:
            failures.append(
                {
                    "source": source_key,
                    "file": file_names[status.path],
                    "position": status.position,
                    "position_name": status.position_name,
                    "message": message,
                    "is_missing": not status.path.exists(),
                }
            )
    attempted_keys = {make_source_key(status.path) for status in statuses}
    failure_keys = set(map(_get_failure_key, failures))
    directories_by_hash = {hash_directory(path): path for path in scanned_directories}

    def is_superseded(failure: Row) -> bool:
        directory_hash, _, file_name = failure["source"].partition("/")
        if directory_hash in directories_by_hash:
            is_removed = not (directories_by_hash[directory_hash] / file_name).exists()
        else:  # an identical failure in another directory means that the directory was moved
            is_removed = _get_failure_key(failure) in failure_keys
        return is_removed or failure["source"] in attempted_keys or failure.get("is_missing", False)

    retained = [failure for failure in provenance.reports.failures if not is_superseded(failure)]
    provenance.reports.failures = retained + failures


def _get_failure_key(failure: Row) -> tuple[object, ...]:
    """Return a key that identifies `failure` independently of its directory."""
    return failure["source"].partition("/")[2], failure["position"], failure["message"]
