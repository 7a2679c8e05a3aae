"""Batch segmentation of files and directories, also used by the CLI and the Batch widget."""

from napari_gmm._batch.options import BatchOptions

# Lazy, so that importing `BatchOptions` does not import numba.
lazy from napari_gmm._batch.run import run_batch

__all__ = ["BatchOptions", "run_batch"]
