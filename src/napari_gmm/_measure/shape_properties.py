"""The shape properties of scikit-image, each computed on the bounding box of one whole object."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import isclose, prod

import numpy as np
lazy from skimage.measure import regionprops

from napari_gmm._core.tile import Box, Index
from napari_gmm._errors import InputError, ResourceError
from napari_gmm._execution.request_validation import check_memory
from napari_gmm._execution.scheduler import ExecutionContext
from napari_gmm._inputs.axes import Axes
from napari_gmm._measure.column_units import ColumnUnits, Table
from napari_gmm._measure.region_statistics import RegionStatistics

_ISOTROPIC_PROPERTIES = {"perimeter", "perimeter_crofton"}
_PLANAR_PROPERTIES = {"eccentricity", "orientation", *_ISOTROPIC_PROPERTIES}
_CONVEX_HULL_PROPERTIES = {"solidity", "area_convex", "feret_diameter_max"}
WINDOW_LENGTHS = {2: 2048, 3: 192}  # by the number of dimensions
_BYTES_PER_PIXEL = 48  # of a bounding box, for its coordinates and moments


class ShapeProperties:
    """Computes the properties `names`, which are validated against the frame's geometry."""

    def __init__(self, names: Sequence[str], axes: Axes, units: ColumnUnits) -> None:
        self._names = list(dict.fromkeys(names))
        self._frame_box = Box((0, 0, 0), axes.space_shape)
        self._spacing = tuple(units.spacing.values())
        # The measured axes include those of length 1, which a (Z, Y, X) frame moves to the front.
        self._is_extended = [axes.get_length(code) > 1 for code in units.spacing]
        ndim = len(self._spacing)
        for name in self._names:
            if ndim == 1 or (ndim == 3 and name in _PLANAR_PROPERTIES):
                raise InputError(
                    f"scikit-image does not define the property {name!r} in {ndim}D (axes="
                    f"{axes.axis_codes!r}). Remove it from properties."
                )
            if name in _ISOTROPIC_PROPERTIES:
                # Files store pixel sizes as rounded decimals or rationals.
                if not isclose(*self._spacing, rel_tol=1e-5):
                    raise InputError(
                        f"scikit-image defines the property {name!r} for square pixels only, and "
                        f"the spacing is {self._spacing}. Remove it from properties."
                    )
                self._spacing = (self._spacing[-1],) * 2

    def compute_columns(
        self,
        labels: np.ndarray,
        statistics: RegionStatistics,
        read_labels: Callable[[Box], np.ndarray],
        context: ExecutionContext,
    ) -> Table:
        """Return one column per property, for the objects `labels` of one frame."""
        columns = {
            name: np.empty(len(labels), int if name == "euler_number" else float)
            for name in self._names
        }
        if not columns:
            return columns
        for row, crop in self._iter_crops(statistics, read_labels):
            context.check_cancelled()
            lengths = iter(crop.shape[3 - sum(self._is_extended) :])
            shape = [next(lengths) if is_extended else 1 for is_extended in self._is_extended]
            mask = (crop == labels[row]).reshape(shape)
            [region] = regionprops(mask.view(np.uint8), spacing=self._spacing)
            has_no_hull = not _CONVEX_HULL_PROPERTIES.isdisjoint(columns) and _is_coplanar(mask)
            for name, column in columns.items():
                is_undefined = has_no_hull and name in _CONVEX_HULL_PROPERTIES
                column[row] = np.nan if is_undefined else region[name]
        return columns

    def _iter_crops(
        self, statistics: RegionStatistics, read_labels: Callable[[Box], np.ndarray]
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each row with the labels in its bounding box.

        Nearby objects share one read, because every read of a store decodes whole chunks.
        """
        length = WINDOW_LENGTHS[len(self._spacing)]
        boxes_by_window: dict[Index, list[tuple[int, Box]]] = defaultdict(list)
        for row in range(len(statistics)):
            box = statistics.get_bounding_box(row)
            boxes_by_window[tuple(start - start % length for start in box.start)].append((row, box))
        for start, boxes in boxes_by_window.items():
            window = Box(start, tuple(index + length * 5 // 4 for index in start)) & self._frame_box
            window_labels = read_labels(window)
            for row, box in boxes:
                _check_box_memory(box)
                is_inside = box & window == box
                yield row, window_labels[box.get_slices(window)] if is_inside else read_labels(box)


def _is_coplanar(mask: np.ndarray) -> bool:
    """Return whether a 3D mask lies in one plane, so that Qhull cannot compute its hull."""
    if mask.ndim < 3:
        return False
    coordinates = np.argwhere(mask)
    return bool(np.linalg.matrix_rank(coordinates - coordinates[0]) < 3)


def _check_box_memory(box: Box) -> None:
    try:
        check_memory("bounding box", _BYTES_PER_PIXEL * prod(box.shape))
    except ResourceError:
        raise ResourceError(
            f"The properties of an object whose bounding box has shape {box.shape} need more "
            "memory than is free. Drop such objects with max_size, or omit properties."
        ) from None
