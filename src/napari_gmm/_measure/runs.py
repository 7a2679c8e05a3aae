"""Run-length encoding of a label image, so that later steps cost time per run and not per pixel.

`scipy.ndimage.label` visits every pixel's neighborhood and returns an image that each measurement
would scan again.
"""

from dataclasses import dataclass, replace

import numpy as np

from napari_gmm._core.kernel import kernel
from napari_gmm._core.tile import Index


@dataclass(frozen=True)
class Runs:
    """The runs along X of the regions of a (Z, Y, X) array, in raster order."""

    shape: Index
    starts: np.ndarray  # (runs,): flat index of the first pixel
    stops: np.ndarray  # (runs,): flat index after the last pixel
    rows: np.ndarray  # (runs,): index in `labels` of the run's region
    labels: np.ndarray  # (regions,): ascending

    @classmethod
    def from_labels(cls, image: np.ndarray, label_count: int | None = None) -> Runs:
        """Encode one region per non-zero value or, if given, per value from 1 to `label_count`."""
        starts, stops, values = _find_runs(image)
        if label_count is None:
            labels, rows = np.unique(values, return_inverse=True)
            return cls(image.shape, starts, stops, rows, labels.astype(np.int64))
        rows = values.astype(np.int64) - 1
        return cls(image.shape, starts, stops, rows, np.arange(1, label_count + 1))

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> Runs:
        """Encode the components of a bool mask, with full connectivity, labeled in raster order."""
        starts, stops, _ = _find_runs(mask)
        depth, height, width = mask.shape
        line_offsets = np.searchsorted(starts, np.arange(depth * height + 1) * width)
        rows = np.arange(len(starts))
        component_count = _connect_runs(starts, stops, line_offsets, height, width, rows)
        return cls(mask.shape, starts, stops, rows, np.arange(1, component_count + 1))

    def select_regions(self, rows: np.ndarray, labels: np.ndarray) -> Runs:
        """Return only the regions `rows`, in that order, under the new ascending `labels`."""
        if np.array_equal(rows, np.arange(len(self.labels))):
            return replace(self, labels=labels)
        row_map = np.full(len(self.labels), -1)
        row_map[rows] = np.arange(len(rows))
        new_rows = row_map[self.rows]
        is_kept = new_rows >= 0
        return Runs(
            self.shape, self.starts[is_kept], self.stops[is_kept], new_rows[is_kept], labels
        )

    def decode_labels(self, label_offset: int = 0, out: np.ndarray | None = None) -> np.ndarray:
        """Return the uint32 image of `labels + label_offset`. `out` is C-contiguous and all 0."""
        image = np.zeros(self.shape, np.uint32) if out is None else out
        _fill_runs(
            self.starts, self.stops, self.labels[self.rows] + label_offset, image.reshape(-1)
        )
        return image


def _find_runs(image: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the flat start, flat stop and value of each run of one non-zero value along X."""
    values = image.ravel()
    is_boundary = np.empty(values.size + 1, bool)
    np.not_equal(values[1:], values[:-1], out=is_boundary[1:-1])
    is_boundary[:: image.shape[-1]] = True
    boundaries = np.flatnonzero(is_boundary)
    run_values = values[boundaries[:-1]]
    indices = np.flatnonzero(run_values)
    return boundaries[indices], boundaries[indices + 1], run_values[indices]


@kernel
def _connect_runs(
    starts: np.ndarray,
    stops: np.ndarray,
    line_offsets: np.ndarray,
    height: int,
    width: int,
    parents: np.ndarray,
) -> int:
    """Replace `parents`, initially the run indices, with component indices. Return their count.

    This is union-find with Rem's splicing. A run's parent never follows it, so each root is the
    first run of its component. `line_offsets` has the index of the first run of each line.
    """
    for line in range(len(line_offsets) - 1):
        y = line % height
        # The earlier adjacent lines: three in the previous plane, and one in this plane.
        for neighbor in range(4):
            y_offset = neighbor % 3 - 1
            other_line = line + y_offset - (height if neighbor < 3 else 0)
            if other_line < 0 or not 0 <= y + y_offset < height:
                continue
            shift = (line - other_line) * width
            run = line_offsets[line]
            other = line_offsets[other_line]
            while run < line_offsets[line + 1] and other < line_offsets[other_line + 1]:
                if starts[run] <= stops[other] + shift and starts[other] + shift <= stops[run]:
                    first = run
                    second = other
                    while parents[first] != parents[second]:
                        if parents[first] < parents[second]:
                            first, second = second, first
                        parent = parents[first]
                        parents[first] = parents[second]
                        first = parent
                if stops[run] < stops[other] + shift:
                    run += 1
                else:
                    other += 1
    component_count = 0
    for run in range(len(parents)):
        if parents[run] == run:
            parents[run] = component_count
            component_count += 1
        else:
            parents[run] = parents[parents[run]]
    return component_count


@kernel
def _fill_runs(starts: np.ndarray, stops: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    for run in range(len(starts)):
        pixels = out[starts[run] : stops[run]]
        for index in range(len(pixels)):
            pixels[index] = values[run]
