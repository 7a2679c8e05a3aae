"""The schema of a model file, and validation that keeps invalid parameters from the kernels."""

from math import prod
from operator import not_
from typing import Annotated, Any

import numpy as np
from pydantic import Field, ValidationError

from napari_gmm._core.frame_fit import FrameFit, FrozenRecord
from napari_gmm._errors import InputError
from napari_gmm._inputs.channels import MAX_CHANNELS
from napari_gmm._inputs.validation import get_class_count
from napari_gmm._settings import MAX_BLUR, Settings
from napari_gmm._settings_file import create_settings
from napari_gmm._utils import versioned_json

# Earlier versions only lack optional keys, whose defaults reproduce their labels.
VERSION = 4
FITTER_VERSION = 2  # increases whenever the same frame gets another fit
MAX_FITS = 100_000
MAX_MEBIBYTES = 2048
_MAX_SMOOTHING = 1000
_MAX_PEAK_RADIUS = 3  # the halo of a tile in a volume allows no more
_RECORDED_SETTINGS = {"blur", "smoothing", "edge_scale"}  # `chosen` repeats a given value
_LEARNED_SETTINGS = {"background", "sensitivity", "bias", "shading", "window", "rims", "margins"}
_REMEDY = "Use the file as it was saved, or fit the model again."

AxisLength = Annotated[int, Field(ge=1)]
Point = Annotated[tuple[int, ...], Field(min_length=3, max_length=3)]


class StoredFit(FrozenRecord):
    region: tuple[Point, Point]  # the start and stop of the box that the field spans
    fit: FrameFit


class ModelContents(FrozenRecord):
    shape: Point  # of one frame
    channels: int = Field(ge=1, le=MAX_CHANNELS)
    frames: tuple[AxisLength, ...]  # along T and I, with 1 where a fit serves the whole axis
    flat_field: bool
    dark_field: bool = Field(False, exclude_if=not_)
    fitter_version: int = 1
    fits: list[StoredFit]


def check_fit_count(fit_count: int) -> None:
    if fit_count > MAX_FITS:
        raise InputError(
            f"The model has fits for {fit_count:,} frames, above the limit of {MAX_FITS:,} for a "
            "model file. Fit it with time='shared', or to a part of the movie."
        )


def parse_model(text: str | bytes) -> tuple[Settings, ModelContents]:
    # Counted in the text, because parsing that many fits would take minutes.
    check_fit_count(text.count('"region"') if isinstance(text, str) else text.count(b'"region"'))
    document = versioned_json.parse_document(text, "model", VERSION)
    if not isinstance(values := document.pop("settings", None), dict):
        raise InputError(
            f"The model file has no settings: 'settings' is missing or is not an object. {_REMEDY}"
        )
    settings = create_settings(values)
    try:
        contents = ModelContents.model_validate(document)
    except ValidationError as error:
        raise InputError(
            f"The model is damaged: {versioned_json.format_validation_error(error)} {_REMEDY}"
        ) from None
    except (TypeError, OverflowError) as error:
        raise InputError(f"The model is damaged: {error}. {_REMEDY}") from None
    if len(contents.fits) != prod(contents.frames):
        raise InputError(
            f"The model is damaged: it lacks fits for some frames ({len(contents.fits)} fits for "
            f"frames={contents.frames}). {_REMEDY}"
        )
    fits = [_restore_empty_shapes(stored_fit, contents.channels) for stored_fit in contents.fits]
    for index, stored_fit in enumerate(fits):
        if error_message := _find_fit_error(stored_fit.fit, contents.channels, settings):
            raise InputError(f"The model is damaged: in fit {index}, {error_message}. {_REMEDY}")
        if name := _find_contradicted_setting(stored_fit.fit, settings):
            raise InputError(
                f"The model's settings have {name}={getattr(settings, name)!r}, but fit {index} "
                f"was made with another value. Fit the model again with that {name}: editing the "
                "settings in a model file does not change its classes."
            )
    return settings, contents.model_copy(update={"fits": fits})


def _restore_empty_shapes(stored_fit: StoredFit, channel_count: int) -> StoredFit:
    """Restore the shapes of empty `means` and `covariances`, which JSON does not preserve."""
    if stored_fit.fit.means.size or stored_fit.fit.covariances.size:
        return stored_fit
    empty_arrays = {
        "means": np.empty((0, channel_count)),
        "covariances": np.empty((0, channel_count, channel_count)),
    }
    return stored_fit.model_copy(update={"fit": stored_fit.fit.model_copy(update=empty_arrays)})


def _find_fit_error(fit: FrameFit, channel_count: int, settings: Settings) -> str | None:
    class_count = fit.weights.size
    shapes = {
        "weights": (class_count,),
        "means": (class_count, channel_count),
        "covariances": (class_count, channel_count, channel_count),
        "thresholds": (0 if fit.joint and not fit.thresholds.size else max(class_count - 1, 0),),
    }
    if fit.pure_means is not None:
        shapes["pure_means"] = (class_count, channel_count)
    for name, shape in shapes.items():
        if getattr(fit, name).shape != shape:
            return f"the {name} do not match {class_count} classes and {channel_count} channel(s)"
    if class_count > (max_class_count := get_class_count(settings)):
        return f"there are more classes ({class_count}) than in the settings ({max_class_count})"
    if class_count and (fit.weights.min() < 0 or abs(fit.weights.sum() - 1) > 0.01):
        return f"the weights are not shares of 1 (weights={fit.weights.tolist()})"
    if ((variances := np.diagonal(fit.covariances, 0, 1, 2)) < 0).any():
        return f"a variance is negative ({variances.min():g} in covariances)"
    if (np.diff(fit.thresholds) < 0).any():
        return f"the thresholds do not rise (thresholds={fit.thresholds.tolist()})"
    if not 0 <= fit.blur <= MAX_BLUR:
        return f"the blur is out of range (blur={fit.blur}; expected 0 to {MAX_BLUR:g})"
    if not 0 <= fit.smoothing <= _MAX_SMOOTHING:
        return (
            f"the smoothing is out of range (smoothing={fit.smoothing}; expected 0 to "
            f"{_MAX_SMOOTHING})"
        )
    if fit.rims is not None and fit.thresholds.size != 1:
        return f"rims need two classes and a threshold (thresholds={fit.thresholds.tolist()})"
    if fit.rims and not 0 < (fit.rims.radius or 1) <= _MAX_PEAK_RADIUS:
        return f"the rims' radius is out of range (radius={fit.rims.radius})"
    if not _has_valid_contrast(fit):
        return "the rims' contrast is not a 3D grid of positive numbers"
    if not set(fit.pins.values()) <= set(range(class_count)):
        return f"pins={fit.pins} maps a scribble to none of the {class_count} classes"
    if fit.correction and not (fit.correction.offsets.ndim == 3 and fit.correction.offsets.size):
        return "the correction's offsets are not a 3D grid"
    if not _has_valid_learned_settings(fit, settings):
        return f"learned={fit.learned} does not hold settings that scribbles can change"
    if not _has_valid_field(fit, channel_count):
        return f"the field is not one grid for each of the {channel_count} channel(s)"
    return None


def _find_contradicted_setting(fit: FrameFit, settings: Settings) -> str | None:
    """Return the name of a setting whose value cannot have produced `fit`."""
    actual: dict[str, Any] = {}
    if fit.weights.size:
        actual["thresholds"] = tuple(fit.thresholds.tolist())
    if fit.status == "ok" and settings.method == "local_gmm":
        actual["classes"] = fit.weights.size
    if fit.weights.size > 1:
        actual |= {name: fit.chosen[name] for name in _RECORDED_SETTINGS & fit.chosen.keys()}
    actual |= {name: True for name, part in (("rims", fit.rims), ("bias", fit.field)) if part}
    for name, value in actual.items():
        if getattr(settings, name, None) not in (None, value):
            return name
    return None


def _has_valid_learned_settings(fit: FrameFit, settings: Settings) -> bool:
    if not fit.learned:
        return True
    try:
        learned_settings = create_settings(settings.model_dump() | fit.learned)
    except InputError:
        return False
    return fit.learned.keys() <= _LEARNED_SETTINGS and all(
        getattr(learned_settings, name) == value for name, value in fit.learned.items()
    )


def _has_valid_contrast(fit: FrameFit) -> bool:
    grid = fit.rims.contrast if fit.rims else None
    return grid is None or (grid.ndim == 3 and grid.size > 0 and grid.min() > 0)


def _has_valid_field(fit: FrameFit, channel_count: int) -> bool:
    if fit.field is None:
        return True
    offsets = fit.field.shift
    scalars = (fit.field.pivot, fit.field.slope, fit.field.level)
    is_grid = offsets.ndim == 4 and len(offsets) == channel_count and offsets.size > 0
    is_grid &= fit.field.gain is None or (
        fit.field.gain.shape == offsets.shape[1:] and fit.field.gain.min(initial=1) > 0
    )
    return is_grid and all(values.shape == (channel_count,) for values in scalars)
