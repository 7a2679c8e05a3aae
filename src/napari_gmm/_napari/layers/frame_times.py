"""The time of each frame of a layer, in seconds."""

import numpy as np

from napari_gmm._napari.layers.reader import FILE_KEY
from napari_gmm._napari.layers.snapshot import LayerSnapshot


def compute_frame_times(
    snapshot: LayerSnapshot, frame_interval: float | None
) -> tuple[float, ...] | None:
    """Return the seconds of each index of T, or None if they are unknown.

    `frame_interval` overrides the timestamps in the file, which override the layer's scale.
    """
    if "T" not in snapshot.layer_axes:
        return None
    axis = snapshot.layer_axes.index("T")
    indices = np.arange(snapshot.shape[axis])
    if frame_interval:
        return tuple((indices * frame_interval).tolist())
    view = snapshot.metadata.get(FILE_KEY)
    if view is not None and len(view.image.timestamps) == len(indices):
        return view.image.frame_times
    transform = snapshot.transform
    if transform.units[axis].dimensionality != "[time]":
        return None
    times = transform.translate[axis] + indices * transform.scale[axis]
    return tuple((times * transform.units[axis]).m_as("second").tolist())
