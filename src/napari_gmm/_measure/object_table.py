"""The columns of the object table, and of its summary by frame."""

from collections.abc import Sequence
from math import prod

import numpy as np

from napari_gmm._inputs.axes import Axes
from napari_gmm._measure.column_units import ColumnUnits, Table, build_frame_columns
from napari_gmm._measure.frame_measurer import FrameMeasurements
from napari_gmm._measure.intensity_images import IntensityImages
from napari_gmm._measure.intensity_statistics import IntensityStatistics, concatenate_intensities
from napari_gmm._measure.region_statistics import RegionStatistics, concatenate_statistics


def build_tables(
    frames: Sequence[FrameMeasurements],
    images: IntensityImages,
    axes: Axes,
    units: ColumnUnits,
    frame_times: np.ndarray | None,
) -> tuple[Table, Table]:
    """Return the table with one row per object, and the table with one row per frame."""
    statistics = concatenate_statistics([frame.statistics for frame in frames])
    object_counts = np.array([len(frame.labels) for frame in frames])
    intensities = concatenate_intensities([frame.intensities for frame in frames])
    table = {
        "object": np.concatenate([frame.labels for frame in frames]),
        **build_frame_columns(axes, object_counts, frame_times),
        **_build_geometry_columns(statistics, axes, units),
        **_build_intensity_columns(intensities, images),
        "touches_border": statistics.touches_border,
    }
    if rings := [frame.ring_intensities for frame in frames if frame.ring_intensities is not None]:
        table |= _build_ring_columns(concatenate_intensities(rings), images, table)
    for name in frames[0].columns:
        table[name] = np.concatenate([frame.columns[name] for frame in frames])
    summary = build_frame_columns(axes, np.ones(len(frames), int), frame_times)
    return table, summary | _summarize_frames(table, object_counts, axes, units)


def _build_geometry_columns(statistics: RegionStatistics, axes: Axes, units: ColumnUnits) -> Table:
    ndim = len(units.spacing)
    unit_ball_size = (2, np.pi, 4 * np.pi / 3)[ndim - 1]
    radii = (statistics.pixel_counts * units.pixel_size / unit_ball_size) ** (1 / ndim)
    columns = units.build_size_columns(statistics.pixel_counts)
    columns[units.get_column_name("diameter")] = 2 * radii

    # The non-singleton spatial axes are the trailing axes of the (Z, Y, X) frame.
    axis_codes = [axes.label_axis_codes[axis] for axis in axes.space_axes]
    centroids = dict(zip(axis_codes[::-1], statistics.centroids.T[::-1], strict=False))
    for axis_code, axis_spacing in units.spacing.items():
        name = units.get_column_name(f"centroid_{axis_code.lower()}")
        columns[name] = centroids.get(axis_code, np.zeros_like(radii)) * axis_spacing
    return columns


def _build_intensity_columns(intensities: IntensityStatistics, images: IntensityImages) -> Table:
    columns = {}
    for suffix, image_index in images.intensity_indices.items():
        is_mean_only = not suffix and images.has_channel_columns
        for statistic, column in intensities.compute_columns(image_index).items():
            if statistic == "mean" or not is_mean_only:
                columns[f"{statistic}_intensity{suffix}"] = column
    for suffix, image_index in images.corrected_indices.items():
        columns[f"mean_corrected{suffix}"] = intensities.compute_columns(image_index)["mean"]
    return columns


def _build_ring_columns(rings: IntensityStatistics, images: IntensityImages, table: Table) -> Table:
    columns = {"ring_pixels": rings.pixel_counts}
    for suffix, image_index in images.intensity_indices.items():
        ring_means = rings.compute_columns(image_index)["mean"]
        divisors = np.where(ring_means == 0, np.nan, ring_means)
        columns[f"ring_mean_intensity{suffix}"] = ring_means
        columns[f"ring_ratio{suffix}"] = table[f"mean_intensity{suffix}"] / divisors
    return columns


def _summarize_frames(
    table: Table, object_counts: np.ndarray, axes: Axes, units: ColumnUnits
) -> Table:
    """Return each frame's object count, their total size, and the mean of each `mean_` column."""
    frame_indices = np.arange(len(object_counts)).repeat(object_counts)

    def sum_by_frame(column: np.ndarray) -> np.ndarray:
        return np.bincount(frame_indices, column, len(object_counts)).astype(float)

    pixel_counts = sum_by_frame(table["pixels"])
    columns = {
        "object_count": object_counts,
        f"object_{units.size_column}": pixel_counts * units.pixel_size,
        f"object_{units.size_quantity}_fraction": pixel_counts / prod(axes.space_shape),
    }
    for name, column in table.items():
        if name.startswith("mean_"):
            is_finite = np.isfinite(column)
            with np.errstate(invalid="ignore"):
                columns[name] = sum_by_frame(np.where(is_finite, column, 0)) / sum_by_frame(
                    is_finite
                )
    return columns
