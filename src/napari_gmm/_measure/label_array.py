"""A label array from the caller: painted classes, numbered instances, or parent objects."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from napari_gmm._errors import InputError
from napari_gmm._execution.block_grid import Block
from napari_gmm._inputs.axes import Axes
from napari_gmm._inputs.metadata import align_auxiliary
from napari_gmm._inputs.validation import convert_to_array, is_in_memory

_MAX_LABEL = np.iinfo(np.uint32).max


class LabelArray:
    """An integer array, validated against the `image` with `axes` and read one block at a time."""

    def __init__(self, labels: Any, image: Any, axes: Axes, name: str = "labels") -> None:
        labels = align_auxiliary(labels, "labels", image, axes)
        self._labels = convert_to_array(labels, f"{name} array")
        self._axes = axes
        self._name = name
        self.is_in_memory = is_in_memory(self._labels)
        shape = tuple(self._labels.shape)
        if shape != axes.label_shape or self._labels.dtype.kind == "f":
            raise InputError(
                f"The {name} array has dtype {self._labels.dtype} and shape {shape}. Pass integers "
                f"with the shape of the image without its channels, {axes.label_shape}."
            )

    def read_block(self, block: Block) -> np.ndarray:
        return np.asarray(self._labels[block.slices])

    def read_instances(self, block: Block) -> np.ndarray:
        """Return a block as (Z, Y, X) uint32 object numbers."""
        labels = self._axes.to_frame(self.read_block(block))
        if not np.can_cast(labels.dtype, np.uint32) and (
            labels.min() < 0 or int(labels.max()) > _MAX_LABEL
        ):
            raise InputError(
                f"The {self._name} array has values from {labels.min()} to {labels.max()}; object "
                f"numbers must be from 0 to {_MAX_LABEL}. Renumber them."
            )
        return labels.astype(np.uint32, copy=False)

    def has_several_values(self, blocks: Iterable[Block]) -> bool:
        """Return whether there are two different non-zero values. Reading stops at the second."""
        if self._labels.dtype == bool:
            return False
        extremes = set()
        for block in blocks:
            labels = self.read_block(block)
            if (values := labels[labels != 0]).size:
                extremes |= {values.min(), values.max()}
            if len(extremes) > 1:
                return True
        return False
