"""Edge cases of shape and geometry, for both methods, in memory and chunked."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from phantoms import compute_dice, make_ellipsoid, render_movie, render_shaded, render_uint16

import napari_gmm as gmm

DISC = make_ellipsoid((72, 90))
IMAGE = render_uint16(DISC)


@pytest.mark.parametrize("shape", [(1, 300), (300, 1), (300,)])
def test_one_dimensional_image_is_segmented(run, shape):
    truth = make_ellipsoid(shape)
    assert compute_dice(run(render_uint16(truth)).labels, truth) > 0.95


@pytest.mark.parametrize("image", [[[0, 0], [9, 9]], [[1, 2], [3, 4]], [[5]]])
def test_tiny_images_return_uint8_labels_of_same_shape(run, image):
    labels = np.asarray(run(image).labels)
    assert (labels.shape, labels.dtype) == (np.shape(image), np.uint8)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((1, 72, 90), "ZYX"),
        ((72, 1, 90), "ZYX"),
        ((72, 90, 1), "ZYX"),
        ((72, 90, 1, 1), "YXZT"),
        ((72, 90, 1), None),
        ((1, 72, 90, 1, 1), None),
    ],
)
def test_singleton_axes_preserve_labels(run, shape, axes):
    labels = run(IMAGE.reshape(shape), axes=axes).labels
    np.testing.assert_array_equal(labels, np.asarray(run(IMAGE).labels).reshape(shape))


def test_read_only_strided_and_fortran_arrays_preserve_labels(run):
    expected = run(IMAGE).labels
    assert compute_dice(expected, DISC) > 0.97
    read_only = np.frombuffer(IMAGE.tobytes(), IMAGE.dtype).reshape(IMAGE.shape)
    strided = IMAGE.repeat(2, 1)[::-1].copy()[::-1, ::2]
    for image in (read_only, strided, np.asfortranarray(IMAGE)):
        np.testing.assert_array_equal(run(image).labels, expected)


@pytest.mark.parametrize(
    ("image", "options", "cause"),
    [
        (np.empty((0, 5)), {}, "empty"),
        (IMAGE + 1j, {}, "complex"),
        (IMAGE.astype(str), {}, "dtype"),
        (np.full((9, 9), np.nan), {}, "NaN"),
        (IMAGE, {"mask": np.zeros_like(DISC)}, "mask is empty"),
        (IMAGE, {"mask": DISC.T}, r"mask has shape \(90, 72\)"),
        (IMAGE, {"mask": DISC[None]}, "mask has shape"),
        (IMAGE, {"axes": "ZYX"}, "names 3 axes"),
        (IMAGE, {"axes": "YQ"}, "unknown letter 'Q'"),
        (IMAGE, {"axes": "XX"}, "X twice"),
        (IMAGE, {"axes": "TI"}, "no spatial axis"),
        (IMAGE, {"axes": "XS"}, "at most 4"),
        (np.zeros((3, 9, 9)), {}, "Give axes"),
        (IMAGE, {"spacing": (0, 1)}, "'spacing' cannot be 0"),
        (IMAGE, {"spacing": (1, -2)}, "'spacing' cannot be -2"),
        (IMAGE, {"spacing": (1, np.nan)}, "'spacing' cannot be nan"),
        (IMAGE, {"spacing": (1, 1, 1)}, "spacing has 3 values"),
        (IMAGE, {"channel": 1}, "channel is 1"),
        (IMAGE, {"backgrund": "dark"}, "Did you mean 'background'"),
        (IMAGE, {"background": "black"}, "'dark', 'bright' or 'none'"),
        (IMAGE, {"thresholds": (1, 2)}, "Give 1 value"),
        (IMAGE, {"threads": 0}, "threads is 0"),
        (IMAGE, {"scribbles": IMAGE}, "different values"),
        (IMAGE, {"flat_field": np.zeros(DISC.shape)}, "no positive values"),
    ],
)
def test_invalid_input_error_reports_cause(run, image, options, cause):
    with pytest.raises(gmm.InputError, match=cause):
        run(image, **options)


def test_all_nan_lazy_image_raises_input_error(method):
    with pytest.raises(gmm.InputError, match="no pixels"):
        method(da.full((40, 40), np.nan, chunks=16)).labels.compute()


@pytest.mark.parametrize("image", ["cells.tif", None, 3, [[1, 2], [3]], {"a": 1}])
def test_non_array_image_raises_input_error(method, image):
    with pytest.raises(gmm.InputError, match="The image"):
        method(image)


@pytest.mark.parametrize("time", ["independent", "shared", "smooth"])
def test_fully_excluded_frame_has_no_pixels_status(run, time):
    stack = np.stack([IMAGE] * 4).astype(np.float32)
    stack[1] = np.nan
    mask = np.array([1, 1, 0, 1]).reshape(4, 1, 1)
    result = run(stack, axes="TYX", mask=mask, time=time)
    assert [frame.status for frame in result.frames] == ["ok", "no pixels", "no pixels", "ok"]
    assert not np.asarray(result.labels[1:3]).any()
    assert not np.asarray(result.memberships[:, 1:3]).any()
    assert compute_dice(result.labels[3], DISC) > 0.97


def test_labels_are_invariant_to_spacing_scale(run):
    truth = make_ellipsoid((12, 36, 36), 0.35)
    volume = render_shaded(truth)
    spacing = np.array([2.1, 0.7, 0.7])
    first, *others = (
        run(volume, axes="ZYX", spacing=spacing * scale).labels for scale in (1, 1e-3, 1e3)
    )
    assert compute_dice(first, truth) > 0.9
    for labels in others:
        np.testing.assert_array_equal(labels, first)


@pytest.mark.parametrize("axes", ["TYX", "IYX"])
def test_identical_frames_match_single_frame_labels(run, axes):
    image = render_shaded(DISC)
    labels = run(np.stack([image] * 10), axes=axes).labels
    np.testing.assert_array_equal(labels, np.stack([run(image).labels] * 10))


def test_labels_are_invariant_to_thread_count(run):
    stack = render_movie(3)
    first, *others = (
        run(stack, axes="TYX", threads=thread_count).labels for thread_count in (1, 1, 2, 7)
    )
    for labels in others:
        np.testing.assert_array_equal(labels, first)


def test_masked_frame_matches_cropped_frame(run):
    canvas = np.full((200, 260), 60_000, np.uint16)
    mask = np.zeros((200, 260), bool)
    canvas[100:172, 30:120] = render_shaded(DISC)
    mask[100:172, 30:120] = True
    labels = np.asarray(run(canvas, mask=mask).labels)
    np.testing.assert_array_equal(labels[100:172, 30:120], run(render_shaded(DISC)).labels)
    assert not labels[~mask].any()


def test_xarray_dimension_names_set_axes_and_align_mask(method):
    stack = render_movie(3)
    mask = make_ellipsoid(stack.shape[1:], 0.45)
    named_array = xr.DataArray(stack, dims=("time", "y", "x")).transpose("x", "time", "y")
    result = method(named_array, mask=xr.DataArray(mask, dims=("y", "x")))
    expected = method(stack, axes="TYX", mask=mask).labels
    np.testing.assert_array_equal(result.labels, expected.transpose(2, 0, 1))


@pytest.mark.parametrize("wrap", [np.ma.asarray, da.from_array])
def test_masked_array_pixels_are_excluded(method, wrap):
    is_masked = ~make_ellipsoid(DISC.shape, 0.45)
    result = method(wrap(np.ma.masked_array(np.where(is_masked, 9999, IMAGE), is_masked)))
    assert compute_dice(result.labels, DISC) > 0.97
    assert result.frames[0].excluded == is_masked.sum()


def test_channel_setting_selects_channel_and_drops_axis(run):
    channels = np.stack([render_uint16(~DISC), IMAGE], axis=1)
    np.testing.assert_array_equal(run(channels, axes="YCX", channel=1).labels, run(IMAGE).labels)


def test_multichannel_threshold_requires_channel():
    with pytest.raises(gmm.InputError, match="Choose it with channel"):
        gmm.threshold(np.stack([IMAGE, IMAGE]), axes="CYX")


def test_alpha_sample_does_not_affect_labels(run):
    rgb = np.stack([render_uint16(DISC, seed) for seed in range(3)], axis=-1)
    alpha = np.where(np.arange(90) < 45, 0, 65535) * np.ones((72, 1), int)
    labels = run(np.dstack([rgb, alpha.astype(np.uint16)]), axes="YXS").labels
    np.testing.assert_array_equal(labels, run(rgb, axes="YXS").labels)
    assert compute_dice(labels, DISC) > 0.97


def test_rgb_threshold_uses_luminance():
    rgb = np.stack(
        [render_uint16(DISC, 0, 0, 0, 0), IMAGE, render_uint16(DISC, 0, 1000, 1000, 0)], axis=-1
    )
    means = gmm.threshold(rgb, axes="YXS").frames[0].means.ravel()
    np.testing.assert_allclose(means, 0.7154 * np.array([1000, 2000]) + 72.1, rtol=0.05)
