"""Resolves classes="auto" to one count for all frames, which fixes the shapes of the outputs."""

from math import prod
from statistics import median_high

from napari_gmm._core.fitting import count_classes
from napari_gmm._core.temporal_smoothing import select_spaced_indices
from napari_gmm._execution.block_grid import unravel_index
from napari_gmm._execution.fitter import AUTO_REFERENCE_COUNT, FrameFitter
from napari_gmm._execution.scheduler import ExecutionContext
from napari_gmm._settings import MAX_CLASSES, LocalGmmSettings


def resolve_class_count(fitter: FrameFitter, context: ExecutionContext) -> int:
    """Return the median count of a few frames, whose samples stay in the cache of `fitter`.

    Manual thresholds determine the count, and the scribble labels are its lower bound.
    """
    settings = fitter.settings
    assert isinstance(settings, LocalGmmSettings)
    if settings.thresholds is not None:
        return min(max(len(settings.thresholds) + 1, 2), MAX_CLASSES)
    inputs = fitter.inputs
    shape = inputs.axes.frame_shape
    samples = [
        fitter.get_sample(unravel_index(index, shape), context)
        for index in select_spaced_indices(prod(shape), AUTO_REFERENCE_COUNT)
    ]
    counts = [count for sample in samples if (count := count_classes(sample, settings))]
    return max(median_high(counts or [2]), inputs.count_scribble_labels())
