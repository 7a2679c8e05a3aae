"""The scribbles of two classes as strokes of grid points."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage as ndi

from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._core.sampling.scribble_sample import ScribbleSample
from napari_gmm._settings import Settings

_MAX_EXTRA_DISTANCE = 0.75  # pixels, beyond the distance of the best point nearby from its stroke
_NEIGHBORS = np.ones((3, 3, 3), bool)


@dataclass(frozen=True)
class Strokes:
    """n marked grid points. A stroke is a connected group, and counts as one observation."""

    indices: np.ndarray  # (n,) into the flattened grid
    is_object: np.ndarray  # (n,) whether the point should get the higher label
    stroke_indices: np.ndarray  # (n,) from 0

    def average_strokes(self, values: np.ndarray) -> np.ndarray:
        """Return the (..., strokes) means of (..., n) `values`."""
        order = self.stroke_indices.argsort(kind="stable")
        sizes = np.bincount(self.stroke_indices)
        return np.add.reduceat(values[..., order].astype(float), sizes.cumsum() - sizes, -1) / sizes

    def compute_agreement(self, is_object: np.ndarray) -> float:
        """Return the mean fraction of a stroke that the grid mask `is_object` gets right."""
        return float(self.average_strokes(is_object.take(self.indices) == self.is_object).mean())


def map_labels_to_objects(scribbles: ScribbleSample, settings: Settings) -> dict[int, bool]:
    """Return whether each scribble label marks the class with the higher label.

    The lower of two values marks the background, and so does a single value of 1. Without a
    background, two values are ordered by brightness.
    """
    labels = np.unique(scribbles.labels).tolist()
    if len(labels) == 1:
        return {labels[0]: labels[0] > 1}
    if settings.background == "none":
        labels.sort(key=lambda label: scribbles.pixels[:, scribbles.labels == label].mean())
    return dict(zip(labels, (False, True), strict=True))


def locate_strokes(sample: FrameSample, is_object_by_label: dict[int, bool]) -> Strokes | None:
    """Return the valid grid points that are nearest to the scribbles, or None if there are none."""
    scribbles = sample.grid.scribbles
    if scribbles is None:
        return None
    layout = sample.grid.layout
    is_valid = np.isfinite(sample.grid.values).all(0)
    offsets = scribbles.positions.T - layout.first
    points = np.rint(offsets / layout.stride).astype(int).clip(0, np.subtract(is_valid.shape, 1))
    pixel_distances = np.linalg.norm((offsets - points * layout.stride), axis=1)
    distances = np.full((2, *is_valid.shape), np.inf)
    is_object = np.isin(
        scribbles.labels, [key for key, value in is_object_by_label.items() if value]
    )
    np.minimum.at(distances, (is_object.astype(int), *points.T), pixel_distances)
    stroke_indices = np.zeros(is_valid.shape, int)
    for side, other_side in (distances, distances[::-1]):
        # The grid point of a stroke's outer pixel may lie beyond the object that is meant.
        max_distances = ndi.minimum_filter(side, 3) + _MAX_EXTRA_DISTANCE
        is_marked = is_valid & (side < other_side) & (side <= max_distances)
        components = ndi.label(np.isfinite(max_distances), _NEIGHBORS)[0]
        stroke_indices[is_marked] = components[is_marked] + stroke_indices.max()
    indices = np.flatnonzero(stroke_indices)
    if not len(indices):
        return None
    ranks = np.unique(stroke_indices.take(indices), return_inverse=True)[1]
    return Strokes(indices, (distances[1] < distances[0]).take(indices), ranks)
