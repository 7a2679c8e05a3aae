"""A fast, noise-robust score of the intensity range in each block of a frame."""

import numpy as np

from napari_gmm._core.kernel import kernel_helper, leaf_kernel
from napari_gmm._core.numerics import select_max, select_min

_CELL_SIZE = 4
_MEDIAN_WEIGHT = np.float32(2**-3)
_PIXEL_WEIGHT = np.float32(2**-13)  # lets a block with one differing pixel outrank a constant one


@kernel_helper
def _compute_column_medians(plane: np.ndarray, y: int, max_y: int, out: np.ndarray) -> None:
    """Set `out` to the weighted median of three rows from `y`, plus the weighted sum of four."""
    row0 = plane[y]
    row1 = plane[min(y + 1, max_y)]
    row2 = plane[min(y + 2, max_y)]
    row3 = plane[min(y + 3, max_y)]
    float_type = out.dtype.type
    for x in range(len(out)):
        a = float_type(row0[x])
        b = float_type(row1[x])
        c = float_type(row2[x])
        d = float_type(row3[x])
        median = select_max(select_min(c, select_max(a, b)), select_min(a, b))
        out[x] = _MEDIAN_WEIGHT * median + _PIXEL_WEIGHT * ((a + b) + (c + d))


@kernel_helper
def _update_column_ranges(medians: np.ndarray, ranges: np.ndarray, out: np.ndarray) -> None:
    """Set `out` to each column's minimum and maximum cell value, including one more cell row."""
    second = medians[1:]
    third = medians[2:]
    fourth = medians[3:]
    minima = ranges[0]
    maxima = ranges[1]
    new_minima = out[0]
    new_maxima = out[1]
    for x in range(len(fourth)):
        cell = (medians[x] + second[x]) + (third[x] + fourth[x])
        cell += cell - cell  # converts an infinity to NaN, which the comparisons ignore
        new_minimum = select_min(cell, minima[x])
        new_maximum = select_max(cell, maxima[x])
        new_minima[x] = new_minimum
        new_maxima[x] = new_maximum


@kernel_helper
def _is_adjacent_to_padding(
    plane: np.ndarray, top: int, left: int, bottom: int, right: int
) -> bool:
    """Return whether `plane` is exactly constant just outside a corner of the box."""
    height, width = plane.shape
    for y, outer_y in ((top, max(top - 1, 0)), (bottom, min(bottom + 1, height - 1))):
        for x, outer_x in ((left, max(left - 1, 0)), (right, min(right + 1, width - 1))):
            if plane[y, x] == plane[outer_y, x] and plane[y, x] == plane[y, outer_x]:
                return True
    return False


@leaf_kernel
def _compute_cell_ranges(
    pixels: np.ndarray,
    zs: np.ndarray,
    ys: np.ndarray,
    xs: np.ndarray,
    box_shape: tuple[int, ...],
    medians: np.ndarray,
    ranges: np.ndarray,
    buffer: np.ndarray,
    out: np.ndarray,
) -> None:
    for i in range(len(zs)):
        for j in range(len(ys)):
            bottom = ys[j] + box_shape[1] - 1
            for x in range(len(medians)):
                ranges[0, x] = np.inf
                ranges[1, x] = -np.inf
            for z in range(zs[i], zs[i] + box_shape[0], 1 + box_shape[0] // 12):
                for y in range(ys[j], ys[j] + box_shape[1], _CELL_SIZE):
                    _compute_column_medians(pixels[z], y, bottom, medians)
                    _update_column_ranges(medians, ranges, buffer)
                    ranges, buffer = buffer, ranges
            for k in range(len(xs)):
                minima = ranges[0, xs[k] :]
                maxima = ranges[1, xs[k] :]
                low = minima[0]
                high = maxima[0]
                for x in range(0, box_shape[2] - _CELL_SIZE + 1, 2):
                    low = select_min(minima[x], low)
                    high = select_max(maxima[x], high)
                if high >= low and box_shape[2] >= _CELL_SIZE:
                    out[i, j, k, 0] = high - low
                    right = xs[k] + box_shape[2] - 1
                    if not _is_adjacent_to_padding(pixels[zs[i]], ys[j], xs[k], bottom, right):
                        out[i, j, k, 1] = high - low


def compute_activity(
    pixels: np.ndarray, starts: list[np.ndarray], box_shape: tuple[int, ...]
) -> np.ndarray:
    """Return the range of cell values in each box of `box_shape` on the outer product of `starts`.

    A cell value is proportional to the mean of four medians of three pixels, which suppresses
    noise and hot pixels. The result is (boxes, 2): column 0 is the range, and column 1 is the
    range with 0 for boxes that may contain padding.
    """
    medians = np.empty(pixels.shape[2], np.result_type(pixels, np.float32))
    zs, ys, xs = starts
    # Two buffers alternate: an in-place update compiles to masked stores, which are slow.
    ranges, buffer = np.zeros((2, 2, len(medians)), medians.dtype)
    out = np.zeros((len(zs), len(ys), len(xs), 2))
    _compute_cell_ranges(pixels, zs, ys, xs, box_shape, medians, ranges, buffer, out)
    return out.reshape(-1, 2)
