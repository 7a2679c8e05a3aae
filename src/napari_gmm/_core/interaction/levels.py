"""Applies `sensitivity` and `boundary_offset`, which are relative to the fitted contrast."""

from typing import Literal

import numpy as np

from napari_gmm._core.frame_fit import FrameFit, PeakRelativeThreshold
from napari_gmm._core.model_selection.boundary import PEAK_RADIUS
from napari_gmm._settings import Settings

_MAX_INWARD_FRACTION = 0.5  # of the distance from the boundary level to the object's peak
_JOINT_OCTAVES_PER_OFFSET = 0.5


def get_object_polarity(settings: Settings) -> int:
    """Return 1 if the highest label is the brightest class, and -1 if it is the darkest."""
    return -1 if settings.background == "bright" else 1


def apply_sensitivity(fit: FrameFit, settings: Settings) -> FrameFit:
    """Return a two-class `fit` at `settings.sensitivity`, unless it is fitted at that already."""
    octaves = settings.sensitivity - fit.sensitivity
    if not octaves or len(fit.weights) != 2:
        return fit
    fit = fit.model_copy(update={"sensitivity": settings.sensitivity})
    polarity = get_object_polarity(settings)
    if fit.joint:
        return _shift_joint_scores(fit, octaves, polarity)
    background_mean = fit.means[::polarity][0].mean()
    thresholds = background_mean + (fit.thresholds - background_mean) * 2**-octaves
    return fit.model_copy(update={"thresholds": thresholds})


def apply_boundary_offset(fit: FrameFit, settings: Settings) -> FrameFit:
    """Return a two-class `fit` with other boundary levels. The test of the peaks is unchanged."""
    offset = settings.boundary_offset
    if not offset or len(fit.weights) != 2:
        return fit
    polarity = get_object_polarity(settings)
    if fit.joint:
        return _shift_joint_scores(fit, _JOINT_OCTAVES_PER_OFFSET * offset, polarity)
    rule = fit.rims or _create_constant_rule(fit, 0 if polarity > 0 else 1)
    offset *= polarity * (1 - 2 * rule.ground)  # the peaks may be those of label 0
    if offset > 0:
        names = ("share", "lift", "floor", "ceiling")
        levels = {name: getattr(rule, name) * 2**-offset for name in names}
    else:
        fraction = -offset * _MAX_INWARD_FRACTION
        max_peak = (rule.ceiling - rule.lift) / rule.share if rule.share else _get_peak(fit, rule)
        levels = {
            "share": rule.share + fraction * (1 - rule.share),
            "lift": rule.lift * (1 - fraction),
            "floor": rule.floor + fraction * (1 - rule.floor),
            "ceiling": rule.ceiling + fraction * (max(max_peak, rule.ceiling, 1) - rule.ceiling),
        }
    return fit.model_copy(update={"rims": rule.model_copy(update=levels)})


def _create_constant_rule(fit: FrameFit, background_index: Literal[0, 1]) -> PeakRelativeThreshold:
    """Return the rule that is equivalent to the plain threshold of `fit`."""
    is_above = fit.thresholds[0] > fit.means[background_index].mean()
    if is_above == bool(background_index):  # a manual threshold lies beyond the background mean
        background_index = 0 if background_index else 1
    return PeakRelativeThreshold(
        ground=background_index, share=0, lift=1, floor=1, ceiling=1, radius=PEAK_RADIUS
    )


def _get_peak(fit: FrameFit, rule: PeakRelativeThreshold) -> float:
    """Return the mean of the objects on the scale of `rule`."""
    levels = fit.means.mean(1) - fit.means[rule.ground].mean()
    height = fit.thresholds[0] - fit.means[rule.ground].mean()
    return float(levels[1 - rule.ground] / (height or 1))


def _shift_joint_scores(fit: FrameFit, octaves: float, polarity: int) -> FrameFit:
    """Move the boundary along the line between the means, as if it lay midway between them."""
    pooled_covariance = np.tensordot(fit.weights, fit.covariances, 1)
    difference = fit.means[1] - fit.means[0]
    squared_distance = difference @ np.linalg.lstsq(pooled_covariance, difference)[0]
    shift = polarity * (1 - 2**-octaves) * squared_distance / 2
    return fit.model_copy(update={"score_shift": fit.score_shift + float(shift)})
