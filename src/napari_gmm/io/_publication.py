"""Moves staged files to their destinations, so that the files of two saves are never mixed."""

import json
from collections.abc import Mapping
from pathlib import Path

from napari_gmm._errors import InputError
from napari_gmm._utils.filesystem import compute_path_signature, rename_exclusively, replace_path
from napari_gmm.io import _staging

MANIFEST_FILE = "manifest"  # exists while the staging directory may hold replaced files

PathSignatures = Mapping[Path, str | None]


def check_destinations_unchanged(signatures: PathSignatures) -> None:
    """Raise `InputError` if a destination was created or changed since `signatures`."""
    for path, expected_signature in signatures.items():
        if compute_path_signature(path) not in (expected_signature, None):
            raise _make_conflict_error(path)


def publish_outputs(
    staged_paths: Mapping[Path, Path], signatures: PathSignatures, directory: Path
) -> None:
    """Move `staged_paths[destination]` to every destination or, on an error, to none.

    Existing files first move into the staging `directory`. The first destination is removed first
    and published last, so all outputs are complete whenever it exists.
    """
    first_path, *other_paths = staged_paths
    if not other_paths and not first_path.is_dir() and staged_paths[first_path].is_file():
        _publish_file(staged_paths[first_path], first_path, signatures)
        return
    manifest = {path.name: compute_path_signature(source) for path, source in staged_paths.items()}
    (directory / f"{MANIFEST_FILE}.new").write_text(json.dumps(manifest), encoding="ascii")
    replace_path(directory / f"{MANIFEST_FILE}.new", directory / MANIFEST_FILE)
    try:
        for index, path in enumerate(staged_paths):
            if signatures[path] is not None and path.exists(follow_symlinks=False):
                backup_path = _get_backup_path(directory, index)
                replace_path(path, backup_path)
                if compute_path_signature(backup_path) != signatures[path]:
                    raise _make_conflict_error(path)
        for path in reversed(list(staged_paths)):
            _publish_new_path(staged_paths[path], path)
    except BaseException:
        roll_back_publication(directory)
        raise
    _staging.remove_path(directory / MANIFEST_FILE)


def _publish_file(staged_path: Path, path: Path, signatures: PathSignatures) -> None:
    """Publish the only output with one rename, which needs no manifest."""
    if signatures[path] is None:
        _publish_new_path(staged_path, path)
    else:
        check_destinations_unchanged(signatures)
        replace_path(staged_path, path)


def _publish_new_path(staged_path: Path, path: Path) -> None:
    try:
        rename_exclusively(staged_path, path)
    except FileExistsError:
        raise _make_conflict_error(path) from None


def roll_back_publication(directory: Path) -> None:
    """Restore the files that an incomplete `publish_outputs` from `directory` replaced."""
    if not (directory / MANIFEST_FILE).exists():
        return
    manifest = json.loads((directory / MANIFEST_FILE).read_bytes())
    paths = [directory.with_name(name) for name in manifest]
    published_paths = [
        path for path in paths if compute_path_signature(path) == manifest[path.name]
    ]
    if paths[0] not in published_paths:
        for index, path in enumerate(published_paths):
            _staging.remove_path(directory / f"{index}.withdrawn")
            replace_path(path, directory / f"{index}.withdrawn")
        for index, path in reversed(list(enumerate(paths))):
            backup_path = _get_backup_path(directory, index)
            if backup_path.exists(follow_symlinks=False) and not path.exists(follow_symlinks=False):
                rename_exclusively(backup_path, path)
    _staging.remove_path(directory / MANIFEST_FILE)


def _get_backup_path(directory: Path, index: int) -> Path:
    return directory / f"{index}.replaced"


def _make_conflict_error(path: Path) -> InputError:
    return InputError(
        f"{path} was created or changed by another program during the save, so it is not "
        "replaced. Choose another path, or remove it and save again."
    )
