"""Samples a bounded set of full-resolution patches. The result does not depend on the tiling.

The frame's region is partitioned into blocks, and a patch is a block with a margin. The blocks
with the highest activity are always selected, so that an isolated small target is sampled, and so
are those with the highest activity away from any padding. The others are selected by priority
sampling: the inclusion probability increases with the activity, and a sampling weight corrects
for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache, reduce
from math import ceil, prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from napari_gmm._core.sampling.activity import compute_activity
from napari_gmm._core.sampling.priority_sampling import (
    compute_quasi_random_keys,
    select_by_priority,
)
from napari_gmm._core.tile import Box, FrameGeometry, Index, Tile
from napari_gmm._utils.threads import map_in_threads

_MARGIN = 4
_BLOCK_SIZE_BY_NDIM = {1: 256, 2: 24, 3: 16}
# The minimum and maximum number of pixels in all patches of a frame.
_PIXEL_LIMITS_BY_NDIM = {1: (66_000, 66_000), 2: (66_000, 100_000), 3: (250_000, 600_000)}
_SAMPLED_FRACTION = 1 / 6  # of the frame, within those limits
_SUBTILE_PIXELS = 2**21
_MAX_POOLED_FRAMES = 4  # a fit of several frames uses at most this many frames' patch count

# The slices of a subtile in its tile, and for each axis the patch starts in the subtile.
_SubtilePlan = tuple[tuple[slice, ...], list[np.ndarray]]


@dataclass(frozen=True)
class PatchGrid:
    """The positions of all candidate patches of a frame."""

    patch_shape: Index
    starts: tuple[np.ndarray, ...]  # for each axis, the frame coordinate of each patch
    core_masks: tuple[np.ndarray, ...]  # for each axis, (blocks, size) bool: False in the margins
    patch_count: int  # the number of patches to select


@dataclass(frozen=True)
class PatchSample:
    """N patches, starting with those of the highest activity."""

    block_indices: np.ndarray  # (N, 3) indices into the PatchGrid
    activity: np.ndarray  # (N, 2); see compute_activity
    pixels: np.ndarray  # (N, C, z, y, x) in the image's dtype
    mask: np.ndarray  # (N, z, y, x), or (N, 1, 1, 1) for a frame without a mask

    def __getitem__(self, indices: np.ndarray) -> PatchSample:
        return PatchSample(*(getattr(self, field.name)[indices] for field in fields(self)))


@lru_cache(maxsize=64)
def compute_patch_grid(geometry: FrameGeometry) -> PatchGrid:
    """Partition the frame's region into blocks, and determine how many patches to select."""
    patch_shape = []
    starts = []
    core_masks = []
    region = geometry.region
    for origin, length, spacing in zip(region.start, region.shape, geometry.spacing, strict=True):
        margin = ceil(_MARGIN / spacing)
        block_size = max(_BLOCK_SIZE_BY_NDIM[geometry.ndim] * margin // _MARGIN, 8)
        patch_size = min(block_size + 2 * margin, length)
        block_size = block_size if patch_size < length else length
        # One block is at the centre, so the blocks are symmetric and odd in number.
        side_count = ceil((length - block_size) / (2 * block_size)) if length else 0
        offsets = block_size * np.arange(-side_count, side_count + bool(length))
        block_starts = np.maximum((length - block_size) // 2 + offsets, 0)
        block_stops = np.append(block_starts[1:], length)
        patch_starts = np.clip(block_starts - margin, 0, length - patch_size)
        positions = patch_starts[:, None] + np.arange(patch_size)
        patch_shape.append(patch_size)
        starts.append(origin + patch_starts)
        core_masks.append((positions >= block_starts[:, None]) & (positions < block_stops[:, None]))
    min_pixels, max_pixels = _PIXEL_LIMITS_BY_NDIM[geometry.ndim]
    frame_pixels = geometry.pixel_count
    budget = max(frame_pixels * _SAMPLED_FRACTION, min(frame_pixels, max_pixels / 2), min_pixels)
    patch_count = int(min(budget, max_pixels) / max(prod(patch_shape), 1))
    return PatchGrid(tuple(patch_shape), tuple(starts), tuple(core_masks), patch_count)


def compute_patch_halo(geometry: FrameGeometry) -> Index:
    """Return the halo for sampling patches. Each belongs to the tile whose core has its centre."""
    patch_shape = compute_patch_grid(geometry).patch_shape
    return tuple(size // 2 + (axis > 0) for axis, size in enumerate(patch_shape))


def get_patch_box(block_index: np.ndarray, grid: PatchGrid) -> Box:
    """Return the frame coordinates of the patch at the (3,) `block_index`."""
    start = tuple(int(starts[i]) for starts, i in zip(grid.starts, block_index, strict=True))
    stop = tuple(first + size for first, size in zip(start, grid.patch_shape, strict=True))
    return Box(start, stop)


def _compute_block_keys(block_indices: np.ndarray, grid: PatchGrid) -> np.ndarray:
    """Return keys that depend on the distances from the central block along each axis.

    Mirroring, transposing or slightly cropping a frame therefore selects almost the same content.
    """
    z, y, x = np.abs(block_indices - [len(starts) // 2 for starts in grid.starts]).T
    keys = compute_quasi_random_keys(np.stack([z, np.minimum(y, x), np.maximum(y, x)], 1))
    return keys * (1 - 1e-4 * compute_quasi_random_keys(block_indices))


def _select_patches(patches: PatchSample, geometry: FrameGeometry) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and sampling weights of the patches to keep."""
    grid = compute_patch_grid(geometry)
    keys = _compute_block_keys(patches.block_indices, grid)
    return select_by_priority(patches.activity, keys, grid.patch_count, np.ones(len(keys)))


def _find_blocks_in_core(core: Box, grid: PatchGrid) -> list[np.ndarray]:
    """Return for each axis the indices of the blocks whose patch centres lie in `core`."""
    return [
        np.arange(*starts.searchsorted((core_start - size // 2, core_stop - size // 2)))
        for starts, size, core_start, core_stop in zip(
            grid.starts, grid.patch_shape, core.start, core.stop, strict=True
        )
    ]


@lru_cache(maxsize=8)
def _plan_subtiles(
    box: Box, core: Box, geometry: FrameGeometry
) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[_SubtilePlan]]:
    """Return the blocks in `core` (indices, keys, patch starts in `box`), and subtile plans."""
    grid = compute_patch_grid(geometry)
    index_arrays = [np.empty((0, 3), np.intp)]
    plans = []
    for subtile in (core & geometry.region).split_into_subtiles(_SUBTILE_PIXELS):
        axis_indices = _find_blocks_in_core(subtile, grid)
        input_box = subtile.add_halo(compute_patch_halo(geometry)) & box
        local_starts = [
            starts[indices] - offset
            for starts, indices, offset in zip(
                grid.starts, axis_indices, input_box.start, strict=True
            )
        ]
        index_arrays.append(np.stack(np.meshgrid(*axis_indices, indexing="ij"), -1).reshape(-1, 3))
        plans.append((input_box.get_slices(box), local_starts))
    block_indices = np.concatenate(index_arrays)
    patch_starts = np.array(
        [starts[indices] for starts, indices in zip(grid.starts, block_indices.T, strict=True)]
    )
    return (
        block_indices,
        _compute_block_keys(block_indices, grid),
        patch_starts.T - box.start,
        plans,
    )


def sample_patches(tile: Tile, geometry: FrameGeometry, threads: int = 1) -> PatchSample:
    """Select patches from those whose centres lie in the tile's core."""
    grid = compute_patch_grid(geometry)
    block_indices, keys, patch_starts, plans = _plan_subtiles(tile.box, tile.core, geometry)
    window_shape = (len(tile.pixels), *grid.patch_shape)
    if not len(block_indices):
        pixels = np.empty((0, *window_shape), tile.pixels.dtype)
        return PatchSample(block_indices, np.empty((0, 2)), pixels, np.empty(0, bool))

    def score_subtile(plan: _SubtilePlan) -> np.ndarray:
        slices, starts = plan
        channel_activities = (
            compute_activity(channel, starts, grid.patch_shape)
            for channel in tile.iter_channels(slices)
        )
        return reduce(np.maximum, channel_activities)

    activity = np.concatenate(map_in_threads(score_subtile, plans, threads))
    selected, _ = select_by_priority(activity, keys, grid.patch_count, np.ones(len(keys)))
    z, y, x = patch_starts[selected].T
    pixels = sliding_window_view(tile.pixels, window_shape)[0, z, y, x]
    if tile.mask is None:
        mask = np.ones((len(z), 1, 1, 1), bool)
    else:
        mask = sliding_window_view(tile.mask, grid.patch_shape)[z, y, x]
    return PatchSample(block_indices[selected], activity[selected], pixels, mask)


def _concatenate_patches(samples: Sequence[PatchSample]) -> PatchSample:
    mask_shape = np.broadcast_shapes(*(sample.mask.shape[1:] for sample in samples))
    masks = [np.broadcast_to(sample.mask, (len(sample.mask), *mask_shape)) for sample in samples]
    return PatchSample(
        block_indices=np.concatenate([sample.block_indices for sample in samples]),
        activity=np.concatenate([sample.activity for sample in samples]),
        pixels=np.concatenate([sample.pixels for sample in samples]),
        mask=np.concatenate(masks),
    )


def merge_patch_samples(samples: Sequence[PatchSample], geometry: FrameGeometry) -> PatchSample:
    """Select patches from the samples of several tiles of one frame."""
    samples = [sample for sample in samples if len(sample.block_indices)] or samples[:1]
    if len(samples) == 1:
        return samples[0]
    candidates = _concatenate_patches(samples)
    return candidates[_select_patches(candidates, geometry)[0]]


def compute_patch_weights(patches: PatchSample, geometry: FrameGeometry) -> np.ndarray:
    """Return the sampling weight of each patch: the number of blocks that it represents."""
    grid = compute_patch_grid(geometry)
    if len(patches.block_indices) == prod(map(len, grid.starts)):
        return np.ones(len(patches.block_indices))
    return _select_patches(patches, geometry)[1]


def pool_patches(
    frames: Sequence[PatchSample], geometry: FrameGeometry
) -> tuple[PatchSample, np.ndarray]:
    """Return a bounded selection of the patches of several frames, and their sampling weights."""
    prior_weights = np.concatenate([compute_patch_weights(frame, geometry) for frame in frames])
    if len(frames) == 1:
        return frames[0], prior_weights
    patch_counts = [len(frame.mask) for frame in frames]
    indices = np.array([(i, j, 0) for i, count in enumerate(patch_counts) for j in range(count)])
    activities = np.concatenate([frame.activity for frame in frames])
    max_count = _MAX_POOLED_FRAMES * compute_patch_grid(geometry).patch_count
    keys = compute_quasi_random_keys(indices)
    selected, weights = select_by_priority(activities, keys, max_count, prior_weights)
    patches = _concatenate_patches([frames[i][np.array([j])] for i, j, _ in indices[selected]])
    return patches, prior_weights[selected] * weights
