"""The "Not right?" section: alternatives, the outline's offset, and their use on a directory."""

from threading import Event

import numpy as np
import pytest
import tifffile
from scipy.ndimage import gaussian_filter

import napari_gmm as gmm
from napari_gmm._napari.controllers import segmentation_task
from napari_gmm._napari.controllers.code_export import get_settings_to_save
from napari_gmm._rendering.comparison import ADDED_COLOR, REMOVED_COLOR, draw_comparison

_Y, _X = np.mgrid[:96, :128]
DISCS = np.hypot(_Y % 32 - 16, _X % 32 - 16) < 8
BRIGHT_DISCS = DISCS & ((_Y // 32 + _X // 32) % 2 == 0)


def render_discs(seed=0, exposure=1.0):
    signal = gaussian_filter(100.0 + 60 * DISCS + 300 * BRIGHT_DISCS, 1)
    return np.random.default_rng(seed).normal(exposure * signal, 3).astype(np.float32)


def wait_for_thumbnails(driver):
    row = driver.widget.correction.alternatives
    driver.wait_until(lambda: not (driver.widget.busy or row.is_busy))
    assert row.thumbnails, row.placeholder.value
    return row


@pytest.mark.parametrize("method", ["Local GMM", "Threshold"])
def test_click_adopts_alternative_for_all_frames_and_saved_settings(viewer, dock_widget, method):
    movie = np.stack([render_discs(0), render_discs(1)])
    viewer.add_image(movie)
    viewer.dims.set_current_step(0, 1)
    driver = dock_widget(method)
    widget = driver.widget
    labels = driver.run_segmentation()
    automatic_labels = labels.data.copy()
    automatic_settings = get_settings_to_save(widget.fields)
    alternatives = gmm.segment(movie, automatic_settings).compute_alternatives(1)
    row = wait_for_thumbnails(driver)
    for button, alternative in zip(row.buttons, alternatives, strict=False):
        assert button.text().split() == alternative.name.split()
        button.click()
        wait_for_thumbnails(driver)
        assert [other for other in row.buttons if other.isChecked()] == [button]
        np.testing.assert_array_equal(labels.data, alternative.result.labels)
        saved_result = gmm.segment(movie, get_settings_to_save(widget.fields))
        np.testing.assert_array_equal(labels.data, saved_result.labels)
    button.click()
    driver.wait_until_idle()
    np.testing.assert_array_equal(labels.data, automatic_labels)
    wait_for_thumbnails(driver).buttons[0].click()
    driver.run_segmentation()
    driver.click_button(widget.correction.reset)
    assert get_settings_to_save(widget.fields) == automatic_settings
    np.testing.assert_array_equal(labels.data, automatic_labels)


def test_labels_follow_slider_and_diameter(viewer, dock_widget):
    image = viewer.add_image(render_discs(), scale=(0.5, 0.5), units=("um", "um"))
    driver = dock_widget()
    widget = driver.widget
    labels = driver.run_segmentation()
    automatic_size = labels.data.sum()
    for position in (2, 5, 10):  # faster than the runs
        widget.boundary_offset.slider.setValue(position)
    driver.wait_until_idle()
    assert labels.data.sum() > automatic_size
    expected = gmm.local_gmm(image.data, boundary_offset=0.5)
    np.testing.assert_array_equal(labels.data, expected.labels)
    np.testing.assert_array_equal(viewer.layers[-2].data, expected.memberships[1])

    assert widget.correction.diameter_caption.value == "Diameter (µm)"
    driver.qtbot.keyClicks(widget.object_diameter.native, "8\r")
    driver.wait_until_idle()
    assert widget.get_run_state().result.settings.object_diameter == 8
    widget.classes.value = 3
    assert not widget.boundary_offset.enabled
    assert driver.run_segmentation().data.max() == 2


def test_repeated_run_shows_labels_first_and_cancel_removes_stale_layers(
    viewer, dock_widget, monkeypatch
):
    image = viewer.add_image(render_discs(), name="cells")
    driver = dock_widget()
    widget = driver.widget
    labels = driver.run_segmentation()
    automatic_labels = labels.data
    is_released = Event()
    monkeypatch.setattr(
        segmentation_task, "build_histogram_spec", lambda *_: is_released.wait(60) and None
    )
    widget.boundary_offset.value = -0.5
    driver.wait_until(lambda: labels.data is not automatic_labels)
    driver.click_button(widget.runner.cancel_button)
    is_released.set()
    assert [layer.name for layer in viewer.layers] == ["cells", "cells labels"]
    assert widget.get_run_state().is_complete
    expected = gmm.local_gmm(image.data, boundary_offset=-0.5)
    np.testing.assert_array_equal(labels.data, expected.labels)


def test_comparison_marks_added_and_removed_pixels():
    rendered = draw_comparison(np.zeros((1, 3)), np.array([[1, 0, 0]]), np.array([[0, 1, 0]]))
    expected = 0.75 * np.array([[ADDED_COLOR, REMOVED_COLOR, (0, 0, 0)]])
    np.testing.assert_allclose(np.asarray(rendered), expected, atol=1)


@pytest.mark.usefixtures("hidden_viewer")
@pytest.mark.parametrize("has_dim_objects", [False, True])
def test_batch_uses_strokes_and_camera_fields(viewer, dock_widget, tmp_path, has_dim_objects):
    gain = (0.6 + 0.8 * _X / 128).astype(np.float32)
    viewer.add_image(render_discs() * gain + 50)
    driver = dock_widget()
    widget = driver.widget
    widget.flat_field.value = viewer.add_image(gain)
    widget.dark_level.value = 50
    scribbles = widget.correction.add_scribbles_layer()
    scribbles.brush_size = 7
    scribbles.paint((16, 16), 2)
    scribbles.paint((32, 32), 1)
    scribbles.paint((16, 48), 1 + has_dim_objects)
    driver.run_segmentation()
    (tmp_path / "in").mkdir()
    tifffile.imwrite(tmp_path / "in" / "a.tif", render_discs(1, exposure=2.5) * gain + 50)
    driver.click_button(widget.use_on_folder)
    _, batch = viewer.window.add_plugin_dock_widget("napari-gmm", "Batch")
    batch.folder.value = tmp_path / "in"
    batch.output.value = tmp_path / "out"
    batch.run.native.click()
    driver.wait_until(lambda: not batch.runner.is_busy)
    assert "1 segmented" in batch.runner.message_label.value
    labels = gmm.read(tmp_path / "out" / "a_labels.tif").data
    expected_centers = (DISCS if has_dim_objects else BRIGHT_DISCS)[16::32, 16::32]
    np.testing.assert_array_equal(labels[16::32, 16::32], expected_centers)
    assert not labels[::32].any()  # the rows between the discs
    camera_fields = {"flat_field": gain, "dark_field": 50}
    model = gmm.local_gmm(viewer.layers[0].data, scribbles=scribbles.data, **camera_fields).model
    expected = model.adapt_to_image(gmm.read(tmp_path / "in" / "a.tif"), **camera_fields)
    np.testing.assert_array_equal(labels, expected.labels)
    widget.image.value = viewer.add_image(tifffile.imread(tmp_path / "in" / "a.tif"), name="a")
    driver.click_button(widget.reuse.buttons["Adapt model"])
    np.testing.assert_array_equal(viewer.layers["a labels"].data, labels)
    (flat_field_path,) = (tmp_path / "out").glob("flat_field_*")
    np.testing.assert_array_equal(gmm.read(flat_field_path).data, gain)
