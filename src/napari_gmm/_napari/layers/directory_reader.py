"""Reading of a directory of image files, for which napari also offers any Zarr reader."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from napari_gmm._utils.axis_codes import UNKNOWN_AXIS
from napari_gmm.io._file_stack import stack_images
from napari_gmm.io._image import Image


def stack_matching_images(directory: Path, images: Sequence[Image]) -> Image | None:
    """Stack the images along a new, unnamed axis, or return None if they differ in layout."""
    layout = _get_layout(images[0])
    if len(images) == 1 or any(_get_layout(image) != layout for image in images):
        return None
    stack = stack_images(directory, images, UNKNOWN_AXIS)
    return replace(stack, position=None, name=None, is_well=False)


def _get_layout(image: Image) -> tuple[object, ...]:
    data = image.data
    return data.shape, data.dtype, image.axes, image.calibration, image.output, image.opaque is None
