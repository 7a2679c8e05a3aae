"""Converts the flags of a command to a batch, and prints its progress and messages."""

import json
import logging
from collections import Counter
from glob import glob
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from rich.console import Console
from rich.progress import Progress

from napari_gmm._batch.object_sizes import get_object_sizes
from napari_gmm._batch.options import BatchOptions
from napari_gmm._batch.redaction import make_printable
from napari_gmm._batch.run import run_batch
from napari_gmm._batch.scheduling import ImageStatus
from napari_gmm._cli.execution_options import ExecutionOptions, connect_to_scheduler
from napari_gmm._cli.flags import extract_field_values
from napari_gmm._errors import InputError
from napari_gmm._settings import AUTO, ObjectSettings, Settings
from napari_gmm._settings_file import create_settings, load_settings
from napari_gmm._utils.versioned_json import format_validation_error
lazy from napari_gmm._result import Model, load_model

_MAX_IDENTICAL_NOTICES = 3  # further images with the same notice are only counted


def segment_files(
    method: str,
    inputs: list[Path],
    output_directory: Path,
    settings_path: Path | None,
    flags: dict[str, Any],
) -> int:
    settings = (
        load_settings(settings_path) if settings_path else create_settings({"method": method})
    )
    if settings.method != method:
        command = settings.method.replace("_", "-")
        raise InputError(
            f"--settings {settings_path} has the settings of another method: "
            f"method={settings.method!r}; expected {method!r}. Run napari-gmm {command}."
        )
    return _run_batch_command(
        inputs, output_directory, _apply_flags(settings, flags), None, settings_path, flags
    )


def apply_model(
    model_path: Path, inputs: list[Path], output_directory: Path, flags: dict[str, Any]
) -> int:
    model = load_model(model_path)
    # Each file has its own axes and spacing.
    settings = _apply_flags(
        model.settings.model_copy(update={"axes": None, "spacing": None}), flags
    )
    return _run_batch_command(inputs, output_directory, settings, model, model_path, flags)


def _apply_flags(settings: Settings, flags: dict[str, Any]) -> Settings:
    """Return `settings` with each flag overriding one of its fields, or one of its `objects`."""
    flags = {name: value for name, value in flags.items() if name != "objects"}
    if "children" in flags:
        flags["children"] = _parse_children(flags["children"])
    values = settings.model_dump() | extract_field_values(type(settings), flags)
    if flags.keys() & ObjectSettings.model_fields.keys():
        values["objects"] = parse_options(ObjectSettings, values.get("objects", {}) | flags)
    updated_settings = create_settings(values)
    if settings.unit is not None and updated_settings.unit != settings.unit:
        _check_unit_change(settings, flags)
    return updated_settings


def _parse_children(text: str) -> tuple[Any, ...]:
    try:
        children = [] if text.strip().lower() == AUTO else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"--children is not valid JSON ({error}). Give a list such as "
            '[{"name": "spots", "settings": {"method": "threshold", "channel": 1}}], or save it in '
            "a file for --settings."
        ) from None
    return tuple(children) if isinstance(children, list) else (children,)


def _check_unit_change(saved_settings: Settings, flags: dict[str, Any]) -> None:
    """Raise InputError if --unit leaves a saved length ambiguous: it could be converted or kept."""
    lengths = {"spacing": saved_settings.spacing, **get_object_sizes(saved_settings)}
    for name, value in lengths.items():
        is_child_setting = "." in name
        flag_name = "children" if is_child_setting else name
        if value and flag_name not in flags:
            raise InputError(
                f"The saved {name}={value} has unit={saved_settings.unit!r}, which --unit "
                f"{flags['unit']} would change. Give --{flag_name.replace('_', '-')} in the new "
                "unit too, or omit --unit."
            )


def parse_options[Options: BaseModel](model: type[Options], flags: dict[str, Any]) -> Options:
    try:
        return model(**extract_field_values(model, flags))
    except ValidationError as error:
        raise InputError(format_validation_error(error, list(model.model_fields))) from None


def _run_batch_command(
    inputs: list[Path],
    output_directory: Path,
    settings: Settings,
    model: Model | None,
    read_from: Path | None,
    flags: dict[str, Any],
) -> int:
    if flags.get("objects"):
        flags = flags | {"outputs": [*flags.get("outputs", ()), "objects"]}
    options = parse_options(BatchOptions, flags)
    execution_options = parse_options(ExecutionOptions, flags)
    object_fields = sorted(flags.keys() & ObjectSettings.model_fields.keys())
    if object_fields and not options.has_objects:
        raise InputError(
            f"--{object_fields[0].replace('_', '-')} configures objects, which outputs="
            f"{list(options.outputs)} does not request. Add --outputs objects."
        )
    # tifffile's log messages about a corrupt file would duplicate that file's error message.
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    progress_bar = Progress(
        console=console, transient=True, disable=execution_options.quiet or not console.is_terminal
    )
    task_id = progress_bar.add_task("Segmenting", total=None)
    notice_counts = Counter[str]()

    def print_status(outcome: ImageStatus) -> None:
        if outcome.status == "failed":
            console.print(f"Failed: {make_printable(outcome)}", style="red")
        elif outcome.message and not execution_options.quiet:
            notice_counts[outcome.message] += 1
            if notice_counts[outcome.message] <= _MAX_IDENTICAL_NOTICES:
                console.print(f"Note: {make_printable(outcome)}")

    with connect_to_scheduler(execution_options.scheduler), progress_bar:
        report = run_batch(
            expand_wildcards(inputs),
            output_directory,
            settings,
            options,
            model=model,
            read_from=read_from,
            threads=execution_options.threads,
            progress=lambda done, total: progress_bar.update(task_id, completed=done, total=total),
            on_outcome=print_status,
        )
    for notice, count in notice_counts.items():
        if count > _MAX_IDENTICAL_NOTICES:
            console.print(f"Note: {count - _MAX_IDENTICAL_NOTICES} more image(s): {notice}")
    for note in report.notes:
        console.print(f"Note: {note}")
    if not execution_options.quiet:
        print(make_printable(report))
    return int(bool(report.failures))


def expand_wildcards(inputs: list[Path]) -> list[Path]:
    """Expand ~, * and ?, which Windows shells do not. Brackets are literal, as in i[1].tif."""
    paths = []
    for path in map(Path.expanduser, inputs):
        pattern = str(path).replace("[", "[[]")
        matches = [] if path.exists() else sorted(glob(pattern))  # noqa: PTH207
        paths += [Path(match) for match in matches] or [path]
    return paths
