"""Reads MRC and CCP4 maps, with the axes in stored order: sections, rows, columns."""

from pathlib import Path
from typing import Any

import mrcfile
import numpy as np
from mrcfile.utils import data_dtype_from_header, data_shape_from_header

from napari_gmm._errors import InputError
from napari_gmm._utils.axis_codes import UNKNOWN_AXIS
from napari_gmm.io._calibration import Calibration
from napari_gmm.io._image import Image
from napari_gmm.io._lazy_arrays import FileArray, RawPixels, SingleChunkPixels

IMAGE_STACK_SPACE_GROUP = 0


def read_images(path: Path) -> list[Image]:
    """Return the single image of the file. Uncompressed pixels are read lazily."""
    with mrcfile.open(path, header_only=True) as file:
        header = file.header
        is_compressed = type(file) is not mrcfile.mrcfile.MrcFile
    shape = tuple(map(int, data_shape_from_header(header)))
    dtype = data_dtype_from_header(header)
    if dtype.kind == "c":
        raise InputError(f"{path.name} holds complex values (mode 4). Export a real-space map.")
    pixels: FileArray
    if is_compressed:
        pixels = SingleChunkPixels(path, shape, dtype, mrcfile.read)
    else:
        pixels = RawPixels(path, shape, dtype, header.nbytes + int(header.nsymbt))
    axes = _get_axes(header, len(shape), path)
    return [Image(pixels, axes, path, _read_calibration(header, axes))]


def _get_axes(header: Any, ndim: int, path: Path) -> str:
    axis_numbers = [int(header.maps), int(header.mapr), int(header.mapc)]
    is_permutation = sorted(axis_numbers) == [1, 2, 3]
    axes = "".join("XYZ"[number - 1] for number in axis_numbers) if is_permutation else "ZYX"
    if ndim == 2:
        return axes[1:] if axes[0] == "Z" else "YX"
    if ndim == 4:
        return f"I{axes}"
    if path.suffix.lower() == ".mrcs":  # RELION's suffix for a stack of particles or frames
        return "IYX"
    # Space group 0 declares a stack of images, but many programs write it for tomograms too.
    is_image_stack = header.ispg == IMAGE_STACK_SPACE_GROUP and header.mz != header.nz
    return f"{UNKNOWN_AXIS}YX" if is_image_stack else axes


def _read_calibration(header: Any, axes: str) -> Calibration:
    steps = {}
    for code in set(axes) & set("XYZ"):
        sample_count = int(header[f"m{code.lower()}"])
        if sample_count > 0:
            step = float(header.cella[code.lower()]) / sample_count
            steps[code] = (float(np.format_float_positional(np.float32(step))), "angstrom")
    return Calibration.from_axes(steps)
