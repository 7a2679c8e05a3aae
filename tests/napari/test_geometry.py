"""Axis inference and layer spacing, which need no viewer."""

import numpy as np
import pytest
from napari.layers import Image

from napari_gmm._napari.layers.axis_inference import infer_axes
from napari_gmm._napari.layers.snapshot import LayerSnapshot


@pytest.mark.parametrize(
    ("shape", "options", "expected_axes", "is_unambiguous"),
    [
        ((9, 9), {}, "YX", True),
        ((40, 40, 3), {}, "YXS", True),
        ((5, 40, 40, 4), {"axis_labels": ("Time", "y", "x")}, "TYXS", True),
        ((5, 9, 9), {"units": ("um", "um", "um")}, "ZYX", True),
        ((5, 9, 9), {"units": ("min", "um", "um")}, "TYX", True),
        ((9, 9, 5), {"axis_labels": ("x", "y", "z")}, "XYZ", True),
        ((5, 2, 9, 9), {"axis_labels": ("z", "channel", "-2", "-1")}, "ZCYX", True),
        ((5, 9, 9), {}, "TYX", False),
        ((5, 9, 9), {"scale": (2, 1, 1)}, "ZYX", False),
        ((5, 6, 9, 9), {}, "TZYX", False),
        ((5, 6, 2, 9, 9), {}, "TZCYX", False),
        ((5, 2, 6, 9, 9), {}, "TCZYX", False),
    ],
)
def test_infer_axes_uses_labels_units_and_scale(shape, options, expected_axes, is_unambiguous):
    inferred = infer_axes(Image(np.zeros(shape, np.uint8), **options))
    assert inferred.axes == expected_axes
    assert (not inferred.warning) == is_unambiguous


def test_spacing_is_converted_to_one_unit_and_includes_affine_scale():
    pixels = np.zeros((4, 5, 6, 7))
    layer = Image(pixels, scale=(60, 2, -250, 250), units=("s", "um", "nm", "nm"))
    snapshot = LayerSnapshot.from_layer(layer, "tzyx")
    assert (snapshot.spacing, snapshot.unit) == (pytest.approx((2000, 250, 250)), "nanometer")
    layer = Image(pixels[0], affine=np.diag([3.0, 1, 1, 1]), rotate=30)
    assert LayerSnapshot.from_layer(layer, "ZYX").spacing == (3, 1, 1)
