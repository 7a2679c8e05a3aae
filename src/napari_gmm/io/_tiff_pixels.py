"""Lazy arrays for the pixels of one TIFF series."""

import math
from contextlib import closing
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np
import tifffile
lazy import zarr

from napari_gmm.io._handle_pool import acquire_handle
from napari_gmm.io._lazy_arrays import (
    FileArray,
    RawPixels,
    Region,
    check_file_signature,
    get_file_signature,
    get_region_shape,
)

# Pages up to this size are decoded in one call, which is much faster than strip by strip.
MAX_WHOLE_PAGE_BYTES = 2**20


class ContiguousTiffPixels(RawPixels):
    """Uncompressed pixels in one contiguous byte range."""

    def __init__(self, path: Path, series: tifffile.TiffPageSeries) -> None:
        stored_dtype = series.dtype.newbyteorder(series.keyframe.parent.byteorder)
        super().__init__(path, series.shape, stored_dtype, series.dataoffset or 0)


def _open_page_file(path: Path) -> tifffile.TiffFile:
    return tifffile.TiffFile(path, is_lsm=False)


class PagedTiffPixels(FileArray):
    """Pixels in pages of strips or tiles, compressed or not.

    It stores each page's file and offset but no file handle, so it is thread-safe and picklable.
    """

    def __init__(self, path: Path, series: tifffile.TiffPageSeries) -> None:
        super().__init__(path, series.shape, series.dtype)
        pages = [page for page in series if page is not None]
        file_paths = dict.fromkeys(page.parent.filehandle.path for page in pages)
        # A file's signature is checked only when it is read, since a set can have thousands.
        self.page_files = [(file, get_file_signature(file)) for file in map(Path, file_paths)]
        # LSM tags have wrong strip offsets and byte counts, which tifffile corrects on opening.
        self.corrected_strips = {
            page.offset: (page.dataoffsets, page.databytecounts)
            for page in pages
            if series.kind == "lsm"
        }
        # The number of leading axes that index pages, not pixels within a page.
        self.outer_ndim = next(
            ndim
            for ndim in range(self.ndim + 1)
            if math.prod(self.shape[ndim:]) == series.keyframe.size
        )
        file_indices = {file_path: index for index, file_path in enumerate(file_paths)}
        locations = [(file_indices[page.parent.filehandle.path], page.offset) for page in pages]
        self.page_locations = np.array(locations)  # one row per page: file index, offset
        # With `chunks`, the chunk cache decodes a strip once for all the tiles that overlap it.
        self.chunks = ((1,) * self.ndim + series.keyframe.chunks)[-self.ndim :]

    def decode(self, region: Region) -> np.ndarray:
        outer_region = region[: self.outer_ndim]
        page_region = region[self.outer_ndim :]
        location_grid = self.page_locations.reshape(*self.shape[: self.outer_ndim], 2)
        locations = location_grid[outer_region].reshape(-1, 2).tolist()
        block = np.empty(get_region_shape(region), self.dtype)
        planes = iter(block.reshape(-1, *get_region_shape(page_region)))
        for file_index, file_locations in groupby(locations, itemgetter(0)):
            file_path, signature = self.page_files[file_index]
            try:
                # Opening parses the first page, whose OME-XML grows with the number of pages.
                with acquire_handle(_open_page_file, file_path, signature) as file, closing(file):
                    file.filehandle.open()  # the pool keeps the parsed header, but no descriptor
                    for _, offset in file_locations:
                        page = self._open_page(file, offset)
                        next(planes)[...] = self._read_page(page, page_region)
            finally:
                check_file_signature(file_path, signature)
        return block

    def _open_page(self, file: tifffile.TiffFile, offset: int) -> tifffile.TiffPage:
        file.filehandle.seek(offset)
        page = tifffile.TiffPage(file, 0)
        if offset in self.corrected_strips:
            page.dataoffsets, page.databytecounts = self.corrected_strips[offset]
        return page

    def _read_page(self, page: tifffile.TiffPage, region: Region) -> np.ndarray:
        page_shape = self.shape[self.outer_ndim :]
        if page.nbytes <= MAX_WHOLE_PAGE_BYTES or get_region_shape(region) == page_shape:
            return page.asarray(maxworkers=1).reshape(page_shape)[region]
        return np.asarray(zarr.open_array(page.aszarr(), mode="r")[region])
