"""`Result` and `Model`. They share a module because each creates the other."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import prod
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np

from napari_gmm._core.frame_fit import FrameFit
from napari_gmm._core.histogram import Histogram
from napari_gmm._errors import InputError
from napari_gmm._execution import request_validation
from napari_gmm._execution.block_grid import Block, OutputLayout
from napari_gmm._execution.block_processor import Arrays
from napari_gmm._execution.checksums import compute_checksum
from napari_gmm._execution.engine import Engine, write_block
from napari_gmm._execution.frame_records import FrameRecord
from napari_gmm._execution.scheduler import ProgressCallback
from napari_gmm._execution.stream import Checkpoints, Sink, StreamOptions, Transform
from napari_gmm._model import model_file
from napari_gmm._model.adaptation import create_adapted_engine
from napari_gmm._model.model_file import ModelContents
from napari_gmm._model.stored_model import StoredModel, collect_contents
from napari_gmm._settings import Settings
from napari_gmm._utils import versioned_json
from napari_gmm._utils.axis_codes import FRAME_AXES
from napari_gmm._utils.memory_errors import report_memory_errors
from napari_gmm._utils.versioned_json import PathLike
lazy from napari_gmm._execution.alternatives import find_alternatives
lazy from napari_gmm._measure.class_table import compute_class_table
lazy from napari_gmm._measure.column_units import Table
lazy from napari_gmm._measure.find_objects import find_objects
lazy from napari_gmm._measure.objects import Objects
lazy from napari_gmm.io._writer import save_result

type Frame = int | Sequence[int]  # a flat frame index, or the indices along T and I


class Result:
    """The segmentation of one image or stack. Each field is computed when it is first read.

    Per-pixel fields are NumPy arrays if the image is in memory, and dask arrays if it is `lazy`.
    A field that is not among `outputs` is None.

    Attributes
    ----------
    settings : ThresholdSettings or LocalGmmSettings
        The settings of the run, with `axes`, `spacing` and an automatic `classes` filled in.
    outputs : tuple of str
        The names of the per-pixel fields that this result has.
    lazy : bool
        Whether the image is read on demand.
    blocks : sequence of Block
        The units of work, in the order in which `stream` delivers them.

    Examples
    --------
    >>> import napari_gmm as gmm
    >>> from napari_gmm.samples import bleaching_movie
    >>> result = gmm.local_gmm(bleaching_movie().image[:2], axes="TYX")
    >>> result.labels.shape, result.frames[0].status
    ((2, 320, 384), 'ok')
    """

    def __init__(self, engine: Engine) -> None:
        inputs = engine.inputs
        self.settings = inputs.settings
        self.axes = inputs.axes
        self.source = inputs.source
        self.image = inputs.image.array
        self.auxiliary_inputs: tuple[Any, ...] = inputs.auxiliary_inputs
        self.lazy = not inputs.image.is_in_memory
        self.blocks: Sequence[Block] = inputs.grid
        self.outputs = engine.output_names
        self._engine = engine
        self._arrays: dict[str, Any] = {}
        self._labels_checksum: int | None = None

    def __repr__(self) -> str:
        axes = self.axes
        return f"<Result of {self.settings.method}: {axes.label_axis_codes} {axes.label_shape}>"

    @property
    def labels(self) -> Any:
        """uint8, in the image's shape without C or S. Excluded pixels are 0."""
        return self._get_array("labels")

    @property
    def memberships(self) -> Any:
        """float32 (classes, *labels.shape), in label order. They sum to 1, or 0 where excluded."""
        return self._get_array("memberships")

    @property
    def volume_fractions(self) -> Any:
        """float32, shaped like `memberships`: the fraction of each pixel that each class fills."""
        return self._get_array("volume_fractions")

    @property
    def uncertainty(self) -> Any:
        """float32, shaped like `labels`: 0 where one class is certain, 1 where two classes tie."""
        return self._get_array("uncertainty")

    @property
    def bias(self) -> Any:
        """float32, shaped like the modelled channels of the image: the illumination, around 1."""
        return self._get_array("bias")

    @property
    def corrected(self) -> Any:
        """float32, shaped like `bias`: ``(image - additive_background) / bias``."""
        return self._get_array("corrected")

    @property
    def additive_background(self) -> Any:
        """float32, shaped like `bias`: out-of-focus light and the dark field, in image units."""
        return self._get_array("additive_background")

    @property
    def edges(self) -> Any:
        """uint8, shaped like `labels`: 1 at the edge pixels that selective sampling keeps."""
        return self._get_array("edges")

    @cached_property
    def frames(self) -> list[FrameRecord]:
        """One record for each frame, in C order over T and I."""
        return self._engine.get_records()

    @property
    def odd_frames(self) -> list[FrameRecord]:
        """The records of the flagged frames. The `odd` of each gives the reason."""
        return [record for record in self.frames if record.odd]

    @property
    def histogram(self) -> Histogram | Sequence[Histogram]:
        """The histogram of a single frame or, for a stack, a sequence with one for each frame."""
        return _HistogramSequence(self) if self.axes.frame_shape else self.histogram_of(0)

    @cached_property
    def model(self) -> Model:
        """The settings and the fitted parameters, to save or to apply to other images."""
        return Model(self.settings, collect_contents(self._engine))

    @property
    def has_edited_labels(self) -> bool:
        """Whether `labels` has been modified in place since it was computed."""
        labels = self._arrays.get("labels")
        if isinstance(labels, np.ndarray):
            return compute_checksum(labels, self._engine.threads) != self._labels_checksum
        return self._is_materialized("labels")

    def fit(self, frame: Frame = 0, cancel: Event | None = None) -> FrameFit:
        """Return the fitted parameters of one frame, with the darkest class first.

        Parameters
        ----------
        frame : int or sequence of int
            A flat frame index, or the indices along T and I.
        cancel : threading.Event, optional
            Setting it raises `Cancelled` within one block.

        Returns
        -------
        FrameFit
        """
        return self._engine.get_fit(request_validation.check_frame(frame, self.axes), cancel)

    def record(self, frame: Frame = 0) -> FrameRecord:
        """Return the record of one frame, without labelling the other frames.

        Parameters
        ----------
        frame : int or sequence of int
            A flat frame index, or the indices along T and I.

        Returns
        -------
        FrameRecord
            Its `odd` is empty, because flagging compares all frames.
        """
        return self._engine.get_record(request_validation.check_frame(frame, self.axes))

    def histogram_of(self, frame: Frame = 0, cancel: Event | None = None) -> Histogram:
        """Return the histogram of one frame, with its fitted classes.

        Parameters
        ----------
        frame, cancel
            As for `fit`.

        Returns
        -------
        Histogram
        """
        return self._engine.get_histogram(request_validation.check_frame(frame, self.axes), cancel)

    def preview(
        self,
        frame: Frame = 0,
        region: Sequence[slice] | None = None,
        outputs: Iterable[str] = ("labels",),
        cancel: Event | None = None,
    ) -> Arrays:
        """Compute outputs on part of one frame, with the values that a whole run gives.

        Parameters
        ----------
        frame, cancel
            As for `fit`.
        region : sequence of slice, optional
            One slice for each spatial axis. The default is the whole frame.
        outputs : iterable of str
            Names from `Result.outputs`.

        Returns
        -------
        dict of str to ndarray
            Each output, without its T and I axes.
        """
        index = request_validation.check_frame(frame, self.axes)
        box = request_validation.check_region(region, self.axes)
        names = self._engine.check_output_names(outputs)
        arrays = self._engine.compute_region(names, index, box, cancel)
        return {
            name: values[
                *(0 if axis in FRAME_AXES else slice(None) for axis in self.layout(name).axes)
            ]
            for name, values in arrays.items()
        }

    def with_settings(self, settings: Settings) -> Result:
        """Return an uncomputed result for the same arrays.

        Parameters
        ----------
        settings : ThresholdSettings or LocalGmmSettings
            If only settings of the fit differ, such as `thresholds`, `sensitivity` or
            `boundary_offset`, the frames are not sampled again.

        Returns
        -------
        Result
        """
        return Result(self._engine.with_settings(settings))

    def compute_alternatives(
        self, frame: Frame = 0, cancel: Event | None = None
    ) -> list[Alternative]:
        """Return up to four other segmentations of one frame, the most promising first.

        Parameters
        ----------
        frame, cancel
            As for `fit`.

        Returns
        -------
        list of Alternative
            Their labels differ from those of this result, and from each other.

        Examples
        --------
        >>> import napari_gmm as gmm
        >>> from napari_gmm.samples import small_target
        >>> image = small_target().image
        >>> alternative = gmm.local_gmm(image).compute_alternatives()[0]
        >>> bool((gmm.segment(image, alternative.settings).labels == alternative.labels).all())
        True
        """
        index = request_validation.check_frame(frame, self.axes)
        return [
            Alternative(name, Result(engine), index)
            for name, engine in find_alternatives(self._engine, index, cancel)
        ]

    def layout(self, name: str) -> OutputLayout:
        """Return the `axes`, `shape`, `dtype` and `chunks` of an output.

        Parameters
        ----------
        name : str
            One of `Result.outputs`.

        Returns
        -------
        OutputLayout
        """
        return self._engine.get_layout(name)

    def lazy_array(self, name: str) -> Any:
        """Return the output `name` as a dask array, even if the image is in memory."""
        return self._engine.create_dask_array(name)

    def stream(
        self,
        outputs: Iterable[str] | Mapping[str, Any],
        sink: Sink | None = None,
        *,
        transform: Transform | None = None,
        can_transform_remotely: bool = False,
        transform_bytes: int = 0,
        blocks: Iterable[Block] | None = None,
        histograms: bool = False,
        checkpoints: Checkpoints | None = None,
        progress: ProgressCallback | None = None,
        cancel: Event | None = None,
    ) -> None:
        """Compute outputs in one pass, block by block. Frame records are collected on the way.

        Parameters
        ----------
        outputs : iterable of str, or mapping of str to array
            Output names, or the array to fill for each, shaped as `layout(name)` says.
        sink : callable, optional
            Called as ``sink(block, arrays)`` on this thread, in the order of `blocks`.
        transform : callable, optional
            Called as ``transform(block, arrays)``, concurrently and in any order. `sink` receives
            its return value, which must not be None, in place of `arrays`.
        can_transform_remotely : bool
            Whether `transform` may be pickled and run on the workers of a cluster.
        transform_bytes : int
            The memory that one call of `transform` needs, which limits how many run at once.
        blocks : iterable of Block, optional
            A subset of `Result.blocks`.
        histograms : bool
            Also compute the histogram of each frame, from the same read.
        checkpoints : mutable mapping of int to str, optional
            Gains a checkpoint for each delivered block. Passed to a later call, it skips the
            blocks whose pixels, settings and fit are unchanged.
        progress : callable, optional
            Called as ``progress(done, total)`` on this thread.
        cancel : threading.Event, optional
            Setting it raises `Cancelled` within one block.
        """
        names = self._engine.check_output_names(outputs)
        if isinstance(outputs, Mapping):
            sink = partial(
                _fill_targets, outputs, {name: self.layout(name) for name in names}, sink
            )
        options = StreamOptions(
            names,
            sink,
            transform=transform,
            can_transform_remotely=can_transform_remotely,
            transform_bytes=transform_bytes,
            blocks=blocks,
            histograms=histograms,
            checkpoints=checkpoints,
            progress=progress,
            cancel=cancel,
        )
        self.run_stream(options)

    def run_stream(self, options: StreamOptions) -> None:
        """Implement `stream`. The writers and measurements call this, as a `BlockSource`."""
        names = options.names
        materialized = {name: self._arrays[name] for name in names if self._is_materialized(name)}
        if materialized:
            if checkpoints := options.checkpoints:
                # The input no longer determines what is stored, so no checkpoint stays valid.
                checkpoints.update(dict.fromkeys(checkpoints, ""))
            layouts = {name: self.layout(name) for name in materialized}
            options = replace(
                options,
                names=tuple(name for name in names if name not in materialized),
                transform=partial(_add_arrays, materialized, layouts, options.transform),
                can_transform_remotely=False,
                checkpoints=None,
            )
        self._engine.stream(options)

    @report_memory_errors("save the result")
    def save(
        self, path: PathLike, outputs: Iterable[str] = ("labels",), **options: Any
    ) -> list[Path]:
        """Stream outputs to OME-Zarr, TIFF or NIfTI files, in one pass over the image.

        Parameters
        ----------
        path : path-like
            The file of the first output. Its suffix selects the format, and the other outputs
            are written beside it.
        outputs : iterable of str
            Names from `Result.outputs`.
        **options
            `calibration`, `overwrite`, `progress` and `cancel`; see docs/formats.md.

        Returns
        -------
        list of Path
            One path for each output.
        """
        return save_result(self, path, outputs, **options)

    @report_memory_errors("find the objects")
    def objects(self, **options: Any) -> Objects:
        """Find and measure the connected objects of a class, in each frame separately.

        Parameters
        ----------
        **options
            The fields of `ObjectSettings`, which default to ``settings.objects``, and:

            unit : str
                The unit of length of the table, and of the sizes that are given here.
            labels : array_like of int
                Class labels to use in place of `Result.labels`, such as painted ones.
            instances : bool
                Whether each value of `labels` is an object already, and keeps its number.
            intensity_images : mapping of str to array_like
                Further images to measure, by name. Each broadcasts to the labels.
            channel_names : sequence of str
                The names of the image's channels, in place of those in its metadata.
            frame_times : sequence of float
                The seconds at each index of T, in place of those in its metadata.
            parent_objects : Objects or array_like of int
                Adds the column `parent_object`: the parent that overlaps each object most, or 0.
            threads, progress, cancel
                As for `segment`.

        Returns
        -------
        Objects
            `labels` is uint32, shaped like `Result.labels`. `table` has one row per object.

        Examples
        --------
        >>> import napari_gmm as gmm
        >>> from napari_gmm.samples import small_target
        >>> len(gmm.threshold(small_target().image).objects(min_size=50))
        1
        """
        options.setdefault("threads", self._engine.threads)
        return find_objects(self._engine.inputs, self, Result, **options)

    @report_memory_errors("measure the classes")
    def class_table(self, **options: Any) -> Table:
        """Measure the size of each class in each frame.

        Parameters
        ----------
        **options
            `unit`, `labels`, `frame_times`, `progress` and `cancel`, as for `objects`.

        Returns
        -------
        dict of str to ndarray
            Columns of length (frames * classes,). For the local GMM's own labels, those that start
            with "unmixed_" are the sums of `volume_fractions`.
        """
        return compute_class_table(self, **options)

    def start(
        self, progress: ProgressCallback | None = None, cancel: Event | None = None
    ) -> Result:
        """Compute the labels now if the image is in memory, and return this result."""
        if not self.lazy:
            self._get_array("labels", progress, cancel)
        return self

    def _get_array(
        self, name: str, progress: ProgressCallback | None = None, cancel: Event | None = None
    ) -> Any:
        if name in self.outputs and name not in self._arrays:
            if self.lazy:
                self._arrays[name] = self.lazy_array(name)
            else:
                self._arrays[name] = self._engine.compute_array(name, progress, cancel)
                if name == "labels":
                    self._labels_checksum = compute_checksum(
                        self._arrays[name], self._engine.threads
                    )
        return self._arrays.get(name)

    def _is_materialized(self, name: str) -> bool:
        """Return whether output `name` is read from the caller's array, including any edits."""
        array = self._arrays.get(name)
        if array is None or isinstance(array, np.ndarray):
            return array is not None
        return array.name != self.lazy_array(name).name  # item assignment renames a dask array


@dataclass(frozen=True, eq=False)
class Alternative:
    """Another segmentation, from `Result.compute_alternatives`.

    Attributes
    ----------
    name : str
        How it differs, such as "Dim objects too".
    result : Result
        The result of `settings` for the whole image or stack. It is computed when it is read.
    frame : tuple of int
        The indices along T and I of the frame that it was chosen for.
    """

    name: str
    result: Result = field(repr=False)
    frame: tuple[int, ...]

    @property
    def settings(self) -> Settings:
        """The settings that reproduce `labels`. They are relative, so they suit other images."""
        return self.result.settings

    @cached_property
    def labels(self) -> np.ndarray:
        """The uint8 labels of `frame`."""
        return self.result.preview(self.frame)["labels"]


def _fill_targets(
    targets: Mapping[str, Any],
    layouts: Mapping[str, OutputLayout],
    sink: Sink | None,
    block: Block,
    arrays: Arrays,
) -> None:
    write_block(targets, layouts, block, arrays)
    if sink is not None:
        sink(block, arrays)


def _add_arrays(
    materialized: Mapping[str, Any],
    layouts: Mapping[str, OutputLayout],
    transform: Transform | None,
    block: Block,
    arrays: Arrays,
) -> Any:
    arrays |= {
        name: np.asarray(array[layouts[name].key(block)]) for name, array in materialized.items()
    }
    return transform(block, arrays) if transform else arrays


class _HistogramSequence(Sequence[Histogram]):
    def __init__(self, result: Result) -> None:
        self._result = result

    def __len__(self) -> int:
        return prod(self._result.axes.frame_shape)

    def __getitem__(self, key: Any) -> Any:
        index = key if isinstance(key, tuple) else range(len(self))[key]
        if isinstance(index, range):
            return [self[frame_index] for frame_index in index]
        return self._result.histogram_of(index)


@dataclass(frozen=True, eq=False)
class Model:
    """Settings and fitted parameters. Get one from `Result.model` or `load_model`.

    Examples
    --------
    >>> import napari_gmm as gmm
    >>> from napari_gmm.samples import small_target
    >>> model = gmm.threshold(small_target(seed=0).image).model
    >>> model.apply(small_target(seed=1).image).frames[0].status
    'ok'
    """

    settings: Settings
    contents: ModelContents = field(repr=False)
    version: int = model_file.VERSION

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and self.to_json() == other.to_json()

    @property
    def fits(self) -> list[FrameFit]:
        """One fit for each frame, or for each movie if time was shared."""
        return [stored_fit.fit for stored_fit in self.contents.fits]

    def to_json(self) -> str:
        """Return the text of the model file."""
        document = versioned_json.build_header("model", self.version)
        document["settings"] = self.settings.model_dump(mode="json")
        return json.dumps(document | self.contents.model_dump(mode="json")) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> Model:
        """Parse and validate the text of a model file."""
        return cls(*model_file.parse_model(text))

    def save(self, path: PathLike) -> None:
        """Write the model as JSON, atomically.

        Parameters
        ----------
        path : path-like
            An existing file is replaced only if it is a model file.
        """
        model_file.check_fit_count(len(self.contents.fits))
        versioned_json.write_atomically(path, self.to_json())

    def apply(
        self,
        image: Any,
        *,
        progress: ProgressCallback | None = None,
        cancel: Event | None = None,
        **options: Any,
    ) -> Result:
        """Label an image with the fitted class boundaries.

        Parameters
        ----------
        image, progress, cancel
            As for `segment`. The image needs the fitted number of channels, in any shape.
        **options
            The keywords of `Model.prepare`.

        Returns
        -------
        Result
            Its bias field and class statistics are those of `image`.

        Raises
        ------
        InputError
            If the channel count differs from the model's, a setting of the fit is changed, or
            the model was fitted with a `flat_field` or `dark_field` that is omitted.
        """
        return self.prepare(image, **options).start(progress, cancel)

    def adapt_to_image(
        self,
        image: Any,
        *,
        progress: ProgressCallback | None = None,
        cancel: Event | None = None,
        **options: Any,
    ) -> Result:
        """Fit an image anew, with the model's relative settings and what its scribbles taught.

        Unlike `apply`, this follows the exposure of `image`, so it ignores manual `thresholds`.

        Parameters
        ----------
        image, progress, cancel, **options
            As for `apply`.

        Returns
        -------
        Result
            Its `settings` reproduce it without the model.

        Examples
        --------
        >>> import napari_gmm as gmm
        >>> from napari_gmm.samples import small_target
        >>> model = gmm.local_gmm(small_target(seed=0).image, boundary_offset=0.3).model
        >>> model.adapt_to_image(small_target(seed=1).image / 10).frames[0].status
        'ok'
        """
        return self.prepare(image, adapt=True, **options).start(progress, cancel)

    def prepare(
        self,
        image: Any,
        *,
        adapt: bool = False,
        mask: Any = None,
        scribbles: Any = None,
        flat_field: Any = None,
        dark_field: Any = None,
        threads: int | None = None,
        **changes: Any,
    ) -> Result:
        """Validate the inputs of `apply`, and return an uncomputed result.

        Parameters
        ----------
        image, mask, scribbles, flat_field, dark_field, threads
            As for `segment`.
        adapt : bool, default False
            Whether to prepare `adapt_to_image` instead. That may read the first frame now.
        **changes
            New values of `axes`, `spacing`, `unit`, `frame_interval`, `channel`, `background` or
            `objects`.

        Returns
        -------
        Result
            Each field is computed when it is first read.
        """
        inputs = self._stored_model.create_inputs(
            image, mask, scribbles, flat_field, dark_field, changes
        )
        if adapt:
            return Result(create_adapted_engine(inputs, self.contents, threads))
        return Result(Engine(inputs, threads, self._stored_model))

    @cached_property
    def _stored_model(self) -> StoredModel:
        return StoredModel(self.settings, self.contents)


def load_model(path: PathLike) -> Model:
    """Read a model file. The file is data: nothing in it is executed.

    Parameters
    ----------
    path : path-like
        A file that `Model.save` wrote, in this or an earlier release.

    Returns
    -------
    Model
        The settings and the fitted parameters.

    Raises
    ------
    InputError
        If the file is unreadable, truncated, inconsistent or from a newer version.

    Examples
    --------
    >>> import napari_gmm as gmm
    >>> from napari_gmm.samples import small_target
    >>> gmm.threshold(small_target().image).model.save("target_model.json")
    >>> gmm.load_model("target_model.json").settings.method
    'threshold'
    """
    text = versioned_json.read_with_size_limit(path, "model", model_file.MAX_MEBIBYTES)
    try:
        return Model.from_json(text)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
