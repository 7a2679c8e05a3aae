"""Validates the channel names and timestamps that a reader found. Invalid ones are dropped."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np

from napari_gmm.io._image import Image

TIMESTAMP_DECIMALS = 9  # removes the rounding error of the subtraction
_CHANNEL_ID = re.compile(r"Channel(:\d+)+")  # what libraries report for an unnamed channel


def normalize_annotations(image: Image) -> Image:
    """Return `image` with one distinct name per channel and timestamps from 0, or with none."""
    return replace(
        image, channel_names=_normalize_channel_names(image), timestamps=_normalize_times(image)
    )


def _normalize_channel_names(image: Image) -> tuple[str, ...]:
    """Replace an empty name by the channel index, and append the index to a repeated name."""
    names = [str(name).strip() for name in image.channel_names]
    names = ["" if _CHANNEL_ID.fullmatch(name) else name for name in names]
    if len(names) != image.get_axis_length("C") or not any(names):
        return ()
    names = [name or str(index) for index, name in enumerate(names)]
    while len(counts := Counter(names)) < len(names):
        names = [
            name if counts[name] == 1 else f"{name}_{index}" for index, name in enumerate(names)
        ]
    return tuple(names)


def _normalize_times(image: Image) -> tuple[float, ...]:
    if not 1 < len(image.timestamps) == image.get_axis_length("T"):
        return ()
    times = np.array(image.timestamps, float)
    # Programs write 0 or a constant for frames whose time they did not record.
    if not (np.isfinite(times).all() and (np.diff(times) >= 0).all() and times[-1] > times[0]):
        return ()
    return tuple(np.round(times - times[0], TIMESTAMP_DECIMALS).tolist())
