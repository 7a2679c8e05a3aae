"""Outputs as dask arrays: one task per block, in a blockwise graph that is materialized lazily.

Each task reads its input itself. With the input chunks as dependencies, dask would hold every
chunk of a large frame in memory from the sampling pass until the fit allows the apply pass (a peak
of 2.2 GiB for a 2 GiB volume).
"""

from collections.abc import Collection
from functools import cached_property, partial
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np

from napari_gmm._core.frame_fit import FrameFit
from napari_gmm._core.tile import Index, Tile
from napari_gmm._execution import outputs
from napari_gmm._execution.block_grid import Block
from napari_gmm._execution.block_processor import BlockProcessor
from napari_gmm._execution.fitter import SeriesFit
from napari_gmm._execution.scheduler import ExecutionContext, is_on_worker
from napari_gmm._execution.shared_value import SharedValue
from napari_gmm._utils.axis_codes import find_axis_indices

LoadedBlock = tuple[Block, Tile, FrameFit]

_OBJECT_META = np.empty((0,), object)


class OutputGraph:
    """All outputs depend on one load layer, so computing them together reads the input once."""

    def __init__(self, processor: BlockProcessor, threads: int) -> None:
        self._processor = processor
        self._threads = threads
        self._token = uuid4().hex
        axes = processor.inputs.axes
        grid = processor.inputs.grid
        self._chunks = da.core.normalize_chunks(grid.chunks, axes.label_shape)
        self._axis_indices = tuple(range(len(axes.label_shape)))
        # One chunk that broadcasts to every block, so a cluster receives the processor once.
        object_array = np.full((1,) * len(self._axis_indices), SharedValue(processor), object)
        self._processor_array = da.from_array(
            object_array, object_array.shape, name=f"gmm-processor-{self._token}"
        )

    def _create_layer(
        self, function: Any, name: str, chunks: tuple[Index, ...], *arguments: Any
    ) -> da.Array:
        """Return a layer that calls `function(processor, chunk_index, ...)` for each chunk."""
        template = da.empty(tuple(map(sum, chunks)), chunks=chunks, dtype=bool)
        indices = template.map_blocks(
            _get_block_index, meta=_OBJECT_META.reshape((0,) * len(chunks))
        )
        return da.blockwise(
            partial(_call_with_processor, function),
            self._axis_indices,
            *(self._processor_array, self._axis_indices, indices, self._axis_indices, *arguments),
            name=f"gmm-{name}-{self._token}",
            meta=_OBJECT_META,
            align_arrays=False,
        )

    def _create_frame_layer(
        self, function: Any, name: str, axes: Collection[int], *arguments: Any
    ) -> tuple[da.Array, Index]:
        """Return a layer with one task per index of `axes`, as an argument of another layer."""
        chunks = tuple(sizes if axis in axes else (1,) for axis, sizes in enumerate(self._chunks))
        layer = self._create_layer(function, name, chunks, self._threads, None, *arguments)
        return layer, self._axis_indices

    @cached_property
    def _loaded_blocks(self) -> da.Array:
        axes = self._processor.inputs.axes
        series_fits: tuple[Any, Any] = None, None
        if self._processor.fitter.time_mode != "independent":
            image_axes = find_axis_indices(axes.label_axis_codes, "I")
            series_fits = self._create_frame_layer(_fit_series, "series-fit", image_axes)
        fits: tuple[Any, Any] = None, None
        if self._processor.is_tiled:
            fits = self._create_frame_layer(_fit_frame, "fit", axes.frame_axes, *series_fits)
        return self._create_layer(_load_block, "load", self._chunks, *series_fits, *fits)

    def create_array(self, name: str) -> da.Array:
        layout = outputs.get_layout(name, self._processor.inputs, self._processor.settings)
        output_axes = list(self._axis_indices)
        new_axes = {}
        if layout.extra_dim is not None:
            output_axes.insert(layout.extra_dim, len(output_axes))
            new_axes = {len(self._axis_indices): layout.shape[layout.extra_dim]}
        return da.blockwise(
            partial(_call_with_processor, _compute_output),
            tuple(output_axes),
            *(self._processor_array, self._axis_indices),
            *(name, None),
            *(self._loaded_blocks, self._axis_indices),
            new_axes=new_axes,
            adjust_chunks=dict(enumerate(self._chunks)),  # not those of the processor array
            name=f"gmm-{name}-{self._token}",
            meta=np.empty((0,) * len(output_axes), layout.dtype),
            align_arrays=False,
        )


def _call_with_processor(function: Any, object_array: np.ndarray, *arguments: Any) -> Any:
    return function(object_array.item().value, *arguments)


def _get_block_index(_: np.ndarray, block_id: Index = ()) -> Any:
    return block_id


def _fit_series(processor: BlockProcessor, chunk_index: Index, threads: int) -> SeriesFit:
    frame = processor.inputs.grid.get_block(chunk_index).frame
    return processor.fitter.get_series_fit(frame, _create_context(threads))


def _fit_frame(
    processor: BlockProcessor, chunk_index: Index, threads: int, series_fit: SeriesFit | None
) -> FrameFit:
    frame = processor.inputs.grid.get_block(chunk_index).frame
    processor.fitter.set_series_fit(frame, series_fit)
    return processor.fitter.get_fit(frame, _create_context(threads))


def _create_context(threads: int) -> ExecutionContext:
    return ExecutionContext(1 if is_on_worker() else threads)


def _load_block(
    processor: BlockProcessor,
    chunk_index: Index,
    series_fit: SeriesFit | None,
    fit: FrameFit | None,
) -> LoadedBlock:
    block = processor.inputs.grid.get_block(chunk_index)
    processor.fitter.set_series_fit(block.frame, series_fit)
    tile, fit = processor.load_block(block, ExecutionContext(), fit)
    return block, tile, fit or processor.fitter.get_fit(block.frame, ExecutionContext(), tile)


def _compute_output(processor: BlockProcessor, name: str, loaded: LoadedBlock) -> np.ndarray:
    return processor.compute_block((name,), *loaded, ExecutionContext())[name]
