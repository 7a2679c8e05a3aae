"""A saved model on an image that it was not fitted to."""

import json

import dask.array as da
import numpy as np
import pytest
from phantoms import compute_dice

import napari_gmm as gmm


def make_discs(shape=(128, 160), shift=0):
    y, x = np.indices(shape)
    return ((y + shift) % 32 - 16) ** 2 + ((x + shift) % 32 - 16) ** 2 < 81


def render_image(truth, foreground=1000, background=400, gain=1.0, noise=25, seed=0):
    clean = np.where(truth, foreground, background) * gain
    return np.random.default_rng(seed).normal(clean, noise).astype(np.float32)


TRUTH = make_discs()
RAMP = np.linspace(0.45, 1.55, TRUTH.shape[1])


@pytest.mark.parametrize("is_lazy", [False, True])
def test_class_statistics_are_measured_on_new_image(method, is_lazy):
    control = method(render_image(TRUTH))
    truth = make_discs(shift=5)
    truth[:64] = False
    image = render_image(truth, foreground=1600, noise=50, seed=1)
    result = control.model.apply(da.from_array(image, 50) if is_lazy else image)
    record = result.frames[0]
    pixels = [image[np.asarray(result.labels) == label] for label in (0, 1)]
    assert record.thresholds == control.frames[0].thresholds
    assert compute_dice(np.asarray(result.labels), truth) > 0.95
    np.testing.assert_allclose(
        record.means.ravel(), [class_pixels.mean() for class_pixels in pixels], rtol=0.01
    )
    np.testing.assert_allclose(
        record.sigmas.ravel(), [class_pixels.std() for class_pixels in pixels], rtol=0.02
    )
    assert record.weights[1] == pixels[1].size / image.size


def test_quality_is_measured_on_new_image(method):
    control = method(render_image(TRUTH))
    overlapping = render_image(TRUTH, foreground=740, background=660, noise=90, seed=1)
    assert control.model.apply(overlapping).frames[0].quality < control.frames[0].quality - 0.1
    blank = control.model.apply(render_image(0 * TRUTH, seed=2)).frames[0]
    assert (blank.status, blank.quality) == ("one class", 0)
    assert np.isnan(blank.means[1, 0])


@pytest.mark.parametrize("shading", [None, "smooth", "haze"])
def test_corrected_preserves_brightness_of_new_image(shading):
    model = gmm.local_gmm(render_image(TRUTH, gain=RAMP), shading=shading).model
    result = model.apply(render_image(TRUTH, gain=1.3 * RAMP[::-1], seed=1))
    assert result.corrected[~TRUTH].mean() == pytest.approx(1.3 * 400, rel=0.05)
    mean = result.corrected[result.labels == 1].mean()
    assert result.frames[0].means[1, 0] == pytest.approx(mean, rel=1e-4)


@pytest.mark.parametrize("fitted_gain", [RAMP, 1.0], ids=["shaded", "even"])
@pytest.mark.parametrize("gain", [RAMP[::-1], RAMP[::-1] / 1.55], ids=["mirrored", "dimmed"])
def test_bias_field_is_reestimated_for_image_of_equal_shape(fitted_gain, gain):
    model = gmm.local_gmm(render_image(TRUTH, gain=fitted_gain)).model
    truth = make_discs(shift=9)
    assert compute_dice(model.apply(render_image(truth, gain=gain, seed=1)).labels, truth) > 0.97


def test_model_segments_dark_crop_of_fitted_image():
    image = render_image(TRUTH, gain=RAMP)
    labels = gmm.local_gmm(image).model.apply(image[:, :48]).labels
    assert compute_dice(labels, TRUTH[:, :48]) > 0.97


def test_boundaries_are_absolute_under_equal_shading():
    model = gmm.local_gmm(render_image(TRUTH, gain=RAMP), shading="smooth").model
    assert model.apply(render_image(TRUTH, gain=2.5 * RAMP, seed=1)).labels.mean() > 0.99


@pytest.mark.parametrize("time", ["independent", "shared", "smooth"])
def test_time_series_of_equal_length_ignores_stored_blank_frames_and_fields(method, time):
    gain = RAMP if method is gmm.local_gmm else np.ones_like(RAMP)
    truth = np.stack([make_discs(shift=3 * frame) for frame in range(5)])
    with_blanks = truth * np.array([1, 0, 1, 0, 1], bool)[:, None, None]
    movie = render_image(with_blanks, gain=gain)
    fitted = method(movie, axes="TYX", time=time)
    model = gmm.Model.from_json(fitted.model.to_json())
    np.testing.assert_array_equal(model.apply(movie).labels, fitted.labels)
    labels = model.apply(render_image(truth, gain=gain[::-1], seed=1)).labels
    assert min(map(compute_dice, labels, truth)) > 0.95


def test_padding_is_detected_per_image(method):
    model = method(render_image(TRUTH)).model
    padded = np.pad(render_image(TRUTH, seed=1), 20)
    record = model.apply(padded).frames[0]
    assert record.excluded == padded.size - TRUTH.size
    assert record.means[0, 0] == pytest.approx(400, rel=0.03)


def test_single_class_model_rejects_image_with_objects(method):
    model = method(render_image(0 * TRUTH)).model
    with pytest.raises(gmm.InputError, match="without objects"):
        model.apply(render_image(TRUTH))


def test_background_change_only_renumbers_classes(method):
    image = render_image(TRUTH, gain=RAMP)
    fitted = method(image)
    np.testing.assert_array_equal(
        fitted.model.apply(image, background="bright").labels, 1 - fitted.labels
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("thresholds", [900]),
        ("blur", 3.5),
        ("smoothing", 9),
        ("classes", 3),
        ("bias", False),
    ],
)
def test_model_settings_inconsistent_with_fits_raise_input_error(tmp_path, name, value):
    document = json.loads(gmm.local_gmm(render_image(TRUTH, gain=RAMP)).model.to_json())
    document["settings"][name] = value
    (tmp_path / "model.json").write_text(json.dumps(document))
    with pytest.raises(gmm.InputError, match=f"settings have {name}="):
        gmm.load_model(tmp_path / "model.json")


@pytest.mark.parametrize("time", ["independent", "shared", "smooth"])
@pytest.mark.parametrize(
    "options",
    [
        {"method": "local_gmm", "thresholds": (700.1,), "blur": 0.7, "smoothing": 0.3},
        {"method": "local_gmm", "classes": 3, "thresholds": (600, 900), "bias": False},
        {"method": "local_gmm", "classes": 4, "rims": False, "blur": 3},
        {"method": "local_gmm", "published": True, "blur": 1, "smoothing": 2, "bias": False},
        {"method": "threshold", "thresholds": (700.1,), "smoothing": 2.5, "edge_scale": 0.9},
        {"method": "threshold", "published": True, "smoothing": 1, "edge_scale": 2},
        {"method": "threshold", "remove_background": True, "smoothing": 0},
    ],
)
def test_json_round_trip_reproduces_labels_for_any_settings(options, time):
    truth = make_discs((64, 64))
    frames = [
        render_image(truth),
        render_image(0 * truth),
        1000 * truth,
        render_image(truth, 460, noise=60),
    ]
    movie = np.stack([*frames, np.full(truth.shape, np.nan)])
    options = dict(options)
    result = getattr(gmm, options.pop("method"))(movie, axes="TYX", time=time, **options)
    model = gmm.Model.from_json(result.model.to_json())
    np.testing.assert_array_equal(model.apply(movie).labels, result.labels)


def test_model_above_fit_count_limit_raises_input_error(tmp_path):
    document = json.loads(gmm.threshold(render_image(TRUTH)).model.to_json())
    fit = json.dumps(document.pop("fits")[0])
    text = json.dumps(document | {"frames": [200_000], "fits": "FITS"})
    (tmp_path / "model.json").write_text(text.replace('"FITS"', f"[{','.join([fit] * 200_000)}]"))
    with pytest.raises(gmm.InputError, match=r"200,000 frames, above the limit"):
        gmm.load_model(tmp_path / "model.json")
