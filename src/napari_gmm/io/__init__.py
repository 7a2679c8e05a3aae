"""Readers and writers for images and results, with their axes and calibration."""

from napari_gmm.io._calibration import Calibration
from napari_gmm.io._image import Image
from napari_gmm.io._reader import read, read_all
lazy from napari_gmm.io._writer import save_array, save_result

__all__ = ["Calibration", "Image", "read", "read_all", "save_array", "save_result"]
