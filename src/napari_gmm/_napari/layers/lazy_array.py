"""An array that computes only the requested region.

A dask array would compute whole chunks on napari's main thread, such as a volume to display one
plane.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from napari_gmm.io._lazy_arrays import LazyArray, Region


class ComputedArray(LazyArray):
    """A read-only array whose values are `compute_region(region)`."""

    def __init__(
        self, shape: Sequence[int], dtype: DTypeLike, compute_region: Callable[[Region], np.ndarray]
    ) -> None:
        super().__init__(tuple(shape), dtype)
        self._compute_region = compute_region

    def read(self, region: Region) -> np.ndarray:
        return self._compute_region(region)

    def __deepcopy__(self, memo: dict) -> ComputedArray:
        return self  # it is read-only, and a copy would include the whole input image
