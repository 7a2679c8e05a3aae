"""Estimates the intensity of the pixels that one class fills, which unmixing needs.

A class mean includes mixed pixels, so for thin structures it lies too close to the other classes.
"""

import numpy as np
from scipy import ndimage as ndi

from napari_gmm._core.bias_field import correct_grid_sample
from napari_gmm._core.constraints import classify_pixels
from napari_gmm._core.frame_fit import FrameFit
from napari_gmm._core.sampling.frame_sample import FrameSample

_MAX_POINT_COUNT = 16_000
_MIN_POINT_COUNT = 30  # of a class; with fewer, its mean is kept
_BINS_PER_GAP = 48  # between the class and the nearest other one
_BANDWIDTH = 2.5  # bins
_MIN_MODE_HEIGHT = 0.25  # relative to the highest mode of the class


def with_pure_means(fit: FrameFit, sample: FrameSample) -> FrameFit:
    """Return `fit` with the mode of each class, or for the two outer classes the outermost one."""
    if len(fit.weights) < 2:
        return fit
    values = correct_grid_sample(sample, fit).reshape(fit.means.shape[1], -1)
    values = values[:, :: values.shape[1] // _MAX_POINT_COUNT | 1]
    values = values.compress(np.isfinite(values).all(0), 1)
    class_indices = classify_pixels(values, fit)
    pure_means = fit.means.copy()
    for index, mean in enumerate(fit.means):
        gaps = mean - np.delete(fit.means, index, 0)
        gap = gaps[np.abs(gaps).sum(1).argmin()]
        members = values.compress(class_indices == index, 1) - mean[:, None]
        if members.shape[1] < _MIN_POINT_COUNT or not gap.any():
            continue
        direction = gap / np.abs(gap).max()
        positions = direction @ members / (direction @ gap)  # -1 at the nearest other class
        is_in_range = np.abs(positions) < 1
        bins = ((positions[is_in_range] + 1) * _BINS_PER_GAP).astype(int)
        if not bins.size:
            continue
        density = ndi.gaussian_filter1d(np.bincount(bins) * 1.0, _BANDWIDTH, mode="constant")
        min_height = _MIN_MODE_HEIGHT if index in (0, len(fit.means) - 1) else 1
        is_mode = density >= np.maximum(
            ndi.maximum_filter1d(density, 3), min_height * density.max()
        )
        is_pure = np.abs(bins - np.flatnonzero(is_mode)[-1]) <= _BANDWIDTH
        if is_pure.any():
            pure_means[index] += members[:, is_in_range][:, is_pure].mean(1)
    return fit.model_copy(update={"pure_means": pure_means})
