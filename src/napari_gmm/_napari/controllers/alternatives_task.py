"""The background task that finds the alternatives of a frame and renders their thumbnails."""

from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image

from napari_gmm._napari.controllers.background_runner import TaskContext
from napari_gmm._napari.controllers.frame_task import FrameInspection
from napari_gmm._rendering.comparison import draw_comparison
from napari_gmm._rendering.outline import read_middle_plane
from napari_gmm._utils.axis_codes import FRAME_AXES, SPACE_AXES, remove_axes

_MAX_REGION_SIDE = 2048
_THUMBNAIL_SIDE = 400


@dataclass(frozen=True, eq=False)
class AlternativeThumbnail:
    name: str
    png: bytes
    changes: dict[str, Any]  # the settings that differ from the inspected result's
    original_values: dict[str, Any]  # of the same settings


def compute_thumbnails(
    inspection: FrameInspection, pixel: Sequence[int], context: TaskContext
) -> list[AlternativeThumbnail]:
    """Return the alternatives of the inspected frame, rendered in the plane through `pixel`."""
    result = inspection.run_state.result
    frame = inspection.record.index
    cancel = context.cancel_event
    alternatives = result.compute_alternatives(frame, cancel)
    region = _compute_plane_region(inspection, pixel)
    arrays = result.preview(frame, region, ("labels", "image"), cancel)
    axes = remove_axes(result.layout("image").axes, FRAME_AXES)
    image, reference_labels = read_middle_plane(
        arrays["image"], arrays["labels"], axes, _THUMBNAIL_SIDE
    )
    original_values = dict(result.settings)
    thumbnails = []
    for alternative in alternatives:
        labels = alternative.result.preview(frame, region, cancel=cancel)["labels"]
        labels = read_middle_plane(arrays["image"], labels, axes, _THUMBNAIL_SIDE)[1]
        png = _encode_thumbnail(draw_comparison(image, labels, reference_labels))
        changes = {
            name: value for name, value in alternative.settings if value != original_values[name]
        }
        replaced_values = {name: original_values[name] for name in changes}
        thumbnails.append(AlternativeThumbnail(alternative.name, png, changes, replaced_values))
    return thumbnails


def _compute_plane_region(inspection: FrameInspection, pixel: Sequence[int]) -> list[slice]:
    """Return the center of the last two spatial axes, at the index of `pixel` on any other."""
    snapshot = inspection.snapshot
    space_axes = snapshot.find_axis_indices(SPACE_AXES)
    region = [slice(pixel[axis], pixel[axis] + 1) for axis in space_axes[:-2]]
    for size in np.take(snapshot.shape, space_axes[-2:]).tolist():
        margin = max(size - _MAX_REGION_SIDE, 0) // 2
        region.append(slice(margin, size - margin))
    return region


def _encode_thumbnail(rgb_image: Image.Image) -> bytes:
    scale = _THUMBNAIL_SIDE / max(rgb_image.size)
    width, height = (max(round(length * scale), 1) for length in rgb_image.size)
    stream = BytesIO()
    rgb_image.resize((width, height), Image.Resampling.BOX).save(stream, "PNG", compress_level=1)
    return stream.getvalue()
