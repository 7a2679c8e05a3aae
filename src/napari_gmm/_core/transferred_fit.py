"""Transfers the classes of a stored fit to a frame that it was not fitted to."""

import numpy as np

from napari_gmm._core import constraints
from napari_gmm._core.bias_field import MIN_GAIN, correct_grid_sample, interpolate_grid
from napari_gmm._core.fitting import fit_frames, fit_with_learned_settings
from napari_gmm._core.frame_fit import BiasField, FrameFit
from napari_gmm._core.model_selection.contrast_map import add_contrast_map
from napari_gmm._core.numerics import F32
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._settings import Settings

_RELATIVE_TOLERANCE = 1e-4  # covers rounding that differs between machines
_MIN_CLASS_WEIGHT = 1e-6
_GAIN_GRID = (np.linspace(0, 1, 17),) * 3
_FIELD_CHOICES = ("bias", "window", "targets")
_MAX_RESIDUAL_RATIO = 1.5
_NEGLIGIBLE_RESIDUAL = 0.1  # of the distance between the class means

_Numeric = np.ndarray | float


class TransferredFit(FrameFit):
    """Stored classes on another frame, with that frame's padding, contrast and quality.

    `field` maps the frame to the intensity scale of the classes, and determines the labels.
    `frame_field` preserves the frame's brightness, and determines `bias` and `corrected`.
    """

    frame_field: BiasField | None = None


def is_same_fit(stored: FrameFit, actual: FrameFit) -> bool:
    """Return whether `actual` equals `stored` up to rounding, which implies the same frame."""
    if stored.means.shape != actual.means.shape or (stored.field is None) != (actual.field is None):
        return False
    if not stored.means.size:
        return True
    scale = max(np.ptp(stored.means, axis=0).max(), np.sqrt(stored.covariances.max()))
    comparisons: list[tuple[_Numeric, _Numeric, _Numeric]] = [
        (stored.means, actual.means, scale),
        (stored.weights, actual.weights, stored.weights),
        (stored.quality, actual.quality, 1.0),
    ]
    if stored.field and actual.field:
        comparisons.append((stored.field.shift, actual.field.shift, scale))
    return all(
        np.shape(first) == np.shape(second)
        and np.all(np.abs(np.subtract(first, second)) <= _RELATIVE_TOLERANCE * unit)
        for first, second, unit in comparisons
    )


def transfer_fit(
    stored: FrameFit,
    frame_fit: FrameFit,
    sample: FrameSample,
    settings: Settings,
) -> TransferredFit:
    """Return the classes of `stored` for the frame that `sample` and `frame_fit` describe."""
    if stored.learned:
        frame_fit = fit_with_learned_settings([sample], settings, stored.learned)
        if is_same_fit(stored, frame_fit):
            return TransferredFit(**dict(stored) | {"frame_field": stored.field})
    own_fit = frame_fit
    choices_differ = any(
        stored.chosen.get(key) != frame_fit.chosen.get(key) for key in _FIELD_CHOICES
    )
    if stored.field is not None and choices_differ:
        refit = fit_frames([sample], settings, stored.model_copy(update={"field": None}))
        frame_fit = refit if len(refit.weights) else frame_fit
    changes = {
        "field": _match_background(frame_fit, stored, settings),
        "frame_field": frame_fit.field,
        "padding": frame_fit.padding,
        "surrounds": frame_fit.surrounds,
        "correction": None,
    }
    fit: FrameFit = TransferredFit(**dict(stored) | changes)
    if fit.rims and fit.rims.contrast is not None:
        fit = add_contrast_map(fit, sample)
    quality = own_fit.quality * _compute_agreement(fit, own_fit, sample, settings)
    return TransferredFit(**dict(fit) | {"quality": quality})


def reuse_stored_fit(
    stored: FrameFit, frame_fit: FrameFit, sample: FrameSample, settings: Settings
) -> FrameFit | None:
    """Return a fit with the labels of `stored`, or None if that does not describe the frame.

    It does if its field leaves about as small a residual as the frame's own field.
    """
    if not len(stored.weights) or not len(frame_fit.weights):
        return None
    if len(stored.weights) == 1:
        deviations = _correct_blurred_values(stored, sample) - stored.means.T
        is_blank = np.nanmean(np.square(deviations)) <= 1.2 * stored.covariances.max()
        return stored if is_blank else None
    transferred = transfer_fit(stored, frame_fit, sample, settings)
    max_residual = _MAX_RESIDUAL_RATIO * _compute_residual(transferred, sample)
    if _compute_residual(stored, sample) > max_residual + _NEGLIGIBLE_RESIDUAL:
        return None
    return TransferredFit(
        **dict(stored) | {"quality": transferred.quality, "frame_field": stored.field}
    )


def _match_background(
    frame_fit: FrameFit, stored: FrameFit, settings: Settings
) -> BiasField | None:
    """Return the frame's field, offset towards the stored background level.

    Each field averages 1 over its own frame, so a crop or another lamp position changes the
    level. A difference is attributed to illumination only while the two fields still agree
    somewhere: under equal fields the class boundaries are absolute. With shading="haze" the field
    is the background itself, so the whole difference is removed.
    """
    if (reference := stored.field or frame_fit.field) is None:
        return None
    flat_field = reference.model_copy(update={"shift": 0 * reference.shift, "gain": None})
    field = frame_fit.field or flat_field
    index = -1 if settings.background == "bright" else 0
    stored_level = stored.means[index]
    difference = frame_fit.means[frame_fit.weights > _MIN_CLASS_WEIGHT][index] - stored_level
    if stored.field is None or stored.chosen.get("shading") != "haze":
        ratios = _sample_relative_level(stored.field) / _sample_relative_level(field)
        scale = reference.level * _compute_class_gain(reference, stored_level)
        bounds = (ratios - 1) * scale[:, None]
        difference = difference.clip(bounds.min(1, initial=0), bounds.max(1, initial=0))
    correction = (difference / _compute_class_gain(field, stored_level))[:, None, None, None]
    offsets = field.shift + correction * (1 + field.slope[:, None, None, None] * field.shift)
    return field.model_copy(update={"shift": offsets})


def _compute_class_gain(field: BiasField, level: np.ndarray) -> np.ndarray:
    """Return the change of the intensity `level` per unit of field offset."""
    return np.maximum(1 + field.slope * (level - field.pivot), MIN_GAIN)


def _sample_relative_level(field: BiasField | None) -> np.ndarray:
    """Return (C, n) values of 1 + shift / level, on a regular grid over the field's region."""
    if field is None:
        return np.ones((1, 1))
    ratios = np.maximum(1 + field.shift / field.level[:, None, None, None], MIN_GAIN).astype(F32)
    return np.array([interpolate_grid(nodes, *_GAIN_GRID).ravel() for nodes in ratios])


def _correct_blurred_values(fit: FrameFit, sample: FrameSample) -> np.ndarray:
    """Return the (C, n) corrected blurred values of the grid, with NaN where excluded."""
    return correct_grid_sample(sample, fit, blurred=True).reshape(len(sample.grid.values), -1)


def _compute_residual(fit: FrameFit, sample: FrameSample) -> float:
    """Return a typical distance of the points from the nearest class mean, in class distances."""
    values = _correct_blurred_values(fit, sample).mean(0)
    levels = fit.means.mean(1)
    distances = np.abs(values[np.isfinite(values)] - levels[:, None]).min(0)
    spacing = np.ptp(levels) / (len(levels) - 1) or 1.0
    return float(np.quantile(distances, 0.75) / spacing) if len(distances) else 0.0


def _compute_agreement(
    fit: FrameFit, own_fit: FrameFit, sample: FrameSample, settings: Settings
) -> float:
    """Return the mean Dice between the object classes of two fits, on the grid of `sample`."""
    class_count = len(fit.weights)
    values, own_values = (_correct_blurred_values(each, sample) for each in (fit, own_fit))
    is_valid = np.isfinite(values + own_values).all(0)
    classes = constraints.classify_pixels(values[:, is_valid], fit)
    own_classes = constraints.classify_pixels(own_values[:, is_valid], own_fit)
    matches, sizes, own_sizes = (
        np.bincount(indices, minlength=class_count)[:class_count]
        for indices in (classes[classes == own_classes], classes, own_classes)
    )
    dice = (2 * matches + 1) / (sizes + own_sizes + 1)
    return float({"dark": dice[1:], "bright": dice[:-1], "none": dice}[settings.background].mean())
