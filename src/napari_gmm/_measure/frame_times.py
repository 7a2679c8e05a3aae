"""The time of each frame in seconds."""

from typing import Any

import numpy as np

from napari_gmm._errors import InputError
from napari_gmm._execution.block_source import CalibratedSource
from napari_gmm._inputs.metadata import get_image_times


def get_frame_times(source: CalibratedSource, frame_times: Any = None) -> np.ndarray | None:
    """Return the seconds at each index of T, or None if they are unknown or there is no T axis.

    `frame_times` overrides the setting `frame_interval`, which overrides the image's metadata.
    """
    axes = source.axes
    if axes.time_axis is None:
        return None
    frame_count = axes.get_length("T")
    if frame_times is not None:
        times = np.asarray(frame_times)
        if times.shape != (frame_count,) or times.dtype.kind not in "iuf":
            raise InputError(
                f"frame_times has dtype {times.dtype} and shape {times.shape}. Give {frame_count} "
                "numbers: the seconds at each index of T."
            )
        return times.astype(float)
    if source.settings.frame_interval is not None:
        return np.arange(frame_count) * source.settings.frame_interval
    return get_image_times(source.source, axes)
