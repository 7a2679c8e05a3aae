"""The pixel-to-world transform of a layer, and the transforms of layers derived from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from napari.layers import Layer


@dataclass(frozen=True, eq=False)
class LayerTransform:
    """A layer's geometry: world = affine(rotate @ shear @ (scale * pixel) + translate)."""

    scale: np.ndarray
    translate: np.ndarray
    rotate: np.ndarray
    shear: np.ndarray
    affine: np.ndarray
    units: tuple[Any, ...]
    axis_labels: tuple[str, ...]

    @classmethod
    def from_layer(cls, layer: Layer) -> LayerTransform:
        shear = np.array(layer.shear, float)
        if shear.ndim == 1:  # napari stores only the upper triangle
            upper_triangle = shear
            shear = np.eye(layer.ndim)
            shear[np.triu_indices(layer.ndim, 1)] = upper_triangle
        return cls(
            np.array(layer.scale, float),
            np.array(layer.translate, float),
            np.array(layer.rotate, float),
            shear,
            layer.affine.affine_matrix.copy(),
            tuple(layer.units),
            tuple(layer.axis_labels),
        )

    @property
    def ndim(self) -> int:
        return len(self.scale)

    @property
    def matrix(self) -> np.ndarray:
        """The pixel-to-world matrix, in homogeneous coordinates."""
        pixel_to_physical = np.eye(self.ndim + 1)
        pixel_to_physical[:-1, :-1] = self._linear_matrix
        pixel_to_physical[:-1, -1] = self.translate
        return self.affine @ pixel_to_physical

    def convert_matrix(self, units: Sequence[Any] | None) -> np.ndarray:
        """Return `matrix` with world coordinates in `units`, which are aligned from the last axis.

        An axis whose unit has another dimensionality, such as pixel, is not converted.
        """
        factors = np.ones(self.ndim + 1)
        for axis, unit in zip(reversed(range(self.ndim)), reversed(units or ()), strict=False):
            if self.units[axis].dimensionality == unit.dimensionality:
                factors[axis] = (1.0 * self.units[axis]).m_as(unit)
        return factors[:, None] * self.matrix

    @property
    def _linear_matrix(self) -> np.ndarray:
        return self.rotate @ self.shear * self.scale

    def is_equal(self, other: LayerTransform) -> bool:
        return self.units == other.units and np.array_equal(self.matrix, other.matrix)

    def get_layer_options(self) -> dict[str, Any]:
        """Return the fields as keyword arguments of a new layer, or attributes of a layer."""
        return {
            name: value.copy() if isinstance(value, np.ndarray) else value
            for name, value in vars(self).items()
        }

    def shift_origin(self, start: Sequence[float] | np.ndarray) -> LayerTransform:
        """Return the transform of a crop whose first pixel has the index `start`."""
        return replace(self, translate=self.translate + self._linear_matrix @ np.asarray(start))

    def downsample_grid(self, factors: Sequence[float] | np.ndarray) -> LayerTransform:
        """Return the transform of a grid whose pixels each cover `factors` pixels of this one."""
        factors = np.asarray(factors, float)
        return replace(self.shift_origin((factors - 1) / 2), scale=self.scale * factors)

    def select_last_axes(self, axis_count: int) -> LayerTransform:
        """Return the transform of the last `axis_count` axes."""
        axes = slice(-axis_count, None)
        homogeneous_axes = slice(-axis_count - 1, None)
        return LayerTransform(
            self.scale[axes],
            self.translate[axes],
            self.rotate[axes, axes],
            self.shear[axes, axes],
            self.affine[homogeneous_axes, homogeneous_axes],
            self.units[axes],
            self.axis_labels[axes],
        )

    def prepend_axis(self, axis_label: str) -> LayerTransform:
        """Add a leading axis. napari aligns axes from the right, so the others stay aligned."""
        return LayerTransform(
            np.r_[1.0, self.scale],
            np.r_[0.0, self.translate],
            _embed_in_identity(self.rotate),
            _embed_in_identity(self.shear),
            _embed_in_identity(self.affine),
            ("pixel", *self.units),
            (axis_label, *self.axis_labels),
        )

    def compute_overlay_transform(
        self, image_shape: Sequence[int], plot_shape: Sequence[int]
    ) -> LayerTransform:
        """Return the transform of an axis-aligned plot that is centered within an image.

        The image has this transform and `image_shape`. `plot_shape` is (height, width).
        """
        plot_height, plot_width = plot_shape
        units = self.units
        if units[-2].dimensionality == units[-1].dimensionality:
            units = (*units[:-2], units[-1], units[-1])  # square pixels need one unit
        matrix = self.convert_matrix(units)
        edge_vectors = matrix[:-1, :-1] * np.asarray(image_shape)
        corner = matrix[:-1, -1] - matrix[:-1, :-1].sum(1) / 2
        world_min = corner + edge_vectors.clip(max=0).sum(1)
        world_max = corner + edge_vectors.clip(min=0).sum(1)
        height, width = (world_max - world_min)[-2:]
        # napari fits the view to hidden layers too, so the plot must not exceed the image.
        spacing = min(height / plot_height, width / plot_width)
        top = (world_min[-2] + world_max[-2] - spacing * (plot_height - 1)) / 2
        left = (world_min[-1] + world_max[-1] - spacing * (plot_width - 1)) / 2
        return replace(
            self,
            scale=np.r_[np.diag(matrix)[:-3], spacing, spacing],
            translate=np.r_[matrix[:-3, -1], top, left],
            rotate=np.eye(self.ndim),
            shear=np.eye(self.ndim),
            affine=np.eye(self.ndim + 1),
            units=units,
        )


def _embed_in_identity(matrix: np.ndarray) -> np.ndarray:
    """Return an identity with one more row and column, and `matrix` at its bottom right."""
    embedded = np.eye(len(matrix) + 1)
    embedded[1:, 1:] = matrix
    return embedded
