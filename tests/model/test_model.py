"""Serialization and validation of model files and settings files."""

import json

import numpy as np
import pytest
from phantoms import compute_dice, make_ellipsoid, render_movie, render_shaded, render_uint16

import napari_gmm as gmm
from napari_gmm._model import model_file

DISC = make_ellipsoid((72, 90))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.json"


@pytest.mark.parametrize("time", [None, "independent", "shared", "smooth"])
def test_saved_model_reproduces_labels(method, path, time):
    movie = render_movie(4).astype(np.float32)
    mask = make_ellipsoid((64, 80), 0.48)
    movie[2] = np.nan
    result = method(movie, axes="TYX", mask=mask, time=time, spacing=(2, 1))
    result.model.save(path)
    reapplied = gmm.load_model(path).apply(movie, mask=mask)
    np.testing.assert_array_equal(reapplied.memberships, result.memberships)
    np.testing.assert_array_equal(reapplied.labels, result.labels)
    assert reapplied.frames == result.frames
    assert gmm.load_model(path) == result.model


def test_single_fit_applies_to_other_shapes_and_frame_counts(method):
    model = method(render_shaded(DISC)).model
    truth = make_ellipsoid((120, 50))
    other = model.apply(render_shaded(np.stack([truth] * 3), seed=1), axes="TYX")
    assert compute_dice(other.labels, np.stack([truth] * 3)) > 0.9
    np.testing.assert_array_equal(other.fit(2).thresholds, model.fits[0].thresholds)


def test_applied_model_uses_stored_thresholds(method):
    model = method(render_uint16(DISC)).model
    assert model.apply(render_uint16(DISC, dark=2000, bright=3000)).labels.all()


def test_time_series_model_reproduces_labels_of_frame_subset(method):
    movie = render_uint16(np.stack([DISC] * 6)) * np.geomspace(1, 0.2, 6)[:, None, None]
    result = method(movie, axes="TYX")
    np.testing.assert_array_equal(result.model.apply(movie[3:5]).labels, result.labels[3:5])
    np.testing.assert_array_equal(result.model.apply(movie[4]).labels, result.labels[4])


def test_model_rejects_incompatible_image_and_settings():
    model = gmm.local_gmm(render_uint16(DISC)).model
    with pytest.raises(gmm.InputError, match="fitted to 1 channel"):
        model.apply(np.zeros((9, 9, 3)), axes="YXS")
    with pytest.raises(gmm.InputError, match="Give axes"):
        gmm.local_gmm(render_movie(2), axes="TYX").model.apply(np.zeros((9, 9, 3)))
    with pytest.raises(gmm.InputError, match="'classes' cannot be given"):
        model.apply(render_uint16(DISC), classes=3)


def create_fit_edit(**changes):
    return lambda document: document["fits"][0]["fit"].update(changes)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda document: document.update(version=99), "newer"),
        (lambda document: document.update(format="napari-gmm settings"), "not a napari-gmm model"),
        (lambda document: document.pop("settings"), "no settings"),
        (lambda document: document.pop("fits"), "'fits' is missing"),
        (lambda document: document.update(frames=[10**9]), "lacks fits"),
        (lambda document: document["settings"].update(classes=99), "'classes' cannot be 99"),
        (create_fit_edit(means=[[1.0]]), "means do not match"),
        (create_fit_edit(means=[[1.0], [1.0, 2.0]]), "damaged"),
        (create_fit_edit(means={"a": 1}), "damaged"),
        (create_fit_edit(means=[[float("nan")], [1.0]]), "finite"),
        (create_fit_edit(means=[[10**400], [1.0]]), "damaged"),
        (create_fit_edit(thresholds=[]), "thresholds do not match"),
        (create_fit_edit(covariances=[[[-1.0]], [[1.0]]]), "variance is negative"),
        (create_fit_edit(weights=[5, 5]), "shares of 1"),
        (create_fit_edit(blur=1e9), "blur"),
        (create_fit_edit(field={"shift": [], "pivot": [], "slope": [], "level": []}), "field"),
        (
            create_fit_edit(
                rims={"ground": 0, "share": 0, "floor": 0, "ceiling": 1, "contrast": [1]}
            ),
            "contrast",
        ),
        (create_fit_edit(run="print(1)"), "not a known key"),
    ],
)
def test_invalid_model_file_error_reports_cause(path, edit, cause):
    document = json.loads(gmm.local_gmm(render_uint16(DISC)).model.to_json())
    edit(document)
    path.write_text(json.dumps(document))
    with pytest.raises(gmm.InputError, match=cause):
        gmm.load_model(path)


@pytest.mark.parametrize("text", [b"", b'{"format": "napa', b"\x80\x04\x95", b"[" * 10**5])
def test_non_json_model_file_raises_input_error(path, text):
    path.write_bytes(text)
    with pytest.raises(gmm.InputError, match=r"saved\.json.*cut short"):
        gmm.load_model(path)


def test_oversized_or_missing_model_file_raises_input_error(path, monkeypatch):
    with pytest.raises(gmm.InputError, match="Cannot read"):
        gmm.load_model(path)
    monkeypatch.setattr(model_file, "MAX_MEBIBYTES", 1)
    path.write_bytes(b" " * (2**20 + 1))
    with pytest.raises(gmm.InputError, match="too large"):
        gmm.load_model(path)


def test_failed_save_preserves_existing_file(path, monkeypatch):
    def write_and_raise_disk_full(self, text, encoding):
        self.write_bytes(text[:9].encode())
        raise OSError(28, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr(type(path), "write_text", write_and_raise_disk_full)
    with pytest.raises(gmm.InputError, match="No space left"):
        gmm.save_settings(gmm.ThresholdSettings(), path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_load_with_bom_and_crlf(path, encoding):
    settings = gmm.LocalGmmSettings(classes=3, axes="ZYX", spacing=(2, 0.5, 0.5))
    gmm.save_settings(settings, path)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert gmm.load_settings(path) == settings


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"method": "local_gmm", "clases": 3}', "'clases'.*Did you mean 'classes'"),
        ('{"method": "local_gmm", "classes": 3, "classes": 4}', "'classes' appears twice"),
        ('{"method": "local_gmm",\n"classes": 3,}', "line 2"),
        ('{"classes": 3}', "'method' is missing"),
        ('{"method": "threshold", "version": 7}', "newer"),
    ],
)
def test_invalid_settings_file_error_reports_cause(path, text, cause):
    path.write_text(text)
    with pytest.raises(gmm.InputError, match=cause):
        gmm.load_settings(path)
