"""Scribbles as evidence, their local correction, and what they teach other images."""

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from phantoms import compute_dice, make_disc, make_grains, render_blurred, render_classes
from scipy import ndimage as ndi
from skimage.graph import MCP_Geometric

import napari_gmm as gmm
from napari_gmm._core.interaction.geodesic import GridGraph
from napari_gmm._execution import block_grid

SHAPE = (160, 200)
DISCS = [make_disc(SHAPE, 14, (40, x)) for x in (30, 75, 120, 165)]
BRIGHT = np.any(DISCS, 0)
DIM = np.any([make_disc(SHAPE, 14, (115, x)) for x in (40, 100, 160)], 0)


def render_discs(seed=0):
    return render_blurred(100 + 400 * BRIGHT + 70 * DIM, 1, 6, seed, blur=1)


def draw_scribbles(background=(), objects=()):
    """Return horizontal strokes that are centered on the given points."""
    scribbles = np.zeros(SHAPE, np.uint8)
    for value, points in enumerate((background, objects), 1):
        for y, x in points:
            scribbles[y - 1 : y + 2, x - 8 : x + 9] = value
    return scribbles


IMAGE = render_discs()
# One dim disc stays unmarked. Whichever intent the default follows, the other is a correction.
INTENTS = [
    (draw_scribbles([(78, 100)], [(40, 30), (115, 40), (115, 100)]), BRIGHT | DIM),
    (draw_scribbles([(78, 100), (115, 40), (115, 100)], [(40, 30)]), BRIGHT),
]


def test_correct_strokes_leave_correct_labels_unchanged(method):
    image = render_blurred(100 + 400 * BRIGHT, 1, 20)
    scribbles = draw_scribbles([(100, 50), (140, 150)], [(40, 30)])
    np.testing.assert_array_equal(method(image, scribbles=scribbles).labels, method(image).labels)


@pytest.mark.parametrize(("scribbles", "expected"), INTENTS)
def test_strokes_on_dim_objects_extend_to_unmarked_ones(scribbles, expected):
    assert compute_dice(gmm.local_gmm(IMAGE, scribbles=scribbles).labels, expected) > 0.95


def test_background_stroke_removes_only_marked_object(method):
    image = render_blurred(100 + 400 * BRIGHT, 1, 20)
    scribbles = draw_scribbles([(40, 75), (120, 100)], [(40, 30)])
    labels = method(image, scribbles=scribbles).labels
    assert compute_dice(labels, BRIGHT & ~DISCS[1]) > 0.95


def test_strokes_separate_textures_of_equal_brightness():
    truth = make_disc(SHAPE, 45, (80, 100))
    image = 100 + np.random.default_rng(0).normal(size=SHAPE) * np.where(truth, 25, 4)
    scribbles = draw_scribbles([(15, 30), (145, 170)], [(80, 100), (55, 95), (105, 105)])
    assert compute_dice(gmm.local_gmm(image, scribbles=scribbles).labels, truth) > 0.85


@pytest.mark.parametrize("background", ["dark", "bright"])
def test_lower_value_marks_background_at_either_polarity(method, background):
    image = render_blurred(600 - 400 * BRIGHT, 1, 20).astype(np.uint16)
    movie = np.stack([image, image[::-1]])
    scribbles = np.stack([3 * draw_scribbles([(100, 50)], [(40, 30)]), np.zeros(SHAPE, np.uint8)])
    result = method(movie, axes="TYX", background=background, scribbles=scribbles)
    assert compute_dice(result.labels, np.stack([BRIGHT, BRIGHT[::-1]])) > 0.95
    assert result.frames[0].means[0] > result.frames[0].means[1]
    for segment in (result.model.apply, result.model.adapt_to_image):
        assert compute_dice(segment(image[:, ::-1]).labels, BRIGHT[:, ::-1]) > 0.95


def test_local_correction_does_not_depend_on_tiling(monkeypatch):
    scribbles = draw_scribbles([(40, 75), (78, 100)], [(40, 30), (115, 40)])
    whole = gmm.local_gmm(IMAGE, scribbles=scribbles)
    assert whole.fit().correction is not None
    monkeypatch.setattr(block_grid, "MAX_BLOCK_VALUES", 2**13)
    tiled = gmm.local_gmm(da.from_array(IMAGE, 64), scribbles=scribbles)
    assert len(tiled.blocks) > 1
    np.testing.assert_array_equal(tiled.labels, whole.labels)


def test_saved_model_keeps_local_correction_on_its_own_image_only():
    image = render_blurred(100 + 400 * BRIGHT, 1, 20)
    result = gmm.local_gmm(image, scribbles=draw_scribbles([(40, 75), (120, 100)], [(40, 30)]))
    model = gmm.Model.from_json(result.model.to_json())
    assert compute_dice(model.apply(image).labels, result.labels > 0) > 0.99
    other = render_blurred(100 + 400 * BRIGHT, 1, 20, seed=1)
    assert compute_dice(model.apply(other).labels, BRIGHT) > 0.95


@pytest.mark.parametrize(("scribbles", "expected"), INTENTS)
def test_adapted_model_follows_exposure_and_keeps_intent(scribbles, expected):
    model = gmm.Model.from_json(gmm.local_gmm(IMAGE, scribbles=scribbles).model.to_json())
    other = 0.2 * render_discs(1)[::-1] + 300
    adapted = model.adapt_to_image(other)
    assert compute_dice(adapted.labels, expected[::-1]) > 0.93
    np.testing.assert_array_equal(gmm.segment(other, adapted.settings).labels, adapted.labels)


def test_adapted_model_keeps_relative_settings_and_drops_thresholds(method):
    model = method(IMAGE, thresholds=300, boundary_offset=0.5).model
    expected = method(IMAGE / 10, boundary_offset=0.5).labels
    np.testing.assert_array_equal(model.adapt_to_image(IMAGE / 10).labels, expected)


def test_strokes_on_errors_do_not_move_three_classes():
    truth = make_grains((96, 96), 3, 20)
    image = render_classes(truth)
    default = gmm.local_gmm(image, classes=3).labels
    is_interior = ndi.minimum_filter(truth, 7) == ndi.maximum_filter(truth, 7)
    is_marked = (default != truth) | (is_interior & (np.arange(96) % 32 == 0))
    labels = gmm.local_gmm(image, classes=3, scribbles=(truth + 1) * is_marked).labels
    assert (labels == truth).mean() >= (default == truth).mean()


@settings(max_examples=15)
@given(st.tuples(st.integers(1, 3), st.integers(2, 9), st.integers(2, 9)), st.integers(0, 99))
def test_geodesic_distance_of_uniform_costs_is_chamfer_distance(shape, seed):
    point = tuple(np.random.default_rng(seed).integers(shape))
    graph = GridGraph(shape)
    distances = graph.compute_distances(graph.lengths, [np.ravel_multi_index(point, shape)])[0]
    offsets = [step for step in np.ndindex(3, 3, 3) if 1 in step and step != (1, 1, 1)]
    solver = MCP_Geometric(np.ones(shape), offsets=np.subtract(offsets, 1))
    np.testing.assert_allclose(distances.reshape(shape), solver.find_costs([point])[0], rtol=1e-5)


def test_background_stroke_on_margin_makes_it_a_class():
    bands = np.indices((64, 80))[1] * 3 // 80
    scribbles = np.zeros(bands.shape, np.uint8)
    for column, value in ((12, 1), (40, 2), (68, 2)):
        scribbles[make_disc(bands.shape, 4.5, (30, column))] = value
    labels = gmm.local_gmm(render_classes(bands), bias=False, scribbles=scribbles).labels
    assert compute_dice(labels, bands > 0) > 0.97
