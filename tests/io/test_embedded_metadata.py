"""A format's native metadata takes precedence over the metadata that a saved result embeds."""

import json
import re

import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from file_helpers import AFFINE, write_nifti
from phantoms import make_block

import napari_gmm as gmm
from napari_gmm.io import save_array

LABELS = make_block((3, 40, 48))
CALIBRATION = gmm.Calibration(
    spacing={"T": 5, "Y": 0.5, "X": 0.25}, origin={"Y": 7}, unit="um", time_unit="s"
)
FILE_NAMES = ["a.ome.tif", "a.tif", "a.nii", "a.zarr"]


def save_labels(path, axes="TYX", calibration=CALIBRATION):
    return save_array(LABELS, path, axes, calibration=calibration)


def edit_description(path, *substitutions):
    text = tifffile.tiffcomment(path)
    for pattern, replacement in substitutions:
        text, match_count = re.subn(pattern, replacement, text)
        assert match_count
    tifffile.tiffcomment(path, text.encode())


def edit_multiscale(path, edit):
    metadata = json.loads((path / "zarr.json").read_text())
    (multiscale,) = metadata["attributes"]["ome"]["multiscales"]
    edit(multiscale["axes"], *multiscale["datasets"][0]["coordinateTransformations"])
    (path / "zarr.json").write_text(json.dumps(metadata))


def edit_time_step_and_origin(path, origin):
    """Set the time step to 9 and the origin of Y to `origin`, as another program would."""
    if path.name == "a.ome.tif":
        edit_description(
            path,
            (r'TimeIncrement="[^"]*"', 'TimeIncrement="9"'),
            (r'PositionY="[^"]*"', f'PositionY="{origin}"'),
        )
    elif path.name == "a.tif":
        line = f"yorigin={-origin / 0.5}\n" if origin else ""
        edit_description(path, (r"finterval=.*", "finterval=9"), (r"yorigin=.*\n", line))
    elif path.name == "a.nii":
        file = nibabel.load(path, mmap=False)
        file.header["pixdim"][4] = 9
        affine = file.affine.copy()
        affine[1, 3] = origin
        nibabel.Nifti1Image(np.asarray(file.dataobj), affine, file.header).to_filename(path)
    else:

        def edit_fields(axes, scale, translation):
            scale["scale"][0] = 9
            translation["translation"][1] = origin

        edit_multiscale(path, edit_fields)


@pytest.mark.parametrize("origin", [0, 30])
@pytest.mark.parametrize("name", FILE_NAMES)
def test_edited_time_step_and_origin_override_embedded_metadata(tmp_path, name, origin):
    path = save_labels(tmp_path / name)
    edit_time_step_and_origin(path, origin)
    image = gmm.read(path)
    assert [image.calibration.spacing[axis] for axis in "TYX"] == [9, 0.5, 0.25]
    assert image.calibration.origin.get("Y", 0) == origin
    assert image.output == "labels"


@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize("axes", ["TYX", "ZYX", "IYX"])
@pytest.mark.parametrize(
    "calibration",
    [
        CALIBRATION,
        gmm.Calibration(),
        gmm.Calibration(spacing={"T": 4, "Z": 3, "Y": 1, "X": 2}, origin={"X": 6}),
        gmm.Calibration(spacing={"Z": 1, "Y": 1, "X": 1}, unit="mm"),
    ],
    ids=["no depth", "none", "no unit", "ones"],
)
def test_unedited_file_returns_saved_calibration(tmp_path, name, axes, calibration):
    image = gmm.read(save_labels(tmp_path / name, axes, calibration))
    fields = {"origin", "unit", "time_unit"}
    shape_by_axis = dict(zip(image.axes, image.data.shape, strict=True))
    for axis in "TZYX":
        if shape_by_axis.get(axis) != 1:
            assert image.calibration.spacing.get(axis) == calibration.spacing.get(axis)
    assert image.calibration.model_dump(include=fields) == calibration.model_dump(include=fields)
    assert image.axes[image.data.shape.index(3)] == axes[0]


@pytest.mark.parametrize("axes", ["TYX", "IYX"])
def test_edited_zarr_axes_and_units_override_embedded_metadata(tmp_path, axes):
    def edit_fields(axes, scale, translation):
        axes[:] = [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
        scale["scale"][0] = 3

    edit_multiscale(save_labels(tmp_path / "a.zarr", axes), edit_fields)
    image = gmm.read(tmp_path / "a.zarr")
    assert (image.axes, image.spacing) == ("ZYX", (3, 0.5, 0.25))
    assert (image.calibration.unit, image.calibration.origin) == ("nanometer", {"Y": 7})


@pytest.mark.parametrize("axes", ["TYX", "IYX"])
def test_imagej_frames_changed_to_slices_are_read_as_z_axis(tmp_path, axes):
    edit_description(save_labels(tmp_path / "a.tif", axes), ("frames=3", "slices=3\nspacing=2"))
    image = gmm.read(tmp_path / "a.tif")
    assert (image.axes, image.spacing) == ("ZYX", (2, 0.5, 0.25))


def test_removed_time_step_is_not_restored_from_embedded_metadata(tmp_path):
    path = save_labels(tmp_path / "a.ome.tif")
    edit_description(path, (r' TimeIncrement(Unit)?="[^"]*"', ""))
    assert "T" not in gmm.read(path).calibration.spacing


def test_embedded_affine_is_dropped_after_translation_edit(tmp_path):
    source = gmm.read(write_nifti(tmp_path / "in.nii", LABELS))
    path = save_array(source.data, tmp_path / "a.zarr", "XYZ", calibration=source.calibration)
    np.testing.assert_allclose(gmm.read(path).calibration.affine, AFFINE, atol=1e-6)
    edit_multiscale(
        path, lambda axes, scale, translation: translation.update(translation=[30, 0, 0])
    )
    calibration = gmm.read(path).calibration
    assert (calibration.affine, calibration.origin) == (None, {"Z": 30})


FIRST_RELEASE_METADATA = {
    "output": "labels",
    "axes": "IYX",
    "shape": [3, 40, 48],
    "calibration": {
        "spacing": {"Y": 0.5, "X": 0.25},
        "origin": {"Y": 7.0},
        "unit": "micrometer",
        "time_unit": None,
        "affine": None,
        "voxel_axes": "XYZ",
        "space": 2,
    },
}


def write_annotated_ome_tiff(path, text):
    metadata = {"axes": "TYX", "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.25}
    metadata["MapAnnotation"] = {"napari-gmm": text}
    tifffile.imwrite(path, LABELS, photometric="minisblack", ome=True, metadata=metadata)
    return path


def test_embedded_metadata_of_first_release_is_read(tmp_path):
    image = gmm.read(
        write_annotated_ome_tiff(tmp_path / "a.tif", json.dumps(FIRST_RELEASE_METADATA))
    )
    assert (image.axes, image.output) == ("IYX", "labels")
    assert image.calibration == gmm.Calibration(**FIRST_RELEASE_METADATA["calibration"])


@pytest.mark.parametrize(
    "metadata",
    [
        "text",
        {},
        FIRST_RELEASE_METADATA | {"axes": "YX"},
        FIRST_RELEASE_METADATA | {"axes": "Q!X"},
        FIRST_RELEASE_METADATA | {"calibration": {"unit": "second"}},
    ],
)
def test_corrupt_embedded_metadata_is_ignored(tmp_path, metadata):
    store = save_labels(tmp_path / "a.zarr")
    zarr.open_group(store, mode="r+").attrs["napari-gmm"] = metadata
    for path in (store, write_annotated_ome_tiff(tmp_path / "a.tif", json.dumps(metadata))):
        image = gmm.read(path)
        assert (image.axes, image.spacing) == ("TYX", (0.5, 0.25))
