"""Adds the local correction that scribbles gave to the scores of a tile."""

import numpy as np

from napari_gmm._core.bias_field import interpolate_grid
from napari_gmm._core.frame_fit import ScoreCorrection
from napari_gmm._core.numerics import F32
from napari_gmm._core.tile import Box


def add_score_correction(scores: np.ndarray, correction: ScoreCorrection, box: Box) -> None:
    """Update the (Z, Y, X) two-class `scores` of `box` in place."""
    coordinates = (
        (np.arange(start, stop) - first) / (stride * max(count - 1, 1))
        for start, stop, first, stride, count in zip(
            box.start,
            box.stop,
            correction.first,
            correction.stride,
            correction.offsets.shape,
            strict=True,
        )
    )
    offsets = interpolate_grid(correction.offsets.astype(F32), *coordinates)
    scores += offsets * np.maximum(np.abs(scores), F32(correction.unit))
