"""Computes outputs on any region of a frame, and caches the label sums and histograms."""

from collections.abc import Collection

import numpy as np

from napari_gmm._core.frame_fit import FrameFit
from napari_gmm._core.histogram import Histogram, compute_histogram
from napari_gmm._core.tile import Box, Index, Tile
from napari_gmm._core.transferred_fit import TransferredFit
from napari_gmm._errors import InputError
from napari_gmm._execution import outputs
from napari_gmm._execution.block_grid import Block
from napari_gmm._execution.fitter import FrameFitter
from napari_gmm._execution.input_arrays import compute_max_halo
from napari_gmm._execution.label_sums import compute_label_sums
from napari_gmm._execution.scheduler import ExecutionContext
from napari_gmm._execution.thread_safe_cache import ThreadSafeCache
from napari_gmm._settings import AUTO

Arrays = dict[str, np.ndarray]
OutputNames = Collection[str]


class BlockProcessor:
    """The apply step: reads a block, obtains its fit from `fitter`, and computes outputs."""

    def __init__(self, fitter: FrameFitter) -> None:
        self.fitter = fitter
        self.inputs = fitter.inputs
        self.settings = fitter.label_settings
        self.is_tiled = self.inputs.grid.tiles_per_frame > 1
        # Whether the fit of a block depends only on its pixels and on the series' reference fit.
        self.is_fitted_per_block = not self.is_tiled and fitter.time_mode in ("independent", AUTO)
        self.label_sums: dict[int, np.ndarray] = {}  # from compute_label_sums, by block index
        self.histograms: ThreadSafeCache[Histogram] = ThreadSafeCache()

    def read_tile(self, frame: Index, box: Box, is_last_read: bool) -> Tile:
        halo: Index = (0, 0, 0)
        if box != self.inputs.grid.frame_box:
            halo = compute_max_halo(self.inputs.get_geometry(frame), self.settings)
        return self.inputs.read_tile(frame, box, halo, is_last_read)

    def load_block(
        self, block: Block, context: ExecutionContext, fit: FrameFit | None
    ) -> tuple[Tile, FrameFit | None]:
        """Return the tile of `block`, and its fit (None if still to be fitted to that tile)."""
        # Any sampling comes first, so that the read below is the last one.
        if fit is None and self.is_fitted_per_block:
            self.fitter.get_reference_fit(block.frame, context)
        elif fit is None:
            fit = self.fitter.get_fit(block.frame, context)
        return self.read_tile(block.frame, block.box, is_last_read=True), fit

    def compute_block(
        self,
        names: OutputNames,
        block: Block,
        tile: Tile,
        fit: FrameFit | None,
        context: ExecutionContext,
    ) -> Arrays:
        if fit is None:
            fit = self.fitter.get_fit(block.frame, context, tile)
        arrays = self._compute_outputs(names, block.frame, tile, fit, context)
        if "labels" in arrays:
            self.label_sums[block.index] = self._sum_labels(
                arrays["labels"], block, tile, fit, context
            )
            if len(self.label_sums) == len(self.inputs.grid):
                self.check_has_pixels()
        return arrays

    def _sum_labels(
        self, labels: np.ndarray, block: Block, tile: Tile, fit: FrameFit, context: ExecutionContext
    ) -> np.ndarray:
        core = tile.get_subtile(tile.core, (0, 0, 0))
        corrected = None
        if isinstance(fit, TransferredFit):  # its class statistics are those of another image
            corrected = outputs.compute_precise_corrected(
                self.inputs, block.frame, core, fit, context.threads
            )
            self.inputs.check_unchanged(block.frame, tile.box, context.threads)
        labels = self.inputs.axes.to_frame(labels)
        return compute_label_sums(labels, corrected, core, fit, self.settings)

    def check_has_pixels(self) -> None:
        """Raise InputError if all frames are empty. A single empty frame only gets a status."""
        sums = self.label_sums
        if all(index in sums and not sums[index].any() for index in range(len(self.inputs.grid))):
            raise InputError(
                f"There are no pixels to segment in the image of shape {self.inputs.axes.shape}: "
                "all are NaN, infinite or outside the mask. Check image and mask."
            )

    def compute_region(
        self, names: OutputNames, frame: Index, box: Box, context: ExecutionContext
    ) -> Arrays:
        if box == self.inputs.grid.frame_box and not self.is_tiled:
            block = self.inputs.grid.get_frame_blocks(frame)[0]
            return self.compute_block(names, block, *self.load_block(block, context, None), context)
        fit = self.fitter.get_fit(frame, context)
        return self._compute_outputs(
            names, frame, self.read_tile(frame, box, is_last_read=False), fit, context
        )

    def _compute_outputs(
        self, names: OutputNames, frame: Index, tile: Tile, fit: FrameFit, context: ExecutionContext
    ) -> Arrays:
        arrays = outputs.compute_tile_outputs(
            names, self.inputs, frame, tile, fit, self.settings, context.threads
        )
        self.inputs.check_unchanged(frame, tile.box, context.threads)
        return arrays

    def get_histogram(
        self, frame: Index, context: ExecutionContext, tile: Tile | None = None
    ) -> Histogram:
        def compute_frame_histogram() -> Histogram:
            sample = self.fitter.get_sample(frame, context, tile)
            return compute_histogram(sample, self.fitter.get_fit(frame, context), self.settings)

        return self.histograms.get_or_compute(frame, compute_frame_histogram)
