"""Splitting of touching objects, on phantoms with known instances."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from phantoms import make_blobs, make_texture
from scipy import ndimage as ndi
from skimage import measure

import napari_gmm as gmm
from napari_gmm._execution import block_grid
from napari_gmm._measure import split_scale, split_window
from napari_gmm._measure.distance import compute_squared_distances
from napari_gmm._measure.split import split_objects

ISOTROPIC = (1.0, 1.0, 1.0)


def make_rotated_ellipsoid(shape, center, radii, spacing=1.0, angle=0.0):
    """Return an ellipsoid mask rotated in YX. `center` and `radii` are in units of `spacing`."""
    offsets = np.moveaxis(np.indices(shape), 0, -1) * spacing - center
    rotated = (offsets[..., -2] + 1j * offsets[..., -1]) * np.exp(1j * angle)
    offsets[..., -2] = rotated.real
    offsets[..., -1] = rotated.imag
    return ((offsets / radii) ** 2).sum(-1) <= 1


def make_rod_colony():
    """Return the instances and the image of 18 rods that form one component without holes."""
    y, x = np.indices((90, 170))
    centers = [
        (20 + 10 * row, 35 + 44 * column + 15 * (row % 2)) for row, column in np.ndindex(6, 3)
    ]
    radii = np.array([np.hypot(y - cy, np.maximum(abs(x - cx) - 17, 0)) for cy, cx in centers])
    mask = ndi.binary_fill_holes(radii.min(0) < 5.6)
    profile = np.sqrt(np.maximum(1 - (radii.min(0) / 5.6) ** 2, 0))
    image = ndi.gaussian_filter(profile, 1) + np.random.default_rng(0).normal(0, 0.03, mask.shape)
    return (radii.argmin(0) + 1) * mask, image


def make_disc_lattice(shape, spacing, seed):
    """Return the instances and the image of jittered balls that form one component."""
    rng = np.random.default_rng(seed)
    centers = np.argwhere(np.ones(np.multiply(shape, spacing).astype(int) // 14)) * 14 + 7
    markers = np.zeros(shape, int)
    indices = ((centers + rng.uniform(-0.7, 0.7, centers.shape)) / spacing).round().astype(int)
    markers[tuple(indices.T)] = np.arange(1, len(centers) + 1)
    distance, nearest = ndi.distance_transform_edt(markers == 0, spacing, return_indices=True)
    image = np.sqrt(np.maximum(1 - (distance / 9) ** 2, 0)) + rng.normal(0, 0.03, shape)
    return markers[tuple(nearest)] * (distance < 8.5), image


def split_plane(mask, image=None):
    return split_objects(mask[None], ISOTROPIC, None if image is None else image[None])[0]


def assert_instances_match(labels, instances, min_iou=0.75):
    assert labels.max() == instances.max()
    overlaps = np.zeros((instances.max() + 1, labels.max() + 1))
    np.add.at(overlaps, (instances, labels), 1)
    unions = overlaps.sum(0) + overlaps.sum(1, keepdims=True) - overlaps
    assert (overlaps / unions)[1:, 1:].max(1).min() > min_iou


@given(st.integers(0, 99), st.tuples(*[st.floats(1, 5)] * 3))
def test_distance_transform_matches_scipy(seed, spacing):
    mask = make_blobs((7, 20, 23), fraction=0.9, seed=seed)
    expected = ndi.distance_transform_edt(mask, spacing) ** 2
    assert np.allclose(compute_squared_distances(mask, spacing), expected)


@given(st.floats(2, 12), st.floats(1, 6), st.floats(0, np.pi), st.floats(0, 1))
def test_elongated_ellipse_is_not_split(width, elongation, angle, shift):
    mask = make_rotated_ellipsoid((150, 150), 75 + shift, (width, width * elongation), angle=angle)
    assert split_plane(mask).max() == 1


@given(st.floats(1, 5), st.floats(6, 12), st.floats(1, 3), st.floats(0, np.pi), st.floats(0, 1))
def test_ellipsoid_with_anisotropic_spacing_is_not_split(
    z_spacing, width, elongation, angle, shift
):
    shape = (int(80 / z_spacing), 80, 80)
    spacing = (z_spacing, 1.0, 1.0)
    radii = (width, width, width * elongation)
    mask = make_rotated_ellipsoid(shape, 40 + z_spacing * shift, radii, np.array(spacing), angle)
    assert split_objects(mask, spacing).max() == 1
    assert split_objects(mask.T, spacing[::-1]).max() == 1


@pytest.mark.parametrize("radius", [8, 20, 60])
@pytest.mark.parametrize("seed", range(3))
def test_textured_ellipse_is_not_split(radius, seed):
    mask = make_rotated_ellipsoid((220, 220), 110, (radius, 1.6 * radius), angle=seed)
    texture = make_texture(mask.shape, 2, seed)
    noise = np.random.default_rng(seed).normal(0, 0.05, mask.shape)
    image = ndi.gaussian_filter(mask * (1 + 0.1 * texture / texture.std()), 1) + noise
    assert split_plane(mask, image).max() == 1


@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (-1, 5), (1e-6, 0), (3e4, 1e5)])
def test_rods_without_necks_are_split_at_valleys_for_any_polarity_and_range(gain, offset):
    instances, image = make_rod_colony()
    assert split_plane(instances > 0).max() < instances.max() / 2
    assert_instances_match(split_plane(instances > 0, gain * image + offset), instances)


@pytest.mark.parametrize("zoom", [2, 4])
def test_magnified_rods_are_split_without_a_size_parameter(zoom):
    instances, image = make_rod_colony()
    instances = ndi.zoom(instances, zoom, order=0)
    assert_instances_match(split_plane(instances > 0, ndi.zoom(image, zoom)), instances)


def test_overlapping_discs_are_split_at_an_intensity_step():
    first = make_rotated_ellipsoid((70, 90), (35, 37), 20.0)
    second = make_rotated_ellipsoid((70, 90), (35, 54), 20.0)
    is_left = np.arange(90) < 46
    instances = (first | second) * np.where(is_left, 1, 2)
    image = ndi.gaussian_filter(np.array([0, 1, 2.0])[instances], 1)
    assert split_plane(instances > 0).max() == 1
    assert_instances_match(split_plane(instances > 0, image), instances)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e38])
def test_invalid_pixels_do_not_change_the_split(value):
    instances, image = make_rod_colony()
    image[::13, ::17] = value
    assert_instances_match(split_plane(instances > 0, image), instances)


@pytest.mark.parametrize("value", [np.nan, 0.0, 7.0])
def test_constant_intensity_splits_by_shape(value):
    mask = make_blobs((80, 90), sigma=4)
    assert np.array_equal(split_plane(mask, np.full(mask.shape, value)), split_plane(mask))


@given(
    seed=st.integers(0, 999),
    shape=st.sampled_from([(1, 1, 1), (1, 1, 60), (1, 30, 41), (2, 17, 20), (9, 14, 15)]),
    threshold=st.floats(-3, 3),
)
@example(seed=0, shape=(1, 30, 41), threshold=-np.inf)
@example(seed=0, shape=(1, 30, 41), threshold=np.inf)
def test_split_partitions_mask_into_connected_objects(seed, shape, threshold):
    image = 3 * ndi.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 0.8)
    original = image.copy()
    labels = split_objects(image > threshold, ISOTROPIC, image)
    assert np.array_equal(labels > 0, original > threshold)
    assert np.array_equal(image, original)
    assert measure.label(labels).max() == labels.max() == len(np.unique(labels[labels > 0]))


def test_diagonal_line_is_one_object():
    assert split_plane(np.eye(40, dtype=bool)).max() == 1


def measure_tiled(mask, image, max_block_values, **options):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(block_grid, "MAX_BLOCK_VALUES", max_block_values)
        return np.asarray(gmm.measure_objects(mask, image, split=True, **options).labels)


@settings(max_examples=5)
@given(
    seed=st.integers(0, 999),
    geometry=st.sampled_from([("YX", (120, 150), (1, 1)), ("ZYX", (12, 40, 44), (2.5, 1, 1))]),
    fraction=st.floats(0.1, 0.6),
)
def test_windows_match_whole_frame_when_scale_is_sampled(seed, geometry, fraction):
    axes, shape, spacing = geometry
    image = make_texture(shape, 2.5, seed)
    mask = image > np.quantile(image, 1 - fraction)
    image = image / image.std() + np.random.default_rng(seed).normal(0, 0.2, shape)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(split_scale, "MAX_SAMPLE_PIXELS", 2**13)
        monkeypatch.setattr(split_window, "INITIAL_HALOS", (2, 2, 2))
        expected = measure_tiled(mask, image, 2**25, axes=axes, spacing=spacing)
        actual = measure_tiled(mask, image, 2**13, axes=axes, spacing=spacing)
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize(
    ("axes", "shape", "spacing"), [("YX", (140, 280), (1, 1)), ("ZYX", (14, 42, 168), (2, 1, 1))]
)
def test_component_larger_than_max_window_matches_whole_frame(axes, shape, spacing, monkeypatch):
    instances, image = make_disc_lattice(shape, spacing, seed=0)
    mask = instances > 0
    assert measure.label(mask).max() == 1
    monkeypatch.setattr(split_scale, "MAX_SAMPLE_PIXELS", 2**15)
    expected = measure_tiled(mask, image, 2**25, axes=axes, spacing=spacing)
    assert_instances_match(expected, instances)
    monkeypatch.setattr(split_window, "INITIAL_HALOS", (32, 32, 32))
    monkeypatch.setattr(split_window, "MAX_WINDOW_PIXELS", 1)
    assert np.array_equal(measure_tiled(mask, image, 2**16, axes=axes, spacing=spacing), expected)


def test_chain_larger_than_max_window_is_split_by_shape(monkeypatch):
    discs = [make_rotated_ellipsoid((30, 400), (15, x), 9.0) for x in range(12, 390, 16)]
    mask = np.any(discs, 0)
    monkeypatch.setattr(split_scale, "MAX_SAMPLE_PIXELS", 2**13)
    expected = measure_tiled(mask, mask, 2**25)
    monkeypatch.setattr(split_window, "MAX_WINDOW_PIXELS", 1)
    assert expected.max() == 24
    assert np.array_equal(measure_tiled(mask, mask, 8192), expected)


@pytest.mark.parametrize("direction", [(1, 0, 0), (0, 1, 0), (0.6, 0, 0.8)])
def test_touching_spheres_with_anisotropic_spacing_split_equally(direction):
    spacing = np.array([3.0, 1, 1])
    offset = 10 * np.array(direction)
    mask = make_rotated_ellipsoid((20, 60, 60), 30 - offset, 12, spacing)
    mask |= make_rotated_ellipsoid((20, 60, 60), 30 + offset, 12, spacing)
    assert measure.label(mask).max() == 1
    objects = gmm.measure_objects(mask, mask, axes="ZYX", spacing=tuple(spacing), split=True)
    assert objects.table["volume"] == pytest.approx([4 / 3 * np.pi * 12**3] * 2, rel=0.1)
