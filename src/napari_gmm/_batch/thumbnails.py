"""Renders the outlines and the histogram of one frame per image, for the contact sheet."""

import logging
from base64 import b64encode
from collections.abc import Callable
from io import BytesIO
from threading import Event
from typing import Any

import numpy as np
import PIL.Image

from napari_gmm._core.inference.apply import get_class_labels
from napari_gmm._errors import Cancelled
from napari_gmm._execution.frame_records import FrameRecord
from napari_gmm._rendering.histogram import draw_histogram
from napari_gmm._rendering.outline import draw_outlines, read_middle_plane
from napari_gmm._result import Result
from napari_gmm._utils.axis_codes import FRAME_AXES, find_axis_indices, remove_axes
from napari_gmm.io._lazy_arrays import rearrange_axes

OUTLINE_SIZE = 360
HISTOGRAM_SIZE = (360, 270)


def render_thumbnails(
    result: Result, frame_index: int, get_labels: Callable[[], Any], cancel: Event
) -> dict[str, str]:
    """Return the "outline" and "histogram" of one frame as data URIs.

    A rendering error omits that thumbnail and does not fail the image.
    """
    frame = result.frames[frame_index]
    renderers = {
        "outline": lambda: _render_outlines(result, get_labels(), frame),
        "histogram": lambda: _render_histogram(result, frame, cancel),
    }
    thumbnails = {}
    for name, render in renderers.items():
        try:
            thumbnails[name] = _encode_data_uri(render())
        except Cancelled:
            raise
        except Exception as error:
            logging.getLogger("napari_gmm").warning(
                "Cannot render the %s thumbnail: %r", name, error
            )
    return thumbnails


def _render_outlines(result: Result, labels: Any, frame: FrameRecord) -> np.ndarray:
    planes = read_middle_plane(
        _select_frame(result.image, result.axes.axis_codes, frame),
        _select_frame(labels, result.axes.label_axis_codes, frame),
        remove_axes(result.axes.axis_codes, FRAME_AXES),
        OUTLINE_SIZE,
        result.settings.channel,
    )
    return draw_outlines(*planes, OUTLINE_SIZE)


def _render_histogram(result: Result, frame: FrameRecord, cancel: Event) -> np.ndarray:
    class_labels = get_class_labels(len(frame.labels), result.settings).tolist()
    return draw_histogram(result.histogram_of(frame.index, cancel), class_labels, HISTOGRAM_SIZE)


def _select_frame(array: Any, axes: str, frame: FrameRecord) -> Any:
    index_by_axis = dict(zip(find_axis_indices(axes, FRAME_AXES), frame.index, strict=True))
    remaining_axes = [axis for axis in range(len(axes)) if axis not in index_by_axis]
    return rearrange_axes(array, remaining_axes, index_by_axis)


def _encode_data_uri(rgb_image: np.ndarray) -> str:
    buffer = BytesIO()
    # Chroma subsampling would blur outlines that are one pixel wide.
    PIL.Image.fromarray(rgb_image).save(buffer, "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{b64encode(buffer.getvalue()).decode()}"
