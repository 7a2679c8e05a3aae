"""Directs a local GMM fit to the two-class selection, the mixture, or a single class."""

from collections.abc import Sequence

import numpy as np

from napari_gmm._core.bias_field import MIN_GAIN, correct_grid_sample
from napari_gmm._core.frame_fit import BiasField, FrameFit, get_fit_status
from napari_gmm._core.mixture.fit import fit_mixture
from napari_gmm._core.model_selection import channel_mean
from napari_gmm._core.model_selection.backgrounds import FLAT, SMOOTH, BackgroundFamily
from napari_gmm._core.model_selection.contrast_map import add_contrast_map
from napari_gmm._core.model_selection.fit import fit_two_classes
from napari_gmm._core.model_selection.scales import create_fine_scale
from napari_gmm._core.normalization import IntensityNormalization, estimate_normalization
from napari_gmm._core.normalized_sample import NormalizedSample, normalize_samples
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._core.structure import has_structure
from napari_gmm._core.threshold.fit import fit_threshold
from napari_gmm._errors import InputError
from napari_gmm._settings import LocalGmmSettings, ThresholdSettings

_MIN_GRID_QUALITY = 0.6  # below this, the grid may hold only a trace of a small target
_MAX_SPARSE_POINTS = 8  # on the grid, of targets that only the edge sample can describe
# The structure test has little power against regions a few pixels wide, and against one object
# that fills a small frame. Noise does not give classes of these qualities.
_MIN_DISTINCT_MIXTURE_QUALITY = 0.96
_MIN_DISTINCT_TWO_CLASS_QUALITY = 0.9
_SMALL_FRAME_LENGTH = 100  # pixels


def fit_local_gmm(
    samples: Sequence[FrameSample],
    settings: LocalGmmSettings,
    normalization: IntensityNormalization,
    reference_fit: FrameFit | None = None,
    initial_means: np.ndarray | None = None,
) -> FrameFit:
    """Return one fit for all `samples`.

    Settings that are None take the values that `reference_fit` chose. The classes of a mixture
    start at the (n, C) `initial_means`.
    """
    choices = reference_fit.chosen if reference_fit else {}
    inherited = {
        name: value for name, value in choices.items() if getattr(settings, name, 0) is None
    }
    if settings.time is None:  # these follow each frame's noise, which bleaching raises
        inherited.pop("blur", None)
        inherited.pop("smoothing", None)
    settings = settings.model_copy(update=inherited)
    if settings.published or initial_means is not None:
        return fit_mixture(samples, settings, normalization, initial_means)
    sample = normalize_samples(samples, normalization)
    is_multichannel = len(sample.values) > 1
    is_blank = not has_structure(sample)
    if not is_blank and (
        settings.class_count > 2
        or (is_multichannel and not channel_mean.is_mean_informative(sample, normalization))
    ):
        if settings.object_diameter:
            raise InputError(
                "object_diameter needs objects that differ from the background in brightness, but "
                "these differ in color. Select a channel or a stain, or omit object_diameter."
            )
        return fit_mixture(samples, settings, normalization)
    if is_blank and settings.class_count > 2:
        fit = fit_mixture(samples, settings, normalization)
        if fit.status == "ok" and fit.quality > _MIN_DISTINCT_MIXTURE_QUALITY:
            return fit
    if not is_multichannel:
        channel_fit = _fit_channel(
            samples, sample, settings, normalization, reference_fit, is_blank
        )
        return channel_fit or fit_mixture(samples, settings, normalization)
    mean_samples = list(map(channel_mean.average_channels, samples))
    grids = [mean_sample.grid for mean_sample in mean_samples]
    if mean_normalization := estimate_normalization(grids, normalization.padding):
        fit = fit_local_gmm(mean_samples, settings, mean_normalization, reference_fit)
        return channel_mean.expand_to_channels(fit, sample, normalization)
    return fit_mixture(samples, settings, normalization)


def _fit_channel(
    samples: Sequence[FrameSample],
    sample: NormalizedSample,
    settings: LocalGmmSettings,
    normalization: IntensityNormalization,
    reference_fit: FrameFit | None,
    is_blank: bool,
) -> FrameFit | None:
    """Return one or two classes on one channel, or None if the sample is too small to select."""
    fit = None
    if not is_blank or max(sample.geometry.region.shape) < _SMALL_FRAME_LENGTH:
        fit = fit_two_classes(sample, settings, normalization, reference_fit)
    if is_blank and not (fit and fit.quality > _MIN_DISTINCT_TWO_CLASS_QUALITY):
        fit = _fit_single_class(sample, settings, normalization)
    if fit and fit.quality < _MIN_GRID_QUALITY:
        fit = _fit_sparse_targets(samples, settings, normalization, fit.field) or fit
    # A contrast map describes the objects of one frame, so a fit that frames share has none.
    if fit and fit.rims and fit.field and settings.time != "shared" and settings.targets != "rare":
        return add_contrast_map(fit, samples[0])
    return fit


def _fit_single_class(
    sample: NormalizedSample, settings: LocalGmmSettings, normalization: IntensityNormalization
) -> FrameFit:
    """Return one class under a smooth field, which multiplies if the intensities are positive."""
    scale = create_fine_scale(sample)
    family = BackgroundFamily(scale, sample.geometry, settings)
    background = family.get_background(FLAT if settings.bias is False else SMOOTH, 1)
    corrected = background.correct_values(scale)
    mean = np.nanmean(corrected, dtype=float)
    details = (sample.values - sample.blurred).ravel()
    origin = normalization.origin + normalization.unit * mean
    shift = background.shift[None] * (1 + background.slope * mean) * normalization.unit
    is_positive = origin[0] * (1 - MIN_GAIN) > max(-shift.min(), 0)
    slope = 1 / origin if is_positive else [0]
    field = BiasField(
        shift=shift, pivot=origin, slope=slope, level=origin if is_positive else normalization.unit
    )
    return FrameFit(
        status="one class",
        means=[origin],
        covariances=[[np.nanvar(corrected + details, dtype=float) * normalization.unit**2]],
        weights=[1],
        thresholds=[],
        field=field if background.flexibility else None,
        padding=normalization.padding,
    )


def _fit_sparse_targets(
    samples: Sequence[FrameSample],
    settings: LocalGmmSettings,
    normalization: IntensityNormalization,
    background: BiasField | None,
) -> FrameFit | None:
    """Return the edge-sampled fit of targets that are too small for the grid, if there are any."""
    if max(samples[0].grid.layout.stride) == 1:
        return None
    edge_settings = ThresholdSettings(background=settings.background, smoothing=settings.blur)
    # The residual of strong shading can resemble edges, so they must also exist without the field.
    for field in (None, background):
        fit = fit_threshold(samples, edge_settings, normalization, field)
        if fit.status != "ok":
            return None
    values = correct_grid_sample(samples[0], fit, blurred=True)
    if min((values > fit.thresholds).sum(), (values <= fit.thresholds).sum()) > _MAX_SPARSE_POINTS:
        return None
    smoothing = settings.smoothing or 0.0
    status = get_fit_status(2, settings.class_count)
    chosen = {"blur": fit.blur, "smoothing": smoothing}
    return fit.model_copy(update={"status": status, "smoothing": smoothing, "chosen": chosen})
