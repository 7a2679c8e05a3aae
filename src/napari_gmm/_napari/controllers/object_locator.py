"""Maps a table row to its place in the viewer, and a position in the viewer to its row."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Labels, Points

from napari_gmm._napari.layers.removal import remove_layer
from napari_gmm._napari.layers.snapshot import LayerSnapshot
from napari_gmm._utils.axis_codes import FRAME_AXES, SPACE_AXES, select_axes

_MARKER_NAME = "selected object"
_MARKER_SCALE = 1.6  # times the object's diameter
_MARKER_MARGIN = 8  # pixels, so that the marker of a spot is visible


class ObjectLocator:
    """Locates the rows of tables that were measured on `snapshot` with `spacing`."""

    def __init__(
        self, viewer: ViewerModel, snapshot: LayerSnapshot, spacing: Sequence[float] | None
    ) -> None:
        self._viewer = viewer
        self._snapshot = snapshot
        space_axes = select_axes(snapshot.layer_axes, SPACE_AXES)
        self._spacing = dict(zip(space_axes, spacing or [1.0] * len(space_axes), strict=True))
        self._marker: Points | None = None

    def show_row(self, table: Mapping[str, Any], row: int) -> None:
        """Go to the frame of `row`. If it is an object, also center and mark it."""
        viewer = self._viewer
        snapshot = self._snapshot
        pixel = snapshot.get_current_pixel(viewer).astype(float)
        frame = [column[row] for column in self._get_frame_columns(table)]
        pixel[snapshot.find_axis_indices(FRAME_AXES)] = frame
        for code, spacing in self._spacing.items():
            if (centroids := _find_column(table, f"centroid_{code.lower()}")) is not None:
                pixel[snapshot.layer_axes.index(code)] = centroids[row] / spacing
        pixel[:-2] = pixel[:-2].round()
        world = (snapshot.transform.convert_matrix(viewer.layers.units) @ np.r_[pixel, 1])[:-1]
        point = np.array(viewer.dims.point, float)
        shared_ndim = min(len(point), len(world))
        point[-shared_ndim:] = world[-shared_ndim:]
        viewer.dims.point = tuple(point.tolist())
        if (diameters := _find_column(table, "diameter")) is not None:
            viewer.scene.camera.center = tuple(point[list(viewer.dims.displayed)].tolist())
            self._mark_object(pixel, diameters[row] / list(self._spacing.values())[-1])

    def find_row(self, table: Mapping[str, Any], object_number: int) -> int | None:
        """Return the row of an object, preferably in the displayed frame, or None."""
        rows = np.flatnonzero(table["object"] == object_number)
        frame = self._snapshot.get_current_frame(self._viewer)
        is_displayed = np.ones(len(rows), bool)
        for column, index in zip(self._get_frame_columns(table), frame, strict=True):
            is_displayed &= column[rows] == index
        return int(rows[is_displayed.argmax()]) if len(rows) else None

    def remove_marker(self) -> None:
        marker = self._marker
        self._marker = None
        if marker is not None and marker in self._viewer.layers:
            remove_layer(self._viewer, marker)

    def _get_frame_columns(self, table: Mapping[str, Any]) -> list[Any]:
        image_columns = (table[name] for name in table if name.rstrip("_0123456789") == "image")
        frame_axes = select_axes(self._snapshot.layer_axes, FRAME_AXES)
        return [table["t"] if code == "T" else next(image_columns) for code in frame_axes]

    def _mark_object(self, pixel: np.ndarray, diameter: float) -> None:
        snapshot = self._snapshot
        alignment = snapshot.align_output(snapshot.label_axes)
        label_pixel = pixel[snapshot.find_axis_indices(SPACE_AXES + FRAME_AXES)]
        data = np.array([alignment.insert_singleton_entries(label_pixel.tolist(), 0)])
        layers = self._viewer.layers
        if self._marker is None or self._marker not in layers:
            self._marker = Points(
                data,
                name=_MARKER_NAME,
                face_color="transparent",
                border_color="yellow",
                border_width=0.03,
                blending="translucent_no_depth",
                **alignment.transform.get_layer_options(),
            )
            selection = list(layers.selection)
            self._viewer.add_layer(self._marker)
            layers.selection = selection
        self._marker.data = data
        self._marker.size = _MARKER_SCALE * diameter + _MARKER_MARGIN


def get_clicked_object(layer: Labels, event: Any) -> int:
    """Return the value of `layer` at the position of a mouse event, or 0 outside it."""
    value = layer.get_value(
        event.position,
        view_direction=event.view_direction,
        dims_displayed=event.dims_displayed,
        world=True,
    )
    return int((value[1] if isinstance(value, tuple) else value) or 0)  # a pyramid adds its level


def _find_column(table: Mapping[str, Any], quantity: str) -> Any:
    """Return the column of `quantity` with any unit suffix, or None."""
    return next((table[name] for name in table if f"{name}_".startswith(f"{quantity}_")), None)
