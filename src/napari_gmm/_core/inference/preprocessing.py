"""Converts the raw pixels of a tile to bias-corrected, normalized float32 values."""

import numpy as np

from napari_gmm._core.bias_field import (
    NormalizedCoordinates,
    compute_box_coordinates,
    remove_bias_field_in_place,
)
from napari_gmm._core.blur import apply_blur
from napari_gmm._core.field_of_view.polytope import compute_box_surround_mask
from napari_gmm._core.frame_fit import FrameFit
from napari_gmm._core.normalization import MAX_NORMALIZED_VALUE, IntensityNormalization
from napari_gmm._core.numerics import F32, clip_in_place
from napari_gmm._core.tile import FrameGeometry, Tile

# Values this many times the range of the class means beyond it are clipped before the blur.
_OUTLIER_RANGES = 2.5


class TilePreprocessor:
    """Computes (corrected - origin) / unit, where `origin` and `unit` have shape (C,)."""

    def __init__(
        self, fit: FrameFit, geometry: FrameGeometry, origin: np.ndarray, unit: np.ndarray
    ) -> None:
        self._geometry = geometry
        self._surrounds = fit.surrounds
        self._blur_sigma = fit.blur
        self._normalization = IntensityNormalization(origin, unit, 0 * unit, fit.padding)
        self._channel_fields = []
        if field := fit.field:
            parameters = (
                field.shift / unit[:, None, None, None],
                (field.pivot - origin) / unit,
                field.slope * unit,
            )
            clipped_parameters = [
                parameter.clip(-MAX_NORMALIZED_VALUE, MAX_NORMALIZED_VALUE).astype(F32)
                for parameter in parameters
            ]
            self._channel_fields = list(zip(*clipped_parameters, strict=True))
        levels = np.vstack([fit.means, fit.thresholds[:, None] + origin - origin.mean()])
        level_range = np.ptp(levels / unit, axis=0).max()
        clip_limit = (_OUTLIER_RANGES * max(fit.blur, 1) + 1) * level_range
        self._clip_limit = float(min(clip_limit, MAX_NORMALIZED_VALUE))

    def preprocess_tile(self, tile: Tile) -> np.ndarray:
        """Return the (C, Z, Y, X) values of the tile's box, with NaN where excluded."""
        coordinates = compute_box_coordinates(tile.box, self._geometry)
        values = self.preprocess_pixels(tile.pixels, coordinates)
        if tile.mask is not None:
            np.copyto(values, np.nan, where=~tile.mask)
        if self._surrounds:
            np.copyto(values, np.nan, where=compute_box_surround_mask(self._surrounds, tile.box))
        return values

    def preprocess_pixels(
        self, pixels: np.ndarray, coordinates: NormalizedCoordinates
    ) -> np.ndarray:
        """Return the values of (C, z, y, x) `pixels` that lie at `coordinates`."""
        values = self._normalization.normalize_pixels(pixels)
        for channel, (nodes, pivot, gain_coefficient) in zip(
            values, self._channel_fields, strict=False
        ):
            remove_bias_field_in_place(
                channel.ravel(), nodes, coordinates, float(pivot), float(gain_coefficient)
            )
        return values

    def blur_channel(self, values: np.ndarray) -> np.ndarray:
        """Apply the fit's blur to one channel, which is clipped in place to contain hot pixels."""
        if not self._blur_sigma:
            return values
        clip_in_place(values.ravel(), -self._clip_limit, self._clip_limit)
        return apply_blur(values, self._blur_sigma, self._geometry.spacing)
