"""Sensitivity, boundary offset, object diameter and alternatives."""

from itertools import combinations

import dask.array as da
import numpy as np
import pytest
from phantoms import (
    compute_dice,
    count_chunk_reads,
    make_disc,
    make_grains,
    render_blurred,
    render_classes,
)
from scipy import ndimage as ndi

import napari_gmm as gmm

SHAPE = (160, 200)
BRIGHT = np.any([make_disc(SHAPE, 14, (40, x)) for x in (30, 75, 120, 165)], 0)
DIM = np.any([make_disc(SHAPE, 14, (115, x)) for x in (50, 140)], 0)
IMAGE = render_blurred(100 + 400 * BRIGHT + 70 * DIM, 1, 6, blur=1.5)


@pytest.mark.parametrize("background", ["dark", "bright"])
def test_sensitivity_adds_dim_objects_at_any_exposure(method, background):
    image = IMAGE if background == "dark" else 1000 - IMAGE
    results = [method(image, background=background, sensitivity=step) for step in range(-3, 3)]
    dim_coverages = [result.labels[DIM].mean() for result in results]
    assert dim_coverages == sorted(dim_coverages)
    assert any(each.labels[BRIGHT].mean() > 0.5 and not each.labels[DIM].any() for each in results)
    complete = next(each for each in results if each.labels[DIM].mean() > 0.7)
    exposed = gmm.segment(3 * image + 50, complete.settings)
    assert compute_dice(exposed.labels, complete.labels) > 0.98


def test_chosen_settings_and_thresholds_reproduce_sensitivity():
    result = gmm.local_gmm(IMAGE, sensitivity=1.5)
    record = result.frames[0]
    again = gmm.local_gmm(IMAGE, thresholds=record.thresholds, **record.chosen)
    np.testing.assert_array_equal(again.labels, result.labels)


def test_boundary_offset_moves_outlines_and_keeps_objects(method):
    image = render_blurred(100 + 400 * BRIGHT + 330 * DIM, 1, 6, blur=1.5)
    masks = [method(image, boundary_offset=offset).labels > 0 for offset in (-1, -0.5, 0, 0.5, 1)]
    for inner, outer in combinations(masks, 2):
        assert inner.sum() < outer.sum()
        assert outer[inner].all()
        assert ndi.label(inner)[1] == ndi.label(outer)[1]


def test_sensitivity_applies_to_classes_that_differ_in_color():
    mixture = render_blurred(1.0 * BRIGHT + 0.3 * DIM, 1, 0.02)
    noise = np.random.default_rng(0).normal(0, 1, (*SHAPE, 3))
    image = 120 + mixture[..., None] * (70, -60, 0) + noise
    labels = [gmm.local_gmm(image, axes="YXS", sensitivity=step).labels for step in (-2, 2)]
    assert labels[0].sum() < labels[1].sum()


def test_changed_corrections_reuse_samples():
    array, reads = count_chunk_reads(IMAGE, (80, 100))
    result = gmm.local_gmm(array)
    result.fit()
    reads.clear()
    changes = {"sensitivity": 1, "boundary_offset": 0.5, "object_diameter": 28}
    changed = result.with_settings(result.settings.model_copy(update=changes))
    changed.fit()
    assert not reads
    np.testing.assert_array_equal(changed.labels, gmm.local_gmm(IMAGE, **changes).labels)


@pytest.mark.parametrize("pixel_size", [1, 0.2])
def test_object_diameter_selects_scale(pixel_size):
    shape = (256, 256)
    cells = np.any([make_disc(shape, 45, center) for center in ((70, 70), (180, 175))], 0)
    spots = np.zeros(shape, bool)
    spots[8::16, 8::16] = ndi.binary_erosion(cells, iterations=6)[8::16, 8::16]
    spots = ndi.distance_transform_edt(~spots) <= 3
    image = render_blurred(100 + 100 * cells + 200 * spots, 1, 5)
    for diameter, expected in ((90, cells), (6, spots)):
        result = gmm.local_gmm(image, spacing=pixel_size, object_diameter=diameter * pixel_size)
        assert compute_dice(result.labels, expected) > 0.8


@pytest.mark.parametrize(
    "options",
    [
        {"sensitivity": 1, "classes": 3},
        {"sensitivity": 1, "thresholds": 200},
        {"boundary_offset": 0.5, "published": True},
        {"object_diameter": 10, "classes": 4},
    ],
)
def test_conflicting_correction_raises_input_error(options):
    with pytest.raises(gmm.InputError, match="has no effect with"):
        gmm.local_gmm(IMAGE, **options)


def test_alternatives_differ_and_are_reproducible(method):
    result = method(IMAGE)
    alternatives = result.compute_alternatives()
    assert 1 < len(alternatives) == len({each.name for each in alternatives}) <= 4
    for first, second in combinations([result, *alternatives], 2):
        assert compute_dice(first.labels, second.labels > 0) < 0.98
    for each in alternatives:
        np.testing.assert_array_equal(gmm.segment(IMAGE, each.settings).labels, each.labels)


def test_alternatives_cover_both_intents():
    result = gmm.local_gmm(IMAGE)
    candidates = [result, *result.compute_alternatives()]
    for expected in (BRIGHT, BRIGHT | DIM):
        assert max(compute_dice(each.labels, expected) for each in candidates) > 0.92


def test_alternatives_of_stack_describe_requested_frame():
    movie = da.from_array(np.stack([IMAGE, 0.5 * IMAGE[::-1]]), (1, 80, 200))
    alternative = gmm.local_gmm(movie, axes="TYX").compute_alternatives(frame=1)[0]
    expected = gmm.segment(movie.compute(), alternative.settings).labels[1]
    np.testing.assert_array_equal(alternative.labels, expected)


def test_alternatives_of_three_classes_include_other_class_counts():
    image = render_classes(make_grains((96, 96), 4, 20))
    alternatives = gmm.local_gmm(image, classes=3).compute_alternatives()
    assert {2, 4} <= {each.settings.classes for each in alternatives}


def test_blank_frame_has_no_alternatives(method):
    assert method(np.random.default_rng(0).normal(100, 5, SHAPE)).compute_alternatives() == []
