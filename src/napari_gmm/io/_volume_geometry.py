"""Builds a `Calibration` from the patient coordinate system of a medical image."""

import numpy as np
from numpy.typing import ArrayLike

from napari_gmm.io._calibration import Calibration, convert_to_matrix

SCANNER_CODE = 1  # in NIfTI's numbering
LPS_TO_RAS = (-1.0, -1.0, 1.0)


def build_affine(directions: ArrayLike, origin: ArrayLike, signs: ArrayLike) -> np.ndarray:
    """Return the matrix from (X, Y, Z) indices to RAS coordinates.

    `directions` has one step vector per row for 2 or 3 axes, in a coordinate system that the
    factors `signs` convert to RAS. A 2D image gets the unit normal as its third direction.
    """
    directions = np.asarray(directions, float)
    origin = np.asarray(origin, float)
    affine = np.eye(4)
    affine[: directions.shape[1], : len(directions)] = directions.T
    affine[: len(origin), 3] = origin
    if len(directions) == 2:
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal / np.linalg.norm(normal)
    affine[:3] *= np.reshape(signs, (3, 1))
    return affine + 0.0  # no negative zeros


def build_volume_calibration(
    affine: np.ndarray, axes: str, unit: str | None, time_step: tuple[float, object] = (0, None)
) -> Calibration:
    """Return the calibration of `axes`. As for NIfTI, only a positive diagonal gives an origin.

    The Z step is the distance between the planes, so that a sheared stack has the right volumes.
    """
    linear = affine[:3, :3]
    normal = np.cross(linear[:, 0], linear[:, 1])
    lengths = np.linalg.norm(linear, axis=0)
    lengths[2] = abs(normal @ linear[:, 2]) / np.linalg.norm(normal)
    steps: dict[str, tuple[float, object]] = {
        code: (float(f"{length:.7g}"), unit) for code, length in zip("XYZ", lengths, strict=True)
    }
    steps = {code: step for code, step in (steps | {"T": time_step}).items() if code in axes}
    origin = {}
    if np.allclose(linear, np.diag(np.abs(np.diag(linear)))):
        origin = {code: affine[index, 3] for index, code in enumerate("XYZ") if code in axes}
    return Calibration.from_axes(steps, origin).model_copy(
        update={"affine": convert_to_matrix(affine), "space": SCANNER_CODE}
    )
