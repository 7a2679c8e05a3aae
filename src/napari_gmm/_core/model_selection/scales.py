"""One channel's sample at the two spatial scales on which candidates are scored."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from napari_gmm._core.bias_field import NormalizedCoordinates
from napari_gmm._core.blur import blur_block, compute_side_taps
from napari_gmm._core.model_selection.statistics import estimate_quantile
from napari_gmm._core.normalized_sample import NormalizedSample
from napari_gmm._core.numerics import F32

_MIN_COARSE_SIGMA = 2.5  # pixels
_MIN_COARSE_POINTS = 1000


@dataclass(frozen=True)
class ScaleSample:
    """(frames, z, y, x) values and gradient magnitudes under a Gaussian blur of `sigma` pixels."""

    values: np.ndarray
    gradient: np.ndarray
    coordinates: NormalizedCoordinates
    sigma: float

    @cached_property
    def typical_gradient(self) -> float:
        """The gradient away from edges. A share of the mean keeps it positive without noise."""
        mean = float(np.fmax(self.gradient, F32(0)).mean())
        return estimate_quantile(self.gradient, 0.5) + 0.1 * mean + 1e-4

    @cached_property
    def gradient_features(self) -> np.ndarray:
        """(5, n) functions of the gradient, in units of the typical gradient.

        The rows are the gradient, its excess over 2, an edge indicator, its log and that squared.
        """
        magnitudes = self.gradient.ravel() / F32(self.typical_gradient)
        logarithms = np.log(magnitudes + F32(0.3))
        excesses = np.maximum(magnitudes - 2, F32(0))
        edges = np.minimum(excesses / 3, F32(1))
        return np.array([magnitudes, excesses, edges, logarithms, np.square(logarithms)])


def create_fine_scale(sample: NormalizedSample) -> ScaleSample:
    return ScaleSample(sample.blurred[0], sample.gradient, sample.coordinates, 1.0)


def create_scales(sample: NormalizedSample) -> list[ScaleSample]:
    """Return the fine scale and, if the sample is large enough, the coarse one."""
    fine = create_fine_scale(sample)
    if sample.point_count < _MIN_COARSE_POINTS:
        return [fine]
    steps = np.multiply(sample.stride, sample.geometry.spacing)
    sigma = max(_MIN_COARSE_SIGMA, steps[-1])
    taps = tuple(compute_side_taps(sigma / step) for step in steps)
    blurred = np.array([blur_block(frame, taps) for frame in fine.values])
    axes = [axis for axis in range(3) if blurred.shape[axis + 1] > 4]
    # The blur makes every second point redundant, and is one-sided at the border.
    centers = [slice(1, -1, 2) if axis in axes else slice(None) for axis in range(3)]
    squares = np.zeros_like(blurred[:, *centers])
    for axis in axes:
        after = blurred[:, *centers[:axis], 2::2, *centers[axis + 1 :]]
        before = blurred[:, *centers[:axis], :-2:2, *centers[axis + 1 :]]
        squares += np.square((after - before) / F32(2 * steps[axis]))
    coordinates = tuple(
        line[center].copy() for line, center in zip(sample.coordinates, centers, strict=True)
    )
    values = blurred[:, *centers] + 0 * squares
    return [fine, ScaleSample(values, np.sqrt(squares), coordinates, float(np.hypot(sigma, 1)))]
