"""Reduces the points of the sampling grid to the nodes of a coarser grid."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np

from napari_gmm._core.kernel import leaf_kernel
from napari_gmm._core.numerics import F32
from napari_gmm._core.tile import FrameGeometry, Index


@leaf_kernel
def _sum_into_nodes(
    values: np.ndarray,
    row_indices: np.ndarray,
    column_indices: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add 2D `values` to `out[row_indices][:, column_indices]`. `rows` is a zeroed buffer."""
    for y in range(len(values)):
        source = values[y]
        target = rows[row_indices[y]]
        for x in range(len(source)):
            target[x] += source[x]
    for x in range(len(column_indices)):
        for y in range(len(out)):
            out[y, column_indices[x]] += rows[y, x]


@dataclass(frozen=True, eq=False)
class NodeGrid:
    """Nodes that span a frame from edge to edge."""

    shape: Index
    point_shape: Index
    row_indices: np.ndarray  # (z * y,) the flat index of the node row nearest to each point row
    column_indices: np.ndarray  # (x,) the index of the node column nearest to each point column

    def sum_points(self, values: np.ndarray) -> np.ndarray:
        """Return the (z, y, x) sum of the (frames, z, y, x) `values` nearest to each node."""
        width = len(self.column_indices)
        points = np.ascontiguousarray(values[0] if len(values) == 1 else values.sum(0), F32)
        sums = np.zeros((prod(self.shape[:2]), self.shape[2]), F32)
        rows = np.zeros((len(sums), width), F32)
        _sum_into_nodes(
            points.reshape(-1, width), self.row_indices, self.column_indices, rows, sums
        )
        return sums.reshape(self.shape)

    def expand_nodes(self, nodes: np.ndarray) -> np.ndarray:
        """Return, for each point, the value of the nearest of the (z, y, x) `nodes`."""
        rows = nodes.reshape(-1, self.shape[2]).take(self.column_indices, 1)
        return rows.take(self.row_indices, 0).reshape(self.point_shape)


@lru_cache(maxsize=16)
def create_node_grid(geometry: FrameGeometry, point_shape: Index, spacing: float) -> NodeGrid:
    """Return nodes about `spacing` pixels apart, and at most one for each point."""
    lengths = np.multiply(geometry.region.shape, geometry.spacing)
    shape = np.minimum(np.rint(lengths / spacing).astype(int) + 1, point_shape)
    z, y, x = (
        np.rint(np.linspace(0, node_count - 1, point_count)).astype(np.intp)
        for node_count, point_count in zip(shape, point_shape, strict=True)
    )
    return NodeGrid(tuple(shape.tolist()), point_shape, (z[:, None] * shape[1] + y).ravel(), x)


def compute_frame_length(geometry: FrameGeometry) -> float:
    """Return the geometric mean of the frame's side lengths, in pixels of the finest axis."""
    lengths = np.multiply(geometry.region.shape, geometry.spacing)
    return float(lengths.prod() ** (1 / geometry.ndim))
