"""The Euclidean distance transform, in time linear in the pixel count.

`scipy.ndimage.distance_transform_edt` is not used because of its memory: it builds an int32 index
array per axis and float64 offsets, which limits the window that can be split. This transform
needs 4 bytes per pixel and skips the background.
"""

import numpy as np

from napari_gmm._core.kernel import kernel

_MAX_SQUARED_DISTANCE = np.float32(1e12)


def compute_squared_distances(mask: np.ndarray, spacing: tuple[float, ...]) -> np.ndarray:
    """Return each pixel's exact squared distance to the background of a (Z, Y, X) mask.

    Pixels outside the array do not count as background.
    """
    squared_distances = mask * _MAX_SQUARED_DISTANCE
    depth, height, width = mask.shape
    view_shapes = ((1, depth, height * width), (depth, height, width), (depth * height, width, 1))
    for view_shape, axis_spacing in zip(view_shapes, spacing, strict=True):
        if view_shape[1] > 1:
            _transform_lines(squared_distances.reshape(view_shape), axis_spacing**2)
    return squared_distances


@kernel
def _transform_lines(distances: np.ndarray, squared_spacing: float) -> None:
    """Transform the squared `distances` in place along axis 1, one foreground run at a time.

    Adjacent lines advance together, so that memory is read sequentially.
    """
    outer_size, length, inner_size = distances.shape
    workspace = np.empty((3, length + 1))
    run_starts = np.empty(inner_size, np.intp)
    for i in range(outer_size):
        run_starts[:] = 0
        for j in range(length):
            for k in range(inner_size):
                if distances[i, j, k] == 0:
                    if j > 0 and distances[i, j - 1, k] != 0:
                        line = distances[i, run_starts[k] : j + 1, k]
                        _compute_lower_envelope(line, squared_spacing, workspace)
                    run_starts[k] = j
        for k in range(inner_size):
            if distances[i, length - 1, k] != 0:
                line = distances[i, run_starts[k] :, k]
                _compute_lower_envelope(line, squared_spacing, workspace)


@kernel
def _compute_lower_envelope(
    line: np.ndarray, squared_spacing: float, workspace: np.ndarray
) -> None:
    """Set line[x] to the minimum over q of line[q] + squared_spacing * (x - q)^2.

    This is the lower envelope of parabolas of Felzenszwalb and Huttenlocher.
    """
    vertices = workspace[0]
    heights = workspace[1]
    left_bounds = workspace[2]
    parabola_count = 0
    for q in range(len(line)):
        intersection = -np.inf
        while parabola_count:
            last = parabola_count - 1
            p = vertices[last]
            intersection = ((line[q] - heights[last]) / (squared_spacing * (q - p)) + q + p) / 2
            if intersection > left_bounds[last]:
                break
            parabola_count -= 1
        vertices[parabola_count] = q
        heights[parabola_count] = line[q]
        left_bounds[parabola_count] = intersection
        parabola_count += 1
    parabola = parabola_count - 1
    for x in range(len(line) - 1, -1, -1):
        while left_bounds[parabola] > x:
            parabola -= 1
        line[x] = heights[parabola] + squared_spacing * (x - vertices[parabola]) ** 2
