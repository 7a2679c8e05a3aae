"""The three steps of every segmentation. Previews, tiles, time series and batches all call these.

1. `sample_tile` reduces each tile of a frame to a bounded `FrameSample`; `merge_samples` merges
   the samples of a frame's tiles.
2. `fit_frames` fits a `FrameFit` to samples. It never reads the image.
3. `apply_fit` computes the outputs of a tile from the fit, the tile and its halo.

The merged sample does not depend on the tiling, and step 3 is local, so any tiling gives the same
labels.
"""

from napari_gmm._core.fitting import fit_frames
from napari_gmm._core.inference.apply import apply_fit
from napari_gmm._core.sampling.frame_sample import merge_samples, sample_tile

__all__ = ["apply_fit", "fit_frames", "merge_samples", "sample_tile"]
