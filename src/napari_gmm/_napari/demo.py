"""The demo: a viewer with a sample image and the Local GMM widget."""

from typing import Any

import napari
from qtpy.QtWidgets import QApplication

from napari_gmm import samples


def run_demo_widget(viewer: napari.Viewer) -> Any:
    """Add the sample, start segmenting it, and return the widget."""
    for data, options, layer_type in samples.bleaching_movie().layers():
        viewer.add_layer(napari.layers.Layer.create(data, options, layer_type))
    _, widget = viewer.window.add_plugin_dock_widget("napari-gmm", "Local GMM")
    widget.run.native.click()
    return widget


def open_demo() -> None:
    """Open the demo viewer, and block until its window is closed."""
    viewer = napari.Viewer(title="napari-gmm demo")
    # At napari's default window size, the dock widgets leave too little space for the canvas.
    if screen := QApplication.primaryScreen():
        bounds = screen.availableGeometry()
        width = min(bounds.width(), 1600)
        height = min(bounds.height() - 60, 950)
        viewer.window.set_geometry(bounds.left(), bounds.top() + 30, width, height)
    run_demo_widget(viewer)
    napari.run()
