"""The public functions that segment images and measure labels."""

from collections.abc import Callable
from inspect import Parameter, Signature
from threading import Event
from typing import Any

from napari_gmm._errors import InputError
from napari_gmm._execution.engine import Engine
from napari_gmm._execution.input_arrays import InputArrays
from napari_gmm._execution.scheduler import ProgressCallback
from napari_gmm._result import Model, Result
from napari_gmm._settings import LocalGmmSettings, Settings, ThresholdSettings
from napari_gmm._settings_file import create_settings
from napari_gmm._utils.auxiliary_roles import AUXILIARY_ROLES
lazy from napari_gmm._measure.find_objects import find_objects
lazy from napari_gmm._measure.objects import Objects

_RUN_OPTIONS = (*AUXILIARY_ROLES, "threads", "progress", "cancel")
_IMAGE_OPTIONS = ("axes", "spacing", "channel", "stain", "frame_interval")


def _add_settings_signature[Function: Callable[..., Result]](
    settings_class: type[Settings],
) -> Callable[[Function], Function]:
    """Return a decorator that adds the fields of `settings_class` to a function's signature.

    `help` and code completion then list every keyword, which only the settings class defines.
    """

    def set_signature(function: Function) -> Function:
        defaults = {name: field.default for name, field in settings_class.model_fields.items()}
        keywords = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=default)
            for name, default in (defaults | dict.fromkeys(_RUN_OPTIONS)).items()
            if name != "method"
        ]
        image = Parameter("image", Parameter.POSITIONAL_OR_KEYWORD)
        function.__dict__["__signature__"] = Signature([image, *keywords], return_annotation=Result)
        return function

    return set_signature


@_add_settings_signature(ThresholdSettings)
def threshold(image: Any, **options: Any) -> Result:
    """Segment an image into two classes at a threshold estimated from its edge pixels.

    This is selective sampling with Gaussian mixture parameter estimation (Gupta and Sortrakul,
    Pattern Recognition 31, 1998). It suits small targets on an even background.

    Parameters
    ----------
    image : array_like
        A NumPy, dask, zarr, xarray or memory-mapped array of any real or bool dtype, or an image
        from `read`. It is neither modified nor copied.
    **options
        The fields of `ThresholdSettings`, such as `axes`, `spacing`, `background`, `time` and
        `channel`, and `mask`, `scribbles`, `flat_field`, `dark_field`, `threads`, `progress` and
        `cancel` as for `segment`. `axes` is required if more than two axes are longer than 1 and
        the image does not name them.

    Returns
    -------
    Result
        `labels` is uint8, in the shape of `image` without its C and S axes. It is computed now
        if `image` is in memory, and is a dask array otherwise.

    Raises
    ------
    InputError
        If an input array or a setting is invalid.
    ResourceError
        If the labels do not fit in the available memory.
    Cancelled
        If `cancel` is set.

    See Also
    --------
    local_gmm : For uneven illumination, several channels or more than two classes.

    Examples
    --------
    >>> import numpy as np
    >>> image = np.random.default_rng(0).normal(100, 5, (64, 64))
    >>> image[20:30, 20:30] += 80
    >>> int(threshold(image).labels[25, 25])
    1
    """
    return _run_method("threshold", image, options)


@_add_settings_signature(LocalGmmSettings)
def local_gmm(image: Any, **options: Any) -> Result:
    """Segment an unevenly lit image into 2 to 16 intensity classes, and estimate its bias field.

    This is the local Gaussian mixture model of Liu and Zhang (J. Math. Imaging Vis. 46, 2013).

    Parameters
    ----------
    image : array_like
        A NumPy, dask, zarr, xarray or memory-mapped array of any real or bool dtype, or an image
        from `read`. It is neither modified nor copied. Its channels are modelled jointly.
    **options
        The fields of `LocalGmmSettings`, such as `classes`, `axes`, `spacing`, `background`,
        `time` and `channel`, and `mask`, `scribbles`, `flat_field`, `dark_field`, `threads`,
        `progress` and `cancel` as for `segment`. `axes` is required if more than two axes are
        longer than 1 and the image does not name them.

    Returns
    -------
    Result
        `labels` is uint8, in the shape of `image` without its C and S axes. It is computed now
        if `image` is in memory, and is a dask array otherwise. `memberships` has the shape
        ``(classes, *labels.shape)``, and `bias` is the estimated illumination.

    Raises
    ------
    InputError
        If an input array or a setting is invalid.
    ResourceError
        If the labels do not fit in the available memory.
    Cancelled
        If `cancel` is set.

    See Also
    --------
    threshold : For small targets on an even background.

    Examples
    --------
    >>> import numpy as np
    >>> image = np.random.default_rng(0).normal(100, 5, (64, 64))
    >>> image[20:40, 20:40] += 80
    >>> local_gmm(image, classes=2).memberships.shape
    (2, 64, 64)
    """
    return _run_method("local_gmm", image, options)


def _run_method(method: str, image: Any, options: dict[str, Any]) -> Result:
    keywords = {name: options.pop(name) for name in _RUN_OPTIONS if name in options}
    return segment(image, create_settings(options | {"method": method}), **keywords)


def segment(
    image: Any,
    settings: Settings | Model,
    *,
    mask: Any = None,
    scribbles: Any = None,
    flat_field: Any = None,
    dark_field: Any = None,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    cancel: Event | None = None,
) -> Result:
    """Segment an image with the method of `settings`, or apply a fitted model.

    Parameters
    ----------
    image : array_like
        A NumPy, dask, zarr, xarray or memory-mapped array of any real or bool dtype, or an image
        from `read`. It is neither modified nor copied.
    settings : ThresholdSettings, LocalGmmSettings or Model
        The method and its parameters, or a model to apply.
    mask : array_like, optional
        Non-zero at the pixels to segment. It must broadcast to the shape of the labels.
    scribbles : array_like of int, optional
        0 at unmarked pixels, and one value per class. It must broadcast to the labels.
    flat_field : array_like, optional
        A known illumination to divide by, in place of an estimated bias field. It must broadcast
        to the labels or, with one field per channel, to `image`. See `estimate_flat_field`.
    dark_field : array_like or float, optional
        The signal without light, which is subtracted first: a number, or shaped as `flat_field`.
    threads : int, optional
        The number of threads; by default one per core. The labels do not depend on it.
    progress : callable, optional
        Called as ``progress(done, total)`` on this thread.
    cancel : threading.Event, optional
        Setting it stops the run, also within a block.

    Returns
    -------
    Result
        If `image` is in memory, `labels` is computed now. Otherwise nothing is read yet, and the
        per-pixel fields are dask arrays.

    Raises
    ------
    InputError
        If an input array or a setting is invalid.
    ResourceError
        If the labels do not fit in the available memory.
    Cancelled
        If `cancel` is set.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_gmm as gmm
    >>> movie = np.random.default_rng(0).normal(100, 5, (3, 64, 64))
    >>> movie[:, 20:40, 20:40] += 80
    >>> result = gmm.segment(movie, gmm.ThresholdSettings(axes="TYX"))
    >>> result.labels[:, 30, 30].tolist()
    [1, 1, 1]
    """
    result = prepare(
        image,
        settings,
        mask=mask,
        scribbles=scribbles,
        flat_field=flat_field,
        dark_field=dark_field,
        threads=threads,
    )
    return result.start(progress, cancel)


def prepare(
    image: Any,
    settings: Settings | Model,
    *,
    mask: Any = None,
    scribbles: Any = None,
    flat_field: Any = None,
    dark_field: Any = None,
    threads: int | None = None,
) -> Result:
    """Validate the inputs and return an uncomputed result, for previews or streaming to a file.

    Parameters
    ----------
    image : array_like
        A NumPy, dask, zarr, xarray or memory-mapped array of any real or bool dtype, or an image
        from `read`. It is neither modified nor copied.
    settings : ThresholdSettings, LocalGmmSettings or Model
        The method and its parameters, or a model to apply.
    mask, scribbles, flat_field, dark_field : array_like, optional
        As for `segment`.
    threads : int, optional
        The number of threads; by default one per core.

    Returns
    -------
    Result
        Each field is computed when it is first read, even if `image` is in memory.

    Raises
    ------
    InputError
        If an input array or a setting is invalid.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_gmm as gmm
    >>> movie = np.random.default_rng(0).normal(100, 5, (3, 64, 64))
    >>> movie[:, 20:40, 20:40] += 80
    >>> result = gmm.prepare(movie, gmm.ThresholdSettings(axes="TYX"))
    >>> result.preview(frame=2, region=np.s_[16:48, :32])["labels"].shape
    (32, 32)
    """
    if isinstance(settings, Model):
        return settings.prepare(
            image,
            mask=mask,
            scribbles=scribbles,
            flat_field=flat_field,
            dark_field=dark_field,
            threads=threads,
        )
    if not isinstance(settings, Settings):
        raise InputError(
            f"settings is a {type(settings).__name__}. Pass ThresholdSettings, LocalGmmSettings, "
            "or the return value of load_settings or load_model."
        )
    inputs = InputArrays(image, settings, mask, scribbles, flat_field, dark_field)
    return Result(Engine(inputs, threads))


def measure_objects(
    labels: Any, image: Any = None, *, instances: bool | None = None, **options: Any
) -> Objects:
    """Measure labels from any source, such as an edited layer or another program, without a run.

    Parameters
    ----------
    labels : array_like of int or bool
        In memory or lazy, or an image from `read`. It has the shape of `image` without its C and
        S axes, and is not modified.
    image : array_like, optional
        As for `segment`. Every channel is measured. Without it there are no intensity columns.
    instances : bool, optional
        True: each non-zero value is one object in each frame, and keeps its number. False: the
        values are classes, and the objects are the connected components of `label`, or else of
        all non-zero pixels. By default True, unless `label` is given or there is only one
        non-zero value.
    **options
        `axes`, `spacing`, `channel`, `stain` and `frame_interval`, which describe `image`, or
        else `labels`, and the other keywords of `Result.objects`.

    Returns
    -------
    Objects
        The labels that pass the filters, and their tables.

    Raises
    ------
    InputError
        If the shapes differ, an option is invalid, or `label`, `fill_holes` or `split` is given
        for instances.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_gmm as gmm
    >>> labels = np.array([[3, 3, 7], [0, 0, 7]])
    >>> table = gmm.measure_objects(labels, np.array([[1, 2, 5], [0, 0, 6]])).table
    >>> table["object"], table["mean_intensity"]
    (array([3, 7]), array([1.5, 5.5]))
    """
    values = {name: options.pop(name) for name in _IMAGE_OPTIONS if name in options}
    settings = create_settings(values | {"method": "local_gmm"})
    if labels is None:
        raise InputError("labels is None. Pass an integer array, or call objects() on a result.")
    if image is None and (settings.stain or settings.channel is not None):
        raise InputError("channel and stain select from the image, but image is None. Pass it.")
    inputs = InputArrays(labels if image is None else image, settings, None, None, None)
    create_result = None if image is None else Result
    return find_objects(inputs, None, create_result, labels=labels, instances=instances, **options)
