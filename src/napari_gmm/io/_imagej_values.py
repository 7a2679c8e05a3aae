"""ImageJ's intensity calibration: `cf` is the function ID, and `c0`... are its coefficients."""

from collections.abc import Callable
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from napari_gmm._errors import InputError

IDENTITY_FUNCTION_ID = 20
POLYNOMIAL_FUNCTION_IDS = range(4)
SIGNED_16_BIT_COEFFICIENTS = [-32768, 1]
# The formulas of ImageJ's CurveFitter, by the function IDs of its Calibration class.
CALIBRATION_FUNCTIONS: dict[int, Callable[..., np.ndarray]] = {
    4: lambda x, a, b: a * np.exp(b * x),
    5: lambda x, a, b: a * x**b,
    6: lambda x, a, b: a * np.log(b * x),
    7: lambda x, a, b, c, d: d + (a - d) / (1 + (x / c) ** b),
    9: lambda x, a, b, c: a + b * np.log(x - c),
    10: lambda x, a, b, c, d: np.where((a <= x) & (x < d), c * ((x - a) / (d - x)) ** (1 / b), 0),
    11: lambda x, a, b, c: a * np.exp(-b * x) + c,
    12: lambda x, a, b, c, d: a + (b - a) * np.exp(-((x - c) ** 2) / (2 * d**2)),
    13: lambda x, a, b, c: a * (1 - np.exp(-b * x)) + c,
    21: lambda x, *_: np.log10(255 / np.maximum(x, 0.5)),  # uncalibrated optical density
}


def build_value_table(path: Path, metadata: dict[str, Any], dtype: np.dtype) -> np.ndarray | None:
    """Return the lookup table from stored to calibrated values, or None for the identity.

    Values outside the function's domain are NaN. ImageJ calibrates only 8-bit and 16-bit images.
    """
    function_id = metadata.get("cf", IDENTITY_FUNCTION_ID)
    coefficient_keys = takewhile(metadata.__contains__, (f"c{index}" for index in count()))
    coefficients = [float(metadata[key]) for key in coefficient_keys]
    if function_id == IDENTITY_FUNCTION_ID or dtype.kind not in "iu" or dtype.itemsize > 2:
        return None
    if function_id in POLYNOMIAL_FUNCTION_IDS and len(coefficients) < 2:
        return None
    if dtype.kind == "i" and coefficients == SIGNED_16_BIT_COEFFICIENTS:
        return None  # the SampleFormat tag already makes the values signed
    # Negative values wrap to the end of the table, where negative indices select them.
    stored_values = np.arange(256**dtype.itemsize).astype(dtype).astype(float)
    with np.errstate(all="ignore"):
        if function_id in POLYNOMIAL_FUNCTION_IDS:
            values = np.polynomial.polynomial.polyval(stored_values, coefficients)
        elif function_id in CALIBRATION_FUNCTIONS:
            values = CALIBRATION_FUNCTIONS[function_id](stored_values, *coefficients)
        else:
            raise InputError(
                f"{path.name} has ImageJ calibration function cf={function_id}, which is not "
                "supported. In ImageJ, apply it with Image > Type > 32-bit, and save the result."
            )
        if metadata.get("zeroclip"):
            values = np.maximum(values, 0)
        for integer_dtype in (np.int16, np.int32):
            if np.array_equal(table := values.astype(integer_dtype), values):
                return table
        table = values.astype(np.float32)
    return np.where(np.isfinite(table), table, np.nan)
