"""Object labeling, splitting and measurement, against SciPy and scikit-image."""

import gc
import tempfile
from dataclasses import replace

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from phantoms import make_blobs
from scipy import ndimage as ndi
from skimage import measure

import napari_gmm as gmm
from napari_gmm import samples
from napari_gmm._execution import block_grid
from napari_gmm._measure import split_window


@pytest.fixture(scope="module")
def movie():
    return samples.bleaching_movie()


def measure_mask(mask, axes=None, spacing=None, image=None, **options):
    """Return the objects of `mask`, independently of any fit."""
    settings = gmm.ThresholdSettings(axes=axes, spacing=spacing)
    result = gmm.prepare(mask if image is None else image, settings)
    return result.objects(labels=mask, **options)


def assert_objects_equal(actual, expected):
    assert np.array_equal(np.asarray(actual.labels), expected.labels)
    assert list(actual.table) == list(expected.table)
    for name, column in expected.table.items():
        assert actual.table[name] == pytest.approx(column, nan_ok=True), name


@pytest.mark.parametrize(
    ("axes", "shape", "spacing", "size_column"),
    [
        ("YX", (90, 120), (0.5, 0.25), "area_um2"),
        ("ZYX", (20, 40, 50), (2, 0.5, 0.4), "volume_um3"),
    ],
)
def test_object_table_matches_regionprops(axes, shape, spacing, size_column):
    mask = make_blobs(shape, fraction=0.1)
    image = np.random.default_rng(1).integers(0, 60000, shape, np.uint16)
    objects = measure_mask(mask, axes, spacing, image, unit="micrometer")
    assert np.array_equal(objects.labels, measure.label(mask))
    regions = measure.regionprops(measure.label(mask), image, spacing=spacing)
    centroids = np.transpose([objects.table[f"centroid_{axis}_um"] for axis in axes.lower()])
    assert centroids == pytest.approx(np.array([region.centroid for region in regions]))
    for column, property_name in [
        ("object", "label"),
        (size_column, "area"),
        ("diameter_um", "equivalent_diameter_area"),
        ("mean_intensity", "intensity_mean"),
    ]:
        expected = [region[property_name] for region in regions]
        assert objects.table[column] == pytest.approx(expected)
    starts, stops = np.hsplit(np.array([region.bbox for region in regions]), 2)
    touches_border = ((starts == 0) | (stops == shape)).any(1)
    assert objects.table["touches_border"].tolist() == touches_border.tolist()


@pytest.mark.parametrize("shape", [(70, 80), (14, 30, 30)])
def test_fill_holes_matches_scipy(shape):
    mask = make_blobs(shape, sigma=1, fraction=0.8)
    expected = ndi.binary_fill_holes(mask)
    assert expected.sum() > mask.sum()
    objects = measure_mask(mask, "ZYX"[-len(shape) :], fill_holes=True)
    assert np.array_equal(objects.labels, measure.label(expected))


def test_min_size_is_inclusive_and_in_physical_units():
    mask = np.zeros((9, 9), bool)
    mask[1, :2] = mask[3, :3] = mask[5, :4] = True
    objects = measure_mask(mask, spacing=(0.1, 0.7), min_size=0.21)
    assert objects.table["pixels"].tolist() == [3, 4]
    assert objects.labels[1:6:2, 0].tolist() == [0, 1, 2]


def test_time_series_objects_are_labeled_per_frame(movie):
    result = gmm.prepare(movie.image[:3], movie.settings)
    objects = result.objects(labels=movie.truth[:3], split=True)
    assert np.bincount(objects.table["t"]).tolist() == [36, 36, 36]
    assert [np.unique(frame)[1] for frame in objects.labels] == [1, 37, 73]
    for label in objects.table["object"]:
        true_labels = movie.instances[:3][objects.labels == label]
        assert np.bincount(true_labels).max() > 0.95 * len(true_labels)
    expected_means = ndi.mean(result.corrected, objects.labels, objects.table["object"])
    assert objects.table["mean_corrected"] == pytest.approx(expected_means)


@given(
    seed=st.integers(0, 999),
    shape=st.sampled_from([(2, 45, 70), (1, 65, 33), (11, 19, 26)]),
    fraction=st.floats(0.1, 0.8),
    sigma=st.sampled_from([0.3, 1.0, 2.5]),
    fill_holes=st.booleans(),
    split=st.booleans(),
)
def test_tiled_labeling_matches_untiled(seed, shape, fraction, sigma, fill_holes, split):
    mask = make_blobs(shape, sigma, fraction, seed)
    axes = "ZYX" if shape[0] > 2 else "TYX"
    image = mask + np.random.default_rng(seed).normal(0, 0.1, shape)
    options = {"fill_holes": fill_holes, "split": split, "min_size": 3}
    expected = measure_mask(mask, axes, None, image, **options)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(block_grid, "MAX_BLOCK_VALUES", 2048)
        monkeypatch.setattr(split_window, "INITIAL_HALOS", (2, 2, 2))
        actual = measure_mask(mask, axes, None, image, **options)
    assert_objects_equal(actual, expected)


@pytest.mark.parametrize("max_block_values", [block_grid.MAX_BLOCK_VALUES, 2**18])
def test_lazy_objects_match_in_memory_and_remove_temporary_files(
    max_block_values, movie, monkeypatch, tmp_path
):
    expected = gmm.segment(movie.image[:2], movie.settings).objects(split=True)
    monkeypatch.setattr(block_grid, "MAX_BLOCK_VALUES", max_block_values)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    progress_calls = []
    result = gmm.segment(da.from_array(movie.image[:2], (1, 100, 100)), movie.settings)
    actual = result.objects(split=True, progress=lambda *args: progress_calls.append(args))
    gc.collect()
    assert isinstance(actual.labels, da.Array)
    assert_objects_equal(actual, expected)
    step_count = len(progress_calls)
    assert progress_calls == [(index + 1, step_count) for index in range(step_count)]
    del actual
    gc.collect()
    assert not list(tmp_path.rglob("*objects*"))


def test_objects_are_invariant_to_axis_order():
    mask = make_blobs((2, 9, 30, 40), fraction=0.2)
    expected = measure_mask(mask, "TZYX", (3, 1, 2), split=True)
    transposed = measure_mask(mask.T, "XYZT", (2, 1, 3), split=True)
    assert_objects_equal(replace(transposed, labels=transposed.labels.T), expected)


def test_mean_intensity_is_per_channel_and_ignores_nan():
    mask = np.zeros((1, 20, 20), bool)
    mask[0, 5:10, 5:10] = True
    image = mask[..., None] * [10.0, 20, 30]
    image[0, 7, 7] = np.nan
    table = gmm.local_gmm(image, axes="ZYXS", spacing=(9, 2, 2)).objects(labels=mask).table
    assert [table[f"mean_intensity_{channel}"][0] for channel in range(3)] == [10, 20, 30]
    assert table["area"].tolist() == [100]


def test_constant_frame_returns_empty_table():
    objects = gmm.threshold(np.zeros((30, 30))).objects(split=True, fill_holes=True)
    assert not objects.labels.any()
    assert {len(column) for column in objects.table.values()} == {0}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": 2}, "from 1 to 1"),
        ({"min_size": -1}, "min_size"),
        ({"fill_hole": True}, "fill_holes"),
        ({"labels": np.zeros((3, 3), int)}, r"\(20, 20\)"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(gmm.InputError, match=message):
        gmm.threshold(make_blobs((20, 20))).objects(**options)
