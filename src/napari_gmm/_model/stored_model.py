"""Applies the contents of a model file to an image: its settings, and the fit of each frame."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from napari_gmm._core.fitting import fit_frames
from napari_gmm._core.frame_fit import FrameFit
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._core.tile import Index
from napari_gmm._core.transferred_fit import is_same_fit, reuse_stored_fit, transfer_fit
from napari_gmm._errors import InputError
from napari_gmm._execution.engine import Engine
from napari_gmm._execution.input_arrays import InputArrays
from napari_gmm._inputs.axes import get_xarray_axis_codes
from napari_gmm._inputs.metadata import get_image_spacing
from napari_gmm._model.model_file import FITTER_VERSION, ModelContents, StoredFit
from napari_gmm._settings import Settings
from napari_gmm._settings_file import create_settings
from napari_gmm._utils.axis_codes import CHANNEL_AXES, SPACE_AXES, select_axes
from napari_gmm._utils.units import convert_value

_IMAGE_SETTINGS = {"axes", "spacing", "unit", "frame_interval", "channel", "background", "objects"}
_MAX_CANDIDATE_FITS = 128
_MAX_MATCHING_POINTS = 4096


@dataclass(frozen=True, eq=False)
class StoredModel:
    """The `SavedFitSource` of a `Model`."""

    settings: Settings
    contents: ModelContents

    def create_inputs(
        self,
        image: Any,
        mask: Any,
        scribbles: Any,
        flat_field: Any,
        dark_field: Any,
        changes: dict[str, Any],
    ) -> InputArrays:
        """Return the inputs under the model's settings and `changes`, if they are compatible."""
        settings = self._resolve_settings(
            image, {name: value for name, value in changes.items() if value is not None}
        )
        if self.contents.flat_field and flat_field is None:
            raise InputError(
                "The model was fitted after dividing by a flat field, but flat_field=None. Give "
                "that flat field as flat_field."
            )
        if self.contents.dark_field and dark_field is None:
            raise InputError(
                "The model was fitted after subtracting a dark field, but dark_field=None. Give "
                "that image or number as dark_field."
            )
        inputs = InputArrays(image, settings, mask, scribbles, flat_field, dark_field)
        if inputs.channel_selection.channel_count != self.contents.channels:
            raise InputError(
                f"The model was fitted to {self.contents.channels} channel(s), but the image has "
                f"{inputs.channel_selection.channel_count} (axes={inputs.settings.axes!r}, "
                f"channel={settings.channel}). Check axes and channel, or fit a new model."
            )
        return inputs

    def _resolve_settings(self, image: Any, changes: dict[str, Any]) -> Settings:
        model_values = self.settings.model_dump()
        changed_names = {name for name, value in changes.items() if model_values.get(name) != value}
        if immutable_names := sorted(changed_names - _IMAGE_SETTINGS):
            raise InputError(
                f"'{immutable_names[0]}' cannot be given when a model is applied (got "
                f"{changes[immutable_names[0]]!r}). Omit it, or fit a new model."
            )
        fitted_axes = self.settings.axes or ""
        is_from_file = hasattr(image, "with_axes")
        image_axes = (
            image.axes if is_from_file and image.axes.isalpha() else get_xarray_axis_codes(image)
        )
        shape: Index = getattr(image.data if is_from_file else image, "shape", ())
        could_be_rgb = (
            len(shape) > 2 and shape[-1] in (3, 4) and fitted_axes[-1:] not in CHANNEL_AXES
        )
        has_fitted_axes = len(shape) == len(fitted_axes) and (
            not could_be_rgb or shape[-1] in self.contents.shape
        )
        axes = changes.get("axes") or image_axes or (fitted_axes if has_fitted_axes else None)
        axis_codes = str(axes or "YX").upper()
        fitted_spatial_axes = select_axes(fitted_axes, SPACE_AXES)
        spacing_by_axis = dict(zip(fitted_spatial_axes, self.settings.spacing or (), strict=False))
        spatial_axes = select_axes(axis_codes, SPACE_AXES)
        inherits_spacing = set(spatial_axes) <= set(spacing_by_axis) and not _has_image_spacing(
            image, axis_codes
        )
        unit = create_settings(model_values | {"unit": changes.get("unit")}).unit
        if unit and self.settings.unit:
            spacing_by_axis = {
                axis: convert_value(step, self.settings.unit, unit)
                for axis, step in spacing_by_axis.items()
            }
        inherited = {
            "axes": axes,
            "spacing": [spacing_by_axis[axis] for axis in spatial_axes]
            if inherits_spacing
            else None,
            "channel": self.settings.channel if select_axes(axis_codes, CHANNEL_AXES) else None,
        }
        return create_settings(model_values | inherited | changes)

    def lookup_saved_fit(
        self,
        inputs: InputArrays,
        frame: Index,
        frame_fit: FrameFit,
        get_sample: Callable[[], FrameSample],
    ) -> FrameFit:
        """Return the stored fit of `frame` if there is one, else stored classes transferred to it.

        Equal shapes or lengths do not identify an image. A frame is identified by its
        `frame_fit`, which reproduces the stored fit. The fits of an earlier fitter cannot be
        reproduced, so they keep their field wherever it corrects the frame.
        """
        geometry = inputs.get_geometry(frame)
        extent = (geometry.shape, (geometry.region.start, geometry.region.stop))

        def is_same_frame(stored_fit: StoredFit) -> bool:
            return (self.contents.shape, stored_fit.region) == extent and is_same_fit(
                stored_fit.fit, frame_fit
            )

        def try_earlier_fit(stored_fit: StoredFit) -> FrameFit | None:
            is_earlier = self.contents.fitter_version < FITTER_VERSION
            if not is_earlier or (self.contents.shape, stored_fit.region) != extent:
                return None
            return reuse_stored_fit(stored_fit.fit, frame_fit, get_sample(), settings)

        settings = inputs.fit_settings.model_copy(update={"background": self.settings.background})
        shape = self.contents.frames
        if len(shape) == len(frame):
            stored_fit = self.contents.fits[
                np.ravel_multi_index((*frame, 0), (*shape, 1), mode="clip")
            ]
            if is_same_frame(stored_fit):
                return stored_fit.fit
            if earlier_fit := try_earlier_fit(stored_fit):
                return earlier_fit
        if not len(frame_fit.weights):
            return frame_fit
        stored_fit = self._find_nearest_fit(get_sample())
        if is_same_frame(stored_fit):
            return stored_fit.fit
        if earlier_fit := try_earlier_fit(stored_fit):
            return earlier_fit
        if len(stored_fit.fit.weights) > 1:
            if self._has_reference_fits and (self.contents.shape, stored_fit.region) == extent:
                # Part of a movie has another reference fit, so repeat the stored choices.
                refit = fit_frames([get_sample()], settings, stored_fit.fit)
                if is_same_fit(stored_fit.fit, refit):
                    return stored_fit.fit
            return transfer_fit(stored_fit.fit, frame_fit, get_sample(), settings)
        if len(frame_fit.weights) > 1:
            raise InputError(
                "The model was fitted to an image without objects, so it has no class boundary "
                f"for frame {frame}, which has {len(frame_fit.weights)} classes. Fit the model to "
                "an image that contains every class."
            )
        return frame_fit

    @property
    def _has_reference_fits(self) -> bool:
        """Whether the stored fits reuse the choices of their time series."""
        is_time_series = "T" in (self.settings.axes or "") and len(self.contents.fits) > 1
        return is_time_series and self.settings.time is None

    @cached_property
    def _candidate_fits(self) -> list[StoredFit]:
        """An evenly strided subset of the stored fits that have the most classes."""
        max_class_count = max(len(stored_fit.fit.weights) for stored_fit in self.contents.fits)
        complete_fits = [
            stored_fit
            for stored_fit in self.contents.fits
            if len(stored_fit.fit.weights) == max_class_count
        ]
        return complete_fits[:: -(-len(complete_fits) // _MAX_CANDIDATE_FITS)]

    def _find_nearest_fit(self, sample: FrameSample) -> StoredFit:
        """Return the candidate whose class means are closest to the intensities of `sample`."""
        intensities = sample.grid.values.mean(0)
        intensities = intensities[np.isfinite(intensities)]
        intensities = intensities[:: len(intensities) // _MAX_MATCHING_POINTS + 1, None]

        def compute_squared_error(stored_fit: StoredFit) -> float:
            return ((intensities - stored_fit.fit.means.mean(1)) ** 2).min(1, initial=np.inf).sum()

        return min(self._candidate_fits, key=compute_squared_error)


def _has_image_spacing(image: Any, axes: str) -> bool:
    if hasattr(image, "coords") and len(axes) != image.ndim:
        return False
    return bool(get_image_spacing(image, axes, None).get("spacing"))


def collect_contents(engine: Engine) -> ModelContents:
    """Return the fits of a run in the schema of a model file."""
    inputs = engine.inputs
    shape, fits = engine.get_distinct_fits()
    regions = (inputs.get_geometry(frame).region for frame in fits)
    return ModelContents(
        shape=inputs.axes.space_shape,
        channels=inputs.channel_selection.channel_count,
        frames=shape,
        flat_field=inputs.flat_field is not None,
        dark_field=inputs.dark_field is not None,
        fitter_version=FITTER_VERSION,
        fits=[
            StoredFit(region=(box.start, box.stop), fit=fit)
            for box, fit in zip(regions, fits.values(), strict=True)
        ],
    )
