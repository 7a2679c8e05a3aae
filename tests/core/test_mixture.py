"""The local GMM with three or more classes, on phantoms with exact truth."""

from dataclasses import replace

import numpy as np
import pytest
from phantoms import (
    compute_dice,
    make_bias_field,
    make_blobs,
    make_disc,
    make_grains,
    make_texture,
    render_blurred,
)
from scipy import ndimage as ndi

import napari_gmm as gmm
from napari_gmm._core.inference.apply import compute_apply_halo
from napari_gmm._core.mixture.class_count import select_class_count
from napari_gmm._core.normalization import estimate_normalization
from napari_gmm._core.pipeline import apply_fit, fit_frames, sample_tile
from napari_gmm._core.tile import FrameGeometry, Tile

SHAPE = (200, 240)


def sample_image(image, settings):
    tile = Tile.from_frame(image[None, None])
    geometry = FrameGeometry.from_shape((1, *image.shape))
    return tile, sample_tile(tile, geometry, settings)


def compute_mean_dice(labels, truth):
    return np.mean([compute_dice(labels == label, truth == label) for label in np.unique(truth)])


def render_phases(class_count, amplitude=0.3, seed=0):
    truth = make_grains(SHAPE, class_count, 22, seed)
    gap = 1800 / (class_count - 1)
    bias_field = make_bias_field(SHAPE, amplitude, seed)
    return render_blurred(1200 + gap * truth, bias_field, gap / 4, seed), truth


def render_interlocked_phases():
    """Return a dark and a bright phase with a long boundary, and 2% of a middle phase."""
    truth = np.where(make_blobs(SHAPE, 7, 0.02, 9), 1, 2 * make_blobs(SHAPE, 4, 0.5))
    return render_blurred(np.array([50, 125, 200])[truth], 1, 5, blur=1), truth


@pytest.fixture(scope="module")
def shaded_phases():
    image, truth = render_phases(3)
    return image, truth, gmm.local_gmm(image, classes=3)


def test_multiplicative_field_divides_image(shaded_phases):
    image, _, result = shaded_phases
    np.testing.assert_allclose(result.corrected, image / result.bias, rtol=1e-4, atol=0.01)
    assert result.bias.mean() == pytest.approx(1, abs=0.005)


def test_energy_is_non_increasing(shaded_phases):
    energy = shaded_phases[2].frames[0].energy
    assert len(energy) > 1
    assert (np.diff(energy) <= 0).all()


def test_memberships_and_quality_are_calibrated(shaded_phases):
    _, truth, result = shaded_phases
    implied_error = 1 - result.memberships.max(0).mean()
    assert 0.5 < implied_error / np.mean(result.labels != truth) < 2
    dice = compute_mean_dice(result.labels, truth)
    assert result.frames[0].quality == pytest.approx(dice, abs=0.03)


def test_labels_are_stable_under_mirroring_and_cropping(shaded_phases):
    image, _, result = shaded_phases
    view = np.s_[3:, :0:-1]
    assert np.mean(gmm.local_gmm(image[view], classes=3).labels == result.labels[view]) > 0.99


@pytest.mark.parametrize("image", [render_phases(4)[0], render_interlocked_phases()[0]])
def test_chosen_settings_and_thresholds_reproduce_labels(image):
    automatic = gmm.local_gmm(image, classes=4)
    frame = automatic.frames[0]
    explicit = gmm.local_gmm(image, classes=4, **frame.chosen)
    np.testing.assert_array_equal(explicit.labels, automatic.labels)
    assert explicit.frames[0].thresholds == frame.thresholds


@pytest.mark.parametrize("offset", [-1500, 4000])
def test_field_is_recovered_under_intensity_offset(shaded_phases, offset):
    image, truth, _ = shaded_phases
    assert compute_mean_dice(gmm.local_gmm(image + offset, classes=3).labels, truth) > 0.97


def test_partial_volume_layer_is_not_a_phase():
    image, truth = render_interlocked_phases()
    labels = gmm.local_gmm(image, classes=3).labels
    assert 0.015 < np.mean(labels == 1) < 0.025
    assert compute_dice(labels == 1, truth == 1) > 0.8
    assert np.mean(gmm.local_gmm(image, classes=3, rims=False).labels == 1) > 0.1


def test_speckled_phase_is_fitted_instead_of_splitting_uneven_grains():
    masks = [
        make_blobs(SHAPE, 4, 0.11),
        make_blobs(SHAPE, 8, 0.03, 20),
        make_blobs(SHAPE, 7, 0.08, 9),
    ]
    truth = np.select(masks, [0, 3, 1], 2)
    variation = (truth == 2) * 8 * make_texture(SHAPE, 9, 3)
    speckle = (truth == 1) * 20 * make_texture(SHAPE, 1, 4)
    image = render_blurred(
        np.array([40, 85, 125, 240])[truth] + variation + speckle, 1, 8, blur=0.9
    )
    assert compute_mean_dice(gmm.local_gmm(image, classes=4).labels, truth) > 0.87


def test_field_ignores_layout_of_tissues_and_bright_vessels():
    shape = (56, 64, 56)
    mask = make_disc(shape, 27)
    depth = ndi.distance_transform_edt(mask) + 5 * make_texture(shape, 2.5)
    truth = np.digitize(depth, np.quantile(depth[mask], [0.17, 0.6]))
    is_vessel = make_blobs(shape, 1.2, 0.003, 3)
    image = render_blurred(np.array([40, 100, 140])[truth], 1, 5)
    image[is_vessel] = 560
    bias_field = 1 + 0.6 * np.exp(-np.square(np.indices(shape) - 29).sum(0) / 500)
    result = gmm.local_gmm(image * bias_field, axes="ZYX", classes=3, mask=mask)
    ratio = result.bias / bias_field
    assert ratio[mask].std() / ratio[mask].mean() < 0.04
    assert compute_mean_dice(result.labels[mask], truth[mask]) > 0.88


def test_noise_channel_does_not_lower_accuracy(shaded_phases):
    image, truth, result = shaded_phases
    channels = np.stack([image, np.random.default_rng(1).normal(2000, 3000, SHAPE)])
    labels = gmm.local_gmm(channels, axes="CYX", classes=3).labels
    assert compute_mean_dice(labels, truth) > compute_mean_dice(result.labels, truth) - 0.003


@pytest.mark.parametrize("shape", [(1, 300), (3, 3), (2, 40), (3, 5, 6)])
@pytest.mark.parametrize("channel_count", [1, 2])
def test_small_frames_get_ordered_classes(shape, channel_count):
    truth = (np.arange(np.prod(shape)) * 3 // np.prod(shape)).reshape(shape)
    image = np.random.default_rng(0).normal(100 + 100 * truth, 2, (channel_count, *shape))
    axes = "C" + "ZYX"[-len(shape) :]
    result = gmm.local_gmm(image, axes=axes, classes=3, bias=False, blur=0, smoothing=0)
    assert result.labels.flat[0] == 0
    assert result.labels.flat[-1] == result.labels.max() > 0
    assert np.isfinite(gmm.local_gmm(image, axes=axes, classes=16).memberships).all()


@pytest.mark.parametrize(
    ("image", "expected"),
    [(render_phases(count)[0], count) for count in (2, 3, 5)]
    + [(render_interlocked_phases()[0], 3)],
)
def test_class_count_is_selected(image, expected):
    settings = gmm.LocalGmmSettings()
    _, sample = sample_image(image, settings)
    assert select_class_count([sample], settings, estimate_normalization([sample.grid])) == expected


@pytest.mark.parametrize(("blur", "noise"), [(0, 8), (0.6, 4)])
def test_volume_fractions_of_cracks_match_subpixel_truth(blur, noise):
    y, x = np.indices((4 * SHAPE[0], 4 * SHAPE[1])) / 4
    cracks = sum(abs(x - 20 - 44 * i - 0.07 * y) < (i + 1) / 2 for i in range(5))
    truth = ndi.gaussian_filter(cracks.reshape(SHAPE[0], 4, SHAPE[1], 4).mean((1, 3)), blur)
    settings = gmm.LocalGmmSettings(background="bright")
    tile, sample = sample_image(np.random.default_rng(0).normal(200 - 130 * truth, noise), settings)
    fit = fit_frames([sample], settings)
    outputs = apply_fit(tile, sample.geometry, fit, settings, ["volume_fractions"])
    fractions = outputs["volume_fractions"][:, 0]
    np.testing.assert_allclose(fractions.sum(0), 1, atol=1e-6)
    assert fractions[1].sum() == pytest.approx(truth.sum(), rel=0.05)
    assert np.abs(fractions[1] - truth)[(truth > 0.05) & (truth < 0.95)].mean() < 0.1


def test_tiled_outputs_with_opening_and_unmixing_equal_whole_frame():
    image, truth = render_interlocked_phases()
    settings = gmm.LocalGmmSettings(classes=3)
    tile, sample = sample_image(image, settings)
    fit = fit_frames([sample], settings)
    assert fit.opening_radii
    mask = make_disc(SHAPE, 110)
    tile = replace(tile, mask=mask[None])
    names = ["labels", "memberships", "volume_fractions"]
    expected = apply_fit(tile, sample.geometry, fit, settings, names)
    fractions = expected["volume_fractions"][:, 0]
    np.testing.assert_allclose(fractions.sum(0), mask, atol=1e-6)
    np.testing.assert_allclose(fractions.sum((1, 2)), np.bincount(truth[mask]), rtol=0.15)
    halo = compute_apply_halo(sample.geometry, settings)
    for core in tile.box.split_by_shape((1, 70, 90)):
        actual = apply_fit(tile.get_subtile(core, halo), sample.geometry, fit, settings, names)
        for name in names:
            slices = core.get_trailing_slices(tile.box)
            np.testing.assert_array_equal(actual[name], expected[name][slices])
