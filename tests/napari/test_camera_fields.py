"""Flat and dark fields in the dock."""

import numpy as np
import pytest
from napari.layers import Image
from phantoms import compute_agreement

import napari_gmm as gmm
from napari_gmm._napari.controllers.code_export import generate_command, generate_python_code
from napari_gmm._napari.layers.writer import write_image
from napari_gmm.layers import align_camera_field

GAIN = np.broadcast_to(np.linspace(0.5, 1.5, 80), (64, 80))
OBJECTS = np.kron(np.random.default_rng(0).random((6, 8, 10)) < 0.2, np.ones((8, 8), bool))
STACK = np.random.default_rng(1).normal((50 + 400 * OBJECTS) * GAIN + 100, 2).astype(np.float32)


def test_estimated_fields_correct_another_image_of_that_frame_shape(viewer, dock_widget, tmp_path):
    viewer.add_image(STACK[:5], name="stack", scale=(1, 0.5, 0.5), units=("s", "um", "um"))
    driver = dock_widget()
    widget = driver.widget
    driver.click_button(widget.estimate_flat_field)
    flat_field = viewer.layers["stack flat_field"]
    assert widget.flat_field.value is flat_field
    np.testing.assert_allclose(flat_field.data, GAIN, rtol=0.03)
    assert widget.dark_level.value == pytest.approx(100, abs=5)
    driver.run_segmentation()
    assert flat_field.name == "stack flat_field"

    widget.image.value = viewer.add_image(STACK[5], name="other", translate=(500, 500))
    widget.outputs["corrected"].value = True
    widget.outputs["additive_background"].value = True
    assert compute_agreement(driver.run_segmentation().data, OBJECTS[5]) > 0.99
    corrected = viewer.layers["other corrected"].data
    np.testing.assert_allclose(corrected[OBJECTS[5]], 450, rtol=0.05)
    np.testing.assert_allclose(viewer.layers["other additive_background"].data, 100, atol=5)
    namespace = {"viewer": viewer}
    exec(generate_python_code(widget.fields), namespace)
    np.testing.assert_array_equal(namespace["result"].corrected, corrected)
    assert f"--dark-field={widget.dark_level.value}" in generate_command(widget.fields)[0]

    widget.dark_field.value = viewer.add_image(np.full((64, 80), 90.0))
    driver.run_segmentation()
    np.testing.assert_allclose(viewer.layers["other additive_background"].data, 90)
    write_image(str(tmp_path / "flat.tif"), *flat_field.as_layer_data_tuple()[:2])
    np.testing.assert_array_equal(gmm.read(tmp_path / "flat.tif").data, flat_field.data)


def test_bias_layer_of_movie_is_averaged_for_another_image(viewer, dock_widget):
    viewer.add_image(STACK[:3] - 100, name="movie")
    driver = dock_widget()
    widget = driver.widget
    driver.run_segmentation()
    bias = viewer.layers["movie bias"]
    widget.flat_field.value = bias
    for pixels in (STACK[5], STACK[3:5]):
        image = viewer.add_image(pixels - 100)
        widget.image.value = image
        driver.run_segmentation()
        actual = viewer.layers[f"{image.name} bias"].data
        np.testing.assert_allclose(actual / (bias.data.mean(0) / bias.data.mean()), 1, rtol=1e-3)


def test_each_channel_gets_its_own_flat_field(viewer, dock_widget):
    gains = np.stack([GAIN, GAIN[:, ::-1]])
    pixels = np.random.default_rng(0).normal((50 + 400 * OBJECTS[:2, None]) * gains + 100, 2)
    viewer.add_image(pixels, name="stack", axis_labels=("t", "c", "y", "x"))
    driver = dock_widget()
    driver.click_button(driver.widget.estimate_flat_field)
    assert compute_agreement(driver.run_segmentation().data[:, 0], OBJECTS[:2]) > 0.99
    bias = driver.widget.get_run_state().result.bias
    np.testing.assert_allclose(bias, [gains, gains], rtol=0.05)


def test_field_follows_axis_order_and_rejects_other_frame_shape():
    image = Image(np.zeros((64, 80, 5)), rgb=False)
    assert align_camera_field(Image(GAIN), image, "YXT").shape == (64, 80, 1)
    with pytest.raises(gmm.InputError, match="world extent"):
        align_camera_field(Image(GAIN[:32]), Image(STACK), "TYX")


def test_invalid_dark_level_is_reported(viewer, dock_widget):
    viewer.add_image(STACK[0])
    driver = dock_widget()
    driver.widget.dark_level.value = "black"
    driver.click_button(driver.widget.run)
    assert driver.message.startswith("Dark field cannot be 'black'")
