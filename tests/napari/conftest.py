"""Fixtures that create a napari viewer and dock the plugin's widgets in it."""

import gc
from functools import cache
from importlib import import_module

import pytest

# Lazy, because pytest also loads this file on machines where Qt cannot start.
lazy from napari.components import ViewerModel
lazy from npe2 import PluginManager
lazy from qtpy.QtCore import QCoreApplication, QEvent
lazy from qtpy.QtWidgets import QFileDialog, QFrame
lazy from viewer_driver import WidgetDriver
lazy from vispy.io import load_spatial_filters

lazy from napari_gmm._napari.widgets.segmentation_widgets import LocalGmmWidget, ThresholdWidget


@pytest.fixture(scope="session")
def _discover_plugins():
    PluginManager.instance().discover(include_npe1=True)


@pytest.fixture(scope="module")
def _cache_viewer_setup(_discover_plugins):
    """Skip the work that napari repeats, with the same result, for every viewer and layer."""
    import_module("napari._qt.qt_main_window")
    load_cached_filters = cache(load_spatial_filters)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PluginManager, "discover", lambda *_, **__: 0)
        for module_name in ("vispy.visuals.image", "vispy.visuals.volume"):
            patch.setattr(f"{module_name}.load_spatial_filters", load_cached_filters)
        # napari calls gc.collect() after each test and each layer removal. Frozen objects,
        # which include all imported modules, are not traversed.
        gc.freeze()
        yield
        gc.unfreeze()


@pytest.fixture
def viewer(request, _cache_viewer_setup, qapp):
    """A viewer without a window, or `hidden_viewer` if the test uses that fixture too.

    A window and its OpenGL layers take most of the time of a test.
    """
    if "hidden_viewer" in request.fixturenames:
        return request.getfixturevalue("hidden_viewer")
    return ViewerModel()


@pytest.fixture
def hidden_viewer(_cache_viewer_setup, make_napari_viewer, monkeypatch):
    """A hidden viewer with a real canvas, but without a stylesheet or layer controls.

    Those two are slow to build and only affect the window's appearance. See `visible_viewer`.
    """
    monkeypatch.setattr("napari._qt.qt_main_window.get_stylesheet", lambda *_, **__: "")
    monkeypatch.setattr(
        "napari._qt.layer_controls.qt_layer_controls_container.create_qt_layer_controls",
        lambda layer: QFrame(),
    )
    return make_napari_viewer()


@pytest.fixture
def visible_viewer(_cache_viewer_setup, make_napari_viewer):
    """An unmodified viewer, shown at the size of a laptop screen.

    A module or class selects it by overriding `viewer` with a fixture that returns it.
    """
    viewer = make_napari_viewer(show=True)
    viewer.window.resize(1366, 740)
    return viewer


@pytest.fixture
def dock_widget(viewer, qtbot):
    """Return a function that docks a widget by name, as napari's menu does, and returns its driver.

    The widgets' background tasks are cancelled and awaited after the test.
    """
    drivers = []
    undocked_widgets = []

    def dock_widget(name="Local GMM"):
        if hasattr(viewer, "window"):
            _, widget = viewer.window.add_plugin_dock_widget("napari-gmm", name)
        else:
            widget = {"Local GMM": LocalGmmWidget, "Threshold": ThresholdWidget}[name](viewer)
            undocked_widgets.append(widget)
            for event_name in ("inserted", "removed", "reordered", "renamed"):  # as a dock does
                viewer.layers.events[event_name].connect(widget.reset_choices)
        drivers.append(WidgetDriver(viewer, widget, qtbot))
        return drivers[-1]

    yield dock_widget
    for driver in drivers:
        driver.stop_runners()
    for widget in undocked_widgets:
        widget.native.deleteLater()
        QCoreApplication.sendPostedEvents(widget.native, QEvent.Type.DeferredDelete)


@pytest.fixture
def choose_file(monkeypatch):
    """Return a function that makes subsequent file dialogs return `path`."""

    def choose_file(path):
        for method_name in ("getOpenFileName", "getSaveFileName"):
            monkeypatch.setattr(QFileDialog, method_name, lambda *_: (str(path), ""))
        return path

    return choose_file
