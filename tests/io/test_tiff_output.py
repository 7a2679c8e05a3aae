"""ImageJ and OME metadata, axis order and write errors of TIFF outputs."""

import numpy as np
import pytest
import tifffile
from file_helpers import run_command
from phantoms import render_block

import napari_gmm as gmm
from napari_gmm.io import save_array

CALIBRATION = gmm.Calibration(
    spacing={"T": 3, "Z": 2, "Y": 0.65, "X": 0.1083},
    origin={"Z": -4, "X": 7.3},
    unit="um",
    time_unit="min",
)


def test_batch_writes_hyperstack_labels_with_imagej_metadata(tmp_path):
    metadata = {"axes": "TZYX", "unit": "um", "spacing": 2, "finterval": 5}
    pixels = render_block((2, 5, 40, 48))
    tifffile.imwrite(tmp_path / "a.tif", pixels, imagej=True, resolution=(4, 2), metadata=metadata)
    assert run_command("threshold", tmp_path / "a.tif", "-o", tmp_path / "out") == 0
    with tifffile.TiffFile(tmp_path / "out" / "a_labels.tif") as file:
        expected = {"frames": 2, "slices": 5, "unit": "um", "spacing": 2, "finterval": 5}
        assert expected.items() <= file.imagej_metadata.items()
        assert file.pages.first.resolution == (4, 2)
        assert not file.is_ome


@pytest.mark.parametrize("name", ["a.tif", "a.TIFF", "a.ome.tif"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32, np.float32, np.float64])
def test_values_and_calibration_round_trip(tmp_path, name, dtype):
    pixels = render_block((3, 4, 40, 48), dtype=dtype)
    image = gmm.read(save_array(pixels, tmp_path / name, "TZYX", calibration=CALIBRATION))
    assert (image.axes, image.output, image.calibration) == ("TZYX", "labels", CALIBRATION)
    np.testing.assert_array_equal(image.data, pixels, strict=True)
    with tifffile.TiffFile(tmp_path / name) as file:
        assert (file.is_ome, file.is_imagej) == (".ome" in name, ".ome" not in name)


def test_spacing_below_tag_range_is_converted_to_micrometers(tmp_path):
    calibration = gmm.Calibration(spacing={"Y": 2e-9, "X": 1e-9}, unit="m")
    image = gmm.read(save_array(render_block(), tmp_path / "a.tif", "YX", calibration=calibration))
    assert (image.spacing, image.calibration.unit) == ((0.002, 0.001), "micrometer")


@pytest.mark.parametrize("spacing", [{"Y": 0.5, "X": 0.5}, {"Z": 2}])
def test_partial_calibration_round_trips_without_defaults(tmp_path, spacing):
    calibration = gmm.Calibration(spacing=spacing, unit="um")
    path = save_array(render_block((3, 40, 48)), tmp_path / "a.tif", "ZYX", calibration=calibration)
    assert gmm.read(path).calibration == calibration


def test_integer_dpi_in_saved_output_gives_spacing(tmp_path):
    calibration = gmm.Calibration(spacing={"Y": 0.01, "X": 0.01}, unit="inch")
    path = save_array(render_block(), tmp_path / "a.tif", "YX", calibration=calibration)
    assert gmm.read(path).calibration == calibration


@pytest.mark.parametrize("axes", ["CZYX", "ZTYX", "ITYX", "CIIYX"])
def test_planes_are_stored_in_imagej_order(tmp_path, axes):
    path = save_array(np.zeros(range(2, 2 + len(axes)), np.uint8), tmp_path / "a.tif", axes)
    with tifffile.TiffFile(path) as file:
        assert file.is_imagej


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
@pytest.mark.parametrize(
    "axes", ["CZYX", "ITYX", "CIIYX", "ITCZYX", "IITZYX", "TCIIIYX", "IIITZCYX", "IIIIIIYX"]
)
def test_up_to_eight_axes_round_trip(tmp_path, name, axes):
    shape = (2, 3, 2, 3, 2, 2, 4, 5)[-len(axes) :]
    pixels = np.arange(np.prod(shape), dtype=np.uint16).reshape(shape)
    image = gmm.read(save_array(pixels, tmp_path / name, axes))
    assert sorted(image.axes) == sorted(axes)
    np.testing.assert_array_equal(
        image.data.transpose(np.argsort(list(image.axes), stable=True)),
        pixels.transpose(np.argsort(list(axes), stable=True)),
    )


def test_nine_axes_raise_error_with_axis_limit(tmp_path):
    with pytest.raises(gmm.InputError, match=r"9 axes.*\.ome\.tif"):
        save_array(np.zeros((2,) * 9, np.uint8), tmp_path / "a.tif", "IIIITZCYX")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_large_plane_is_written_in_strips_for_imagej(tmp_path, dtype):
    pixels = np.zeros((8200, 8200 // np.dtype(dtype).itemsize), dtype)
    pixels[::7, ::5] = 3
    with tifffile.TiffFile(save_array(pixels, tmp_path / "a.tif", "YX")) as file:
        assert file.is_imagej
        assert not file.pages.first.is_tiled
        assert np.array_equal(file.asarray(), pixels)


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_file_size_limit_raises_write_error_and_leaves_no_file(tmp_path, name, dtype):
    resource = pytest.importorskip("resource")
    pixels = render_block((3, 40, 48), dtype=dtype)
    file_size = save_array(pixels, tmp_path / f"complete_{name}", "TYX").stat().st_size
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for max_size in np.linspace(0, file_size - 20, 12).astype(int).tolist():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_size, limits[1]))
        try:
            with pytest.raises(gmm.InputError, match="Cannot write"):
                save_array(pixels, tmp_path / name, "TYX")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert not (tmp_path / name).exists()
