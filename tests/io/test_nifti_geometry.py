"""NIfTI outputs preserve the input's geometry, and masks on another pixel grid are rejected."""

import gzip
import pickle
from pathlib import Path

import nibabel
import numpy as np
import pytest
from file_helpers import AFFINE, run_command
from phantoms import render_block

import napari_gmm as gmm
from napari_gmm.io import save_array

VOLUME = render_block((5, 40, 48)).T
QFORM = np.array([[-1.0, 0, 0, 90], [0, 1, 0, -126], [0, 0, 1, -72], [0, 0, 0, 1]])
SHEARED = np.array([[1, 0.3, 0, 4], [0, 1, 0.2, 5], [0, 0, 2, 6], [0, 0, 0, 1]])
FORMS = {
    "differing forms": (QFORM, 1, QFORM @ np.diag([1.1, 1.1, 1.1, 1]), 4),
    "sheared sform": (QFORM, 1, SHEARED, 2),
    "qform only": (AFFINE, 1, SHEARED, 0),
    "sform only": (QFORM, 0, SHEARED, 3),
    "no orientation": (np.diag([0.5, 0.7, 2, 1]), 0, np.eye(4), 0),
}


def write_nifti_with_forms(path, qform, qform_code, sform, sform_code, data=VOLUME, unit="mm"):
    file = nibabel.Nifti1Image(data, None)
    file.header.set_qform(qform, qform_code)
    file.header.set_sform(sform, sform_code)
    file.header.set_xyzt_units(unit)
    file.to_filename(path)
    return path


def assert_same_geometry(actual_path, expected_path):
    actual = nibabel.load(actual_path).header
    expected = nibabel.load(expected_path).header
    assert actual["qform_code"] == expected["qform_code"]
    assert actual["sform_code"] == expected["sform_code"]
    np.testing.assert_array_equal(actual["pixdim"][:4], expected["pixdim"][:4])
    np.testing.assert_allclose(actual.get_qform(), expected.get_qform(), atol=1e-6)
    np.testing.assert_allclose(actual.get_best_affine(), expected.get_best_affine(), atol=1e-6)


@pytest.mark.parametrize("intermediate_name", [None, "a.ome.tif", "a.tif", "a.zarr"])
@pytest.mark.parametrize("forms", FORMS.values(), ids=FORMS)
def test_qform_sform_codes_and_pixdim_are_preserved(tmp_path, forms, intermediate_name):
    source = write_nifti_with_forms(tmp_path / "in.nii", *forms)
    result = gmm.threshold(gmm.read(source))
    if intermediate_name is None:
        result.save(tmp_path / "out.nii.gz")
    else:
        labels = gmm.read(result.save(tmp_path / intermediate_name)[0])
        save_array(
            labels.data, tmp_path / "out.nii.gz", labels.axes, calibration=labels.calibration
        )
    assert_same_geometry(tmp_path / "out.nii.gz", source)


def test_sheared_affine_is_not_stored_as_qform(tmp_path):
    calibration = gmm.Calibration(affine=SHEARED.tolist())
    path = save_array(VOLUME, tmp_path / "a.nii", "XYZ", calibration=calibration)
    header = nibabel.load(path).header
    assert (header["qform_code"], header["sform_code"]) == (0, 2)


def test_gzip_header_omits_staging_file_name(tmp_path):
    content = save_array(VOLUME, tmp_path / "a_labels.nii.gz", "XYZ").read_bytes()
    assert not content[3] & gzip.FNAME


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="lists descriptors through /proc")
@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_file_is_closed_between_reads(tmp_path, name):
    path = write_nifti_with_forms(tmp_path / name, *FORMS["qform only"])
    (image,) = gmm.read_all(path)
    np.testing.assert_array_equal(image.data[:, :, 2], VOLUME[:, :, 2])
    assert path.resolve() not in [link.resolve() for link in Path("/proc/self/fd").iterdir()]


@pytest.mark.parametrize("name", ["a.hdr", "a.img", "a.hdr.gz", "A.HDR"])
@pytest.mark.parametrize("image_class", [nibabel.Nifti1Pair, nibabel.AnalyzeImage])
def test_header_and_image_pair_is_read(tmp_path, image_class, name):
    volume = VOLUME.astype(np.int16)
    image_class(volume, AFFINE).to_filename(tmp_path / name)
    (image,) = gmm.read_all(tmp_path / name)
    assert (image.axes, image.spacing) == ("XYZ", (0.4, 0.5, 2))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(image.data)), volume)
    (path,) = gmm.threshold(image).save(tmp_path / "labels.nii")
    np.testing.assert_allclose(nibabel.load(path).affine, nibabel.load(tmp_path / name).affine)


def test_header_without_image_file_is_rejected(tmp_path):
    nibabel.Nifti1Pair(VOLUME, AFFINE).to_filename(tmp_path / "a.hdr")
    (tmp_path / "a.img").unlink()
    with pytest.raises(gmm.InputError, match=r"a\.img, which is missing"):
        gmm.read(tmp_path / "a.hdr")


@pytest.mark.parametrize(("axes", "remedy"), [("IIIIIZYX", "Save"), ("IIIIIIZYX", "Reshape")])
def test_excess_axes_are_rejected_before_computation(tmp_path, axes, remedy):
    data = np.zeros((2,) * len(axes), np.uint8)
    with pytest.raises(gmm.InputError, match=rf"at most 7 axes.*{remedy}.*\.ome\.tif"):
        save_array(data, tmp_path / "a.nii", axes, progress=lambda *_: pytest.fail("computed"))
    assert list(tmp_path.iterdir()) == []


def test_z_axis_read_as_time_is_stored_as_fourth_axis(tmp_path):
    save_array(VOLUME.T, tmp_path / "a.zarr", "ZYX", output="image")
    gmm.threshold(gmm.read(tmp_path / "a.zarr", "TYX")).save(tmp_path / "a.nii")
    assert nibabel.load(tmp_path / "a.nii").shape == (48, 40, 1, 5)


def test_time_series_round_trips_pixel_spacing(tmp_path):
    calibration = gmm.Calibration(spacing={"Y": 0.5, "X": 0.25}, unit="um")
    path = save_array(VOLUME.T, tmp_path / "a.nii", "TYX", calibration=calibration)
    assert gmm.read(path).spacing == (0.25, 0.5, 1)


def shift_affine(affine, distance):
    return affine + np.outer([1, 0, 0, 0], [0, 0, 0, distance])


MASK_GRIDS = {
    "shifted": (shift_affine(QFORM, 30), "mm", "shifted against the image by 30 millimeter"),
    "other voxels": (QFORM @ np.diag([1, 1, 2, 1]), "mm", "pixel size"),
    "other unit": (QFORM, "micron", "pixel size"),
    "flipped": (QFORM @ np.diag([1, -1, 1, 1]), "mm", "flipped"),
    "rounded": (shift_affine(QFORM, 0.003) * [1.0001, 1, 1, 1], "mm", None),
    "converted": (np.diag([1000, 1000, 1000, 1]) @ QFORM, "micron", None),
    "unit omitted": (QFORM, "unknown", None),
    "no geometry": (np.eye(4), "unknown", None),
    "the image's sform": (FORMS["differing forms"][2], "mm", None),
}


@pytest.mark.parametrize(
    ("affine", "unit", "expected_message"), MASK_GRIDS.values(), ids=MASK_GRIDS
)
def test_nifti_mask_requires_matching_pixel_grid(tmp_path, capsys, affine, unit, expected_message):
    forms = (QFORM, 1, QFORM, 1) if expected_message else FORMS["differing forms"]
    image = write_nifti_with_forms(tmp_path / "scan.nii", *forms)
    mask = write_nifti_with_forms(
        tmp_path / "mask.nii", affine, 1, affine, 1, np.ones_like(VOLUME), unit
    )
    exit_status = run_command("threshold", image, "--mask", mask, "-o", tmp_path / "out")
    assert exit_status == (expected_message is not None)
    assert (expected_message or "") in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"origin": {"Y": 37}}, "shifted"),
        ({"spacing": {"Y": 1, "X": 1}}, "pixel size"),
        ({"flipped_axes": "Y"}, "flipped"),
        ({"origin": {}}, None),
        ({"spacing": {"Y": 500, "X": 500}, "origin": {"Y": 7000}, "unit": "nm"}, None),
        ({"spacing": {}, "origin": {}, "unit": None}, None),
    ],
)
def test_zarr_mask_requires_matching_pixel_grid(tmp_path, changes, expected_message):
    fields = {"spacing": {"Y": 0.5, "X": 0.5}, "origin": {"Y": 7}, "unit": "um"}
    save_array(render_block(), tmp_path / "a.zarr", "YX", calibration=gmm.Calibration(**fields))
    calibration = gmm.Calibration(**fields | changes)
    save_array(np.ones((40, 48), bool), tmp_path / "m.zarr", "YX", calibration=calibration)
    image = gmm.read(tmp_path / "a.zarr")
    mask = gmm.read(tmp_path / "m.zarr")
    if expected_message is None:
        assert gmm.threshold(image, mask=mask).labels.any()
        return
    with pytest.raises(gmm.InputError, match=expected_message):
        gmm.threshold(image, mask=mask)
