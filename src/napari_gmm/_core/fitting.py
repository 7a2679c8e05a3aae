"""Fits a `FrameFit` to frame samples with either method."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from napari_gmm._core import constraints
from napari_gmm._core.exact_levels import count_uniform_levels, fit_exact_levels
from napari_gmm._core.field_of_view.exclusion import FieldOfView, find_field_of_view
from napari_gmm._core.frame_fit import FrameFit
from napari_gmm._core.interaction.levels import apply_boundary_offset, apply_sensitivity
from napari_gmm._core.interaction.scribbled_fit import fit_to_scribbles, reverse_classes
from napari_gmm._core.local_fit import fit_local_gmm
from napari_gmm._core.mixture.class_count import select_class_count
from napari_gmm._core.normalization import IntensityNormalization, estimate_normalization
from napari_gmm._core.normalized_sample import normalize_samples
from napari_gmm._core.pure_means import with_pure_means
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._core.sampling.scribble_sample import ScribbleSample
from napari_gmm._core.structure import has_structure
from napari_gmm._core.threshold.fit import fit_threshold
from napari_gmm._settings import LocalGmmSettings, Settings
from napari_gmm._utils.blas_threads import limit_blas_threads


@limit_blas_threads()
def fit_frames(
    samples: Sequence[FrameSample], settings: Settings, reference_fit: FrameFit | None = None
) -> FrameFit:
    """Fit one set of classes to the samples of one or more frames.

    Parameters
    ----------
    samples : sequence of FrameSample
        One merged sample for each frame. The frames must have the same shape.
    settings : Settings
        The method and its settings.
    reference_fit : FrameFit, optional
        A fit whose automatic choices are reused, so that the fits of a time series are
        comparable and can be smoothed over time.

    Returns
    -------
    FrameFit
        The fit, with any scribbles and manual thresholds applied.

    Raises
    ------
    InputError
        If there are more scribble labels than classes, or the values are too large or too small.
    """
    class_count = getattr(settings, "classes", 2)
    scribbles = constraints.collect_scribbles(samples, class_count)
    if scribbles and class_count == 2 and not settings.published:
        fit = fit_to_scribbles(samples, scribbles, settings, partial(_fit_classes, samples, None))
    elif scribbles:
        fit = _fit_classes(samples, reference_fit, settings, scribbles)
    elif reference_fit and reference_fit.learned:
        return fit_with_learned_settings(samples, settings, reference_fit.learned, reference_fit)
    else:
        fit = _fit_classes(samples, reference_fit, settings)
    return _finish_fit(fit, settings)


@limit_blas_threads()
def fit_with_learned_settings(
    samples: Sequence[FrameSample],
    settings: Settings,
    learned: dict[str, bool | float | str],
    reference_fit: FrameFit | None = None,
) -> FrameFit:
    """Return the fit under the settings that scribbles on another frame changed."""
    if reference_fit and "background" in learned:
        reference_fit = reverse_classes(reference_fit)
    fit = _fit_classes(samples, reference_fit, settings.model_copy(update=learned))
    return _finish_fit(fit.model_copy(update={"learned": learned}), settings)


def _finish_fit(fit: FrameFit, settings: Settings) -> FrameFit:
    """Apply `boundary_offset`, and order the classes for the labels of `settings.background`."""
    fit = apply_boundary_offset(fit, settings.model_copy(update=fit.learned))
    return reverse_classes(fit) if "background" in fit.learned else fit


def _fit_classes(
    samples: Sequence[FrameSample],
    reference_fit: FrameFit | None,
    settings: Settings,
    scribbles: ScribbleSample | None = None,
) -> FrameFit:
    """Return the fit under `settings`, with a class for each label of `scribbles`."""
    class_count = getattr(settings, "classes", 2)
    fit = fit_exact_levels(samples, class_count)
    if fit is None:
        fit = _fit_field_of_view(samples, settings, reference_fit)
    if fit.status == "no pixels":
        return fit
    fit = apply_sensitivity(fit, settings)
    if scribbles:
        refit = partial(_fit_field_of_view, samples, settings, reference_fit)
        fit = constraints.assign_scribbles(fit, scribbles, samples[0], refit, class_count)
    if settings.thresholds is not None:
        fit = constraints.override_thresholds(fit, settings.thresholds, samples[0])
    if isinstance(settings, LocalGmmSettings):
        fit = with_pure_means(fit, samples[0])
    return fit


@limit_blas_threads()
def count_classes(sample: FrameSample, settings: LocalGmmSettings) -> int | None:
    """Return the number of classes in one frame, or None if it is empty or blank."""
    if (level_count := count_uniform_levels(sample)) is not None:
        return level_count if level_count > 1 else None
    settings = settings.model_copy(update={"classes": 3})  # the field of view of a mixture
    field = find_field_of_view([sample], settings)
    normalization = estimate_normalization([field.samples[0].grid], field.padding)
    if normalization is None or not has_structure(normalize_samples(field.samples, normalization)):
        return None
    return select_class_count(field.samples, settings, normalization)


def _fit_field_of_view(
    samples: Sequence[FrameSample],
    settings: Settings,
    reference_fit: FrameFit | None,
    initial_means: np.ndarray | None = None,
) -> FrameFit:
    """Fit the field of view, or the whole frame if the surround is one of the classes."""

    def fit_pixels(field: FieldOfView) -> FrameFit:
        grids = [sample.grid for sample in field.samples]
        normalization = estimate_normalization(grids, field.padding)
        if normalization is None:  # no valid pixel lies on a grid point
            empty = np.empty((0, len(grids[0].values)))
            return FrameFit(
                status="no pixels", means=empty, covariances=empty, weights=[], thresholds=[]
            )
        fit = _fit_with_method(field.samples, settings, normalization, reference_fit, initial_means)
        if not field.surrounds:
            return fit
        chosen = fit.chosen | {"margins": True}
        return fit.model_copy(update={"surrounds": field.surrounds, "chosen": chosen})

    whole_frame = FieldOfView(samples)
    field = whole_frame if settings.published else find_field_of_view(samples, settings)
    fit = fit_pixels(field)
    if fit.status != "ok" and field.may_hide_class:
        return max(fit, fit_pixels(whole_frame), key=lambda candidate: len(candidate.weights))
    return fit


def _fit_with_method(
    samples: Sequence[FrameSample],
    settings: Settings,
    normalization: IntensityNormalization,
    reference_fit: FrameFit | None,
    initial_means: np.ndarray | None,
) -> FrameFit:
    if isinstance(settings, LocalGmmSettings):
        return fit_local_gmm(samples, settings, normalization, reference_fit, initial_means)
    field = None
    if settings.remove_background:
        field_settings = LocalGmmSettings(
            background=settings.background, targets=settings.targets, rims=False
        )
        field = fit_local_gmm(samples, field_settings, normalization).field
    return fit_threshold(samples, settings, normalization, field, reference_fit)
