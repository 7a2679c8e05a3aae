"""Fits two classes to one channel: selects a candidate, then fits the mixture that it defines."""

from typing import Literal

import numpy as np

from napari_gmm._core.frame_fit import FrameFit, get_fit_status
from napari_gmm._core.mixture.two_classes import refine_two_classes
from napari_gmm._core.model_selection.backgrounds import SMOOTH
from napari_gmm._core.model_selection.boundary import (
    PEAK_FACTOR,
    derive_peak_relative_threshold,
    select_blur_and_smoothing,
)
from napari_gmm._core.model_selection.selected_field import build_selected_field
from napari_gmm._core.model_selection.selection import CandidateSelector, Selection
from napari_gmm._core.normalization import IntensityNormalization
from napari_gmm._core.normalized_sample import NormalizedSample
from napari_gmm._core.numerics import F32
from napari_gmm._settings import LocalGmmSettings

_MIN_LEVEL = 0.01  # of the selected height; a lower manual threshold is inside the background


def fit_two_classes(
    sample: NormalizedSample,
    settings: LocalGmmSettings,
    normalization: IntensityNormalization,
    reference_fit: FrameFit | None,
) -> FrameFit | None:
    """Return the fit of a one-channel `sample`, or None if no level has a boundary.

    The fit has the polarity and the illumination of `reference_fit`, if that has them.
    """
    selector = CandidateSelector(sample, settings)
    if reference_fit and reference_fit.rims:
        selection = selector.select_candidates(1 - 2 * reference_fit.rims.ground)
    else:
        selection = selector.select_polarity(-1 if settings.background == "bright" else 1)
    reference_field = reference_fit.field if reference_fit else None
    shared_gain = reference_field.compute_gain_nodes()[0] if reference_field else None
    if selection is None:
        return None
    return build_fit(selector, selection, sample, settings, normalization, shared_gain)


def build_fit(
    selector: CandidateSelector,
    selection: Selection,
    sample: NormalizedSample,
    settings: LocalGmmSettings,
    normalization: IntensityNormalization,
    shared_gain: np.ndarray | None = None,
) -> FrameFit:
    """Return the mixture whose class boundary is the level of `selection`, or the manual one."""
    flexibility = selection.background.flexibility
    selected = build_selected_field(selection, sample, normalization)
    stated_polarity = -1 if settings.background == "bright" else 1
    relative_level = 2 ** (-settings.sensitivity * stated_polarity * selected.polarity)
    points = selected.gather_points(sample, 1)
    blur, smoothing = select_blur_and_smoothing(
        selected.gather_points(sample, relative_level) if settings.sensitivity else points,
        sample.geometry,
        selection.compute_mean(selection.candidates.scale_index),
    )
    blur = blur if settings.blur is None else settings.blur
    smoothing = smoothing if settings.smoothing is None else settings.smoothing

    # Levels count from 0 at the background mean to 1 at the selected level.
    origin = normalization.origin[0] + normalization.unit[0] * selected.background_mean
    unit = normalization.unit[0] * selected.polarity * selected.height
    has_rims = settings.thresholds is None if settings.rims is None else settings.rims
    peak_factor = PEAK_FACTOR if has_rims else 1.0
    automatic_threshold = origin + unit * peak_factor * relative_level
    threshold = settings.thresholds[0] if settings.thresholds else automatic_threshold
    level = (threshold - origin) / unit
    background_index: Literal[0, 1] = 0 if selected.polarity > 0 else 1
    rims = None
    if has_rims and level > _MIN_LEVEL:
        peak_points = selected.gather_points(sample, level)
        rims = derive_peak_relative_threshold(peak_points, background_index, blur)

    field = selected.field
    if field and rims:
        if shared_gain is None or shared_gain.shape != field.shift.shape[1:]:
            smooth_background = selector.family.get_background(min(flexibility, SMOOTH), 1)
            zero = -normalization.origin[0] / normalization.unit[0]
            gain = selected.estimate_illumination(smooth_background, sample, zero)
        else:
            gain = shared_gain
        field = field.model_copy(update={"gain": gain})

    values = points.blurred + F32(max(1 - blur**2, 0)) * (points.values - points.blurred)
    classes = refine_two_classes(values, level / peak_factor)
    order = slice(None, None, selected.polarity)
    chosen: dict[str, bool | float | str] = {"bias": selected.field is not None}
    if selected.field:
        chosen["shading"] = "smooth" if flexibility <= SMOOTH else "haze"
        chosen["window"] = settings.window or selector.family.get_window(flexibility)
    chosen["targets"] = settings.targets or "common"
    return FrameFit(
        status=get_fit_status(2, settings.class_count),
        means=origin + unit * np.array([0, classes.means[1]])[order, None],
        covariances=unit**2 * classes.variances[order, None, None],
        weights=np.array([1 - points.area, points.area])[order],
        thresholds=[threshold],
        rims=rims,
        sensitivity=settings.sensitivity,
        field=field,
        blur=blur,
        smoothing=smoothing,
        padding=normalization.padding,
        quality=selector.predict_dice(selection, max(level / peak_factor, _MIN_LEVEL)),
        energy=classes.energies,
        converged=classes.converged,
        chosen=chosen | {"blur": blur, "smoothing": smoothing, "rims": rims is not None},
    )
