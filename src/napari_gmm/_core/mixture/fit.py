"""The local GMM for three or more classes, and its published form for any number."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
lazy from scipy.spatial.distance import pdist
lazy from scipy.special import softmax

from napari_gmm._core.frame_fit import MAX_OPENING_RADIUS, FrameFit, get_fit_status
from napari_gmm._core.mixture.classes import (
    compute_log_likelihoods,
    compute_score_slopes,
    find_boundary_layers,
    fit_classes,
    fit_distinct_classes,
)
from napari_gmm._core.mixture.em import ConstantField, Mixture, compute_expected_dice
from napari_gmm._core.mixture.field_search import fit_field
from napari_gmm._core.mixture.points import Points, select_points
from napari_gmm._core.mixture.polynomial_field import PolynomialField
from napari_gmm._core.mixture.published import fit_published
from napari_gmm._core.normalization import IntensityNormalization
from napari_gmm._core.sampling.frame_sample import FrameSample
from napari_gmm._core.tile import FrameGeometry
from napari_gmm._settings import LocalGmmSettings

_POINT_COUNTS_BY_NDIM = {1: (2000, 16_000), 2: (4000, 16_000), 3: (6000, 16_000)}
_MAX_DEGREE_BY_NDIM = {1: 16, 2: 12, 3: 8}  # that a small `window` can request
_SPARE_CLASS_COUNT = 2
_MAX_AUTOMATIC_BLUR = 2.0
_SCORE_SCALE = 0.6
_OPENED_SCORE_SCALE = 0.19
_NOISY_SEPARATION = 4.3  # standard deviations between the nearest classes
# For a plane and for an isotropic volume: the factor and the exponents of the noise ratio and the
# boundary fraction in the blur, then the smoothing. Fitted to phantoms and scans.
_REGULARIZATION = np.array([[1.15, 0.85, -0.33, 6.0], [0.385, 1.0, -0.85, 2.0]])


def fit_mixture(
    samples: Sequence[FrameSample],
    settings: LocalGmmSettings,
    normalization: IntensityNormalization,
    initial_means: np.ndarray | None = None,
) -> FrameFit:
    """Fit the classes and the bias field that the frames of `samples` share.

    Parameters
    ----------
    samples : sequence of FrameSample
        One merged sample for each frame. The frames must have structure.
    settings : LocalGmmSettings
        The settings. Those that are None are selected from the samples.
    normalization : IntensityNormalization
        The normalization of `samples`.
    initial_means : ndarray of shape (m, C), optional
        Corrected intensities at which m of the classes start.

    Returns
    -------
    FrameFit
        The fit, which has fewer classes than requested if the others would be spurious.

    Raises
    ------
    InputError
        If the published form gets several channels, or a field to fit to negative intensities.
    """
    if settings.published:
        return fit_published(samples[len(samples) // 2], settings, normalization)
    geometry = samples[0].geometry
    # Scribbles often join several intensities in one class. The field must not absorb those.
    field_class_count = settings.class_count + (0 if initial_means is None else _SPARE_CLASS_COUNT)
    points, field = sample_corrected_points(samples, settings, normalization, field_class_count)
    if initial_means is None:
        mixture = fit_distinct_classes(points, settings.class_count)
    else:
        normalized_means = (initial_means - normalization.origin) / normalization.unit
        mixture = fit_classes(points, settings.class_count, normalized_means)
    has_openings = initial_means is None and settings.rims is not False
    layers = find_boundary_layers(points, mixture) if has_openings else {}

    posterior = softmax(compute_log_likelihoods(points.values, mixture), 0)
    blur, smoothing = _select_regularization(points, mixture, geometry)
    blur = blur if settings.blur is None else settings.blur
    smoothing = smoothing if settings.smoothing is None else settings.smoothing
    chosen: dict[str, bool | float | str] = {"bias": field is not None}
    if field:
        window = max(_get_extent(geometry) / field.basis.degree, 2.0)
        chosen |= {"shading": "smooth", "window": window}
    means = normalization.origin + normalization.unit * mixture.classes.means
    order = means.sum(1).argsort()
    means = means[order]
    is_joint = means.shape[1] > 1
    return FrameFit(
        status=get_fit_status(len(means), settings.class_count),
        means=means,
        covariances=mixture.classes.covariances * np.outer(normalization.unit, normalization.unit),
        weights=posterior.mean(1)[order],
        thresholds=[] if is_joint else (means[1:, 0] + means[:-1, 0]) / 2,
        joint=is_joint,
        pooled=True,
        opening_radii={
            int(order.argsort()[index]): min(max(round(layer.width / 2), 1), MAX_OPENING_RADIUS)
            for index, layer in layers.items()
        },
        field=field.to_bias_field(normalization) if field else None,
        blur=blur,
        smoothing=smoothing,
        score_scale=_select_score_scale(mixture, bool(layers)),
        padding=normalization.padding,
        quality=compute_expected_dice(posterior),
        energy=mixture.energies,
        converged=mixture.converged,
        chosen=chosen | {"blur": blur, "smoothing": smoothing},
    )


def _get_extent(geometry: FrameGeometry) -> float:
    return float(np.multiply(geometry.region.shape, geometry.spacing).max())


def sample_corrected_points(
    samples: Sequence[FrameSample],
    settings: LocalGmmSettings,
    normalization: IntensityNormalization,
    class_count: int,
) -> tuple[Points, PolynomialField | None]:
    """Return points whose `values` and `blurred` are corrected, and the field, if there is one."""
    geometry = samples[0].geometry
    lattices = select_points(samples, normalization, _POINT_COUNTS_BY_NDIM[geometry.ndim])
    points = lattices[-1]
    if settings.bias is False:
        return points, None
    degree = None
    if settings.window:  # a polynomial of degree d bends over about 1/d of the frame
        degree = max(round(_get_extent(geometry) / settings.window), 1)
        degree = min(degree, _MAX_DEGREE_BY_NDIM[geometry.ndim])
    zero_level = -normalization.origin / normalization.unit
    field = fit_field(lattices, class_count, degree, bool(settings.bias), zero_level)
    if field is None:
        return points, None
    values = field.remove_from(points.values)
    return replace(points, values=values, blurred=field.remove_from(points.blurred)), field


def _select_score_scale(mixture: Mixture[ConstantField], has_opening: bool) -> float:
    """Return the factor on the smoothed scores that calibrates the memberships.

    Smoothing counts a neighbour's evidence twice, and an opening removes the runner-up class.
    Between well separated classes, errors come from mixed pixels and not from Gaussian noise.
    """
    means, covariances, _ = mixture.classes
    whitened = np.linalg.solve(np.linalg.cholesky(covariances[0]), means.T).T
    separation = pdist(whitened).min(initial=np.inf)
    max_scale = _OPENED_SCORE_SCALE if has_opening else _SCORE_SCALE
    return float(np.clip(_SCORE_SCALE * _NOISY_SEPARATION / separation, 0.1, max_scale))


def _select_regularization(
    points: Points, mixture: Mixture[ConstantField], geometry: FrameGeometry
) -> tuple[float, float]:
    """Return the blur and the smoothing. The blur grows with the noise and the width of regions."""
    means = mixture.classes.means
    noise_ratio = 1 / (pdist(means / points.noise).min(initial=np.inf) + 1e-6)
    # A point lies on a boundary if half a pixel of its gradient would change its class.
    scores = compute_log_likelihoods(points.blurred, mixture)
    slopes = compute_score_slopes(mixture)
    slope_differences = np.abs(slopes[:, None] - slopes).sum(2)[:, scores.argmax(0)]
    is_reached = scores.max(0) - scores < slope_differences * points.gradient / 2
    boundary_fraction = max(is_reached.any(0).mean(), 0.03)
    isotropy = 1 / max(geometry.spacing) ** 2 if geometry.ndim == 3 else 0.0
    factor, noise_exponent, boundary_exponent, smoothing = [
        1 - isotropy,
        isotropy,
    ] @ _REGULARIZATION
    blur = factor * noise_ratio**noise_exponent * boundary_fraction**boundary_exponent
    return round(min(float(blur), _MAX_AUTOMATIC_BLUR), 2), round(float(smoothing), 2)
