"""The edge-based threshold on phantoms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from phantoms import compute_dice, make_blobs, make_disc, render_blurred
from scipy import ndimage as ndi

import napari_gmm as gmm
from napari_gmm._core.threshold.edge_pixels import compute_edge_halo, compute_edge_mask
from napari_gmm._core.tile import FrameGeometry, Tile

SHAPE = (200, 240)
Y, X = np.indices(SHAPE)
VIGNETTE = np.exp(-((Y - 90) ** 2 + (X - 100) ** 2) / 9000)


def make_target(shape, radius, spacing=1):
    """Return an off-center disc or ball."""
    return make_disc(shape, radius, 0.43 * np.array(shape), spacing)


def render_image(truth, noise=10.0, blur=0.6):
    """Return a float32 image with a background of 100 and a foreground of 200."""
    return render_blurred(100 + 100 * truth, 1, noise, blur=blur).astype(np.float32)


def compute_threshold_dice(image, truth, **settings):
    return compute_dice(gmm.threshold(image, **settings).labels, truth)


DISC = make_target(SHAPE, 30)


@pytest.mark.parametrize(
    ("truth", "noise", "blur", "min_dice"),
    [
        pytest.param(DISC, 70, 0.6, 0.96, id="heavy noise"),
        pytest.param(DISC, 15, 6, 0.93, id="soft edge"),
        pytest.param(~DISC, 10, 0.6, 0.99, id="mostly object"),
        pytest.param(make_target((512, 512), 5), 30, 0.6, 0.9, id="small target"),
        pytest.param(
            make_target((2048, 2048), 5), 30, 0.6, 0.9, id="small target in a large frame"
        ),
        pytest.param(make_blobs(SHAPE, 30, 0.5, seed=1), 25, 0.6, 0.99, id="large objects"),
        pytest.param(make_blobs(SHAPE, 1.5, 0.5, seed=1), 10, 0.4, 0.97, id="fine pattern"),
        pytest.param((X % 40 == 7) | (Y == X), 4, 0, 0.98, id="thin lines"),
        pytest.param(make_target((10, 10), 3), 5, 0, 1, id="tiny frame"),
        pytest.param(X[:1] > 80, 5, 0, 1, id="one row"),
        pytest.param(X[:2] > 80, 5, 0, 1, id="two rows"),
    ],
)
def test_2d_phantoms_reach_min_dice(truth, noise, blur, min_dice):
    assert compute_threshold_dice(render_image(truth, noise, blur), truth) >= min_dice


@pytest.mark.parametrize(
    ("shape", "spacing"),
    [((40, 60, 60), (1, 1, 1)), ((20, 80, 80), (3, 1, 1)), ((3, 90, 90), (1, 1, 1))],
)
def test_3d_phantoms_reach_min_dice(shape, spacing):
    truth = make_target(shape, 16, spacing)
    volume = render_image(truth, 25, 0)
    assert compute_threshold_dice(volume, truth, axes="ZYX", spacing=spacing) > 0.95


def test_dim_nuclei_are_detected_despite_bright_outliers():
    rng = np.random.default_rng(0)
    nuclei, nucleus_count = ndi.label(np.tile(make_target((40, 40), 11), (12, 12)))
    image = 50 + np.append(0, rng.uniform(60, 300, nucleus_count))[nuclei]
    image[35:40, 35:41] = 20_000
    image = rng.poisson(ndi.gaussian_filter(image, 1))
    assert compute_threshold_dice(image, nuclei > 0) > 0.9


@pytest.mark.parametrize("hot_slices", [np.s_[5, 5], np.s_[5, 5:10], np.s_[5:7, 5:8]])
def test_threshold_is_robust_to_hot_pixels(hot_slices):
    image = render_image(DISC)
    image[hot_slices] = 65535
    assert compute_threshold_dice(image, DISC) > 0.98


def test_small_target_is_detected_despite_zero_padding():
    truth = make_target((1500, 1500), 6)
    y, x = np.indices(truth.shape)
    image = (1000 + render_image(truth, 15)) * (abs(y - 750) + abs(x - 750) < 820)
    assert compute_threshold_dice(image, truth) > 0.9


def test_targets_rare_selects_small_target_over_clutter():
    target = make_target(SHAPE, 5)
    clutter = make_blobs(SHAPE, 4, 0.3, seed=1) & ~make_target(SHAPE, 15)
    image = render_image(clutter, 2, 1.5) + 300 * target
    assert compute_threshold_dice(image, clutter | target, targets="common") > 0.9
    assert compute_threshold_dice(image, target, targets="rare") > 0.9


def test_low_count_poisson_image_is_segmented():
    image = np.random.default_rng(0).poisson(0.3 + 3 * DISC)
    assert compute_threshold_dice(image, DISC) > 0.93


@pytest.mark.parametrize(
    "generate_noise",
    [
        lambda rng: rng.normal(size=SHAPE),
        lambda rng: rng.normal(size=(1, 3000)),
        lambda rng: rng.lognormal(size=SHAPE),
        lambda rng: rng.poisson(0.3, SHAPE),
        lambda rng: rng.poisson(10 + 1000 * VIGNETTE),
        lambda rng: (0.2 + VIGNETTE) * rng.normal(100, 10, SHAPE),
        lambda rng: ndi.gaussian_filter(rng.normal(size=SHAPE), 1.5),
        lambda rng: rng.normal(size=SHAPE) + rng.normal(size=(len(Y), 1)),
    ],
    ids=["white", "row", "skewed", "poisson", "vignette", "gain", "smoothed", "banded"],
)
def test_pure_noise_has_one_class_status(generate_noise):
    for seed in range(4):
        result = gmm.threshold(generate_noise(np.random.default_rng(seed)))
        assert result.frames[0].status == "one class"
        assert not result.labels.any()


def test_remove_background_corrects_vignetting():
    truth = make_blobs(SHAPE, 5, 0.25, seed=1)
    image = render_image(truth, 5) * (0.3 + VIGNETTE)
    uncorrected = gmm.threshold(image, remove_background=False)
    corrected = gmm.threshold(image, remove_background=True)
    assert compute_dice(uncorrected.labels, truth) < 0.9
    assert compute_dice(corrected.labels, truth) > 0.97
    assert corrected.frames[0].quality > uncorrected.frames[0].quality


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize("noise", [0, 3, 12])
def test_labels_are_invariant_to_scale_offset_and_inversion(noise, published):
    image = np.round(render_image(make_blobs(SHAPE, 6, 0.3, seed=1), noise, 1)).astype(np.uint8)
    expected = gmm.threshold(image, published=published).labels
    assert expected.any()
    for transformed in (
        image * np.uint16(257),
        image * 1e-6,
        image * 3.7 + 1e9,
        image.astype(int) - 900,
    ):
        np.testing.assert_array_equal(
            gmm.threshold(transformed, published=published).labels, expected
        )
    inverted = gmm.threshold(255 - image, background="bright", published=published)
    np.testing.assert_array_equal(inverted.labels, expected)


@pytest.mark.parametrize("noise", [5, 30, 90])
def test_chosen_settings_reproduce_thresholds(noise):
    image = render_image(DISC, noise)
    automatic = gmm.threshold(image)
    explicit = gmm.threshold(image, **automatic.frames[0].chosen)
    assert explicit.frames[0].thresholds == pytest.approx(automatic.frames[0].thresholds)


def test_edge_strength_excludes_weaker_edges():
    low_contrast = make_blobs(SHAPE, 5, 0.3, seed=1) & (X > 125)
    high_contrast = make_target(SHAPE, 10)
    image = render_image(low_contrast, 2) + 300 * high_contrast
    assert compute_threshold_dice(image, low_contrast | high_contrast, edge_strength=2) > 0.95
    assert compute_threshold_dice(image, high_contrast, edge_strength=18) > 0.9
    assert gmm.threshold(image, edge_strength=1000).frames[0].status == "one class"


def test_published_mode_thresholds_raw_pixels_at_density_intersection():
    image = render_image(DISC, 8, 0)
    result = gmm.threshold(image, published=True)
    fit = result.fit(0)
    np.testing.assert_array_equal(result.labels, image > fit.thresholds[0])
    assert compute_dice(result.labels, DISC) > 0.99
    variances = fit.covariances.ravel()
    scores = (fit.thresholds - fit.means.ravel()) ** 2 / variances + np.log(variances)
    assert np.diff(scores - 2 * np.log(fit.weights)) == pytest.approx(0, abs=0.2)


def test_shared_fit_detects_target_in_single_frame():
    truth = np.zeros((12, *SHAPE), bool)
    truth[7] = make_target(SHAPE, 9)
    time_series = render_image(truth, 20, 0)
    assert compute_threshold_dice(time_series, truth, axes="TYX", time="shared") > 0.9


def test_edge_pixels_are_balanced_across_boundary():
    edge_mask = np.asarray(gmm.threshold(render_image(DISC)).edges) > 0
    boundary_band = ndi.binary_dilation(DISC, iterations=4)
    boundary_band &= ~ndi.binary_erosion(DISC, iterations=4)
    assert edge_mask[boundary_band].sum() > 0.9 * edge_mask.sum() > 250
    assert DISC[edge_mask].mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("scale", [0.0, 1.75, 4.0])
def test_edge_mask_is_invariant_to_tiling(scale):
    image = render_image(make_blobs(SHAPE, 10, 0.5, seed=1), 5, 4)
    result = gmm.threshold(image, edge_scale=scale, published=not scale)
    tile = Tile.from_frame(image[None, None])
    geometry = FrameGeometry.from_shape((1, *image.shape))
    expected = compute_edge_mask(tile, geometry, result.fit(0), result.settings)
    assert expected.any()
    for core in tile.box.split_by_shape((1, 70, 90)):
        subtile = tile.get_subtile(core, compute_edge_halo(geometry, result.settings))
        actual = compute_edge_mask(subtile, geometry, result.fit(0), result.settings)
        np.testing.assert_array_equal(actual, expected[core.get_slices(tile.box)])


@given(
    arrays(
        float, array_shapes(min_dims=2, max_dims=3, max_side=12), elements=st.floats(-1e30, 1e30)
    ),
    st.booleans(),
)
def test_any_finite_array_gives_valid_result(image, published):
    result = gmm.threshold(image, axes="ZYX"[-image.ndim :], published=published)
    assert set(np.unique(result.labels)) <= {0, 1}
    assert result.edges.shape == image.shape
    assert result.histogram.counts.sum() <= image.size
