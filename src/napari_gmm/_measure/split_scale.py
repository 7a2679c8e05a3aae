"""The intensity scale and the object size of a frame, from a bounded sample of it."""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from scipy import ndimage as ndi

from napari_gmm._core.tile import Box
from napari_gmm._measure.basin_graph import SIZE, BasinGraph
from napari_gmm._measure.basin_merging import merge_basins
from napari_gmm._measure.cut_score import CUT_WEIGHTS, CutWeights

MAX_SAMPLE_PIXELS = 2**23
MIN_SIGMA = 1.25  # in pixels of the finest axis

_MAX_SIGMA = 6.0
_SIGMA_PER_EDGE_WIDTH = 0.3  # the width is the contrast over the slope at the outline
_MAX_SIGMA_PER_CHORD = 0.125  # of the mean chord of the foreground
_SAMPLE_BOX_COUNT = 4
_MAX_SIZE_ITERATIONS = 5
_MIN_SIZE_GROWTH = 1.25  # per iteration; below it the size has converged
_RING_WIDTH = 3  # in pixels, of the background that is compared with the objects
_MAX_INTENSITY_VALUES = 2**16  # per box, for the objects and for the ring
_MAX_NORMALIZED_INTENSITY = 1e6  # keeps the derivatives finite in float32

type RegionReader = Callable[[Box], np.ndarray]


class IntensityScale(NamedTuple):
    """The background level, the contrast (negative for dark objects) and the smoothing sigma."""

    background: float
    contrast: float
    sigma: float

    def normalize_intensity(self, intensity: np.ndarray) -> np.ndarray:
        """Return a float32 copy that is about 0 in the background and 1 in objects."""
        with np.errstate(over="ignore"):
            normalized = np.subtract(intensity, self.background, dtype=np.float32, order="C")
            normalized /= self.contrast
        normalized[abs(normalized) > _MAX_NORMALIZED_INTENSITY] = np.nan
        return normalized


def select_sample_boxes(
    read_mask: RegionReader, frame_box: Box, spacing: tuple[float, ...]
) -> list[Box]:
    """Return boxes of at most `MAX_SAMPLE_PIXELS` in all, which depend only on the mask.

    They are cells of a regular grid, at evenly spaced quantiles of the cumulative foreground.
    """
    if prod(frame_box.shape) <= MAX_SAMPLE_PIXELS:
        return [frame_box]
    cell_shape = np.array(frame_box.shape)
    while cell_shape.prod() > MAX_SAMPLE_PIXELS // _SAMPLE_BOX_COUNT:
        axis = np.argmax((cell_shape - 1) * spacing)
        cell_shape[axis] = -(-cell_shape[axis] // 2)
    cells = frame_box.split_by_shape(cell_shape.tolist())
    cumulative_counts = np.cumsum([np.count_nonzero(read_mask(cell)) for cell in cells])
    quantiles = (np.arange(_SAMPLE_BOX_COUNT) + 0.5) / _SAMPLE_BOX_COUNT
    indices = np.searchsorted(cumulative_counts, quantiles * cumulative_counts[-1])
    return [cells[index] for index in np.unique(indices)]


def estimate_intensity_scale(
    read_mask: RegionReader,
    read_intensity: RegionReader,
    boxes: Sequence[Box],
    spacing: tuple[float, ...],
) -> IntensityScale | None:
    """Compare the objects with the ring of background around them. None if they are equal."""
    object_samples = []
    ring_samples = []
    step_samples = []
    chord_lengths = []
    finest_axis = min((2, 1, 0), key=lambda axis: (boxes[0].shape[axis] == 1, spacing[axis]))
    for box in boxes:
        mask = read_mask(box)
        intensity = read_intensity(box)
        is_ring = ndi.maximum_filter(mask, 2 * _RING_WIDTH + 1) & ~mask
        object_samples.append(_sample_finite_values(intensity[mask]))
        ring_samples.append(_sample_finite_values(intensity[is_ring]))
        steps = _compute_outline_steps(mask, intensity, finest_axis)
        step_samples.append(_sample_finite_values(steps))
        chord_lengths.append(2 * np.count_nonzero(mask) / max(len(steps), 1))
    object_values = np.concatenate(object_samples)
    ring_values = np.concatenate(ring_samples)
    if not len(object_values):
        return None
    # Without background, objects are taken to be brighter than the gaps between them.
    background = np.median(ring_values) if len(ring_values) else np.quantile(object_values, 0.01)
    differences = object_values - background
    # Clipping at the quantiles limits the effect of hot pixels.
    differences = differences.clip(*np.quantile(differences, [0.01, 0.99]))
    contrast = np.copysign(abs(differences).mean(), differences.mean())
    if not contrast:
        return None
    sigma = _select_sigma(np.concatenate(step_samples) / contrast, float(np.median(chord_lengths)))
    return IntensityScale(float(background), float(contrast), sigma)


def _compute_outline_steps(mask: np.ndarray, intensity: np.ndarray, axis: int) -> np.ndarray:
    """Return inside minus outside for each pair of adjacent pixels on `axis` across the outline."""
    mask = np.moveaxis(mask, axis, 0)
    intensity = np.moveaxis(intensity, axis, 0)
    is_outline = mask[1:] != mask[:-1]
    with np.errstate(over="ignore", invalid="ignore"):
        steps = np.subtract(intensity[1:][is_outline], intensity[:-1][is_outline], dtype=np.float32)
    return np.where(mask[1:][is_outline], steps, -steps)


def _select_sigma(normalized_steps: np.ndarray, mean_chord_length: float) -> float:
    """Return a sigma that follows the blur of the outline, and is small relative to the objects."""
    if not len(normalized_steps):
        return MIN_SIGMA
    slope = max(normalized_steps.clip(-1, 1).mean(), _SIGMA_PER_EDGE_WIDTH / _MAX_SIGMA)
    sigma = min(_SIGMA_PER_EDGE_WIDTH / slope, _MAX_SIGMA_PER_CHORD * mean_chord_length)
    return float(max(sigma, MIN_SIGMA))


def _sample_finite_values(values: np.ndarray) -> np.ndarray:
    sample = values[:: len(values) // _MAX_INTENSITY_VALUES + 1].astype(np.float32)
    return sample[np.isfinite(sample)].astype(float)


def estimate_typical_size(
    graphs: Sequence[BasinGraph], ndim: int, weights: CutWeights = CUT_WEIGHTS
) -> float:
    """Return the size-weighted median pixel count of the objects.

    Merging needs that size, so it is iterated from below. From above, a cluster that is taken for
    one object would confirm its own size.
    """
    typical_size = 1.0
    if not any(len(graph.regions) for graph in graphs):
        return typical_size
    for _ in range(_MAX_SIZE_ITERATIONS):
        sizes_by_graph = [
            np.bincount(merge_basins(graph, typical_size, ndim, weights), graph.regions[:, SIZE])
            for graph in graphs
        ]
        sizes = np.sort(np.concatenate(sizes_by_graph))
        previous_size = typical_size
        typical_size = float(sizes[np.searchsorted(sizes.cumsum(), sizes.sum() / 2)])
        if typical_size < _MIN_SIZE_GROWTH * previous_size:
            break
    return typical_size
