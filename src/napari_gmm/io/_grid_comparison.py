"""Compares the pixel grid of a mask with that of its image."""

import math

import numpy as np

from napari_gmm._utils.axis_codes import SPACE_AXES
lazy from napari_gmm.io._calibration import Calibration

SPACING_TOLERANCE = 0.01  # relative: 0.645 is often written as 0.65
DIRECTION_TOLERANCE = 0.002  # in radians
POSITION_TOLERANCE = 0.25  # in pixels


def find_grid_mismatch(
    image: Calibration, mask: Calibration, axes: list[str], check_position: bool
) -> str | None:
    """Implement `Calibration.find_grid_mismatch` for the spatial `axes`."""
    if _is_default_identity(mask):
        return None
    are_both_nifti = image.affine is not None and mask.affine is not None
    # NIfTI headers often omit the unit. Elsewhere, a length without a unit may be in any unit.
    if not are_both_nifti and (image.unit is None) != (mask.unit is None):
        return None
    mask = mask.convert_unit(image.unit)
    if are_both_nifti and image.space and mask.space and check_position:
        # Libraries differ in the form that they prefer, and write that one to a mask.
        forms = [image.affine]
        if image.nifti_forms is not None and image.nifti_forms.qform_code:
            forms.append(image.nifti_forms.qform)
        mismatches = [_compare_affines(np.array(form), image, mask, axes) for form in forms]
        return mismatches[0] if all(mismatches) else None
    if _is_default_identity(image):
        return None
    axes = [axis for axis in axes if axis in image.spacing and axis in mask.spacing]
    mismatch = _compare_spacing(
        [image.spacing[axis] for axis in axes],
        [mask.spacing[axis] for axis in axes],
        axes,
        mask.unit,
    )
    return mismatch or (_compare_origins(image, mask, axes) if check_position else None)


def _is_default_identity(calibration: Calibration) -> bool:
    """Return whether this is the identity without a unit, which programs write as a default."""
    if calibration.unit is not None:
        return False
    if calibration.affine is not None:
        return np.allclose(calibration.affine, np.eye(4))
    steps = {calibration.get_signed_step(axis) for axis in SPACE_AXES}
    return steps == {1} and not calibration.origin.keys() - {"T"}


def _compare_spacing(
    expected: list[float], actual: list[float], axes: list[str], unit: str | None
) -> str | None:
    if np.allclose(actual, expected, rtol=SPACING_TOLERANCE, atol=0):
        return None
    return (
        f"has a pixel size ({', '.join(axes)}) of {_format_lengths(actual, unit)}, but the "
        f"image has {_format_lengths(expected, unit)}"
    )


def _compare_affines(
    expected: np.ndarray, image: Calibration, mask: Calibration, axes: list[str]
) -> str | None:
    actual = np.array(mask.affine)
    axes = [axis for axis in axes if axis in image.voxel_axes and axis in mask.voxel_axes]
    expected_columns = expected[:3, [image.voxel_axes.index(axis) for axis in axes]]
    actual_columns = actual[:3, [mask.voxel_axes.index(axis) for axis in axes]]
    expected_spacing = np.linalg.norm(expected_columns, axis=0)
    actual_spacing = np.linalg.norm(actual_columns, axis=0)
    # Cross-multiplied, because a degenerate affine has columns of length 0.
    deviation = np.abs(expected_columns * actual_spacing - actual_columns * expected_spacing)
    if np.any(deviation > DIRECTION_TOLERANCE * expected_spacing * actual_spacing):
        return "is flipped or turned against the image, by their affines"
    if mismatch := _compare_spacing(
        expected_spacing.tolist(), actual_spacing.tolist(), axes, mask.unit
    ):
        return mismatch
    distance = math.dist(expected[:3, 3], actual[:3, 3])
    if distance > POSITION_TOLERANCE * min(expected_spacing, default=math.inf):
        return f"is shifted against the image by {_format_lengths([distance], mask.unit)}"
    return None


def _compare_origins(image: Calibration, mask: Calibration, axes: list[str]) -> str | None:
    def has_position(calibration: Calibration) -> bool:
        return any(axis in [*calibration.origin, *calibration.flipped_axes] for axis in axes)

    # Most programs save a mask without a position. An oblique NIfTI has no origin per axis.
    if not has_position(mask) or (image.affine is not None and not has_position(image)):
        return None
    for axis in axes:
        if (axis in image.flipped_axes) != (axis in mask.flipped_axes):
            return f"is flipped against the image along {axis}"
        distance = abs(image.origin.get(axis, 0.0) - mask.origin.get(axis, 0.0))
        if distance > POSITION_TOLERANCE * image.spacing[axis]:
            offset = _format_lengths([distance], mask.unit)
            return f"is shifted against the image by {offset} along {axis}"
    return None


def _format_lengths(lengths: list[float], unit: str | None) -> str:
    text = " x ".join(f"{length:.4g}" for length in lengths)
    return f"{text} {unit}" if unit else text
