"""Reads NIfTI-1, NIfTI-2 and Analyze. The axes are in the file's order: X, Y, Z, T."""

import math
from itertools import product
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from indexed_gzip import IndexedGzipFile

from napari_gmm._utils.axis_codes import SPACE_AXES, UNKNOWN_AXIS, select_axes
from napari_gmm.io._embedded_metadata import (
    METADATA_KEY,
    EmbeddedMetadata,
    FormatCapabilities,
    apply_embedded_metadata,
    parse_embedded_metadata,
)
from napari_gmm.io._formats import is_gzipped, split_suffix
from napari_gmm.io._image import Image
from napari_gmm.io._lazy_arrays import (
    FileArray,
    Region,
    check_data_file_exists,
    get_region_shape,
    make_size_mismatch_error,
)
from napari_gmm.io._nifti_geometry import read_calibration

MAX_DEFLATE_RATIO = 1032
NIFTI_CAPABILITIES = FormatCapabilities(
    origin_axes="TZYX", signed_axes=SPACE_AXES, default_step_axes="TZYX"
)


def read_images(path: Path) -> list[Image]:
    """Return the single image of a NIfTI or Analyze file, with lazily read pixels."""
    nibabel_image: Any = nibabel.load(path, mmap=False)
    data_path = Path(nibabel_image.file_map["image"].filename)
    is_pair = not split_suffix(path)[1].startswith(".nii")
    parts = (Path(nibabel_image.file_map["header"].filename), data_path) if is_pair else ()
    check_data_file_exists(path, data_path)
    proxy = nibabel_image.dataobj
    metadata = _read_embedded_metadata(nibabel_image.header)
    flipped_axes = "" if metadata is None else metadata.calibration.flipped_axes
    allow_flips = bool(select_axes(flipped_axes, SPACE_AXES))
    image = Image(
        NiftiPixels(data_path, proxy, parts),
        f"XYZTC{UNKNOWN_AXIS * 2}"[: len(proxy.shape)] + ("S" if proxy.dtype.names else ""),
        path,
        read_calibration(nibabel_image, allow_flips),
        parts=parts,
        output=None if metadata is None else metadata.output,
    )
    if metadata is None or metadata.shape != image.data.shape:
        return [image]
    # A NIfTI header names no axis, except that a unit of time makes the fourth one time.
    axes = metadata.axes
    if image.calibration.time_unit and "T" not in axes:
        axes = f"{axes[:3]}T{axes[4:]}"
    return [apply_embedded_metadata(image, metadata, axes, NIFTI_CAPABILITIES)]


def _read_embedded_metadata(header: Any) -> EmbeddedMetadata | None:
    prefix = METADATA_KEY.encode()
    for extension in getattr(header, "extensions", ()):
        content = bytes(extension.content)
        if content.startswith(prefix):
            return parse_embedded_metadata(content.removeprefix(prefix))
    return None


class NiftiPixels(FileArray):
    """The voxels with the file's intensity scaling applied. The file is open only during a read."""

    def __init__(self, path: Path, proxy: Any, parts: tuple[Path, ...]) -> None:
        pixel_bytes = math.prod(map(int, proxy.shape)) * proxy.dtype.itemsize
        max_ratio = MAX_DEFLATE_RATIO if is_gzipped(path) else 1
        if proxy.offset + pixel_bytes > path.stat().st_size * max_ratio:
            raise make_size_mismatch_error(path, pixel_bytes)
        self._proxy_spec = (proxy.shape, proxy.dtype, proxy.offset, proxy.slope, proxy.inter)
        self._color_fields = proxy.dtype.names
        is_scaled = (proxy.slope, proxy.inter) != (1, 0) and not self._color_fields
        dtype = np.uint8 if self._color_fields else np.float64 if is_scaled else proxy.dtype
        shape = proxy.shape + ((len(self._color_fields),) if self._color_fields else ())
        super().__init__(path, shape, dtype, parts)
        self._is_gzipped = is_gzipped(path)
        if self._is_gzipped:  # whole planes, so that none is decompressed once for each tile
            self.chunks = self.shape[:2] + (1,) * (self.ndim - 2)
        self._proxy: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_proxy": None}

    def decode(self, region: Region) -> np.ndarray:
        if self._proxy is None:
            source: Any = str(self.path)
            if self._is_gzipped:  # keeps its seek index between reads, but no file descriptor
                source = IndexedGzipFile(source, drop_handles=True)
            self._proxy = nibabel.arrayproxy.ArrayProxy(
                source, self._proxy_spec, mmap=False, keep_file_open=False
            )
        if not self._color_fields:
            return self._read_voxels(region)
        voxels = self._read_voxels(region[:-1])
        return np.stack([voxels[name] for name in self._color_fields[region[-1]]], -1)

    def _read_voxels(self, region: Region) -> np.ndarray:
        if get_region_shape(region)[0] == self.shape[0] or len(region) < 3:
            return self._proxy[region]
        # Read whole rows, plane by plane: nibabel would make one read call for each partial row.
        indices = product(*(range(span.start, span.stop) for span in region[2:]))
        planes = [self._proxy[:, region[1], *index][region[0]].copy() for index in indices]
        return np.stack(planes, -1).reshape(get_region_shape(region))
