"""Finds the images in the input files and directories."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path

from napari_gmm._batch.options import CONTACT_SHEET_FILE_NAME, BatchOptions
from napari_gmm._batch.provenance import PROVENANCE_DIRECTORY_NAME, load_image_records
from napari_gmm._batch.sources import ImageSource, open_sources, resolve_directory
from napari_gmm._errors import InputError
from napari_gmm.io import Image
from napari_gmm.io._formats import (
    detect_format,
    is_access_denied,
    is_dicom_file,
    is_nifti_pair_data_file,
    split_suffix,
)

_LABEL_OUTPUTS = ("labels", "instances")
_OUTPUT_DIRECTORY_MARKERS = (PROVENANCE_DIRECTORY_NAME, CONTACT_SHEET_FILE_NAME)


class InputScanner:
    """Reads the header of every image. Directory entries in `excluded_paths` are ignored."""

    def __init__(
        self, output_directory: Path, excluded_paths: Iterable[Path], options: BatchOptions
    ) -> None:
        self._recursive = options.recursive
        self._stack_axis = options.stack_axis
        self._excluded_paths = {path.resolve() for path in (output_directory, *excluded_paths)}
        self._visited: set[object] = set()
        self._get_recorded_names = cache(_load_recorded_names)
        self.sources: list[ImageSource] = []
        self.directories: list[Path] = []
        self.read_errors: dict[Path, str] = {}
        self.skipped_paths: list[Path] = []
        self.previous_outputs: list[Path] = []

    def scan_path(self, path: Path, check_cancelled: Callable[[], object]) -> None:
        for file, is_explicit in self._iter_files(path):
            check_cancelled()
            if not is_explicit and self._is_previous_output(file):
                self.previous_outputs.append(file)
            elif self._mark_visited(file.resolve()):
                self._open_file(file, is_explicit)

    def _is_previous_output(self, path: Path) -> bool:
        if self._stack_axis and (path / PROVENANCE_DIRECTORY_NAME).exists():
            return True
        return path.name in self._get_recorded_names(path.parent)

    def _iter_files(self, path: Path) -> Iterator[tuple[Path, bool]]:
        """Yield each image file or stack under `path`, and whether it is `path` itself."""
        if not path.is_dir() or detect_format(path):
            yield path, True
            return
        if not self._mark_visited(("directory", path.resolve())):  # symbolic links can form a cycle
            return
        try:
            entries = list_visible_entries(path)
        except InputError as error:
            self.read_errors[path.resolve()] = str(error)
            return
        self.directories.append(path.resolve())
        entries = [entry for entry in entries if entry.resolve() not in self._excluded_paths]
        image_entries = set(filter(_is_image_entry, entries))
        is_stack = bool(image_entries) and self._is_stack(path, image_entries)
        if is_stack:
            yield path, False
        for entry in entries:
            if entry in image_entries:
                if not is_stack or (entry.is_dir() and not self._stack_axis):
                    yield entry, False
            elif entry.is_dir() and self._recursive:
                yield from self._iter_files(entry)
            else:
                self.skipped_paths.append(entry)

    def _is_stack(self, directory: Path, image_entries: set[Path]) -> bool:
        """Return whether the files of `directory` form one image."""
        if self._stack_axis:
            return True
        files = [entry for entry in image_entries if entry.is_file()]
        return bool(files) and all(map(is_dicom_file, files))

    def _check_stack_files(self, image: Image) -> None:
        """Raise InputError if a mask or another excluded file would become a slice of `image`."""
        for part in image.parts if image.path.is_dir() else ():
            if part.resolve() in self._excluded_paths:
                raise InputError(
                    f"{part.name} is a mask, scribbles, flat or dark field, but would be read as "
                    f"part of the stack {image.path.name}. Move it to another directory."
                )

    def _open_file(self, file: Path, is_explicit: bool) -> None:
        try:
            sources = open_sources(_make_absolute(file), self._stack_axis)
            self._check_stack_files(sources[0].image)
        except InputError as error:
            self.read_errors[resolve_directory(file)] = str(error)
            return
        if not is_explicit and _is_saved_result(sources[0].image):
            self.previous_outputs.append(file)
            return
        for source in sources:  # every file of a multi-file dataset opens the whole dataset
            if self._mark_visited((source.path, source.image.position)):
                self.sources.append(source)
        parts = {part for source in sources for part in source.image.parts}
        self._visited.update(map(Path.resolve, parts))

    def _mark_visited(self, key: object) -> bool:
        """Add `key` to the visited set, and return whether it was new."""
        is_new = key not in self._visited
        self._visited.add(key)
        return is_new


def _is_image_entry(path: Path) -> bool:
    """A Zarr store without metadata counts, and is reported as a failure like any corrupt file."""
    return bool(detect_format(path)) or split_suffix(path)[1].endswith(".zarr")


def _make_absolute(path: Path) -> Path:
    """Return an absolute path that ends in the name of the file or directory, unlike ".."."""
    return path.resolve() if path.name == ".." else path.absolute()


def _is_saved_result(image: Image) -> bool:
    """Return whether the metadata and file name of `image` identify it as an output.

    Outside an output directory only labels count, because a corrected image is a plausible input.
    """
    if not image.output or f"_{image.output}" not in split_suffix(image.path)[0]:
        return False
    markers = (image.path.parent / name for name in _OUTPUT_DIRECTORY_MARKERS)
    return image.output in _LABEL_OUTPUTS or any(marker.exists() for marker in markers)


def _load_recorded_names(directory: Path) -> set[str]:
    """Return the names of the files that batches wrote to `directory`."""
    return {name for record in load_image_records(directory) for name in record.files}


def list_visible_entries(directory: Path) -> list[Path]:
    """List `directory`, without hidden files (macOS's "._*") or the .img file of a NIfTI pair."""
    try:
        paths = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise InputError(
            f"Cannot list the directory {directory}: {error.strerror}. Check its permissions."
        ) from error
    if is_access_denied(directory):  # read permission without execute permission
        raise InputError(
            f"Cannot open the files in {directory}: access is denied. Check its permissions."
        )
    return [path for path in paths if not is_nifti_pair_data_file(path)]
