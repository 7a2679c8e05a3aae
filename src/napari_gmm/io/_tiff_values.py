"""Interprets the samples of a TIFF as colors, transparency or calibrated intensities."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG
lazy from skimage.color import lab2rgb

from napari_gmm._utils.axis_codes import UNKNOWN_AXIS, remove_axes
from napari_gmm.io._derived_pixels import ConvertedPixels
from napari_gmm.io._image import Image
from napari_gmm.io._imagej_values import build_value_table

ALPHA_SAMPLE_TYPES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
MAX_ALPHA_PROBE_SIZE = 512  # pixels along Y and X
INK_SET_TAG = 332
PHOTOMETRIC_TAG = 262
# None, LZW, Deflate, PackBits and Zstandard. Image codecs convert YCbCr to RGB as they decode.
LOSSLESS_COMPRESSIONS = (1, 5, 8, 32773, 32946, 50000)
# ITU-R BT.601, the TIFF default.
YCBCR_TO_RGB = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)


def interpret_samples(image: Image, file: tifffile.TiffFile, page: tifffile.TiffPage) -> Image:
    """Return `image` with its photometric interpretation and ImageJ calibration applied lazily.

    An S axis of the returned image is RGB or RGBA. Other samples become a C or an unknown axis.
    """
    if "S" in image.axes:
        image = _interpret_sample_axis(image, file, page)
    if file.is_imagej:  # in ImageJ, a palette or white-is-zero affects only the display
        if "S" in image.axes:
            return image
        table = build_value_table(image.path, file.imagej_metadata or {}, image.data.dtype)
        if table is not None:
            return _convert_pixels(image, partial(_apply_lookup_table, table))
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            return image.add_notice("As in ImageJ, the inverting LUT does not change the values.")
    elif page.photometric == PHOTOMETRIC.MINISWHITE and PHOTOMETRIC_TAG in page.tags:
        return _invert_white_is_zero(image, file, page)
    elif page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        if file.is_ome or file.is_lsm or file.is_stk:  # their palette is a display LUT too
            return image
        rgb_image = _convert_pixels(image, partial(_apply_lookup_table, page.colormap.T))
        return replace(rgb_image, axes=f"{image.axes}S", indices=image.data)
    return image


def _interpret_sample_axis(image: Image, file: tifffile.TiffFile, page: tifffile.TiffPage) -> Image:
    axis = image.axes.index("S")
    sample_count = image.data.shape[axis]
    has_alpha = len(page.extrasamples) == 1 and page.extrasamples[0] in ALPHA_SAMPLE_TYPES
    if _is_rgb_by_default(image, file, page):
        return replace(image, axes=image.axes.replace("S", UNKNOWN_AXIS))
    if has_alpha:
        image = replace(image, opaque=ConvertedPixels(image.data, _is_opaque, axis))
    is_unsigned = image.data.dtype.kind == "u"
    match page.photometric, sample_count - has_alpha:
        case _, 1 if has_alpha:
            gray_image = _convert_pixels(image, _get_first_sample, axis)
            return replace(gray_image, axes=remove_axes(image.axes, "S"))
        case PHOTOMETRIC.YCBCR, 3 if is_unsigned and page.compression in LOSSLESS_COMPRESSIONS:
            return _convert_pixels(image, _convert_ycbcr, axis)
        case PHOTOMETRIC.RGB | PHOTOMETRIC.YCBCR, 3:
            return image
        case PHOTOMETRIC.SEPARATED, 4 if is_unsigned and page.tags.valueof(INK_SET_TAG, 1) == 1:
            return _convert_pixels(image, _convert_cmyk, axis).add_notice("CMYK was read as RGB.")
        case PHOTOMETRIC.CIELAB | PHOTOMETRIC.ICCLAB, 3 if is_unsigned:
            convert = partial(_convert_lab, page.photometric == PHOTOMETRIC.CIELAB)
            return _convert_pixels(image, convert, axis).add_notice("L*a*b* was read as RGB.")
    axis_code = UNKNOWN_AXIS if "C" in image.axes else "C"
    return replace(image, axes=image.axes.replace("S", axis_code), opaque=None)


def _is_written_by_tifffile(file: tifffile.TiffFile, page: tifffile.TiffPage) -> bool:
    return file.is_shaped or (page.software or file.pages.first.software).startswith("tifffile")


def _is_rgb_by_default(image: Image, file: tifffile.TiffFile, page: tifffile.TiffPage) -> bool:
    """Return whether the RGB(A) tag may be only tifffile's default for an axis of length 3 or 4."""
    if page.photometric != PHOTOMETRIC.RGB or not _is_written_by_tifffile(file, page):
        return False
    has_declared_axes = any("axes" in metadata for metadata in file.shaped_metadata or ())
    if file.is_ome or file.is_imagej or has_declared_axes:
        return False
    if page.planarconfig == PLANARCONFIG.SEPARATE:
        return True
    if page.samplesperpixel != 4 or page.extrasamples != (EXTRASAMPLE.UNASSALPHA,):
        return False
    return not _is_fourth_sample_alpha(image)


def _is_fourth_sample_alpha(image: Image) -> bool:
    """Return whether the last interleaved sample is mostly binary at the first plane's center."""
    *outer_shape, height, width, _ = image.data.shape
    center_slices = [
        slice(max((length - MAX_ALPHA_PROBE_SIZE) // 2, 0), (length + MAX_ALPHA_PROBE_SIZE) // 2)
        for length in (height, width)
    ]
    values = image.data[*[0] * len(outer_shape), *center_slices, 3]
    if len(np.unique(values)) <= 2:
        return values.any()
    max_value = np.iinfo(values.dtype).max if values.dtype.kind in "iu" else 1
    return bool(values.max() == max_value and np.isin(values, (0, max_value)).mean() > 0.5)


def _invert_white_is_zero(image: Image, file: tifffile.TiffFile, page: tifffile.TiffPage) -> Image:
    if image.data.dtype == bool and _is_written_by_tifffile(file, page):
        # tifffile tags every boolean array as white-is-zero, and stores True as 1.
        return image.add_notice("The 1-bit pixels were read as tifffile stored them: 1 is True.")
    inverted_image = _convert_pixels(image, partial(_invert_values, page.bitspersample))
    return inverted_image.add_notice("The file stores white as 0, so its values were inverted.")


def _convert_pixels(
    image: Image, convert: Callable[[np.ndarray], np.ndarray], sample_axis: int | None = None
) -> Image:
    """Return `image` with `convert` applied lazily to `data` and to each pyramid level."""
    return replace(
        image,
        data=ConvertedPixels(image.data, convert, sample_axis),
        levels=tuple(ConvertedPixels(level, convert, sample_axis) for level in image.levels),
    )


def _apply_lookup_table(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return table[indices.view(np.uint8) if indices.dtype == bool else indices]


def _is_opaque(samples: np.ndarray) -> np.ndarray:
    return samples[..., -1] != 0


def _get_first_sample(samples: np.ndarray) -> np.ndarray:
    return samples[..., 0]


def _invert_values(bit_depth: int, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "u":
        return values.dtype.type(2**bit_depth - 1) - values
    return 1 - values if values.dtype.kind == "f" else ~values


def _scale_to_dtype(rgb: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Scale `rgb` from the range 0 to 1 to that of the unsigned integer `dtype`."""
    return np.rint(rgb.clip(0, 1) * np.iinfo(dtype).max).astype(dtype)


def _convert_cmyk(samples: np.ndarray) -> np.ndarray:
    reflectance = 1 - samples / np.float32(np.iinfo(samples.dtype).max)
    return _scale_to_dtype(reflectance[..., :3] * reflectance[..., 3:4], samples.dtype)


def _convert_ycbcr(samples: np.ndarray) -> np.ndarray:
    max_value = np.iinfo(samples.dtype).max
    centered = samples[..., :3] - np.array([0, 0.5, 0.5], np.float32) * (max_value + 1)
    return _scale_to_dtype(centered @ YCBCR_TO_RGB / max_value, samples.dtype)


def _convert_lab(is_signed: bool, samples: np.ndarray) -> np.ndarray:
    max_value = np.iinfo(samples.dtype).max
    chroma = samples[..., 1:3] * (256 / (max_value + 1))
    chroma = (chroma + 128) % 256 - 128 if is_signed else chroma - 128
    lightness = samples[..., :1] * (100 / max_value)
    # Above this bound on b*, lab2rgb would warn that it clips a negative Z.
    chroma[..., 1:] = np.minimum(chroma[..., 1:], (lightness + 16) * 200 / 116 - 1e-6)
    return _scale_to_dtype(lab2rgb(np.concatenate([lightness, chroma], -1)), samples.dtype)
