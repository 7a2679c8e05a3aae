"""Tests whether a frame contains anything other than shading and noise.

The null hypothesis is: a polynomial, plus row and column offsets, plus noise of any distribution
with a short correlation length. The residual is summed over blocks of 1, 2, 4, ... grid points
per axis, and the hypothesis is rejected if, at any block size, the variance or the extreme of the
sums exceeds what such noise can produce.
"""

from collections.abc import Iterator
from functools import lru_cache
from math import exp, log, prod, sqrt

import numpy as np
from numpy.polynomial.legendre import legvander

from napari_gmm._core.normalized_sample import NormalizedSample
from napari_gmm._core.tile import Index

_MIN_POINT_COUNT = 100  # with fewer points the test has no power, and structure is assumed
_DEGREE_BY_NDIM = {1: 6, 2: 5, 3: 4}  # of the polynomial, on each axis
_POINTS_PER_DEGREE = 7
_SHADING_TOLERANCE = 0.007  # the RMS residual of real shading, relative to its range
_MAX_NOISE_SIGMA = 1.85  # pixels; the grid's blur of sigma 1, combined with any resampling
_MAX_STD_TO_DETAIL = 2.5  # the std of noise over its median |values - blurred|, up to sigma^2 = 2
_MAX_OFFSET = 1.3  # in median second differences; 4 standard deviations of blurred offsets
_VARIANCE_MARGIN = 1.1  # for noise whose correlation is not Gaussian
_VARIANCE_Z_SCORE = 4.5
_PEAK_MARGIN = 3.0  # standard deviations beyond the expected maximum of Gaussian noise
# The blurred height of 3 to 4 adjacent outlier pixels, relative to `values - blurred` of one.
_OUTLIER_GAIN_BY_NDIM = {1: 1.8, 2: 0.55, 3: 0.55}
_MIN_BLOCK_COUNT = 30
_ROUNDING_ERROR = 1e-4


def has_structure(sample: NormalizedSample) -> bool:
    """Return whether the valid points of any frame and channel are more than shading and noise."""
    if sample.point_count < _MIN_POINT_COUNT:
        return True
    return any(
        _has_channel_structure(values, blurred, gradient, sample)
        for frames in zip(sample.values, sample.blurred, strict=True)
        for values, blurred, gradient in zip(*frames, sample.gradient, strict=True)
    )


def _has_channel_structure(
    values: np.ndarray, blurred: np.ndarray, gradient: np.ndarray, sample: NormalizedSample
) -> bool:
    """Apply the test to the (z, y, x) features of one channel of one frame."""
    is_valid = ~np.isnan(blurred)
    if not (point_count := int(np.count_nonzero(is_valid))):
        return False
    if point_count < is_valid.size:
        values, blurred, gradient = (np.where(is_valid, a, 0) for a in (values, blurred, gradient))
    weights = is_valid.astype(np.float32)
    ndim = sample.geometry.ndim
    shading = _fit_polynomial(blurred, weights, _DEGREE_BY_NDIM[ndim]) * weights
    residual = blurred - shading
    detail = values - blurred
    tolerance = _SHADING_TOLERANCE * np.ptp(_subsample(shading, is_valid)) + _ROUNDING_ERROR
    if min(blurred.shape[1:]) > _POINTS_PER_DEGREE:
        for axis in (1, 2):
            _remove_line_offsets(residual, detail, weights, axis)

    noise_variance, squared_sigma = _estimate_noise(residual, detail, gradient, point_count, sample)
    correlations = _estimate_noise_correlations(residual, sample.stride, squared_sigma)
    median_detail = _compute_median(np.abs(_subsample(detail, is_valid)))
    max_noise_std = _MAX_STD_TO_DETAIL * max(squared_sigma - 1, 1) * median_detail
    outlier_height = _OUTLIER_GAIN_BY_NDIM[ndim] * np.abs(detail).max()

    for sums, counts, block_shape in _iter_block_sums(residual, weights):
        is_used = counts > 0
        block_count = np.count_nonzero(is_used)
        magnitudes = np.abs(sums) / np.sqrt(counts + ~is_used)
        block_tolerance = tolerance * sqrt(point_count / block_count)
        margin = _VARIANCE_MARGIN + _VARIANCE_Z_SCORE * sqrt(2 / block_count)
        gain = prod(map(_compute_variance_gain, correlations, block_shape))
        max_variance = margin * gain * noise_variance + block_tolerance**2
        if np.vdot(magnitudes, magnitudes) > block_count * max_variance:
            return True
        robust_std = 1.48 * _compute_median(_subsample(magnitudes, is_used))
        if sums is residual:  # a hot pixel between grid points raises only `blurred`
            magnitudes = np.minimum(magnitudes, np.abs(residual + detail))
        max_z_score = sqrt(2 * log(block_count)) + _PEAK_MARGIN
        max_noise = max_z_score * min(robust_std, sqrt(gain) * max_noise_std)
        max_outlier = outlier_height * min(prod(block_shape), 2)
        if magnitudes.max() > max(max_noise, max_outlier) + 4 * block_tolerance:
            return True
    return False


def _estimate_noise(
    residual: np.ndarray,
    detail: np.ndarray,
    gradient: np.ndarray,
    point_count: int,
    sample: NormalizedSample,
) -> tuple[float, float]:
    """Return the variance of `residual`, and the variance sigma^2 of the noise's blur in pixels.

    Both are limited to what noise can have, as predicted from the highest frequencies, which
    objects barely affect. The formulas approximate white noise under a Gaussian blur of sigma.
    """
    axis_count = (np.greater(residual.shape, 1) / np.square(sample.geometry.spacing)).sum()
    detail_energy = float(np.vdot(detail, detail)) + 1e-30
    slope_gain = (axis_count + 2) / 4
    slope = abs(float(np.vdot(residual, detail))) / detail_energy
    slope = min(slope, (_MAX_NOISE_SIGMA**2 - 1) / slope_gain)
    squared_sigma = 1 + slope_gain * slope
    max_energy = 2 * squared_sigma * np.vdot(gradient, gradient) / axis_count
    if max(sample.stride) == 1:  # otherwise hot pixels between grid points bias `slope` downwards
        energy_ratio = 2.6 / axis_count * (slope + 0.03) * (1 + 2 * slope)
        max_energy = min(max_energy, energy_ratio * detail_energy)
    return min(np.vdot(residual, residual), max_energy) / point_count, squared_sigma


def _estimate_noise_correlations(
    residual: np.ndarray, stride: Index, squared_sigma: float
) -> list[float]:
    """Return the correlation of adjacent points on each axis, limited to that of the noise."""
    flat = residual.ravel()
    residual_energy = float(flat @ flat) + 1e-30
    correlations = []
    for axis, step in enumerate(stride):
        lag = prod(residual.shape[axis + 1 :])
        correlation = max(float(flat[lag:] @ flat[:-lag]) / residual_energy, 0)
        correlations.append(min(correlation, exp(-step * step / (4 * squared_sigma))))
    return correlations


def _compute_variance_gain(correlation: float, length: int) -> float:
    """Return var(sum) / length for `length` points of unit variance and Gaussian correlation."""
    lags = range(1, min(length, 8))
    return 1 + 2 * sum((1 - lag / length) * correlation ** (lag * lag) for lag in lags)


@lru_cache(maxsize=32)
def _compute_basis(length: int, max_degree: int) -> np.ndarray:
    """Return orthonormal polynomials on `length` points, as columns."""
    degree = min(max_degree, length // _POINTS_PER_DEGREE)
    return np.linalg.qr(legvander(np.linspace(-1, 1, length), degree)).Q.astype(np.float32)


def _fit_polynomial(values: np.ndarray, weights: np.ndarray, max_degree: int) -> np.ndarray:
    """Return the least-squares tensor-product polynomial of `values`, which are 0 at weight 0."""
    bases = [_compute_basis(length, max_degree) for length in values.shape]
    coefficients = _contract_axes(values, bases)
    if not weights.min():
        products = [(basis[:, :, None] * basis[:, None]).reshape(len(basis), -1) for basis in bases]
        moments = _contract_axes(weights, products).reshape(np.repeat(coefficients.shape, 2))
        gram = moments.transpose(0, 2, 4, 1, 3, 5).reshape(coefficients.size, -1)
        ridge = 1e-5 * weights.mean() * np.eye(len(gram))  # a mask can leave terms undetermined
        coefficients.flat[:] = np.linalg.solve(gram + ridge, coefficients.ravel())
    return _contract_axes(coefficients, [basis.T for basis in bases])


def _contract_axes(array: np.ndarray, matrices: list[np.ndarray]) -> np.ndarray:
    """Multiply each axis of a (z, y, x) array by its (old length, new length) matrix."""
    depth, height, width = (matrix.shape[1] for matrix in matrices)
    if array.size > depth * height * width:
        planes = matrices[1].T @ (array @ matrices[2])
        return (matrices[0].T @ planes.reshape(len(array), -1)).reshape(depth, height, width)
    planes = (matrices[0].T @ array.reshape(len(array), -1)).reshape(depth, *array.shape[1:])
    return matrices[1].T @ planes @ matrices[2]


def _remove_line_offsets(
    residual: np.ndarray, detail: np.ndarray, weights: np.ndarray, axis: int
) -> None:
    """Subtract the means along `axis` in place, up to the size of independent offsets.

    That size is estimated from the second differences of adjacent lines, so a bar or a step that
    spans the frame remains in `residual`.
    """
    counts = weights.sum(axis, keepdims=True)
    offsets = residual.sum(axis, keepdims=True) / np.maximum(counts, 1)
    detail_offsets = detail.sum(axis, keepdims=True) / np.maximum(counts, 1)
    differences = np.abs(np.diff((offsets + detail_offsets)[counts > 0], 2, append=[0, 0]))
    limit = _MAX_OFFSET * _compute_median(differences)
    residual -= offsets.clip(-limit, limit) * weights
    detail -= detail_offsets * weights


def _iter_block_sums(
    sums: np.ndarray, counts: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, list[int]]]:
    """Yield the sums of both arrays over blocks of doubling size, and the block shape."""
    block_shape = [1, 1, 1]
    while np.count_nonzero(counts > 0) >= _MIN_BLOCK_COUNT:
        yield sums, counts, block_shape
        for axis in np.flatnonzero(np.greater(sums.shape, 1)):
            stop = sums.shape[axis] // 2 * 2
            even, odd = ((*[slice(None)] * axis, slice(start, stop, 2)) for start in (0, 1))
            sums = sums[even] + sums[odd]
            counts = counts[even] + counts[odd]
            block_shape[axis] *= 2


def _subsample(values: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Return at least 1000 of the valid `values` at a regular stride, or all if there are fewer."""
    valid_values = values.ravel() if is_valid.all() else values[is_valid]
    return valid_values[:: len(valid_values) // 2000 | 1]


def _compute_median(values: np.ndarray) -> float:
    """Return the upper median of a flat array, in a fifth of the time of `np.median`."""
    return float(np.partition(values, len(values) // 2)[len(values) // 2])
