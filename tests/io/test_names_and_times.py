"""Channel names, frame times and position names of TIFF and Zarr files."""

import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr

import napari_gmm as gmm
from napari_gmm.io import _tiff_pixels, save_array

MOVIE = np.zeros((3, 2, 6, 7), np.uint8)


def test_ome_timestamps_take_precedence_over_the_increment(tmp_path):
    planes = {"DeltaT": [500, 600, 1500, 1600, 9500, 9600], "DeltaTUnit": ["ms"] * 6}
    metadata = {"axes": "TCYX", "TimeIncrement": 1, "Channel": {"Name": ["DAPI", "細胞"]}}
    tifffile.imwrite(tmp_path / "a.ome.tif", MOVIE, metadata=metadata | {"Plane": planes})
    image = gmm.read(tmp_path / "a.ome.tif")
    assert image.channel_names == tuple(metadata["Channel"]["Name"])
    assert image.frame_times == (0, 1, 9)
    renamed = image.with_axes("CTYX")
    assert (renamed.channel_names, renamed.frame_times) == ((), None)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["DAPI", "GFP"] * 3, ("DAPI", "GFP")),
        ([f"file{index}.tif" for index in range(6)], ()),
        (["c:1/2 - a.czi", "c:2/2 - a.czi"] * 3, ()),
    ],
)
def test_imagej_labels_name_channels_and_interval_gives_seconds(tmp_path, labels, expected):
    metadata = {"axes": "TCYX", "finterval": 2, "tunit": "min", "Labels": labels}
    tifffile.imwrite(tmp_path / "a.tif", MOVIE, imagej=True, metadata=metadata)
    image = gmm.read(tmp_path / "a.tif")
    assert (image.channel_names, image.frame_times) == (expected, (0, 120, 240))


def test_ome_channel_ids_are_not_names(tmp_path):
    tifffile.imwrite(tmp_path / "a.ome.tif", MOVIE, metadata={"axes": "TCYX"})
    image = gmm.read(tmp_path / "a.ome.tif")
    assert (image.channel_names, image.frame_times) == ((), None)


def test_ome_images_are_named_by_well_or_name(tmp_path):
    ome = tifffile.OmeXml()
    for name in ("first", "second", "Pos2", "Image3"):
        ome.addimage(np.uint8, (6, 7), (1, 1, 1, 6, 7, 1), Name=name)
    plate = (
        '<Plate ID="Plate:0"><Well Row="1" Column="2"><WellSample><ImageRef ID="Image:0"/>'
        '</WellSample></Well><Well Row="27" Column="10"><WellSample><ImageRef ID="Image:1"/>'
        "</WellSample></Well></Plate>"
    )
    description = ome.tostring().replace("<Image ", f"{plate}<Image ", 1)
    pixels = np.zeros((4, 6, 7), np.uint8)
    options = {"metadata": None, "photometric": "minisblack"}
    tifffile.imwrite(tmp_path / "a.tif", pixels, description=description, **options)
    names = [(image.name, image.is_well) for image in gmm.read_all(tmp_path / "a.tif")]
    assert names == [("B3", True), ("AB11", True), ("Pos2", False), (None, False)]


@pytest.mark.parametrize(
    ("channels", "expected"),
    [([{"label": "DAPI"}, {}], ("DAPI", "1")), ([{"label": "DAPI"}], ()), (None, ())],
)
def test_ome_zarr_channel_labels(tmp_path, channels, expected):
    path = save_array(MOVIE, tmp_path / "a.ome.zarr", "TCYX", output="image")
    group = zarr.open_group(path)
    group.attrs["ome"] = group.attrs["ome"] | {"omero": {"channels": channels}}
    assert gmm.read(path).channel_names == expected


def test_xarray_coordinates_give_names_and_uneven_times(tmp_path):
    coordinates = {"t": ("t", [1, 2, 10], {"units": "min"}), "c": np.array(["a", "b"], object)}
    array = xr.DataArray(MOVIE, coordinates, ("t", "c", "y", "x"), "image")
    array.to_zarr(tmp_path / "a.zarr", consolidated=False)
    image = gmm.read(tmp_path / "a.zarr")
    assert (image.channel_names, image.frame_times) == (("a", "b"), (0, 60, 540))


def test_tiff_header_is_parsed_once_for_all_frames(tmp_path, monkeypatch):
    opened_files = []

    def open_page_file(path):
        opened_files.append(tifffile.TiffFile(path))
        return opened_files[-1]

    monkeypatch.setattr(_tiff_pixels, "_open_page_file", open_page_file)
    pixels = np.arange(20, dtype=np.uint8).reshape(20, 1, 1) * np.ones((6, 7), np.uint8)
    tifffile.imwrite(tmp_path / "a.ome.tif", pixels, compression="zlib")
    (image,) = gmm.read_all(tmp_path / "a.ome.tif")
    assert [image.data[index, 0, 0] for index in range(20)] == list(range(20))
    assert [file.filehandle.closed for file in opened_files] == [True]
