"""Derives the blur, the smoothing weight and the peak-relative boundary from the selected level."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from napari_gmm._core.frame_fit import PeakRelativeThreshold
from napari_gmm._core.model_selection.statistics import estimate_quantile
from napari_gmm._core.tile import FrameGeometry

# The constants in this module maximize the Dice of labeled and generated images.
PEAK_FACTOR = 1.2  # an object's peak must exceed this multiple of the selected level
PEAK_RADIUS = 3.0  # pixels
_MAX_BLUR = 2.5  # pixels, at the fine scale
_MIN_NOISINESS = 0.12  # below this, smoothing changes no label and doubles the time


@dataclass(frozen=True)
class CorrectedPoints:
    """Flat point features, scaled so that the background mean is 0 and the level is 1."""

    values: np.ndarray
    blurred: np.ndarray
    gradient: np.ndarray
    is_object: np.ndarray  # the points are stratified by this
    area: float  # the fraction of the frame that the objects cover

    @cached_property
    def contrast(self) -> float:
        """The median value of the objects."""
        return max(estimate_quantile(self.blurred[self.is_object], 0.5), 1.0)

    @cached_property
    def is_on_boundary(self) -> np.ndarray:
        return np.abs(self.blurred - 1) < self.gradient

    @cached_property
    def thinness(self) -> float:
        """The fraction of the smaller class that lies on the boundary, where a blur erodes it."""
        is_minority = self.is_object == (self.area < 0.5)
        return float(self.is_on_boundary[is_minority].sum() / max(is_minority.sum(), 1))

    def estimate_noise(self) -> float:
        """Return the pixel noise away from edges, in the noisier of the two classes."""
        details = self.values - self.blurred
        is_background = ~self.is_object
        max_gradient = estimate_quantile(self.gradient[is_background], 0.5)
        is_flat = is_background & (self.gradient <= max(max_gradient, self.contrast / 10))
        # A clipped or quantized background hides its noise from a median.
        noise = 0.68 * estimate_quantile(np.abs(details[is_flat]), 0.9)
        max_gradient = estimate_quantile(self.gradient[self.is_object], 0.3)
        interior_details = details[self.is_object & (self.gradient <= max_gradient)]
        if len(interior_details) < 6:
            return noise
        # The median detail is the objects' own profile, and a third of the rest is texture.
        deviations = np.abs(interior_details - estimate_quantile(interior_details, 0.5))
        return max(noise, 1.1 * estimate_quantile(deviations, 0.5))


def select_blur_and_smoothing(
    points: CorrectedPoints, geometry: FrameGeometry, coarse_weight: float
) -> tuple[float, float]:
    """Return more of both for more noise. A volume needs less, as a voxel has more neighbors."""
    rarity = np.sqrt(-np.log(min(points.area, 1 - points.area) + 1e-7) / 1.5)
    noisiness = 2 * points.estimate_noise() / points.contrast * rarity
    depth = 1 / max(geometry.spacing) ** 2 if geometry.ndim == 3 else 0.0
    blur = min(1.7 * noisiness**0.6 / (1 + 2 * depth), _MAX_BLUR)
    blur /= 1 + 1.8 * blur * points.thinness
    # The level was selected on blurred values, so single pixels of noise must not reach it.
    details = (points.values - points.blurred)[points.blurred < 0.5]
    blur = max(blur, min(0.6 * estimate_quantile(details, 0.995), 1.5) / (1 + depth / 2))
    blur += coarse_weight * (min(2.3 + 0.3 * noisiness, 3.5) - blur)
    smoothing = 4.6 / (1 + 2 * depth) * (1 - 0.85 * points.thinness**2)
    return round(float(blur), 2), round(
        smoothing * min(max(float(noisiness) / _MIN_NOISINESS - 1, 0), 1), 2
    )


def derive_peak_relative_threshold(
    points: CorrectedPoints, background_index: Literal[0, 1], blur: float
) -> PeakRelativeThreshold:
    """Return the boundary rule for objects whose peak exceeds 1."""
    spread = 1.48 * estimate_quantile(np.abs(points.blurred[~points.is_object]), 0.5)
    typical_peak = max(estimate_quantile(points.values[points.is_object], 0.7), 1)
    edge_gradient = estimate_quantile(points.gradient[points.is_on_boundary], 0.5) or 0.4
    # A blur wider than the scored scales' removes noise that the selected level had to clear.
    floor = min(max(0.52, 2.1 * spread), 1 / PEAK_FACTOR - 0.07 * max(blur - _MAX_BLUR, 0))
    # A soft object keeps rising well inside its outline, so its boundary level is lower.
    fraction = 0.39 * typical_peak**-0.13 * min(max((2.5 * edge_gradient) ** 0.25, 0.7), 1.12)
    fraction += (0.5 - fraction) * min(max(blur - 1.1, 0), 1) / 3  # our own blur is symmetric
    return PeakRelativeThreshold(
        ground=background_index,
        share=0.77 * fraction,
        lift=0.23 * fraction * typical_peak,  # one pixel's peak is noisy
        floor=floor,
        # Under the ceiling, a bright speck in an object cannot cut a hole around itself.
        ceiling=max(floor, 0.49 * typical_peak**0.83),
        radius=PEAK_RADIUS,
    )
