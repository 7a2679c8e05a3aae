"""The local GMM on a small phantom of each supported image type, and its numerical kernels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from phantoms import (
    compute_dice,
    make_bias_field,
    make_blobs,
    make_disc,
    make_grains,
    make_texture,
    render_blurred,
    render_float,
)
from scipy import ndimage as ndi

import napari_gmm as gmm
from napari_gmm._core.bias_field import interpolate_grid
from napari_gmm._core.blur import apply_blur
from napari_gmm._core.morphology import apply_maximum_filter
from napari_gmm._core.numerics import approximate_exp_negative
from napari_gmm._core.sampling.grid_sample import sample_grid
from napari_gmm._core.tile import FrameGeometry, Tile

SHAPE = (240, 280)


def compute_bias_rmse(result, bias_field):
    return np.sqrt(np.mean((result.bias / bias_field - 1) ** 2))


def make_nuclei(radius=9, pitch=36):
    """Return labeled discs on a square grid."""
    y, x = np.ogrid[: SHAPE[0], : SHAPE[1]]
    mask = np.hypot(y % pitch - pitch / 2, x % pitch - pitch / 2) < radius
    return ndi.label(mask)[0]


@pytest.mark.parametrize(
    ("shape", "classes", "amplitude"), [(SHAPE, 3, 0.6), (SHAPE, 5, 0.3), ((48, 64, 64), 3, 0.5)]
)
@pytest.mark.parametrize("seed", [0, 1])
def test_multiclass_labels_and_strong_bias_field_are_recovered(shape, classes, amplitude, seed):
    truth = make_grains(shape, classes, 18, seed)
    bias_field = make_bias_field(shape, amplitude, seed)
    class_separation = 1800 / (classes - 1)
    image = render_blurred(1200 + class_separation * truth, bias_field, class_separation / 4, seed)
    result = gmm.local_gmm(image, axes="ZYX"[-len(shape) :], classes=classes)
    assert np.mean(result.labels == truth) > 0.93
    assert compute_bias_rmse(result, bias_field) < 0.02


@pytest.mark.parametrize("seed", range(12))
def test_labels_and_spline_bias_field_are_recovered(seed):
    knots = np.random.default_rng(seed).normal(size=(3, 3))
    bias_field = ndi.zoom(knots, np.divide(SHAPE, 3), mode="nearest")
    bias_field = 0.6 + 0.8 * (bias_field - bias_field.min()) / np.ptp(bias_field)
    truth = make_grains(SHAPE, 4, 18, seed)
    bias_field = bias_field / bias_field.mean()
    result = gmm.local_gmm(render_blurred(1200 + 600 * truth, bias_field, 120, seed), classes=4)
    assert np.mean(result.labels == truth) > 0.95
    assert compute_bias_rmse(result, bias_field) < 0.02


@pytest.mark.parametrize("shape", [SHAPE, (48, 64, 64)])
@pytest.mark.parametrize("texture_std", [0, 8])
@pytest.mark.parametrize("is_rgb", [False, True])
def test_rare_class_is_fitted_instead_of_splitting_common_class(shape, texture_std, is_rgb):
    pores = make_blobs(shape, 4, 0.008, 7)
    truth = np.where(pores, 0, 1 + make_grains(shape, 2, 18))
    intensities = np.array([20, 100, 150])[truth] + texture_std * make_texture(shape, 4, 8)
    channels = [
        render_blurred(intensities, make_bias_field(shape, 0.2), 4, seed) for seed in range(3)
    ]
    image = np.stack(channels, -1) * [1, 0.7, 0.5] if is_rgb else channels[0]
    axes = "ZYX"[-len(shape) :] + ("S" if is_rgb else "")
    labels = gmm.local_gmm(image, axes=axes, classes=3).labels
    assert compute_dice(labels == 0, pores) > 0.8
    assert np.mean(labels == truth) > 0.9


@pytest.mark.parametrize("noise", [20, 30])
def test_boundary_pixels_and_noise_are_not_fitted_as_rare_class(noise):
    image = render_blurred(
        100 + 100 * make_grains(SHAPE, 2, 30), make_bias_field(SHAPE, 0.3), noise
    )
    assert gmm.local_gmm(image, classes=3).frames[0].status == "fewer classes"


@pytest.mark.parametrize("seed", range(3))
def test_texture_is_not_fitted_as_bias_field(seed):
    shape = (48, 64, 64)
    intensities = 60 + 50 * make_grains(shape, 3, 12, seed) + 8 * make_texture(shape, 3, seed + 5)
    assert (
        compute_bias_rmse(
            gmm.local_gmm(render_blurred(intensities, 1, 3), axes="ZYX", classes=3), 1
        )
        < 0.002
    )


@pytest.mark.parametrize("amplitude", [0, 0.3, 0.6])
@pytest.mark.parametrize("seed", [0, 1])
def test_large_objects_are_separated_from_bias_field(amplitude, seed):
    truth = make_grains(SHAPE, 2, 100, seed)
    bias_field = make_bias_field(SHAPE, amplitude, seed + 5)
    result = gmm.local_gmm(render_blurred(1000 + 600 * truth, bias_field, 150, seed))
    assert compute_dice(result.labels, truth) > 0.99
    assert compute_bias_rmse(result, bias_field) < 0.02
    np.testing.assert_allclose(result.corrected[truth == 1].mean(), 1600, rtol=0.02)


@pytest.mark.parametrize("amplitude", [0, 0.5])
def test_bias_field_is_recovered_with_small_objects(amplitude):
    truth = make_nuclei() > 0
    bias_field = make_bias_field(SHAPE, amplitude)
    result = gmm.local_gmm(render_blurred(300 + 900 * truth, bias_field, 30))
    assert compute_dice(result.labels, truth) > 0.97
    assert compute_bias_rmse(result, bias_field) < 0.02


@pytest.mark.parametrize(("shape", "radius"), [(SHAPE, 5), (SHAPE, 16), ((1800, 2000), 4)])
def test_single_small_target_is_detected(shape, radius):
    truth = make_disc(shape, radius, (101, 163))
    assert (
        compute_dice(gmm.local_gmm(render_blurred(1000 + 300 * truth, 1, 50)).labels, truth) > 0.88
    )


@pytest.mark.parametrize("targets", [None, "rare"])
def test_target_on_textured_background_is_detected(targets):
    background = make_texture(SHAPE, 14)
    truth = make_disc(SHAPE, 4, (70, 200))
    result = gmm.local_gmm(
        render_blurred(100 + 20 * background + 60 * truth, 1, 1.5), targets=targets
    )
    assert compute_dice(result.labels, truth) > 0.85
    assert result.frames[0].chosen["targets"] == (targets or "common")


@pytest.mark.parametrize(("radius", "level"), [(25, 108), (45, 112), (70, 110)])
@pytest.mark.parametrize("seed", range(4))
def test_object_with_contrast_near_noise_std_is_detected(radius, level, seed):
    truth = make_disc(SHAPE, radius)
    result = gmm.local_gmm(render_float(truth, 100, level, 10, seed))
    assert compute_dice(result.labels, truth) > 0.94


def render_varying_nuclei(truth):
    """Return nuclei whose intensity varies along X, on a background too dark to show a field."""
    return render_blurred(5 + 600 * truth * np.linspace(0.35, 1, SHAPE[1]), 1, 8, blur=1.5)


def test_object_area_is_independent_of_object_intensity():
    truth = make_nuclei() > 0
    labels = gmm.local_gmm(render_varying_nuclei(truth)).labels
    assert compute_dice(labels, truth) > 0.9
    assert 0.85 < labels[:, :72].sum() / labels[:, 180:252].sum() < 1.15


def test_model_reestimates_contrast_map_per_image():
    truth = make_nuclei() > 0
    image = render_varying_nuclei(truth)
    result = gmm.local_gmm(image, shading="smooth")
    np.testing.assert_array_equal(result.model.apply(image).labels, result.labels)
    stored_contrast = result.model.fits[0].rims.contrast
    mirrored_contrast = result.model.apply(image[:, ::-1]).fit().rims.contrast
    assert stored_contrast[..., 0].mean() < 0.9 < 1.1 < stored_contrast[..., -1].mean()
    assert mirrored_contrast[..., 0].mean() > 1 > mirrored_contrast[..., -1].mean()


def test_additive_background_with_bright_outlier_selects_haze_shading():
    truth = make_nuclei() > 0
    background = make_texture(SHAPE, 22)
    debris = 400 * make_disc(SHAPE, 3, (72, 72))
    result = gmm.local_gmm(render_blurred(100 + 15 * background + 25 * truth + debris, 1, 2))
    assert compute_dice(result.labels, truth) > 0.93
    assert result.frames[0].chosen["shading"] == "haze"


def test_model_reestimates_additive_background_per_image():
    truth = make_nuclei() > 0
    backgrounds = ndi.gaussian_filter(
        np.random.default_rng(0).normal(size=(2, *SHAPE)), (0, 22, 22)
    )
    images = [
        render_blurred(100 + 15 * field / field.std() + 25 * truth, 1, 2) for field in backgrounds
    ]
    result = gmm.local_gmm(images[0])
    np.testing.assert_array_equal(result.model.apply(images[0]).labels, result.labels)
    assert compute_dice(result.model.apply(images[1]).labels, truth) > 0.9


def test_low_contrast_object_is_detected_with_temporal_smoothing():
    truth = make_disc(SHAPE, 45)
    movie = np.stack([render_float(truth, 100, 108, 10, seed) for seed in range(3)])
    assert compute_dice(gmm.local_gmm(movie, axes="TYX", time="smooth").labels[1], truth) > 0.95


def test_peak_relative_threshold_prevents_dilation_of_bright_objects():
    instances = make_nuclei()
    contrasts = np.r_[0, np.resize([300, 300, 900], instances.max())]
    image = render_blurred(100 + contrasts[instances], 1, 8, blur=1.2)
    dice_with_rims = compute_dice(gmm.local_gmm(image, rims=None).labels, instances)
    dice_without_rims = compute_dice(gmm.local_gmm(image, rims=False).labels, instances)
    assert dice_with_rims > max(dice_without_rims, 0.93)


def test_dark_lines_on_uneven_bright_background_are_segmented():
    y, x = np.ogrid[: SHAPE[0], : SHAPE[1]]
    ink = ((y + 6 * np.sin(x / 4)) % 24 < 3) & (x % 40 < 30)
    paper = 220 * (1 - 0.45 * ndi.gaussian_filter(make_disc(SHAPE, 55, (100, 90)) * 1.0, 9))
    result = gmm.local_gmm(render_blurred(1 - 0.7 * ink, paper, 3), background="bright")
    assert compute_dice(result.labels, ink) > 0.88


def test_boundary_pixels_do_not_bias_class_means():
    frame = gmm.local_gmm(render_float(make_disc((64, 80), 9), 100, 200, 4)).frames[0]
    np.testing.assert_allclose(np.ravel(frame.means), [100, 200], rtol=0.015)


def test_channels_are_modeled_jointly_and_classes_sorted_by_intensity():
    truth = make_grains(SHAPE, 3, 25)
    means = np.array([[100, 200], [200, 200], [100, 400]])
    image = np.moveaxis(np.random.default_rng(0).normal(means[truth], 15), -1, 0)
    result = gmm.local_gmm(image * make_bias_field(SHAPE, 0.3), axes="CYX", classes=3)
    assert np.mean(result.labels == truth) > 0.98


def test_chosen_settings_reproduce_labels():
    image = render_blurred(300 + 900 * (make_nuclei() > 0), make_bias_field(SHAPE, 0.5), 120)
    automatic = gmm.local_gmm(image)
    explicit = gmm.local_gmm(image, **automatic.frames[0].chosen)
    assert explicit.frames[0].chosen == automatic.frames[0].chosen
    assert np.mean(explicit.labels != automatic.labels) < 0.002


def test_explicit_settings_override_automatic_selection():
    image = render_blurred(300 + 900 * (make_nuclei() > 0), make_bias_field(SHAPE, 0.5), 120)
    assert (gmm.local_gmm(image, bias=False).bias == 1).all()
    overrides = {
        "shading": "haze",
        "blur": 0.4,
        "smoothing": 1.5,
        "rims": False,
        "targets": "common",
    }
    assert overrides.items() <= gmm.local_gmm(image, **overrides).frames[0].chosen.items()


def test_scribbles_determine_class_assignment():
    dim = make_disc(SHAPE, 50, (120, 70))
    bright = make_disc(SHAPE, 50, (120, 200))
    image = render_blurred(100 + 40 * dim + 300 * bright, 1, 4)
    scribbles = np.zeros(SHAPE, np.uint8)
    scribbles[5:8, 20:200] = 1
    scribbles[118:121, 40:100] = 2
    assert compute_dice(gmm.local_gmm(image, scribbles=scribbles).labels, dim | bright) > 0.97
    scribbles[118:121, 40:100] = 1
    scribbles[118:121, 180:220] = 2
    assert compute_dice(gmm.local_gmm(image, scribbles=scribbles).labels, bright) > 0.97


def test_model_applies_to_frame_of_different_shape():
    truth = make_nuclei() > 0
    image = render_blurred(300 + 900 * truth, make_bias_field(SHAPE, 0.6), 40)
    crop = np.s_[:110, :140]
    assert compute_dice(gmm.local_gmm(image).model.apply(image[crop]).labels, truth[crop]) > 0.95


@st.composite
def generate_volumes(draw):
    shape = draw(st.tuples(*[st.integers(1, 12)] * 3))
    seed = draw(st.integers(0, 99))
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@given(generate_volumes(), st.tuples(*[st.integers(0, 6)] * 3))
def test_maximum_filter_matches_scipy(values, radii):
    actual = apply_maximum_filter(values, np.array(radii))[tuple(map(slice, values.shape))]
    expected = ndi.maximum_filter(values, 2 * np.array(radii) + 1, mode="nearest")
    np.testing.assert_array_equal(actual, expected)


@given(generate_volumes(), st.tuples(*[st.integers(2, 20)] * 3))
def test_grid_interpolation_matches_scipy(grid, shape):
    normalized_coordinates = [np.linspace(0, 1, size) for size in shape]
    grid_coordinates = [
        coordinates * (length - 1)
        for coordinates, length in zip(normalized_coordinates, grid.shape, strict=True)
    ]
    points = np.meshgrid(*grid_coordinates, indexing="ij")
    expected = ndi.map_coordinates(grid, points, order=1, mode="nearest")
    np.testing.assert_allclose(interpolate_grid(grid, *normalized_coordinates), expected, atol=1e-5)


def test_blur_matches_scipy_in_interior():
    values = np.random.default_rng(0).normal(size=(20, 30, 30)).astype(np.float32)
    expected = ndi.gaussian_filter(values, (1, 2, 2), truncate=3)[6:-6, 6:-6, 6:-6]
    np.testing.assert_allclose(
        apply_blur(values, 2, (2, 1, 1))[6:-6, 6:-6, 6:-6], expected, atol=1e-5
    )


def test_exponential_approximation_matches_numpy():
    for x in np.linspace(0, 40, 200, dtype=np.float32):
        assert abs(approximate_exp_negative(x) - np.exp(-x)) < 1e-5


@pytest.mark.parametrize("shape", [(1, 20, 24), (9, 20, 24)])
def test_grid_sample_gradient_and_blur_are_isotropic_in_plane(shape):
    def sample_pixels(pixels):
        return sample_grid(Tile.from_frame(pixels[None] * 1.0), FrameGeometry.from_shape(shape))

    _, y, x = np.indices(shape)
    gradient_magnitude = sample_pixels(3 * y + 4 * x).gradient_magnitude
    np.testing.assert_allclose(gradient_magnitude[0, shape[0] // 2, 2:-2, 2:-2], 5)
    impulse_response = sample_pixels((y == 10) & (x == 10)).blurred_values[
        0, shape[0] // 2, 8:13, 8:13
    ]
    np.testing.assert_allclose(impulse_response, np.outer(*[[1, 4, 6, 4, 1]] * 2) / 256)


@pytest.mark.parametrize("truth", [make_disc(SHAPE, 6), make_disc(SHAPE, 50), make_nuclei() > 0])
def test_background_setting_only_changes_label_values(truth):
    image = render_blurred(1000 + 800 * truth, make_bias_field(SHAPE, 0.3), 60)
    assert compute_dice(gmm.local_gmm(image, background="bright").labels == 0, truth) > 0.95
    assert compute_dice(gmm.local_gmm(image, background="none").labels == 2, truth) > 0.95
