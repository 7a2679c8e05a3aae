"""Assigns each child object to the parent that overlaps it most."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Overlaps(NamedTuple):
    """The pixel count of each overlapping pair, whose key is `child << 32 | parent`."""

    pair_keys: np.ndarray
    pixel_counts: np.ndarray


def count_overlaps(children: np.ndarray, parents: np.ndarray) -> Overlaps:
    """Return the overlaps in one tile of two uint32 label images."""
    is_overlap = (children != 0) & (parents != 0)
    pair_keys = children[is_overlap].astype(np.uint64) << 32 | parents[is_overlap]
    return Overlaps(*np.unique(pair_keys, return_counts=True))


def assign_parents(tile_overlaps: Sequence[Overlaps]) -> tuple[np.ndarray, np.ndarray]:
    """Return a frame's children that have a parent, ascending, and their parents.

    Of parents with equal overlaps, the lowest label is chosen.
    """
    tile_keys, tile_counts = map(np.concatenate, zip(*tile_overlaps, strict=True))
    pair_keys, pair_indices = np.unique(tile_keys, return_inverse=True)
    pixel_counts = np.bincount(pair_indices, tile_counts)
    children = (pair_keys >> 32).astype(np.int64)
    parents = (pair_keys & 0xFFFFFFFF).astype(np.int64)
    order = np.lexsort((parents, -pixel_counts, children))
    unique_children, first_indices = np.unique(children[order], return_index=True)
    return unique_children, parents[order[first_indices]]
