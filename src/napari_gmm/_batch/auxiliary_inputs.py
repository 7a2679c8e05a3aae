"""Masks, scribbles, flat and dark fields: one file for all images, or one for each image."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from pathlib import Path

from napari_gmm._batch.discovery import list_visible_entries
from napari_gmm._batch.names import normalize_name
from napari_gmm._batch.sources import ImageSource, open_sources
from napari_gmm._errors import InputError
from napari_gmm._utils.axis_codes import SPACE_AXES
from napari_gmm.io import Image
from napari_gmm.io._formats import detect_format, split_suffix

_LABELS_SUFFIX = "_labels"
_MAX_CACHED_FILES = 64  # the positions of one file are scheduled consecutively


class _AuxiliaryFile:
    """The images of one file, whose header is read once for all of its positions."""

    def __init__(self, path: Path) -> None:
        self.sources = open_sources(path.absolute())
        self.sources_by_name = {source.image.name: source for source in reversed(self.sources)}


class AuxiliaryInput:
    """The file or directory at `path`, in a `role` from AUXILIARY_ROLES."""

    def __init__(self, role: str, path: Path) -> None:
        self.path = path.expanduser()
        self._display_name = role.replace("_", " ")
        self._role_suffix = f"_{role}"
        self._paths_by_stem: dict[str, list[Path]] = defaultdict(list)
        self._shared_file: _AuxiliaryFile | None = None
        self._open_file = lru_cache(_MAX_CACHED_FILES)(_AuxiliaryFile)
        self._contains_images = False
        self._has_distinct_origins = False
        if not self.path.is_dir() or detect_format(self.path):
            self._shared_file = _AuxiliaryFile(self.path)
            return
        for entry in filter(detect_format, list_visible_entries(self.path)):
            self._paths_by_stem[normalize_name(split_suffix(entry)[0])].append(entry)

    @property
    def files(self) -> list[Path]:
        """Every file that may be read in this role."""
        if self._shared_file:
            parts = {part for source in self._shared_file.sources for part in source.image.parts}
            return [self.path, *parts]
        return [path for paths in self._paths_by_stem.values() for path in paths]

    @property
    def excluded_paths(self) -> list[Path]:
        """The paths that are not segmented, even if they are in an input directory."""
        if self._shared_file:
            return self.files
        stems = filter(self._is_auxiliary_stem, self._paths_by_stem)
        return [self.path, *(path for stem in stems for path in self._paths_by_stem[stem])]

    def set_images(self, images: Sequence[Image]) -> None:
        """Register the batch's `images`. Call this before `find_source`."""
        directories = {image.path.parent for image in images}
        self._contains_images = self.path.resolve() in map(Path.resolve, directories)
        self._has_distinct_origins = len(set(map(_get_origin, images))) > 1

    def find_source(self, image: Image, result_name: str) -> ImageSource:
        """Return the auxiliary image for `image`. Raise InputError unless there is exactly one."""
        file = self._shared_file or self._open_file(self._find_file(image, result_name))
        source = self._select_position(file, image).reopen_if_changed()
        # One file for several stage positions is relative to the field of view.
        is_shared = len(file.sources) == 1 and (self._shared_file or image.position)
        if is_shared and self._has_distinct_origins and source.image.calibration.affine is None:
            return replace(source, image=source.image.move_to(image))
        return source

    def _is_auxiliary_stem(self, stem: str) -> bool:
        if stem.endswith(_LABELS_SUFFIX):
            return stem.removesuffix(_LABELS_SUFFIX) in self._paths_by_stem
        return stem.endswith(self._role_suffix)

    def _select_position(self, file: _AuxiliaryFile, image: Image) -> ImageSource:
        """Return the position of `file` that matches `image`."""
        sources = file.sources
        description = f"The {self._display_name} {sources[0].image.path.name}"
        if image.is_well and sources[0].image.is_well:
            # Wells are matched by name, because either plate may lack some.
            if image.name in file.sources_by_name:
                return file.sources_by_name[image.name]
            raise InputError(f"{description} has no position {image.name}. Add that well to it.")
        position = 1 if len(sources) == 1 else image.position
        if position is None or position > len(sources):
            raise InputError(
                f"{description} holds {len(sources)} images, and {image.path.name} has "
                f"position={image.position}. Give one image, or one for each position."
            )
        return sources[position - 1]

    def _find_file(self, image: Image, result_name: str) -> Path:
        image_stem = split_suffix(image.path)[0]
        suffixes = [self._role_suffix, _LABELS_SUFFIX]
        if not self._contains_images:  # otherwise a.jpg is another image, not the mask of a.tif
            suffixes.append("")
        for stem, suffix in product((result_name, image_stem), suffixes):
            candidates = self._paths_by_stem.get(normalize_name(stem + suffix), [])
            candidates = [path for path in candidates if path.resolve() != image.path.resolve()]
            candidates = [path for path in candidates if path.name == image.path.name] or candidates
            if len(candidates) == 1:
                return candidates[0]
            if candidates:
                raise InputError(
                    f"Both {candidates[0].name} and {candidates[1].name} could be the "
                    f"{self._display_name} of {image.path.name}. Keep only one of them in "
                    f"{self.path}."
                )
        expected_stems = [image_stem + suffix for suffix in suffixes if suffix != _LABELS_SUFFIX]
        raise InputError(
            f"{self.path} has no {self._display_name} for {image.path.name}. Add one named "
            f"{' or '.join(expected_stems)}."
        )


def _get_origin(image: Image) -> tuple[float, ...]:
    return tuple(image.calibration.origin.get(axis, 0) for axis in SPACE_AXES)
