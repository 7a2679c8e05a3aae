"""Checkpoints of stored blocks. A resumed save skips the blocks whose input is unchanged."""

from hashlib import sha256

import numpy as np

from napari_gmm._core.frame_fit import FrameFit, FrozenRecord
from napari_gmm._core.tile import Tile


class BlockCheckpoint(FrozenRecord):
    """The record of one stored block. The field names are keys in the checkpoint log."""

    checksum: str
    counts: list[list[float]] | None  # from compute_label_sums
    fit: FrameFit | None  # only if it was fitted to this block


def compute_tile_checksum(tile: Tile, parameters: str) -> str:
    """Hash `parameters` and the pixel values: a path or dask name misses a rewritten store."""
    digest = sha256(f"{parameters} {tile.box} {tile.core} {tile.pixels.dtype.str}".encode())
    for array in (tile.pixels, tile.mask, tile.scribbles):
        digest.update(b"none" if array is None else np.ascontiguousarray(array).data)
    return digest.hexdigest()
