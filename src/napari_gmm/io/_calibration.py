"""The mapping from pixel indices to world coordinates."""

import math
import operator
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from napari_gmm._utils.axis_codes import SPACE_AXES, select_axes
from napari_gmm._utils.units import LENGTH_UNITS, TIME_UNITS, convert_value, parse_unit_name
from napari_gmm.io._grid_comparison import find_grid_mismatch

MatrixRow = tuple[float, float, float, float]
AffineMatrix = tuple[MatrixRow, MatrixRow, MatrixRow, MatrixRow]
XformCode = Annotated[int, Field(ge=0, le=5)]


def convert_to_matrix(array: np.ndarray) -> AffineMatrix:
    """Convert an array of shape (4, 4) to nested tuples."""
    first, second, third, fourth = map(tuple, array.tolist())
    return first, second, third, fourth


class NiftiForms(BaseModel):
    """The fields of a NIfTI header that `Calibration.affine` does not determine.

    The columns of `qform` have the lengths in `pixdim`, even if `qform_code` is 0. The sform is
    `Calibration.affine` unless `sform_code` is 0.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    qform: AffineMatrix
    qform_code: XformCode
    sform_code: XformCode


class Calibration(BaseModel):
    """The spacing, origin and units of an image, by axis code (Z, Y, X, T). It is immutable.

    Parameters
    ----------
    spacing : dict of str to float, optional
        The positive distance between pixels, or frames, along each axis. An axis that is missing
        is not calibrated.
    origin : dict of str to float, optional
        The coordinate of index 0 along each axis. It is 0 for an axis that is missing.
    unit : str, optional
        The unit of Z, Y and X, as a name or symbol. It is stored as its OME-Zarr name, so "um"
        becomes "micrometer".
    time_unit : str, optional
        The unit of T, likewise.
    flipped_axes : str, optional
        The codes of the axes whose coordinate decreases with the index.
    affine : nested sequence of float of shape (4, 4), optional
        A NIfTI file's matrix from voxel indices to world coordinates.
    voxel_axes : str, default "XYZ"
        The axis codes of the first three columns of `affine`.
    space : int, default 2
        NIfTI's code for the world coordinate system of `affine` (1 scanner, 2 aligned, 4 MNI, ...),
        or 0 if the file gives no orientation.
    nifti_forms : NiftiForms, optional
        The qform of that file, and the codes of both forms. `read` sets it.

    Raises
    ------
    pydantic.ValidationError
        If a spacing is not positive, a value is not finite, or a unit is unknown. It is a subclass
        of ValueError.

    Examples
    --------
    >>> import napari_gmm as gmm
    >>> spacing = {"T": 30, "Y": 0.65, "X": 0.65}
    >>> calibration = gmm.Calibration(spacing=spacing, unit="um", time_unit="s")
    >>> calibration.unit, calibration.time_unit
    ('micrometer', 'second')
    >>> calibration.convert_unit("nm").steps("TYX")
    (650.0, 650.0)
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    spacing: dict[str, Annotated[float, Field(gt=0)]] = {}
    origin: dict[str, float] = {}
    unit: str | None = None
    time_unit: str | None = None
    flipped_axes: str = Field(default="", exclude_if=operator.not_)
    affine: AffineMatrix | None = None
    voxel_axes: Annotated[str, Field(min_length=3, max_length=3)] = "XYZ"
    space: XformCode = 2
    nifti_forms: NiftiForms | None = Field(default=None, exclude_if=operator.not_)

    @field_validator("unit", "time_unit")
    @classmethod
    def _normalize_unit(cls, text: str | None, info: ValidationInfo) -> str | None:
        is_length = info.field_name == "unit"
        unit_name = parse_unit_name(text, LENGTH_UNITS if is_length else TIME_UNITS)
        if text is not None and unit_name is None:
            examples = "nm, um or mm" if is_length else "ms, s or min"
            raise ValueError(
                f"{info.field_name}={text!r} is not a known unit. Use one such as {examples}"
            )
        return unit_name

    @field_validator("flipped_axes")
    @classmethod
    def _sort_flipped_axes(cls, axes: str) -> str:
        return "".join(sorted(set(axes.upper())))

    @classmethod
    def from_axes(
        cls, steps: Mapping[str, tuple[float, object]], origin: Mapping[str, float] | None = None
    ) -> Calibration:
        """Create a calibration from a step and a unit for each axis, as files state them.

        Parameters
        ----------
        steps : mapping of str to (float, str or None)
            The signed step and the unit, by axis code. A step of 0, NaN or infinity is ignored.
        origin : mapping of str to float, optional
            The coordinate of index 0, in the unit of that axis.

        Returns
        -------
        Calibration
            With all lengths in the unit of X, or else of Y or Z.
        """
        steps = {axis: pair for axis, pair in steps.items() if 0 < abs(pair[0]) < math.inf}
        unit_by_axis = {
            axis: parse_unit_name(text, TIME_UNITS if axis == "T" else LENGTH_UNITS)
            for axis, (_, text) in steps.items()
        }
        common_unit = next(filter(None, map(unit_by_axis.get, "XYZ")), None)

        def convert_to_common_unit(axis: str, value: float) -> float:
            axis_unit = unit_by_axis.get(axis)
            if axis_unit and common_unit and axis in SPACE_AXES:
                return convert_value(value, axis_unit, common_unit)
            return value

        return cls(
            spacing={
                axis: convert_to_common_unit(axis, abs(step)) for axis, (step, _) in steps.items()
            },
            origin={
                axis: convert_to_common_unit(axis, offset)
                for axis, offset in (origin or {}).items()
                if 0 < abs(offset) < math.inf
            },
            unit=common_unit,
            time_unit=unit_by_axis.get("T"),
            flipped_axes="".join(axis for axis, (step, _) in steps.items() if step < 0),
        )

    def steps(self, axes: str) -> tuple[float, ...] | None:
        """Return the spacing of the spatial axes in `axes`.

        Parameters
        ----------
        axes : str
            Axis codes, such as "TZYX".

        Returns
        -------
        tuple of float or None
            One value for each spatial axis, in the order of `axes`. None if any is not calibrated.
        """
        space_axes = select_axes(axes, SPACE_AXES)
        if not all(axis in self.spacing for axis in space_axes):
            return None
        return tuple(self.spacing[axis] for axis in space_axes)

    def fill_singleton_steps(self, axes: str, shape: tuple[int, ...]) -> Calibration:
        """Give uncalibrated spatial axes of length 1 a spacing of 1, if another has a spacing.

        No size depends on such a spacing, so a plane stored as a volume keeps its pixel size.

        Parameters
        ----------
        axes : str
            The axis codes of the image.
        shape : tuple of int
            The shape of the image.

        Returns
        -------
        Calibration
        """
        if not any(axis in self.spacing for axis in select_axes(axes, SPACE_AXES)):
            return self
        default_spacing = {
            axis: 1.0
            for axis, length in zip(axes, shape, strict=True)
            if length == 1 and axis in SPACE_AXES
        }
        return self.model_copy(update={"spacing": default_spacing | self.spacing})

    def get_signed_step(self, letter: str, default: float = 1.0) -> float:
        """Return the spacing of an axis, negated if the axis is flipped.

        Parameters
        ----------
        letter : str
            The axis code.
        default : float, default 1.0
            The spacing of an axis that is not calibrated.

        Returns
        -------
        float
        """
        step = self.spacing.get(letter, default)
        return -step if letter in self.flipped_axes else step

    def unit_of(self, letter: str) -> str | None:
        """Return the unit of an axis.

        Parameters
        ----------
        letter : str
            The axis code.

        Returns
        -------
        str or None
            `time_unit` for T and `unit` for other axes. None if the axis is not calibrated.
        """
        if letter not in self.spacing:
            return None
        return self.time_unit if letter == "T" else self.unit

    def with_spacing(self, spacing: Mapping[str, float]) -> Calibration:
        """Return a copy with another spacing, but the same directions and origin.

        Parameters
        ----------
        spacing : mapping of str to float
            The new spacing, by axis code. Other axes keep theirs.

        Returns
        -------
        Calibration
            With the columns of `affine` and of the qform scaled to match.
        """
        column_factors = [
            spacing[axis] / self.spacing.get(axis, 1.0)
            if axis in spacing and axis in SPACE_AXES
            else 1.0
            for axis in self.voxel_axes
        ]
        matrices = self._scale_matrices([*column_factors, 1.0])
        return self.model_copy(update={"spacing": {**self.spacing, **spacing}} | matrices)

    def convert_unit(self, unit: str | None) -> Calibration:
        """Return the same geometry with all lengths in `unit`.

        Parameters
        ----------
        unit : str or None
            A unit of length. Lengths that have no unit are assumed to be in it already. None
            changes nothing.

        Returns
        -------
        Calibration
        """
        source_unit = self.unit
        target_unit = Calibration(unit=unit).unit
        if source_unit is None or target_unit is None or source_unit == target_unit:
            return self.model_copy(update={"unit": target_unit or source_unit})

        def convert_lengths(values: dict[str, float]) -> dict[str, float]:
            return {
                axis: convert_value(value, source_unit, target_unit)
                if axis in SPACE_AXES
                else value
                for axis, value in values.items()
            }

        update = {
            "spacing": convert_lengths(self.spacing),
            "origin": convert_lengths(self.origin),
            "unit": target_unit,
        }
        row_factors = [[convert_value(1, source_unit, target_unit)]] * 3 + [[1.0]]
        return self.model_copy(update=update | self._scale_matrices(row_factors))

    def _scale_matrices(self, factors: ArrayLike) -> dict[str, Any]:
        """Return the fields that hold matrices, multiplied elementwise by `factors`."""
        fields: dict[str, Any] = {}
        if self.affine is not None:
            fields["affine"] = convert_to_matrix(np.multiply(self.affine, factors))
        if self.nifti_forms is not None:
            qform = convert_to_matrix(np.multiply(self.nifti_forms.qform, factors))
            fields["nifti_forms"] = self.nifti_forms.model_copy(update={"qform": qform})
        return fields

    def renamed(self, names: Mapping[str, str]) -> Calibration:
        """Return the calibration of the same image under other axis codes.

        Parameters
        ----------
        names : mapping of str to str
            The new code for each old one. An axis loses its calibration if it is omitted, or if
            its code changes other than from one spatial axis to another.

        Returns
        -------
        Calibration
        """
        new_codes = {old: new for old, new in names.items() if is_calibration_preserved(old, new)}

        def rename_keys(values: dict[str, float]) -> dict[str, float]:
            return {new_codes[axis]: value for axis, value in values.items() if axis in new_codes}

        flipped_axes = sorted(new_codes.get(axis, "") for axis in self.flipped_axes)
        return self.model_copy(
            update={
                "spacing": rename_keys(self.spacing),
                "origin": rename_keys(self.origin),
                "flipped_axes": "".join(flipped_axes),
                "voxel_axes": "".join(names.get(axis, axis) for axis in self.voxel_axes),
            }
        )

    def find_grid_mismatch(
        self, other: Calibration, shape_by_axis: Mapping[str, int], *, check_position: bool = True
    ) -> str | None:
        """Describe how the pixel grid of a mask differs from this one, beyond rounding.

        Parameters
        ----------
        other : Calibration
            The calibration of the mask. A value that it does not specify matches any.
        shape_by_axis : mapping of str to int
            The length of each axis. Only spatial axes longer than 1 are compared.
        check_position : bool, default True
            Whether to compare the origin and the directions as well as the spacing.

        Returns
        -------
        str or None
            A verb phrase such as "is shifted against the image by 30 millimeter", or None if the
            grids match.
        """
        axes = [axis for axis in SPACE_AXES if shape_by_axis.get(axis, 1) > 1]
        return find_grid_mismatch(self, other, axes, check_position)


def is_calibration_preserved(old_code: str, new_code: str) -> bool:
    """Return whether a renamed axis keeps its calibration: a length never becomes a time."""
    return old_code == new_code or {old_code, new_code} <= set(SPACE_AXES)
