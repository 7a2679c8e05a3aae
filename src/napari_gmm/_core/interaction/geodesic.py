"""Geodesic distances on the sampling grid: the lowest total cost of a path from a seed."""

from itertools import product

import numpy as np

from napari_gmm._core.kernel import kernel
from napari_gmm._core.numerics import F32
from napari_gmm._core.tile import Index

_SWEEP_COUNT = 2  # in each direction


@kernel
def _sweep_distances(
    costs: np.ndarray, offsets: np.ndarray, distances: np.ndarray, sources: np.ndarray
) -> None:
    """Relax the edges in place. `costs[k, i]` joins the points i and i + `offsets[k]`."""
    count = len(distances) - offsets.max()
    for _ in range(_SWEEP_COUNT):
        for i in range(count):
            for k in range(len(offsets)):
                distance = distances[i] + costs[k, i]
                if distance < distances[i + offsets[k]]:
                    distances[i + offsets[k]] = distance
                    sources[i + offsets[k]] = sources[i]
        for i in range(count - 1, -1, -1):
            for k in range(len(offsets)):
                distance = distances[i + offsets[k]] + costs[k, i]
                if distance < distances[i]:
                    distances[i] = distance
                    sources[i] = sources[i + offsets[k]]


class GridGraph:
    """Joins each point of a (z, y, x) grid to its neighbors across faces and edges."""

    def __init__(self, shape: Index) -> None:
        steps = np.array(
            [
                step
                for step in product(*((-1, 0, 1) if size > 1 else (0,) for size in shape))
                if step > (0, 0, 0) and 0 in step
            ]
        )
        self._offsets = steps @ (shape[1] * shape[2], shape[2], 1)
        self._size = int(np.prod(shape))
        lengths = np.full((len(steps), *shape), np.inf, F32)  # infinite across the border
        for row, step in zip(lengths, steps, strict=True):
            slices = tuple(slice(int(each < 0), -1 if each > 0 else None) for each in step)
            row[slices] = np.linalg.norm(step)
        self.lengths = lengths.reshape(len(steps), -1)

    def compute_differences(self, values: np.ndarray) -> np.ndarray:
        """Return the absolute difference of the grid `values` along each edge."""
        flat_values = values.ravel()
        differences = np.zeros_like(self.lengths)
        for row, offset in zip(differences, self._offsets, strict=True):
            row[: self._size - offset] = flat_values[offset:] - flat_values[: self._size - offset]
        return np.abs(differences, out=differences)

    def compute_distances(self, costs: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the flat distances from the flat indices `seeds`, and each point's nearest one."""
        padded_size = self._size + self._offsets.max()
        distances = np.full(padded_size, np.inf, F32)
        distances[seeds] = 0
        sources = np.arange(padded_size)
        if len(seeds):
            _sweep_distances(costs, self._offsets, distances, sources)
        return distances[: self._size], sources[: self._size]
