"""Assigns each image a unique result name, which is the stem of its output files."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import count, islice

from napari_gmm._batch.redaction import get_public_name
from napari_gmm._batch.sources import get_canonical_path
from napari_gmm.io import Image
from napari_gmm.io._formats import split_suffix

_MAX_POSITION_NAME_LENGTH = 40


def normalize_name(name: str) -> str:
    """Fold case and Unicode normalization form, which many file systems do not distinguish."""
    return unicodedata.normalize("NFC", name).casefold()


def assign_result_names(
    images: Iterable[Image], recorded_names: Mapping[Image, str], reserved_names: Iterable[str]
) -> dict[Image, str]:
    """Return a name for each image: its recorded one, or else one that is not reserved."""
    result_names = dict(recorded_names)
    used_names = set(map(normalize_name, reserved_names))
    images_by_stem = defaultdict(list)
    for image in images:
        if image not in result_names:
            images_by_stem[normalize_name(_list_candidate_names(image)[0])].append(image)
    # Images with a unique stem come first, so that no generated name takes that stem.
    for group in sorted(images_by_stem.values(), key=len):
        names = _disambiguate_names(group, used_names)
        result_names.update(zip(group, names, strict=True))
        used_names.update(map(normalize_name, names))
    return result_names


def _disambiguate_names(images: list[Image], used_names: set[str]) -> tuple[str, ...]:
    """Return distinct names outside `used_names` for `images`, which have the same stem."""
    for names in zip(*map(_list_candidate_names, images), strict=True):
        if len(set(map(normalize_name, names)) - used_names) == len(images):
            return names
    stem = _list_candidate_names(images[0])[0]
    numbered_names = (f"{stem}_{index}" for index in count(1))
    unused_names = (name for name in numbered_names if normalize_name(name) not in used_names)
    return tuple(islice(unused_names, len(images)))


def _list_candidate_names(image: Image) -> list[str]:
    """Return names in order of preference. For day1/a.png: a, a_png, day1_a and day1_a_png."""
    path = get_canonical_path(image)
    stem, suffix = split_suffix(path)
    names = [stem, stem + suffix.replace(".", "_")]
    directory_name = get_public_name(path.parent.resolve())
    names += [f"{directory_name}_{name}" if directory_name else name for name in names]
    return [name + _get_position_suffix(image) for name in names]


def _get_position_suffix(image: Image) -> str:
    if (
        image.is_well and image.name
    ):  # text from the file's metadata, which may not be valid in a file name
        return "_" + re.sub(r"[^\w-]+", "_", image.name)[:_MAX_POSITION_NAME_LENGTH]
    return f"_pos{image.position}" if image.position else ""
