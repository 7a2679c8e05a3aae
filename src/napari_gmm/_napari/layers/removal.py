"""Layer removal that avoids a segmentation fault in napari."""

from contextlib import suppress

from napari.components import ViewerModel
from napari.layers import Layer


def remove_layer(viewer: ViewerModel, layer: Layer) -> None:
    """Remove `layer`. The plugin must use this in place of `viewer.layers.remove`."""
    make_canvas_current(viewer)
    viewer.layers.remove(layer)


def make_canvas_current(viewer: ViewerModel) -> None:
    """Make the canvas's OpenGL context current, if the viewer has a canvas.

    napari 0.10.1 deletes the GL objects of a removed layer in whichever context is current. After
    a dock has repainted, that is the window's context, and a later draw segfaults. napari has no
    public access to the canvas widget.
    """
    with suppress(AttributeError, RuntimeError):  # no window, or a deleted one
        viewer.window._qt_viewer.canvas.native.makeCurrent()
