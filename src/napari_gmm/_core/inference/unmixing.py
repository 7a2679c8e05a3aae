"""The fraction of each pixel that each class fills, by linear unmixing of two classes."""

import numpy as np

from napari_gmm._core.frame_fit import FrameFit
from napari_gmm._core.inference.opening import compute_axis_radii, dilate_mask
from napari_gmm._core.inference.preprocessing import TilePreprocessor
from napari_gmm._core.inference.scores import compute_channel_units
from napari_gmm._core.inference.smoothing import compute_neighbor_mean
from napari_gmm._core.numerics import F32
from napari_gmm._core.tile import FrameGeometry, Tile

UNMIXING_RADIUS = 2
# How far the local mean must lie towards another class, in standard deviations of the pixel's own:
# within UNMIXING_RADIUS of that class, and elsewhere, where it may be too thin to get a label.
_MIN_NEAR_DEVIATION = 0.6
_MIN_FAR_DEVIATION = 2.5


def compute_volume_fractions(
    tile: Tile, geometry: FrameGeometry, fit: FrameFit, class_indices: np.ndarray
) -> np.ndarray:
    """Return (K, Z, Y, X) fractions that sum to 1, or to 0 where `class_indices` is -1.

    A pixel is a mixture of its own class and at most one other, which is preferably nearby.
    Without evidence of another class it is pure, so noise does not add up to a volume.
    """
    is_member = class_indices == np.arange(len(fit.weights))[:, None, None, None]
    if len(is_member) < 2:
        return is_member.astype(F32)
    pure_means = fit.means if fit.pure_means is None else fit.pure_means
    unit = compute_channel_units(fit)
    means = (pure_means - pure_means[0]) / unit
    covariances = fit.covariances / unit / unit[:, None] + 1e-6 * np.eye(len(unit))
    pooled_covariance = np.tensordot(fit.weights, covariances, 1)
    values = TilePreprocessor(fit, geometry, pure_means[0], unit).preprocess_tile(tile)
    local_means = np.array([compute_neighbor_mean(channel, geometry.spacing) for channel in values])
    own = np.maximum(class_indices, 0)
    own_means = means.T.astype(F32).take(own, 1)
    radii = compute_axis_radii(UNMIXING_RADIUS, geometry.spacing)

    best_priority, best_fraction = np.zeros((2, *own.shape), F32)
    partners = own.copy()
    for index, mean in enumerate(means):
        # For each own class, the least-squares map from an offset to the fraction of this class.
        directions = np.linalg.solve(pooled_covariance, (mean - means).T).T
        squared_distances = (directions * (mean - means)).sum(1)
        unmixers = directions / np.maximum(squared_distances, 1e-12)[:, None]
        stds = np.sqrt(np.einsum("ka,kab,kb->k", unmixers, covariances, unmixers)).astype(F32)
        pixel_unmixers = unmixers.T.astype(F32).take(own, 1)
        fraction = np.clip(sum(pixel_unmixers * (values - own_means)), 0, 1)
        local_fraction = sum(pixel_unmixers * (local_means - own_means))
        is_near = dilate_mask(is_member[index], radii)
        min_deviation = np.where(is_near, F32(_MIN_NEAR_DEVIATION), F32(_MIN_FAR_DEVIATION))
        is_mixed = (local_fraction > min_deviation * stds.take(own)) & (fraction > 0)
        # The class that explains most of the offset wins. On one channel all explain it fully,
        # and the last term prefers the class of nearest intensity.
        explained = fraction * np.sqrt(squared_distances).astype(F32).take(own)
        priority = (is_near + explained / (1 + explained) + F32(0.01) * fraction) * is_mixed
        is_better = priority > best_priority
        np.copyto(best_priority, priority, where=is_better)
        np.copyto(best_fraction, fraction, where=is_better)
        partners[is_better] = index
    is_partner = partners == np.arange(len(means))[:, None, None, None]
    return is_member * (1 - best_fraction) + is_partner * best_fraction
