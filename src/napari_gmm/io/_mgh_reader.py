"""Reads FreeSurfer's MGH and MGZ. As for NIfTI, the axes are X, Y, Z, T."""

from pathlib import Path

import nibabel
from nibabel.openers import ImageOpener

from napari_gmm.io._image import Image
from napari_gmm.io._nifti_reader import NiftiPixels
from napari_gmm.io._volume_geometry import build_volume_calibration


def read_images(path: Path) -> list[Image]:
    """Return the single image of the file, with lazily read pixels."""
    with ImageOpener(str(path)) as file:  # `nibabel.load` leaves the file open
        header = nibabel.freesurfer.mghformat.MGHHeader.from_fileobj(file)
    proxy = nibabel.arrayproxy.ArrayProxy(str(path), header)
    axes = "XYZT"[: len(proxy.shape)]
    time_step = (float(str(header["tr"])), "ms")
    calibration = build_volume_calibration(header.get_affine().astype(float), axes, "mm", time_step)
    return [Image(NiftiPixels(path, proxy, ()), axes, path, calibration)]
