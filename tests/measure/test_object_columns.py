"""Intensity, ring, shape and parent columns, against scikit-image and across tilings."""

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from phantoms import make_blobs
from skimage import measure, segmentation

import napari_gmm as gmm
from napari_gmm._execution import block_grid
from napari_gmm._measure import rings, shape_properties
from napari_gmm._measure.components import label_foreground

STATISTICS = ("mean", "min", "max", "std")
PLANAR_PROPERTIES = ("perimeter", "eccentricity", "orientation", "perimeter_crofton")
PROPERTIES = ("axis_major_length", "axis_minor_length", "solidity", "extent", "euler_number")


def make_channels(shape, channel_count=3, seed=0):
    return np.random.default_rng(seed).integers(1, 60000, (channel_count, *shape), np.uint16)


def make_instances(shape, seed=0):
    """Return touching objects whose numbers are neither consecutive nor in raster order."""
    labels = segmentation.expand_labels(measure.label(make_blobs(shape, 2, 0.1, seed)), 2)
    numbers = np.random.default_rng(seed).permutation(labels.max()) * 7 + 3
    return np.append(0, numbers)[labels]


def compute_reference(labels, image, properties, **options):
    return measure.regionprops_table(labels, image, ("label", *properties), **options)


@given(st.integers(0, 999), st.tuples(*[st.integers(1, 9)] * 3), st.floats(0, 1))
def test_components_match_scikit_image(seed, shape, fraction):
    mask = np.random.default_rng(seed).random(shape) < fraction**2
    assert np.array_equal(label_foreground(mask), measure.label(mask, connectivity=3))


@pytest.mark.parametrize("channel", [None, 1])
def test_every_channel_and_intensity_image_matches_regionprops(channel):
    mask = make_blobs((60, 70), fraction=0.2)
    image = make_channels(mask.shape)
    extra = np.random.default_rng(1).normal(1e9, 1, mask.shape)
    result = gmm.prepare(image, gmm.LocalGmmSettings(axes="CYX", channel=channel, bias=False))
    table = result.objects(labels=mask, intensity_images={"GFP 488": extra}).table
    for name, values in {"0": image[0], "1": image[1], "2": image[2], "GFP 488": extra}.items():
        properties = ["area", *(f"intensity_{statistic}" for statistic in STATISTICS)]
        expected = compute_reference(measure.label(mask), values, properties)
        expected["intensity_sum"] = expected["intensity_mean"] * expected["area"]
        for statistic in (*STATISTICS, "sum"):
            actual = table[f"{statistic}_intensity_{name}"]
            assert actual == pytest.approx(expected[f"intensity_{statistic}"], 1e-6, 1e-6)
    if channel is not None:
        assert np.array_equal(table["mean_intensity"], table["mean_intensity_1"])


@pytest.mark.parametrize(("shape", "spacing"), [((70, 90), (0.5, 0.5)), ((9, 40, 44), (1.5, 1, 1))])
def test_rings_match_expand_labels(shape, spacing):
    labels = make_instances(shape)
    [image] = make_channels(shape, 1)
    axes = "ZYX"[-len(shape) :]
    table = gmm.measure_objects(labels, image, axes=axes, spacing=spacing, ring_width=2).table
    ring_labels = np.where(labels, 0, segmentation.expand_labels(labels, 2, spacing))
    expected = compute_reference(ring_labels, image, ("num_pixels", "intensity_mean"))
    has_ring = table["ring_pixels"] > 0
    assert table["object"][has_ring].tolist() == expected["label"].tolist()
    assert table["ring_pixels"][has_ring].tolist() == expected["num_pixels"].tolist()
    assert table["ring_mean_intensity"][has_ring] == pytest.approx(expected["intensity_mean"])
    expected_ratios = table["mean_intensity"][has_ring] / expected["intensity_mean"]
    assert table["ring_ratio"][has_ring] == pytest.approx(expected_ratios)


def test_ring_excludes_masked_pixels_and_is_nan_if_empty():
    labels = np.array([[0, 0, 1, 2, 3, 0, 0]] * 2)
    image = np.array([[9.0, 7, 1, 1, 1, 5, 3]] * 2)
    result = gmm.prepare(image, gmm.ThresholdSettings(), mask=np.arange(7) > 0)
    table = result.objects(labels=labels, instances=True, ring_width=2).table
    assert table["ring_pixels"].tolist() == [2, 0, 4]
    assert table["ring_mean_intensity"] == pytest.approx([7, np.nan, 4], nan_ok=True)


@pytest.mark.parametrize(
    ("shape", "spacing", "properties"),
    [
        ((60, 70), (0.3, 0.3), PLANAR_PROPERTIES + PROPERTIES),
        ((12, 24, 26), (2, 0.5, 0.4), PROPERTIES),
    ],
)
def test_properties_match_regionprops(shape, spacing, properties):
    labels = make_instances(shape)
    axes = "ZYX"[-len(shape) :]
    table = gmm.measure_objects(labels, axes=axes, spacing=spacing, properties=properties).table
    expected = compute_reference(labels, None, properties, spacing=spacing)
    assert table["object"].tolist() == expected.pop("label").tolist()
    for name, column in expected.items():
        assert table[name] == pytest.approx(column), name
    assert not any("intensity" in name for name in table)


def test_solidity_of_coplanar_voxels_is_nan():
    labels = np.zeros((4, 6, 6), int)
    labels[0, :3, :3] = 1
    labels[2:, 3:, 3:] = 2
    table = gmm.measure_objects(labels, axes="ZYX", properties="solidity").table
    assert table["solidity"] == pytest.approx([np.nan, 1], nan_ok=True)


def test_parent_is_largest_overlap_in_same_frame():
    parent_labels = np.array([[[5, 5, 9, 9, 9, 0, 0, 4, 2, 0]], [[9, 9, 9, 9, 0, 0, 0, 0, 0, 0]]])
    child_mask = np.array([[[0, 1, 1, 1, 0, 1, 0, 1, 1, 1]], [[1, 0, 1, 0, 0, 0, 0, 1, 0, 0]]])
    parents = gmm.measure_objects(parent_labels, axes="TYX")
    children = gmm.measure_objects(child_mask, axes="TYX", parent_objects=parents)
    assert children.table["parent_object"].tolist() == [9, 0, 2, 9, 9, 0]
    assert parents.table["object"].tolist() == [2, 4, 5, 9, 9]
    assert parents.count_children(children).tolist() == [1, 0, 0, 1, 2]


def test_filters_match_scikit_image():
    mask = make_blobs((80, 90), 1.5, 0.25)
    labels = segmentation.clear_border(measure.label(mask))
    sizes = np.bincount(labels.ravel())
    max_size = np.sort(sizes[sizes > 0])[-5]
    expected = measure.label((labels > 0) & (sizes[labels] <= max_size))
    objects = gmm.measure_objects(mask, spacing=0.1, max_size=max_size / 100, exclude_border=True)
    assert np.array_equal(objects.labels, expected)


def test_several_classes_are_merged():
    classes = np.array([[1, 2, 0, 3, 0, 2, 3]])
    assert gmm.measure_objects(classes, label=[1, 2]).labels.tolist() == [[1, 1, 0, 0, 0, 2, 0]]
    assert gmm.measure_objects(classes, instances=False).labels.tolist() == [[1, 1, 0, 2, 0, 3, 3]]


def test_instances_keep_their_numbers_and_input_is_not_modified():
    labels = np.array([[2**32 - 1, 0, 2**32 - 1, 8, 8, 3]], np.uint32)
    objects = gmm.measure_objects(labels, min_size=2)
    assert objects.keeps_numbers
    assert objects.table["object"].tolist() == [8, 2**32 - 1]
    assert objects.labels.tolist() == [[2**32 - 1, 0, 2**32 - 1, 8, 8, 0]]
    assert labels[0, -1] == 3
    assert len(gmm.measure_objects(np.array([[255, 0, 255]]))) == 2


def test_sizes_in_keywords_use_table_unit_and_saved_sizes_use_spacing_unit():
    mask = make_blobs((50, 60), fraction=0.2)
    sizes = {"min_size": 1, "max_size": 12, "ring_width": 1.5}
    saved = gmm.ThresholdSettings(spacing=0.5, unit="um", objects=sizes)
    result = gmm.prepare(make_channels(mask.shape, 1)[0], saved)
    expected = result.objects(labels=mask).table["ring_pixels"]
    assert 0 < len(expected) < measure.label(mask).max()
    for keywords in ({}, {"min_size": 1e6, "max_size": 12e6, "ring_width": 1500}):
        table = result.objects(labels=mask, unit="nm", **keywords).table
        assert table["ring_pixels"].tolist() == expected.tolist()


@settings(max_examples=10)
@given(
    seed=st.integers(0, 999),
    axes=st.sampled_from(["TYX", "ZYX"]),
    instances=st.booleans(),
    ring_width=st.floats(0.5, 4),
    exclude_border=st.booleans(),
)
def test_tiled_measurements_match_untiled(seed, axes, instances, ring_width, exclude_border):
    shape = (2, 40, 50) if axes == "TYX" else (10, 20, 24)
    labels = make_instances(shape, seed)
    image = make_channels(shape, 2, seed).astype(np.float32)
    image[image < 3000] = np.nan
    options = {
        "axes": f"C{axes}",
        "spacing": 0.65,
        "channel": 1,
        "instances": instances,
        "min_size": 3,
        "exclude_border": exclude_border,
        "ring_width": ring_width,
        "properties": ("axis_major_length", "euler_number"),
        "parent_objects": make_instances(shape, seed + 1),
        "intensity_images": {"broadcast": image[0, 0]},
    }
    expected = gmm.measure_objects(labels, image, **options)
    expected_counts = expected.count_children(options["parent_objects"])
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(block_grid, "MAX_BLOCK_VALUES", 2048)
        monkeypatch.setattr(rings, "SUBTILE_LENGTHS", (4, 4, 4))
        monkeypatch.setattr(shape_properties, "WINDOW_LENGTHS", {2: 8, 3: 8})
        actual = gmm.measure_objects(labels, image, **options)
        assert np.array_equal(actual.count_children(options["parent_objects"]), expected_counts)
    assert np.array_equal(actual.labels, expected.labels)
    assert list(actual.table) == list(expected.table)
    for name, column in expected.table.items():
        assert actual.table[name] == pytest.approx(column, rel=1e-12, nan_ok=True), name


def test_lazy_inputs_match_in_memory(monkeypatch):
    labels = make_instances((40, 50))
    image = make_channels(labels.shape)
    options = {"axes": "CYX", "channel": 0, "ring_width": 2, "properties": "perimeter"}
    expected = gmm.measure_objects(labels, image, **options)
    monkeypatch.setattr(block_grid, "MAX_BLOCK_VALUES", 2048)
    actual = gmm.measure_objects(da.from_array(labels, 16), da.from_array(image, 24), **options)
    assert isinstance(actual.labels, da.Array)
    assert np.array_equal(actual.labels.compute(), labels)
    for name, column in expected.table.items():
        assert actual.table[name] == pytest.approx(column, nan_ok=True), name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"intensity_images": [np.zeros((4, 5))]}, "map non-empty names"),
        ({"intensity_images": {"gfp": np.zeros((3, 3))}}, r"'gfp' has shape \(3, 3\)"),
        ({"parent_objects": np.zeros((3, 3), int)}, "parent_objects"),
        ({"channel_names": ["a", "b"]}, "1 channel"),
        ({"properties": ["perimiter"]}, "'perimeter'"),
        ({"properties": ["perimeter"], "spacing": (1, 2)}, "square pixels"),
        ({"min_size": 5, "max_size": 4}, "at least min_size=5"),
        ({"ring_width": 0}, "ring_width"),
        ({"ring_width": 1, "unit": "um"}, "pixel size"),
        ({"label": []}, "at least one class"),
        ({"split": True}, "instances=False"),
        ({"labels": -np.arange(20).reshape(4, 5)}, "from -19 to 0"),
        ({"labels": np.ones((4, 5))}, "dtype float64"),
        ({"stain": "dab"}, "red, green and blue"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    arguments = {"labels": np.arange(20).reshape(4, 5), "image": np.ones((4, 5))} | options
    with pytest.raises(gmm.InputError, match=message):
        gmm.measure_objects(**arguments)


def test_planar_property_of_volume_raises_input_error():
    with pytest.raises(gmm.InputError, match="'eccentricity' in 3D"):
        gmm.measure_objects(np.ones((3, 3, 3), int), axes="ZYX", properties="eccentricity")
