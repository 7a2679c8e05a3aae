"""Makes docs/images/*.png by following the docs in a real viewer: python docs/screenshots.py

It needs a display. Without one, put `xvfb-run -a -s "-screen 0 1600x1000x24"` in front.
Names of screenshots as arguments limit it to those.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

import napari_gmm as gmm

IMAGES = Path(__file__).with_name("images")
WINDOW = (1366, 760)


def wait_until_idle(widget):
    """Let the widget finish its work and the window redraw."""
    from qtpy.QtWidgets import QApplication

    idle_since = time.monotonic()
    while time.monotonic() - idle_since < 0.5:
        QApplication.processEvents()
        time.sleep(0.01)
        if widget.busy or widget.correction.alternatives.is_busy:
            idle_since = time.monotonic()


def open_sample(viewer, sample, method="Local GMM"):
    viewer.open_sample("napari-gmm", sample)
    _, widget = viewer.window.add_plugin_dock_widget("napari-gmm", method)
    wait_until_idle(widget)
    return widget


def click_button(widget, button):
    button.native.click()
    wait_until_idle(widget)


def set_up_overview(viewer):
    widget = open_sample(viewer, "bleaching_movie")
    click_button(widget, widget.run)
    return widget


def set_up_bias(viewer):
    viewer.theme = "light"
    widget = set_up_overview(viewer)
    click_button(widget, widget.switcher.buttons["bias"])
    return widget


def set_up_correction(viewer):
    widget = set_up_overview(viewer)
    click_button(widget, widget.switcher.keep)
    widget.correction.alternatives.buttons[0].click()
    wait_until_idle(widget)
    return widget


def measure_nuclei(viewer):
    widget = set_up_overview(viewer)
    widget.measure.form.update({"min_size": 20, "split": True})
    click_button(widget, widget.measure.objects)
    return widget


def set_up_table(viewer):
    widget = measure_nuclei(viewer)
    view = widget.measure.tables.view
    view.select_row(16)
    view.row_activated.emit(16)
    return widget


def set_up_nuclei(viewer):
    widget = measure_nuclei(viewer)
    widget.measure.tables.chooser.value = "Per frame"
    widget.measure.tables.view.column_sorted.emit("mean_intensity")
    return widget


def set_up_volume(viewer):
    widget = open_sample(viewer, "shaded_volume")
    widget.mask.value = viewer.layers["shaded volume mask"]
    click_button(widget, widget.run)
    click_button(widget, widget.measure.classes)
    for role in ("bias", "membership"):
        viewer.layers[f"shaded volume {role}"].visible = True
    viewer.canvas.grid.enabled = True
    wait_until_idle(widget)
    return widget


def set_up_stain(viewer):
    widget = open_sample(viewer, "histology")
    widget.stain.value = "hematoxylin"
    click_button(widget, widget.run)
    dab = gmm.ChildSegmentation(name="dab", settings=gmm.ThresholdSettings(stain="dab"))
    widget.measure.form.update({"min_size": 20, "split": True, "children": [dab]})
    click_button(widget, widget.measure.objects)
    widget.measure.tables.chooser.value = "Per frame"
    return widget


SCREENSHOTS = {
    "viewer": set_up_overview,
    "tutorial-bias": set_up_bias,
    "tutorial-correct": set_up_correction,
    "tutorial-table": set_up_table,
    "nuclei": set_up_nuclei,
    "volume": set_up_volume,
    "stain": set_up_stain,
}


def main(names):
    import napari

    for name in names:
        viewer = napari.Viewer()
        viewer.theme = "dark"
        viewer.window.resize(*WINDOW)
        widget = SCREENSHOTS[name](viewer)
        viewer.fit_to_view()
        wait_until_idle(widget)
        viewer.status, viewer.help = "", ""
        screenshot = Image.fromarray(viewer.screenshot(canvas_only=False, flash=False)).convert(
            "RGB"
        )
        screenshot = screenshot.quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=3000)
        screenshot.save(IMAGES / f"{name}.png", optimize=True)
        viewer.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:  # leaves the user's own napari settings alone
        os.environ["NAPARI_CONFIG"] = str(Path(directory, "settings.yaml"))
        main(sys.argv[1:] or SCREENSHOTS)
