"""Property tests of invariants that hold for any input. The examples are seeded."""

from unittest import mock

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from phantoms import make_ellipsoid, render_shaded

import napari_gmm as gmm
from napari_gmm._execution import block_grid

both_methods = pytest.mark.parametrize("segment", [gmm.threshold, gmm.local_gmm])
seeds = st.integers(0, 10_000)
shapes_2d = st.tuples(st.integers(24, 70), st.integers(24, 70))
shapes = shapes_2d | st.tuples(st.integers(4, 14), st.integers(16, 30), st.integers(16, 30))


def render_phantom(shape, seed):
    """Return a phantom with values from 1 to 255, which every tested dtype represents exactly."""
    return (render_shaded(make_ellipsoid(shape), seed) // 14).clip(1, 255).astype(np.uint8)


def get_spatial_axes(shape):
    return "ZYX"[-len(shape) :]


@both_methods
@given(shapes, seeds, st.sampled_from([257, 3, 0.1, 1e-8, 7e6]))
def test_labels_are_invariant_to_intensity_scale(segment, shape, seed, factor):
    image = render_phantom(shape, seed)
    axes = get_spatial_axes(shape)
    scaled = segment(image * np.float64(factor), axes=axes)
    np.testing.assert_array_equal(scaled.labels, segment(image, axes=axes).labels)


@both_methods
@given(shapes, seeds, st.sampled_from(["u2", ">u2", "i2", "i4", "u8", "f2", ">f4", "f8", "g"]))
def test_labels_are_invariant_to_dtype(segment, shape, seed, dtype):
    image = render_phantom(shape, seed)
    axes = get_spatial_axes(shape)
    cast = segment(image.astype(dtype), axes=axes)
    np.testing.assert_array_equal(cast.labels, segment(image, axes=axes).labels)


@both_methods
@given(seeds, st.permutations(range(4)), st.sampled_from("CFK"), st.booleans())
def test_labels_are_invariant_to_axis_order_and_memory_layout(
    segment, seed, order, layout, is_lowercase
):
    image = np.stack([render_phantom((6, 20, 24), seed + t) for t in range(2)])
    axes = "".join("TZYX"[axis] for axis in order)
    spacing = {"Z": 3.0, "Y": 1.0, "X": 1.2}
    transposed = segment(
        image.transpose(order).copy(layout),
        axes=axes.lower() if is_lowercase else axes,
        spacing=[spacing[code] for code in axes if code != "T"],
    )
    expected = segment(image, axes="TZYX", spacing=tuple(spacing.values()))
    np.testing.assert_array_equal(transposed.labels, expected.labels.transpose(order))


@both_methods
@given(shapes, seeds, st.data())
def test_outputs_are_invariant_to_chunks_tiles_and_threads(segment, shape, seed, data):
    image = render_phantom(shape, seed)
    axes = get_spatial_axes(shape)
    mask = data.draw(st.sampled_from([None, make_ellipsoid(shape, 0.48)]))
    chunks = [data.draw(st.integers(size // 4, size)) for size in shape]
    expected = segment(image, axes=axes, mask=mask, threads=1)
    with mock.patch.object(block_grid, "MAX_BLOCK_VALUES", data.draw(st.integers(1000, 4000))):
        lazy_mask = None if mask is None else da.from_array(mask, 13)
        tiled = segment(da.from_array(image, chunks), axes=axes, mask=lazy_mask, threads=3)
    for name, values in zip(
        expected.outputs,
        da.compute(*(getattr(tiled, name) for name in expected.outputs)),
        strict=True,
    ):
        np.testing.assert_array_equal(values, getattr(expected, name), err_msg=name)
    assert tiled.frames[0].sizes == expected.frames[0].sizes


@given(shapes, seeds)
def test_inverted_image_with_bright_background_preserves_labels(shape, seed):
    image = render_phantom(shape, seed)
    axes = get_spatial_axes(shape)
    inverted = gmm.threshold(255 - image, axes=axes, background="bright")
    np.testing.assert_array_equal(inverted.labels, gmm.threshold(image, axes=axes).labels)


@both_methods
@given(
    arrays.arrays(
        arrays.integer_dtypes() | arrays.floating_dtypes() | st.just(bool),
        arrays.array_shapes(min_dims=2, max_dims=3, max_side=14),
        elements={"allow_nan": False, "allow_infinity": False},
    ),
    st.sampled_from(["dark", "bright", "none"]),
)
def test_finite_array_returns_consistent_outputs(segment, image, background):
    original = image.copy()
    try:
        result = segment(image, axes=get_spatial_axes(image.shape), background=background)
    except gmm.InputError:
        magnitudes = np.abs(image[image != 0].astype(float))
        assert magnitudes.max() > 1e90 or magnitudes.min() < 1e-80, (
            "InputError for values in the supported range"
        )
        return
    memberships = result.memberships
    record = result.frames[0]
    included = memberships.sum(0) > 0
    assert np.isfinite(memberships).all()
    np.testing.assert_allclose(memberships.sum(0)[included], 1, atol=1e-5)
    first_label = 1 if background == "none" else 0
    np.testing.assert_array_equal(result.labels, (memberships.argmax(0) + first_label) * included)
    assert record.sizes == tuple(
        (included & (result.labels == label)).sum() for label in record.labels
    )
    assert not any(np.isnan(getattr(result, name)).any() for name in result.outputs)
    reapplied = gmm.Model.from_json(result.model.to_json()).apply(image)
    np.testing.assert_array_equal(reapplied.labels, result.labels)
    np.testing.assert_array_equal(image, original)
