"""The mask of the pixels that selective sampling selects. Local, like `apply_fit`."""

import numpy as np

from napari_gmm._core.frame_fit import FrameFit
from napari_gmm._core.inference.preprocessing import TilePreprocessor
from napari_gmm._core.threshold.edge_significance import DEFAULT_EDGE_SCALE
from napari_gmm._core.threshold.edges import (
    MAX_RUN_LENGTH,
    compute_neighbor_offsets,
    find_edges,
    interleave_images,
    select_edge_ends,
    strip_nan_border,
)
from napari_gmm._core.threshold.patch_filters import (
    apply_edge_blur,
    clip_speckles,
    compute_edge_blur_radius,
)
from napari_gmm._core.tile import FrameGeometry, Index, Tile
from napari_gmm._settings import MAX_BLUR, Settings

_SUBTILE_PIXELS = 2**21
_DEFAULT_STRENGTH = 0.03  # L0 as a fraction of the class contrast, for a fit without edge_strength


def _compute_halo(scale: float, geometry: FrameGeometry) -> Index:
    # From a neighbour of one end to the Laplacian past the other end, plus the speckle filter.
    edge_radius = 2 * MAX_RUN_LENGTH + 5
    blur_radii = compute_edge_blur_radius(scale, geometry.spacing)
    return tuple(
        min(edge_radius + blur_radius, size - 1)
        for blur_radius, size in zip(blur_radii, geometry.shape, strict=True)
    )


def compute_edge_halo(geometry: FrameGeometry, settings: Settings) -> Index:
    """Return the largest halo that `compute_edge_mask` needs for any fit."""
    return _compute_halo(MAX_BLUR, geometry)


def compute_edge_mask(
    tile: Tile, geometry: FrameGeometry, fit: FrameFit, settings: Settings
) -> np.ndarray:
    """Return a (Z, Y, X) mask of the core's pixels that remain after step 4, with the fit's L0."""
    mask = np.zeros(tile.core.shape, bool)
    if len(fit.weights) < 2:
        return mask
    scale = float(fit.chosen.get("edge_scale", DEFAULT_EDGE_SCALE))
    for core in (tile.core & geometry.region).split_into_subtiles(_SUBTILE_PIXELS):
        subtile = tile.get_subtile(core, _compute_halo(scale, geometry))
        subtile = subtile.crop_to_region(geometry.region)
        subtile_mask = _mark_edge_pixels(subtile, geometry, fit, scale, settings.published)
        mask[core.get_slices(tile.core)] = subtile_mask[core.get_slices(subtile.box)]
    return mask


def _mark_edge_pixels(
    tile: Tile, geometry: FrameGeometry, fit: FrameFit, scale: float, published: bool
) -> np.ndarray:
    contrast = fit.means[-1] - fit.means[0]
    preprocessor = TilePreprocessor(fit, geometry, fit.means[0], contrast)
    values = interleave_images(preprocessor.preprocess_tile(tile))
    offsets = compute_neighbor_offsets(values.shape, geometry.spacing)
    if not published:
        values = clip_speckles(values, offsets.neighbors)[0]
    strength = float(fit.chosen.get("edge_strength", _DEFAULT_STRENGTH * contrast[0])) / contrast[0]
    blurred = apply_edge_blur(values, scale, geometry.spacing)
    edges = find_edges(blurred.ravel(), np.ones(values.size, bool), offsets, published)
    mask = np.zeros(values.shape, bool)
    mask.ravel()[edges.ends[select_edge_ends(edges, offsets, strength, published)]] = True
    return strip_nan_border(mask)[..., 0]
