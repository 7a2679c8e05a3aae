"""Samples a bounded number of pixels of each scribble label, independently of the tiling."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_gmm._core.tile import Tile

_MAX_PIXELS_PER_SCRIBBLE = 4000
_HASH_MULTIPLIERS = np.array(
    [0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64
)


@dataclass(frozen=True)
class ScribbleSample:
    """n scribbled pixels."""

    labels: np.ndarray  # (n,) scribble labels
    positions: np.ndarray  # (3, n) frame coordinates
    pixels: np.ndarray  # (C, n) float64


def _subsample_scribbles(
    labels: np.ndarray, positions: np.ndarray, pixels: np.ndarray
) -> ScribbleSample:
    """Keep the _MAX_PIXELS_PER_SCRIBBLE pixels of each label with the lowest position hashes."""
    hashes = (positions.astype(np.uint64) * _HASH_MULTIPLIERS[:, None]).sum(0)
    order = np.lexsort((hashes, labels))
    ranks = np.arange(len(order)) - labels[order].searchsorted(labels[order])
    selected = order[ranks < _MAX_PIXELS_PER_SCRIBBLE]
    return ScribbleSample(labels[selected], positions[:, selected], pixels[:, selected])


def sample_scribbles(tile: Tile) -> ScribbleSample | None:
    """Sample the valid scribbled pixels in the tile's core. Return None if there are none."""
    if tile.scribbles is None:
        return None
    core = tile.get_subtile(tile.core, (0, 0, 0))
    assert core.scribbles is not None
    is_scribbled = core.scribbles > 0 if core.mask is None else (core.scribbles > 0) & core.mask
    # This takes a tenth of the time of np.nonzero.
    indices = np.unravel_index(np.flatnonzero(is_scribbled), is_scribbled.shape)
    pixels = core.pixels[:, indices[0], indices[1], indices[2]].astype(np.float64)
    is_finite = np.isfinite(pixels).all(0)
    if not is_finite.any():
        return None
    labels = core.scribbles[indices]
    positions = np.array(indices) + np.array(core.box.start)[:, None]
    return _subsample_scribbles(labels[is_finite], positions[:, is_finite], pixels[:, is_finite])


def merge_scribble_samples(samples: Sequence[ScribbleSample]) -> ScribbleSample | None:
    """Return one bounded sample from `samples`, or None if the sequence is empty."""
    if not samples:
        return None
    return _subsample_scribbles(
        np.hstack([sample.labels for sample in samples]),
        np.hstack([sample.positions for sample in samples]),
        np.hstack([sample.pixels for sample in samples]),
    )
