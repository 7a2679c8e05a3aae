"""The field of `boundary_offset`."""

from typing import Any

from magicgui.widgets import Container
from qtpy.QtCore import QSignalBlocker, Qt
from qtpy.QtWidgets import QLabel, QSlider

_STEPS_PER_UNIT = 20
_MIN_SLIDER_WIDTH = 50


class OffsetSlider(Container):
    """A slider from -1 to 1 with a readout. A value that is set from code is not rounded."""

    def __init__(self, **options: Any) -> None:
        self.slider = QSlider(Qt.Orientation.Horizontal)
        self.slider.setRange(-_STEPS_PER_UNIT, _STEPS_PER_UNIT)
        self.slider.setPageStep(_STEPS_PER_UNIT // 5)
        self.slider.setMinimumWidth(_MIN_SLIDER_WIDTH)
        super().__init__(layout="horizontal", labels=False, **options)
        self.margins = (0, 0, 0, 0)
        self._readout = QLabel()
        self.native.layout().addWidget(self.slider, 1)
        self.native.layout().addWidget(self._readout)
        self.value = 0.0
        self.slider.valueChanged.connect(self._on_slider_moved)

    @property
    def value(self) -> float:
        return self._value

    @value.setter
    def value(self, value: float) -> None:
        self._value: float = value
        # Both signs have one width, so the slider keeps its length during a drag.
        self._readout.setText(f"{value:+.2f}".replace("-", "\N{MINUS SIGN}"))
        with QSignalBlocker(self.slider):
            self.slider.setValue(round(value * _STEPS_PER_UNIT))
        self.changed.emit(self)

    def _on_slider_moved(self, position: int) -> None:
        self.value = position / _STEPS_PER_UNIT
