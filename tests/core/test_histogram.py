"""The intensity histogram of a result."""

import numpy as np
import pytest
from phantoms import make_disc, render_float

import napari_gmm as gmm

IMAGE = render_float(make_disc((300, 300), 50, (140, 160)), dark=80, bright=170, noise=8).round()


def test_counts_match_image_and_components_match_sample(method):
    histogram = method(IMAGE).histogram
    expected_counts = np.histogram(IMAGE, histogram.bin_edges)[0]
    assert np.abs(histogram.counts.cumsum() - expected_counts.cumsum()).max() < 0.02 * IMAGE.size
    cumulative_errors = histogram.components.sum(0).cumsum() - histogram.sampled.cumsum()
    assert np.abs(cumulative_errors).max() < 0.15 * histogram.sampled.sum()
    assert histogram.centres[histogram.components.argmax(1)] == pytest.approx([80, 170], abs=4)


def test_edge_pixel_histogram_has_two_equal_modes():
    histogram = gmm.threshold(IMAGE).histogram
    counts_above_threshold = histogram.sampled[histogram.centres > histogram.thresholds[0]]
    assert histogram.sampled_name == "edge pixels"
    assert counts_above_threshold.sum() / histogram.sampled.sum() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("level_spacing", [1, 257])
def test_bins_span_equal_gray_level_counts(level_spacing):
    histogram = gmm.threshold((IMAGE * level_spacing).astype(np.uint16)).histogram
    np.testing.assert_allclose(np.diff(histogram.bin_edges), level_spacing)
    np.testing.assert_allclose(histogram.centres % level_spacing, 0)


def test_outlier_does_not_extend_bin_range(method):
    image = IMAGE[100:220, 100:220].copy()
    image[3, 3] = 65535
    histogram = method(image).histogram
    assert histogram.bin_edges[-1] < 300
    assert histogram.counts.sum() == image.size


def test_masked_pixels_are_not_counted(method):
    y, x = np.indices(IMAGE.shape)
    mask = x < y + 40
    assert method(IMAGE, mask=mask).histogram.counts.sum() == pytest.approx(mask.sum(), rel=0.02)


def test_constant_frame_fills_one_bin_and_excluded_frame_none(method):
    movie = np.stack([IMAGE, np.full_like(IMAGE, 0.25), IMAGE * np.nan])
    _, constant, excluded = method(movie, axes="TYX").histogram
    assert constant.centres[constant.counts > 0] == pytest.approx([0.25], abs=0.01)
    assert excluded.counts.sum() == len(excluded.components) == 0
