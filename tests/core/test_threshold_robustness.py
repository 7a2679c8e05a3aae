"""The threshold on stripes, low doses and compression, and its stability and reported values."""

from io import BytesIO

import numpy as np
import pytest
from phantoms import compute_dice, make_bias_field, make_blobs, make_disc, render_blurred
from PIL import Image
from scipy import ndimage as ndi
from scipy.stats import norm

import napari_gmm as gmm

SHAPE = (300, 300)
Y, X = np.indices(SHAPE)
DISCS = np.hypot(Y % 40 - 20, X % 40 - 20) < 8
SIGNAL = ndi.gaussian_filter(1.0 * DISCS, 0.7)


def render_discs(rng, noise=15):
    return rng.normal(800 + 200 * SIGNAL, noise)


def compress_jpeg(image):
    buffer = BytesIO()
    Image.fromarray(image.round().clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=20)
    return np.array(Image.open(buffer))


def render_uneven_objects(seed):
    """Return objects of varied brightness under shading, which no threshold separates exactly."""
    labels, object_count = ndi.label(make_blobs((500, 620), 6, 0.2, seed))
    gains = np.append(0, np.random.default_rng(seed).lognormal(0, 0.5, object_count))
    bias_field = make_bias_field(labels.shape, 0.3, seed)
    return render_blurred(100 + 100 * gains[labels], bias_field, 8, seed, 1.0), labels > 0


DEGRADED_DISCS = {
    "row offsets": (lambda rng: render_discs(rng) + rng.normal(0, 50, (300, 1)), 0.92),
    "column offsets": (lambda rng: render_discs(rng) + rng.normal(0, 50, 300), 0.92),
    "single photons": (lambda rng: rng.poisson(0.03 + 0.45 * SIGNAL), 0.85),
    "dim and bright": (
        lambda rng: render_discs(rng) + 800 * SIGNAL * ((Y // 40 + X // 40) % 2),
        0.92,
    ),
    "jpeg": (lambda rng: compress_jpeg(rng.normal(40 + 20 * SIGNAL, 4)), 0.92),
}


@pytest.mark.parametrize("name", DEGRADED_DISCS)
def test_degraded_discs_reach_min_dice(name):
    render, min_dice = DEGRADED_DISCS[name]
    assert compute_dice(gmm.threshold(render(np.random.default_rng(0))).labels, DISCS) >= min_dice


@pytest.mark.parametrize(("noise", "order"), [(35, 3), (60, 1)])
def test_enlarged_discs_are_segmented(noise, order):
    image = render_discs(np.random.default_rng(0), noise)[:160, :160]
    enlarged = ndi.zoom(image, 4, order=order, grid_mode=True, mode="nearest")
    truth = DISCS[:160, :160].repeat(4, 0).repeat(4, 1)
    assert compute_dice(gmm.threshold(enlarged).labels, truth) > 0.92


@pytest.mark.parametrize("seed", range(10))
def test_tiny_bright_target_is_segmented(seed):
    rng = np.random.default_rng(seed)
    truth = np.zeros((512, 512), bool)
    y, x = rng.integers(10, 500, 2)
    truth[y : y + 4, x : x + 4] = True
    assert compute_dice(gmm.threshold(rng.normal(100 + 60 * truth)).labels, truth) > 0.92


def test_fine_checkerboard_is_segmented():
    truth = (Y // 3 + X // 3) % 2
    assert (
        compute_dice(gmm.threshold(render_blurred(100 * truth, 1, 5, blur=0)).labels, truth) > 0.99
    )


@pytest.mark.parametrize("seed", range(3))
def test_row_offsets_and_dark_counts_have_one_class_status(seed):
    rng = np.random.default_rng(seed)
    for image in rng.normal(500, 12, SHAPE) + rng.normal(0, 4, (300, 1)), rng.poisson(0.02, SHAPE):
        assert gmm.threshold(image).frames[0].status == "one class"


@pytest.mark.parametrize("seed", range(3))
def test_labels_are_stable_under_mirroring_transposition_and_cropping(seed):
    image, _ = render_uneven_objects(seed)
    labels = gmm.threshold(image).labels
    for transform in np.fliplr, np.transpose, lambda array: array[31:, 17:]:
        assert compute_dice(gmm.threshold(transform(image)).labels, transform(labels)) > 0.95


@pytest.mark.parametrize("background", ["dark", "bright"])
def test_threshold_is_crossing_of_fitted_densities(background):
    image, _ = render_uneven_objects(0)
    fit = gmm.threshold(image if background == "dark" else -image, background=background).fit(0)
    stds = np.sqrt(fit.covariances.ravel())
    dark, bright = fit.weights * norm.pdf(fit.thresholds[0], fit.means.ravel(), stds)
    assert dark == pytest.approx(bright, rel=0.03)


@pytest.mark.parametrize(
    "settings", [{}, {"published": True}, {"targets": "rare"}, {"remove_background": True}]
)
def test_reported_values_reproduce_labels(settings):
    image, _ = render_uneven_objects(1)
    result = gmm.threshold(image, **settings)
    frame = result.frames[0]
    repeated = gmm.threshold(image, **settings | frame.chosen, thresholds=frame.thresholds)
    np.testing.assert_array_equal(repeated.labels, result.labels)


def test_quality_predicts_dice():
    disc = make_disc(SHAPE, 60)
    cases = [render_uneven_objects(0), (render_blurred(100 + 100 * disc, 1, 10), disc)]
    for image, truth in cases:
        result = gmm.threshold(image)
        assert result.frames[0].quality == pytest.approx(
            compute_dice(result.labels, truth), abs=0.1
        )


def test_quality_describes_manual_threshold():
    image = render_discs(np.random.default_rng(0))
    assert gmm.threshold(image, thresholds=800).frames[0].quality < 0.6
    assert gmm.threshold(image, thresholds=900).frames[0].quality > 0.85


def test_targets_is_refused_with_published():
    with pytest.raises(gmm.InputError, match="published"):
        gmm.threshold(render_discs(np.random.default_rng(0)), published=True, targets="rare")
