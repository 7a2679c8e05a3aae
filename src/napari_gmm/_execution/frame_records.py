"""Per-frame statistics, and flagging of failed frames and temporal outliers."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np

from napari_gmm._core.frame_fit import FitStatus, FrameFit
from napari_gmm._core.inference.apply import get_class_labels
from napari_gmm._core.tile import Index
from napari_gmm._core.transferred_fit import TransferredFit
from napari_gmm._inputs.validation import get_class_count
from napari_gmm._settings import Settings

_MIN_QUALITY = 0.7  # an expected Dice below this is doubtful
_MEDIAN_RADIUS = 4  # frames on each side in the running median
_OUTLIER_FACTOR = 6  # times the median difference between consecutive frames
_MIN_JUMP_RATIO = 1.5  # of the foreground sizes of consecutive frames


@dataclass(frozen=True, eq=False)
class FrameRecord:
    """The status and class statistics of one frame.

    Per-class values are in label order, and intensities are in the units of the image.

    Attributes
    ----------
    index : tuple of int
        The indices of the frame along T and I; empty for a single frame.
    status : {"ok", "fewer classes", "one class", "no pixels"}
        Whether the frame contains the requested number of classes.
    message : str
        `status` as a sentence for display, followed by `advice`.
    advice : str
        For a doubtful result, a sentence that names the next step; otherwise "".
    labels : tuple of int
        The label value of each fitted class.
    means, sigmas : ndarray of shape (classes, channels)
        The mean and the standard deviation of each class.
    weights : ndarray of shape (classes,)
        The mixture weight of each class.
    sizes : tuple of int
        The pixel count of each class.
    excluded : int
        The number of pixels in no class: masked, non-finite or padding.
    thresholds : tuple of float
        The class boundaries, in ascending order. Empty if several channels decide jointly.
    quality : float
        The expected Dice of the labels against a manual annotation.
    chosen : dict of str to object
        The automatically selected values, by the name of the setting that overrides each.
    energy : tuple of float
        The energy of the local GMM in each iteration.
    converged : bool
        Whether the fit converged.
    fit : FrameFit
        The fitted parameters, with the darkest class first.
    odd : str
        The reason why the frame is flagged, or "". Set in `Result.frames` only.

    Examples
    --------
    >>> import napari_gmm as gmm
    >>> from napari_gmm.samples import small_target
    >>> record = gmm.threshold(small_target().image).frames[0]
    >>> record.status, record.labels, record.means.shape
    ('ok', (0, 1), (2, 1))
    """

    index: Index
    status: FitStatus
    message: str
    advice: str
    labels: tuple[int, ...]
    means: np.ndarray
    sigmas: np.ndarray
    weights: np.ndarray
    sizes: tuple[int, ...]
    excluded: int
    thresholds: tuple[float, ...]
    quality: float
    chosen: dict[str, Any]
    energy: tuple[float, ...] = field(repr=False)
    converged: bool
    fit: FrameFit = field(repr=False)
    odd: str = ""

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, FrameRecord)
            and self._get_comparison_key() == other._get_comparison_key()
        )

    def _get_comparison_key(self) -> tuple[Any, ...]:
        return self.index, self.labels, self.sizes, self.excluded, self.fit.model_dump_json()


def create_record(
    index: Index, fit: FrameFit, label_sums: np.ndarray, pixel_count: int, settings: Settings
) -> FrameRecord:
    """Return the record of a frame. `label_sums` are its totals from `compute_label_sums`."""
    labels = get_class_labels(len(fit.weights), settings)
    order = np.argsort(labels)
    sums = label_sums[labels[order]]
    sizes = tuple(sums[:, 0].astype(int).tolist())
    status = _get_status(sizes, get_class_count(settings))
    means = fit.means[order]
    variances = np.array([np.diag(matrix) for matrix in fit.covariances])
    variances = variances.reshape(means.shape)[order]
    weights = fit.weights[order]
    quality = fit.quality
    if isinstance(fit, TransferredFit):
        counts = np.where(sums[:, :1] > 0, sums[:, :1], np.nan)
        deviations = sums[:, 1::2] / counts
        means = means + deviations
        variances = np.maximum(sums[:, 2::2] / counts - deviations**2, 0)
        weights = sums[:, 0] / max(sum(sizes), 1)
        quality = quality if np.count_nonzero(sizes) > 1 else 0.0
    class_count = sum(size > 0 for size in sizes)
    message = _format_status_message(status, class_count, get_class_count(settings))
    advice = _format_advice(quality, settings) if class_count > 1 else ""
    return FrameRecord(
        index=index,
        status=status,
        message=f"{message} {advice}".rstrip(),
        advice=advice,
        labels=tuple(labels[order].tolist()),
        means=means,
        sigmas=np.sqrt(variances),
        weights=weights,
        sizes=sizes,
        excluded=pixel_count - sum(sizes),
        thresholds=tuple(fit.thresholds.tolist()),
        quality=quality,
        chosen=dict(fit.chosen),
        energy=fit.energy,
        converged=fit.converged,
        fit=fit,
    )


def _get_status(sizes: Index, requested_count: int) -> FitStatus:
    """Return the status from `sizes`: a shared fit can have classes that this frame lacks."""
    actual_count = np.count_nonzero(sizes)
    if actual_count < 2:
        return "one class" if actual_count else "no pixels"
    return "ok" if actual_count == requested_count else "fewer classes"


def _format_status_message(status: FitStatus, actual_count: int, requested_count: int) -> str:
    return {
        "ok": f"Found {requested_count} classes.",
        "fewer classes": f"Found only {actual_count} of the {requested_count} classes asked for.",
        "one class": "Found one class only: nothing stands out from the background.",
        "no pixels": "No pixels to segment: all are masked out, NaN or infinite.",
    }[status]


def _format_advice(quality: float, settings: Settings) -> str:
    if quality >= _MIN_QUALITY:
        return ""
    step = "Try the local GMM" if settings.method == "threshold" else "Compare the alternatives"
    return (
        f"The result is doubtful (expected Dice {quality:.2f}). {step}, or mark each class with "
        "a few scribbles."
    )


def flag_frames(records: Sequence[FrameRecord], time_axis: int | None) -> list[FrameRecord]:
    """Return `records` with `odd` set for failed or doubtful frames and for temporal outliers."""
    reasons = {record.index: record.advice for record in records if record.advice}
    reasons |= {record.index: record.message for record in records if record.status != "ok"}
    if time_axis is not None:

        def get_series_key(record: FrameRecord) -> Index:
            return record.index[:time_axis] + record.index[time_axis + 1 :]

        valid_records = sorted(
            (record for record in records if record.status == "ok"), key=get_series_key
        )
        for _, group in groupby(valid_records, get_series_key):
            series = list(group)
            outliers = _describe_temporal_outliers(series)
            reasons |= _describe_foreground_jumps(series, outliers) | outliers
    return [
        replace(record, odd=reasons[record.index]) if record.index in reasons else record
        for record in records
    ]


def _describe_foreground_jumps(
    series: list[FrameRecord], outliers: Container[Index]
) -> dict[Index, str]:
    """Return a reason for each frame whose foreground size jumps from that of the previous one.

    The return to the earlier size after a flagged frame is not flagged again.
    """
    sizes = [sum(record.sizes[1:]) for record in series]  # the first class is the background

    def is_jump(first: int, second: int) -> bool:
        return max(first, second) >= _MIN_JUMP_RATIO * min(first, second)

    reasons: dict[Index, str] = {}
    for index in range(1, len(series)):
        previous = series[index - 1].index
        is_previous_flagged = previous in outliers or previous in reasons
        if is_previous_flagged and (index < 2 or not is_jump(sizes[index - 2], sizes[index])):
            continue
        if is_jump(sizes[index - 1], sizes[index]):
            reasons[series[index].index] = (
                f"Its foreground has {sizes[index] / sizes[index - 1]:.2g} times the size of the "
                "previous frame's."
            )
    return reasons


def _describe_temporal_outliers(series: list[FrameRecord]) -> dict[Index, str]:
    if len(series) <= _MEDIAN_RADIUS:
        return {}
    sizes = np.array([record.sizes for record in series], float)
    means = np.array([record.means.mean(1) for record in series])
    quality = np.array([[record.quality] for record in series])
    criteria = {
        "Its expected Dice differs from that of the frames around it.": (quality, 0.2),
        "Its brightness differs from the frames around it.": (
            means,
            0.2 * np.ptp(means, axis=1)[:, None],
        ),
        "Its class sizes differ from the frames around it.": (np.log(sizes), np.log(1.3)),
    }
    return {
        series[index].index: reason
        for reason, (values, min_deviation) in criteria.items()
        for index in np.flatnonzero(_find_temporal_outliers(values, min_deviation))
    }


def _find_temporal_outliers(values: np.ndarray, min_deviation: float | np.ndarray) -> np.ndarray:
    """Return a mask of the frames (rows) that deviate from the running median of `values`.

    The deviation must exceed both `min_deviation` and _OUTLIER_FACTOR times the median difference
    between consecutive frames.
    """
    padded = np.pad(values, ((_MEDIAN_RADIUS, _MEDIAN_RADIUS), (0, 0)), "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, 2 * _MEDIAN_RADIUS + 1, axis=0)
    differences = np.abs(np.diff(windows, axis=2))
    deviation = np.abs(values - np.median(windows, 2))
    return (deviation > np.maximum(min_deviation, _OUTLIER_FACTOR * np.median(differences, 2))).any(
        1
    )
