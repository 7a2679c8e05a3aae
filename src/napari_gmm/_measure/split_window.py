"""Splits the touching objects of a frame that is read in windows.

The scale comes from a sample that does not depend on the windows. Given the scale, a component's
split depends only on the pixels in and near it, so every window that contains it agrees.
"""

from math import ceil, prod

import numpy as np

from napari_gmm._core.tile import Box
from napari_gmm._measure.basin_graph import BasinGraph, build_basin_graph
from napari_gmm._measure.basin_merging import merge_basins
from napari_gmm._measure.basins import compute_context_margin, label_basins
from napari_gmm._measure.components import label_foreground, relabel_components
from napari_gmm._measure.cut_score import CUT_WEIGHTS
from napari_gmm._measure.split_scale import (
    MIN_SIGMA,
    RegionReader,
    estimate_intensity_scale,
    estimate_typical_size,
    select_sample_boxes,
)

INITIAL_HALOS = (128, 128, 32)  # in pixels, for 1, 2 and 3 spatial dimensions
MAX_WINDOW_PIXELS = 2**25  # of a tile plus its halo

_HALO_PER_OBJECT_WIDTH = 1.5


class FrameSplitter:
    """Splits the objects of one frame, one box at a time, from any thread.

    The readers return (Z, Y, X) arrays. Without `read_intensity`, objects are split by shape.
    `spacing` is relative to the smallest pixel size.
    """

    def __init__(
        self,
        read_mask: RegionReader,
        read_intensity: RegionReader | None,
        frame_box: Box,
        spacing: tuple[float, ...],
    ) -> None:
        self._read_mask = read_mask
        self._read_intensity = read_intensity
        self._frame_box = frame_box
        self._spacing = spacing
        self._ndim = max(sum(length > 1 for length in frame_box.shape), 1)
        boxes = select_sample_boxes(read_mask, frame_box, spacing)
        self._intensity_scale = None
        if read_intensity is not None:
            self._intensity_scale = estimate_intensity_scale(
                read_mask, read_intensity, boxes, spacing
            )
        self._sigma = self._intensity_scale.sigma if self._intensity_scale else MIN_SIGMA
        samples = [self._oversegment_window(box, read_mask(box)) for box in boxes]
        # The resolution term counts pixels, and a blurred image resolves fewer details per pixel.
        resolution_weight = CUT_WEIGHTS.resolution * self._sigma / MIN_SIGMA
        self._weights = CUT_WEIGHTS._replace(resolution=resolution_weight)
        graphs = [graph for _, graph in samples]
        self._typical_size = estimate_typical_size(graphs, self._ndim, self._weights)
        # A frame that is its own sample is not oversegmented again.
        self._frame_labels = self._label_objects(*samples[0]) if boxes == [frame_box] else None

    def label_region(self, box: Box) -> np.ndarray:
        """Return the split objects in `box` as positive labels, which need not be consecutive."""
        if self._frame_labels is not None:
            return self._frame_labels[box.get_slices(self._frame_box)]
        window, mask = self._read_window(box)
        return self._label_objects(*self._oversegment_window(window, mask))[box.get_slices(window)]

    def _oversegment_window(self, window: Box, mask: np.ndarray) -> tuple[np.ndarray, BasinGraph]:
        intensity = None
        if self._read_intensity is not None and self._intensity_scale is not None:
            intensity = self._intensity_scale.normalize_intensity(self._read_intensity(window))
        basins, features = label_basins(mask, intensity, self._spacing, self._sigma)
        return basins, build_basin_graph(basins, features, self._spacing, window.start)

    def _label_objects(self, basins: np.ndarray, graph: BasinGraph) -> np.ndarray:
        object_indices = merge_basins(graph, self._typical_size, self._ndim, self._weights)
        return relabel_components(basins, object_indices + 1).view(np.int32)

    def _read_window(self, box: Box) -> tuple[Box, np.ndarray]:
        """Return the window in which to split `box`, and its mask.

        The halo doubles until the window contains every component that intersects `box`. If no
        window of `MAX_WINDOW_PIXELS` does, the halo spans the adjacent objects: a larger one would
        cost time and change only the cuts that depend on distant objects.
        """
        halo = INITIAL_HALOS[self._ndim - 1]
        while prod((window := self._add_halo(box, halo)).shape) <= MAX_WINDOW_PIXELS:
            mask = self._read_mask(window)
            if self._contains_components(mask, window, box):
                return window, mask
            halo *= 2
        object_width = (self._typical_size * prod(self._spacing)) ** (1 / self._ndim)
        min_halo = INITIAL_HALOS[self._ndim - 1]
        halo = max(ceil(_HALO_PER_OBJECT_WIDTH * object_width), min_halo)
        while halo > min_halo and prod(self._add_halo(box, halo).shape) > MAX_WINDOW_PIXELS:
            halo -= 1
        window = self._add_halo(box, halo)
        return window, self._read_mask(window)

    def _add_halo(self, box: Box, halo: int) -> Box:
        return box.add_halo([ceil(halo / spacing) for spacing in self._spacing]) & self._frame_box

    def _contains_components(self, mask: np.ndarray, window: Box, box: Box) -> bool:
        """Return whether `window` contains each component in `box`, with its context margin."""
        if window == self._frame_box:
            return True
        components = label_foreground(mask)
        is_truncated = np.zeros(components.max() + 1, bool)
        for axis in range(3):
            planes = np.moveaxis(components, axis, 0)
            margin = compute_context_margin(self._sigma, self._spacing[axis]) + 1
            if window.start[axis] > self._frame_box.start[axis]:
                is_truncated[planes[:margin]] = True
            if window.stop[axis] < self._frame_box.stop[axis]:
                is_truncated[planes[-margin:]] = True
        is_truncated[0] = False
        return not is_truncated[components[box.get_slices(window)]].any()
