"""Pixel spacing from the coordinate arrays of xarray objects and Zarr stores."""

import numpy as np
from numpy.typing import DTypeLike

COORDINATE_TOLERANCE = 0.05  # fraction of a step; covers float32 and decimal rounding
_MAX_SIGNIFICANT_DIGITS = 12


def compute_uniform_step(coordinates: np.ndarray, stored_dtype: DTypeLike) -> float | None:
    """Return the signed step of 1D float `coordinates`, rounded to the precision of `stored_dtype`.

    Returns None if there are fewer than 2 coordinates, or if they are not evenly spaced.
    """
    if len(coordinates) < 2:
        return None
    step = (coordinates[-1] - coordinates[0]) / (len(coordinates) - 1)
    max_deviation = np.abs(np.diff(coordinates) - step).max()
    if not max_deviation < COORDINATE_TOLERANCE * abs(step):  # true for NaN too
        return None
    precision = np.finfo(np.result_type(stored_dtype, np.float32)).precision
    return float(f"{step:.{min(precision, _MAX_SIGNIFICANT_DIGITS)}g}")
