"""The public functions that estimate a flat field."""

from collections.abc import Iterator
from os import PathLike
from threading import Event
from typing import Any

import numpy as np

from napari_gmm._core.temporal_smoothing import select_spaced_indices
from napari_gmm._errors import InputError
from napari_gmm._execution.flat_field_estimation import MAX_SAMPLED_FRAMES, estimate_fields
from napari_gmm._execution.input_arrays import InputArrays
from napari_gmm._execution.request_validation import check_progress, check_threads
from napari_gmm._execution.scheduler import ExecutionContext, ProgressCallback
from napari_gmm._settings_file import create_settings
from napari_gmm._utils.axis_codes import FRAME_AXES
from napari_gmm._utils.memory_errors import report_memory_errors
lazy from napari_gmm.io import read_all


def estimate_flat_field(
    images: Any,
    *,
    axes: str | None = None,
    mask: Any = None,
    dark_field: Any = None,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    cancel: Event | None = None,
) -> np.ndarray:
    """Estimate the illumination that many frames share, to pass as `flat_field`.

    Objects and background are both part of the model, so the frames need not be empty, and a
    camera offset need not be known. Up to 128 evenly spaced frames are read, each once.

    Parameters
    ----------
    images : array_like, path-like, or list of them
        A stack with a T or I axis, as for `segment`, or several images or files whose frames have
        the same shape.
    axes : str, optional
        The axes of the stack, or of each image of a list. With a list, a leading I or T may stand
        for the list itself.
    mask : array_like, optional
        Non-zero at the pixels to use. It must broadcast to each image without its C and S axes.
    dark_field : array_like or float, optional
        The signal without light, which is subtracted first. By default a constant is estimated.
    threads, progress, cancel
        As for `segment`.

    Returns
    -------
    ndarray of float32
        In the shape of the images without their T and I axes. Each channel has mean 1.

    Raises
    ------
    InputError
        If there is no valid pixel, the frame shapes differ, or an argument is invalid.
    Cancelled
        If `cancel` is set.

    See Also
    --------
    estimate_flat_and_dark_field : Also returns the estimated offset.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_gmm as gmm
    >>> frames = np.random.default_rng(0).normal(200, 5, (4, 64, 64)) * np.linspace(0.5, 1.5, 64)
    >>> flat_field = gmm.estimate_flat_field(frames, axes="IYX")
    >>> flat_field[32, [0, -1]].round(1).tolist()
    [0.5, 1.5]
    """
    return _estimate_fields(images, axes, mask, dark_field, threads, progress, cancel)[0]


def estimate_flat_and_dark_field(
    images: Any,
    *,
    axes: str | None = None,
    mask: Any = None,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    cancel: Event | None = None,
) -> tuple[np.ndarray, float | np.ndarray]:
    """Estimate the illumination, and the camera offset that it does not multiply.

    Parameters
    ----------
    images, axes, mask, threads, progress, cancel
        As for `estimate_flat_field`.

    Returns
    -------
    flat_field : ndarray of float32
        As from `estimate_flat_field`.
    dark_field : float or ndarray
        The offset. With a C or S axis, one for each channel, in an array that broadcasts to
        `flat_field`. It is 0 unless objects under uneven illumination determine it.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_gmm as gmm
    >>> objects = np.kron(np.random.default_rng(0).random((6, 16, 16)) < 0.2, np.ones((8, 8)))
    >>> frames = (50 + 400 * objects) * np.linspace(0.5, 1.5, 128) + 100
    >>> flat_field, dark_field = gmm.estimate_flat_and_dark_field(frames, axes="IYX")
    >>> round(dark_field, -1)
    100.0
    """
    flat_field, offsets = _estimate_fields(images, axes, mask, None, threads, progress, cancel)
    return flat_field, offsets.item() if offsets.size == 1 else offsets


@report_memory_errors("estimate the flat field")
def _estimate_fields(
    images: Any,
    axes: str | None,
    mask: Any,
    dark_field: Any,
    threads: int | None,
    progress: ProgressCallback | None,
    cancel: Event | None,
) -> tuple[np.ndarray, np.ndarray]:
    context = ExecutionContext(check_threads(threads), cancel)
    check_progress(progress)
    is_list = isinstance(images, list | tuple | Iterator)
    items = list(images) if is_list else [images]
    if not items:
        raise InputError("images is empty. Pass a stack, or a list of images or files.")
    settings = create_settings({"method": "local_gmm", "axes": axes})
    axis_codes = (settings.axes or "").strip().upper()
    inputs = []
    for index in select_spaced_indices(len(items), MAX_SAMPLED_FRAMES):
        context.check_cancelled()
        item = items[index]
        item_images: list[Any] = read_all(item) if isinstance(item, str | PathLike) else [item]
        for image in item_images:
            ndim = len(image.axes) if hasattr(image, "with_axes") else np.ndim(image)
            image_settings = settings
            if is_list and len(axis_codes) == ndim + 1 and axis_codes[0] in FRAME_AXES:
                image_settings = settings.model_copy(update={"axes": axis_codes[1:]})
            inputs.append(InputArrays(image, image_settings, mask, None, None, dark_field))
    return estimate_fields(inputs, context, progress)
