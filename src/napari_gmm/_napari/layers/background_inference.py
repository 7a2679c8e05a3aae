"""Detection of a stained slide, whose background is the bright glass."""

import numpy as np
from napari.layers import Image

_SAMPLE_SIDE = 128
_MAX_LAZY_SIDE = 1024  # of the center crop that is read from a lazy layer
_MIN_RELATIVE_MEDIAN = 1 / 3  # of the brightness range; fluorescence is mostly darker than this


def is_brightfield(layer: Image) -> bool:
    """Return whether `layer` is an RGB image of colored matter on a bright, neutral background.

    A stain absorbs light, so the darker pixels have more chroma than the brightest ones. In
    fluorescence, the brightest pixels have the most.
    """
    if not layer.rgb:
        return False
    colors = _sample_colors(layer)
    colors = colors[np.isfinite(colors).all(1)]
    if not colors.size:
        return False
    brightness = colors.mean(1)
    chroma = np.ptp(colors, axis=1)
    low, dark, median, bright, high = np.quantile(brightness, [0.005, 0.05, 0.5, 0.95, 0.995])
    is_absorbing = chroma[brightness <= dark].mean() > chroma[brightness >= bright].mean()
    return bool(is_absorbing and median - low >= _MIN_RELATIVE_MEDIAN * (high - low))


def _sample_colors(layer: Image) -> np.ndarray:
    """Return (n, 3) colors of the middle plane of the coarsest level."""
    data = layer.data[-1] if layer.multiscale else layer.data
    *leading_sizes, height, width, _ = data.shape
    max_side = max(height, width) if isinstance(data, np.ndarray) else _MAX_LAZY_SIDE
    crop = [slice(max(size - max_side, 0) // 2, (size + max_side) // 2) for size in (height, width)]
    plane = np.asarray(data[*(size // 2 for size in leading_sizes), *crop])
    row_stride, column_stride = (max(size // _SAMPLE_SIDE, 1) for size in plane.shape[:2])
    return plane[::row_stride, ::column_stride, :3].reshape(-1, 3).astype(float)
