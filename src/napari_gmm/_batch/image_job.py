"""Writes the outputs of one image. A job has no provenance state, so any process can run it.

The segmentation is imported lazily, so that worker processes start before that slow import, and a
run with nothing to do skips it.
"""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any, NamedTuple

from napari_gmm._batch.doubtful_frames import find_most_doubtful_row
from napari_gmm._batch.output_names import is_object_output, split_output_name
from napari_gmm._batch.provenance import Row
from napari_gmm._batch.redaction import make_printable
from napari_gmm._execution.scheduler import ProgressCallback
from napari_gmm._settings import ObjectSettings, Settings
from napari_gmm._utils.csv_file import write_csv
from napari_gmm.io import Image, read_all
lazy from napari_gmm._api import prepare
lazy from napari_gmm._batch.summary_rows import build_frame_rows
lazy from napari_gmm._batch.thumbnails import render_thumbnails
lazy from napari_gmm._measure.class_table import sum_volume_fractions
lazy from napari_gmm.io._writer import get_result_calibration, save_array, save_result

if TYPE_CHECKING:
    from napari_gmm._measure.column_units import Table
    from napari_gmm._result import Model, Result


def import_segmentation() -> None:
    """Do the slow imports of a job. A lazy name would hold the global import lock meanwhile."""
    import_module("napari_gmm._api")


class ImageSummary(NamedTuple):
    """The rows of summary.csv and the contact sheet's thumbnails for one image."""

    rows: list[Row]
    thumbnails: dict[str, Any]


@dataclass(frozen=True)
class ImageJob:
    """The picklable inputs of one image's segmentation.

    `output_paths` maps each output name to the file to write. If `is_distributed` is set, the
    image stays lazy, so that the workers of the cluster read it. Thumbnails are rendered only if
    the image is doubtful or `is_sampled` for the contact sheet.
    """

    result_name: str
    image: Image
    settings: Settings
    model: Model | None
    adapt: bool
    auxiliary_images: Mapping[str, Image]
    dark_level: float | None  # a dark field that is a number
    output_paths: Mapping[str, Path]
    is_distributed: bool
    is_sampled: bool

    def write_outputs(
        self, threads: int, cancel: Event, progress: ProgressCallback | None = None
    ) -> ImageSummary:
        import_segmentation()
        result = self._prepare_result(threads).start(progress, cancel)
        save_options: dict[str, Any] = {
            "calibration": get_result_calibration(result),
            "overwrite": True,
            "cancel": cancel,
        }
        names = [
            name for name in self.output_paths if name != "model" and not is_object_output(name)
        ]
        save_result(result, self.output_paths["labels"], names, progress=progress, **save_options)
        if "model" in self.output_paths:
            result.model.save(self.output_paths["model"])
        object_summary = self._write_objects(result, save_options, threads, cancel)
        unmixed_counts = None
        if "volume_fractions" in names:
            unmixed_counts = sum_volume_fractions(result, None, cancel)
        rows = build_frame_rows(result, object_summary, unmixed_counts)
        return ImageSummary(rows, self._build_thumbnails(result, rows, cancel))

    def _build_thumbnails(self, result: Result, rows: list[Row], cancel: Event) -> dict[str, Any]:
        row = find_most_doubtful_row(rows)
        if not (self.is_sampled or row["note"]):
            return {"frame": row["frame"], "is_rendered": False}
        get_labels = partial(self._load_labels, result)
        return {"frame": row["frame"]} | render_thumbnails(result, row["frame"], get_labels, cancel)

    def _prepare_result(self, threads: int) -> Result:
        image = _copy_image(self.image)
        if not self.is_distributed:
            image = image.loaded_if_small()
        arrays: dict[str, Any] = {"dark_field": self.dark_level}
        arrays |= {role: _copy_image(other) for role, other in self.auxiliary_images.items()}
        if self.model is None:
            return prepare(image, self.settings, threads=threads, **arrays)
        overrides = self.settings.model_dump(include={"axes", "spacing", "background"})
        # An override of None would keep the model's value.
        if self.settings.unit != self.model.settings.unit:
            overrides["unit"] = self.settings.unit or image.calibration.unit
        if self.settings.objects != self.model.settings.objects:
            overrides["objects"] = self.settings.objects or ObjectSettings()
        overrides["frame_interval"] = self.settings.frame_interval
        if self.settings.channel != self.model.settings.channel:
            overrides["channel"] = self.settings.channel
        return self.model.prepare(image, adapt=self.adapt, threads=threads, **arrays, **overrides)

    def _load_labels(self, result: Result) -> Any:
        """Return the labels. Lazy ones are read from the file, which is faster than recomputing."""
        if not result.lazy:
            return result.labels
        saved_labels = read_all(self.output_paths["labels"])[0]
        return saved_labels.align_to(result.axes.label_axis_codes, "labels")

    def _write_objects(
        self, result: Result, save_options: dict[str, Any], threads: int, cancel: Event
    ) -> Table | None:
        """Write the requested object outputs, and return `Objects.summary` if there are any."""
        output_names = list(filter(is_object_output, self.output_paths))
        if not output_names:
            return None
        parents = result.objects(threads=threads, cancel=cancel)
        for output_name in output_names:
            kind, child_name = split_output_name(output_name)
            objects = parents.children[child_name] if child_name else parents
            path = self.output_paths[output_name]
            if kind == "instances":
                axes = result.axes.label_axis_codes
                save_array(objects.labels, path, axes, output=kind, **save_options)
            else:
                name_column = [make_printable(self.result_name)] * len(objects)
                write_csv(path, {"name": name_column} | objects.table)
        return parents.summary


def _copy_image(image: Image) -> Image:
    """Return a shallow copy, whose file handles close after the job and not after the batch."""
    return replace(image, data=copy(image.data))
