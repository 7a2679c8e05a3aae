"""Keeps absolute paths and user names out of the output directory, which users share."""

import getpass
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from itertools import takewhile
from pathlib import Path, PurePath

_HOME_PARENTS = ("home", "users")
_SEPARATOR = r"[/\\]+"
_PATH_START = r"(?<![\w.~/\\-])"
# The directories of an absolute or parent-relative path, as far as they contain no space.
_DIRECTORY_PREFIX = re.compile(
    rf"""{_PATH_START}(?:[A-Za-z]:|~|\.\.)?{_SEPARATOR}(?:[^\s'"/\\]+{_SEPARATOR})+"""
)


def make_printable(value: object) -> str:
    """Return `str(value)` with the undecodable bytes of a file name replaced by U+FFFD."""
    return os.fsencode(str(value)).decode(errors="replace")


def hash_directory(directory: PurePath) -> str:
    return sha256(os.fsencode(directory)).hexdigest()[:16]


def make_source_key(path: PurePath) -> str:
    """Return "<hash of the directory>/<name>", which identifies a path without revealing it."""
    return f"{hash_directory(path.parent)}/{path.name}"


def get_public_name(directory: PurePath) -> str:
    """Return the name of an absolute `directory`, or "" if that name identifies a user."""
    return directory.name if _count_private_parts(directory) < len(directory.parts) else ""


def shorten_paths[P: PurePath](paths: Iterable[P], output_directory: Path) -> dict[P, str]:
    """Return each absolute path relative to the directory that contains them all.

    Every path keeps the name of its own directory, which distinguishes the images of separate runs,
    unless that is a home directory or contains `output_directory`. Paths in different home or
    top-level directories are shortened separately.
    """
    paths_by_prefix = defaultdict(list)
    for path in paths:
        private_count = max(_count_private_parts(path.parent), min(len(path.parts) - 1, 2))
        paths_by_prefix[path.parts[:private_count]].append(path)
    shortened: dict[P, str] = {}
    for private_parts, group_paths in paths_by_prefix.items():
        common_count = count_common_parts(path.parent.parts for path in group_paths)
        contains_output = (
            output_directory.parts[:common_count] == group_paths[0].parts[:common_count]
        )
        is_parent = any(len(path.parts) == common_count + 1 for path in group_paths)
        start = common_count - 1 if is_parent and not contains_output else common_count
        start = max(start, len(private_parts))
        shortened |= {path: "/".join(path.parts[start:]) for path in group_paths}
    return shortened


def count_common_parts(sequences: Iterable[Iterable[str]]) -> int:
    """Return the length of the common prefix of `sequences`."""
    levels = zip(*sequences, strict=False)
    return len(list(takewhile(lambda names: len(set(names)) == 1, levels)))


def redact_paths(message: str, known_paths: Iterable[PurePath]) -> str:
    """Reduce each path in `message` to its last component.

    `known_paths` and their parents are recognized even if they contain spaces.
    """
    paths = {*known_paths, *_get_home_directories()}
    local_paths = [path for path in paths if isinstance(path, Path)]
    paths |= {*map(Path.absolute, local_paths), *map(Path.resolve, local_paths)}
    paths |= {parent for path in paths for parent in path.parents}
    for path in sorted(paths, key=lambda path: -len(str(path))):
        if len(path.parts) > 1 and path.name in message:
            pattern = _PATH_START + _SEPARATOR.join(map(re.escape, re.split(_SEPARATOR, str(path))))
            # `_DIRECTORY_PREFIX` removes the remaining directories of a longer path.
            message = re.sub(rf"{pattern}(?=[/\\])", "/_", message)
            name = get_public_name(path) or "~"
            message = re.sub(rf"{pattern}(?![\w-]|\.\w)", name.replace("\\", r"\\"), message)
    return _DIRECTORY_PREFIX.sub("", message)


def _count_private_parts(directory: PurePath) -> int:
    """Count the leading components, up to the last one that names a user."""
    parts = [part.casefold() for part in directory.parts]
    user_names = {home.name.casefold() for home in _get_home_directories()} | {_get_user_name()}
    counts = [
        index + 1
        for index, part in enumerate(parts)
        if part in user_names or (index and parts[index - 1] in _HOME_PARENTS)
    ]
    return max(counts, default=0)


def _get_home_directories() -> list[Path]:
    with suppress(RuntimeError):  # an account without a home directory
        return [Path.home()]
    return []


def _get_user_name() -> str:
    with suppress(OSError):
        return getpass.getuser().casefold()
    return ""
