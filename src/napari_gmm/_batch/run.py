"""The entry point of a batch: scans the inputs, schedules the images and writes the reports."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path

from napari_gmm._batch.auxiliary_inputs import AuxiliaryInput
from napari_gmm._batch.contact_sheet import select_sample
from napari_gmm._batch.discovery import InputScanner
from napari_gmm._batch.failures import record_failures
from napari_gmm._batch.image_settings import has_stacks, has_unitless_sizes, resolve_unit
from napari_gmm._batch.image_task import BatchContext, ImageTask
from napari_gmm._batch.matching import match_records
from napari_gmm._batch.names import assign_result_names
from napari_gmm._batch.options import (
    CONTACT_SHEET_FILE_NAME,
    SUMMARY_FILE_NAME,
    BatchOptions,
)
from napari_gmm._batch.provenance import PROVENANCE_DIRECTORY_NAME, ProvenanceStore
from napari_gmm._batch.redaction import make_printable, shorten_paths
from napari_gmm._batch.reports import check_reports, write_reports
from napari_gmm._batch.scheduling import ImageStatus, run_tasks
from napari_gmm._batch.sources import ContentHashCache, ImageSource
from napari_gmm._errors import InputError
from napari_gmm._execution.request_validation import check_threads
from napari_gmm._execution.scheduler import ProgressCallback, get_active_client
from napari_gmm._settings import ObjectSettings, Settings
from napari_gmm._settings_file import create_settings
from napari_gmm._utils.auxiliary_roles import AUXILIARY_ROLES
from napari_gmm.io._staging import hold_write_lock, report_write_errors
lazy from napari_gmm._result import Model

_STATUS_DESCRIPTIONS = {"done": "segmented", "kept": "already done", "failed": "failed"}


@dataclass
class BatchReport:
    """The return value of `run_batch`. `str(report)` is a one-line summary.

    Attributes
    ----------
    output : Path
        The output directory.
    outcomes : list of ImageStatus
        The status of each image, in order of completion.
    skipped : list of Path
        The entries of the input directories that are not images.
    notes : list of str
        Messages about the batch as a whole.
    """

    output: Path
    outcomes: list[ImageStatus] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def failures(self) -> list[ImageStatus]:
        """The `outcomes` whose status is "failed"."""
        return [outcome for outcome in self.outcomes if outcome.status == "failed"]

    def __str__(self) -> str:
        status_counts = Counter[str](outcome.status for outcome in self.outcomes)
        text = ", ".join(
            f"{status_counts[status]} {description}"
            for status, description in _STATUS_DESCRIPTIONS.items()
            if status_counts[status]
        )
        directory_count = sum(path.is_dir() for path in self.skipped)
        skipped_counts = {
            "other file(s)": len(self.skipped) - directory_count,
            "subfolder(s)": directory_count,
        }
        if parts := [f"{count} {noun}" for noun, count in skipped_counts.items() if count]:
            text += f"; {' and '.join(parts)} skipped"
        return f"{text}. See {SUMMARY_FILE_NAME} and {CONTACT_SHEET_FILE_NAME} in {self.output}"


def run_batch(
    inputs: str | PathLike[str] | Iterable[str | PathLike[str]],
    output: str | PathLike[str],
    settings: Settings,
    options: BatchOptions | None = None,
    *,
    model: Model | None = None,
    objects: ObjectSettings | None = None,
    read_from: str | PathLike[str] | None = None,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    on_outcome: Callable[[ImageStatus], object] | None = None,
) -> BatchReport:
    """Segment image files, and write their labels and a summary to a directory.

    An image that fails does not stop the others. An image whose outputs exist, from the same
    content, settings and version, is not segmented again. If a dask.distributed client is active,
    its workers process the images.

    Parameters
    ----------
    inputs : path-like or iterable of path-like
        Files of any format that `read` opens, or directories of them.
    output : path-like
        The output directory, which is created if necessary. It receives ``<stem>_labels.<suffix>``
        for each image, ``summary.csv``, ``settings.json`` and ``contact_sheet.html``. With the
        output "objects", ``objects.csv`` has the objects of all images.
    settings : ThresholdSettings or LocalGmmSettings
        The method and its settings. With `model`, pass ``model.settings`` or a copy with other
        `axes`, `spacing`, `channel`, `background`, `unit`, `frame_interval` or `objects`.
    options : BatchOptions, optional
        Additional outputs, their format, masks and so on.
    model : Model, optional
        A fitted model to apply to every image. By default, each image is fitted separately.
    objects : ObjectSettings, optional
        Overrides ``settings.objects``. It takes effect if ``options.outputs`` has "objects" or
        "instances".
    read_from : path-like, optional
        The file from which `settings` or `model` was loaded. Like any input, it is never replaced.
    threads : int, optional
        The number of cores to use. The default is all.
    progress : callable, optional
        Called as ``progress(done, total)`` on the calling thread, at least every 0.1 s while
        images are being segmented. An exception that it raises stops the batch and propagates,
        after the reports have been written for the finished images.
    on_outcome : callable, optional
        Called on the calling thread with each item of ``report.outcomes``, as its image finishes.

    Returns
    -------
    report : BatchReport
        ``report.outcomes`` has the `path`, `position`, `status` ("done", "kept" or "failed") and
        `message` of each image. ``report.failures`` has the failed ones.

    Raises
    ------
    InputError
        If `inputs` has no image, the units are ambiguous, a report in `output` has been edited,
        or another run is writing to `output`.
    ResourceError
        If the disk has no space for the reports.

    Examples
    --------
    >>> import tifffile
    >>> import napari_gmm as gmm
    >>> from napari_gmm.batch import BatchOptions, run_batch
    >>> from napari_gmm.samples import small_target
    >>> tifffile.imwrite("target.tif", small_target().image)
    >>> options = BatchOptions(outputs=["objects"])
    >>> print(run_batch(["target.tif"], "results", gmm.ThresholdSettings(), options))
    1 segmented. See summary.csv and contact_sheet.html in results
    """
    options = options or BatchOptions()
    output_directory = Path(output).expanduser()
    threads = check_threads(threads)
    progress = progress or (lambda done, total: None)
    check_cancelled = partial(progress, 0, 1)
    if options.adapt and model is None:
        raise InputError("adapt=True needs a model, but there is none. Apply one, or omit adapt.")
    if options.scribbles is not None and model is not None:
        raise InputError(
            f"scribbles={str(options.scribbles)!r} constrain a fit, but a model is already fitted. "
            "Omit the scribbles."
        )
    auxiliary_inputs = {
        role: AuxiliaryInput(role, path)
        for role in AUXILIARY_ROLES
        if isinstance(path := getattr(options, role), Path)
    }
    if isinstance(inputs, str | PathLike):
        inputs = [inputs]
    input_paths = [Path(path).expanduser() for path in inputs]
    scanner = _scan_inputs(
        input_paths, output_directory, options, auxiliary_inputs, check_cancelled
    )
    images = [source.image for source in scanner.sources]
    input_files = [file for image in images for file in (image.path, *image.parts)]
    input_files += scanner.read_errors
    for auxiliary_input in auxiliary_inputs.values():
        auxiliary_input.set_images(images)
        input_files += auxiliary_input.files
    model_name = None
    if read_from is not None:
        read_from = Path(read_from).expanduser()
        input_files.append(read_from)
        model_name = None if model is None else make_printable(read_from.name)
    settings = _override_settings(settings, options, objects)
    resolved_settings = resolve_unit(settings, images, model, options.has_objects)
    is_input = _make_input_predicate(input_files, output_directory)
    source_paths = {*(source.path for source in scanner.sources), *scanner.read_errors}
    file_names = shorten_paths(source_paths, output_directory.resolve())
    report = BatchReport(output_directory, skipped=scanner.skipped_paths)
    if settings.objects is not None and not (options.has_objects or "model" in options.outputs):
        report.notes.append(
            "The settings describe objects. To measure them, add --outputs objects."
        )

    def record_status(status: ImageStatus) -> None:
        report.outcomes.append(status)
        if on_outcome is not None:
            on_outcome(status)

    lock_path = output_directory / PROVENANCE_DIRECTORY_NAME / "lock"
    with ExitStack() as stack:
        # The callbacks run outside this block: an OSError that they raise is not a write error.
        with report_write_errors(output_directory):
            lock_path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(hold_write_lock(lock_path, output_directory))
            provenance = ProvenanceStore(output_directory)
            report_signatures = check_reports(provenance, options.overwrite)
        context = BatchContext(
            settings=resolved_settings,
            model=model,
            model_name=model_name,
            options=options,
            auxiliary_inputs=auxiliary_inputs,
            provenance=provenance,
            content_hashes=ContentHashCache(provenance.get_content_hashes()),
            is_input=is_input,
            is_distributed=get_active_client() is not None,
            has_unitless_sizes=has_unitless_sizes(settings, options.has_objects),
        )
        try:
            for path, message in scanner.read_errors.items():
                record_status(ImageStatus(path, None, "failed", message))
            tasks = _make_tasks(context, scanner.sources, file_names, check_cancelled)
            run_tasks(tasks, threads, progress, record_status)
        finally:
            known_paths = {output_directory}
            known_paths |= {auxiliary_input.path for auxiliary_input in auxiliary_inputs.values()}
            known_paths |= {path if path.is_dir() else path.parent for path in input_paths}
            with report_write_errors(output_directory):
                record_failures(
                    provenance, report.outcomes, file_names, scanner.directories, known_paths
                )
                report.notes += write_reports(provenance, is_input, report_signatures, options)
    return report


def _override_settings(
    settings: Settings, options: BatchOptions, objects: ObjectSettings | None
) -> Settings:
    values = settings.model_dump()
    if options.unit is not None:
        values["unit"] = options.unit
    if objects is not None and objects != (settings.objects or ObjectSettings()):
        values["objects"] = objects
    return create_settings(values)


def _scan_inputs(
    input_paths: list[Path],
    output_directory: Path,
    options: BatchOptions,
    auxiliary_inputs: Mapping[str, AuxiliaryInput],
    check_cancelled: Callable[[], object],
) -> InputScanner:
    """Scan `input_paths`. Raise InputError if none of them exists or contains an image."""
    excluded_paths = []
    for auxiliary_input in auxiliary_inputs.values():
        excluded_paths += auxiliary_input.excluded_paths
    scanner = InputScanner(output_directory, excluded_paths, options)
    for path in input_paths:
        scanner.scan_path(path, check_cancelled)
    if scanner.read_errors and not any(path.exists() for path in input_paths):
        raise InputError(" ".join(scanner.read_errors.values()))
    if scanner.sources or scanner.read_errors:
        return scanner
    paths_text = ", ".join(map(str, input_paths)) or "inputs=[]"
    if scanner.previous_outputs:
        raise InputError(
            f"{paths_text} contains only earlier results, such as "
            f"{scanner.previous_outputs[0].name}. To segment one, give the path of that file."
        )
    has_subdirectories = any(path.is_dir() for path in scanner.skipped_paths)
    remedy = (
        "To search subdirectories, add --recursive." if has_subdirectories else "Check the path."
    )
    raise InputError(f"There is no TIFF or other readable image in {paths_text}. {remedy}")


def _make_input_predicate(
    input_files: list[Path], output_directory: Path
) -> Callable[[Path], bool]:
    """Return a function that tests whether an existing path is, or contains, an input file."""
    resolved_files = {file.resolve() for file in set(input_files) if file.exists()}
    resolved_output = output_directory.resolve()
    if enclosing_inputs := resolved_files & {resolved_output, *resolved_output.parents}:
        raise InputError(
            f"The output directory {output_directory} is part of the input "
            f"{enclosing_inputs.pop()}. Choose a directory outside it."
        )
    parent_directories = {parent for file in resolved_files for parent in file.parents}
    # Inodes also identify names that differ only in case.
    file_ids = set(map(_get_file_id, resolved_files))

    def is_input(path: Path) -> bool:
        return _get_file_id(path) in file_ids or path.resolve() in parent_directories

    return is_input


def _get_file_id(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_dev, stat.st_ino


def _make_tasks(
    context: BatchContext,
    sources: list[ImageSource],
    file_names: Mapping[Path, str],
    check_cancelled: Callable[[], object],
) -> list[ImageTask]:
    provenance = context.provenance
    records = match_records(
        sources, file_names, provenance, context.content_hashes, check_cancelled
    )
    images = [source.image for source in sources]
    recorded_names = {source.image: record.name for source, record in records.items()}
    reserved_names = [record.name for record in provenance.list_current_records()]
    reserved_names += recorded_names.values()
    result_names = assign_result_names(images, recorded_names, reserved_names)
    batch_has_stacks = has_stacks(images)
    sampled_sources = set(select_sample(sources))
    tasks = []
    for source in sources:
        file_name = records[source].file if source in records else file_names[source.path]
        result_name = result_names[source.image]
        is_sampled = source in sampled_sources
        tasks.append(
            ImageTask(context, source, result_name, file_name, batch_has_stacks, is_sampled)
        )
    return tasks
