"""Excludes the surround from frame samples.

A surround is one class too many. It has an extreme intensity and a shape that no specimen has
(`fills.py` and `margins.py`), and the remaining pixels still hold the requested classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage as ndi

from napari_gmm._core.field_of_view.fills import (
    count_box_points,
    iter_lettering_intervals,
    iter_padding_values,
)
from napari_gmm._core.field_of_view.margins import find_margin, iter_margin_intervals
from napari_gmm._core.field_of_view.polytope import compute_surround_mask
from napari_gmm._core.field_of_view.scene import (
    Scene,
    get_quantile,
    sort_finite,
)
from napari_gmm._core.frame_fit import Surround
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._settings import Settings

_MIN_POINT_COUNT = 200
_MIN_EDGE_TO_MEDIAN_GRADIENT = 3.6  # Gaussian noise or texture has 2.8 at the quantile 0.995
_MIN_BAR_FRACTION = 0.2  # of the lettering
_MIN_MODE_HEIGHT = 0.02  # relative to the highest mode
_MAX_SURROUND_MISMATCH = 0.02  # the fraction of grid points, between frames that share a fit


@dataclass(frozen=True)
class FieldOfView:
    """Frame samples without their surround, and how to exclude it from the labels.

    Attributes
    ----------
    samples : sequence of FrameSample
        The samples, with NaN grid points and masked patch pixels in and next to the surround.
    padding, surrounds
        As in `FrameFit`.
    may_hide_class : bool
        Whether the excluded pixels are a class if the fit of `samples` has too few classes.
    """

    samples: Sequence[FrameSample]
    padding: float | None = None
    surrounds: tuple[Surround, ...] = ()
    may_hide_class: bool = False


def find_field_of_view(samples: Sequence[FrameSample], settings: Settings) -> FieldOfView:
    """Exclude padding, margins, rims and lettering from the samples of frames that share a fit."""
    fields = [_find_frame_field(Scene(sample), settings) for sample in samples]
    surrounds = fields[0].surrounds
    if surrounds and len(fields) > 1:
        coordinates = Scene(samples[0]).coordinates
        masks = np.array([compute_surround_mask(field.surrounds, coordinates) for field in fields])
        if (masks != masks[0]).mean((1, 2, 3)).max() > _MAX_SURROUND_MISMATCH:
            surrounds = ()
    return FieldOfView(
        [field.samples[0] for field in fields],
        next((field.padding for field in fields if field.padding is not None), None),
        surrounds,
        any(field.may_hide_class for field in fields),
    )


def _find_frame_field(scene: Scene, settings: Settings) -> FieldOfView:
    original = scene
    if scene.point_count < _MIN_POINT_COUNT or not len(scene.sample.patches.pixels):
        return FieldOfView([scene.sample])
    padding = None
    may_hide_class = True
    fill_intervals = []
    for value in iter_padding_values(original):
        # With several classes the outermost layer can be one, like the fluid around a brain.
        rest = scene.exclude_intensities(value, value, getattr(settings, "classes", 2) != 2)
        if rest.point_count < _MIN_POINT_COUNT:
            continue
        is_brighter = value > get_quantile(rest.sorted_blurred, 0.5)
        is_object_level = is_brighter == (settings.background != "bright")
        if padding is not None or (is_object_level and value > 0):
            fill_intervals.append((value, value))  # saturated objects can have this value too
            continue
        padding = value
        may_hide_class = not _is_frame_border(original.values == value, is_object_level)
        scene = rest

    surrounds = []
    has_margins = settings.thresholds is None if settings.margins is None else settings.margins
    for low, high in list(iter_margin_intervals(scene)) if has_margins else ():
        surround = find_margin(scene, low, high)
        if surround and _has_classes(rest := scene.exclude_surround(surround), settings):
            surrounds.append(surround)
            scene = rest

    lettering = [] if settings.targets == "rare" else list(iter_lettering_intervals(scene))
    for low, high in lettering + fill_intervals:
        if _has_classes(rest := scene.exclude_intensities(low, high), settings):
            if padding is None and (low, high) in lettering:
                padding = _find_scale_bar_value(scene, scene.extremes[high == np.inf])
            scene = rest
    may_hide_class &= scene is not original
    return FieldOfView([scene.sample], padding, tuple(surrounds), may_hide_class)


def _find_scale_bar_value(scene: Scene, value: float) -> float | None:
    """Return `value` if its pixels include a bar, which saturated objects would not."""
    is_fill = (scene.sample.grid.values == value).all(0)
    has_bar = count_box_points(is_fill) > _MIN_BAR_FRACTION * np.count_nonzero(is_fill)
    return value if has_bar else None


def _is_frame_border(is_padding: np.ndarray, is_object_level: bool) -> bool:
    """Return whether the padding is no class even if the other pixels are uniform.

    A background encloses its objects, and objects do not enclose their background.
    """
    face_fractions = np.array(
        [
            is_padding.take(index, axis).mean()
            for axis in np.flatnonzero(np.greater(is_padding.shape, 1))
            for index in (0, -1)
        ]
    )
    if is_object_level:
        return bool(face_fractions.max() > 0.9)
    return bool(np.mean(face_fractions < 1) > 0.5)


def _has_classes(scene: Scene, settings: Settings) -> bool:
    """Return whether `scene` has the requested classes, and not only noise, texture or shading."""
    if scene.point_count < _MIN_POINT_COUNT:
        return False
    class_count = getattr(settings, "classes", 2)
    if class_count in (2, "auto"):
        # Differences between grid points show the edges that a coarse grid does not sample.
        corners = scene.blurred[:, :-1, :-1]
        steps = np.hypot(scene.blurred[:, 1:, :-1] - corners, scene.blurred[:, :-1, 1:] - corners)
        return _has_edges(scene.gradient) or _has_edges(steps)
    flat_values = scene.blurred[scene.gradient <= np.nanmedian(scene.gradient)]
    counts, _ = np.histogram(flat_values, 64, tuple(np.quantile(flat_values, [0.002, 0.998])))
    density = ndi.gaussian_filter1d(counts.astype(float), 1.0, mode="constant")
    is_mode = density == ndi.maximum_filter1d(density, 7)
    is_mode &= density > _MIN_MODE_HEIGHT * density.max()
    return bool(np.count_nonzero(is_mode) >= class_count)


def _has_edges(gradient: np.ndarray) -> bool:
    """Return whether the gradient magnitudes have a longer tail than those of a Gaussian field."""
    ordered = sort_finite(gradient)
    return get_quantile(ordered, 0.995) > _MIN_EDGE_TO_MEDIAN_GRADIENT * get_quantile(ordered, 0.5)
