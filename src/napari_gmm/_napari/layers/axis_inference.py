"""Inference of a layer's axis codes from its axis labels, units and scale."""

from dataclasses import dataclass

from napari.layers import Image, Labels

_AXIS_NAMES_BY_CODE = {
    "T": ("t", "time", "frame", "frames", "timepoint"),
    "C": ("c", "ch", "channel", "channels"),
    "Z": ("z", "depth", "plane", "slice"),
    "Y": ("y", "row"),
    "X": ("x", "col", "column"),
    "I": ("i", "image", "position", "series"),
    "S": ("s", "rgb"),
}
_AXIS_CODES_BY_NAME = {name: code for code, names in _AXIS_NAMES_BY_CODE.items() for name in names}


@dataclass(frozen=True)
class InferredAxes:
    axes: str
    warning: str = ""  # non-empty if the layer's metadata does not determine `axes`


def infer_axes(layer: Image | Labels) -> InferredAxes:
    """Return one axis code for each axis of `layer.data`."""
    codes = [""] * layer.ndim

    def assign_first_unused(axis: int, candidates: str) -> None:
        if not codes[axis]:
            codes[axis] = next((code for code in candidates if code not in codes), "")

    for axis, (label, unit) in enumerate(zip(layer.axis_labels, layer.units, strict=True)):
        assign_first_unused(axis, _AXIS_CODES_BY_NAME.get(label.strip().lower(), ""))
        assign_first_unused(axis, "T" if unit.dimensionality == "[time]" else "")
    unnamed_axes = [axis for axis in reversed(range(layer.ndim)) if not codes[axis]]
    unused_plane_codes = [code for code in "XY" if code not in codes]
    for axis, code in zip(unnamed_axes, unused_plane_codes, strict=False):
        assign_first_unused(axis, code)
    for axis in unnamed_axes:
        assign_first_unused(axis, "Z" if layer.units[axis].dimensionality == "[length]" else "")

    ambiguous_axes = [axis for axis in reversed(unnamed_axes) if not codes[axis]]
    if len(ambiguous_axes) > 2:  # a hyperstack: TCZYX or TZCYX
        assign_first_unused(min(ambiguous_axes[-2:], key=lambda axis: layer.data.shape[axis]), "C")
    if len(ambiguous_axes) > 1 or (ambiguous_axes and layer.scale[ambiguous_axes[0]] != 1):
        assign_first_unused(max(axis for axis in ambiguous_axes if not codes[axis]), "Z")
    for axis in ambiguous_axes:
        assign_first_unused(axis, "TZCI")
    axes = "".join(code or "I" for code in codes) + "S" * getattr(layer, "rgb", False)
    if all(layer.data.shape[axis] == 1 for axis in ambiguous_axes):
        return InferredAxes(axes)
    return InferredAxes(
        axes,
        f"The layer does not name its axes, so axes={axes!r} is a guess for shape "
        f"{tuple(layer.data.shape)}. Check Axes: T is time, Z is depth and C is channels.",
    )
