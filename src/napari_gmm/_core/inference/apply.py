"""Applies a fit to a tile. All operations are local, so tiled and untiled outputs are equal."""

from collections.abc import Collection
from math import floor, prod
from typing import Literal

import numpy as np

from napari_gmm._core.bias_field import (
    compute_additive_background,
    compute_bias,
    compute_box_coordinates,
    remove_bias_field,
)
from napari_gmm._core.blur import compute_blur_radius
from napari_gmm._core.frame_fit import MAX_OPENING_RADIUS, FrameFit
from napari_gmm._core.inference.correction import add_score_correction
from napari_gmm._core.inference.opening import compute_axis_radii, suppress_thin_layers
from napari_gmm._core.inference.peak_relative_threshold import compute_peak_radius
from napari_gmm._core.inference.scores import MAX_SCORE, Scorer, build_scorer
from napari_gmm._core.inference.smoothing import (
    MEAN_FIELD_ITERATIONS,
    compute_labels,
    compute_memberships,
    reconcile_memberships,
    smooth_scores,
)
from napari_gmm._core.inference.unmixing import UNMIXING_RADIUS, compute_volume_fractions
from napari_gmm._core.numerics import F32
from napari_gmm._core.tile import Box, FrameGeometry, Index, Tile
from napari_gmm._settings import MAX_BLUR, LocalGmmSettings, Settings
from napari_gmm._utils.threads import map_in_threads

OutputName = Literal[
    "labels", "memberships", "volume_fractions", "bias", "additive_background", "corrected"
]
CORRECTION_OUTPUTS = {"bias", "additive_background", "corrected"}

_PER_CLASS_OUTPUTS = ("memberships", "volume_fractions")
_SUBTILE_VALUES = 2**19  # pixels times classes; small enough to stay in the CPU cache


def _compute_halo(
    geometry: FrameGeometry,
    sigma: float,
    has_peak_threshold: bool,
    has_smoothing: bool,
    opening_radius: int,
    has_unmixing: bool,
) -> Index:
    blur_radii = compute_blur_radius(sigma, geometry.spacing)
    peak_radii = compute_peak_radius(geometry)
    smoothing_radius = MEAN_FIELD_ITERATIONS * has_smoothing
    radii = np.add(blur_radii, smoothing_radius) + np.multiply(peak_radii, has_peak_threshold)
    radii += np.multiply(compute_axis_radii(opening_radius, geometry.spacing), 2)
    radii += np.multiply(compute_axis_radii(UNMIXING_RADIUS, geometry.spacing), has_unmixing)
    return tuple(np.minimum(radii, np.subtract(geometry.shape, 1)).tolist())


def compute_apply_halo(geometry: FrameGeometry, settings: Settings) -> Index:
    """Return the largest halo that `apply_fit` needs for any fit with `settings`."""
    is_local_gmm = isinstance(settings, LocalGmmSettings)
    opening_radius = MAX_OPENING_RADIUS * (getattr(settings, "classes", 2) != 2)
    has_peak_threshold = is_local_gmm or bool(settings.boundary_offset)
    return _compute_halo(
        geometry, MAX_BLUR, has_peak_threshold, is_local_gmm, opening_radius, is_local_gmm
    )


def get_class_labels(class_count: int, settings: Settings) -> np.ndarray:
    """Return the uint8 label of each fitted class, darkest first."""
    ranks = np.arange(class_count, dtype=np.uint8)
    return {"dark": ranks, "bright": ranks[::-1], "none": ranks + 1}[settings.background]


def apply_fit(
    tile: Tile,
    geometry: FrameGeometry,
    fit: FrameFit,
    settings: Settings,
    outputs: Collection[OutputName],
    threads: int = 1,
) -> dict[OutputName, np.ndarray]:
    """Compute per-pixel outputs for the core of a tile.

    Parameters
    ----------
    tile : Tile
        The pixels, with the halo from `compute_apply_halo` except at the frame's borders.
    geometry : FrameGeometry
        The geometry of the tile's frame.
    fit : FrameFit
        The fit of that frame.
    settings : Settings
        The settings of the fit.
    outputs : collection of OutputName
        The outputs to compute. "volume_fractions" needs the halo of the local GMM.
    threads : int
        The maximum number of threads.

    Returns
    -------
    dict of str to ndarray
        "labels" is (Z, Y, X) uint8. "memberships" and "volume_fractions" are (classes, Z, Y, X)
        float32 in label order. The others are (C, Z, Y, X) float32.
    """
    if (
        list(outputs) == ["labels"]
        and (labels := _try_integer_threshold(tile, fit, settings, threads)) is not None
    ):
        return {"labels": labels}
    arrays = {name: _allocate_output(name, tile, settings) for name in outputs}
    opening_radius = max(fit.opening_radii.values(), default=0)
    halo = _compute_halo(
        geometry,
        fit.blur,
        bool(fit.rims),
        fit.smoothing > 0,
        opening_radius,
        "volume_fractions" in arrays,
    )
    needs_scores = len(fit.weights) and {"labels", *_PER_CLASS_OUTPUTS} & set(arrays)
    scorer = build_scorer(fit, geometry) if needs_scores else None
    class_labels = get_class_labels(len(fit.weights), settings)

    def process_subtile(core: Box) -> None:
        slices = core.get_trailing_slices(tile.core)
        views = {name: array[slices] for name, array in arrays.items()}
        if CORRECTION_OUTPUTS & set(arrays):
            write_correction_outputs(tile.get_subtile(core, (0, 0, 0)), geometry, fit, views)
        if scorer:
            subtile = tile.get_subtile(core, halo)
            _write_class_outputs(subtile, geometry, fit, scorer, class_labels, views)

    # The subtile size grows with the halo, which would otherwise dominate the work in a volume.
    min_pixel_count = min(prod(max(16 * radius, 1) for radius in halo), 2**20)
    values_per_pixel = max(len(class_labels), len(tile.pixels), 2)
    pixel_count = max(_SUBTILE_VALUES // values_per_pixel, min_pixel_count)
    map_in_threads(process_subtile, tile.core.split_into_subtiles(pixel_count), threads)
    return arrays


def _allocate_output(name: OutputName, tile: Tile, settings: Settings) -> np.ndarray:
    if name == "labels":
        return np.zeros(tile.core.shape, np.uint8)
    plane_count = (
        getattr(settings, "classes", 2) if name in _PER_CLASS_OUTPUTS else len(tile.pixels)
    )
    return np.zeros((plane_count, *tile.core.shape), F32)


def _try_integer_threshold(
    tile: Tile, fit: FrameFit, settings: Settings, threads: int
) -> np.ndarray | None:
    """Return the labels if they need only one comparison of integer pixels, otherwise None."""
    has_extra_steps = any((fit.blur, fit.smoothing, fit.field, fit.rims, fit.pins, fit.joint))
    has_extra_steps |= bool(fit.learned)
    has_exclusions = tile.mask is not None or fit.padding is not None or bool(fit.surrounds)
    is_integer = tile.pixels.dtype.kind in "iu" and tile.pixels.itemsize < 8
    is_single_threshold = len(tile.pixels) == 1 and len(fit.thresholds) == 1
    if has_extra_steps or has_exclusions or not is_integer or not is_single_threshold:
        return None
    compare = np.less_equal if settings.background == "bright" else np.greater
    pixels = tile.pixels[0][tile.core.get_slices(tile.box)]
    labels = np.empty(pixels.shape, np.uint8)

    def threshold_subtile(box: Box) -> None:
        slices = box.get_slices(tile.core)
        compare(pixels[slices], floor(fit.thresholds[0]), out=labels[slices].view(bool))

    pixel_count = max(-(-pixels.size // threads), 2**20)
    map_in_threads(threshold_subtile, tile.core.split_into_subtiles(pixel_count), threads)
    if settings.background == "none":
        labels += 1
    return labels


def write_correction_outputs(
    tile: Tile, geometry: FrameGeometry, fit: FrameFit, out: dict[OutputName, np.ndarray]
) -> None:
    """Fill those CORRECTION_OUTPUTS that are in `out`, for the tile's box."""
    coordinates = compute_box_coordinates(tile.box, geometry)
    if "bias" in out:
        out["bias"][:] = compute_bias(fit.field, coordinates) if fit.field else 1
    if "additive_background" in out and fit.field:
        out["additive_background"][:] = compute_additive_background(fit.field, coordinates)
    if "corrected" in out:
        pixels = tile.pixels
        with np.errstate(over="ignore", invalid="ignore"):
            if fit.field:
                pixels = remove_bias_field(pixels, fit.field, coordinates)
            out["corrected"][:] = pixels
            if fit.padding is not None:
                np.copyto(out["corrected"], fit.padding, where=(tile.pixels == fit.padding).all(0))


def _write_class_outputs(
    tile: Tile,
    geometry: FrameGeometry,
    fit: FrameFit,
    scorer: Scorer,
    class_labels: np.ndarray,
    out: dict[OutputName, np.ndarray],
) -> None:
    """Fill the labels and the per-class arrays in `out`, if present, for the tile's core."""
    if tile.mask is not None and not tile.mask.any():
        return
    scores = scorer(tile)
    if fit.correction:
        add_score_correction(scores[0], fit.correction, tile.box)
    _apply_scribble_constraints(scores, tile, fit)
    scores = smooth_scores(scores, fit.smoothing, geometry.spacing)
    if fit.opening_radii:
        suppress_thin_layers(scores, fit.opening_radii, geometry.spacing)
        _apply_scribble_constraints(scores, tile, fit)
    core_slices = tile.core.get_slices(tile.box)
    class_labels = np.ascontiguousarray(class_labels)
    scored_labels = class_labels if len(class_labels) > 1 else class_labels.repeat(2)
    labels = compute_labels(scores, scored_labels)
    if "labels" in out:
        out["labels"][:] = labels[core_slices]
    if "memberships" in out:
        memberships = compute_memberships(scores * F32(fit.score_scale))
        flat_memberships = memberships.reshape(len(memberships), -1)
        reconcile_memberships(flat_memberships, labels.ravel(), class_labels)
        for index, membership in zip(class_labels - class_labels.min(), memberships, strict=False):
            out["memberships"][index] = membership[core_slices]
    if "volume_fractions" in out:
        ranks = np.arange(1, len(scores) + 2, dtype=np.uint8)
        class_indices = compute_labels(scores, ranks).astype(np.intp) - 1
        fractions = compute_volume_fractions(tile, geometry, fit, class_indices)
        for index, fraction in zip(class_labels - class_labels.min(), fractions, strict=True):
            out["volume_fractions"][index] = fraction[core_slices]


def _apply_scribble_constraints(scores: np.ndarray, tile: Tile, fit: FrameFit) -> None:
    """Overwrite `scores` so that scribbled pixels have membership 1 in their class."""
    if tile.scribbles is None:
        return
    flat_scores = scores.reshape(len(scores), -1)
    for label, class_index in fit.pins.items():
        indices = np.flatnonzero(tile.scribbles == label)
        indices = indices[~np.isnan(flat_scores[0, indices])]
        flat_scores[:, indices] = -MAX_SCORE
        if class_index:
            flat_scores[class_index - 1, indices] = MAX_SCORE
