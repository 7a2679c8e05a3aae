"""Time series: bleaching, blank frames, gain changes and temporal outliers."""

import numpy as np
import pytest
from phantoms import (
    compute_dice,
    count_chunk_reads,
    make_disc,
    make_ellipsoid,
    render_movie,
    render_uint16,
)

import napari_gmm as gmm
from napari_gmm._core import temporal_smoothing
from napari_gmm._core.frame_fit import FrameFit

DISC = make_ellipsoid((64, 64))
BLANK = np.zeros_like(DISC)


def render_time_series(truths, gains=1.0):
    return render_uint16(np.array(truths)) * np.reshape(gains, (-1, 1, 1))


@pytest.mark.parametrize("time", [None, "independent", "smooth"])
def test_object_area_is_stable_under_bleaching(run, time):
    result = run(render_time_series([DISC] * 12, np.geomspace(1, 1 / 3, 12)), axes="TYX", time=time)
    np.testing.assert_allclose([frame.sizes[1] for frame in result.frames], DISC.sum(), rtol=0.02)
    assert result.odd_frames == []


@pytest.mark.parametrize("time", [None, "independent", "shared", "smooth"])
def test_blank_frame_is_flagged_without_affecting_neighbors(method, time):
    result = method(render_time_series([DISC] * 3 + [BLANK] + [DISC] * 3), axes="TYX", time=time)
    assert not result.labels[3].any()
    assert [(frame.index, frame.status) for frame in result.odd_frames] == [((3,), "one class")]
    assert min(compute_dice(result.labels[t], DISC) for t in (2, 4)) > 0.98


def test_shared_time_produces_single_fit(method):
    result = method(render_movie(20), axes="TYX", time="shared")
    assert len({frame.thresholds for frame in result.frames}) == len(result.model.fits) == 1


def test_shared_time_detects_objects_in_single_frame(method):
    truths = [BLANK] * 40
    truths[1] = DISC
    labels = method(render_time_series(truths), axes="TYX", time="shared").labels
    assert compute_dice(labels, np.array(truths)) > 0.97


def test_scribbles_on_single_frame_constrain_shared_fit():
    core = make_ellipsoid(DISC.shape, 0.2)
    movie = render_time_series([DISC] * 40) + 1500 * core
    scribbles = np.zeros(movie.shape, np.uint8)
    scribbles[1, 2, :20] = 1
    scribbles[1, 32, 15:18] = 1
    scribbles[1, 32, 28:36] = 2
    labels = gmm.local_gmm(movie, axes="TYX", time="shared", scribbles=scribbles).labels
    unconstrained = gmm.local_gmm(movie, axes="TYX", time="shared").labels
    assert compute_dice(labels[30], core) > 0.9 > compute_dice(unconstrained[30], core)


@pytest.mark.parametrize("time", [None, "shared", "smooth"])
def test_unrelated_images_are_fitted_independently(method, time):
    first = render_time_series([DISC] * 4)
    second = render_time_series([DISC] * 4, 30)
    combined = method(np.stack([first, second], axis=1), axes="TIYX", time=time)
    np.testing.assert_array_equal(
        combined.labels[:, 1], method(second, axes="TYX", time=time).labels
    )
    assert (
        compute_dice(method(np.stack([first[0], second[0]]), axes="IYX", time=time).labels[0], DISC)
        > 0.98
    )


@pytest.mark.parametrize("time", [None, "smooth"])
@pytest.mark.parametrize("gains", [[1] * 4 + [2.5] + [1] * 4, [1] * 4 + [0.4] * 5])
def test_fits_track_gain_impulse_and_step(method, gains, time):
    result = method(render_time_series([DISC] * 9, gains), axes="TYX", time=time)
    assert min(compute_dice(labels, DISC) for labels in result.labels) > 0.98


def test_class_label_is_stable_when_other_class_is_absent():
    core = make_ellipsoid(DISC.shape, 0.2)
    ring = make_ellipsoid(DISC.shape, 0.36)
    truths = np.array([ring * 1 + core] * 7)
    truths[3] = 2 * core
    movie = np.random.default_rng(0).normal(1000 + 1000 * truths, 60)
    result = gmm.local_gmm(movie, axes="TYX", classes=3, time="smooth")
    assert (result.labels[3][make_ellipsoid(DISC.shape, 0.17)] == 2).all()
    assert not result.labels[3][~make_ellipsoid(DISC.shape, 0.23)].any()


def test_temporal_outliers_report_size_or_brightness_change(method):
    truths = [DISC] * 14
    gains = np.ones(14)
    truths[4] = make_ellipsoid(DISC.shape, 0.12)
    gains[9] = 1.8
    reasons = {
        record.index[0]: record.odd
        for record in method(render_time_series(truths, gains), axes="TYX").odd_frames
    }
    assert list(reasons) == [4, 9]
    assert "sizes" in reasons[4]
    assert "brightness" in reasons[9]


def test_frames_share_choices_by_default():
    truths = np.array([DISC] * 6)
    is_shaded = np.array([1, 1, 1, 1, 0, 0])[:, None, None]
    gains = 1 + is_shaded * np.linspace(-0.4, 0.4, DISC.shape[1])
    noise = [[[20]]] * 4 + [[[500]]] * 2
    movie = np.random.default_rng(0).normal((1000.0 + 1000 * truths) * gains, noise)

    def count_choices(name, axes, **options):
        frames = gmm.local_gmm(movie, axes=axes, **options).frames
        return len({frame.chosen.get(name) for frame in frames})

    assert count_choices("window", "TYX") == 1
    assert count_choices("window", "TYX", time="independent") == count_choices("window", "IYX") > 1
    assert count_choices("blur", "TYX") > 1


def test_objects_outside_reference_frames_are_found_by_default(method):
    truths = [BLANK] * 12
    truths[1] = DISC
    labels = method(render_time_series(truths), axes="TYX").labels
    assert compute_dice(labels, np.array(truths)) > 0.97


def test_moving_mask_is_not_read_ahead_by_default():
    truths = np.array([make_disc((64, 160), 10, (32, 30 + 10 * t)) for t in range(11)])
    masks = np.array([make_disc((64, 160), 25, (32, 30 + 10 * t)) for t in range(11)])
    lazy_masks, reads = count_chunk_reads(masks, (1, -1, -1))
    movie = render_uint16(truths) * np.linspace(0.7, 1.3, 160)
    result = gmm.prepare(movie, gmm.LocalGmmSettings(axes="TYX"), mask=lazy_masks)
    assert compute_dice(result.preview(9)["labels"], truths[9]) > 0.95
    assert len(reads) == 6


@pytest.mark.parametrize(
    ("radii", "expected"),
    [
        ([0.2] * 6 + [0.25] * 6, [6]),
        ([0.3, 0.2], [1]),
        ([0.2, 0.3, 0.2], [1]),
        ([0.15, 0.2, 0.26], [1, 2]),
        ([0.2] * 6 + [0.23] * 6, []),
    ],
)
def test_foreground_jump_is_flagged(radii, expected):
    movie = render_time_series([make_ellipsoid(DISC.shape, radius) for radius in radii])
    assert [frame.index[0] for frame in gmm.threshold(movie, axes="TYX").odd_frames] == expected
    assert gmm.threshold(movie, axes="IYX").odd_frames == []


def smooth_synthetic_fits(dark_means, bright_means, thresholds):
    shared_parameters = {"covariances": [[[25]], [[25]]], "weights": [0.8, 0.2]}
    fits = [
        FrameFit(
            status="ok",
            means=[[dark_mean], [bright_mean]],
            thresholds=[threshold],
            **shared_parameters,
        )
        for dark_mean, bright_mean, threshold in zip(
            dark_means, bright_means, thresholds, strict=True
        )
    ]
    windows = [
        {index - center: fit for index, fit in enumerate(fits) if abs(index - center) <= 3}
        for center in range(40)
    ]
    return [
        temporal_smoothing.smooth_fit_over_time(window, fits[0], gmm.ThresholdSettings())
        for window in windows
    ]


def test_smoothing_preserves_constant_thresholds_under_mean_jitter():
    jitter = np.random.default_rng(0).uniform(0.8, 1.2, 40)
    fits = smooth_synthetic_fits(100 * jitter, 200 * jitter, np.full(40, 150))
    np.testing.assert_allclose([fit.thresholds[0] for fit in fits], 150)


def test_smoothed_thresholds_track_common_intensity_offset():
    offset = np.random.default_rng(0).uniform(-9, 9, 40)
    fits = smooth_synthetic_fits(100 + offset, 200 + offset, 150 + offset)
    np.testing.assert_allclose([fit.thresholds[0] for fit in fits], 150 + offset)


def test_smoothing_removes_threshold_noise_without_lag():
    gains = np.geomspace(1, 1 / 3, 40)
    thresholds = (150 + np.random.default_rng(0).normal(0, 4, 40)) * gains
    thresholds[20] = 195 * gains[20]
    fits = smooth_synthetic_fits(100 * gains, 200 * gains, thresholds)
    errors = np.array([fit.thresholds[0] for fit in fits]) / gains - 150
    assert abs(errors.mean()) < 0.5
    assert abs(errors[20]) < 4
    assert np.diff(errors).std() < 2
    np.testing.assert_allclose([fit.means[1, 0] for fit in fits], 200 * gains, rtol=0.005)
