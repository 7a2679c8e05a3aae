"""Viewer sessions that run in a subprocess, because a failure terminates the interpreter.

Each subprocess takes seconds to start, so each one covers several scenarios.
"""

import os
import subprocess
import sys
from pathlib import Path

import zarr

PREAMBLE = """
import os, sys, napari, dask.array as da, numpy as np
from qtpy.QtCore import QCoreApplication, QEvent, QEventLoop, QTimer

def process_events(duration_ms):
    loop = QEventLoop()
    QTimer.singleShot(duration_ms, loop.quit)
    loop.exec()

def wait_until(condition):
    while not condition():
        process_events(20)
    process_events(200)  # the dock and the canvas repaint

def dock_widget(viewer, name):
    return viewer.window.add_plugin_dock_widget("napari-gmm", name)[1]
"""
REMOVE_LAYERS_PAINT_AND_KILL = """
from phantoms import make_moving_disc, make_off_center_disc, render_classes

def click_button(button):
    button.native.click()
    wait_until(lambda: not widget.busy)

viewer = napari.Viewer()
widget = dock_widget(viewer, "Local GMM")

# Removing layers after the dock has repainted must not crash a later draw.
viewer.add_image(render_classes(make_off_center_disc((512, 512))), name="cells")
widget.folds["Measure"].set_open(True)
click_button(widget.run)
click_button(widget.measure.objects)
click_button(widget.outputs["histogram"])
click_button(widget.run)
click_button(widget.measure.objects)
assert "cells histogram" not in viewer.layers

for checkbox in widget.outputs.values():
    checkbox.value = False
for name in ("unpainted", "painted"):
    pixels = da.from_array(render_classes(make_moving_disc(2)))
    widget.image.value = viewer.add_image(pixels, name=name)
    click_button(widget.run)
    print(viewer.layers[f"{name} labels"].data.store.root, flush=True)
viewer.layers["painted labels"].paint((0, 3, 3), 9)
os._exit(0)
"""
CLOSE_VIEWER_AND_EXIT_DURING_RUNS = """
viewer = napari.Viewer(show=False)
viewer.add_labels(np.ones((30, 64, 80), np.int32))  # napari colors these in a parallel kernel
assert "napari_gmm" not in sys.modules, "starting napari must not import the plugin"

from phantoms import compute_agreement, make_moving_disc, render_classes
from viewer_driver import BlockingTimeSeries

# Two runs and napari's parallel kernel execute concurrently.
truth = make_moving_disc(30)
viewer.layers[0].data = truth.astype(np.int32)
widgets = {}
for name in ("Threshold", "Local GMM"):
    viewer.add_image(da.from_array(render_classes(truth), (1, -1, -1)), name=name)
    widgets[name] = dock_widget(viewer, name)
for widget in widgets.values():
    widget.run.native.click()
while any(widget.run_controller.is_busy for widget in widgets.values()):
    viewer.dims.set_current_step(-3, (viewer.dims.current_step[-3] + 1) % 30)
    QCoreApplication.processEvents()
for name in widgets:
    assert compute_agreement(viewer.layers[f"{name} labels"].data, truth) > 0.99

# A second viewer is closed while its run and its frame inspection are blocked.
visible_viewer = napari.Viewer()
series = BlockingTimeSeries(render_classes(make_moving_disc(5)))
visible_viewer.add_image(series.data, name="series")
widget = dock_widget(visible_viewer, "Local GMM")
runners = (widget.runner, widget.preview_controller.runner)
series.allow_frames([])
widget.run.native.click()
wait_until(lambda: "series labels" in visible_viewer.layers and runners[1].is_busy)
visible_viewer.close()
QCoreApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
series.allow_frames(range(5))
wait_until(lambda: not any(runner.is_busy for runner in runners))

widgets["Local GMM"].run.native.click()  # the interpreter exits during this run
"""


def run_session(script, temporary_directory, **environment_variables):
    """Run `script`, assert that it exits without errors, and return its standard output."""
    environment = os.environ | environment_variables
    environment["TMPDIR"] = str(temporary_directory)
    environment["NAPARI_CONFIG"] = str(temporary_directory / "napari.yaml")
    process = subprocess.run(
        [sys.executable, "-c", PREAMBLE + script],
        cwd=Path(__file__).parents[1],
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stderr
    assert "Traceback" not in process.stderr
    assert "deleted" not in process.stderr
    return process.stdout


def test_close_and_exit_during_runs_succeed_with_workqueue_threading_layer(tmp_path):
    run_session(CLOSE_VIEWER_AND_EXIT_DURING_RUNS, tmp_path, NUMBA_THREADING_LAYER="workqueue")
    assert not list(tmp_path.glob("*.zarr"))


def test_layer_removal_succeeds_and_only_painted_stores_persist_after_kill(
    viewer, dock_widget, tmp_path, monkeypatch
):
    output = run_session(REMOVE_LAYERS_PAINT_AND_KILL, tmp_path)
    unpainted_path, painted_path = map(Path, output.splitlines()[-2:])
    assert unpainted_path.exists()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    viewer.add_image(zarr.open_array(painted_path))
    dock_widget("Threshold").run_segmentation()
    assert not unpainted_path.exists()
    assert zarr.open_array(painted_path)[0, 3, 3] == 9
