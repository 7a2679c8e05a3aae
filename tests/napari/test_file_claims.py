"""The paths that the reader and the writers accept, and the files that a save may replace."""

import dask.array as da
import numpy as np
import PIL.Image
import pytest
import tifffile
import xarray as xr
import zarr
from file_helpers import OME_PIXEL_SIZES, write_tiff
from npe2 import PluginManager
from phantoms import (
    compute_agreement,
    make_block,
    make_off_center_disc,
    render_block,
    render_classes,
)

import napari_gmm as gmm


def is_accepted_by_reader(path):
    manager = PluginManager.instance()
    readers = [
        reader
        for reader in manager.iter_compatible_readers(path)
        if reader.plugin_name == "napari-gmm"
    ]
    return any(reader.exec(kwargs={"path": [path], "stack": False}) for reader in readers)


def test_reader_accepts_only_local_calibrated_formats(viewer):
    for suffix in (".tif", ".lsm", ".stk", ".svs", ".ndpi", ".qptiff", ".hdr", ".zarr.zip"):
        assert is_accepted_by_reader(f"a{suffix}"), suffix
    for path in ("a.png", "a.jpg", "https://host.invalid/a.tif", "s3://bucket/a.zarr"):
        assert not is_accepted_by_reader(path), path


def test_directory_opens_as_stack_or_separate_layers(viewer, tmp_path):
    for index in (2, 10):
        write_tiff(tmp_path / "in" / f"z{index}.ome.tif", index, metadata=OME_PIXEL_SIZES)
    (stack,) = viewer.open(tmp_path / "in", plugin="napari-gmm")
    np.testing.assert_array_equal(stack.data, [render_block(shift=2), render_block(shift=10)])
    assert tuple(stack.scale) == (1, 0.5, 0.25)
    write_tiff(tmp_path / "in" / "z3.tif", shape=(30, 36))
    layers = viewer.open(tmp_path / "in", plugin="napari-gmm")
    assert [layer.name for layer in layers] == ["z2", "z3", "z10"]
    PIL.Image.fromarray(make_block()).save(tmp_path / "a.bmp")
    (tmp_path / "in").rename(tmp_path / ".in")
    (bitmap,) = viewer.open(tmp_path, plugin="napari-gmm")
    np.testing.assert_array_equal(bitmap.data, make_block())


def test_plate_layers_are_named_by_well(viewer, tmp_path):
    plate = zarr.open_group(tmp_path / "plate.zarr", mode="w", zarr_format=2)
    plate.attrs["plate"] = {"wells": [{"path": "B/3"}, {"path": "D/11"}]}
    axes = [{"name": name, "type": "space"} for name in "yx"]
    for path in ("B/3", "D/11"):
        well = plate.create_group(path, attributes={"well": {"images": [{"path": "0"}]}})
        multiscales = [{"version": "0.4", "axes": axes, "datasets": [{"path": "0"}]}]
        well.create_group("0", attributes={"multiscales": multiscales}).create_array(
            "0", data=render_block()
        )
    layers = viewer.open(tmp_path / "plate.zarr", plugin="napari-gmm")
    assert [layer.name for layer in layers] == ["plate B3", "plate D11"]


def test_transparent_pixels_of_gray_alpha_tiff_are_excluded(viewer, dock_widget, tmp_path):
    alpha = np.full((64, 80), 255, np.uint16)
    alpha[:, :10] = 0
    pixels = np.dstack(
        [np.where(alpha, render_classes(make_off_center_disc()), 250), alpha]
    ).astype(np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="minisblack", extrasamples=[2])
    viewer.open(tmp_path / "a.tif", plugin="napari-gmm")
    assert (
        compute_agreement(dock_widget("Threshold").run_segmentation().data, make_off_center_disc())
        > 0.99
    )


def test_transparent_pixels_of_rgba_layer_are_excluded(viewer, dock_widget):
    pixels = np.dstack(
        [render_classes(make_off_center_disc())] * 3 + [np.full((64, 80), 255)]
    ).astype(np.uint8)
    pixels[:, :10] = (200, 210, 220, 0)
    viewer.add_image(pixels)
    assert (
        compute_agreement(dock_widget("Threshold").run_segmentation().data, make_off_center_disc())
        > 0.99
    )


def test_writer_handles_ome_tiff_but_not_plain_tiff(viewer, tmp_path):
    calibration = {"scale": (0.5, 0.25), "units": ("um", "um")}
    lazy_pixels = xr.DataArray(da.from_array(render_block()), dims=("y", "x"))
    layers = [
        viewer.add_labels(make_block(), **calibration),
        viewer.add_image(lazy_pixels, **calibration),
    ]
    for layer in layers:
        layer.save(str(tmp_path / "a.ome.tiff"))
        saved = gmm.read(tmp_path / "a.ome.tiff")
        assert saved.spacing == (0.5, 0.25)
        np.testing.assert_array_equal(saved.data, layer.data)
    writer, _ = PluginManager.instance().get_writer("a.tif", ["labels"])
    assert writer.plugin_name == "napari"


@pytest.mark.parametrize("suffix", [".ome.zarr", ".ome.tif", ".nii.gz"])
def test_negative_scale_round_trips(viewer, tmp_path, suffix):
    geometry = {"scale": (-2, 1, 1), "translate": (100, 0, 0), "units": ("um",) * 3}
    layer = viewer.add_labels(make_block((9, 40, 48)), **geometry)
    layer.save(str(tmp_path / f"a{suffix}"))
    (reopened,) = viewer.open(tmp_path / f"a{suffix}", plugin="napari-gmm")
    assert tuple(reopened.scale) == (-2, 1, 1)
    np.testing.assert_allclose(reopened.extent.world[:, 0], (84, 100))


def test_dropped_rotation_is_reported(viewer, dock_widget, choose_file, tmp_path):
    viewer.add_image(render_classes(make_off_center_disc()), name="cells", rotate=30)
    driver = dock_widget("Threshold")
    labels = driver.run_segmentation()
    choose_file(tmp_path / "a.ome.tif")
    driver.click_button(driver.widget.reuse.buttons["Export results"])
    assert "rotation" in driver.widget.reuse.runner.message_label.value
    with pytest.warns(UserWarning, match="rotation"):
        labels.save(str(tmp_path / "b.ome.tif"))


def test_export_replaces_only_confirmed_and_previously_exported_files(
    viewer, dock_widget, choose_file, tmp_path
):
    image_path = write_tiff(tmp_path / "cells.ome.tif")
    viewer.open(image_path)
    driver = dock_widget("Threshold")
    labels = driver.run_segmentation()
    driver.click_button(driver.widget.measure.objects)

    def export_results(path):
        choose_file(path)
        driver.click_button(driver.widget.reuse.buttons["Export results"])
        return driver.widget.reuse.runner.message_label.value

    assert "own file" in export_results(image_path)
    path = write_tiff(tmp_path / "x.ome.tif")
    unrelated_path = gmm.io.save_array(
        make_block(), tmp_path / "x_objects.ome.tif", "YX", output="instances"
    )
    expected_bytes = unrelated_path.read_bytes()
    assert "x_objects.ome.tif already exists" in export_results(path)
    assert unrelated_path.read_bytes() == expected_bytes
    unrelated_path.unlink()
    for _ in range(2):
        assert export_results(path).startswith("Saved x.ome.tif, x_objects.ome.tif")
    np.testing.assert_array_equal(gmm.read(path).data, labels.data)
