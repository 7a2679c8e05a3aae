"""The layers that the reader builds from vendor formats."""

import numpy as np
import pydicom.examples
import pytest
from npe2 import PluginManager
from vendor_files import write_lif

from napari_gmm.io._formats import READ_ONLY_SUFFIXES


def test_layers_are_named_by_tile_and_channel(viewer, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 250, (2, 2, 6, 7), np.uint8)
    path = write_lif(tmp_path / "a.lif", pixels, "MCYX", {"Y": 5e-7, "X": 2.5e-7}, ("DAPI", "Cy5"))
    layers = viewer.open(path, plugin="napari-gmm")
    assert [layer.name for layer in layers] == [
        f"a Scan tile {tile} {dye}" for tile in (1, 2) for dye in ("DAPI", "Cy5")
    ]
    assert tuple(layers[3].scale) == (0.5, 0.25)
    np.testing.assert_array_equal(layers[3].data, pixels[1, 1])


@pytest.mark.parametrize("has_subdirectory", [False, True])
def test_dicom_directory_is_one_calibrated_layer(viewer, tmp_path, has_subdirectory):
    dataset = pydicom.examples.ct
    for name, depth in enumerate((2, 0, 4)):
        dataset.ImagePositionPatient = [0, 0, depth]
        dataset.save_as(tmp_path / str(name))
    if has_subdirectory:
        (tmp_path / "reports").mkdir()
    (layer,) = viewer.open(tmp_path, plugin="napari-gmm")
    assert layer.data.shape == (3, 128, 128)
    assert tuple(layer.scale) == (2, *dataset.PixelSpacing)


@pytest.mark.usefixtures("_discover_plugins")
def test_manifest_claims_every_read_only_format():
    (reader,) = PluginManager.instance().get_manifest("napari-gmm").contributions.readers
    for file_format in READ_ONLY_SUFFIXES.keys() - {"nifti", "zarr"}:
        patterns = {f"*{suffix}" for suffix in READ_ONLY_SUFFIXES[file_format]}
        assert patterns <= set(reader.filename_patterns)
