"""The local contrast of a frame's objects, which staining and focus change but a field cannot."""

import numpy as np

from napari_gmm._core.bias_field import compute_grid_coordinates
from napari_gmm._core.blur import apply_blur
from napari_gmm._core.frame_fit import FrameFit
from napari_gmm._core.inference.scores import build_threshold_preprocessor
from napari_gmm._core.model_selection.node_grid import compute_frame_length, create_node_grid
from napari_gmm._core.model_selection.statistics import estimate_quantile
from napari_gmm._core.numerics import F32
from napari_gmm._core.sampling.frame_sample import FrameSample

_NODE_SPACING_RANGE = (32.0, 48.0)  # pixels
_NODES_PER_AXIS = 16
_MAX_RATIO = 2.4  # to the median contrast, in either direction
_PRIOR_AREA = 0.024  # where objects cover less than this, the map tends to 1


def add_contrast_map(fit: FrameFit, sample: FrameSample) -> FrameFit:
    """Return `fit`, whose `rims` must be set, with the contrast map of the sampled frame."""
    assert fit.rims is not None
    geometry = sample.geometry
    preprocessor, *_ = build_threshold_preprocessor(fit, geometry)
    coordinates = compute_grid_coordinates(sample.grid.layout, geometry)
    values = preprocessor.preprocess_pixels(sample.grid.blurred_values, coordinates)
    values = values if len(values) == 1 else values.mean(0, keepdims=True)
    is_object = values > 1
    if not is_object.any():
        return fit
    ratios = values / F32(estimate_quantile(values[is_object], 0.5))
    ratios = np.fmin(np.fmax(ratios, F32(1 / _MAX_RATIO)), F32(_MAX_RATIO)) * is_object
    spacing = float(np.clip(compute_frame_length(geometry) / _NODES_PER_AXIS, *_NODE_SPACING_RANGE))
    grid = create_node_grid(geometry, values.shape[1:], spacing)
    sums = grid.sum_points(ratios)
    counts = grid.sum_points(is_object.astype(F32))
    sums *= counts.sum() / sums.sum()
    prior = _PRIOR_AREA * values.size / sums.size
    sums, counts = (apply_blur(nodes, 1.0, (1, 1, 1)) + prior for nodes in (sums, counts))
    contrast = (sums / counts).astype(float)
    return fit.model_copy(update={"rims": fit.rims.model_copy(update={"contrast": contrast})})
