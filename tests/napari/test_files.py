"""Files opened and saved through napari, as File > Open and File > Save do."""

import nibabel
import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr
from file_helpers import AFFINE, OME_PIXEL_SIZES, write_nifti, write_tiff
from napari.layers import Image, Labels
from phantoms import make_block, render_block

import napari_gmm as gmm
from napari_gmm.io import _zarr_writer

SUFFIXES = [".ome.tif", ".nii.gz", ".ome.zarr"]
HYPERSTACK_METADATA = OME_PIXEL_SIZES | {"axes": "TZCYX", "PhysicalSizeZ": 2, "TimeIncrement": 5}


def open_layers(viewer, path):
    return viewer.open(path, plugin="napari-gmm")


def get_unit_names(layer):
    return [str(unit) for unit in layer.units]


@pytest.mark.parametrize("max_eager_bytes", [0, 2**30], ids=["lazy", "loaded"])
def test_hyperstack_opens_as_one_calibrated_layer_per_channel(
    viewer, tmp_path, monkeypatch, max_eager_bytes
):
    monkeypatch.setattr("napari_gmm.io._image.MAX_EAGER_READ_BYTES", max_eager_bytes)
    path = write_tiff(tmp_path / "a.ome.tif", shape=(3, 5, 2, 40, 48), metadata=HYPERSTACK_METADATA)
    first, second = open_layers(viewer, path)
    assert (first.name, second.name) == ("a channel 0", "a channel 1")
    assert (tuple(second.scale), second.axis_labels) == ((5, 2, 0.5, 0.25), ("t", "z", "y", "x"))
    assert get_unit_names(second) == ["second"] + ["micrometer"] * 3
    assert isinstance(second.data, np.ndarray) == bool(max_eager_bytes)
    np.testing.assert_array_equal(second.data, render_block((3, 5, 2, 40, 48))[:, :, 1])


def test_reader_distinguishes_rgb_image_from_grayscale_stack(viewer, tmp_path):
    PIL.Image.new("RGB", (48, 40)).save(tmp_path / "a.png")
    (rgb_layer,) = viewer.open(tmp_path / "a.png")
    rgb_layer.save(str(tmp_path / "a.ome.zarr"), plugin="napari-gmm")
    assert rgb_layer.rgb
    assert [layer.rgb for layer in open_layers(viewer, tmp_path / "a.ome.zarr")] == [True]
    (stack,) = open_layers(viewer, write_tiff(tmp_path / "b.tif", shape=(5, 40, 3)))
    assert (stack.rgb, stack.axis_labels) == (False, ("axis 0", "y", "x"))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_saved_outputs_open_with_their_layer_type_and_image_extent(viewer, tmp_path, suffix):
    path = write_tiff(
        tmp_path / "a.ome.tif",
        shape=(3, 2, 40, 48),
        metadata=HYPERSTACK_METADATA | {"axes": "TCYX"},
    )
    result = gmm.local_gmm(gmm.read(path), channel=0)
    saved_paths = result.save(tmp_path / f"a_labels{suffix}", ["labels", "bias", "memberships"])
    image = open_layers(viewer, path)[0]
    (labels,), (bias,), (memberships,) = (
        open_layers(viewer, saved_path) for saved_path in saved_paths
    )
    assert [type(layer) for layer in (labels, bias, memberships)] == [Labels, Image, Image]
    np.testing.assert_array_equal(labels.data, result.labels)
    np.testing.assert_array_equal(memberships.data, result.memberships)
    for layer in (labels, bias, memberships):
        np.testing.assert_allclose(layer.extent.world[:, -3:], image.extent.world)
        assert (get_unit_names(layer)[-3:], layer.axis_labels[-3:]) == (
            get_unit_names(image),
            image.axis_labels,
        )


def test_ome_zarr_pyramid_opens_with_nested_labels(viewer, tmp_path, monkeypatch):
    monkeypatch.setattr(_zarr_writer, "MAX_COARSEST_LEVEL_LENGTH", 24)
    gmm.io.save_array(render_block(), tmp_path / "a.zarr", "YX", output="image")
    gmm.io.save_array(make_block(), tmp_path / "a.zarr/labels/cells.zarr", "YX")
    image, labels = open_layers(viewer, tmp_path / "a.zarr")
    assert (image.multiscale, len(image.data)) == (True, 2)
    assert labels.editable
    np.testing.assert_array_equal(labels.data, make_block())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_painted_labels_are_saved_with_their_calibration(viewer, tmp_path, suffix):
    calibration = {"scale": (5, 0.5, 0.25), "translate": (0, 7, 0), "units": ("s", "um", "um")}
    layer = viewer.add_labels(zarr.array(make_block((3, 40, 48))), **calibration)
    layer.paint((1, 30, 40), 3)
    layer.save(str(tmp_path / f"a{suffix}"), plugin="napari-gmm")
    (reopened,) = open_layers(viewer, tmp_path / f"a{suffix}")
    assert reopened.data[1, 30, 40] == 3
    np.testing.assert_array_equal(reopened.data, layer.data[:])
    np.testing.assert_allclose(reopened.extent.world, layer.extent.world)
    assert get_unit_names(reopened) == get_unit_names(layer)


@pytest.mark.parametrize("painted", [False, True], ids=["segmented", "painted"])
@pytest.mark.usefixtures("hidden_viewer")
def test_labels_saved_for_nifti_volume_preserve_affine(viewer, dock_widget, tmp_path, painted):
    (image,) = open_layers(viewer, write_nifti(tmp_path / "t1.nii.gz", render_block((5, 40, 48))))
    assert (image.axis_labels, tuple(image.scale)) == (("z", "y", "x"), (2, 0.5, 0.4))
    if painted:
        viewer.add_labels(
            make_block((5, 40, 48)), name="t1 labels", scale=image.scale, units=image.units
        )
    else:
        dock_widget("Threshold").run_segmentation()
    labels = viewer.layers["t1 labels"]
    labels.save(str(tmp_path / "out.nii.gz"), plugin="napari-gmm")
    saved = nibabel.load(tmp_path / "out.nii.gz")
    np.testing.assert_allclose(saved.affine, AFFINE, atol=1e-6)
    np.testing.assert_array_equal(saved.dataobj, labels.data.T)
    assert labels.data.any()


def test_writer_refuses_to_replace_source_file(viewer, tmp_path):
    (image,) = open_layers(viewer, write_tiff(tmp_path / "a.ome.tif"))
    with pytest.raises(OSError, match="own file"):
        image.save(str(tmp_path / "a.ome.tif"), plugin="napari-gmm")
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "a.ome.tif"), render_block())
