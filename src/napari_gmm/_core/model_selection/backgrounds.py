"""The candidate backgrounds of a frame, as one family that is continuous in its flexibility.

Flexibility 0 is a flat background, 1 a polynomial field, and 2 to 5 are additive backgrounds under
narrower and narrower openings. Values in between interpolate, and each has a `window` in pixels.
"""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from napari_gmm._core.bias_field import remove_bias_field_in_place
from napari_gmm._core.model_selection.haze import HazeEstimator
from napari_gmm._core.model_selection.node_grid import compute_frame_length, create_node_grid
from napari_gmm._core.model_selection.scales import ScaleSample
from napari_gmm._core.model_selection.smooth_field import fit_smooth_field
from napari_gmm._core.numerics import F32
from napari_gmm._core.tile import FrameGeometry
from napari_gmm._settings import LocalGmmSettings

FLAT = 0
SMOOTH = 1
_HAZE_RADII = (12, 6, 3, 1)  # in nodes
MAX_FLEXIBILITY = SMOOTH + len(_HAZE_RADII)
_MIN_WINDOW_DIAMETERS = 1.2
_NODE_COUNT = 4000
_NODE_SPACING_RANGE = (4.0, 64.0)  # pixels
_DEGREE_RANGE_BY_NDIM = {1: (5, 16), 2: (6, 12), 3: (4, 8)}


@dataclass(frozen=True)
class Background:
    """value = corrected + shift * (1 + slope * corrected), with `shift` on (z, y, x) nodes."""

    shift: np.ndarray
    slope: float
    flexibility: float

    def correct_values(self, scale: ScaleSample) -> np.ndarray:
        """Return the flattened values of `scale` without this background."""
        values = scale.values.flatten()
        if self.flexibility:
            remove_bias_field_in_place(values, self.shift, scale.coordinates, 0.0, self.slope)
        return values


class BackgroundFamily:
    """Computes the backgrounds that `settings` allow, each on first use."""

    def __init__(self, scale: ScaleSample, geometry: FrameGeometry, settings: LocalGmmSettings):
        self._scale = scale
        self._settings = settings
        length = compute_frame_length(geometry)
        min_spacing, max_spacing = _NODE_SPACING_RANGE
        spacing = max(length / _NODE_COUNT ** (1 / geometry.ndim), min_spacing)
        spacing = min(spacing, max_spacing if geometry.ndim == 2 else np.inf)
        smooth_window = max(length, 4 * _HAZE_RADII[0] * spacing)
        min_degree, max_degree = _DEGREE_RANGE_BY_NDIM[geometry.ndim]
        self._degree = min_degree
        if settings.window and settings.shading == "smooth":
            self._degree = min(max(round(length / settings.window), min_degree), max_degree)
        elif settings.window and settings.window < 2.99 * spacing:
            spacing = settings.window / 3
        self.grid = create_node_grid(geometry, scale.values.shape[1:], spacing)
        haze_windows = [(2 * radius + 1) * spacing for radius in _HAZE_RADII]
        self._log_windows = np.log([4 * smooth_window, smooth_window, *haze_windows])
        self._get_member = cache(self._compute_member)

    def list_flexibilities(self) -> list[float]:
        """Return the flexibilities of the candidates."""
        settings = self._settings
        if settings.bias is False:
            return [FLAT]
        low = FLAT if settings.bias is None and settings.shading is None else SMOOTH
        high = SMOOTH if settings.shading == "smooth" else MAX_FLEXIBILITY
        if settings.window:
            return [min(round(self.get_flexibility(settings.window), 9), high)]
        low = SMOOTH + 1 if settings.shading == "haze" else low
        if settings.object_diameter:  # a narrower opening would absorb the objects
            max_flexibility = self.get_flexibility(_MIN_WINDOW_DIAMETERS * settings.object_diameter)
            high = min(high, max(int(max_flexibility), SMOOTH, low))
        return list(range(low, high + 1))

    def get_flexibility(self, window: float) -> float:
        return float(np.interp(-np.log(window), -self._log_windows, range(MAX_FLEXIBILITY + 1)))

    def get_window(self, flexibility: float) -> float:
        return float(np.exp(np.interp(flexibility, range(MAX_FLEXIBILITY + 1), self._log_windows)))

    def get_background(self, flexibility: float, polarity: int) -> Background:
        """Return the background of bright objects, or of dark ones if `polarity` is -1."""
        index, fraction = divmod(flexibility, 1)
        lower = self._get_member(int(index), polarity)
        if not fraction:
            return lower
        upper = self._get_member(int(index) + 1, polarity)
        shift = lower.shift + F32(fraction) * (upper.shift - lower.shift)
        slope = upper.slope if index == FLAT else (1 - fraction) * lower.slope
        return Background(shift, slope, flexibility)

    @cached_property
    def smooth_background(self) -> Background:
        return Background(*fit_smooth_field(self._scale, self._haze.surface, self._degree), SMOOTH)

    @cached_property
    def _haze(self) -> HazeEstimator:
        return HazeEstimator(self._scale.values, self.grid)

    def _compute_member(self, index: int, polarity: int) -> Background:
        if index == FLAT:
            return Background(np.zeros(self.grid.shape, F32), 0.0, FLAT)
        if index == SMOOTH:
            return self.smooth_background
        radius = _HAZE_RADII[index - SMOOTH - 1]
        return Background(self._haze.estimate_background(radius, polarity), 0.0, index)
