"""The default two-class fit: degraded images, stability, reproducibility and `quality`."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from phantoms import compute_dice, make_bias_field, make_ellipsoid, make_texture
from PIL import Image
from scipy import ndimage as ndi

import napari_gmm as gmm

Y, X = np.indices((300, 300))
DISCS = np.hypot(Y % 40 - 20, X % 40 - 20) < 8
SIGNAL = ndi.gaussian_filter(1.0 * DISCS, 0.7)


def render_discs(rng, noise=15):
    return 800 + 200 * SIGNAL + rng.normal(0, noise, DISCS.shape)


def compress_as_jpeg(image):
    buffer = io.BytesIO()
    Image.fromarray(image.round().clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=20)
    return np.asarray(Image.open(buffer))


DEGRADATIONS = {
    "row offsets": lambda rng: render_discs(rng) + rng.normal(0, 50, (300, 1)),
    "column offsets": lambda rng: render_discs(rng) + rng.normal(0, 50, 300),
    "single photons": lambda rng: rng.poisson(0.03 + 0.45 * SIGNAL),
    "dim and bright": lambda rng: render_discs(rng) + 800 * SIGNAL * ((Y // 40 + X // 40) % 2),
    "dim and very bright": lambda rng: render_discs(rng) + 3000 * SIGNAL * (X // 40 % 3 == 0),
    "JPEG blocks": lambda rng: compress_as_jpeg(30 + 25 * SIGNAL + rng.normal(0, 4, DISCS.shape)),
}


@pytest.mark.parametrize("name", DEGRADATIONS)
def test_degraded_discs_are_segmented(name):
    labels = gmm.local_gmm(DEGRADATIONS[name](np.random.default_rng(0))).labels
    assert compute_dice(labels, DISCS) > (0.8 if name == "single photons" else 0.92)


def test_enlarged_noisy_discs_are_segmented():
    image = ndi.zoom(
        render_discs(np.random.default_rng(0), 70)[:160, :160], 4, grid_mode=True, mode="reflect"
    )
    assert (
        compute_dice(gmm.local_gmm(image).labels, DISCS[:160, :160].repeat(4, 0).repeat(4, 1))
        > 0.92
    )


@pytest.mark.parametrize("seed", range(8))
def test_tiny_bright_target_is_the_only_object(seed):
    rng = np.random.default_rng(seed)
    truth = np.zeros((512, 512), bool)
    y, x = rng.integers(10, 500, 2)
    truth[y : y + 4, x : x + 4] = True
    assert compute_dice(gmm.local_gmm(rng.normal(100 + 60 * truth)).labels, truth) > 0.9


def test_row_offsets_and_dark_counts_give_no_objects():
    rng = np.random.default_rng(0)
    striped = rng.normal(500, 12, DISCS.shape) + rng.normal(0, 4, (300, 1))
    for image in (striped, rng.poisson(0.02, DISCS.shape)):
        assert not gmm.local_gmm(image).labels.any()


def render_scene(seed, noise):
    """Return blobs of varying brightness under haze and shading, and their mask."""
    shape = (200, 230)
    truth = make_texture(shape, 5, seed) > 0.9
    signal = ndi.gaussian_filter(truth * np.exp(0.3 * make_texture(shape, 15, seed + 1)), 1)
    image = (1 + signal + 0.1 * make_texture(shape, 25, seed + 2)) * make_bias_field(
        shape, 0.3, seed
    )
    return np.random.default_rng(seed).normal(image, noise), truth


@settings(max_examples=12)
@given(st.integers(0, 999), st.sampled_from([0.03, 0.15, 0.5]), st.sampled_from(["dark", "bright"]))
def test_fit_is_stable_and_reproducible(seed, noise, background):
    image, _ = render_scene(seed, noise)
    image = image if background == "dark" else 9 - image
    result = gmm.local_gmm(image, background=background)
    record = result.frames[0]
    for transform in (np.fliplr, np.transpose, lambda array: array[3:, 1:]):
        labels = gmm.local_gmm(transform(image), background=background).labels
        assert compute_dice(labels, transform(result.labels)) > 0.9
    repeated = gmm.local_gmm(
        image, background=background, thresholds=record.thresholds, **record.chosen
    )
    assert compute_dice(repeated.labels, result.labels) > 0.999
    assert record.energy
    assert (np.diff(record.energy) <= 1e-6).all()


def test_quality_follows_dice_up_to_noise_of_three_times_the_contrast():
    pairs = []
    for seed, noise in enumerate([0.03, 0.1, 0.3, 0.6, 1, 1.5, 2, 3]):
        image, truth = render_scene(seed, noise)
        result = gmm.local_gmm(image)
        pairs.append((result.frames[0].quality, compute_dice(result.labels, truth)))
    quality, dice = np.transpose(pairs)
    assert np.abs(quality - dice).mean() < 0.12
    assert np.corrcoef(quality, dice)[0, 1] > 0.8
    assert "scribbles" in result.frames[0].advice
    assert result.odd_frames == result.frames


def test_outputs_satisfy_image_equation():
    image, _ = render_scene(0, 0.05)
    for shading in ("smooth", "haze"):
        result = gmm.local_gmm(image, shading=shading)
        actual = result.bias * result.corrected + result.additive_background
        np.testing.assert_allclose(actual, image, atol=1e-5)


def test_haze_is_additive_background_and_not_bias():
    haze = 60 * make_texture(DISCS.shape, 30)
    result = gmm.local_gmm(render_discs(np.random.default_rng(0)) + haze)
    assert np.abs(result.bias - 1).max() < 0.03
    assert np.std(result.additive_background - haze) < 0.25 * haze.std()


@pytest.mark.parametrize("shape", [(32, 32), (64, 64), (20, 30, 30)])
def test_faint_object_filling_small_frame_is_detected(shape):
    truth = make_ellipsoid(shape)
    image = np.random.default_rng(0).normal(1000 + 1000 * truth, 500)
    assert compute_dice(gmm.local_gmm(image, axes="ZYX"[-len(shape) :]).labels, truth) > 0.9


@pytest.mark.parametrize("classes", [2, 3])
def test_thresholds_apply_to_channel_mean(classes):
    image = render_scene(0, 0.05)[0][..., None] * [1, 0.8, 0.3]
    thresholds = (0.9, 1.3)[: classes - 1]
    options = {"classes": classes, "bias": False, "blur": 0, "smoothing": 0, "rims": False}
    labels = gmm.local_gmm(image, axes="YXS", thresholds=thresholds, **options).labels
    assert np.mean(labels == np.digitize(image.mean(2), thresholds)) > 0.9999


def test_reported_parameters_reproduce_labels_of_color_image():
    image = render_scene(0, 0.05)[0][..., None] * [1, 0.8, 0.3]
    result = gmm.local_gmm(image, axes="YXS")
    record = result.frames[0]
    repeated = gmm.local_gmm(image, axes="YXS", thresholds=record.thresholds, **record.chosen)
    assert compute_dice(repeated.labels, result.labels) > 0.999


def test_shot_noise_in_volume_gives_few_components():
    z, y, x = np.indices((16, 90, 90))
    truth = np.sqrt((4 * (z % 8 - 4)) ** 2 + (y % 30 - 15) ** 2 + (x % 30 - 15) ** 2) < 4.5
    rng = np.random.default_rng(0)
    volume = rng.gamma(rng.poisson(0.4 + 4 * truth))  # photons with a random detector gain
    labels = gmm.local_gmm(volume, axes="ZYX", spacing=(4, 1, 1)).labels
    assert ndi.label(labels)[1] <= 2 * ndi.label(truth)[1]
    assert compute_dice(labels, truth) > 0.75


def test_small_window_is_honored_on_large_frame():
    rng = np.random.default_rng(0)
    y, x = np.ogrid[:2100, :2100]
    truth = np.hypot(y % 25 - 12, x % 25 - 12) < 3.5
    haze = 150 * np.sin(y / 14) * np.sin(x / 14)
    result = gmm.local_gmm(rng.normal(500 + haze + 200 * truth, 5).astype(np.float32), window=20)
    assert result.frames[0].chosen["window"] == 20
    assert compute_dice(result.labels, truth) > 0.9
