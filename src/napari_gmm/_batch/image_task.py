"""Decides whether one image's outputs are up to date, and otherwise stages and publishes them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

from napari_gmm._batch.auxiliary_inputs import AuxiliaryInput
from napari_gmm._batch.hash_migration import migrate_parameter_hashes
from napari_gmm._batch.image_job import ImageJob, ImageSummary
from napari_gmm._batch.image_settings import (
    describe_size_unit,
    describe_spacing_override,
    resolve_image_settings,
)
from napari_gmm._batch.matching import has_same_content
from napari_gmm._batch.options import BatchOptions
from napari_gmm._batch.output_names import is_object_output, list_child_outputs
from napari_gmm._batch.parameter_hashes import compute_parameter_hashes, dump_label_settings
from napari_gmm._batch.provenance import (
    ImageRecord,
    InputRecords,
    ProvenanceStore,
    compute_json_hash,
)
from napari_gmm._batch.redaction import make_printable, make_source_key
from napari_gmm._batch.result_files import ResultFiles
from napari_gmm._batch.sources import ContentHashCache, ImageSource, detect_image_format
from napari_gmm._execution.scheduler import ExecutionContext
from napari_gmm._settings import Settings
from napari_gmm._utils.auxiliary_roles import AUXILIARY_ROLES
from napari_gmm._utils.package_version import get_package_version
from napari_gmm.io import _staging
from napari_gmm.io._formats import get_default_output_format, get_output_suffix

if TYPE_CHECKING:
    from napari_gmm._result import Model

_NON_IMAGE_SUFFIXES = {"objects": ".csv", "model": ".json"}
_FIRST_VERSION = "0.1.0"  # its records have no version


@dataclass(frozen=True)
class BatchContext:
    """The state that all images of a run share. `is_input` identifies the read-only paths."""

    settings: Settings
    model: Model | None
    model_name: str | None
    options: BatchOptions
    auxiliary_inputs: Mapping[str, AuxiliaryInput]
    provenance: ProvenanceStore
    content_hashes: ContentHashCache
    is_input: Callable[[Path], bool]
    is_distributed: bool
    has_unitless_sizes: bool

    @property
    def dark_level(self) -> float | None:
        """The dark field, if it is a number."""
        return self.options.dark_field if isinstance(self.options.dark_field, float) else None

    @cached_property
    def shared_records(self) -> InputRecords:
        """The items of `ImageRecord.inputs` that are not images: the model and the dark level."""
        records: InputRecords = {}
        if self.model is not None:
            model_hash = compute_json_hash(self.model.to_json(), *["adapt"] * self.options.adapt)
            records["model"] = {"name": self.model_name or "", "hash": model_hash}
        if (level := self.dark_level) is not None:
            records["dark_field"] = {"name": f"{level:.9g}", "hash": compute_json_hash(level)}
        return records


class ImageTask:
    """One image of a batch.

    `result_name` is the stem of its outputs, and `file_name` its shortened path for the reports.
    If `is_sampled`, the contact sheet can show the image even if it is not doubtful.
    """

    def __init__(
        self,
        context: BatchContext,
        source: ImageSource,
        result_name: str,
        file_name: str,
        batch_has_stacks: bool,
        is_sampled: bool,
    ) -> None:
        self.context = context
        self.source = source
        self.image = source.image
        self.result_name = result_name
        self.file_name = file_name
        self._batch_has_stacks = batch_has_stacks
        self._is_sampled = is_sampled
        self.completed_fraction = 0.0
        self.notice = ""
        # If set, the previous rows still describe the image and settings, even if the task fails.
        self.differs_only_in_version = False

    def update_outputs(self, run_job: Callable[[ImageJob], ImageSummary], cancel: Event) -> bool:
        """Write the outputs with `run_job` and publish them. Return False if they are current."""
        check_cancelled = ExecutionContext(cancel=cancel).check_cancelled
        context = self.context
        source = self.source.reopen_if_changed()
        image, settings = resolve_image_settings(
            source.image, context.settings, context.model, self._batch_has_stacks
        )
        auxiliary_sources = {
            role: auxiliary_input.find_source(image, self.result_name)
            for role, auxiliary_input in context.auxiliary_inputs.items()
        }
        sources = {"image": source} | auxiliary_sources
        notices = [input_source.image.notice for input_source in sources.values()]
        if context.has_unitless_sizes:
            notices.append(describe_size_unit(image, settings))
        recorded_notice = make_printable(" ".join(filter(None, notices)))
        self.notice = f"{recorded_notice} {describe_spacing_override(image, settings)}".strip()
        inputs = self._build_input_records(sources, check_cancelled)
        hash_arguments = (image, settings, inputs, context.options.outputs)
        files = ResultFiles(
            context.provenance,
            self.result_name,
            self._get_output_paths(),
            compute_parameter_hashes(get_package_version(), *hash_arguments),
            context.options.overwrite,
            context.is_input,
        )
        previous = None if files.overwrite else context.provenance.records.get(self.result_name)
        if previous and has_same_content(previous, source, context.content_hashes, check_cancelled):
            self.differs_only_in_version = self._is_other_version(previous, inputs)
            if not previous.version and context.model is None:
                auxiliary_images = {role: other.image for role, other in auxiliary_sources.items()}
                migrate_parameter_hashes(previous, files, image, settings, auxiliary_images)
            elif previous.version and not files.is_up_to_date():
                hashes = compute_parameter_hashes(
                    previous.version, *hash_arguments, previous.settings
                )
                earlier_files = replace(files, parameter_hashes=hashes)
                if earlier_files.is_up_to_date():  # never combine the outputs of two versions
                    files = earlier_files
        files.find_obsolete_files()  # raises before any computation if a file is protected
        if previous and files.is_up_to_date():
            # Only a run that requests objects determines the notice about min_size.
            notice = recorded_notice if context.options.has_objects else previous.notice
            context.provenance.update_record(
                previous, inputs=inputs, position=image.position, notice=notice, failure=""
            )
            if previous.version != get_package_version():
                self.notice = (
                    f"{self.notice} Its outputs are from version "
                    f"{previous.version or _FIRST_VERSION}. Add --overwrite to recompute them."
                ).strip()
            return False
        job = ImageJob(
            self.result_name,
            image,
            settings,
            context.model,
            context.options.adapt,
            {role: auxiliary.image for role, auxiliary in auxiliary_sources.items()},
            context.dark_level,
            self._prepare_staging(files.paths),
            context.is_distributed,
            self._is_sampled,
        )
        summary = run_job(job)
        for input_source in sources.values():
            input_source.check_unchanged()
        files.publish_staged_files(self._build_record(summary, files, inputs, recorded_notice))
        return True

    def update_progress(self, done: int, total: int) -> None:
        self.completed_fraction = max(self.completed_fraction, done / max(total, 1))

    def _build_input_records(
        self, sources: Mapping[str, ImageSource], check_cancelled: Callable[[], object]
    ) -> InputRecords:
        return self.context.shared_records | {
            role: {
                "name": make_printable(source.image.path.name),
                "hash": self.context.content_hashes.get_hash(source, check_cancelled),
                "signature": source.signature,
            }
            for role, source in sources.items()
        }

    def _is_other_version(self, record: ImageRecord, inputs: InputRecords) -> bool:
        """Return whether another version wrote `record` with the same settings and input names."""
        if record.version == get_package_version():
            return False
        values = dump_label_settings(self.context.settings, record.version, record.settings)
        return values.items() <= record.settings.items() and all(
            record.rows[0].get(role, "") == inputs.get(role, {}).get("name", "")
            for role in (*AUXILIARY_ROLES, "model")
        )

    def _prepare_staging(self, output_paths: Mapping[str, Path]) -> dict[str, Path]:
        """Clear the staging directory, and return the staged path of each output.

        Hidden entries stay: they are the checkpoints from which an interrupted save resumes.
        """
        directory = self.context.provenance.get_staging_directory(self.result_name)
        for path in list(directory.glob("[!.]*")):
            _staging.remove_path(path)
        return {name: directory / path.name for name, path in output_paths.items()}

    def _build_record(
        self, summary: ImageSummary, files: ResultFiles, inputs: InputRecords, notice: str
    ) -> ImageRecord:
        input_columns = {
            role: record["name"]
            for role, record in inputs.items()
            if role != "image" and record["name"]
        }
        rows = [row | input_columns for row in summary.rows]
        settings: dict[str, Any] = self.context.settings.model_dump(mode="json")
        retains_objects = any(map(is_object_output, files.list_retained_outputs()))
        if retains_objects and not self.context.options.has_objects:
            previous = self.context.provenance.records[self.result_name]
            settings = previous.settings
            notice = previous.notice
            for row, previous_row in zip(rows, previous.rows, strict=True):
                row |= {name: value for name, value in previous_row.items() if name not in row}
        return ImageRecord(
            name=self.result_name,
            source=make_source_key(self.source.path),
            position=self.image.position,
            settings=settings,
            labels=files.paths["labels"].name,
            files={},
            rows=rows,
            card=summary.thumbnails,
            file=self.file_name,
            position_name=self.image.name,
            inputs=inputs,
            version=get_package_version(),
            notice=notice,
        )

    def _get_output_paths(self) -> dict[str, Path]:
        default_format = get_default_output_format(detect_image_format(self.image))
        output_format = self.context.options.format or default_format
        image_suffix = get_output_suffix(self.image.path, output_format)
        paths: dict[str, Path] = {}
        for kind in ("labels", *self.context.options.outputs):
            suffix = _NON_IMAGE_SUFFIXES.get(kind, image_suffix)
            for name in (kind, *list_child_outputs(kind, self.context.settings)):
                file_name = f"{self.result_name}_{name}{suffix}"
                paths[name] = self.context.provenance.output_directory / file_name
        return paths
