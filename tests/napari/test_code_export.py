"""Copy Python and Copy command for transparent layers, and for files read by napari's reader."""

import shlex

import numpy as np
import PIL.ExifTags
import PIL.Image
import pytest
from napari.components import ViewerModel
from phantoms import make_off_center_disc, render_classes

import napari_gmm as gmm
from napari_gmm._cli import main
from napari_gmm._napari.controllers.code_export import generate_command, generate_python_code
from napari_gmm._napari.widgets.input_fields import InputFields
from napari_gmm._settings import ThresholdSettings

pytestmark = pytest.mark.usefixtures("qapp")


def make_rgba_pixels():
    """Return a disc with a transparent margin that is as bright as the disc."""
    gray = render_classes(make_off_center_disc()).astype(np.uint8)
    pixels = np.dstack([gray, gray, gray, np.full_like(gray, 255)])
    pixels[:, :10] = (200, 210, 220, 0)
    return pixels


def create_fields(viewer):
    fields = InputFields(viewer, ThresholdSettings)
    fields.image.value = viewer.layers[0]
    fields.reset_image_fields()
    return fields


def open_with_builtin_reader(path):
    viewer = ViewerModel()
    viewer.open(path, plugin="napari")
    return viewer


def compute_widget_labels(fields):
    return np.asarray(fields.create_request().prepare_result().labels)


def run_python_code(code, **namespace):
    exec(code, namespace)
    return np.asarray(namespace["result"].labels)


@pytest.mark.parametrize("mask_type", [None, "labels", "shapes"])
def test_python_code_excludes_transparent_pixels(mask_type):
    viewer = ViewerModel()
    viewer.add_image(make_rgba_pixels())
    if mask_type == "labels":
        viewer.add_labels(np.pad(np.ones((36, 80), np.uint8), ((0, 28), (0, 0))))
    elif mask_type == "shapes":
        viewer.add_shapes([[(0, 0), (0, 79), (35, 79), (35, 0)]])
    fields = create_fields(viewer)
    if mask_type:
        fields.mask.value = viewer.layers[1]
    expected = compute_widget_labels(fields)
    assert expected.any()
    assert not expected[:, :10].any()
    labels = run_python_code(generate_python_code(fields), viewer=viewer)
    np.testing.assert_array_equal(labels, expected)


@pytest.mark.parametrize(
    ("file_name", "mode"), [("a.png", "L"), ("a.png", "RGBA"), ("a.jpg", "RGB")]
)
def test_command_and_script_read_png_or_jpeg_source_path(tmp_path, monkeypatch, file_name, mode):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / file_name
    PIL.Image.fromarray(make_rgba_pixels()).convert(mode).save(path)
    fields = create_fields(open_with_builtin_reader(path))
    expected = compute_widget_labels(fields)
    np.testing.assert_array_equal(run_python_code(generate_python_code(fields)), expected)
    command, instructions = generate_command(fields)
    assert not instructions
    assert main(shlex.split(command)[1:]) == 0
    (labels_path,) = tmp_path.glob("results/a_labels.*")
    np.testing.assert_array_equal(gmm.read(labels_path).data, expected)


@pytest.mark.parametrize("difference", ["color", "alpha", "axes", "orientation", "deleted"])
def test_command_has_placeholder_if_layer_differs_from_source_file(tmp_path, difference):
    path = tmp_path / "a.png"
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = 3 if difference == "orientation" else 1
    PIL.Image.fromarray(make_rgba_pixels()).save(path, exif=exif)
    viewer = open_with_builtin_reader(path)
    fields = create_fields(viewer)
    if difference in ("color", "alpha"):
        viewer.layers[0].data[30, 45, 0 if difference == "color" else 3] = 0
    elif difference == "axes":
        fields.form.fields["axes"].value = "YXC"
    elif difference == "deleted":
        path.unlink()
    command, instructions = generate_command(fields)
    assert path.name not in command
    assert "placeholders" in instructions
