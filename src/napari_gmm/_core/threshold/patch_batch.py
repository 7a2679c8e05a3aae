"""Combines sampled patches into one interleaved array of normalized values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from napari_gmm._core.bias_field import compute_box_coordinates, remove_bias_field
from napari_gmm._core.frame_fit import BiasField
from napari_gmm._core.normalization import IntensityNormalization
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._core.sampling.patches import compute_patch_grid, get_patch_box, pool_patches
from napari_gmm._core.threshold.edges import (
    NeighborOffsets,
    compute_neighbor_offsets,
    interleave_images,
    strip_nan_border,
)


class PatchBatch(NamedTuple):
    """N patches in the interleaved layout of `edges.py`."""

    values: np.ndarray  # (Z, Y, X, N) normalized values
    core_mask: np.ndarray  # (Z * Y * X * N,) False in the margins, which other patches cover
    sampling_weights: np.ndarray  # (N,) the number of blocks that each patch represents
    offsets: NeighborOffsets
    spacing: tuple[float, ...]  # infinite on axes of length 1
    pixel_count: int  # of all sampled frames


def build_patch_batch(
    samples: Sequence[FrameSample], normalization: IntensityNormalization, field: BiasField | None
) -> PatchBatch:
    """Return the normalized patches of `samples`, with `field` removed."""
    geometry = samples[0].geometry
    grid = compute_patch_grid(geometry)
    patches, sampling_weights = pool_patches([sample.patches for sample in samples], geometry)
    pixels = patches.pixels[:, 0]
    is_valid = patches.mask
    if normalization.padding is not None:
        is_valid = is_valid & (pixels != normalization.padding)
    if field is not None:
        boxes = [get_patch_box(block_index, grid) for block_index in patches.block_indices]
        corrected_patches = [
            remove_bias_field(patch, field, compute_box_coordinates(box, geometry))
            for patch, box in zip(patches.pixels, boxes, strict=True)
        ]
        pixels = np.concatenate(corrected_patches)
    values = replace(normalization, padding=None).normalize_pixels(pixels[None])[0]
    if not is_valid.all():
        np.copyto(values, np.nan, where=~is_valid)
    interleaved = interleave_images(values)
    z, y, x = (
        np.ascontiguousarray(masks[indices].T)
        for masks, indices in zip(grid.core_masks, patches.block_indices.T, strict=True)
    )
    core_mask = np.zeros(interleaved.shape, bool)
    strip_nan_border(core_mask)[:] = z[:, None, None] & y[:, None] & x
    return PatchBatch(
        values=interleaved,
        core_mask=core_mask.ravel(),
        sampling_weights=sampling_weights,
        offsets=compute_neighbor_offsets(interleaved.shape, geometry.spacing),
        spacing=tuple(np.where(np.array(grid.patch_shape) > 1, geometry.spacing, np.inf).tolist()),
        pixel_count=geometry.pixel_count * len(samples),
    )
