"""The live preview and the inspector."""

import numpy as np
import pytest
from napari.utils.theme import get_theme
from phantoms import compute_agreement, make_moving_disc, make_off_center_disc, render_classes
from viewer_driver import LAYER_TRANSFORM, BlockingTimeSeries

from napari_gmm._napari.controllers import frame_task, preview_controller
from napari_gmm._rendering.palette import CLASS_COLORS


def open_inspector(driver):
    """Show the widget with only the inspector open, so that its plots receive mouse events."""
    for name, section in driver.widget.folds.items():
        section.set_open(name == "Inspect")
    driver.widget.native.resize(380, 700)
    driver.widget.native.show()
    driver.qtbot.wait(50)  # for the layout
    return driver.widget.inspector


def read_table_cells(table_view):
    model = table_view.model()
    columns = range(model.columnCount())
    return [
        [model.data(model.index(row, column)) for column in columns]
        for row in range(model.rowCount())
    ]


@pytest.mark.parametrize("time_mode", ["independent", "smooth"])
def test_preview_updates_with_slider_and_matches_run(viewer, dock_widget, time_mode):
    time_series = BlockingTimeSeries(render_classes(make_moving_disc()))
    image = viewer.add_image(time_series.data, name="cells", scale=(30, 2, 2), translate=(60, 5, 5))
    driver = dock_widget()
    driver.widget.axes.value = "TYX"
    driver.widget.time.value = time_mode
    driver.widget.preview.value = True
    driver.wait_until_idle()
    previews_by_frame = {}
    for frame_index in (4, 1):
        # The alternatives of the previous frame read that frame in the background.
        driver.wait_until(lambda: not driver.widget.correction.alternatives.is_busy)
        time_series.read_frame_indices.clear()
        viewer.dims.set_current_step(0, frame_index)
        driver.wait_until_idle()
        preview = viewer.layers["cells preview"]
        assert preview.data_to_world((0, 3, 4)) == image.data_to_world((frame_index, 3, 4))
        assert time_mode == "smooth" or set(time_series.read_frame_indices) == {frame_index}
        assert f"Frame {frame_index}" in driver.widget.inspector.status.value
        previews_by_frame[frame_index] = preview.data[0]
    labels = driver.run_segmentation()
    assert "cells preview" not in viewer.layers
    for frame_index, preview_labels in previews_by_frame.items():
        assert compute_agreement(preview_labels, make_moving_disc()[frame_index]) > 0.99
        np.testing.assert_array_equal(labels.data[frame_index], preview_labels)


@pytest.mark.usefixtures("hidden_viewer")
def test_preview_updates_on_edits_and_discards_stale_requests(viewer, dock_widget):
    time_series = BlockingTimeSeries(render_classes(make_moving_disc(1)))
    viewer.add_image(time_series.data, name="cells")
    mask = viewer.add_labels(np.ones((64, 80), np.uint8))
    driver = dock_widget()
    driver.widget.mask.value = mask
    time_series.allow_frames([])
    driver.widget.preview.value = True
    driver.wait_until(lambda: driver.widget.preview_controller.runner.is_busy)
    backgrounds = []
    driver.widget.preview_controller.frame_inspected.connect(
        lambda inspection: backgrounds.append(inspection.result.settings.background)
    )
    driver.widget.background.value = "bright"
    driver.wait_until(lambda: driver.widget.preview_controller.runner.has_pending_task)
    time_series.allow_frames([0])
    driver.wait_until_idle()
    assert set(backgrounds) == {"bright"}
    preview = viewer.layers["cells preview"]
    assert viewer.layers.selection.active is mask
    assert preview.data[0, 5, 70] == 1
    mask.paint((5, 70), 0)
    driver.wait_until_idle()
    assert preview.data[0, 5, 70] == 0
    mask.undo()
    driver.wait_until_idle()
    assert preview.data[0, 5, 70] == 1
    driver.widget.window.value = 0
    driver.wait_until_idle()
    assert "Window" in driver.message
    assert preview not in viewer.layers
    driver.widget.window.value = None
    driver.wait_until_idle()
    viewer.layers.remove("cells preview")
    assert not driver.widget.preview.value


class TestVisibleViewer:
    @pytest.fixture
    def viewer(self, visible_viewer):
        return visible_viewer

    def test_preview_of_large_frame_is_cropped_to_viewport(self, viewer, dock_widget, monkeypatch):
        for module in (preview_controller, frame_task):
            monkeypatch.setattr(module, "MAX_PREVIEW_PIXELS", 50**2)
        image = viewer.add_image(
            render_classes(make_off_center_disc()), name="cells", **LAYER_TRANSFORM
        )
        driver = dock_widget("Threshold")
        driver.widget.preview.value = True
        driver.wait_until_idle()
        viewer.scene.camera.center = image.data_to_world((40, 55))
        viewer.scene.camera.zoom *= 6
        viewer.screenshot(flash=False)
        driver.wait_until_idle()
        preview = viewer.layers["cells preview"]
        top, left = np.round(image.world_to_data(preview.data_to_world((0, 0)))).astype(int)
        preview_labels = preview.data
        height, width = preview_labels.shape
        assert top < 40 < top + height < 64
        assert 0 < left < 55 < left + width
        np.testing.assert_array_equal(
            driver.run_segmentation().data[top : top + height, left : left + width], preview_labels
        )


@pytest.mark.parametrize("is_preview_enabled", [False, True])
def test_threshold_drag_updates_labels_and_reset_restores_them(
    viewer, dock_widget, is_preview_enabled
):
    intensity_levels = make_off_center_disc(radius=25) + 0.6 * make_off_center_disc(radius=12)
    viewer.add_image(render_classes(intensity_levels), name="cells")
    driver = dock_widget("Threshold")
    automatic_labels = driver.run_segmentation().data
    driver.widget.preview.value = is_preview_enabled
    driver.wait_until_idle()
    inspector = open_inspector(driver)
    layer = viewer.layers[-1]
    initial_threshold = inspector.histogram_plot.threshold_lines[0].value()
    dragged_threshold, truth = (
        (230, make_off_center_disc(radius=12))
        if initial_threshold < 200
        else (150, make_off_center_disc(radius=25))
    )
    driver.drag_mouse(
        inspector.histogram_plot,
        initial_threshold,
        (initial_threshold + dragged_threshold) / 2,
        dragged_threshold,
    )
    assert driver.widget.thresholds.value == pytest.approx((dragged_threshold,), abs=3)
    assert compute_agreement(layer.data, truth) > 0.99
    driver.click_button(inspector.automatic)
    np.testing.assert_array_equal(layer.data, automatic_labels)
    assert inspector.histogram_plot.threshold_lines[0].value() == initial_threshold


def test_inspector_plots_and_class_table_match_frame_records(viewer, dock_widget):
    truth = make_moving_disc(8)
    truth[6] = False
    pixels = render_classes(truth)
    pixels[6] = 100
    viewer.add_image(pixels, name="cells", scale=(30, 0.5, 0.5), units=("s", "um", "um"))
    driver = dock_widget()
    labels = driver.run_segmentation()
    inspector = open_inspector(driver)
    frame_index = viewer.dims.current_step[0]
    label, mean, _, area, _ = read_table_cells(inspector.class_table_view)[1]
    record = driver.widget.get_run_state().result.frames[frame_index]
    assert (label, float(mean)) == ("1", pytest.approx(record.means[1, 0], abs=0.1))
    assert float(area) == pytest.approx(labels.data[frame_index].sum() / 4, abs=0.1)

    curve = inspector.histogram_plot.class_curves[1]
    assert curve.opts["pen"].color().name() == CLASS_COLORS[1]
    assert np.round(labels.get_color(1)[:3] * 255).tolist() == [
        *curve.opts["pen"].color().getRgb()[:3]
    ]
    sqrt_scale_peak = curve.yData.max()
    inspector.log.value = True
    assert curve.yData.max() > sqrt_scale_peak
    viewer.theme = "light"
    assert inspector.histogram_plot.backgroundBrush().color().name() == (
        get_theme("light").background.as_hex(format="long")
    )
    np.testing.assert_array_equal(inspector.energy_plot.curve.yData, record.energy)

    inspector.tabs.setCurrentIndex(2)
    np.testing.assert_array_equal(
        inspector.time_plot.label_curves[1].yData[:6], labels.data[:6].sum((1, 2)) / 4
    )
    assert inspector.time_plot.flagged_frame_markers.getData()[0].tolist() == [6]
    driver.qtbot.wait(50)
    driver.drag_mouse(inspector.time_plot, 6)
    assert viewer.dims.point[0] == 180
    assert "one class" in inspector.status.value
