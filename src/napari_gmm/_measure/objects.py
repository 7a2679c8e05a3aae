"""`Objects`: a label image with its tables."""

from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np

from napari_gmm._execution.block_grid import BlockGrid
from napari_gmm._inputs.axes import Axes
from napari_gmm._measure.column_units import Table
from napari_gmm._measure.label_array import LabelArray
from napari_gmm._measure.overlaps import assign_parents, count_overlaps

VALUES_PER_PIXEL = 4  # of a `BlockGrid` whose tiles can be split together with their halos


@dataclass(frozen=True)
class Objects:
    """Labeled objects and their measurements, from `Result.objects` or `measure_objects`.

    `len(objects)` is the number of objects in all frames.

    Attributes
    ----------
    labels : ndarray or dask.array.Array of uint32, shaped like `Result.labels`
        0 for the background. Objects are numbered consecutively from 1, by frame and then in
        raster order, so no label occurs in two frames. Instance labels keep their numbers
        instead. A dask array if the input is lazy or the labels do not fit in memory.
    table : dict of str to ndarray of shape (object_count,)
        One row per object, by frame and then by label. docs/measure.md lists the columns.
    summary : dict of str to ndarray of shape (frame_count,)
        One row per frame: the count, total size and mean intensities of its objects.
    children : dict of str to Objects
        The objects of each of the setting `children`, by name.
    keeps_numbers : bool
        Whether the input was taken as instance labels.
    features : dict of str to ndarray of shape (object_count + 1,)
        `table` in the form that a napari Labels layer takes.

    Examples
    --------
    >>> import napari_gmm as gmm
    >>> from napari_gmm.samples import small_target
    >>> objects = gmm.threshold(small_target().image).objects(min_size=50)
    >>> len(objects), objects.labels.shape
    (1, (384, 384))
    >>> objects.table["centroid_x"].round()
    array([230.])
    >>> objects.features["index"]
    array([0, 1])
    """

    labels: Any
    table: Table
    summary: Table
    axes: Axes
    keeps_numbers: bool
    children: dict[str, Objects] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.table["object"])

    def __repr__(self) -> str:
        return f"<{len(self)} objects with {', '.join(self.table)}>"

    @property
    def features(self) -> Table:
        """The table for the `features` of a napari Labels layer.

        Returns
        -------
        dict of str to ndarray of shape (object_count + 1,)
            An "index" column of labels, then the columns of `table`. Row 0 is the background:
            NaN in floating-point columns and 0 in the others.
        """
        columns = {"index": self.table["object"]} | self.table
        return {
            name: np.insert(column, 0, np.nan if column.dtype.kind == "f" else 0)
            for name, column in columns.items()
        }

    def count_children(self, children: Any) -> np.ndarray:
        """Count the children of each object. A child belongs to the object it overlaps most.

        Parameters
        ----------
        children : Objects or array_like of int
            Objects of the same image, or their labels.

        Returns
        -------
        ndarray of int of shape (object_count,)
            One count for each row of `table`.

        Raises
        ------
        InputError
            If the labels of `children` have another shape.

        Examples
        --------
        >>> import numpy as np
        >>> import napari_gmm as gmm
        >>> nuclei = gmm.measure_objects(np.array([[1, 1, 1, 0, 2]]))
        >>> nuclei.count_children(np.array([[1, 0, 2, 3, 0]]))
        array([2, 0])
        """
        child_labels = read_object_labels(children, None, self.axes, "children")
        parent_labels = read_object_labels(self, None, self.axes, "labels")
        frame_stops = np.cumsum(self.summary["object_count"])
        frames = groupby(BlockGrid(self.axes, VALUES_PER_PIXEL), lambda block: block.frame)
        counts = []
        for labels, (_, blocks) in zip(
            np.split(self.table["object"], frame_stops[:-1]), frames, strict=True
        ):
            overlaps = [
                count_overlaps(
                    child_labels.read_instances(tile), parent_labels.read_instances(tile)
                )
                for tile in blocks
            ]
            parents = np.sort(assign_parents(overlaps)[1])
            counts.append(parents.searchsorted(labels, "right") - parents.searchsorted(labels))
        return np.concatenate(counts)


def read_object_labels(objects: Any, image: Any, axes: Axes, name: str) -> LabelArray:
    """Return the validated labels of the argument `name`, which is `Objects` or a label array."""
    return LabelArray(
        objects.labels if isinstance(objects, Objects) else objects, image, axes, name
    )


def attach_children(parents: Objects, name: str, children: Objects) -> Objects:
    """Return `parents` with `children` under `name`, and with their counts in both tables."""
    totals = {
        name + column_name.removeprefix("object"): column
        for column_name, column in children.summary.items()
        if column_name.startswith("object_")
    }
    return replace(
        parents,
        table=parents.table | {f"{name}_count": parents.count_children(children)},
        summary=parents.summary | totals,
        children=parents.children | {name: children},
    )
