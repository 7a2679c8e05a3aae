"""Color deconvolution of an RGB slide (Ruifrok and Johnston, 2001), pixel by pixel."""

from collections.abc import Sequence
from typing import get_args

import numpy as np
lazy from skimage.color import hed_from_rgb, separate_stains

from napari_gmm._errors import InputError
from napari_gmm._settings import Stain

_STRIP_PIXELS = 2**14  # the float64 intermediates of a strip stay in the CPU cache
_MAX_TRANSMITTANCE = 2  # a float image whose white is 1 may exceed it by noise, but not by more


def check_stain_dtype(dtype: np.dtype, stain: Stain) -> None:
    """Raise InputError unless `dtype` defines the value of white."""
    if dtype.kind != "f" and (dtype.kind != "u" or dtype.itemsize > 2):
        raise InputError(
            f"stain={stain!r} needs the value of white, which dtype {dtype} does not give. Pass "
            "uint8, uint16, or floats from 0 to 1."
        )


def compute_stain_densities(
    rgb: np.ndarray | Sequence[np.ndarray], stains: Sequence[Stain]
) -> np.ndarray:
    """Return the float32 `skimage.color.rgb2hed` values of `stains`, along a new first axis.

    `rgb` has the three colors along its first axis.
    """
    matrix = hed_from_rgb[:, [get_args(Stain).index(stain) for stain in stains]]
    colors = [color.reshape(-1) for color in rgb]
    densities = np.empty((len(stains), colors[0].size), np.float32)
    for start in range(0, colors[0].size, _STRIP_PIXELS):
        strip = slice(start, start + _STRIP_PIXELS)
        pixels = np.stack([color[strip] for color in colors], -1)
        if pixels.dtype.kind == "f":
            pixels = _check_transmittance(pixels)
        densities[:, strip] = separate_stains(pixels, matrix).T
    return densities.reshape(len(stains), *rgb[0].shape)


def _check_transmittance(pixels: np.ndarray) -> np.ndarray:
    """Return float pixels as float64, with NaN for the non-finite ones."""
    pixels = np.where(np.isfinite(pixels), pixels.astype(np.float64), np.nan)
    if (pixels > _MAX_TRANSMITTANCE).any():
        raise InputError(
            f"With stain, white is 1 in a floating-point image, but a pixel is "
            f"{np.nanmax(pixels):g}. Divide the image by its white level, such as 255."
        )
    return pixels
