"""The Measure and Reuse sections: tables, settings, models, exports and generated code."""

import csv
import shlex

import numpy as np
import pytest
import tifffile
from phantoms import compute_agreement, make_moving_disc, make_off_center_disc, render_classes
from qtpy.QtWidgets import QApplication

import napari_gmm as gmm
from napari_gmm._cli import main

CALIBRATION = {"scale": (30, 0.5, 0.5), "units": ("s", "um", "um"), "translate": (0, 4, 8)}


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def copy_command_tokens(driver):
    driver.click_button(driver.widget.reuse.buttons["Copy command"])
    return shlex.split(QApplication.clipboard().text())


def run_copied_python(driver, **namespace):
    """Click Copy Python, execute the code in `namespace`, and return the labels."""
    driver.click_button(driver.widget.reuse.buttons["Copy Python"])
    exec(QApplication.clipboard().text(), namespace)
    return np.asarray(namespace["result"].labels)


def test_object_and_class_tables_populate_features_and_csv(
    viewer, dock_widget, choose_file, tmp_path
):
    truth = (
        make_moving_disc(2)
        | make_off_center_disc(center=(8, 70), radius=6)
        | make_off_center_disc(center=(56, 70), radius=3)
    )
    image = viewer.add_image(render_classes(truth), name="cells", **CALIBRATION)
    driver = dock_widget()
    labels = driver.run_segmentation()
    measure = driver.widget.measure
    labels.brush_size = 20
    labels.paint((1, 8, 70), 0)
    measure.form.fields["min_size"].value = 15
    driver.click_button(measure.objects)
    objects = viewer.layers["cells objects"]
    assert objects.data_to_world((1, 2, 3)) == image.data_to_world((1, 2, 3))
    assert objects.features["t"].tolist()[1:] == [0, 0, 1]  # row 0 is the background
    assert "3 objects" in measure.runner.message_label.value
    path = choose_file(tmp_path / "objects.csv")
    driver.click_button(measure.export)
    for row in read_csv(path):
        assert float(row["area_um2"]) == (objects.data == int(row["object"])).sum() / 4
        assert float(row["mean_intensity"]) == pytest.approx(200, abs=6)

    driver.click_button(measure.classes)
    driver.click_button(measure.export)
    areas = [float(row["area_um2"]) for row in read_csv(path) if row["label"] == "1"]
    assert areas == (labels.data.sum((1, 2)) / 4).tolist()
    assert labels.features["area_um2"].tolist()[1::2] == areas
    driver.run_segmentation()
    assert objects not in viewer.layers
    assert not measure.export.enabled


def test_saved_settings_and_models_reproduce_labels(viewer, dock_widget, choose_file, tmp_path):
    volume = viewer.add_image(render_classes(make_moving_disc(5)), name="cells", scale=(3, 1, 1))
    driver = dock_widget()
    widget = driver.widget
    buttons = driver.widget.reuse.buttons
    widget.smoothing.value = 2.5
    widget.background.value = "none"
    widget.bias.value = False
    labels = driver.run_segmentation().data
    settings_path = choose_file(tmp_path / "settings.json")
    driver.click_button(buttons["Save settings"])
    np.testing.assert_array_equal(
        gmm.segment(volume.data, gmm.load_settings(settings_path)).labels, labels
    )
    widget.smoothing.value = None
    widget.background.value = "dark"
    driver.click_button(buttons["Load settings"])
    assert (widget.smoothing.value, widget.background.value) == (2.5, "none")

    model_path = choose_file(tmp_path / "model.json")
    driver.click_button(buttons["Save model"])
    np.testing.assert_array_equal(gmm.load_model(model_path).apply(volume.data).labels, labels)
    bright_layer = viewer.add_image(render_classes(np.ones((64, 80))), name="bright")
    widget.image.value = bright_layer
    driver.click_button(buttons["Apply model"])
    assert (viewer.layers["bright labels"].data == 2).all()  # a new fit would give label 1

    other_driver = dock_widget("Threshold")
    other_driver.widget.image.value = viewer.add_image(volume.data, name="copy", scale=(3, 1, 1))
    for caption in ("Load model", "Apply model"):
        other_driver.click_button(other_driver.widget.reuse.buttons[caption])
    np.testing.assert_array_equal(viewer.layers["copy labels"].data, labels)
    choose_file(settings_path)
    other_driver.click_button(other_driver.widget.reuse.buttons["Load settings"])
    assert "local_gmm" in other_driver.widget.reuse.runner.message_label.value


def test_copied_python_reproduces_labels_from_layer_inputs(viewer, dock_widget):
    channel_layer = viewer.add_image(render_classes(make_off_center_disc(), 1), name='it\'s "two"')
    viewer.add_image(render_classes(make_off_center_disc()), name="cells")
    shapes = viewer.add_shapes([[(5, 5), (5, 50), (50, 50), (50, 5)]])
    driver = dock_widget()
    driver.widget.channels.value = [channel_layer]
    driver.widget.mask.value = shapes
    np.testing.assert_array_equal(
        run_copied_python(driver, viewer=viewer), driver.run_segmentation().data
    )
    assert "MASK_FILE" in copy_command_tokens(driver)


def test_copied_python_command_and_export_reproduce_labels_of_file(
    viewer, dock_widget, choose_file, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    pixels = np.stack(
        [render_classes(~make_moving_disc(3)), render_classes(make_moving_disc(3))], 1
    )
    metadata = {"axes": "TCYX", "unit": "um"}
    tifffile.imwrite("my cells.tif", pixels, imagej=True, resolution=(2, 2), metadata=metadata)
    viewer.open(tmp_path / "my cells.tif", plugin="napari-gmm")
    driver = dock_widget()
    driver.widget.image.value = viewer.layers[1]
    driver.widget.smoothing.value = 1.5
    labels = driver.run_segmentation()
    assert compute_agreement(labels.data, make_moving_disc(3)) > 0.99
    np.testing.assert_array_equal(run_copied_python(driver), labels.data)
    assert main(copy_command_tokens(driver)[1:]) == 0
    np.testing.assert_array_equal(
        tifffile.imread(next(tmp_path.glob("results/*.tif"))), labels.data
    )

    labels.paint((1, 3, 3), 5)
    driver.widget.reuse.export_choices.checkboxes["bias"].value = True
    path = choose_file(tmp_path / "out_labels.ome.tif")
    driver.click_button(driver.widget.reuse.buttons["Export results"])
    exported_image = gmm.read(path)
    np.testing.assert_array_equal(exported_image.data, labels.data)
    assert (exported_image.axes, exported_image.spacing, exported_image.calibration.unit) == (
        "TYX",
        (0.5, 0.5),
        "micrometer",
    )
    bias = viewer.layers[labels.name.replace("labels", "bias")]
    np.testing.assert_array_equal(gmm.read(tmp_path / "out_bias.ome.tif").data, bias.data)
    path.unlink()
    driver.click_button(driver.widget.reuse.buttons["Export results"])
    assert "already exists" in driver.widget.reuse.runner.message_label.value
