"""Zarr stores as other programs write them, and stores that change while they are read."""

import os
import pickle
import shutil
import time

import numpy as np
import pytest
import xarray
import yaozarrs
import zarr
from phantoms import is_close_to_truth, make_block, render_block

import napari_gmm as gmm
from napari_gmm.io import save_array

VOLUME = render_block((9, 40, 48))
AXES = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]


def build_transforms(scale, translation=(0, 0, 0)):
    return [
        {"type": "scale", "scale": list(scale)},
        {"type": "translation", "translation": list(translation)},
    ]


def write_store(path, transforms=None, axes=AXES, version="0.5", levels=(VOLUME,), **fields):
    """Write an OME-Zarr image. `transforms` has one list for each pyramid level."""
    group = zarr.open_group(path, mode="w", zarr_format=2 if version == "0.4" else 3)
    datasets = []
    for index, level_transforms in enumerate(transforms or [build_transforms([2, 0.5, 0.5])]):
        group.create_array(str(index), data=levels[index], chunks=(2, 16, 16))
        datasets.append({"path": str(index), "coordinateTransformations": level_transforms})
    multiscale = {"datasets": datasets} | ({"axes": axes} if axes else {}) | fields
    ome = {"version": version, "multiscales": [multiscale]}
    group.attrs.update(ome if version == "0.4" else {"ome": ome})
    return path


def replace_store(path):
    shutil.rmtree(path)
    write_store(path, levels=[np.zeros_like(VOLUME)])


def remove_last_chunk(path):
    max(file for file in (path / "0").rglob("[0-9]*") if file.is_file()).unlink()


STORE_MODIFICATIONS = {
    "renamed": lambda path: path.rename(path.with_name("other.zarr")),
    "removed": shutil.rmtree,
    "replaced": replace_store,
    "array removed": lambda path: shutil.rmtree(path / "0"),
    "chunk removed": remove_last_chunk,
    "chunks rewritten": lambda path: zarr.open_array(path / "0", mode="r+").__setitem__(8, 7),
}


@pytest.mark.parametrize("version", ["0.4", "0.5"])
@pytest.mark.parametrize("modify_store", STORE_MODIFICATIONS.values(), ids=STORE_MODIFICATIONS)
def test_store_modified_after_opening_raises_on_read(tmp_path, modify_store, version):
    path = write_store(tmp_path / "a.zarr", version=version)
    (image,) = gmm.read_all(path)
    np.testing.assert_array_equal(image.data[0], VOLUME[0])
    time.sleep(0.02)  # exceeds the resolution of mtimes
    modify_store(path)
    for data in (image.data, pickle.loads(pickle.dumps(image.data))):
        with pytest.raises(gmm.InputError, match="after it was opened"):
            np.asarray(data)


def test_sparse_store_with_system_files_is_read(tmp_path):
    sparse = VOLUME * (np.arange(9) > 5)[:, None, None].astype(np.uint16)
    path = write_store(tmp_path / "set.zarr" / "a", levels=[sparse])
    zarr.open_group(path.parent, mode="a")
    (path.parent / ".DS_Store").write_bytes(b"")
    (image,) = gmm.read_all(path.parent)
    (path / "0" / "desktop.ini").write_bytes(b"")
    np.testing.assert_array_equal(image.data, sparse)


def test_store_with_future_mtimes_is_read(tmp_path):
    path = write_store(tmp_path / "a.zarr")
    future_ns = time.time_ns() + 300_000_000
    for file in path.rglob("*"):
        os.utime(file, ns=(future_ns, future_ns))
    (image,) = gmm.read_all(path)
    time.sleep(0.3)
    np.testing.assert_array_equal(image.data, VOLUME)


@pytest.mark.parametrize(
    ("first_axis", "unit", "scale", "expected"),
    [
        ({"name": "z", "type": "space"}, "micrometer", [1, 0.5, 0.5], {"Y": 0.5, "X": 0.5}),
        ({"name": "t", "type": "time"}, "micrometer", [1, 1, 1], {"Y": 1, "X": 1}),
        (AXES[0] | {"unit": "foot"}, "micrometer", [2, 1, 1], {"Y": 1, "X": 1}),
        (AXES[0], "micrometer", [1, 0.5, 0.5], {"Z": 1, "Y": 0.5, "X": 0.5}),
        ({"name": "z", "type": "space"}, None, [1, 1, 1], {}),
        ({"name": "z", "type": "space"}, None, [3, 1, 1], {"Z": 3, "Y": 1, "X": 1}),
    ],
)
def test_unitless_scale_of_one_is_uncalibrated(tmp_path, first_axis, unit, scale, expected):
    axes = [first_axis, *(axis | {"unit": unit} for axis in AXES[1:])]
    path = write_store(tmp_path / "a.zarr", [build_transforms(scale)], axes)
    assert gmm.read(path).calibration.spacing == expected


@pytest.mark.parametrize("name", ["b.zarr", "b.nii", "b.ome.tif", "b.tif"])
def test_uncalibrated_singleton_z_axis_preserves_pixel_spacing(tmp_path, name):
    axes = [{"name": "z", "type": "space"}, *AXES[1:]]
    transforms = [build_transforms([1, 0.5, 0.5])]
    image = gmm.read(write_store(tmp_path / "a.zarr", transforms, axes, levels=[VOLUME[:1]]))
    assert image.spacing == (1, 0.5, 0.5)
    assert gmm.read(gmm.threshold(image).save(tmp_path / name)[0]).spacing.count(0.5) == 2


def test_renaming_input_store_aborts_save(tmp_path):
    path = write_store(tmp_path / "a.zarr")
    result = gmm.threshold(
        gmm.read_all(path)[0], axes="TYX", spacing=(1, 1), time="independent", threads=1
    )

    def rename_store(done_count, total_count):
        if done_count == 1 and path.exists():
            path.rename(tmp_path / "moved.zarr")

    with pytest.raises(gmm.InputError, match="renamed"):
        result.save(tmp_path / "labels.zarr", progress=rename_store)
    assert not (tmp_path / "labels.zarr").exists()


def write_version_06_store(path, outgoing_transform=None):
    sequence = {
        "type": "sequence",
        "transformations": build_transforms([2, 0.5, 0.25], [10, 0, 0]),
        "input": {"path": "0"},
        "output": {"name": "physical"},
    }
    fields = {"coordinateSystems": [{"name": name, "axes": AXES} for name in ("other", "physical")]}
    if outgoing_transform is not None:
        endpoints = {"input": {"name": "physical"}, "output": {"name": "other"}}
        fields["coordinateTransformations"] = [outgoing_transform | endpoints]
    return write_store(path, [[sequence]], None, "0.6", **fields)


@pytest.mark.parametrize("factor", [None, 3])
def test_ngff_version_06_calibration_is_read(tmp_path, factor):
    outgoing_transform = factor and {"type": "scale", "scale": [factor, 1, 1]}
    image = gmm.read(write_version_06_store(tmp_path / "a.zarr", outgoing_transform))
    assert (image.axes, image.spacing) == ("ZYX", (2 * (factor or 1), 0.5, 0.25))
    assert image.calibration.origin == {"Z": 10 * (factor or 1)}
    assert image.calibration.unit == "micrometer"


def test_unsupported_versions_and_transforms_are_rejected(tmp_path):
    affine = {"type": "affine", "affine": np.eye(3, 4).tolist()}
    stores = {
        r"version 0\.7": write_store(tmp_path / "a.zarr", version="0.7"),
        "'affine'": write_version_06_store(tmp_path / "b.zarr", affine),
        "'scale'": write_store(tmp_path / "c.zarr", [[{"type": "scale", "path": "scale"}]]),
    }
    for expected_message, path in stores.items():
        with pytest.raises(gmm.InputError, match=expected_message):
            gmm.read(path)


def test_pyramid_levels_have_separate_calibrations(tmp_path):
    steps = (1, 2, 4)
    transforms = [build_transforms([2 * step, step, step], [step - 1, 0, 0]) for step in steps]
    levels = [VOLUME[::step, ::step, ::step] for step in steps]
    image = gmm.read(write_store(tmp_path / "a.zarr", transforms, levels=levels))
    assert [level.spacing["Z"] for level in image.level_calibrations] == [4, 8]
    assert [level.origin["Z"] for level in image.level_calibrations] == [1, 3]


@pytest.mark.parametrize("name", ["b.ome.zarr", "b.nii.gz", "b.ome.tif", "b.tif"])
def test_negative_scale_round_trips_with_sign(tmp_path, name):
    source = write_store(tmp_path / "a.zarr", [build_transforms([-2, 0.5, -0.5], [100, 3, 20])])
    image = gmm.read(source)
    assert image.spacing == (2, 0.5, 0.5)
    calibration = gmm.read(gmm.threshold(image).save(tmp_path / name)[0]).calibration
    assert [calibration.get_signed_step(axis) for axis in "ZYX"] == [-2, 0.5, -0.5]
    assert calibration.origin == {"Z": 100, "Y": 3, "X": 20}


def test_flipped_pyramid_is_valid_ngff(tmp_path):
    calibration = gmm.Calibration(
        spacing={"Y": 2, "X": 3}, origin={"X": 50}, unit="um", flipped_axes="X"
    )
    data = np.ones((4, 2100), np.uint8)
    path = save_array(data, tmp_path / "a.zarr", "YX", calibration=calibration)
    yaozarrs.validate_zarr_store(path)
    image = gmm.read(path)
    assert image.calibration == calibration
    assert image.level_calibrations[0].get_signed_step("X") == -6


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("member", ["", "signal"])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "int16", "scale_factor": 0.01, "add_offset": 5, "_FillValue": -9999},
        {"dtype": "float32", "_FillValue": -9999.0},
    ],
    ids=["packed", "float"],
)
def test_xarray_store_is_decoded(tmp_path, zarr_format, member, encoding):
    values = VOLUME.astype(float)
    values[0, 0, 0] = np.nan
    coordinates = {
        name: (name, start + step * np.arange(size), {"units": "um"})
        for name, start, step, size in zip(
            "zyx", (0, 9, 0), (2, -0.5, 0.1), VOLUME.shape, strict=True
        )
    }
    dataset = xarray.Dataset({"signal": (tuple("zyx"), values)}, coordinates)
    path = tmp_path / "a.zarr"
    dataset.to_zarr(
        path, zarr_format=zarr_format, encoding={"signal": encoding}, consolidated=False
    )
    image = gmm.read(path / member)
    np.testing.assert_allclose(image.data, values)
    assert image.calibration == gmm.Calibration(
        spacing={"Z": 2, "Y": 0.5, "X": 0.1}, origin={"Y": 9}, unit="um", flipped_axes="Y"
    )


def test_fill_value_of_zero_is_background(tmp_path):
    attributes = {"_ARRAY_DIMENSIONS": ["y", "x"]}
    zarr.create_array(tmp_path / "a.zarr", data=make_block(), zarr_format=2, attributes=attributes)
    np.testing.assert_array_equal(gmm.read(tmp_path / "a.zarr").data, make_block(), strict=True)


def test_plate_positions_are_named_by_well(tmp_path):
    plate = zarr.open_group(tmp_path / "plate.zarr", mode="w")
    plate.attrs["ome"] = {"version": "0.5", "plate": {"wells": [{"path": "B/3"}, {"path": "D/11"}]}}
    for field in ("B/3/0", "D/11/0", "D/11/1"):
        plate.create_group(field)
        write_store(tmp_path / "plate.zarr" / field)
    names = [image.name for image in gmm.read_all(tmp_path / "plate.zarr")]
    assert names == ["B3", "D11_field0", "D11_field1"]


def test_rectilinear_chunks_are_read(tmp_path):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        zarr.create_array(tmp_path / "a.zarr", data=render_block(), chunks=[[10, 30], [5, 20, 23]])
    (image,) = gmm.read_all(tmp_path / "a.zarr")
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(image.data))[8:, 4:], render_block()[8:, 4:]
    )
    assert is_close_to_truth(gmm.threshold(image).labels, make_block())


@pytest.mark.parametrize("base_directory", [".", "a.zarr"])
def test_zipped_store_is_read(tmp_path, base_directory):
    store = write_store(tmp_path / "a.zarr")
    root = store if base_directory == "." else tmp_path
    (image,) = gmm.read_all(shutil.make_archive(str(store), "zip", root, base_directory))
    assert image.spacing == (2, 0.5, 0.5)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(image.data)), VOLUME)
    assert is_close_to_truth(gmm.threshold(image).labels, make_block(VOLUME.shape))


def test_single_pixel_chunks_are_rejected(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", shape=(512, 512), chunks=(1, 1), dtype="uint8")
    with pytest.raises(gmm.InputError, match=r"262,144 chunks.*larger chunks"):
        gmm.read(tmp_path / "a.zarr")


@pytest.mark.parametrize(("axes", "output"), [("IIYX", "labels"), ("IYX", "memberships")])
def test_two_custom_axes_are_rejected_with_supported_format_suggestion(tmp_path, axes, output):
    result = gmm.local_gmm(render_block((2, 2, 40, 48)[-len(axes) :]), axes=axes)
    with pytest.raises(gmm.InputError, match=r"one axis of channels.*\.ome\.tif"):
        result.save(tmp_path / "a.zarr", [output])
    assert list(tmp_path.iterdir()) == []
    result.save(tmp_path / "a.ome.tif", [output])


@pytest.mark.parametrize(
    ("axes", "shape"),
    [
        ("IYX", (2, 4, 5)),
        ("ITZYX", (2, 3, 2, 4, 5)),
        ("CIYX", (2, 1, 4, 5)),
        ("IIYX", (1, 3, 4, 5)),
    ],
)
def test_saved_stores_are_valid_ngff(tmp_path, axes, shape):
    path = save_array(np.ones(shape, np.uint8), tmp_path / "a.zarr", axes)
    yaozarrs.validate_zarr_store(path)
    (multiscale,) = zarr.open_group(path, mode="r").attrs["ome"]["multiscales"]
    assert sum(axis["type"] not in ("time", "space") for axis in multiscale["axes"]) == 1
    assert np.sum(gmm.read(path).data) == np.prod(shape)
