"""Constructors of the dock's compact containers, buttons and collapsible sections."""

from collections.abc import Callable, Sequence
from typing import Any

from magicgui.widgets import Container, Label, PushButton
from qtpy.QtCore import QTimer
from qtpy.QtWidgets import (
    QFrame,
    QGridLayout,
    QLabel,
    QPushButton,
    QScrollArea,
    QVBoxLayout,
    QWidget,
)

from napari_gmm._napari.controllers.background_runner import BackgroundRunner, make_plain_text

_LAYOUT_SPACING = 4
_FOLLOW_DURATION_MS = 400
_MIN_DOCK_WIDTH = 360
_MIN_LABEL_WIDTH = 104
_LABEL_PADDING = 12


def create_column(widgets: Sequence[Any], **options: Any) -> Container:
    container = Container(**options)
    container.extend(widgets)  # unlike the constructor, extend() equalizes the label widths
    return _apply_compact_spacing(container)


def create_row(widgets: Sequence[Any], **options: Any) -> Container:
    return _apply_compact_spacing(
        Container(widgets=widgets, layout="horizontal", labels=False, **options)
    )


def create_grid(widgets: Sequence[Any], column_count: int, **options: Any) -> Container:
    container = create_column([], labels=False, **options)
    grid_layout = QGridLayout()
    grid_layout.setSpacing(2)
    for index, widget in enumerate(widgets):
        grid_layout.addWidget(widget.native, *divmod(index, column_count))
    container.native.layout().addLayout(grid_layout)
    return container


def create_status_label() -> Label:
    label = Label()
    make_plain_text(label)
    return label


def create_heading(text: str) -> Label:
    heading = Label(value=text)
    heading.native.setStyleSheet("font-weight: bold; padding-top: 4px")
    return heading


def create_button(
    text: str, tooltip: str, runner: BackgroundRunner, action: Callable[[], Any]
) -> PushButton:
    """Return a button that calls `action`, and shows any exception as `runner`'s message."""
    button = PushButton(text=text, tooltip=f"<p>{tooltip}</p>")
    button.clicked.connect(lambda: runner.call_reporting_errors(action))
    return button


class CollapsibleSection(QWidget):
    """A titled section that is initially collapsed.

    superqt's QCollapsible is not used, because it limits the content to the height that it had
    when expanded, whereas tables and messages are added here while the section is open.
    """

    def __init__(self, title: str, content: QWidget, nested: bool = False) -> None:
        super().__init__()
        self._title = title
        self._content = content
        self.header = QPushButton()
        background = "background: transparent;" if nested else "font-weight: bold;"
        self.header.setStyleSheet(
            f"QPushButton {{ text-align: left; padding: 2px 4px; {background} }}"
        )
        self.header.clicked.connect(self._toggle_open)
        self.setLayout(create_vertical_layout(self.header, content))
        self.set_open(False)

    def set_open(self, is_open: bool) -> None:
        self._content.setVisible(is_open)
        self.header.setText(f"{'▾' if is_open else '▸'} {self._title}")

    def _toggle_open(self) -> None:
        self.set_open(self._content.isHidden())


def create_vertical_layout(*widgets: QWidget) -> QVBoxLayout:
    layout = QVBoxLayout()
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(_LAYOUT_SPACING)
    for widget in widgets:
        layout.addWidget(widget)
    return layout


def make_scrollable(container: Container) -> QScrollArea:
    """Move the content into a new scroll area, so that the window fits on a small screen.

    napari ignores magicgui's `scrollable` option.
    """
    layout = _apply_compact_spacing(container).native.layout()
    layout.setContentsMargins(*[_LAYOUT_SPACING] * 4)
    layout.addStretch()
    content = QWidget()
    content.setLayout(layout)
    for label in content.findChildren(QLabel):
        if label.minimumWidth():  # magicgui computed it before napari's font was applied
            label.setMinimumWidth(_MIN_LABEL_WIDTH)
    scroll_area = QScrollArea()
    scroll_area.setWidget(content)
    scroll_area.setWidgetResizable(True)
    scroll_area.setFrameShape(QFrame.Shape.NoFrame)
    scroll_area.setMinimumWidth(_MIN_DOCK_WIDTH)
    container.native.setLayout(create_vertical_layout(scroll_area))
    return scroll_area


class ScrollFollower:
    """Scrolls a widget into view, and keeps it there while nested layouts make room for it."""

    def __init__(self, scroll_area: QScrollArea, target: QWidget) -> None:
        self._scroll_area = scroll_area
        self._target = target
        self._timer = QTimer(scroll_area)
        self._timer.setSingleShot(True)
        self._timer.setInterval(_FOLLOW_DURATION_MS)
        self._timer.timeout.connect(self._scroll_to_target)
        scroll_bar = scroll_area.verticalScrollBar()
        assert scroll_bar is not None
        scroll_bar.rangeChanged.connect(self._on_range_changed)
        scroll_bar.actionTriggered.connect(self._timer.stop)  # the user has scrolled

    def reveal_target(self) -> None:
        self._timer.start()

    def _on_range_changed(self) -> None:
        if self._timer.isActive():
            self._timer.start(_FOLLOW_DURATION_MS)
            self._scroll_to_target()

    def _scroll_to_target(self) -> None:
        self._scroll_area.ensureWidgetVisible(self._target, 0, 0)


def align_captions(container: Container) -> None:
    """Give the captions of `container` one width, so that its fields start in one column."""
    labels = [label for label in container.native.findChildren(QLabel) if label.minimumWidth()]
    widths = [label.fontMetrics().horizontalAdvance(label.text()) for label in labels]
    for label in labels:
        label.setMinimumWidth(max(_MIN_LABEL_WIDTH, max(widths) + _LABEL_PADDING))


def _apply_compact_spacing(container: Container) -> Container:
    container.margins = (0, 0, 0, 0)
    container.native.layout().setSpacing(_LAYOUT_SPACING)
    return container
