"""The only input of a fit: a bounded sample of a frame, collected tile by tile in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from napari_gmm._core.sampling.grid_sample import (
    FEATURE_RADIUS,
    GRID_POINT_COUNT,
    GridSample,
    merge_grid_samples,
    sample_grid,
)
from napari_gmm._core.sampling.patches import (
    PatchSample,
    compute_patch_halo,
    merge_patch_samples,
    sample_patches,
)
from napari_gmm._core.tile import FrameGeometry, Index, Tile
from napari_gmm._settings import Settings

_POINT_COUNT_WITHOUT_FIELD = 10_000  # sufficient for the histogram and the noise estimate
_MAX_STRIDE = 16  # pixels; the tiles of a mosaic each have their own vignette
_MAX_POINT_COUNT = 2**22


@dataclass(frozen=True)
class FrameSample:
    """Pixels on a regular grid and full-resolution patches, from all or part of one frame."""

    geometry: FrameGeometry
    grid: GridSample
    patches: PatchSample


def compute_sample_halo(geometry: FrameGeometry, settings: Settings) -> Index:
    """Return the halo that `sample_tile` needs."""
    return tuple(
        min(max(FEATURE_RADIUS, patch_halo), size - 1)
        for patch_halo, size in zip(compute_patch_halo(geometry), geometry.shape, strict=True)
    )


def _select_point_count(geometry: FrameGeometry, settings: Settings) -> int:
    """Return the size of the grid, which must resolve the bias field and any rare targets."""
    if settings.method == "threshold" and not settings.remove_background:
        return _POINT_COUNT_WITHOUT_FIELD
    point_count = GRID_POINT_COUNT * (4 if settings.targets == "rare" else 1)
    if geometry.ndim == 2:
        point_count = max(point_count, min(geometry.pixel_count // _MAX_STRIDE**2, 2**19))
    if window := getattr(settings, "window", None):
        node_count = geometry.pixel_count * prod(geometry.spacing) / (window / 3) ** geometry.ndim
        point_count = max(point_count, min(int(node_count), _MAX_POINT_COUNT))
    return point_count


def sample_tile(
    tile: Tile, geometry: FrameGeometry, settings: Settings, threads: int = 1
) -> FrameSample:
    """Sample the core of a tile.

    Parameters
    ----------
    tile : Tile
        The pixels, with the halo from `compute_sample_halo` except at the frame's borders.
    geometry : FrameGeometry
        The geometry of the tile's frame.
    settings : Settings
        The settings of the fit. The grid is denser if a bias field will be fitted.
    threads : int
        The maximum number of threads.

    Returns
    -------
    FrameSample
        The tile's contribution to the sample of its frame.
    """
    point_count = _select_point_count(geometry, settings)
    grid = sample_grid(tile, geometry, threads, point_count)
    return FrameSample(geometry, grid, sample_patches(tile, geometry, threads))


def merge_samples(samples: Sequence[FrameSample]) -> FrameSample:
    """Merge the samples of tiles of one frame. The operation is associative and commutative."""
    geometry = samples[0].geometry
    grid = merge_grid_samples([sample.grid for sample in samples])
    patches = merge_patch_samples([sample.patches for sample in samples], geometry)
    return FrameSample(geometry, grid, patches)
