"""Validates and replaces the output files of one image."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from napari_gmm._batch.output_names import is_object_output, parse_output_name
from napari_gmm._batch.provenance import ImageRecord, ProvenanceStore, compute_file_signature
from napari_gmm._errors import InputError
from napari_gmm.io import _staging


@dataclass(frozen=True)
class ResultFiles:
    """The files of one image in the output directory.

    `paths` has the file of each requested output, with the labels first. `parameter_hashes` has
    the hash of each output that this run's settings define, whether requested or not.
    """

    provenance: ProvenanceStore
    result_name: str
    paths: dict[str, Path]
    parameter_hashes: Mapping[str, str]
    overwrite: bool
    is_input: Callable[[Path], bool]

    def is_up_to_date(self) -> bool:
        return all(self._is_current(path, name) for name, path in self.paths.items())

    def find_obsolete_files(self) -> list[Path]:
        """Return the existing files that new results replace or invalidate, with the labels last.

        Raise InputError if one of them may not be removed.
        """
        for output_name, path in self.paths.items():
            self._check_replaceable(path, output_name)
        paths = [path for path in self._list_unrequested_files() if self._is_removed(path)]
        paths += [path for path in reversed(self.paths.values()) if path.exists()]
        return sorted(paths, key=lambda path: self._get_output_name(path) == "labels")

    def list_retained_outputs(self) -> list[str]:
        """Return the names of the outputs of previous runs that remain with the new results."""
        paths = (path for path in self._list_unrequested_files() if not self._is_removed(path))
        return list(map(self._get_output_name, paths))

    def publish_staged_files(self, record: ImageRecord) -> None:
        """Move the staged files to `paths`, and save `record` with their signatures.

        Obsolete files are moved out first, so that an interruption cannot mix two runs' files.
        """
        staging_directory = self.provenance.get_staging_directory(self.result_name)
        with _staging.report_write_errors(self.paths["labels"]):
            obsolete_paths = self.find_obsolete_files()  # again, because a job can take hours
            for path in self._list_unrequested_files():
                if path not in obsolete_paths:
                    record.files[path.name] = self._previous_record.files[path.name]
            for output_name, path in self.paths.items():
                file_signature = compute_file_signature(staging_directory / path.name)
                record.files[path.name] = [self.parameter_hashes[output_name], file_signature]
            _move_to_backup(obsolete_paths, staging_directory)
            self.provenance.save_record(record)
            for path in reversed(self.paths.values()):
                _staging.replace_atomically(staging_directory / path.name, path)
            _staging.remove_path(staging_directory)

    @property
    def _previous_record(self) -> ImageRecord:
        return self.provenance.records[self.result_name]

    def _get_output_name(self, path: Path) -> str:
        return parse_output_name(path.name, self.result_name)

    def _list_unrequested_files(self) -> list[Path]:
        """Return the existing files of previous runs that this run does not write."""
        if self.result_name not in self.provenance.records:
            return []
        # A name with a separator, from an edited record, could point outside the directory.
        names = [name for name in self._previous_record.files if Path(name).name == name]
        paths = (self.provenance.output_directory / name for name in names)
        return [path for path in paths if path not in self.paths.values() and path.exists()]

    def _is_current(self, path: Path, output_name: str) -> bool:
        recorded_hash = self.provenance.get_parameter_hash(self.result_name, path)
        return recorded_hash == self.parameter_hashes[output_name]

    def _is_unmodified(self, path: Path) -> bool:
        return self.provenance.get_parameter_hash(self.result_name, path) is not None

    def _is_removed(self, path: Path) -> bool:
        """Return whether the run removes an unrequested file.

        Raise InputError if the file is stale but may not be removed.
        """
        is_protected = not self._is_unmodified(path) or self.is_input(path)
        if self.overwrite and not is_protected:
            return True
        if not self._is_stale(path):
            return False
        if is_protected:
            cause = "is an input" if self.is_input(path) else "has been edited"
            raise InputError(
                f"{path.name} belongs to the earlier result and would not match the new labels. "
                f"It {cause}, so it is not removed. Move it, or choose another output directory."
            )
        raise _make_exists_error(path, is_unmodified=True)

    def _is_stale(self, path: Path) -> bool:
        record = self._previous_record
        output_name = self._get_output_name(path)
        if output_name in self.parameter_hashes:
            return record.files[path.name][0] != self.parameter_hashes[output_name]
        if is_object_output(output_name) and "objects" in self.parameter_hashes:
            return True  # it belongs to a child segmentation that the settings no longer have
        # This run defines no object settings for the file, so it is valid while the labels are.
        return record.files[record.labels][0] != self.parameter_hashes["labels"]

    def _check_replaceable(self, path: Path, output_name: str) -> None:
        if path.exists():
            is_current = self._is_current(path, output_name)
            if (self.overwrite or not is_current) and self.is_input(path):
                raise InputError(
                    f"The output {output_name!r} would replace the input {path}. Choose another "
                    "output directory."
                )
            if not (is_current or self.overwrite):
                raise _make_exists_error(path, self._is_unmodified(path))
        _staging.check_overwrite_allowed(path, overwrite=True)


def _move_to_backup(paths: list[Path], backup_directory: Path) -> None:
    """Move all of `paths` into `backup_directory`, or none if another program has locked one."""
    backup_paths = {}
    try:
        for index, path in enumerate(paths):
            backup_path = backup_directory / f"{index}.backup"
            with _staging.report_write_errors(path):
                _staging.replace_atomically(path, backup_path)
            backup_paths[path] = backup_path
    except InputError:
        for path, backup_path in backup_paths.items():
            _staging.replace_atomically(backup_path, path)
        raise


def _make_exists_error(path: Path, is_unmodified: bool) -> InputError:
    cause = (
        "from other settings, another image or another version"
        if is_unmodified
        else "and is not as a run left it: its size or modification time matches no record"
    )
    return InputError(
        f"{path.name} already exists, {cause}. Choose another output directory, or replace it "
        "with --overwrite."
    )
