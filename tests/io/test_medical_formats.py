"""DICOM, NRRD, MetaImage and MGZ files, and the NIfTI geometry of their results."""

from pathlib import Path

import metaimageio
import nibabel
import nrrd
import numpy as np
import pydicom
import pytest
from pydicom.uid import CTImageStorage, RLELossless, generate_uid
from vendor_files import assert_lazy_pixels_equal

import napari_gmm as gmm
from napari_gmm.io import save_array

VOLUME = np.random.default_rng(0).integers(0, 2000, (4, 6, 7)).astype(np.int16)
# The LPS step of X, Y and Z, one per row, and the same geometry as a RAS matrix.
LPS_DIRECTIONS = np.array([[0, 0.25, 0], [0, 0, -0.5], [-2, 0, 0]])
LPS_ORIGIN = np.array([10.0, 20, 30])
RAS_AFFINE = np.array([[0, 0, 2, -10], [-0.25, 0, 0, -20], [0, -0.5, 0, 30], [0, 0, 0, 1]])


def make_dataset(**elements):
    dataset = pydicom.Dataset()
    dataset.update(elements)
    return dataset


def write_dicom(path, pixels, z_index=None, compression=None, **elements):
    dataset = make_dataset(SOPClassUID=CTImageStorage, SOPInstanceUID=generate_uid())
    dataset.SeriesInstanceUID = "1.2.3"
    if z_index is not None:
        dataset.ImageOrientationPatient = [0, 1, 0, 0, 0, -1]
        dataset.ImagePositionPatient = (LPS_ORIGIN + z_index * LPS_DIRECTIONS[2]).tolist()
        dataset.PixelSpacing = [0.5, 0.25]
    dataset.update(elements)
    dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
    if compression:
        dataset.compress(compression)
    dataset.save_as(path, enforce_file_format=True)
    return path


def assert_geometry_is_saved(image, tmp_path, expected):
    assert (image.spacing, image.calibration.unit) == ((2, 0.5, 0.25), "millimeter")
    path = save_array(image.data, tmp_path / "saved.nii", image.axes, calibration=image.calibration)
    saved = nibabel.load(path, mmap=False)
    np.testing.assert_allclose(saved.affine, RAS_AFFINE, atol=1e-6)
    np.testing.assert_array_equal(saved.get_fdata().T, expected)


@pytest.mark.parametrize("compression", [None, RLELossless])
def test_dicom_series_is_sorted_by_position_and_rescaled(tmp_path, compression):
    directory = tmp_path / "series"
    directory.mkdir()
    for name, z_index in enumerate((2, 0, 3, 1)):
        rescale = {"RescaleSlope": z_index + 0.5, "RescaleIntercept": -1024}
        write_dicom(directory / str(name), VOLUME[z_index], z_index, compression, **rescale)
    (directory / "notes.txt").write_text("not an image")
    (image,) = gmm.read_all(directory)
    expected = VOLUME * (np.arange(4) + 0.5)[:, None, None] - 1024
    assert (image.axes, image.name, len(image.parts)) == ("ZYX", None, 4)
    assert_lazy_pixels_equal(image, expected)
    assert_geometry_is_saved(image, tmp_path, expected)
    assert gmm.read(directory, stack_axis="Z").spacing == image.spacing
    assert gmm.read(directory / "0").spacing == (0.5, 0.25)


@pytest.mark.parametrize(
    ("z_indices", "message"), [((0, 1, 3), "2 to 4 mm"), ((0, 1, 1), "between 1 and 2 frames")]
)
def test_dicom_gap_or_duplicate_raises_error(tmp_path, z_indices, message):
    for name, z_index in enumerate(z_indices):
        write_dicom(tmp_path / f"{name}.dcm", VOLUME[0], z_index)
    with pytest.raises(gmm.InputError, match=message):
        gmm.read(tmp_path)


def test_dicom_directory_has_one_image_per_series(tmp_path):
    for z_index, frame in np.ndindex(2, 3):
        write_dicom(
            tmp_path / f"a{z_index}{frame}.dcm",
            VOLUME[z_index] + frame,
            z_index,
            SeriesNumber=2,
            SeriesDescription="perfusion",
            InstanceNumber=2 * frame + z_index,
            AcquisitionTime=("115959.5", "120001", "120009")[frame],
        )
    for echo_time in (10, 20):
        elements = {"SeriesInstanceUID": "1.2.4", "SeriesNumber": 1, "EchoTime": echo_time}
        write_dicom(tmp_path / f"b{echo_time}.dcm", VOLUME[0], 0, **elements)
    echoes, movie = gmm.read_all(tmp_path)
    assert (echoes.name, echoes.axes) == ("series 1", "CYX")
    assert echoes.channel_names == ("TE 10 ms", "TE 20 ms")
    assert (movie.name, movie.axes, movie.frame_times) == ("perfusion", "TZYX", (0, 1.5, 9.5))
    assert_lazy_pixels_equal(movie, VOLUME[:2] + np.arange(3).reshape(3, 1, 1, 1))


def test_enhanced_dicom_frames_are_sorted_by_position(tmp_path):
    shared = make_dataset(
        PixelMeasuresSequence=[make_dataset(PixelSpacing=[0.5, 0.25])],
        PlaneOrientationSequence=[make_dataset(ImageOrientationPatient=[0, 1, 0, 0, 0, -1])],
    )
    positions = [(LPS_ORIGIN + z_index * LPS_DIRECTIONS[2]).tolist() for z_index in (3, 2, 1, 0)]
    path = write_dicom(
        tmp_path / "a.dcm",
        VOLUME[::-1],
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=[
            make_dataset(PlanePositionSequence=[make_dataset(ImagePositionPatient=position)])
            for position in positions
        ],
    )
    assert_geometry_is_saved(gmm.read(path), tmp_path, VOLUME)


@pytest.mark.parametrize(
    ("name", "reference_name"),
    [
        ("MR_small_jpeg_ls_lossless.dcm", "MR_small.dcm"),
        ("SC_rgb_jpeg_gdcm.dcm", "SC_rgb_rle.dcm"),
        ("image_dfl.dcm", "image_dfl.dcm"),
    ],
)
def test_compressed_dicom_equals_its_reference(name, reference_name):
    directory = Path(pydicom.__file__).parent / "data" / "test_files"
    expected = pydicom.dcmread(directory / reference_name).pixel_array
    np.testing.assert_array_equal(gmm.read(directory / name).data, expected)


def test_dicom_cine_is_a_time_series(tmp_path):
    image = gmm.read(write_dicom(tmp_path / "a.dcm", VOLUME, FrameTime=40))
    assert (image.axes, image.frame_times) == ("TYX", (0, 0.04, 0.08, 0.12))
    np.testing.assert_array_equal(image.data, VOLUME)


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr"])
@pytest.mark.parametrize("encoding", ["raw", "gzip"])
def test_nrrd_is_in_c_order_with_ras_affine(tmp_path, name, encoding):
    header = {
        "space": "left-posterior-superior",
        "space directions": LPS_DIRECTIONS,
        "space origin": LPS_ORIGIN,
        "encoding": encoding,
    }
    nrrd.write(str(tmp_path / name), VOLUME.astype(">i2"), header, index_order="C")
    (image,) = gmm.read_all(tmp_path / name)
    assert image.axes == "ZYX"
    assert_lazy_pixels_equal(image, VOLUME)
    assert_geometry_is_saved(image, tmp_path, VOLUME)


def test_nrrd_kinds_name_the_axes(tmp_path):
    header = {
        "kinds": ["vector", "domain", "domain", "time"],
        "spacings": [np.nan, 0.25, 0.5, 30],
        "units": ["", "um", "um", "s"],
    }
    nrrd.write(str(tmp_path / "a.nrrd"), np.zeros((3, 6, 7, 2)), header, index_order="C")
    image = gmm.read(tmp_path / "a.nrrd")
    assert (image.axes, image.spacing, image.frame_times) == ("TYXC", (0.5, 0.25), (0, 30, 60))


@pytest.mark.parametrize("name", ["a.mha", "a.mhd"])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_metaimage_has_ras_affine(tmp_path, name, is_compressed):
    metaimageio.write(
        tmp_path / name,
        VOLUME,
        ElementSpacing=(0.25, 0.5, 2),
        TransformMatrix=np.sign(LPS_DIRECTIONS).T,
        Offset=LPS_ORIGIN,
        CompressedData=is_compressed,
    )
    (image,) = gmm.read_all(tmp_path / name)
    assert_lazy_pixels_equal(image, VOLUME)
    assert_geometry_is_saved(image, tmp_path, VOLUME)


def test_2d_big_endian_metaimage_with_itk_header(tmp_path):
    header = (
        "ObjectType = Image\nNDims = 2\nBinaryDataByteOrderMSB = True\nTransformMatrix = 1 0 0 1\n"
        "Offset = 0 0\nElementSpacing = 0.25 0.5\nDimSize = 7 6\nElementType = MET_SHORT\n"
        "ElementDataFile = LOCAL\n"
    )
    (tmp_path / "a.mha").write_bytes(header.encode() + VOLUME[0].astype(">i2").tobytes())
    (image,) = gmm.read_all(tmp_path / "a.mha")
    assert (image.axes, image.spacing) == ("YX", (0.5, 0.25))
    assert_lazy_pixels_equal(image, VOLUME[0])


@pytest.mark.parametrize("name", ["a.mgz", "a.mgh"])
def test_mgh_is_in_native_byte_order_with_its_affine(tmp_path, name):
    nibabel.MGHImage(VOLUME.T, RAS_AFFINE).to_filename(tmp_path / name)
    (image,) = gmm.read_all(tmp_path / name)
    assert (image.axes, image.spacing, image.data.dtype) == ("XYZ", (0.25, 0.5, 2), np.int16)
    assert_lazy_pixels_equal(image, VOLUME.T)
    np.testing.assert_allclose(image.calibration.affine, RAS_AFFINE, atol=1e-5)


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha", "a.mgh", "a.dcm"])
def test_truncated_file_raises_input_error(tmp_path, name):
    path = tmp_path / name
    if name == "a.nrrd":
        nrrd.write(str(path), VOLUME, {"encoding": "raw"})
    elif name == "a.mha":
        metaimageio.write(path, VOLUME)
    elif name == "a.mgh":
        nibabel.MGHImage(VOLUME, RAS_AFFINE).to_filename(path)
    else:
        write_dicom(path, VOLUME[0])
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(gmm.InputError, match="damaged or cut short"):
        gmm.read(path)


def test_detached_pixels_are_required(tmp_path):
    nrrd.write(str(tmp_path / "a.nhdr"), VOLUME, {"encoding": "raw"})
    (tmp_path / "a.raw").unlink()
    with pytest.raises(gmm.InputError, match=r"a\.raw, which is missing"):
        gmm.read(tmp_path / "a.nhdr")
