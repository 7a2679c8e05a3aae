"""CZI, LIF, ND2, Imaris, HDF5 and MRC files."""

import gzip
import sys
from pathlib import Path
from types import SimpleNamespace

import mrcfile
import nd2
import numpy as np
import pytest
from vendor_files import assert_lazy_pixels_equal, write_czi, write_lif

import napari_gmm as gmm
from napari_gmm.io import _handle_pool

HDF5_PIXELS = np.arange(3 * 2 * 5 * 6 * 7, dtype=np.uint16).reshape(3, 2, 5, 6, 7)
CZI_METADATA = """
<Information><Image><Dimensions>
  <Channels><Channel Id="Channel:0" Name="DAPI"/><Channel Id="Channel:1" Name="GFP"/></Channels>
  <S><Scenes><Scene Index="0" Name="left"/><Scene Index="1" Name="right"/></Scenes></S>
</Dimensions></Image></Information>
<Scaling><Items>
  <Distance Id="X"><Value>2.5e-7</Value></Distance><Distance Id="Y"><Value>5e-7</Value></Distance>
  <Distance Id="Z"><Value>2e-6</Value></Distance>
</Items></Scaling>
"""


def make_pixels(*shape, dtype=np.uint16):
    return np.random.default_rng(0).integers(1, 250, shape).astype(dtype)


def extract_hdf5(name, directory):
    content = (Path(__file__).parent / "hdf5" / f"{name}.gz").read_bytes()
    (directory / name).write_bytes(gzip.decompress(content))
    return directory / name


def test_czi_scenes_have_spacing_names_and_uneven_times(tmp_path):
    pixels = make_pixels(2, 3, 2, 4, 6, 7)
    subblocks = [
        ({"X": 100 * scene, "Z": z, "C": channel, "T": t, "S": scene}, pixels[scene, t, channel, z])
        for scene, t, channel, z in np.ndindex(pixels.shape[:4])
    ]
    images = gmm.read_all(write_czi(tmp_path / "a.czi", subblocks, CZI_METADATA, (50, 51, 59)))
    assert [(image.position, image.name) for image in images] == [(1, "left"), (2, "right")]
    for image, expected in zip(images, pixels, strict=True):
        assert (image.axes, image.spacing) == ("TCZYX", (2, 0.5, 0.25))
        assert (image.channel_names, image.frame_times) == (("DAPI", "GFP"), (0, 1, 9))
        assert_lazy_pixels_equal(image, expected)


def test_czi_ole_dates_are_converted_to_seconds(tmp_path):
    date = "<AcquisitionDateAndTime>2020-01-01T12:00:00</AcquisitionDateAndTime>"
    metadata = f"<Information><Image>{date}</Image></Information>"
    subblocks = [({"T": frame}, make_pixels(6, 7)) for frame in range(3)]
    days = 43831.5 + np.array([0, 30, 60]) / 86400
    image = gmm.read(write_czi(tmp_path / "a.czi", subblocks, metadata, days))
    assert (image.frame_times, image.calibration.spacing) == ((0, 30, 60), {"T": 30})


def test_czi_mosaic_is_composited_with_zeros_in_gaps(tmp_path):
    first, second = make_pixels(2, 6, 7)
    subblocks = [({"X": -3, "Y": -2, "M": 0}, first), ({"X": 10, "Y": 8, "M": 1}, second)]
    (image,) = gmm.read_all(write_czi(tmp_path / "a.czi", subblocks))
    expected = np.zeros((16, 20))
    expected[:6, :7] = first
    expected[10:, 13:] = second
    assert (image.axes, image.spacing) == ("YX", None)
    assert_lazy_pixels_equal(image, expected)
    assert not image.data[7:9, 8:12].any()


def test_czi_color_is_rgb_and_phases_are_unrelated_images(tmp_path):
    pixels = make_pixels(2, 6, 7, 3)
    subblocks = [({"H": phase}, pixels[phase, ..., ::-1]) for phase in range(2)]
    (image,) = gmm.read_all(write_czi(tmp_path / "a.czi", subblocks))
    assert image.axes == "IYXS"
    assert "dimension H" in image.notice
    assert_lazy_pixels_equal(image, pixels)


def test_lif_tiles_have_positive_micrometer_steps_and_own_times(tmp_path):
    pixels = make_pixels(3, 2, 4, 2, 6, 7, dtype=np.uint8)
    frame_times = np.array([[0, 1], [2, 4], [20, 23]])
    steps = {"T": 10, "Z": -2e-6, "Y": 5e-7, "X": 2.5e-7}
    timestamps = np.repeat(frame_times, 4 * 2)
    path = write_lif(tmp_path / "a.lif", pixels, "TMZCYX", steps, ("DAPI", "Cy5"), timestamps)
    images = gmm.read_all(path)
    assert [image.name for image in images] == ["Scan tile 1", "Scan tile 2"]
    assert [image.frame_times for image in images] == [(0, 2, 20), (0, 3, 22)]
    for tile, image in enumerate(images):
        assert (image.axes, image.spacing) == ("TZCYX", (2, 0.5, 0.25))
        assert image.channel_names == ("DAPI", "Cy5")
        assert_lazy_pixels_equal(image, pixels[:, tile])


def test_lif_wavelengths_are_channels(tmp_path):
    pixels = make_pixels(3, 6, 7, dtype=np.uint8)
    image = gmm.read(write_lif(tmp_path / "a.lif", pixels, "λYX", {"λ": 1e-8}))
    assert (image.axes, image.spacing) == ("CYX", None)
    assert image.channel_names == ("0 nm", "10 nm", "20 nm")
    np.testing.assert_array_equal(image.data, pixels)


class FakeNd2File:
    """The interface of `nd2.ND2File` for a TPCYX file. No library on PyPI writes ND2."""

    pixels = make_pixels(3, 2, 2, 6, 7)
    times_ms = (500, 700, 1500, 1800, 9500, 9900)
    is_legacy = False
    open_count = 0

    def __init__(self, path):
        FakeNd2File.open_count += 1
        self.sizes = dict(zip("TPCYX", self.pixels.shape, strict=True))
        self.dtype = self.pixels.dtype
        self.attributes = SimpleNamespace(compressionType=None, sequenceCount=6)
        volume = SimpleNamespace(axesCalibration=(0.25, 0.5, 1), axesCalibrated=(True, True, False))
        channels = [
            SimpleNamespace(channel=SimpleNamespace(name=name), volume=volume)
            for name in ("GFP", "GFP")
        ]
        self.metadata = SimpleNamespace(channels=channels)
        points = [SimpleNamespace(name=name) for name in ("B3", None)]
        parameters = SimpleNamespace(points=points)
        self.experiment = [SimpleNamespace(type="XYPosLoop", parameters=parameters)]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self.pixels = None

    def read_frame(self, index):
        return self.pixels[divmod(index, 2)]

    def frame_metadata(self, index):
        time = SimpleNamespace(relativeTimeMs=self.times_ms[index])
        return SimpleNamespace(channels=[SimpleNamespace(time=time)])


def test_nd2_positions_have_own_times_and_share_one_handle(tmp_path, monkeypatch):
    monkeypatch.setattr(nd2, "ND2File", FakeNd2File)
    monkeypatch.setattr(FakeNd2File, "open_count", 0)
    _handle_pool.close_idle_handles()
    (tmp_path / "a.nd2").touch()
    images = gmm.read_all(tmp_path / "a.nd2")
    assert [image.name for image in images] == ["B3", None]
    assert [image.frame_times for image in images] == [(0, 1, 9), (0, 1.1, 9.2)]
    for position, image in enumerate(images):
        assert (image.axes, image.calibration.spacing) == ("TCYX", {"Y": 0.5, "X": 0.25})
        assert image.channel_names == ("GFP_0", "GFP_1")
        assert_lazy_pixels_equal(image, FakeNd2File.pixels[:, position])
    assert FakeNd2File.open_count == 2  # for the header, and for all reads
    _handle_pool.close_idle_handles()
    np.testing.assert_array_equal(images[0].data[0], FakeNd2File.pixels[0, 0])


def test_imaris_padding_is_cropped_and_extents_give_spacing(tmp_path):
    (image,) = gmm.read_all(extract_hdf5("movie.ims", tmp_path))
    assert (image.axes, image.spacing) == ("TCZYX", (2, 0.25, 0.5))
    assert (image.channel_names, image.frame_times) == (("DAPI", "1"), (0, 1.5, 10))
    assert_lazy_pixels_equal(image, HDF5_PIXELS)
    np.testing.assert_array_equal(image.levels[0], HDF5_PIXELS[..., ::2, :6:2])
    assert image.level_calibrations[0].steps("ZYX") == pytest.approx((2, 0.5, 3.5 / 3))


def test_hdf5_datasets_are_named_images(tmp_path):
    images = gmm.read_all(extract_hdf5("datasets.h5", tmp_path))
    assert [(image.name, image.axes, image.spacing) for image in images] == [
        ("fiji/channel0", "ZYX", (2, 0.3, 0.4)),
        ("ilastik", "TYX", None),
        ("labeled", "CYX", None),
        ("plain", "?YX", None),
    ]
    keys = (np.s_[0, 0], np.s_[:, 0, 0], np.s_[0, :, 0], np.s_[0, 0])
    for image, key in zip(images, keys, strict=True):
        assert_lazy_pixels_equal(image, HDF5_PIXELS[key])


def test_unsupported_hdf5_feature_is_named(tmp_path):
    with pytest.raises(gmm.InputError, match="external link"):
        gmm.read(extract_hdf5("external.h5", tmp_path))


@pytest.mark.parametrize(("name", "compression"), [("a.mrc", None), ("a.map.gz", "gzip")])
def test_mrc_axes_follow_the_axis_permutation(tmp_path, name, compression):
    pixels = make_pixels(4, 6, 7, dtype=np.float32)
    with mrcfile.new(tmp_path / name, pixels, compression) as file:
        file.set_extended_header(np.zeros(24, "V1"))
        file.voxel_size = (1.1, 2.2, 3.3)
        file.header.maps = 2
        file.header.mapr = 1
        file.header.mapc = 3
    (image,) = gmm.read_all(tmp_path / name)
    assert (image.axes, image.calibration.unit) == ("YXZ", "angstrom")
    assert image.spacing == pytest.approx((2.2, 1.1, 3.3))
    assert_lazy_pixels_equal(image, pixels)


def test_mrc_image_stack_requires_axes(tmp_path):
    with mrcfile.new(tmp_path / "a.mrc", make_pixels(4, 6, 7)) as file:
        file.set_image_stack()
    with pytest.raises(gmm.InputError, match="Name the axes"):
        gmm.read(tmp_path / "a.mrc")


@pytest.mark.parametrize("suffix", [".czi", ".lif", ".mrc", ".ims"])
def test_truncated_file_raises_input_error(tmp_path, suffix):
    path = tmp_path / f"movie{suffix}"
    pixels = make_pixels(4, 60, 70)
    if suffix == ".czi":
        write_czi(path, [({"Z": index}, plane) for index, plane in enumerate(pixels)])
    elif suffix == ".lif":
        write_lif(path, pixels.astype(np.uint8), "ZYX", {})
    elif suffix == ".mrc":
        mrcfile.write(path, pixels)
    else:
        extract_hdf5(path.name, tmp_path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(gmm.InputError, match="damaged or cut short"):
        gmm.read(path)


@pytest.mark.parametrize(
    ("suffix", "module"),
    [
        (".czi", "czifile"),
        (".nd2", "nd2"),
        (".lif", "liffile"),
        (".dcm", "pydicom"),
        (".nrrd", "nrrd"),
        (".mrc", "mrcfile"),
        (".h5", "pyfive"),
        (".ims", "pyfive"),
    ],
)
def test_missing_library_error_names_the_extra(tmp_path, monkeypatch, suffix, module):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / f"a{suffix}").touch()
    with pytest.raises(gmm.InputError, match=rf"{module}.*napari-gmm\[formats\]"):
        gmm.read(tmp_path / f"a{suffix}")
