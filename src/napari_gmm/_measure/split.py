"""Splits touching objects at necks, intensity valleys and edges.

`basins` oversegments the mask, `basin_graph` describes the basins and their boundaries, and
`basin_merging` joins them wherever `cut_score` finds too little evidence for a cut. `split_scale`
takes the contrast and the object size from the frame, and `split_window` runs these steps.
"""

import numpy as np

from napari_gmm._core.tile import Box
from napari_gmm._measure.split_window import FrameSplitter


def split_objects(
    mask: np.ndarray, spacing: tuple[float, ...], intensity: np.ndarray | None = None
) -> np.ndarray:
    """Return consecutive int32 labels from 1 for the split objects of a (Z, Y, X) mask.

    `spacing` is relative to the smallest pixel size. `intensity` has the shape of `mask`, and may
    have either polarity and non-finite values. Without it, objects are split by shape.
    """
    frame_box = Box((0, 0, 0), mask.shape)
    splitter = FrameSplitter(
        lambda box: mask[box.get_slices(frame_box)],
        None if intensity is None else lambda box: intensity[box.get_slices(frame_box)],
        frame_box,
        spacing,
    )
    return splitter.label_region(frame_box)
