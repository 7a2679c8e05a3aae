"""Degenerate and extreme pixel values, for both methods, in memory and tiled."""

import numpy as np
import pytest
from phantoms import compute_dice, make_bias_field, make_disc, render_float
from scipy import ndimage as ndi

import napari_gmm as gmm

SHAPE = (120, 150)
DISC = make_disc(SHAPE, 30)
DISCS = (
    make_disc(SHAPE, 14, (30, 35))
    | make_disc(SHAPE, 18, (80, 110))
    | make_disc(SHAPE, 12, (90, 30))
)


def sample_normal(mean, std, seed=0):
    return np.random.default_rng(seed).normal(mean, std, SHAPE)


BLANK_IMAGES = {
    "constant": np.full(SHAPE, 7.0),
    "noise": sample_normal(100, 5),
    "shaded noise": sample_normal(1000 * make_bias_field(SHAPE, 0.5), 20),
    "low-noise shading": sample_normal(1000 * make_bias_field(SHAPE, 0.5), 1),
    "shot noise": np.random.default_rng(0).poisson(50 * make_bias_field(SHAPE, 0.4)),
    "resampled noise": ndi.gaussian_filter(sample_normal(100, 5), 0.8),
    "hot pixels": np.where(sample_normal(0, 1, 5) > 3.5, 65535, sample_normal(100, 5)),
}


@pytest.mark.parametrize("image_name", BLANK_IMAGES)
def test_blank_frame_has_one_class_status(run, image_name):
    result = run(BLANK_IMAGES[image_name])
    assert not np.asarray(result.labels).any()
    assert result.frames[0].status == "one class"


@pytest.mark.parametrize("time", ["independent", "smooth"])
def test_blank_frame_in_time_series_has_one_class_status(run, time):
    truths = [DISC, DISC, np.zeros_like(DISC), DISC]
    movie = np.stack([render_float(truth, seed=seed) for seed, truth in enumerate(truths)])
    result = run(movie, axes="TYX", time=time)
    assert [frame.status for frame in result.frames] == ["ok", "ok", "one class", "ok"]
    assert not np.asarray(result.labels)[2].any()


@pytest.mark.parametrize("levels", [(17, 18), (False, True), (-0.25, 1e-3), (0, 65535)])
@pytest.mark.parametrize("truth", [DISC, sample_normal(0, 1) > 0.5], ids=["disc", "scatter"])
def test_two_level_image_is_labeled_exactly(run, levels, truth):
    np.testing.assert_array_equal(run(np.array(levels)[truth * 1]).labels, truth)


def test_three_level_image_has_fewer_classes_status():
    truth = DISC * 1 + make_disc(SHAPE, 12)
    result = gmm.local_gmm(np.array([10, 11, 200])[truth], classes=5)
    np.testing.assert_array_equal(result.labels, truth)
    assert result.frames[0].status == "fewer classes"


def test_excess_class_count_does_not_split_noise():
    result = gmm.local_gmm(render_float(DISC), classes=4)
    assert result.frames[0].status == "fewer classes"
    assert compute_dice(result.labels, DISC) > 0.99


def test_non_finite_pixels_are_excluded(run):
    complete = render_float(DISC)
    with_missing = np.pad(complete, 9, constant_values=np.nan)
    with_missing[69, 84] = np.inf
    labels = np.array(run(with_missing).labels)
    assert not labels[~np.isfinite(with_missing)].any()
    labels[69, 84] = 1
    assert np.mean(labels[9:-9, 9:-9] != np.asarray(run(complete).labels)) < 0.001


@pytest.mark.parametrize("pixel_count", [1, 40])
def test_segmentation_is_robust_to_hot_pixels(run, pixel_count):
    image = render_float(DISC, noise=20)
    image.flat[np.random.default_rng(1).choice(image.size, pixel_count)] = 65535
    assert compute_dice(run(image).labels, DISC) > 0.97


def test_segmentation_is_robust_to_outlier_voxels(run):
    truth = make_disc((24, 40, 40), 10)
    volume = render_float(truth)
    volume[3, 4, 5:10] *= 100
    assert compute_dice(run(volume, axes="ZYX").labels, truth) > 0.95


@pytest.mark.parametrize("padding_type", ["side", "rotated", "scanner"])
def test_constant_padding_is_not_fitted_as_class(run, padding_type):
    image = render_float(DISC, 1100, 1200)
    truth = DISC
    if padding_type == "side":
        image = np.pad(image, ((0, 0), (0, 100)))
        truth = np.pad(truth, ((0, 0), (0, 100)))
    elif padding_type == "rotated":
        image = ndi.rotate(image, 25, order=1)
        truth = ndi.rotate(truth, 25, order=0)
    else:
        image = np.where(make_disc(SHAPE, 58), image - 1200, -2048)
    assert compute_dice(run(image).labels, truth) > 0.97


@pytest.mark.parametrize("truth", [DISC, DISCS], ids=["one", "several"])
@pytest.mark.parametrize("level", [0, -100])
def test_zero_clipped_background_is_fitted_as_class(run, truth, level):
    assert compute_dice(run(render_float(truth, level, 200).clip(0)).labels, truth) > 0.98


def test_small_mask_matches_cropped_image():
    truth = make_disc((24, 24, 24), 10) * 1 + make_disc((24, 24, 24), 6)
    crop = np.random.default_rng(0).normal(100 + 50 * truth, 8)
    mask = np.pad(np.ones(crop.shape, bool), 33)
    masked = gmm.local_gmm(np.pad(crop, 33, constant_values=999), axes="ZYX", classes=3, mask=mask)
    cropped = gmm.local_gmm(crop, axes="ZYX", classes=3)
    np.testing.assert_array_equal(masked.labels[mask].reshape(crop.shape), cropped.labels)
    assert np.mean(cropped.labels == truth) > 0.97


@pytest.mark.parametrize("level", [240, 280])
def test_saturated_objects_are_fully_labeled(run, level):
    image = sample_normal(np.where(DISCS, level, 60), np.where(DISCS, 40, 8)).clip(0, 255)
    assert compute_dice(run(image.astype(np.uint8)).labels, DISCS) > 0.97


NUMBER_FORMATS = {
    "uint16": (257, 0, np.uint16),
    "small scale": (1e-8, 0, np.float32),
    "large scale": (1e7, 0, np.float32),
    "large offset": (1, 1e9, np.float64),
    "float16": (1, 0, np.float16),
    "big-endian": (1, 0, ">u2"),
    "signed": (1, -128, np.int8),
}


@pytest.mark.parametrize("format_name", NUMBER_FORMATS)
def test_labels_are_invariant_to_dtype_scale_and_offset(run, format_name):
    scale, offset, dtype = NUMBER_FORMATS[format_name]
    image = (
        sample_normal(np.where(DISCS, 160, 80) * make_bias_field(SHAPE, 0.15), 14)
        .round()
        .clip(0, 255)
    )
    expected = run(image.astype(np.uint8))
    actual = run((image * scale + offset).astype(dtype))
    np.testing.assert_array_equal(actual.labels, expected.labels)
    means = (np.array(actual.frames[0].means) - offset) / scale
    np.testing.assert_allclose(means, expected.frames[0].means, rtol=1e-3)


@pytest.mark.parametrize("offset", [-900, 100, 5000])
def test_bias_field_is_robust_to_intensity_offset(offset):
    bias_field = make_bias_field(SHAPE, 0.5)
    result = gmm.local_gmm(sample_normal(np.where(DISCS, 1700, 1000) * bias_field, 70) + offset)
    assert compute_dice(result.labels, DISCS) > 0.98
    assert np.corrcoef(result.bias.ravel(), bias_field.ravel())[0, 1] > 0.99


def test_hounsfield_image_with_cupping_artifact_is_segmented():
    body = make_disc(SHAPE, 55)
    bone = make_disc(SHAPE, 9, (60, 40)) | make_disc(SHAPE, 12, (60, 85))
    y, x = np.ogrid[-60:60, -75:75]
    cupping = 200 * (np.hypot(y, x) / 55).clip(0, 1) ** 2
    image = sample_normal(np.select([bone, body], [700, -100], -1000) + cupping * body, 25)
    assert np.mean(gmm.local_gmm(image, classes=3).labels == body * 1 + bone) > 0.98


def test_dark_outliers_are_not_assigned_to_high_variance_bright_class(run):
    image = sample_normal(np.where(DISC, 160, 100), np.where(DISC, 40, 3))
    image[5:8, 5:8] = 60
    labels = np.asarray(run(image).labels)
    assert not labels[:12, :12].any()
    assert compute_dice(labels, DISC) > 0.9


def test_large_object_is_not_fitted_as_bias_field():
    truth = make_disc(SHAPE, 53)
    result = gmm.local_gmm(render_float(truth))
    assert compute_dice(result.labels, truth) > 0.995
    assert np.abs(result.bias - 1).max() < 0.02


@pytest.mark.parametrize("has_alpha", [False, True])
def test_colors_of_equal_luminance_are_separated(has_alpha):
    red = make_disc(SHAPE, 22, (60, 40))
    green = make_disc(SHAPE, 22, (60, 110))
    palette = np.array([[20, 20, 20], [220, 40, 40], [40, 94, 40]])
    image = np.random.default_rng(0).normal(palette[red + 2 * green], 6)
    if has_alpha:
        image = np.dstack([image, 255 * (sample_normal(0, 1) > 0)])
    labels = gmm.local_gmm(image, axes="YXS", classes=3).labels
    assert compute_dice(labels == 2, red) > 0.98
    assert compute_dice(labels == 1, green) > 0.98
    assert gmm.threshold(image, axes="YXS").labels.shape == SHAPE


def test_gray_rgb_matches_single_channel_labels():
    gray = sample_normal(np.where(DISCS, 1700, 1000) * make_bias_field(SHAPE, 0.5), 70)
    labels = gmm.local_gmm(np.dstack([gray] * 3), axes="YXS").labels
    assert np.mean(labels != gmm.local_gmm(gray).labels) < 1e-3


def test_four_classes_spanning_uint16_range_are_separated():
    truth = sum(make_disc(SHAPE, radius) * 1 for radius in (50, 35, 20))
    image = sample_normal(5000 + 18000 * truth, 2000).clip(0, 65535).astype(np.uint16)
    assert np.mean(gmm.local_gmm(image, classes=4).labels == truth) > 0.99
