"""Measures labeled objects block by block, and combines the blocks of each frame."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from napari_gmm._core.tile import Box
from napari_gmm._execution.block_grid import Block
from napari_gmm._execution.block_processor import Arrays
from napari_gmm._execution.input_arrays import InputArrays
from napari_gmm._execution.scheduler import ExecutionContext
from napari_gmm._measure.column_units import Table
from napari_gmm._measure.intensity_images import IntensityImages
from napari_gmm._measure.intensity_statistics import IntensityStatistics, merge_intensities
from napari_gmm._measure.label_array import LabelArray
from napari_gmm._measure.overlaps import Overlaps, assign_parents, count_overlaps
from napari_gmm._measure.region_statistics import RegionStatistics
from napari_gmm._measure.rings import label_rings
from napari_gmm._measure.runs import Runs
from napari_gmm._measure.shape_properties import ShapeProperties

type LabelReader = Callable[[Box], np.ndarray]  # returns a box of one frame's object labels


class BlockMeasurements(NamedTuple):
    """The measurements of the parts of objects and rings that lie in one block."""

    intensities: IntensityStatistics
    ring_intensities: IntensityStatistics | None
    overlaps: Overlaps | None


class FrameMeasurements(NamedTuple):
    """The measurements of one frame. Each field has one row per object."""

    labels: np.ndarray
    statistics: RegionStatistics
    intensities: IntensityStatistics
    ring_intensities: IntensityStatistics | None
    columns: Table  # the shape properties and the parents


@dataclass(frozen=True)
class FrameMeasurer:
    """The requested measurements. `ring_width` is in the unit of the spacing."""

    inputs: InputArrays
    images: IntensityImages
    properties: ShapeProperties
    ring_width: float | None
    parents: LabelArray | None
    context: ExecutionContext

    def measure_block(
        self, block: Block, arrays: Arrays, runs: Runs, read_labels: LabelReader
    ) -> BlockMeasurements:
        """Measure one block, whose objects are `runs`. `arrays` has the `images.outputs`."""
        regions = [runs]
        if self.ring_width is not None:
            rings = label_rings(read_labels, block.box, self.inputs.axes, self.ring_width)
            if (mask := self.inputs.read_included_pixels(block.slices)) is not None:
                rings *= mask
            regions.append(Runs.from_labels(rings))
        statistics = [
            IntensityStatistics.from_runs(region, self.images.image_count) for region in regions
        ]
        for image_index, image in enumerate(self.images.iter_images(block, arrays)):
            for region, region_statistics in zip(regions, statistics, strict=True):
                region_statistics.measure_image(image_index, region, image)
        overlaps = None
        if self.parents is not None:
            overlaps = count_overlaps(read_labels(block.box), self.parents.read_instances(block))
        return BlockMeasurements(statistics[0], statistics[1] if regions[1:] else None, overlaps)

    def merge_blocks(
        self,
        blocks: Sequence[BlockMeasurements],
        labels: np.ndarray,
        statistics: RegionStatistics,
        read_labels: LabelReader,
    ) -> FrameMeasurements:
        """Return the measurements of the frame whose objects have the ascending `labels`."""
        columns = self.properties.compute_columns(labels, statistics, read_labels, self.context)
        if overlaps := [block.overlaps for block in blocks if block.overlaps is not None]:
            children, parents = assign_parents(overlaps)
            columns["parent_object"] = np.zeros(len(labels), np.int64)
            columns["parent_object"][np.searchsorted(labels, children)] = parents
        rings = [block.ring_intensities for block in blocks if block.ring_intensities is not None]
        return FrameMeasurements(
            labels,
            statistics,
            merge_intensities([block.intensities for block in blocks], labels),
            merge_intensities(rings, labels) if rings else None,
            columns,
        )
