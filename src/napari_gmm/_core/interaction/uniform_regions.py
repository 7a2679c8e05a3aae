"""Finds the uniform, sharply bounded region around a stroke, which the stroke denotes as a whole.

Such a region is stable: its area hardly grows when the tolerance of its intensity doubles.
"""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage as ndi

from napari_gmm._core.interaction.strokes import Strokes

_MAX_STROKE_COUNT = 8  # the largest of the wrong ones
_MIN_WRONG_FRACTION = 0.4
_MIN_POINT_COUNT = 9  # of a stroke, to estimate its noise
_MIN_TOLERANCE = 0.01  # of the objects' contrast
_DOUBLING_COUNT = 5
_MAX_GROWTH = 1.2
_MAX_AREA = 0.5  # of the frame


def iter_uniform_regions(
    heights: np.ndarray, is_object: np.ndarray, strokes: Strokes
) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield a grid mask, and whether it is an object, for strokes that contradict `is_object`."""
    wrong_fractions = strokes.average_strokes(is_object.take(strokes.indices) != strokes.is_object)
    sizes = np.bincount(strokes.stroke_indices)
    sizes *= (wrong_fractions >= _MIN_WRONG_FRACTION) & (sizes >= _MIN_POINT_COUNT)
    for index in np.argsort(-sizes, kind="stable")[
        : min(np.count_nonzero(sizes), _MAX_STROKE_COUNT)
    ]:
        is_in_stroke = strokes.stroke_indices == index
        marks_object = bool(strokes.is_object[is_in_stroke][0])
        region = _find_stable_region(heights, strokes.indices[is_in_stroke])
        opposite_indices = strokes.indices[strokes.is_object != marks_object]
        if region is not None and not region.take(opposite_indices).any():
            yield region, marks_object


def _find_stable_region(heights: np.ndarray, seeds: np.ndarray) -> np.ndarray | None:
    deviations = np.abs(heights - np.median(heights.take(seeds)))
    tolerance = max(6 * float(np.median(deviations.take(seeds))), _MIN_TOLERANCE)

    def grow_region(doubling_count: int) -> np.ndarray:
        components = ndi.label(deviations <= tolerance * 2**doubling_count)[0]
        return np.asarray(
            components == np.bincount(components.take(seeds), minlength=2)[1:].argmax() + 1
        )

    stable = None
    region = grow_region(0)
    for doubling_count in range(1, _DOUBLING_COUNT + 1):
        wider = grow_region(doubling_count)
        if region.mean() > _MAX_AREA or wider.sum() > _MAX_GROWTH * region.sum():
            break
        stable = region
        region = wider
    return stable
