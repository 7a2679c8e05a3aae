"""The axis codes: the letters of an axes string such as "TZCYX"."""

SPACE_AXES = "ZYX"
FRAME_AXES = "TI"  # time, and unrelated images
CHANNEL_AXES = "CS"  # channels, and RGB(A) samples
IMAGE_AXES = SPACE_AXES + FRAME_AXES + CHANNEL_AXES
CLASS_AXIS = "K"  # of the memberships
UNKNOWN_AXIS = "?"  # a file's axis that the file does not identify


def select_axes(axes: str, codes: str) -> str:
    """Return the codes of `axes` that are in `codes`, in the order of `axes`."""
    return "".join(axis for axis in axes if axis in codes)


def remove_axes(axes: str, codes: str) -> str:
    """Return `axes` without the axes in `codes`."""
    return "".join(axis for axis in axes if axis not in codes)


def find_axis_indices(axes: str, codes: str) -> tuple[int, ...]:
    """Return the indices in `axes` of the axes that are in `codes`."""
    return tuple(index for index, axis in enumerate(axes) if axis in codes)
