"""Settings fields whose choices a plain combo box cannot express."""

from collections.abc import Sequence
from typing import Any

from magicgui.widgets import ComboBox, Container, PushButton
from qtpy.QtGui import QAction
from qtpy.QtWidgets import QComboBox, QMenu, QSizePolicy


class MultiChoiceField(Container):
    """A button with a menu of checkable `choices`. The value is a tuple of the checked ones."""

    def __init__(self, choices: Sequence[str], value: Sequence[str], **options: Any) -> None:
        self._button = PushButton()
        super().__init__(widgets=[self._button], labels=False, **options)
        self.margins = (0, 0, 0, 0)
        self._button.native.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self._button.native.setStyleSheet("QPushButton { text-align: left }")
        menu = QMenu(self._button.native)
        self.actions = {choice: QAction(choice, menu) for choice in choices}
        for action in self.actions.values():
            action.setCheckable(True)
            action.triggered.connect(self._on_action_triggered)
            menu.addAction(action)
        self._button.native.setMenu(menu)
        self._value: tuple[str, ...] = ()
        self.value = value

    @property
    def value(self) -> Sequence[str]:
        return self._value

    @value.setter
    def value(self, choices: Sequence[str]) -> None:
        self._value = tuple(choices)
        for choice, action in self.actions.items():
            action.setChecked(choice in choices)
        self._button.text = ", ".join(choices) or "none"
        self.changed.emit(self)

    def _on_action_triggered(self) -> None:
        self.value = [choice for choice, action in self.actions.items() if action.isChecked()]


def limit_combo_box_width(combo_box: ComboBox) -> None:
    """Prevent a long choice, such as a layer name, from widening the dock."""
    combo_box.native.setSizeAdjustPolicy(
        QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon
    )
