"""Units and calibration of layers, and the object settings that depend on them."""

import csv
import shlex

import numpy as np
import pytest
import tifffile
import zarr
from file_helpers import run_command
from phantoms import compute_agreement, make_moving_disc, make_off_center_disc, render_classes
from qtpy.QtWidgets import QApplication

import napari_gmm as gmm

THREE_DISCS = (
    make_off_center_disc()
    | make_off_center_disc(center=(10, 10), radius=7)
    | make_off_center_disc(center=(54, 10), radius=4)
)


def read_column(path, name):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [float(row[name]) for row in csv.DictReader(file)]


@pytest.mark.parametrize("layer_name", ["cells", "cells labels"])
def test_calibration_after_run_applies_to_tables_and_exports(
    viewer, dock_widget, choose_file, tmp_path, layer_name
):
    viewer.add_image(render_classes(make_off_center_disc()), name="cells")
    driver = dock_widget()
    pixel_count = driver.run_segmentation().data.sum()
    driver.click_button(driver.widget.measure.objects)
    layer = viewer.layers[layer_name]
    path = choose_file(tmp_path / "objects.csv")
    for pixel_size in (0.5, 1.0):
        layer.scale = (pixel_size, pixel_size)
        layer.units = ("um", "um")
        driver.click_button(driver.widget.measure.export)
        assert read_column(path, "area_um2") == [pixel_count * pixel_size**2]
        np.testing.assert_allclose(viewer.layers["cells objects"].extent.world, layer.extent.world)
    path = choose_file(tmp_path / "labels.ome.tif")
    driver.click_button(driver.widget.reuse.buttons["Export results"])
    assert gmm.read(path).calibration.unit == "micrometer"
    driver.widget.measure.form.fields["min_size"].value = 5
    path = choose_file(tmp_path / "settings.json")
    driver.click_button(driver.widget.reuse.buttons["Save settings"])
    settings = gmm.load_settings(path)
    assert (settings.spacing, settings.unit) == ((1, 1), "micrometer")


def test_save_csv_remeasures_painted_labels(viewer, dock_widget, choose_file, tmp_path):
    viewer.add_image(render_classes(make_off_center_disc()), name="cells")
    driver = dock_widget("Threshold")
    labels = driver.run_segmentation()
    measure = driver.widget.measure
    path = choose_file(tmp_path / "table.csv")
    for button, column in ((measure.classes, 10), (measure.objects, 70)):
        driver.click_button(button)
        labels.paint((8, column), 1)
        driver.click_button(measure.export)
        first_row = 1 if button is measure.classes else 0
        assert sum(read_column(path, "pixels")[first_row:]) == labels.data.sum()
    objects = viewer.layers["cells objects"]
    objects.paint((30, 45), 0)
    measure.export.native.click()
    driver.wait_until_idle()
    assert sum(read_column(path, "pixels")) == np.count_nonzero(objects.data) < labels.data.sum()


def test_feature_row_index_equals_label(viewer, dock_widget):
    viewer.add_image(render_classes(THREE_DISCS), name="cells")
    driver = dock_widget("Threshold")
    driver.widget.background.value = "none"
    labels = driver.run_segmentation()
    driver.click_button(driver.widget.measure.classes)
    driver.click_button(driver.widget.measure.objects)
    for layer in (labels, viewer.layers["cells objects"]):
        assert layer.features["pixels"][1:].tolist() == np.bincount(layer.data.ravel())[1:].tolist()


def test_mask_coordinates_are_converted_to_image_unit(viewer, dock_widget):
    image = viewer.add_image(
        render_classes(make_off_center_disc()), name="cells", units=("um", "um")
    )
    mask = np.zeros((64, 80), np.uint8)
    mask[:31] = 1
    nanometers = {"units": ("nm", "nm")}
    labels = viewer.add_labels(mask, scale=(1000, 1000), **nanometers)
    corners = 1000 * np.array([(0, 0), (0, 79), (30, 79), (30, 0)])
    shapes = viewer.add_shapes([corners], **nanometers)
    driver = dock_widget("Threshold")
    for layer in (labels, shapes):
        driver.widget.mask.value = layer
        np.testing.assert_array_equal(
            driver.run_segmentation().data, gmm.threshold(image.data, mask=mask).labels
        )
    driver.widget.mask.value = viewer.add_labels(mask, name="small", **nanometers)
    driver.click_button(driver.widget.run)
    assert "'small'" in driver.message


def test_preview_selects_current_frame_with_mixed_time_units(viewer, dock_widget):
    truth = make_moving_disc(8)
    viewer.add_image(0 * truth, scale=(1000, 1, 1), units=("ms", "um", "um"))
    viewer.add_image(
        render_classes(truth), name="cells", translate=(1, 0, 0), units=("s", "um", "um")
    )
    driver = dock_widget("Threshold")
    viewer.dims.set_point(0, 4000)
    driver.widget.preview.value = True
    driver.wait_until_idle()
    assert compute_agreement(viewer.layers["cells preview"].data[0], truth[3]) > 0.99


def test_pyramid_level_is_measured_with_level_scale(viewer, dock_widget, tmp_path):
    volume = render_classes(
        np.broadcast_to(make_off_center_disc((128, 160), (60, 90), 28), (9, 128, 160))
    )
    group = zarr.open_group(tmp_path / "a.zarr", mode="w")
    datasets = []
    for level, stride in enumerate((1, 2)):
        group.create_array(str(level), data=volume[::stride, ::stride, ::stride])
        transform = {"type": "scale", "scale": [2.0 * stride, stride, stride]}
        datasets.append({"path": str(level), "coordinateTransformations": [transform]})
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": datasets}]}
    viewer.open(tmp_path / "a.zarr", plugin="napari-gmm")
    driver = dock_widget("Threshold")
    driver.widget.level.value = 1
    labels = driver.run_segmentation()
    driver.click_button(driver.widget.measure.classes)
    assert tuple(labels.scale) == (4, 2, 2)
    assert labels.features["volume_um3"][1] == 16 * labels.data.sum()


def test_decimal_comma_is_rejected_and_formatted_lists_parse(viewer, dock_widget):
    viewer.add_image(render_classes(make_off_center_disc()), name="cells")
    driver = dock_widget("Threshold")
    driver.widget.spacing.native.setText("1,25")
    driver.click_button(driver.widget.run)
    assert "1.25" in driver.message
    for value, expected in (((1, 25), [1, 25]), ((2,), [2, 2])):
        driver.widget.spacing.value = value
        assert driver.run_segmentation().metadata["napari_gmm"]["settings"]["spacing"] == expected


@pytest.mark.usefixtures("hidden_viewer")
def test_object_count_is_equal_in_widget_api_cli_and_batch(
    viewer, dock_widget, choose_file, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    for name, pixel_size, unit in (("um", 0.5, "µm"), ("nm", 500, "nm")):
        sizes = {f"PhysicalSize{axis}": pixel_size for axis in "XY"}
        units = {f"PhysicalSize{axis}Unit": unit for axis in "XY"}
        tifffile.imwrite(f"in/{name}.ome.tif", render_classes(THREE_DISCS), metadata=sizes | units)
    viewer.open(tmp_path / "in" / "um.ome.tif", plugin="napari-gmm")
    driver = dock_widget("Threshold")
    buttons = driver.widget.reuse.buttons
    min_size = driver.widget.measure.form.fields["min_size"]
    driver.run_segmentation()
    min_size.value = 20
    driver.click_button(driver.widget.measure.objects)
    objects = viewer.layers["um objects"]
    recorded_settings = objects.metadata["napari_gmm"]["settings"]
    assert (objects.data.max(), recorded_settings["objects"]["min_size"]) == (2, 20)
    assert recorded_settings["unit"] == "micrometer"

    for name, load_file in (("settings", gmm.load_settings), ("model", gmm.load_model)):
        path = choose_file(tmp_path / f"{name}.json")
        driver.click_button(buttons[f"Save {name}"])
        assert len(gmm.segment(gmm.read("in/nm.ome.tif"), load_file(path)).objects()) == 2
    driver.click_button(buttons["Copy Python"])
    namespace = {}
    exec(QApplication.clipboard().text(), namespace)
    assert len(namespace["result"].objects()) == 2
    driver.click_button(buttons["Copy command"])
    assert run_command(*shlex.split(QApplication.clipboard().text())[1:]) == 0
    assert len(read_column(tmp_path / "results" / "um_objects.csv", "pixels")) == 2

    min_size.value = 0
    choose_file(tmp_path / "settings.json")
    (driver.widget.image.value,) = viewer.open(tmp_path / "in" / "nm.ome.tif", plugin="napari-gmm")
    driver.click_button(buttons["Load settings"])
    driver.run_segmentation()
    driver.click_button(driver.widget.measure.objects)
    assert viewer.layers["nm objects"].data.max() == 2

    _, batch_widget = viewer.window.add_plugin_dock_widget("napari-gmm", "Batch")
    batch_widget.folder.value = tmp_path / "in"
    batch_widget.output.value = tmp_path / "out"
    batch_widget.load.native.click()
    batch_widget.run.native.click()
    driver.wait_until(lambda: not batch_widget.runner.is_busy)
    for name in ("um", "nm"):
        assert len(read_column(tmp_path / "out" / f"{name}_objects.csv", "pixels")) == 2
