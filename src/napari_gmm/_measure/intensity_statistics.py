"""The count, sum, extremes and variance of images in each region, merged across tiles."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_gmm._core.kernel import as_kernel_input, kernel
from napari_gmm._measure.runs import Runs

_COUNT = 0  # of the finite pixels
_SUM = 1
_SQUARED_DEVIATIONS = 2  # their sum, about the mean
_MIN = 3
_MAX = 4
_INITIAL_VALUES = np.array([0, 0, 0, np.inf, -np.inf])


@dataclass(frozen=True)
class IntensityStatistics:
    """The statistics of several images in the regions `labels`. Non-finite pixels are skipped."""

    labels: np.ndarray  # (regions,)
    pixel_counts: np.ndarray  # (regions,), non-finite pixels included
    values: np.ndarray  # (images, regions, len(_INITIAL_VALUES))

    @classmethod
    def create_empty(cls, labels: np.ndarray, image_count: int) -> IntensityStatistics:
        values = np.empty((image_count, len(labels), len(_INITIAL_VALUES)))
        values[:] = _INITIAL_VALUES
        return cls(labels, np.zeros(len(labels), np.int64), values)

    @classmethod
    def from_runs(cls, runs: Runs, image_count: int) -> IntensityStatistics:
        """Return statistics with the pixel counts of `runs`, for `measure_image` to fill."""
        statistics = cls.create_empty(runs.labels, image_count)
        np.add.at(statistics.pixel_counts, runs.rows, runs.stops - runs.starts)
        return statistics

    def measure_image(self, image_index: int, runs: Runs, image: np.ndarray) -> None:
        """Fill the statistics of one image. Call it once for each `image_index`."""
        _accumulate_intensities(
            runs.starts,
            runs.stops,
            runs.rows,
            as_kernel_input(image).ravel(),
            np.zeros(len(runs.labels)),
            self.values[image_index],
        )

    def compute_columns(self, image_index: int) -> dict[str, np.ndarray]:
        """Return the mean, sum, min, max and population std; NaN without a finite pixel."""
        values = self.values[image_index].T
        values = np.where(values[_COUNT] > 0, values, np.nan)
        return {
            "mean": values[_SUM] / values[_COUNT],
            "sum": values[_SUM],
            "min": values[_MIN],
            "max": values[_MAX],
            "std": np.sqrt(values[_SQUARED_DEVIATIONS] / values[_COUNT]),
        }


def concatenate_intensities(parts: Sequence[IntensityStatistics]) -> IntensityStatistics:
    return IntensityStatistics(
        np.concatenate([part.labels for part in parts]),
        np.concatenate([part.pixel_counts for part in parts]),
        np.concatenate([part.values for part in parts], 1),
    )


def merge_intensities(
    parts: Sequence[IntensityStatistics], labels: np.ndarray
) -> IntensityStatistics:
    """Combine the statistics of tiles into one row for each of the ascending `labels`."""
    if len(parts) == 1 and len(parts[0].labels) == len(labels):
        return parts[0]
    tiles = concatenate_intensities(parts)
    rows = np.searchsorted(labels, tiles.labels)
    merged = IntensityStatistics.create_empty(labels, len(tiles.values))
    np.add.at(merged.pixel_counts, rows, tiles.pixel_counts)
    for source, target in zip(tiles.values.mT, merged.values.mT, strict=True):
        np.add.at(target[_COUNT], rows, source[_COUNT])
        np.add.at(target[_SUM], rows, source[_SUM])
        np.minimum.at(target[_MIN], rows, source[_MIN])
        np.maximum.at(target[_MAX], rows, source[_MAX])
        # The law of total variance: the deviations within each tile, and those of its mean.
        tile_means = source[_SUM] / np.maximum(source[_COUNT], 1)
        means = target[_SUM] / np.maximum(target[_COUNT], 1)
        between_tiles = source[_COUNT] * (tile_means - means[rows]) ** 2
        np.add.at(target[_SQUARED_DEVIATIONS], rows, source[_SQUARED_DEVIATIONS] + between_tiles)
    return merged


@kernel
def _accumulate_intensities(
    starts: np.ndarray,
    stops: np.ndarray,
    rows: np.ndarray,
    image: np.ndarray,
    shifts: np.ndarray,
    values: np.ndarray,
) -> None:
    """Fill `values`. Squares are summed about each region's first value, to avoid cancellation."""
    for run in range(len(starts)):
        row = rows[run]
        count = values[row, _COUNT]
        total = values[row, _SUM]
        squares = values[row, _SQUARED_DEVIATIONS]
        minimum = values[row, _MIN]
        maximum = values[row, _MAX]
        shift = shifts[row]
        for pixel in image[starts[run] : stops[run]]:
            if np.isfinite(pixel):
                value = np.float64(pixel)
                if count == 0:
                    shift = value
                count += 1
                total += value
                squares += (value - shift) * (value - shift)
                minimum = value if value < minimum else minimum
                maximum = value if value > maximum else maximum
        values[row, _COUNT] = count
        values[row, _SUM] = total
        values[row, _SQUARED_DEVIATIONS] = squares
        values[row, _MIN] = minimum
        values[row, _MAX] = maximum
        shifts[row] = shift
    for row in range(len(values)):
        count = values[row, _COUNT]
        if count:
            offset = values[row, _SUM] / count - shifts[row]
            squares = values[row, _SQUARED_DEVIATIONS] - count * offset * offset
            values[row, _SQUARED_DEVIATIONS] = max(squares, 0.0)
