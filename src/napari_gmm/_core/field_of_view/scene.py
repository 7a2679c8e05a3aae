"""The part of a frame's sample that is not excluded yet, as one intensity channel."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, gcd

import numpy as np
from scipy import ndimage as ndi

from napari_gmm._core.field_of_view.polytope import (
    AxisCoordinates,
    compute_box_surround_mask,
    compute_surround_mask,
    expand_polytope,
)
from napari_gmm._core.frame_fit import Surround
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._core.sampling.grid_sample import FEATURE_RADIUS
from napari_gmm._core.sampling.patches import compute_patch_grid, get_patch_box

_SUBSAMPLE_SIZE = 3000


def average_channels(channels: np.ndarray) -> np.ndarray:
    """Return the mean over the first axis, which is a view if there is one channel."""
    return channels[0] if len(channels) == 1 else channels.mean(0)


def get_subsample(values: np.ndarray) -> np.ndarray:
    """Return a few thousand of `values`, at a stride that visits every column."""
    stride = values.size // _SUBSAMPLE_SIZE + 1
    while gcd(stride, values.shape[-1]) > 1:
        stride += 1
    return values.ravel()[::stride]


def sort_finite(values: np.ndarray) -> np.ndarray:
    """Return the finite `values` in ascending order."""
    return np.sort(values[np.isfinite(values)])


def get_quantile(sorted_values: np.ndarray, fraction: float) -> float:
    """Return a quantile of ascending values, or NaN if there are none."""
    count = len(sorted_values)
    return float(sorted_values[round(fraction * (count - 1))]) if count else np.nan


def find_largest_component(mask: np.ndarray) -> np.ndarray:
    """Return the mask of the largest connected component of `mask`."""
    labels, _ = ndi.label(np.squeeze(mask))
    sizes = np.bincount(labels.ravel(), minlength=2)
    return (labels == 1 + sizes[1:].argmax()).reshape(mask.shape)


@dataclass(frozen=True)
class Scene:
    """A `FrameSample`, with (z, y, x) channel means of its grid that are NaN where excluded."""

    sample: FrameSample

    @cached_property
    def values(self) -> np.ndarray:
        return average_channels(self.sample.grid.values)

    @cached_property
    def blurred(self) -> np.ndarray:
        return average_channels(self.sample.grid.blurred_values)

    @cached_property
    def is_valid(self) -> np.ndarray:
        return ~np.isnan(self.values)

    @cached_property
    def point_count(self) -> int:
        return int(np.count_nonzero(self.is_valid))

    @cached_property
    def extremes(self) -> tuple[float, float]:
        return float(np.fmin.reduce(self.values, None)), float(np.fmax.reduce(self.values, None))

    @cached_property
    def sorted_blurred(self) -> np.ndarray:
        return sort_finite(get_subsample(self.blurred))

    @cached_property
    def gradient(self) -> np.ndarray:
        return average_channels(self.sample.grid.gradient_magnitude)

    @cached_property
    def patch_values(self) -> np.ndarray:
        """The (N, z, y, x) channel mean of the patches, including their masked pixels."""
        return average_channels(self.sample.patches.pixels.swapaxes(0, 1))

    @cached_property
    def coordinates(self) -> AxisCoordinates:
        grid = self.sample.grid
        axes = zip(
            grid.layout.first, grid.layout.stride, grid.start, self.values.shape, strict=True
        )
        return [first + step * np.arange(start, start + size) for first, step, start, size in axes]

    def exclude_intensities(self, low: float, high: float, keep_neighbors: bool = False) -> Scene:
        """Exclude the pixels from `low` to `high`, and those whose blurred value includes one.

        With `keep_neighbors`, the latter stay, and their own value replaces the blurred one.
        """
        radii = [ceil(FEATURE_RADIUS / step) for step in self.sample.grid.layout.stride]
        grid_mask = (self.values >= low) & (self.values <= high)
        patch_mask = (self.patch_values >= low) & (self.patch_values <= high)
        is_near = dilate_mask(grid_mask, radii)
        if not keep_neighbors:
            return self._exclude(is_near, dilate_mask(patch_mask, [0] + [FEATURE_RADIUS] * 3))
        rest = self._exclude(grid_mask, patch_mask)
        np.copyto(rest.sample.grid.blurred_values, rest.sample.grid.values, where=is_near)
        return rest

    def exclude_surround(self, surround: Surround) -> Scene:
        """Exclude the pixels in `surround`, and those whose blurred value includes one."""
        surround = Surround(
            inner=expand_polytope(surround.inner, -FEATURE_RADIUS),
            outer=expand_polytope(surround.outer, FEATURE_RADIUS),
        )
        patch_grid = compute_patch_grid(self.sample.geometry)
        patch_mask = np.empty(self.patch_values.shape, bool)
        for mask, block_index in zip(patch_mask, self.sample.patches.block_indices, strict=True):
            mask[:] = compute_box_surround_mask([surround], get_patch_box(block_index, patch_grid))
        return self._exclude(compute_surround_mask([surround], self.coordinates), patch_mask)

    def _exclude(self, grid_mask: np.ndarray, patch_mask: np.ndarray) -> Scene:
        sample = self.sample
        grid = replace(sample.grid, features=np.where(grid_mask, np.nan, sample.grid.features))
        patches = replace(sample.patches, mask=sample.patches.mask & ~patch_mask)
        return Scene(replace(sample, grid=grid, patches=patches))


def dilate_mask(mask: np.ndarray, radii: list[int]) -> np.ndarray:
    """Return the dilation by a box, in a tenth of the time of `ndi.maximum_filter`."""
    mask = mask.copy()
    for axis, radius in enumerate(radii):
        lines = np.moveaxis(mask, axis, 0)
        for _ in range(radius):
            lines[1:] |= lines[:-1]
            lines[:-1] |= lines[1:]
    return mask
