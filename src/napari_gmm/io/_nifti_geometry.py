"""Converts between a `Calibration` and the geometry fields of a NIfTI or Analyze header."""

from typing import Any

import nibabel
import numpy as np
from nibabel.spatialimages import HeaderDataError

from napari_gmm._utils.axis_codes import SPACE_AXES
from napari_gmm._utils.units import LENGTH_UNITS, convert_value, parse_unit_name
from napari_gmm.io._calibration import Calibration, NiftiForms, convert_to_matrix

UNKNOWN_CODE = 0
ALIGNED_CODE = 2
LENGTH_UNIT_CODES = {"meter": "meter", "millimeter": "mm", "micrometer": "micron"}
TIME_UNIT_CODES = {"second": "sec", "millisecond": "msec", "microsecond": "usec"}


def read_calibration(nibabel_image: Any, allow_flips: bool) -> Calibration:
    """Return the calibration of a nibabel image.

    An origin for each axis exists only if the affine is diagonal, and positive too unless
    `allow_flips` is set: most scans have a negative axis, and are shown on their voxel grid.
    """
    header = nibabel_image.header
    if isinstance(header, nibabel.Nifti1Header):
        length_unit, time_unit = header.get_xyzt_units()
        forms = _read_forms(header)
        space_code = forms.sform_code or forms.qform_code
        affine = header.get_sform() if forms.sform_code else np.array(forms.qform)
        time_origin = _round_float32(header["toffset"][()])
    else:
        header_unit = header["vox_units"].item().decode("latin-1")
        length_unit = parse_unit_name(header_unit, LENGTH_UNITS) or "mm"
        time_unit = None
        forms = None
        # Analyze has no orientation, unless SPM has added an origin or a .mat file.
        affine = nibabel_image.affine
        space_code = UNKNOWN_CODE if np.allclose(affine, header.get_base_affine()) else ALIGNED_CODE
        time_origin = 0.0
    if space_code == UNKNOWN_CODE:
        affine = _get_pixdim_matrix(header)
    zooms = list(map(_round_float32, header.get_zooms()))
    signs = np.sign(np.diag(affine)[:3])
    is_diagonal = np.allclose(affine[:3, :3], np.diag(np.diag(affine)[:3]))
    origin = {"T": time_origin}
    if is_diagonal and (allow_flips or all(signs >= 0)):
        origin |= dict(zip("XYZ", affine[:3, 3].tolist(), strict=True))
        zooms[:3] = [-zoom if sign < 0 else zoom for zoom, sign in zip(zooms, signs, strict=False)]
    units = [length_unit] * 3 + [time_unit]
    steps = dict(zip("XYZT", zip(zooms, units, strict=False), strict=False))
    origin = {axis: offset for axis, offset in origin.items() if axis in steps}
    return Calibration.from_axes(steps, origin).model_copy(
        update={"affine": convert_to_matrix(affine), "space": space_code, "nifti_forms": forms}
    )


def _round_float32(value: Any) -> float:
    """Convert via the decimal string, so that a stored float32 of 0.3 is not 0.30000001192."""
    return float(str(value))


def _get_pixdim_matrix(header: Any) -> np.ndarray:
    pixdim = np.abs(header["pixdim"][1:4], dtype=float)
    return np.diag([*np.where(np.isfinite(pixdim) & (pixdim > 0), pixdim, 1.0), 1.0])


def _read_forms(header: Any) -> NiftiForms:
    """Return the qform and both codes. A form with an invalid matrix gets `UNKNOWN_CODE`."""
    try:
        qform = header.get_qform()
    except ValueError, HeaderDataError:
        qform = np.full((4, 4), np.nan)
    has_qform = np.isfinite(qform).all() and np.linalg.det(qform) != 0
    has_sform = np.isfinite(header.get_sform()).all()
    return NiftiForms(
        qform=convert_to_matrix(qform if has_qform else _get_pixdim_matrix(header)),
        qform_code=int(header["qform_code"]) if has_qform else UNKNOWN_CODE,
        sform_code=int(header["sform_code"]) if has_sform else UNKNOWN_CODE,
    )


def get_voxel_axes(calibration: Calibration) -> str:
    """Return the axes to store as NIfTI's first three."""
    return "XYZ" if calibration.affine is None else calibration.voxel_axes


def write_calibration(header: Any, calibration: Calibration, has_time_axis: bool) -> None:
    """Set both forms, their codes, pixdim and the units. Time is the fourth axis, if any."""
    calibration = calibration.convert_unit(_get_nearest_unit(calibration.unit))
    affine = np.array(calibration.affine or _build_affine(calibration))
    forms = calibration.nifti_forms if calibration.affine else None
    if forms is None:
        header.set_sform(affine, calibration.space)
        header.set_qform(affine, calibration.space)
        if not np.allclose(header.get_qform(), affine, atol=1e-3 * np.abs(affine[:3, :3]).max()):
            header["qform_code"] = UNKNOWN_CODE  # a qform cannot hold a shear
    else:
        header.set_sform(affine, forms.sform_code)
        is_affine_qform = forms.qform_code and not forms.sform_code
        header.set_qform(affine if is_affine_qform else np.array(forms.qform), forms.qform_code)
    time_unit = calibration.unit_of("T") if has_time_axis else None
    time_factor = 1.0
    if time_unit and time_unit not in TIME_UNIT_CODES:
        time_factor = convert_value(1, time_unit, "second")
        time_unit = "second"
    if has_time_axis:
        header["pixdim"][4] = calibration.spacing.get("T", 1.0) * time_factor
        header["toffset"] = calibration.origin.get("T", 0.0) * time_factor
    header.set_xyzt_units(
        LENGTH_UNIT_CODES.get(calibration.unit or ""), TIME_UNIT_CODES.get(time_unit or "")
    )


def _get_nearest_unit(unit: str | None) -> str | None:
    """Return `unit` if NIfTI has a code for it, and otherwise micrometer or millimeter."""
    if unit is None or unit in LENGTH_UNIT_CODES:
        return unit
    is_submicron = LENGTH_UNITS[unit].size < LENGTH_UNITS["micrometer"].size
    return "micrometer" if is_submicron else "millimeter"


def _build_affine(calibration: Calibration) -> np.ndarray:
    affine = np.diag([*map(calibration.get_signed_step, reversed(SPACE_AXES)), 1.0])
    affine[:3, 3] = [calibration.origin.get(axis, 0.0) for axis in reversed(SPACE_AXES)]
    return affine
