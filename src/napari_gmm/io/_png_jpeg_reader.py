"""Reads PNG and JPEG, with EXIF orientation and transparency, and without calibration."""

import struct
from contextlib import suppress
from pathlib import Path
from typing import Literal

import imagecodecs
import numpy as np
import PIL.Image

from napari_gmm._errors import InputError
from napari_gmm.io._derived_pixels import ORIENTATION_TAG, apply_orientation
from napari_gmm.io._image import Image
from napari_gmm.io._lazy_arrays import FileArray, Region

PNG_BIT_DEPTH_OFFSET = 24  # in the IHDR chunk; the color type is the next byte
PNG_GRAY_COLOR_TYPES = (0, 4)
PILLOW_MODES = {"gray": "L", "rgb": "RGB", "opaque": "RGBA", "indices": "P"}

PixelComponent = Literal["gray", "rgb", "opaque", "indices"]


def read_images(path: Path) -> list[Image]:
    """Return the file's single image, with lazy pixels."""
    try:
        header = PIL.Image.open(path, formats=("PNG", "JPEG"))
    except PIL.Image.DecompressionBombError as error:
        max_pixel_count = 2 * (PIL.Image.MAX_IMAGE_PIXELS or 0)
        raise InputError(
            f"{path.name} claims more than {max_pixel_count:,} pixels, the limit for PNG and "
            "JPEG. If that size is correct, convert the file to TIFF or OME-Zarr."
        ) from error
    with header:
        if header.format == "PNG" and getattr(header, "is_animated", False):
            raise InputError(
                f"{path.name} is an animation (APNG); expected a single frame. Save its frames as "
                "a TIFF stack."
            )
        bit_depth, color_type = _read_png_pixel_type(path) if header.format == "PNG" else (8, None)
        is_gray = (
            header.mode == "L" or color_type in PNG_GRAY_COLOR_TYPES or _has_gray_palette(header)
        )

        def open_component(component: PixelComponent) -> PngJpegPixels:
            return PngJpegPixels(path, (header.height, header.width), bit_depth, component)

        image = Image(
            open_component("gray" if is_gray else "rgb"),
            "YX" if is_gray else "YXS",
            path,
            opaque=open_component("opaque") if header.has_transparency_data else None,
            indices=open_component("indices") if header.mode == "P" else None,
        )
        return [apply_orientation(image, _read_orientation(header))]


def _read_png_pixel_type(path: Path) -> tuple[int, int]:
    """Return the bit depth and color type, which Pillow's `mode` does not preserve."""
    with path.open("rb") as file:
        file.seek(PNG_BIT_DEPTH_OFFSET)
        bit_depth, color_type = file.read(2)
    return bit_depth, color_type


def _has_gray_palette(header: PIL.Image.Image) -> bool:
    if header.mode != "P" or header.palette is None:
        return False
    entries = bytes(header.palette.palette)
    stride = len(header.palette.rawmode or header.palette.mode)
    return entries[0::stride] == entries[1::stride] == entries[2::stride]


def _read_orientation(header: PIL.Image.Image) -> object:
    with suppress(SyntaxError, ValueError, struct.error):  # viewers ignore corrupt EXIF too
        # The PNG subclass's override would decode all pixels to find a trailing EXIF chunk.
        return PIL.Image.Image.getexif(header).get(ORIENTATION_TAG)
    return None


class PngJpegPixels(FileArray):
    """One component of the stored pixels. Every read decodes the whole file."""

    def __init__(
        self, path: Path, plane_shape: tuple[int, int], bit_depth: int, component: PixelComponent
    ) -> None:
        self.component = component
        self.is_16_bit = bit_depth == 16
        sample_dtype = np.uint16 if self.is_16_bit else np.uint8
        shape = (*plane_shape, 3) if component == "rgb" else plane_shape
        super().__init__(path, shape, bool if component == "opaque" else sample_dtype)
        self.chunks = self.shape

    def decode(self, region: Region) -> np.ndarray:
        samples = np.atleast_3d(self._decode_samples())
        if self.component == "opaque":
            return samples[..., -1][region] != 0
        return (samples if self.component == "rgb" else samples[..., 0])[region]

    def _decode_samples(self) -> np.ndarray:
        if self.is_16_bit:  # Pillow would truncate 16-bit RGB to 8 bits
            return imagecodecs.png_decode(self.path.read_bytes())
        mode = PILLOW_MODES[self.component]
        with PIL.Image.open(self.path) as pillow_image:
            if self.component != "opaque":
                pillow_image.info.pop("transparency", None)
            converted = pillow_image if pillow_image.mode == mode else pillow_image.convert(mode)
            return np.array(converted)  # np.asarray would be read-only
