"""Selects the number of classes for `classes="auto"`."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage as ndi
lazy from scipy.signal import find_peaks

from napari_gmm._core.mixture.fit import sample_corrected_points
from napari_gmm._core.normalization import IntensityNormalization
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._settings import MAX_CLASSES, LocalGmmSettings

_FIELD_CLASS_COUNT = 5  # spare classes do not harm the field, but missing ones do
_MAX_GRADIENT = 0.015  # of the intensity range per pixel
_BIN_WIDTH = 0.01  # of the intensity range
_BANDWIDTH = 2.0  # bins
_BANDWIDTH_PER_STEP = 0.6
_MIN_PROMINENCE = 0.15  # of a mode's height
_MIN_Z_SCORE = 2.5  # of a mode's prominence, against the sampling noise
_MIN_HEIGHT = 0.001  # relative to the highest mode


def select_class_count(
    samples: Sequence[FrameSample],
    settings: LocalGmmSettings,
    normalization: IntensityNormalization,
) -> int:
    """Return the number of modes, from 2 to 16, in the histogram of flat, corrected pixels.

    With several channels it is the largest number along a principal axis. `settings.classes` is
    ignored.
    """
    points, _ = sample_corrected_points(samples, settings, normalization, _FIELD_CLASS_COUNT)
    weights = points.compute_flatness(_MAX_GRADIENT, 4)
    values = points.values.clip(-4, 4)
    axes = np.linalg.eigh(np.atleast_2d(np.cov(values, bias=True, aweights=weights)))[1].T[-3:]
    # In coarsely quantized values, such as photon counts, each integer would be a mode.
    step = min(map(_find_quantization_step, samples[0].grid.values, normalization.unit))
    bandwidth = max(_BANDWIDTH, _BANDWIDTH_PER_STEP * step / _BIN_WIDTH)
    count = max(
        _count_modes(axis @ values / np.abs(axis).sum(), weights, bandwidth) for axis in axes
    )
    return min(max(count, 2), MAX_CLASSES)


def _find_quantization_step(values: np.ndarray, unit: float) -> float:
    """Return the smallest difference between distinct `values`, in `unit`, or 0."""
    differences = np.diff(np.unique(values[np.isfinite(values)]))
    return float(differences.min() / unit) if len(differences) else 0.0


def _count_modes(values: np.ndarray, weights: np.ndarray, bandwidth: float) -> int:
    bins = ((values - values.min()) / _BIN_WIDTH).astype(int)
    density, squares = (
        ndi.gaussian_filter1d(np.pad(np.bincount(bins, w), 1), bandwidth, mode="constant")
        for w in (weights, np.square(weights))
    )
    standard_errors = np.sqrt(squares / (2 * np.sqrt(np.pi) * bandwidth))
    prominence = np.maximum(_MIN_PROMINENCE * density, _MIN_Z_SCORE * standard_errors)
    return len(find_peaks(density, height=_MIN_HEIGHT * density.max(), prominence=prominence)[0])
