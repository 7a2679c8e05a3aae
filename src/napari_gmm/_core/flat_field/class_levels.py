"""Splits each sampled frame into two classes, and measures the level of each in coarse cells."""

from dataclasses import dataclass
from math import prod

import numpy as np
lazy from skimage.filters import threshold_otsu

from napari_gmm._core.flat_field.sampling import BoxGrid
from napari_gmm._core.tile import Index

MAD_TO_STD = 1.4826
_MAX_CELLS_BY_NDIM = {0: 1, 1: 64, 2: 32, 3: 16}  # along each axis
_MAX_DEPTH_CELLS = 8
_MIN_CONTRAST_TO_NOISE = 4.0  # the two halves of Gaussian noise have 1.6
_THRESHOLD_QUANTILES = (0.001, 0.999)  # hot pixels are not a class
_OTSU_POINT_COUNT = 8192
# A level is the mean over a range of quantiles, which starts at one of these.
_LOWER_QUANTILES = (0.0, 0.5)  # of the dark and the bright class
_CENTRAL_QUANTILE = 0.25  # of a single class
_QUANTILE_RANGE = 0.5


@dataclass(frozen=True)
class CellGrid:
    """A partition of a `BoxGrid` into cells.

    `point_indices` is (cells, points per cell), into the flattened grid. -1 pads the smaller cells.
    """

    shape: Index
    centers: list[np.ndarray]
    point_indices: np.ndarray

    @classmethod
    def from_grid(cls, grid: BoxGrid) -> CellGrid:
        max_count = _MAX_CELLS_BY_NDIM[sum(size > 1 for size in grid.shape)]
        shape = tuple(map(min, grid.shape, (_MAX_DEPTH_CELLS, max_count, max_count)))
        axis_cells = [
            np.arange(size) * count // size for size, count in zip(grid.shape, shape, strict=True)
        ]
        centers = [
            np.bincount(cells, coordinates) / np.bincount(cells)
            for cells, coordinates in zip(axis_cells, grid.centers, strict=True)
        ]
        point_cells = np.ravel_multi_index(np.ix_(*axis_cells), shape).ravel()
        counts = np.bincount(point_cells)
        point_indices = np.full((prod(shape), counts.max()), -1)
        is_used = np.arange(counts.max()) < counts[:, None]
        point_indices[is_used] = np.argsort(point_cells, kind="stable")
        return cls(shape, centers, point_indices)

    def group_points(self, frames: np.ndarray) -> np.ndarray:
        """Return (frames, z, y, x) values as (frames, cells, points per cell), padded with NaN."""
        values = frames.reshape(len(frames), -1)[:, self.point_indices]
        return np.where(self.point_indices < 0, np.nan, values)


def find_thresholds(frames: np.ndarray) -> np.ndarray:
    """Return Otsu's threshold for each flattened frame, or infinity if it has only one class."""
    return np.array([_find_threshold(frame) for frame in frames])


def _find_threshold(frame: np.ndarray) -> float:
    differences = np.abs(np.diff(frame)).ravel()
    differences = _subsample_finite(differences)
    values = _subsample_finite(frame.ravel())
    if not len(differences):
        return np.inf
    lower, upper = np.quantile(values, _THRESHOLD_QUANTILES)
    if upper - lower < 1e-6:
        return np.inf
    threshold = threshold_otsu(values.clip(lower, upper))
    contrast = values[values > threshold].mean() - values[values <= threshold].mean()
    noise_std = MAD_TO_STD * np.median(differences) / np.sqrt(2)
    return threshold if contrast > _MIN_CONTRAST_TO_NOISE * noise_std else np.inf


def _subsample_finite(values: np.ndarray) -> np.ndarray:
    values = values[:: len(values) // _OTSU_POINT_COUNT + 1]
    return values[np.isfinite(values)]


def measure_class_levels(
    points: np.ndarray, thresholds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a trimmed mean and the point count of each class in each cell.

    `points` is from `CellGrid.group_points`. Both results are (2, frames, cells), with the darker
    class first, and are 0 where a class is absent.
    """
    points = np.sort(points)  # NaN sorts last
    sums = np.cumulative_sum(np.nan_to_num(points), axis=2, dtype=float, include_initial=True)
    dark_counts = (points <= thresholds[:, None, None]).sum(2)
    counts = np.array([dark_counts, np.isfinite(points).sum(2) - dark_counts])
    # Halos and partial volumes contaminate the side of each class that faces the other one.
    has_two_classes = np.isfinite(thresholds)[:, None]
    quantiles = np.where(
        has_two_classes, np.reshape(_LOWER_QUANTILES, (2, 1, 1)), _CENTRAL_QUANTILE
    )
    starts = np.array([np.zeros_like(dark_counts), dark_counts]) + quantiles * counts
    lengths = _QUANTILE_RANGE * counts

    def interpolate_sums(ranks: np.ndarray) -> np.ndarray:
        indices = np.minimum(ranks.astype(int), points.shape[2] - 1)
        lower, upper = (
            np.take_along_axis(sums[None], indices[..., None] + step, 3)[..., 0] for step in (0, 1)
        )
        return lower + (ranks - indices) * (upper - lower)

    totals = interpolate_sums(starts + lengths) - interpolate_sums(starts)
    return totals / np.maximum(lengths, _QUANTILE_RANGE), counts
