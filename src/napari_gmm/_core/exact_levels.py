"""Fits images that have no more distinct values than classes, with one class for each value."""

from collections.abc import Sequence
from math import isfinite

import numpy as np

from napari_gmm._core.frame_fit import FrameFit, get_fit_status
from napari_gmm._core.normalization import MAX_RAW_VALUE
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._core.sampling.patches import PatchSample
from napari_gmm._settings import MAX_CLASSES


def _find_distinct_values(pixels: np.ndarray, max_count: int) -> np.ndarray | None:
    """Return the distinct finite columns of (C, n) `pixels` as rows, or None above `max_count`."""
    remaining = pixels[:, np.isfinite(pixels).all(0)]
    distinct_values: list[np.ndarray] = []
    while remaining.size:
        if len(distinct_values) == max_count:
            return None
        distinct_values.append(remaining[:, 0])
        remaining = remaining[:, (remaining != remaining[:, :1]).any(0)]
    return np.array(distinct_values, float).reshape(-1, len(pixels))


def _get_masked_pixels(patches: PatchSample) -> np.ndarray:
    """Return the (C, n) pixels of `patches` that lie inside the mask."""
    mask = np.broadcast_to(patches.mask, patches.pixels[:, 0].shape)
    return np.moveaxis(patches.pixels, 1, 0)[:, mask]


def count_uniform_levels(sample: FrameSample) -> int | None:
    """Return the number of values in a noise-free image, or None for any other.

    Photon counts also have few values, but those do not form uniform regions.
    """
    if (fit := fit_exact_levels([sample], MAX_CLASSES)) is None:
        return None
    grid = sample.grid
    is_uniform = (grid.values == grid.next_x_values).all(0)
    for level in fit.means:
        is_member = (grid.values == level[:, None, None, None]).all(0)
        if 2 * np.count_nonzero(is_uniform & is_member) < np.count_nonzero(is_member):
            return None
    return len(fit.means)


def fit_exact_levels(samples: Sequence[FrameSample], class_count: int) -> FrameFit | None:
    """Return one class for each sampled value, or None if there are more than `class_count`."""
    channel_count = len(samples[0].grid.values)
    grid_pixels = [sample.grid.values.reshape(channel_count, -1) for sample in samples]
    # About 24 points are enough to reject almost every image early.
    subsample = grid_pixels[0][:, :: grid_pixels[0].shape[1] // 24 | 1].T.tolist()
    if len({tuple(point) for point in subsample if isfinite(sum(point))}) > class_count:
        return None
    patch_pixels = [
        _get_masked_pixels(sample.patches) for sample in samples if len(sample.patches.pixels)
    ]
    levels = _find_distinct_values(np.hstack(grid_pixels + patch_pixels), class_count)
    if levels is None or np.abs(levels).max(initial=0) > MAX_RAW_VALUE:
        return None
    levels = levels[np.argsort(levels.sum(1), kind="stable")]
    pixels = np.hstack(grid_pixels)
    sizes = np.array([(pixels == level[:, None]).all(0).sum() + 0.5 for level in levels])
    return FrameFit(
        status=get_fit_status(len(levels), class_count),
        means=levels,
        covariances=np.zeros((len(levels), channel_count, channel_count)),
        weights=sizes / sizes.sum(),
        thresholds=(levels[1:, 0] + levels[:-1, 0]) / 2 if channel_count == 1 else np.empty(0),
        joint=channel_count > 1,
        quality=float(len(levels) > 1),
    )
