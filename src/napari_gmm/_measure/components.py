"""Connected components of a (Z, Y, X) mask, for a whole frame or one tile."""

from dataclasses import dataclass

import numpy as np
lazy from scipy import ndimage as ndi

from napari_gmm._core.kernel import kernel
from napari_gmm._measure.region_statistics import RegionStatistics, compute_region_statistics
from napari_gmm._measure.runs import Runs


@dataclass(frozen=True)
class ObjectFilter:
    """The conditions under which a region is an object."""

    min_pixel_count: float
    max_pixel_count: float
    exclude_border: bool

    def select_rows(self, statistics: RegionStatistics) -> np.ndarray:
        """Return the ascending rows of the regions that are objects."""
        pixel_counts = statistics.pixel_counts
        is_object = pixel_counts >= max(self.min_pixel_count, 1)
        is_object &= pixel_counts <= self.max_pixel_count
        if self.exclude_border:
            is_object &= ~statistics.touches_border
        return np.flatnonzero(is_object)

    def select_components(self, statistics: RegionStatistics) -> np.ndarray:
        """Return `select_rows` in the order of first pixels, which no tiling changes."""
        rows = self.select_rows(statistics)
        return rows[np.argsort(statistics.first_indices[rows])]


def label_foreground(mask: np.ndarray) -> np.ndarray:
    """Label the components of `mask` from 1, with full connectivity (faces, edges and corners)."""
    return Runs.from_mask(mask).decode_labels().view(np.int32)


def label_background(mask: np.ndarray) -> np.ndarray:
    """Label the components of `~mask` from 1.

    Connectivity is by faces only, so that a diagonal line of foreground encloses a hole.
    """
    return ndi.label(~mask)[0]


def fill_holes(mask: np.ndarray) -> np.ndarray:
    """Return `mask` plus every background component that does not touch the frame's border."""
    background = label_background(mask)
    runs = Runs.from_labels(background, int(background.max()))
    is_hole = ~compute_region_statistics(runs, (0, 0, 0), mask.shape).touches_border
    return relabel_components(background, is_hole, zero_label=1) > 0


def relabel_components(
    components: np.ndarray, label_map: np.ndarray, zero_label: int = 0
) -> np.ndarray:
    """Map component n to `label_map[n - 1]` and 0 to `zero_label`. May overwrite `components`."""
    labels = np.require(components, requirements=["C", "W"]).view(np.uint32)
    _apply_lookup_table(labels.ravel(), np.append(zero_label, label_map).astype(np.uint32))
    return labels


@kernel
def _apply_lookup_table(values: np.ndarray, table: np.ndarray) -> None:
    """Compute `table[values]` in place; NumPy indexing would first copy `values` as int64."""
    for index in range(len(values)):
        values[index] = table[values[index]]
