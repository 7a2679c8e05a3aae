"""Samples and fits frames in any time mode, reading only the frames that a fit depends on."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import prod
from typing import NamedTuple, Protocol

from napari_gmm._core import temporal_smoothing
from napari_gmm._core.frame_fit import FrameFit
from napari_gmm._core.pipeline import fit_frames, merge_samples, sample_tile
from napari_gmm._core.sampling.frame_sample import FrameSample, compute_sample_halo
from napari_gmm._core.tile import Box, Index, Tile
from napari_gmm._execution import chunk_cache
from napari_gmm._execution.block_grid import Block
from napari_gmm._execution.input_arrays import InputArrays
from napari_gmm._execution.scheduler import ExecutionContext
from napari_gmm._execution.thread_safe_cache import ThreadSafeCache
from napari_gmm._settings import AUTO, Settings

_MAX_CACHED_SAMPLES = 24
_MAX_SAMPLE_BYTES = 2**22  # upper bound for one channel
_MERGE_BATCH_SIZE = 32
AUTO_REFERENCE_COUNT = 5  # with time=None, the most other frames that one frame's fit reads


class SeriesFit(NamedTuple):
    """The shared fit or the reference fit of a time series, and the region that its field spans."""

    fit: FrameFit
    region: Box


class SavedFitSource(Protocol):
    """A saved model. Each frame is fitted with its `settings`, to compare with the saved fits."""

    @property
    def settings(self) -> Settings: ...

    def lookup_saved_fit(
        self,
        inputs: InputArrays,
        frame: Index,
        frame_fit: FrameFit,
        get_sample: Callable[[], FrameSample],
    ) -> FrameFit: ...


class FrameFitter:
    """The sample and fit steps. Each sample and fit is computed on request, and cached."""

    def __init__(
        self, inputs: InputArrays, settings: Settings, saved_fits: SavedFitSource | None = None
    ) -> None:
        self.inputs = inputs
        self.saved_fits = saved_fits
        self.label_settings = settings
        # Another `background` renumbers a model's classes, and must not change them.
        fitted_background = (saved_fits.settings if saved_fits else settings).background
        self.settings = settings.model_copy(update={"background": fitted_background})
        time_axis = inputs.axes.time_axis
        is_time_series = time_axis is not None and inputs.axes.frame_shape[time_axis] > 1
        self.time_mode = (settings.time or AUTO) if is_time_series else "independent"
        self.samples: ThreadSafeCache[FrameSample] = ThreadSafeCache(_MAX_CACHED_SAMPLES)
        # A pass over a long movie would evict these from `samples` before it reaches their frames.
        self._reference_samples: ThreadSafeCache[FrameSample] = ThreadSafeCache(_MAX_CACHED_SAMPLES)
        self.fits: ThreadSafeCache[FrameFit] = ThreadSafeCache()
        self._unsmoothed_fits: ThreadSafeCache[FrameFit] = ThreadSafeCache()
        self._series_fits: ThreadSafeCache[SeriesFit] = ThreadSafeCache()

    @property
    def block_bytes(self) -> int:
        """The approximate working memory of one block's task."""
        return 8 * prod(self.inputs.grid.tile_shape) * self.inputs.channel_selection.channel_count

    def share_samples(self, other: FrameFitter) -> None:
        """Use the sample caches of `other`, which samples the same arrays in the same way."""
        self.samples = other.samples
        self._reference_samples = other._reference_samples

    def get_sample(
        self, frame: Index, context: ExecutionContext, tile: Tile | None = None
    ) -> FrameSample:
        """Return the sample of `frame`. `tile` is the whole frame, if it is already read."""
        return self._reference_samples.get_cached(frame) or self.samples.get_or_compute(
            frame, partial(self._sample_frame, frame, context, tile)
        )

    def _sample_frame(
        self, frame: Index, context: ExecutionContext, tile: Tile | None
    ) -> FrameSample:
        if tile is not None:
            return sample_tile(
                tile, self.inputs.get_geometry(frame), self.settings, context.threads
            )
        self.inputs.get_geometry(frame)  # cached here, so that workers do not recompute it
        tile_samples: list[FrameSample] = []

        def add_tile_sample(tile_sample: FrameSample) -> None:
            tile_samples.append(tile_sample)
            if len(tile_samples) == _MERGE_BATCH_SIZE:
                tile_samples[:] = [merge_samples(tile_samples)]
            context.on_tile_sampled()

        self._run_tasks(
            self.sample_block, self.inputs.grid.get_frame_blocks(frame), add_tile_sample, context
        )
        return merge_samples(tile_samples) if len(tile_samples) > 1 else tile_samples[0]

    def sample_block(self, block: Block, context: ExecutionContext) -> FrameSample:
        """The sampling task: read one block and return its part of the frame's sample."""
        geometry = self.inputs.get_geometry(block.frame)
        # A frame of up to MAX_CACHE_BYTES stays in the chunk cache for the apply pass.
        is_last_read = self.inputs.frame_bytes > chunk_cache.MAX_CACHE_BYTES
        halo = compute_sample_halo(geometry, self.settings)
        tile = self.inputs.read_tile(block.frame, block.box, halo, is_last_read)
        sample = sample_tile(tile, geometry, self.settings, context.threads)
        self.inputs.check_unchanged(block.frame, tile.box, context.threads)
        return sample

    def _run_tasks[Item, Value](
        self,
        task: Callable[[Item, ExecutionContext], Value],
        items: Sequence[Item],
        on_result: Callable[[Value], object],
        context: ExecutionContext,
    ) -> None:
        context.run_tasks(
            task,
            items,
            on_result,
            item_count=len(items),
            working_bytes=self.block_bytes,
            result_bytes=_MAX_SAMPLE_BYTES * self.inputs.channel_selection.channel_count,
        )

    def get_fit(
        self, frame: Index, context: ExecutionContext, tile: Tile | None = None
    ) -> FrameFit:
        return self.fits.get_or_compute(frame, partial(self._compute_fit, frame, context, tile))

    def _compute_fit(self, frame: Index, context: ExecutionContext, tile: Tile | None) -> FrameFit:
        fit = self._fit_to_image(frame, context, tile)
        if self.saved_fits is None:
            return fit
        return self.saved_fits.lookup_saved_fit(
            self.inputs, frame, fit, partial(self.get_sample, frame, context, tile)
        )

    def _fit_to_image(self, frame: Index, context: ExecutionContext, tile: Tile | None) -> FrameFit:
        if self.time_mode in ("independent", AUTO):
            return self._fit_frame(frame, context, tile)
        reference_fit = self.get_series_fit(frame, context).fit
        if self.time_mode == "shared":
            return reference_fit
        # Descending order: the thread of the previous frame is computing the earlier fits.
        window_fits = {
            offset: self._get_unsmoothed_fit(neighbor, context)
            for offset, neighbor in reversed(self._get_time_window(frame).items())
        }
        return temporal_smoothing.smooth_fit_over_time(window_fits, reference_fit, self.settings)

    def _get_time_window(self, frame: Index) -> dict[int, Index]:
        """Return the frames in the smoothing window of `frame`, by time offset."""
        time_axis = self.inputs.axes.time_axis or 0
        radius = temporal_smoothing.WINDOW_RADIUS
        return {
            offset: (*frame[:time_axis], frame[time_axis] + offset, *frame[time_axis + 1 :])
            for offset in range(-radius, radius + 1)
            if 0 <= frame[time_axis] + offset < self.inputs.axes.frame_shape[time_axis]
        }

    def _fit_frame(
        self, frame: Index, context: ExecutionContext, tile: Tile | None = None
    ) -> FrameFit:
        reference_fit = self.get_reference_fit(frame, context)
        return fit_frames([self.get_sample(frame, context, tile)], self.settings, reference_fit)

    def _get_unsmoothed_fit(self, frame: Index, context: ExecutionContext) -> FrameFit:
        return self._unsmoothed_fits.get_or_compute(frame, partial(self._fit_frame, frame, context))

    def prefetch_unsmoothed_fits(self, frames: Sequence[Index], context: ExecutionContext) -> None:
        """Compute, in parallel tasks, the fits in the smoothing windows of `frames`."""
        neighbors = {
            neighbor for frame in frames for neighbor in self._get_time_window(frame).values()
        }
        missing = [
            frame for frame in sorted(neighbors) if self._unsmoothed_fits.get_cached(frame) is None
        ]
        for frame in missing:
            self.get_series_fit(frame, context)  # first, so that the workers receive it
        fits: list[FrameFit] = []
        self._run_tasks(self._get_unsmoothed_fit, missing, fits.append, context)
        for frame, fit in zip(missing, fits, strict=True):
            self._unsmoothed_fits[frame] = fit

    def get_reference_fit(self, frame: Index, context: ExecutionContext) -> FrameFit | None:
        """Return the fit whose choices `frame` reuses, or None if it makes its own."""
        if self.time_mode == "independent":
            return None
        fit, region = self.get_series_fit(frame, context)
        if len(fit.weights) < 2:
            return None
        if region != self.inputs.get_geometry(frame).region:  # the mask differs between frames
            return fit.model_copy(update={"field": None})
        return fit

    def get_series_fit(self, frame: Index, context: ExecutionContext) -> SeriesFit:
        """Return the fit of a time series for time="shared", and otherwise its reference fit."""
        return self._series_fits.get_or_compute(
            self._get_series_key(frame), partial(self._compute_series_fit, frame, context)
        )

    def set_series_fit(self, frame: Index, series_fit: SeriesFit | None) -> None:
        """Cache a `series_fit` that another process computed. None is ignored."""
        if series_fit is not None:
            self._series_fits[self._get_series_key(frame)] = series_fit

    def _get_series_key(self, frame: Index) -> Index:
        time_axis = self.inputs.axes.time_axis or 0
        return frame[:time_axis] + frame[time_axis + 1 :]

    def _compute_series_fit(self, frame: Index, context: ExecutionContext) -> SeriesFit:
        series = self.inputs.get_time_series(frame)
        scribbled_frames = self.inputs.find_scribbled_frames(series)
        batches: Iterable[list[int]]
        if self.time_mode == AUTO:
            scribbled_frames = scribbled_frames[:AUTO_REFERENCE_COUNT]
            other_count = AUTO_REFERENCE_COUNT - len(scribbled_frames)
            batches = [temporal_smoothing.select_spaced_indices(len(series), other_count)]
        else:
            scribbled_frames = scribbled_frames[: temporal_smoothing.REFERENCE_FRAME_COUNT]
            batches = temporal_smoothing.iter_interleaved_batches(len(series))
        constrained = self._fit_reference_frames(scribbled_frames, context)
        for time_indices in batches:
            reference_frames = [
                series[index] for index in time_indices if series[index] not in scribbled_frames
            ]
            references = self._fit_reference_frames(reference_frames, context)
            max_class_count = max(len(fit.weights) for _, fit in constrained + references)
            if max_class_count > 1:
                break
        # Blank frames would dilute rare objects, so only frames with all classes are used.
        references = [
            (sample, fit) for sample, fit in references if len(fit.weights) == max_class_count
        ]
        if self.time_mode == "shared":
            samples = [sample for sample, _ in constrained + references]
            return SeriesFit(fit_frames(samples, self.settings), samples[0].geometry.region)
        candidates = [pair for pair in constrained if len(pair[1].weights) == max_class_count]
        candidates = candidates or references
        sample, fit = candidates[temporal_smoothing.find_median_fit([fit for _, fit in candidates])]
        return SeriesFit(fit, sample.geometry.region)

    def _fit_reference_frames(
        self, frames: list[Index], context: ExecutionContext
    ) -> list[tuple[FrameSample, FrameFit]]:
        results: list[tuple[FrameSample, FrameFit]] = []
        if self.inputs.grid.tiles_per_frame > 1:  # each frame's tiles are the tasks
            results += (self._sample_and_fit_frame(frame, context) for frame in frames)
        else:
            self._run_tasks(self._sample_and_fit_frame, frames, results.append, context)
        for frame, (sample, _) in zip(frames, results, strict=True):
            self._reference_samples[frame] = sample
        return results

    def _sample_and_fit_frame(
        self, frame: Index, context: ExecutionContext
    ) -> tuple[FrameSample, FrameFit]:
        sample = self.get_sample(frame, context)
        return sample, fit_frames([sample], self.settings)
