"""Sums over the pixels of each label in a block. They add up across the blocks of a frame."""

from functools import reduce

import numpy as np

from napari_gmm._core.field_of_view.polytope import compute_box_surround_mask
from napari_gmm._core.frame_fit import FrameFit
from napari_gmm._core.inference.apply import get_class_labels
from napari_gmm._core.kernel import as_kernel_input, kernel
from napari_gmm._core.tile import Tile
from napari_gmm._inputs.validation import get_class_count
from napari_gmm._settings import Settings


def compute_label_sums(
    labels: np.ndarray, corrected: np.ndarray | None, core: Tile, fit: FrameFit, settings: Settings
) -> np.ndarray:
    """Return one row per label, over the pixels that are not excluded.

    Column 0 is the pixel count. If `corrected` (C, Z, Y, X) is given, each channel adds two
    columns: the sum and the sum of squares of its deviations from the fit's class mean.
    """
    included = _find_included_pixels(core, fit)
    counts = np.zeros(get_class_count(settings) + 1)
    max_label = len(fit.weights) - (settings.background != "none")
    nonzero_count = np.count_nonzero(labels)
    for label in range(2, max_label + 1):
        counts[label] = np.count_nonzero(labels == label)
    counts[1] = nonzero_count - counts.sum()
    if len(fit.weights):
        counts[0] = labels.size if included is None else np.count_nonzero(included)
        counts[0] -= nonzero_count
    if corrected is None:
        return counts[:, None]
    if included is not None:
        corrected = np.where(included, corrected, np.nan)
    means = np.zeros((len(corrected), len(counts)))
    means[:, get_class_labels(len(fit.weights), settings)] = fit.means.T
    flat_labels = as_kernel_input(labels).ravel()
    deviations = (
        _sum_deviations(flat_labels, as_kernel_input(channel).ravel(), channel_means)
        for channel, channel_means in zip(corrected, means, strict=True)
    )
    return np.column_stack([counts, *deviations])


def _find_included_pixels(core: Tile, fit: FrameFit) -> np.ndarray | None:
    masks = [] if core.mask is None else [core.mask]
    if core.pixels.dtype.kind == "f":
        masks += [np.isfinite(channel) for channel in core.pixels]
    if fit.padding is not None:
        masks.append((core.pixels != np.float64(fit.padding)).any(0))
    if fit.surrounds:
        masks.append(~compute_box_surround_mask(fit.surrounds, core.box))
    return reduce(np.logical_and, masks) if masks else None


@kernel
def _sum_deviations(labels: np.ndarray, values: np.ndarray, means: np.ndarray) -> np.ndarray:
    sums = np.zeros((len(means), 2))
    for index in range(len(labels)):
        deviation = values[index] - means[labels[index]]
        if np.isfinite(deviation):
            sums[labels[index], 0] += deviation
            sums[labels[index], 1] += deviation * deviation
    return sums
