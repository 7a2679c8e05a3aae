"""Patch sampling: tiling invariance, coverage and sampling weights."""

from dataclasses import fields

import numpy as np
import pytest

from napari_gmm._core.sampling.patches import (
    compute_patch_grid,
    compute_patch_halo,
    compute_patch_weights,
    get_patch_box,
    merge_patch_samples,
    sample_patches,
)
from napari_gmm._core.tile import Box, FrameGeometry, Tile


def make_frame(shape, masked=False, spacing=(1.0, 1.0, 1.0)):
    rng = np.random.default_rng(0)
    pixels = rng.integers(100, 110, (1, *shape), dtype=np.uint16)
    pixels[..., : shape[2] // 3] = 100  # ties in activity
    if not masked:
        return Tile.from_frame(pixels), FrameGeometry.from_shape(shape, spacing)
    region = Box(tuple(size // 5 for size in shape), tuple(size - size // 7 for size in shape))
    mask = np.zeros(shape, bool)
    mask[region.get_slices(Box((0, 0, 0), shape))] = rng.random(region.shape) < 0.9
    return Tile.from_frame(pixels, mask), FrameGeometry(shape, spacing, region, int(mask.sum()))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("shape", "spacing", "tile_shape"),
    [
        ((1, 700, 611), (1.0, 1.0, 1.0), (1, 130, 77)),
        ((1, 30, 25), (1.0, 1.0, 1.0), (1, 7, 9)),
        ((1, 1, 90_000), (1.0, 1.0, 1.0), (1, 1, 7001)),
        ((50, 110, 120), (1.0, 1.0, 1.0), (13, 50, 64)),
        ((30, 150, 140), (3.0, 1.0, 1.0), (4, 150, 33)),
    ],
)
def test_patch_sample_is_invariant_to_tiling(shape, spacing, tile_shape, masked):
    tile, geometry = make_frame(shape, masked, spacing)
    halo = compute_patch_halo(geometry)
    tile_samples = [
        sample_patches(tile.get_subtile(box, halo), geometry)
        for box in tile.box.split_by_shape(tile_shape)
    ]
    partial_samples = [
        merge_patch_samples(tile_samples[start::2][::-1], geometry) for start in (1, 0)
    ]
    actual = merge_patch_samples(partial_samples, geometry)
    expected = sample_patches(tile, geometry, threads=2)
    for field in fields(expected):
        np.testing.assert_array_equal(getattr(actual, field.name), getattr(expected, field.name))


def test_patch_cores_partition_small_frame():
    tile, geometry = make_frame((1, 100, 131))
    grid = compute_patch_grid(geometry)
    patches = sample_patches(tile, geometry)
    coverage_counts = np.zeros(geometry.shape, int)
    for block_index, pixels in zip(patches.block_indices, patches.pixels, strict=True):
        slices = get_patch_box(block_index, grid).get_slices(tile.box)
        np.testing.assert_array_equal(pixels[0], tile.pixels[0][slices])
        coverage_counts[slices] += np.outer(
            grid.core_masks[1][block_index[1]], grid.core_masks[2][block_index[2]]
        )
    assert (coverage_counts == 1).all()
    assert (compute_patch_weights(patches, geometry) == 1).all()


def test_sampling_weights_compensate_for_unsampled_blocks():
    pixels = np.random.default_rng(0).normal(size=(1, 1, 1200, 1200))
    pixels[..., :400] *= 10
    geometry = FrameGeometry.from_shape(pixels.shape[1:])
    patches = sample_patches(Tile.from_frame(pixels), geometry)
    weights = compute_patch_weights(patches, geometry)
    has_high_variance = patches.block_indices[:, 2] < 17
    assert patches.pixels.size < pixels.size / 5
    assert weights[has_high_variance].sum() == pytest.approx(50 * 17, rel=0.15)
    assert weights[~has_high_variance].sum() == pytest.approx(50 * 33, rel=0.15)
