"""Outputs that are written to disk during a run, and interrupted runs."""

import errno
import os

import numpy as np
import pytest
import zarr
from phantoms import compute_agreement, make_moving_disc, make_off_center_disc, render_classes
from viewer_driver import BlockingTimeSeries

import napari_gmm as gmm
from napari_gmm._napari.controllers import request
from napari_gmm._napari.layers import disk_store

FRAME_COUNT = 40


@pytest.fixture
def series(viewer, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    series = BlockingTimeSeries(render_classes(make_moving_disc(FRAME_COUNT)))
    viewer.add_image(series.data, name="cells")
    viewer.dims.set_current_step(0, 20)
    yield series
    series.allow_frames(range(FRAME_COUNT))


def start_blocked_run(driver, series):
    """Start a run that can read only the displayed frame, and wait until its labels are drawn."""
    driver.widget.time.value = "independent"  # the default reads reference frames first
    series.allow_frames([20])
    driver.click_button(driver.widget.run, wait=False)
    driver.wait_until(lambda: "cells labels" in driver.viewer.layers)
    labels = driver.viewer.layers["cells labels"]
    driver.wait_until(lambda: bool(labels._slice.image.raw.any()))
    return labels


@pytest.mark.usefixtures("hidden_viewer")
def test_displayed_frame_is_computed_first_and_complete_labels_are_editable(
    viewer, dock_widget, series
):
    driver = dock_widget()
    labels = start_blocked_run(driver, series)
    assert isinstance(labels.data, zarr.Array)
    assert not labels.editable
    assert not labels.data[0].any()
    series.allow_frames([5, 20])
    viewer.dims.set_current_step(0, 5)
    series.allow_frames([5, *range(20, FRAME_COUNT)])
    driver.wait_until(lambda: bool(labels.data[5].any()))
    series.allow_frames(range(FRAME_COUNT))
    driver.wait_until_idle()
    result = gmm.local_gmm(series.pixels, axes="TYX", time="independent")
    np.testing.assert_array_equal(labels.data[:], result.labels)
    assert labels.editable

    series.read_frame_indices.clear()
    memberships = viewer.layers["cells membership"].data
    np.testing.assert_array_equal(memberships[7:9, ::-2], result.memberships[1, 7:9, ::-2])
    assert set(series.read_frame_indices) <= {7, 8}


def test_cancel_stops_run_and_marks_labels_unfinished(viewer, dock_widget, series):
    driver = dock_widget("Threshold")
    labels = start_blocked_run(driver, series)
    driver.click_button(driver.widget.runner.cancel_button, wait=False)
    driver.wait_until_idle()  # while the worker is still blocked
    assert driver.message == "Cancelled."
    assert labels.name == "cells labels (unfinished)"
    series.allow_frames(range(FRAME_COUNT))
    driver.wait_until(lambda: not driver.widget.runner.is_busy)
    assert np.count_nonzero(labels.data[:].any((1, 2))) <= 2
    driver.click_button(driver.widget.measure.objects)
    assert "Press Run" in driver.widget.measure.runner.message_label.value
    assert driver.run_segmentation() is labels
    assert labels.data[:].any((1, 2)).all()


@pytest.mark.parametrize("removed", ["cells", "cells labels", "dock", "viewer"])
@pytest.mark.usefixtures("hidden_viewer")
def test_removing_layer_dock_or_viewer_cancels_run(viewer, dock_widget, series, removed):
    driver = dock_widget("Threshold")
    data = start_blocked_run(driver, series).data
    if removed == "viewer":
        viewer.close()
    elif removed == "dock":
        viewer.window.remove_dock_widget(driver.widget.native)
    else:
        viewer.layers.remove(removed)
    series.allow_frames(range(FRAME_COUNT))
    driver.wait_until(lambda: not driver.widget.runner.is_busy)
    assert not data[0].any()
    assert "cells histogram" not in viewer.layers


def test_removing_only_layer_during_run_reports_cancellation(viewer, dock_widget, series):
    driver = dock_widget("Threshold")
    driver.widget.axes.value = "ZYX"
    series.allow_frames([])
    driver.click_button(driver.widget.run, wait=False)
    viewer.layers.clear()
    series.allow_frames(range(FRAME_COUNT))
    driver.wait_until_idle()
    assert not viewer.layers
    assert "'cells' was removed" in driver.message


def test_latest_request_supersedes_earlier_ones_during_concurrent_run(viewer, dock_widget, series):
    driver = dock_widget("Threshold")
    viewer.add_image(render_classes(make_moving_disc(FRAME_COUNT)), name="other")
    other_driver = dock_widget()
    other_driver.click_button(other_driver.widget.run, wait=False)
    start_blocked_run(driver, series)
    for background in ("none", "dark", "bright"):
        driver.widget.background.value = background
        driver.click_button(driver.widget.run, wait=False)
    series.allow_frames(range(FRAME_COUNT))
    driver.wait_until_idle()
    other_driver.wait_until_idle()
    assert sum("labels" in layer.name for layer in viewer.layers) == 2
    assert (
        compute_agreement(viewer.layers["cells labels"].data, ~make_moving_disc(FRAME_COUNT)) > 0.99
    )
    assert (
        compute_agreement(viewer.layers["other labels"].data, make_moving_disc(FRAME_COUNT)) > 0.99
    )


def test_full_disk_error_is_displayed(viewer, dock_widget, series, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(disk_store.DiskPyramid, "__setitem__", raise_disk_full)
    driver = dock_widget("Threshold")
    driver.click_button(driver.widget.run)
    assert "No space left" in driver.message
    assert viewer.layers[-1].name == "cells labels (unfinished)"


@pytest.mark.usefixtures("hidden_viewer")
def test_planes_above_max_plane_pixels_are_multiscale(viewer, dock_widget, monkeypatch):
    monkeypatch.setattr(request, "MAX_IN_MEMORY_PIXELS", 100)
    monkeypatch.setattr(disk_store, "MAX_PLANE_PIXELS", 100)
    monkeypatch.setattr(disk_store, "_MAX_CHUNK_SIDE", 16)
    monkeypatch.setattr("napari_gmm._execution.block_grid.MAX_BLOCK_VALUES", 2 * 32 * 32)
    image = viewer.add_image(render_classes(make_off_center_disc()), name="cells")
    driver = dock_widget()
    labels = driver.run_segmentation()
    result = gmm.local_gmm(image.data)
    foreground = viewer.layers["cells membership"].data
    memberships = driver.show_all_components("membership")
    for level, stride in enumerate((1, 4, 16)):
        np.testing.assert_array_equal(labels.data[level], result.labels[::stride, ::stride])
        np.testing.assert_array_equal(foreground[level], result.memberships[1, ::stride, ::stride])
        np.testing.assert_array_equal(
            memberships.data[level], result.memberships[:, ::stride, ::stride]
        )
