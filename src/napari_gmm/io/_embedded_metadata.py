"""The JSON metadata that a saved result embeds, for values that its format cannot express.

Other programs edit a format's native fields and leave the embedded metadata unchanged, so the
native fields take precedence.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from napari_gmm._utils.axis_codes import SPACE_AXES, UNKNOWN_AXIS
from napari_gmm.io._calibration import Calibration, is_calibration_preserved
from napari_gmm.io._image import Image

METADATA_KEY = "napari-gmm"
LABEL_OUTPUTS = ("labels", "instances")

_NIFTI_GEOMETRY_FIELDS = ("affine", "voxel_axes", "space", "nifti_forms")


class EmbeddedMetadata(BaseModel):
    """`axes` and `shape` are in stored order. The class axis of memberships is stored as C."""

    output: str
    axes: Annotated[str, Field(pattern="^[TICSZYX]+$")]
    shape: tuple[int, ...]
    calibration: Calibration

    @model_validator(mode="after")
    def _check_axis_count(self) -> Self:
        if len(self.axes) != len(self.shape):
            raise ValueError(f"axes={self.axes!r} do not match shape={self.shape}")
        return self


@dataclass(frozen=True)
class FormatCapabilities:
    """The values that a format's native metadata can express."""

    # The codes that the reader assigns, in order, to stored I axes. Further ones are UNKNOWN_AXIS.
    image_axis_codes: str = ""
    # The axes whose origin is stored, so that a missing origin is 0.
    origin_axes: str = ""
    # The axes whose step is stored with its sign, and even without a unit.
    signed_axes: str = ""
    # The axes for which an unknown step has to be stored as 1.
    default_step_axes: str = ""


TIFF_CAPABILITIES = FormatCapabilities(image_axis_codes="TZC")


def parse_embedded_metadata(text: str | bytes | None) -> EmbeddedMetadata | None:
    """Return the metadata in `text`, or None if it is absent or corrupt."""
    try:
        return EmbeddedMetadata.model_validate_json(text or "")
    except ValidationError:
        return None


def merge_embedded_metadata(
    image: Image, text: str | bytes | None, capabilities: FormatCapabilities = TIFF_CAPABILITIES
) -> Image:
    """Return `image` with the metadata in `text`; only its `output` if the shape has changed."""
    metadata = parse_embedded_metadata(text)
    if metadata is None:
        return image
    axes = _restore_axes(image, metadata, capabilities)
    if axes is None:
        return replace(image, output=metadata.output)
    return apply_embedded_metadata(image, metadata, axes, capabilities)


def apply_embedded_metadata(
    image: Image, metadata: EmbeddedMetadata, axes: str, capabilities: FormatCapabilities
) -> Image:
    """Return `image` with `axes`, and with missing calibration values taken from `metadata`."""
    new_codes = dict(zip(image.axes, axes, strict=True))
    native_axes = {new for old, new in new_codes.items() if is_calibration_preserved(old, new)}
    calibration = _merge_calibrations(
        image.calibration.renamed(new_codes), metadata.calibration, native_axes, capabilities
    )
    return replace(
        image,
        axes=axes,
        calibration=calibration.fill_singleton_steps(axes, image.data.shape),
        level_calibrations=tuple(level.renamed(new_codes) for level in image.level_calibrations),
        output=metadata.output,
    )


def _restore_axes(
    image: Image, metadata: EmbeddedMetadata, capabilities: FormatCapabilities
) -> str | None:
    """Return the image's axes with the I and S of `metadata`, or None if the shapes differ."""
    unused_codes = (axis for axis in capabilities.image_axis_codes if axis not in metadata.axes)
    written_axes = [
        next(unused_codes, UNKNOWN_AXIS) if axis == "I" else axis.replace("S", "C")
        for axis in metadata.axes
    ]
    # Readers add and remove axes of length 1.
    embedded_lengths = {index: size for index, size in enumerate(metadata.shape) if size > 1}
    native_lengths = {index: size for index, size in enumerate(image.data.shape) if size > 1}
    if list(embedded_lengths.values()) != list(native_lengths.values()):
        return None
    axes = list(image.axes)
    for native_index, embedded_index in zip(native_lengths, embedded_lengths, strict=True):
        native_code = image.axes[native_index]
        embedded_code = metadata.axes[embedded_index]
        step = image.calibration.spacing.get(native_code)
        is_default_step = step is None or (
            step == 1 and native_code in capabilities.default_step_axes
        )
        is_unedited = native_code == written_axes[embedded_index] and is_default_step
        is_code_available = embedded_code == "I" or embedded_code not in axes
        if is_code_available and (is_unedited or native_code == UNKNOWN_AXIS):
            axes[native_index] = embedded_code
    return "".join(axes)


def _merge_calibrations(
    native: Calibration,
    embedded: Calibration,
    native_axes: set[str],
    capabilities: FormatCapabilities,
) -> Calibration:
    """Return `native`, plus the values of `embedded` that the format cannot express."""
    calibrated_axes = embedded.spacing.keys() | native.spacing.keys()
    has_native_lengths = bool(native_axes & set(SPACE_AXES) & calibrated_axes)
    if has_native_lengths and (native.unit is None) != (embedded.unit is None):
        # Another program has added or removed the unit, so the embedded lengths are invalid.
        time_only = embedded.renamed({"T": "T"})
        embedded = time_only.model_copy(update={"unit": None, "affine": None, "nifti_forms": None})
        capabilities = replace(capabilities, default_step_axes="")
    embedded = embedded.convert_unit(native.unit)

    def is_step_stored_natively(axis: str) -> bool:
        is_stored_without_unit = axis in capabilities.signed_axes and embedded.spacing[axis] != 1
        return axis in native_axes and bool(embedded.unit_of(axis) or is_stored_without_unit)

    native_spacing = {
        axis: step
        for axis, step in native.spacing.items()
        if step != 1 or axis in embedded.spacing or axis not in capabilities.default_step_axes
    }
    embedded_spacing = {
        axis: step for axis, step in embedded.spacing.items() if not is_step_stored_natively(axis)
    }
    spacing = embedded_spacing | native_spacing
    origin_axes = native_axes & set(capabilities.origin_axes)
    embedded_origin = {
        axis: offset for axis, offset in embedded.origin.items() if axis not in origin_axes
    }
    signed_axes = native_axes & set(capabilities.signed_axes)
    flipped_axes = (set(embedded.flipped_axes) - signed_axes) | set(native.flipped_axes)
    is_time_removed = "T" in embedded.spacing and "T" not in spacing
    uses_native_time_unit = "T" in native_spacing or is_time_removed
    merged = Calibration(
        spacing=spacing,
        origin=embedded_origin | native.origin,
        unit=embedded.unit or native.unit,
        time_unit=native.time_unit if uses_native_time_unit else embedded.time_unit,
        flipped_axes="".join(flipped_axes),
    )
    if native.affine is not None:
        geometry = native
    elif embedded.affine is not None and _has_same_position(merged, embedded):
        geometry = embedded.with_spacing(spacing)
    else:
        return merged
    nifti_geometry = {name: getattr(geometry, name) for name in _NIFTI_GEOMETRY_FIELDS}
    return merged.model_copy(update=nifti_geometry)


def _has_same_position(first: Calibration, second: Calibration) -> bool:
    """Return whether the spatial origins, to 5 significant digits, and the directions are equal."""

    def get_position(calibration: Calibration) -> list[tuple[str, bool]]:
        return [
            (f"{calibration.origin.get(axis) or 0:.5g}", axis in calibration.flipped_axes)
            for axis in SPACE_AXES
        ]

    return get_position(first) == get_position(second)
