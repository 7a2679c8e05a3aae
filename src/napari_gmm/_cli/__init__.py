"""The `napari-gmm` command."""

from napari_gmm._cli.app import main

__all__ = ["main"]
