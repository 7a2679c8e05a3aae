"""Converts raw pixels to the normalized float32 values that every fit operates on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_gmm._core.kernel import as_kernel_input, leaf_kernel
from napari_gmm._core.numerics import F32, select_max, select_min
from napari_gmm._core.sampling.grid_sample import GridSample
from napari_gmm._errors import InputError

MAX_NORMALIZED_VALUE = 1e6  # normalized values are clipped to this, so their squares stay finite
MAX_RAW_VALUE = 1e100  # variances overflow float64 above this, and underflow below its reciprocal
_SUBSAMPLE_SIZE = 4096


@leaf_kernel
def rescale_pixels(pixels: np.ndarray, origin: float, scale: float, out: np.ndarray) -> None:
    """Set float32 `out` to clipped `(pixels - origin) * scale`, or NaN for a non-finite pixel."""
    limit = F32(MAX_NORMALIZED_VALUE)
    for i in range(len(out)):
        raw = np.float64(pixels[i])
        # raw - raw converts an infinity to NaN, which the comparisons below preserve.
        value = F32((raw - origin) * scale + (raw - raw))
        out[i] = select_min(limit, select_max(-limit, value))


@dataclass(frozen=True)
class IntensityNormalization:
    """normalized = (raw - origin) / unit, which is invariant to the image's scale and offset.

    `origin`, `unit` and `noise` have shape (C,). `noise` is the standard deviation of the pixel
    noise in normalized units, and 0 for a noise-free image. Pixels that equal `padding` on every
    channel are excluded.
    """

    origin: np.ndarray
    unit: np.ndarray
    noise: np.ndarray
    padding: float | None = None

    def normalize_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return (C, ...) `pixels` as normalized float32 values, with NaN where excluded."""
        values = np.empty(pixels.shape, F32)
        for channel, origin, unit, out in zip(pixels, self.origin, self.unit, values, strict=True):
            rescale_pixels(as_kernel_input(channel).ravel(), origin, 1 / unit, out.ravel())
        if len(values) > 1:
            np.copyto(values, np.nan, where=np.isnan(values).any(0))
        if self.padding is not None:
            np.copyto(values, np.nan, where=(pixels == self.padding).all(0))
        return values


def _compute_channel_statistics(values: np.ndarray, next_x_values: np.ndarray) -> np.ndarray:
    """Return percentiles 2, 50 and 98 of `values`, and the median absolute difference along X."""
    count = len(values)
    ordered = np.sort(values)  # faster than np.partition with four ranks
    median = ordered[count // 2] / 2 + ordered[(count - 1) // 2] / 2
    with np.errstate(over="ignore"):
        differences = np.abs(next_x_values - values)
    differences = np.sort(differences[np.isfinite(differences)])
    difference = differences[len(differences) // 2] if len(differences) else 0.0
    return np.array([ordered[count // 50], median, ordered[count - 1 - count // 50], difference])


def estimate_normalization(
    grids: Sequence[GridSample], padding: float | None = None
) -> IntensityNormalization | None:
    """Return the normalization of the sampled frames, or None if `grids` has no valid pixel."""
    features = [grid.features.reshape(*grid.features.shape[:2], -1) for grid in grids]
    merged_features = features[0] if len(features) == 1 else np.concatenate(features, axis=2)
    values, _, next_x_values, _ = merged_features
    is_valid = np.isfinite(values).all(0)
    if padding is not None:
        is_valid &= (values != padding).any(0)
    indices = np.flatnonzero(is_valid)
    if not len(indices):
        return None
    subsample = indices[:: len(indices) // _SUBSAMPLE_SIZE | 1]
    statistics = map(_compute_channel_statistics, values[:, subsample], next_x_values[:, subsample])
    low, origin, high, difference = np.column_stack(list(statistics))
    _validate_magnitudes(*low, *high)
    unit = high - low
    for channel in (unit == 0).nonzero()[0]:  # a constant background with sparse objects
        deviations = np.abs(values[channel, indices] - origin[channel])
        unit[channel] = np.median(deviations[deviations > 0]) if deviations.any() else 1.0
    _validate_magnitudes(*unit, 1 / max(min(unit), 1e-300))
    return IntensityNormalization(origin, unit, difference * 1.048 / unit, padding)


def _validate_magnitudes(*values: float) -> None:
    if max(map(abs, values)) > MAX_RAW_VALUE:
        raise InputError(
            f"The image's values are above {MAX_RAW_VALUE:g} or differ by less than "
            f"{1 / MAX_RAW_VALUE:g}, so their variance is outside the float64 range. "
            "Rescale them, or set 'no data' values to NaN."
        )
