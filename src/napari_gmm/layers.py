"""Functions on napari layers, for scripts and napari's console."""

from napari_gmm._napari.layers.auxiliary import exclude_transparent_pixels, resample_layer
from napari_gmm._napari.layers.camera_fields import align_camera_field

__all__ = ["align_camera_field", "exclude_transparent_pixels", "resample_layer"]
