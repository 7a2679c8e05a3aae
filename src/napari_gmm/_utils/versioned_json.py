"""Reads and writes small versioned JSON files, and formats their validation errors."""

import codecs
import errno
import json
import os
import re
import select
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any
from uuid import uuid4

from pydantic import ValidationError

from napari_gmm._errors import InputError
from napari_gmm._utils.filesystem import make_write_error, rename_exclusively, replace_path

PathLike = str | os.PathLike[str]
CSV_KIND = "CSV"
CSV_BOM = "\ufeff"  # the byte order mark, by which Excel detects UTF-8

_MAX_REPORTED_ERRORS = 4
_HEAD_BYTES = 2**16
_MAX_HEADERLESS_MEBIBYTES = 64
_MAX_NON_OBJECT_MEBIBYTES = 4
_PIPE_TIMEOUT_S = 3
_HEADER = re.compile(r'\{[^{]*?"format"\s*:\s*"napari-gmm (\w+)"')
_METHOD_NAMES = ("threshold", "local_gmm")
_UTF16_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def write_atomically(path: PathLike, text: str) -> None:
    """Write all of `text` to `path`, or leave `path` unchanged.

    A model, settings or a CSV table replaces only an empty file or one of the same kind.
    """
    path = Path(path).expanduser()
    kind = CSV_KIND if text.startswith(CSV_BOM) else _match_header(text[:_HEAD_BYTES].encode())
    staged_path = path.parent / f".{uuid4().hex[:12]}.partial"
    try:
        staged_path.write_text(text, encoding="utf-8")
        if kind is not None:  # None is an internal record, in a directory that this package owns
            with suppress(FileExistsError):
                rename_exclusively(staged_path, path)
                return
            _check_kind(path, kind)
        replace_path(staged_path, path)
    except OSError as error:
        raise make_write_error(path, error) from error
    finally:
        with suppress(OSError):
            staged_path.unlink()


def _check_kind(path: Path, expected_kind: str) -> None:
    if not path.is_file() or (path.stat().st_size and _detect_kind(path) != expected_kind):
        raise InputError(
            f"Cannot write {path}: it exists and is not a {expected_kind} file, so it is not "
            "replaced. Choose another path."
        )


def _match_header(head: bytes) -> str | None:
    """Return the kind that the "format" key in the first bytes of a JSON object names."""
    match = _HEADER.match(_decode_head(head))
    return match[1] if match else None


def _decode_head(head: bytes) -> str:
    return head.decode(json.detect_encoding(head), "replace").lstrip()


def _detect_kind(path: Path) -> str | None:
    """Return "model", "settings" or `CSV_KIND` for a file of that kind, and otherwise None."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    text = _decode_head(head)
    if kind := _match_header(head):
        return kind
    if text.startswith("{"):  # written manually, or with its keys reordered
        with suppress(ValueError, RecursionError):
            entries = json.loads(read_with_size_limit(path, "JSON", _MAX_HEADERLESS_MEBIBYTES))
            default_format = "napari-gmm settings" if entries.get("method") in _METHOD_NAMES else ""
            package_name, _, kind = str(entries.get("format", default_format)).partition(" ")
            return kind if package_name == "napari-gmm" else None
    is_binary = "\0" in text or (b"\0" in head and not head.startswith(_UTF16_BOMS))
    has_csv_header = head.startswith(CSV_BOM.encode()) and "," in text.partition("\n")[0]
    is_table = has_csv_header or path.suffix.lower() in (".csv", ".tsv")
    return CSV_KIND if is_table and not is_binary else None


def read_with_size_limit(path: PathLike, kind: str, max_mebibytes: int) -> bytes:
    """Return the bytes of a file or pipe, unless its size or first bytes rule out a `kind` file."""
    try:
        with open(Path(path).expanduser(), "rb", opener=_open_with_timeout) as file:
            file_size = os.fstat(file.fileno()).st_size
            head = file.read(_HEAD_BYTES)
            max_bytes = _get_size_limit(head, max_mebibytes) << 20
            parts = [head]
            byte_count = len(head)
            while max(file_size, byte_count) <= max_bytes:
                part = file.read(2**20)
                if not part or bytes(8) in part:  # no encoding of JSON has a run of zero bytes
                    return b"".join([*parts, part])
                parts.append(part)
                byte_count += len(part)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if max(file_size, byte_count) > max_mebibytes << 20:
        raise InputError(
            f"{path} is over {max_mebibytes} MiB, too large for a {kind} file. Choose another file."
        )
    raise InputError(
        f'{path} is not a {kind} file: it does not begin with the JSON key "format": '
        f'"napari-gmm {kind}", and is too large (over {max_bytes >> 20} MiB) to be read without '
        "it. Choose another file."
    )


def _get_size_limit(head: bytes, max_mebibytes: int) -> int:
    """Return the limit in MiB for a file that starts with `head`: lower if it has no header."""
    if _match_header(head) is not None:
        return max_mebibytes
    is_object = _decode_head(head)[:1] in ("{", "")
    return min(max_mebibytes, _MAX_HEADERLESS_MEBIBYTES if is_object else _MAX_NON_OBJECT_MEBIBYTES)


def _open_with_timeout(path: str, flags: int) -> int:
    """Call `os.open`, with a timeout for a pipe or terminal that has no writer."""
    if os.name != "posix" or Path(path).is_file():
        return os.open(path, flags)
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    if not select.select([descriptor], [], [], _PIPE_TIMEOUT_S)[0]:
        os.close(descriptor)
        raise OSError(
            errno.ETIMEDOUT, f"it is a pipe or device with no data in {_PIPE_TIMEOUT_S} s"
        )
    os.set_blocking(descriptor, True)
    return descriptor


def build_header(kind: str, version: int) -> dict[str, Any]:
    """Return the "format" and "version" entries that a `kind` document begins with."""
    return {"format": f"napari-gmm {kind}", "version": version}


def parse_document(text: str | bytes, kind: str, max_version: int) -> dict[str, Any]:
    """Validate the header of a `kind` document, and return its other entries."""
    try:
        entries = json.loads(text, object_pairs_hook=_reject_duplicate_keys)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"The {kind} file is cut short or is not valid JSON ({error}). "
            "Correct it, or save it again as UTF-8."
        ) from None
    expected_format = build_header(kind, max_version)["format"]
    is_object = isinstance(entries, dict)
    actual_format = entries.pop("format", expected_format) if is_object else None
    if actual_format != expected_format:
        cause = f"it has format={actual_format!r:.40}" if is_object else "it is not a JSON object"
        raise InputError(f"This is not a {expected_format} file: {cause}. Choose a {kind} file.")
    version = entries.pop("version", max_version)
    if type(version) is not int or version < 1:
        raise InputError(
            f"The {kind} file's version is {version!r}; expected a positive integer. Set it back "
            f"to {max_version}."
        )
    if version > max_version:
        raise InputError(
            f"The {kind} file has format version {version}, which is newer than this napari-gmm "
            f"reads ({max_version}). Update napari-gmm."
        )
    return entries


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        duplicate_key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {duplicate_key!r} appears twice")
    return entries


def format_validation_error(error: ValidationError, setting_names: Collection[str] = ()) -> str:
    """Describe the invalid values. An unknown key gets the closest of `setting_names` as a hint."""
    reported_errors = error.errors()[:_MAX_REPORTED_ERRORS]
    return " ".join(_format_error_details(details, setting_names) for details in reported_errors)


def _format_error_details(details: Mapping[str, Any], setting_names: Collection[str]) -> str:
    key = ".".join(map(str, details["loc"]))
    if details["type"] == "missing":
        return f"'{key}' is missing."
    if details["type"] == "extra_forbidden":
        if not setting_names:
            return f"'{key}' is not a known key."
        matches = get_close_matches(key.lower(), setting_names, 1)
        remedy = f"Did you mean '{matches[0]}'?" if matches else f"Use: {', '.join(setting_names)}."
        return f"'{key}' is not a setting of this method. {remedy}"
    reason = details["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    reason = reason.replace("a valid tuple", "a list of numbers")
    name = details["loc"][0] if setting_names else key
    return f"'{name}' cannot be {details['input']!r:.40}: {reason}."
