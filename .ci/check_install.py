"""Run in an empty folder: napari finds the installed plugin, and its command segments a file."""

import subprocess
import sys
from pathlib import Path

import tifffile
from npe2 import PluginManager

import napari_gmm
from napari_gmm.samples import bleaching_movie

assert Path(napari_gmm.__file__).is_relative_to(sys.prefix), "imported from the checkout"

plugins = PluginManager.instance()
plugins.discover()
widgets = plugins.get_manifest("napari-gmm").contributions.widgets
assert {"Threshold", "Local GMM"} <= {widget.display_name for widget in widgets}

movie = bleaching_movie()
tifffile.imwrite("movie.tif", movie.image, imagej=True, metadata={"axes": "TYX"})
command = Path(sys.executable).with_name("napari-gmm")
subprocess.run([command, "local-gmm", "movie.tif", "--output", "results"], check=True)
agreement = (tifffile.imread("results/movie_labels.tif") == movie.truth).mean()
assert agreement > 0.98, f"only {agreement:.1%} of the labels are right"
print(f"Discovered, and {agreement:.1%} of a movie's labels are right.")
