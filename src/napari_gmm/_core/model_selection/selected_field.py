"""Converts the selected background into a `BiasField`, and measures the points under it."""

from dataclasses import dataclass

import numpy as np

from napari_gmm._core.bias_field import MIN_GAIN, remove_bias_field_in_place
from napari_gmm._core.frame_fit import BiasField
from napari_gmm._core.model_selection.backgrounds import FLAT, SMOOTH, Background
from napari_gmm._core.model_selection.boundary import CorrectedPoints
from napari_gmm._core.model_selection.illumination import estimate_gain_slope
from napari_gmm._core.model_selection.node_grid import compute_frame_length
from napari_gmm._core.model_selection.selection import Selection
from napari_gmm._core.model_selection.statistics import estimate_quantile
from napari_gmm._core.normalization import IntensityNormalization
from napari_gmm._core.normalized_sample import NormalizedSample
from napari_gmm._core.numerics import F32

_POINTS_PER_CLASS = 2000
_BLOCKS_PER_AXIS = 7
_MAX_BLOCK_SIZE = 170.0  # pixels
_MAX_CONTRAST = 3  # times the median of the objects; limits the influence of debris


@dataclass(frozen=True)
class SelectedField:
    """A field, and a sample under it. All attributes but `field` are in normalized units."""

    field: BiasField | None
    polarity: int
    background_mean: float
    height: float  # of the selected level above the background, at a gain of 1
    heights: np.ndarray  # of the blurred values, flattened
    gains: np.ndarray  # at the points of one frame, flattened

    def estimate_illumination(
        self, smooth_background: Background, sample: NormalizedSample, zero: float
    ) -> np.ndarray:
        """Return the gain at the nodes. `zero` is the intensity 0 in normalized units."""
        shift = smooth_background.shift * F32(1 + smooth_background.slope * self.background_mean)
        contrast = _measure_contrast(self.heights, self.gains, self.height)
        contrast *= contrast > self.height  # objects that only the gain reveals would confirm it
        block_size = compute_frame_length(sample.geometry) / _BLOCKS_PER_AXIS
        slope = estimate_gain_slope(
            shift, contrast, sample, block_size, self.background_mean - zero
        )
        return 1 + slope * shift.astype(float)

    def gather_points(self, sample: NormalizedSample, level: float) -> CorrectedPoints:
        """Return a stratified subsample of both sides of `level` times `height`."""
        unit = F32(level * self.height)
        sides = [np.flatnonzero(self.heights <= unit), np.flatnonzero(self.heights > unit)]
        indices = np.hstack([side[:: len(side) // _POINTS_PER_CLASS | 1] for side in sides])
        divisors = self.gains[indices % len(self.gains)] * unit
        blurred = self.heights[indices] / unit
        details = sample.values.take(indices) - sample.blurred.take(indices)
        return CorrectedPoints(
            values=blurred + self.polarity * details / divisors,
            blurred=blurred,
            gradient=sample.gradient.take(indices) / divisors,
            is_object=self.heights[indices] > unit,
            area=len(sides[1]) / sample.point_count,
        )


def _measure_contrast(heights: np.ndarray, gains: np.ndarray, height: float) -> np.ndarray:
    """Return the (frames, points) uncorrected heights of the objects, and 0 elsewhere."""
    is_object = heights > height
    max_contrast = _MAX_CONTRAST * estimate_quantile(heights[is_object], 0.5)
    contrast = np.fmin(heights, F32(max_contrast)) * is_object
    return contrast.reshape(-1, len(gains)) * gains


def build_selected_field(
    selection: Selection, sample: NormalizedSample, normalization: IntensityNormalization
) -> SelectedField:
    """Return the field of `selection`, with its pivot at the background mean."""
    background = selection.background
    polarity = selection.polarity
    mean = polarity * selection.compute_mean(selection.candidates.background_mean)
    mean_gain = max(1 + background.slope * mean, MIN_GAIN)
    shift = background.shift * F32(mean_gain)
    slope = background.slope / mean_gain

    def correct_points(slope: float) -> tuple[np.ndarray, np.ndarray]:
        heights = sample.blurred.ravel() - F32(mean)
        shifts = remove_bias_field_in_place(heights, shift, sample.coordinates, 0.0, slope)
        return heights * F32(polarity), np.maximum(1 + F32(slope) * shifts, F32(MIN_GAIN))

    heights, gains = correct_points(slope)
    scored_slope = slope
    haze_weight = min(background.flexibility - SMOOTH, 1)
    block_size = min(compute_frame_length(sample.geometry) / _BLOCKS_PER_AXIS, _MAX_BLOCK_SIZE)
    # Haze was scored as additive, but may be a vignette. Its darkest objects appear only under a
    # first estimate of the gain.
    for _ in range(2 if haze_weight > 0 else 0):
        contrast = _measure_contrast(heights, gains, selection.height)
        haze_slope = estimate_gain_slope(shift, contrast, sample, block_size)
        slope = scored_slope + haze_weight * (haze_slope - scored_slope)
        heights, gains = correct_points(slope)
    (unit,) = normalization.unit
    (pivot,) = normalization.origin + unit * mean
    level = max(pivot, -2 * unit * shift.min(), 1e-3 * unit)
    field = BiasField(shift=shift[None] * unit, pivot=[pivot], slope=[slope / unit], level=[level])
    has_field = background.flexibility > FLAT
    return SelectedField(
        field if has_field else None, polarity, mean, selection.height, heights, gains
    )
