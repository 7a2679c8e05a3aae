"""Rendering of histograms and label outlines."""

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from napari_gmm._core.histogram import Histogram
from napari_gmm._rendering.histogram import draw_histogram
from napari_gmm._rendering.outline import draw_outlines, read_middle_plane
from napari_gmm._rendering.palette import CLASS_COLORS, TEXT_COLOR, get_label_color
from napari_gmm._settings import MAX_CLASSES


def make_bimodal_histogram(low=0.0, span=100.0):
    """Return a histogram with modes at 25% and 75% of the axis, and a threshold at 40%."""
    positions = (np.arange(200) + 0.5) / 200
    curves = np.exp(-(((positions - [[0.25], [0.75]]) / 0.05) ** 2))
    edges = np.linspace(low, low + span, 201)
    threshold = np.array([low + 0.4 * span])
    return Histogram(edges, 900 * curves[0], curves.sum(0), curves, threshold, "edge pixels")


def find_color_positions(rgb_image, color):
    """Return the axis positions, from 0 to 1, of the `color` pixels in the middle rows."""
    return (np.nonzero((rgb_image[100:300] == color).all(-1))[1] - 18) / (560 - 36)


@pytest.mark.parametrize(("low", "span"), [(0, 100), (-3e-6, 1e-6), (1e9, 50), (-1e30, 3e30)])
def test_curves_and_threshold_are_drawn_at_correct_intensities(low, span):
    rgb_image = draw_histogram(make_bimodal_histogram(low, span), labels=[2, 1])
    assert find_color_positions(rgb_image, get_label_color(2)).mean() == pytest.approx(
        0.25, abs=0.01
    )
    assert find_color_positions(rgb_image, get_label_color(1)).mean() == pytest.approx(
        0.75, abs=0.01
    )
    assert find_color_positions(rgb_image, tuple(bytes.fromhex(TEXT_COLOR[1:]))) == pytest.approx(
        0.4, abs=0.01
    )


def test_empty_histogram_renders_at_requested_size():
    zeros = np.zeros(1)
    empty = Histogram(np.array([0.0, 1]), zeros, zeros, np.zeros((0, 1)), zeros[:0], "edge pixels")
    rgb_image = draw_histogram(empty, [], (320, 240))
    assert (rgb_image.shape, rgb_image.dtype) == ((240, 320, 3), np.uint8)


def test_class_colors_are_unique():
    assert len(set(CLASS_COLORS)) == MAX_CLASSES + 1


def test_outline_is_inner_boundary_of_object():
    labels = np.zeros((40, 80), np.uint8)
    labels[10:30, 20:40] = 3
    image = np.where(labels, 5.0, np.nan)
    outline = (draw_outlines(image, labels, size=160) == get_label_color(3)).all(-1)
    expected = np.zeros((80, 160), bool)
    expected[20:60, 40:80] = True
    expected[21:59, 41:79] = False
    assert np.array_equal(outline, expected)


def test_middle_plane_respects_axis_order():
    image = np.random.default_rng(0).random((9, 2, 8, 5, 3))
    plane, labels = read_middle_plane(da.from_array(image), image[:, 0], "XCYZT", size=4)
    assert np.allclose(plane, image[::2, :, ::2, 2, 1].mean(1).T)
    assert np.array_equal(labels, image[::2, 0, ::2, 2, 1].T)


@st.composite
def generate_histograms(draw):
    bin_count = draw(st.integers(1, 6))
    class_count = draw(st.integers(0, 3))

    def draw_floats(*shape):
        return draw(arrays(float, shape, elements=st.floats()))

    return Histogram(
        np.sort(draw_floats(bin_count + 1)),
        draw_floats(bin_count),
        draw_floats(bin_count),
        draw_floats(class_count, bin_count),
        draw_floats(max(class_count - 1, 0)),
        "edge pixels",
    )


@given(generate_histograms())
def test_degenerate_histograms_render_without_error(histogram):
    rgb_image = draw_histogram(histogram, range(len(histogram.components)), (200, 150))
    assert rgb_image.shape == (150, 200, 3)


@given(
    arrays(st.sampled_from([bool, np.int64, np.float16, np.float32, float]), (3, 4)),
    arrays(st.sampled_from([np.uint8, np.int32, np.uint32]), (3, 4)),
)
def test_outlines_render_for_any_pixel_values_and_labels(image, labels):
    assert draw_outlines(image, labels, size=8).shape == (6, 8, 3)
