"""Directories that are opened as one image."""

import numpy as np
import PIL.Image
import pytest
import tifffile
from vendor_files import assert_lazy_pixels_equal

import napari_gmm as gmm
from napari_gmm.io import save_array

PLANES = np.random.default_rng(0).integers(1, 250, (3, 2, 6, 7)).astype(np.uint8)


def write_planes(directory, suffix=".tif", **options):
    for name, plane in zip(("z1", "Z2", "z10"), PLANES[:, 0], strict=True):
        tifffile.imwrite(directory / f"{name}{suffix}", plane, **options)


@pytest.mark.parametrize("stack_axis", ["Z", "t"])
def test_files_are_stacked_lazily_in_natural_order(tmp_path, stack_axis):
    write_planes(tmp_path)
    (tmp_path / "._z1.tif").write_bytes(b"resource fork")
    (tmp_path / "notes.txt").write_text("not an image")
    (image,) = gmm.read_all(tmp_path, stack_axis=stack_axis)
    assert image.axes == f"{stack_axis.upper()}YX"
    assert [part.stem for part in image.parts] == ["z1", "Z2", "z10"]
    assert_lazy_pixels_equal(image, PLANES[:, 0])


def test_stack_has_the_step_that_its_files_state(tmp_path):
    sizes = {"PhysicalSizeZ": 2, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.25, "TimeIncrement": 30}
    write_planes(tmp_path, ".ome.tif", metadata=sizes)
    assert gmm.read(tmp_path, stack_axis="Z").calibration.spacing == {"Z": 2, "Y": 0.5, "X": 0.25}
    assert gmm.read(tmp_path, stack_axis="T").frame_times == (0, 30, 60)


def test_stack_of_calibrated_planes_has_no_default_z_step(tmp_path):
    write_planes(tmp_path, imagej=True, resolution=(4, 2), metadata={"unit": "um"})
    assert gmm.read(tmp_path, stack_axis="Z").calibration.spacing == {"Y": 0.5, "X": 0.25}


def test_each_position_is_stacked_with_its_channels(tmp_path):
    for frame, planes in enumerate(PLANES):
        with tifffile.TiffWriter(tmp_path / f"t{frame}.ome.tif") as file:
            for offset in (0, 1):
                file.write(
                    planes + offset, metadata={"axes": "CYX", "Channel": {"Name": ["a", "b"]}}
                )
    image = gmm.read(tmp_path, position=2, stack_axis="T")
    assert (image.axes, image.channel_names) == ("TCYX", ("a", "b"))
    np.testing.assert_array_equal(image.data, PLANES + 1)


def test_singleton_stack_axis_is_replaced(tmp_path):
    for index, planes in enumerate(PLANES):
        save_array(planes[:1], tmp_path / f"{index}.ome.zarr", "ZYX", output="image")
    (image,) = gmm.read_all(tmp_path, stack_axis="Z")
    assert image.axes == "ZYX"
    assert_lazy_pixels_equal(image, PLANES[:, 0])


def test_transparency_of_one_file_is_kept(tmp_path):
    rgba = np.full((6, 7, 4), 200, np.uint8)
    rgba[0, 0, 3] = 0
    PIL.Image.fromarray(rgba[..., :3]).save(tmp_path / "1.png")
    PIL.Image.fromarray(rgba).save(tmp_path / "2.png")
    image = gmm.read(tmp_path, stack_axis="T")
    assert (image.axes, np.argwhere(~image.opaque).tolist()) == ("TYXS", [[1, 0, 0]])


@pytest.mark.parametrize(
    ("pixels", "resolution", "message"),
    [
        (PLANES[0, 0, :5], 4, r"shape \(\(5, 7\), expected \(6, 7\)\)"),
        (PLANES[0, 0].astype(np.uint16), 4, "dtype"),
        (PLANES[0, 0], 2, "pixel size"),
    ],
)
def test_file_of_another_layout_is_named(tmp_path, pixels, resolution, message):
    options = {"imagej": True, "metadata": {"unit": "um"}}
    write_planes(tmp_path, resolution=(4, 4), **options)
    tifffile.imwrite(tmp_path / "z5.tif", pixels, resolution=(resolution, resolution), **options)
    with pytest.raises(gmm.InputError, match=rf"z5\.tif differs from z1\.tif in its {message}"):
        gmm.read(tmp_path, stack_axis="Z")


def test_invalid_stack_requests_raise_errors(tmp_path):
    with pytest.raises(gmm.InputError, match="no image file"):
        gmm.read(tmp_path, stack_axis="Z")
    tifffile.imwrite(tmp_path / "a.ome.tif", PLANES[0], metadata={"axes": "ZYX"})
    for path, stack_axis, message in (
        (tmp_path, None, 'pass stack_axis="Z"'),
        (tmp_path, "C", "stack_axis='C'"),
        (tmp_path, "Z", "has that axis, of length 2"),
        (tmp_path / "a.ome.tif", "T", "needs a directory"),
    ):
        with pytest.raises(gmm.InputError, match=message):
            gmm.read(path, stack_axis=stack_axis)


def test_save_never_replaces_a_stacked_file(tmp_path):
    write_planes(tmp_path)
    (image,) = gmm.read_all(tmp_path, stack_axis="Z")
    with pytest.raises(gmm.InputError, match="would replace or change the input"):
        save_array(image.data, tmp_path / "z1.tif", "ZYX", replace_confirmed=True)
