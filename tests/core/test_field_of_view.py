"""Padding, margins, rims and lettering are excluded from the fit, and backgrounds are not."""

from typing import NamedTuple

import dask.array as da
import numpy as np
import pytest
from phantoms import compute_dice, make_bias_field, make_blobs, make_disc, make_texture
from scipy import ndimage as ndi

import napari_gmm as gmm
from napari_gmm._core.field_of_view.exclusion import find_field_of_view
from napari_gmm._core.field_of_view.polytope import compute_hull_planes, compute_polytope_mask
from napari_gmm._core.pipeline import sample_tile
from napari_gmm._core.tile import FrameGeometry, Tile
from napari_gmm._settings import LocalGmmSettings

SHAPE = (300, 300)
Y, X = np.indices(SHAPE)
RADIUS = np.hypot(Y - 150, X - 150)
BOX = (abs(Y - 150) < 130) & (abs(X - 150) < 130)
CIRCLE = RADIUS < 140
DISCS = ndi.gaussian_filter(1.0 * (np.hypot(Y % 40 - 20, X % 40 - 20) < 8), 0.7)
FEW_DISCS = DISCS * (Y > 40) * (Y < 160) * (X > 40) * (X < 200)
LETTERING = (Y >= 280) & (Y < 286) & (X > 200) & (X < 285)
LETTERING |= (Y > 262) & (Y < 275) & (X > 220) & (X < 265) & ((X % 7 < 2) | (Y % 6 == 0))
MISSING_TILE = (Y >= 100) & (Y < 170) & (X >= 60) & (X < 200)
ROTATED_BOX = ndi.rotate(1.0 * BOX, 17, reshape=False, order=0) > 0


def sample_noise(std, shape=SHAPE, seed=0):
    return np.random.default_rng(seed).normal(0, std, shape)


def to_uint8(image):
    return image.round().clip(0, 255).astype(np.uint8)


BRIGHT_DISCS = 800 + 200 * DISCS + sample_noise(15)
DARK_DISCS = 150 - 45 * DISCS + sample_noise(4)


class Case(NamedTuple):
    image: np.ndarray
    field: np.ndarray  # the pixels that show the specimen
    background: str = "dark"
    objects: np.ndarray = DISCS
    axes: str = "YX"
    reference: np.ndarray | None = None  # the scene without its surround, if that is difficult too


def make_margin_case(field, level, std, image=BRIGHT_DISCS, background="dark"):
    return Case(np.where(field, image, level + sample_noise(std, seed=1)), field, background)


def make_cylinder_case():
    z, y, x = np.indices((24, 96, 96))
    balls = 1.0 * ((z - 12) ** 2 + (y % 24 - 12) ** 2 + (x % 24 - 12) ** 2 < 50)
    field = np.hypot(y - 48, x - 48) < 44
    reference = 800 + 200 * balls + sample_noise(15, field.shape)
    image = np.where(field, reference, 60 + sample_noise(15, field.shape))
    return Case(image, field, objects=balls, axes="ZYX", reference=reference)


def make_rgb_case():
    image = (200, 170, 190) - DISCS[..., None] * (50, 60, 30) + sample_noise(4, (*SHAPE, 3))
    image = np.where(CIRCLE[..., None], image, 12 + sample_noise(2, image.shape))
    return Case(to_uint8(image), CIRCLE, "bright", axes="YXS")


def make_data_bar_case():
    image = np.where(Y < 255, 90 + 40 * DISCS + sample_noise(4), 10 + 245 * LETTERING)
    return Case(to_uint8(image), Y < 255)


def make_resampled_case():
    image = ndi.shift(np.where(CIRCLE, BRIGHT_DISCS, -2000), (0.3, 0.4), mode="nearest")
    return Case(image, CIRCLE, objects=ndi.shift(DISCS, (0.3, 0.4), order=1))


def make_rim_case(outside_level):
    is_rim = abs(RADIUS - 142) < 4
    image = np.select([is_rim, RADIUS < 142], [230, 30 + 35 * DISCS], outside_level)
    return Case(image + sample_noise(3), RADIUS <= 138)


def make_soft_edge_case():
    aperture = ndi.gaussian_filter(1.0 * CIRCLE, 3)
    image = (800 + 200 * DISCS) * aperture * (1 - 0.1 * (RADIUS / 140) ** 2)
    return Case(image + 60 + sample_noise(12), RADIUS < 133)


CASES = {
    "white border": lambda: Case(np.where(BOX, to_uint8(DARK_DISCS), 255), BOX, "bright"),
    "dark margin": lambda: make_margin_case(BOX, 25, 2, DARK_DISCS, "bright"),
    "zero border": lambda: Case(to_uint8(240 - 150 * DISCS + sample_noise(4)) * BOX, BOX, "bright"),
    "missing tile": lambda: Case(BRIGHT_DISCS * ~MISSING_TILE, ~MISSING_TILE),
    "round field": lambda: make_margin_case(CIRCLE, 60, 5),
    "resampled padding": make_resampled_case,
    "rim": lambda: make_rim_case(30 + 35 * DISCS),
    "scale bar": lambda: Case(
        np.where(LETTERING, 255, to_uint8(30 + 25 * FEW_DISCS + sample_noise(3))),
        ~LETTERING,
        objects=FEW_DISCS,
    ),
    "black lettering": lambda: Case(
        np.where(LETTERING, 0, to_uint8(200 - 25 * FEW_DISCS + sample_noise(3))),
        ~LETTERING,
        "bright",
        FEW_DISCS,
    ),
    "rim and dark exterior": lambda: make_rim_case(-100),
    "bright margin": lambda: make_margin_case(CIRCLE, 3000, 40),
    "one-sided margin": lambda: make_margin_case(X > 70, 300, 15),
    "two-sided margin": lambda: make_margin_case((X > 40) & (Y > 45), 1500, 15),
    "rotated field": lambda: make_margin_case(ROTATED_BOX, 500, 30),
    "elliptical field": lambda: make_margin_case(np.hypot(Y - 140, 0.8 * (X - 160)) < 115, 60, 5),
    "field wider than the frame": lambda: make_margin_case(RADIUS < 175, 60, 5),
    "white missing tile": lambda: Case(np.where(MISSING_TILE, 4095, BRIGHT_DISCS), ~MISSING_TILE),
    "soft edge": make_soft_edge_case,
    "data bar": make_data_bar_case,
    "rgb": make_rgb_case,
    "cylinder": make_cylinder_case,
}


@pytest.mark.parametrize("name", CASES)
def test_objects_are_segmented_despite_surround(method, name):
    case = CASES[name]()
    labels = method(case.image, background=case.background, axes=case.axes).labels
    truth = (case.objects > 0.5) & case.field
    expected = truth if case.reference is None else method(case.reference, axes=case.axes).labels
    reference_dice = compute_dice(expected * case.field, truth)
    assert compute_dice(labels * case.field, truth) > reference_dice - 0.08
    if name != "white missing tile":  # saturated objects would have the same value
        is_surround = ~case.field & ~LETTERING if name == "data bar" else ~case.field
        is_surround = abs(RADIUS - 142) < 4 if name == "rim" else is_surround
        assert labels[is_surround].mean() < 0.005


@pytest.mark.parametrize("name", ["dark margin", "rim", "cylinder"])
def test_surround_is_independent_of_tiling_and_survives_saving(method, name):
    case = CASES[name]()
    options = {"background": case.background, "axes": case.axes}
    result = method(case.image, **options)
    tiled = method(da.from_array(case.image, 70), **options)
    np.testing.assert_array_equal(tiled.labels, result.labels)
    model = gmm.Model.from_json(result.model.to_json())
    np.testing.assert_array_equal(model.apply(case.image).labels, result.labels)


def compute_excluded_mask(image, **settings):
    pixels = image.reshape((1,) * (4 - image.ndim) + image.shape)
    settings = LocalGmmSettings(**settings)
    geometry = FrameGeometry.from_shape(pixels.shape[1:])
    sample = sample_tile(Tile.from_frame(pixels), geometry, settings)
    return np.isnan(find_field_of_view([sample], settings).samples[0].grid.values[0])


CLUMP = sum(make_disc(SHAPE, 62, (150 + 75 * np.sin(a), 150 + 75 * np.cos(a))) for a in range(6))
SCENES_WITHOUT_SURROUND = {
    "discs": BRIGHT_DISCS,
    "vignetting": BRIGHT_DISCS * np.exp(-((RADIUS / 130) ** 2)),
    "large object": 100 + 900 * CIRCLE * make_bias_field(SHAPE, 0.2) + sample_noise(15),
    "textured object": 100 + CIRCLE * (900 + 80 * make_texture(SHAPE, 3)) + sample_noise(15),
    "clump": 100 + (CLUMP > 0) * BRIGHT_DISCS + sample_noise(15, seed=1),
    "object on the border": BRIGHT_DISCS + 900 * make_disc(SHAPE, 90, (150, 10)),
    "object in a corner": BRIGHT_DISCS + 900 * make_disc(SHAPE, 70, (20, 20)),
    "clipped background": (BRIGHT_DISCS - 900).clip(0),
    "clipped pores": BRIGHT_DISCS * ~make_blobs(SHAPE, 4, 0.15),
    "saturated object": (
        BRIGHT_DISCS + 900 * ndi.gaussian_filter(1.0 * make_disc(SHAPE, 20, (40, 40)), 2)
    ).clip(0, 1400),
}


@pytest.mark.parametrize("name", SCENES_WITHOUT_SURROUND)
def test_backgrounds_and_objects_are_not_excluded(name):
    assert not compute_excluded_mask(SCENES_WITHOUT_SURROUND[name]).any()


@pytest.mark.parametrize("seed", range(6))
def test_excluded_fraction_is_stable_under_perturbations(seed):
    rng = np.random.default_rng(seed)
    field = np.hypot(*(np.indices(SHAPE) - rng.uniform(135, 165, (2, 1, 1)))) < rng.uniform(
        120, 170
    )
    image = make_margin_case(field, rng.choice([0, 400, 1400, 5000]), rng.uniform(2, 25)).image
    for variant in (image, image[:, ::-1], image.T, image[3:, 1:], image + sample_noise(4, seed=2)):
        assert 0 < compute_excluded_mask(variant).mean() - (~field).mean() < 0.05


def test_background_counts_as_class_unless_field_holds_all_classes():
    truth = CIRCLE * (1 + (DISCS > 0.5))
    image = 100 + 400 * truth + sample_noise(15)
    assert np.mean(gmm.local_gmm(image, classes=3).labels == truth) > 0.99
    truth[CIRCLE & (DISCS > 0.5) & (X > 160)] = 3
    image = 100 + 400 * truth + sample_noise(15)
    assert np.mean(gmm.local_gmm(image, classes=3, background="none").labels == truth) > 0.96


def test_skull_stripped_volume_needs_no_mask():
    shape = (48, 56, 48)
    depth = ndi.distance_transform_edt(make_disc(shape, 21) & ~make_disc(shape, 9, (24, 8, 24)))
    truth = np.digitize(depth, [0.5, 3, 7.5])
    truth[make_disc(shape, 6)] = 1  # a ventricle
    volume = (truth > 0) * (50 * truth + sample_noise(5, shape))
    labels = gmm.local_gmm(volume, axes="ZYX", classes=3, background="none").labels
    assert not labels[truth == 0].any()
    assert np.mean(labels[truth > 0] == truth[truth > 0]) > 0.9


def test_zero_border_of_blank_frame_is_not_an_object(method):
    result = method(to_uint8(240 + sample_noise(4)) * BOX, background="bright")
    assert result.frames[0].status == "one class"
    assert not result.labels.any()


@pytest.mark.parametrize("shape", [(1, 40, 50), (14, 16, 18)])
def test_hull_of_convex_mask_equals_mask(shape):
    mask = make_disc(shape, 6.5, (shape[0] // 2, 9, 8))
    coordinates = [5 + 3 * np.arange(size) for size in shape]
    planes = compute_hull_planes(mask, coordinates) - (0, 0, 0, 0.01)
    np.testing.assert_array_equal(compute_polytope_mask(planes, coordinates), mask)


def test_margin_of_large_frame_with_few_objects_is_excluded():
    shape = (1500, 1500)
    field = make_disc(shape, 700)
    objects = make_disc(shape, 50, (500, 600)) | make_disc(shape, 60, (900, 1000))
    image = np.where(field, 800 + 200 * objects, 60) + sample_noise(15, shape)
    assert 0 < compute_excluded_mask(image).mean() - (~field).mean() < 0.02
