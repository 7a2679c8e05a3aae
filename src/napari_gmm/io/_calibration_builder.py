"""Collects the calibration of an image from the metadata sources of its file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from napari_gmm._utils.units import TIME_UNITS
from napari_gmm.io._calibration import Calibration

MAX_JITTER_FRACTION = 0.25  # a plane's deviation from the regular grid, relative to the spacing

SpacingByAxis = dict[str, tuple[float, object]]  # axis letter -> (signed spacing, unit)


@dataclass
class CalibrationBuilder:
    """Collects spacings from several metadata sources. The first valid one per axis is kept."""

    spacing: SpacingByAxis = field(default_factory=dict)
    origin: dict[str, float] = field(default_factory=dict)  # in the unit of each axis's spacing
    notices: list[str] = field(default_factory=list)
    timestamps: tuple[float, ...] = ()  # in seconds

    @property
    def notice(self) -> str:
        return " ".join(self.notices)

    def build_calibration(self, axes: str) -> Calibration:
        """Return the calibration of the axis codes in `axes`."""
        spacing = {code: value for code, value in self.spacing.items() if code in axes}
        origin = {code: value for code, value in self.origin.items() if code in spacing}
        return Calibration.from_axes(spacing, origin)

    def add_timestamps(self, times: Sequence[float], unit: str = "second") -> None:
        """Store the time of each frame, and derive the T spacing if it has none."""
        self.timestamps = self.timestamps or tuple(
            (np.array(times, float) * TIME_UNITS[unit].size).tolist()
        )
        self.add_coordinates("T", times, unit)

    def add_spacing(self, axis_code: str, spacing: object, unit: object) -> bool:
        """Store a finite, nonzero `spacing` if the axis has none, and return whether it was."""
        value = parse_finite_float(spacing)
        if not value or axis_code in self.spacing:
            return False
        self.spacing[axis_code] = (value, unit)
        return True

    def add_coordinates(self, axis_code: str, coordinates: Sequence[float], unit: object) -> None:
        """Derive the spacing from per-plane `coordinates`, or add a notice if they are uneven."""
        if axis_code in self.spacing or len(set(coordinates)) < 2:
            return
        grid, spacing = np.linspace(coordinates[0], coordinates[-1], len(coordinates), retstep=True)
        if np.abs(grid - coordinates).max() <= MAX_JITTER_FRACTION * abs(spacing):
            self.add_spacing(axis_code, f"{spacing:.9g}", unit)
        else:
            self.notices.append(
                f"The planes are unevenly spaced in {axis_code}, so that axis is uncalibrated."
            )


def parse_finite_float(value: Any) -> float | None:
    """Return `value` as a float, or None. Invalid optional metadata must not reject a file."""
    try:
        number = float(value)
    except TypeError, ValueError:
        return None
    return number if math.isfinite(number) else None
