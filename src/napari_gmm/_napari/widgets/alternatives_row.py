"""The thumbnails of other segmentations. A click adopts one, and a second click reverts it."""

import textwrap
from base64 import b64encode
from functools import partial
from html import escape
from typing import Any

from psygnal import Signal
from qtpy.QtCore import QSize, Qt, QTimer
from qtpy.QtGui import QIcon, QPixmap
from qtpy.QtWidgets import QHBoxLayout, QSizePolicy, QToolButton

from napari_gmm._napari.controllers.alternatives_task import (
    AlternativeThumbnail,
    compute_thumbnails,
)
from napari_gmm._napari.controllers.background_runner import BackgroundRunner
from napari_gmm._napari.controllers.frame_task import FrameInspection
from napari_gmm._napari.widgets.input_fields import InputFields
from napari_gmm._napari.widgets.layout import create_column, create_status_label

_BUTTON_COUNT = 4
_ICON_SIZE = QSize(80, 50)
_ROW_HEIGHT = 86
_CAPTION_WIDTH = 13  # characters
_DEBOUNCE_INTERVAL_MS = 250  # so that neither playback nor a series of strokes computes any
_BUTTON_STYLE = (
    "QToolButton { font-size: 10px; padding: 0; border: 2px solid transparent }"
    "QToolButton:checked { border-color: #ffe13c }"
)


class AlternativesRow:
    """Computes the alternatives of the inspected frame in the background, one for each button."""

    adopted = Signal()  # the form has new settings

    def __init__(self, fields: InputFields) -> None:
        self._fields = fields
        self.runner = BackgroundRunner()
        self.thumbnails: list[AlternativeThumbnail] = []
        self.replaced_values: dict[str, Any] = {}  # of every field that a click has changed
        self._inspection: FrameInspection | None = None
        self._selected_index: int | None = None
        self.placeholder = create_status_label()
        self.placeholder.native.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.buttons = [self._create_button(index) for index in range(_BUTTON_COUNT)]
        self.container = create_column([self.placeholder], labels=False)
        self.container.native.setFixedHeight(_ROW_HEIGHT)
        button_layout = QHBoxLayout()
        button_layout.setSpacing(2)
        for button in self.buttons:
            button_layout.addWidget(button)
        self.container.native.layout().addLayout(button_layout)
        self._timer = QTimer(self.container.native)
        self._timer.setSingleShot(True)
        self._timer.setInterval(_DEBOUNCE_INTERVAL_MS)
        self._timer.timeout.connect(self._start_task)
        self.runner.failed.connect(self._show_placeholder)
        self.show_frame(None)

    @property
    def is_busy(self) -> bool:
        return self._timer.isActive() or self.runner.is_result_expected

    def show_frame(self, inspection: FrameInspection | None) -> None:
        """Replace the thumbnails, unless `inspection` is the result of the adopted one."""
        if inspection is not None and self._is_current(inspection):
            return
        self.cancel_task()
        self._inspection = inspection
        self.thumbnails = []
        self._selected_index = None
        if inspection is None or inspection.result.settings.method != self._fields.method:
            self._show_placeholder("Other segmentations appear here after Run.")
        elif inspection.run_state.request.model is not None:
            self._show_placeholder("A model's result has no alternatives. Press Run for some.")
        else:
            self._show_placeholder("Looking for other segmentations…")
            self._timer.start()

    def release_selection(self) -> None:
        """Let the next result have its own alternatives, also if it has the adopted settings."""
        self._selected_index = None
        self._show_selection()

    def cancel_task(self) -> None:
        self._timer.stop()
        self.runner.cancel_task()

    def _is_current(self, inspection: FrameInspection) -> bool:
        previous = self._inspection
        if previous is None or previous.snapshot.layer_id != inspection.snapshot.layer_id:
            return False
        if previous.run_state.result is inspection.run_state.result:
            is_same_frame = previous.record.index == inspection.record.index
            if is_same_frame and (self.thumbnails or self.is_busy):
                return True
        if self._selected_index is None:
            return False
        request = inspection.run_state.request
        previous_request = previous.run_state.request
        changes = self.thumbnails[self._selected_index].changes
        changes = changes | {"boundary_offset": request.settings.boundary_offset}
        return (request.version, request.settings) == (
            previous_request.version,
            previous_request.settings.model_copy(update=changes),
        )

    def _create_button(self, index: int) -> QToolButton:
        button = QToolButton()
        button.setCheckable(True)
        button.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextUnderIcon)
        button.setIconSize(_ICON_SIZE)
        button.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Expanding)
        button.setStyleSheet(_BUTTON_STYLE)
        button.clicked.connect(lambda: self._toggle_alternative(index))
        return button

    def _start_task(self) -> None:
        inspection = self._inspection
        assert inspection is not None
        pixel = inspection.snapshot.get_current_pixel(self._fields.viewer).tolist()
        task = partial(compute_thumbnails, inspection, pixel)
        self.runner.start_task(task, self._show_thumbnails)

    def _show_placeholder(self, text: str) -> None:
        self.placeholder.value = text
        self.placeholder.visible = bool(text)
        for index, button in enumerate(self.buttons):
            button.setVisible(index < len(self.thumbnails))

    def _show_thumbnails(self, thumbnails: list[AlternativeThumbnail]) -> None:
        self.thumbnails = thumbnails
        for button, thumbnail in zip(self.buttons, thumbnails, strict=False):
            pixmap = QPixmap()
            pixmap.loadFromData(thumbnail.png)
            button.setIcon(QIcon(pixmap))
            lines = textwrap.wrap(thumbnail.name, _CAPTION_WIDTH)
            button.setText("\n".join(lines) + "\n" * (len(lines) < 2))  # equal heights
            button.setToolTip(
                f"<b>{escape(thumbnail.name)}</b><br>Yellow is added and red is removed. Click to "
                "use it, and again to go back.<br>"
                f'<img src="data:image/png;base64,{b64encode(thumbnail.png).decode()}">'
            )
        self._show_selection()
        self._show_placeholder("" if thumbnails else "No other segmentation was found.")

    def _show_selection(self) -> None:
        for index, button in enumerate(self.buttons):
            button.setChecked(index == self._selected_index)

    def _toggle_alternative(self, index: int) -> None:
        values: dict[str, Any] = {}
        if self._selected_index is not None:
            values |= self.thumbnails[self._selected_index].original_values
        self._selected_index = None if index == self._selected_index else index
        if self._selected_index is not None:
            values |= self.thumbnails[index].changes
            self.replaced_values = self.thumbnails[index].original_values | self.replaced_values
        self._show_selection()
        self._fields.form.update(values)
        self.adopted.emit()
