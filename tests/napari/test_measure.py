"""The Measure section: whole jobs, the linked table, edits, and layers without a run."""

import csv

import numpy as np
import pytest
import tifffile
from napari.utils.interactions import mouse_press_callbacks, mouse_release_callbacks
from phantoms import make_moving_disc, make_off_center_disc, render_classes
from qtpy.QtCore import Qt
from skimage.color import hed2rgb
from skimage.measure import label, regionprops_table
from viewer_driver import choose_item

import napari_gmm as gmm


def make_discs(radius, *centers):
    return np.any([make_off_center_disc(center=center, radius=radius) for center in centers], 0)


NUCLEI = make_discs(11, (18, 20)) | make_discs(14, (42, 58))
SPOTS = make_discs(2, (18, 20), (36, 58), (47, 54), (56, 10))


class MouseEvent:
    """The attributes of napari's mouse event that the plugin reads."""

    def __init__(self, position):
        self.type = "mouse_press"
        self.position = position
        self.pos = np.zeros(2)
        self.view_direction = None
        self.dims_displayed = [len(position) - 2, len(position) - 1]
        self.modifiers = ()
        self.button = 1
        self.is_dragging = False


def click_canvas(viewer, position):
    event = MouseEvent(position)
    mouse_press_callbacks(viewer, event)
    event.type = "mouse_release"
    mouse_release_callbacks(viewer, event)


def add_child(widget, caption):
    """Choose `caption` in the menu of Count inside, and return the new row."""
    field = widget.measure.form.fields["children"]
    field.menu.aboutToShow.emit()
    next(action for action in field.menu.actions() if action.text() == caption).trigger()
    return field.rows[-1]


def assert_tables_equal(actual, expected):
    assert list(actual) == list(expected)
    for name, column in expected.items():
        np.testing.assert_allclose(actual[name], column, rtol=1e-9, err_msg=name)


def save_recipe(driver, path):
    driver.click_button(driver.widget.reuse.buttons["Save settings"])
    return gmm.load_settings(path)


@pytest.mark.usefixtures("hidden_viewer")
def test_ring_and_spot_tables_equal_those_of_recipe_in_python_and_batch(
    viewer, dock_widget, choose_file, tmp_path
):
    path = tmp_path / "in" / "a.ome.tif"
    path.parent.mkdir()
    metadata = {"axes": "CYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    metadata["Channel"] = {"Name": ["FISH", "DAPI"]}
    pixels = np.stack([render_classes(SPOTS, 1), render_classes(NUCLEI)])
    tifffile.imwrite(path, pixels, metadata=metadata)
    spot_layer, nuclei_layer = viewer.open(path, plugin="napari-gmm")
    driver = dock_widget("Threshold")
    widget = driver.widget
    widget.image.value = spot_layer
    assert widget.fields.file_channel.native.itemText(1) == "DAPI"
    widget.thresholds.value = (150,)
    driver.run_segmentation()
    choose_item(widget.fields.file_channel, 1)
    assert widget.image.value is nuclei_layer
    driver.run_segmentation()
    recipe_path = choose_file(tmp_path / "recipe.json")

    widget.measure.form.fields["properties"].actions["solidity"].trigger()
    table = driver.measure_objects(ring_width=1.5)
    assert {"ring_ratio_FISH", "mean_intensity_DAPI", "solidity", "area_um2"} <= table.keys()
    recipe = save_recipe(driver, recipe_path)
    assert_tables_equal(table, gmm.segment(gmm.read(path), recipe).objects().table)

    add_child(widget, "FISH").name.value = "spots"
    table = driver.measure_objects()
    assert table["spots_count"].tolist() == [1, 2]
    spot_table = driver.measure_objects("spots objects")
    assert spot_table["parent_object"].tolist() == [1, 2, 2, 0]
    assert viewer.layers["a DAPI spots_objects"].data.max() == 4
    recipe = save_recipe(driver, recipe_path)
    assert recipe.objects.children[0].settings.thresholds == (150,)
    expected = gmm.segment(gmm.read(path), recipe).objects()
    assert_tables_equal(table, expected.table)
    assert_tables_equal(spot_table, expected.children["spots"].table)

    widget.image.value = spot_layer
    widget.measure.form.write_settings(gmm.ObjectSettings())
    driver.click_button(widget.reuse.buttons["Load settings"])
    assert widget.image.value is nuclei_layer
    assert save_recipe(driver, recipe_path) == recipe

    driver.click_button(widget.use_on_folder)
    _, batch = viewer.window.add_plugin_dock_widget("napari-gmm", "Batch")
    batch.output.value = tmp_path / "out"
    batch.run.native.click()
    driver.wait_until(lambda: not batch.runner.is_busy)
    with (tmp_path / "out" / "objects.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    for name in ("spots_count", "ring_ratio_FISH"):
        assert [float(row[name]) for row in rows] == pytest.approx(table[name])


def test_slide_summary_has_nucleus_count_and_stained_area(
    viewer, dock_widget, choose_file, tmp_path
):
    stained = make_discs(9, (50, 15))
    rgb = hed2rgb(np.dstack([0.1 * NUCLEI, 0 * NUCLEI, 0.1 * stained]))
    pixels = np.random.default_rng(0).normal(245 * rgb, 1.5).clip(0, 255).astype(np.uint8)
    viewer.add_image(pixels, name="slide")
    driver = dock_widget("Threshold")
    driver.widget.stain.value = "hematoxylin"
    driver.run_segmentation()
    add_child(driver.widget, "dab")
    summary = driver.measure_objects("Per frame")
    assert summary["object_count"].tolist() == [2]
    assert summary["dab_area_fraction"] == pytest.approx([stained.mean()], rel=0.1)
    recipe = save_recipe(driver, choose_file(tmp_path / "recipe.json"))
    assert_tables_equal(summary, gmm.segment(pixels, recipe).objects().summary)


@pytest.mark.usefixtures("hidden_viewer")
def test_sorted_rows_and_objects_select_each_other_through_time(viewer, dock_widget):
    truth = np.stack([NUCLEI, np.zeros_like(NUCLEI), NUCLEI | make_discs(5, (56, 10))])
    image = viewer.add_image(
        render_classes(truth),
        name="cells",
        scale=(2, 0.5, 0.5),
        translate=(0, 10, 20),
        units=("min", "um", "um"),
    )
    driver = dock_widget("Threshold")
    driver.widget.time.value = "shared"
    driver.run_segmentation()
    tables = driver.widget.measure.tables
    summary = driver.measure_objects("Per frame")
    assert summary["time_s"].tolist() == [0, 120, 240]
    assert tables.plot.curve.yData.tolist() == summary["object_count"].tolist() == [2, 0, 3]

    table = driver.measure_objects()
    view = tables.view
    view.sortByColumn(list(table).index("pixels"), Qt.SortOrder.AscendingOrder)
    position = view.visualRect(view.model().index(0, 0)).center()
    driver.qtbot.mouseClick(view.viewport(), Qt.MouseButton.LeftButton, pos=position)
    expected_point = image.data_to_world((2, 56, 10))
    assert viewer.dims.current_step[0] == 2
    assert viewer.scene.camera.center[-2:] == pytest.approx(expected_point[1:], abs=0.3)
    np.testing.assert_allclose(viewer.layers["selected object"].data, [(2, 56, 10)], atol=0.5)
    objects = viewer.layers["cells objects"]
    assert (viewer.layers.selection.active, objects.selected_label) == (objects, 5)

    click_canvas(viewer, image.data_to_world((2, 42, 58)))
    assert table["object"][view.selected_row] == 4
    assert "selected object" not in viewer.layers
    objects.selected_label = 3
    assert table["object"][view.selected_row] == 3
    click_canvas(viewer, image.data_to_world((2, 2, 70)))
    assert view.selected_row is None


def test_edits_of_objects_layer_are_measured_and_keep_numbers(viewer, dock_widget):
    viewer.add_image(render_classes(NUCLEI), name="cells")
    driver = dock_widget("Threshold")
    driver.run_segmentation()
    driver.measure_objects(split=True)
    measure = driver.widget.measure
    objects = viewer.layers["cells objects"]
    objects.fill((18, 20), 0)
    objects.paint((42, 58), 9)
    driver.wait_until_idle()
    table = measure.tables.current_table.columns
    assert table["object"].tolist() == [2, 9]
    assert table["pixels"].tolist() == np.bincount(objects.data.ravel())[[2, 9]].tolist()
    objects.undo()
    driver.wait_until_idle()
    assert measure.tables.current_table.columns["object"].tolist() == [2]
    assert driver.widget.summary.label.value.startswith("1 object,")
    viewer.layers.remove(objects)
    assert driver.measure_objects(split=False)["object"].tolist() == [1, 2]


def test_any_labels_layer_is_measured_without_run(viewer, dock_widget):
    instances = 7 * label(NUCLEI)
    layer = viewer.add_labels(instances, name="other plugin", features={"score": [1, 2, 3]})
    driver = dock_widget()
    widget = driver.widget
    fields = widget.measure.fields
    assert driver.measure_objects()["object"].tolist() == [7, 14]

    second_image = viewer.add_image(render_classes(SPOTS, 1), name="second")
    image = viewer.add_image(render_classes(NUCLEI), scale=(2, 2), units=("um", "um"))
    widget.image.value = image
    fields.intensity_images.value = [second_image]
    table = driver.measure_objects()
    expected = regionprops_table(
        instances, np.dstack([image.data, second_image.data]), ["area", "intensity_mean"], spacing=2
    )
    np.testing.assert_allclose(table["area_um2"], expected["area"])
    np.testing.assert_allclose(table["mean_intensity"], expected["intensity_mean-0"])
    np.testing.assert_allclose(table["mean_intensity_second"], expected["intensity_mean-1"])
    assert list(layer.features) == ["score"]
    assert len(viewer.layers) == 3

    fields.labels.value = viewer.add_labels(SPOTS.astype(np.uint8), name="mask")
    fields.parents.value = layer
    assert driver.measure_objects()["parent_object"].tolist() == [7, 14, 14, 0]
    assert driver.measure_objects("Parents")["child_count"].tolist() == [1, 2]
    assert viewer.layers["mask objects"].data.max() == 4

    fields.labels.value = layer
    fields.parents.value = None
    movie = render_classes(make_moving_disc(3))
    widget.image.value = viewer.add_image(movie, name="movie")
    expected_means = [frame[instances == value].mean() for frame in movie for value in (7, 14)]
    np.testing.assert_allclose(driver.measure_objects()["mean_intensity"], expected_means)
    widget.image.value = viewer.add_image(np.zeros((9, 9)), name="small")
    assert "mean_intensity" not in driver.measure_objects()
    assert "'small' has another extent" in widget.measure.runner.message_label.value
