"""The colormap, blending and contrast limits of each output layer."""

from collections.abc import Callable
from typing import Any

import numpy as np
from napari.layers import Labels
from napari.utils.colormaps import CyclicLabelColormap

from napari_gmm._rendering.palette import CLASS_COLORS

COLORBAR_ROLES = ("bias", "membership", "flat_field", "additive_background", "volume_fractions")
PER_CLASS_ROLES = ("membership", "volume_fractions")
_MIN_BIAS_DEVIATION = 0.1  # so that a nearly constant field appears uniform
_STYLES_BY_ROLE: dict[str, dict[str, Any]] = {
    "bias": {"colormap": "coolwarm", "rendering": "average", "visible": False},
    "flat_field": {"colormap": "coolwarm", "rendering": "average", "visible": False},
    "dark_field": {"visible": False},
    "corrected": {"visible": False},
    "additive_background": {"rendering": "average", "visible": False},
    "volume_fractions": {"colormap": "magma", "visible": False},
    "membership": {"colormap": "magma", "visible": False},
    "uncertainty": {"colormap": "magenta", "blending": "additive"},
    "edges": {"colormap": "cyan", "blending": "additive"},
    "histogram": {"interpolation2d": "linear", "visible": False},
}


def convert_output_to_role(output_name: str) -> str:
    """Return the role of the layer that shows the output `output_name` of a Result."""
    return "membership" if output_name == "memberships" else output_name


def convert_role_to_output(role: str) -> str:
    """Return the output name that a file with the data of a layer with `role` records."""
    return "instances" if is_objects_role(role) else {"membership": "memberships"}.get(role, role)


def is_objects_role(role: str) -> bool:
    """Return whether `role` is "objects", or that of a child, such as "spots_objects"."""
    return role.endswith("objects")


def get_layer_style(role: str, rgb: bool = False) -> dict[str, Any]:
    """Return the options of a new layer. Later runs do not reset the user's changes to them."""
    if role in ("labels", "preview"):
        colors = ["transparent", *CLASS_COLORS[1:]]
        return {"colormap": CyclicLabelColormap(colors=colors), "opacity": 0.6}
    options = _STYLES_BY_ROLE[role] | {"rgb": rgb}
    if rgb:
        options.pop("colormap", None)
    return options


def apply_comparison_style(labels: Labels) -> None:
    """Draw `labels` as outlines in other colors, which remain visible under the next run's."""
    colors = ["transparent", *CLASS_COLORS[5:], *CLASS_COLORS[1:5]]  # label 1 is yellow
    labels.colormap = CyclicLabelColormap(colors=colors)
    labels.contour = 2
    labels.opacity = 1.0


def compute_contrast_limits(
    output_name: str, read_sample: Callable[[], np.ndarray]
) -> tuple[float, float]:
    """Return the contrast limits of an output. Without them, napari would compute frames.

    `read_sample` is called only for an output whose range is not [0, 1].
    """
    if output_name in ("memberships", "volume_fractions", "uncertainty", "edges"):
        return 0.0, 1.0
    values = read_sample()
    values = values[np.isfinite(values)]
    if output_name in ("bias", "flat_field"):  # symmetric, so that the neutral color is at 1
        deviation = float(np.abs(values - 1).max(initial=_MIN_BIAS_DEVIATION))
        return 1 - deviation, 1 + deviation
    low, high = np.quantile(values, [0.001, 0.999]).tolist() if values.size else (0.0, 1.0)
    return low, high if high > low else low + max(abs(low), 1.0)
