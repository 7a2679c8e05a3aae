"""A save replaces only a previous save of the same kind, and preserves all files if it fails."""

import errno
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import dask.array as da
import nibabel
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from file_helpers import write_nifti, write_tiff
from phantoms import render_block

import napari_gmm as gmm
from napari_gmm.io import save_array
from napari_gmm.io._staging import replace_atomically

SUFFIXES = [".ome.tif", ".nii.gz", ".ome.zarr"]
OUTPUTS = ["labels", "corrected"]


def read_tree(path):
    """Return the bytes of every file at or under `path`."""
    return {file: file.read_bytes() for file in [path, *path.rglob("*")] if file.is_file()}


def read_pixels(path):
    return np.asarray(gmm.read(path, "YX").data)


@pytest.fixture(scope="module")
def result():
    return gmm.local_gmm(render_block())


@pytest.fixture(scope="module")
def previous_result():
    return gmm.local_gmm(render_block(shift=5))


ZARR_LOADERS = {
    "from_zarr": lambda path: da.from_zarr(str(path / "0")),
    "crop": lambda path: da.from_zarr(str(path / "0"))[2:, 2:],
    "xarray": lambda path: xr.open_zarr(path, consolidated=False)["0"],
    "xarray_without_dask": lambda path: xr.open_zarr(path, consolidated=False, chunks=None)["0"],
}


@pytest.mark.parametrize("load", [*ZARR_LOADERS.values(), lambda path: zarr.open(path)["0"][:]])
def test_third_party_zarr_store_is_not_replaced(tmp_path, load):
    path = tmp_path / "input.zarr"
    zarr.open_group(path).create_array("0", data=render_block(), dimension_names=["y", "x"])
    expected_files = read_tree(tmp_path)
    with pytest.raises(gmm.InputError, match="the input"):
        gmm.threshold(load(path)).save(path, overwrite=True)
    assert read_tree(tmp_path) == expected_files


@pytest.mark.parametrize("load", ZARR_LOADERS.values(), ids=ZARR_LOADERS)
def test_saved_store_used_as_input_is_not_replaced(tmp_path, load):
    path = save_array(render_block(), tmp_path / "input.zarr", "YX")
    with pytest.raises(gmm.InputError, match="would replace or change the input"):
        gmm.threshold(load(path)).save(path, overwrite=True)


@pytest.mark.parametrize("write", [write_tiff, lambda path: save_array(render_block(), path, "YX")])
def test_tiff_opened_as_zarr_is_not_replaced(tmp_path, write):
    path = write(tmp_path / "input.tif")
    with tifffile.imread(path, aszarr=True) as store, pytest.raises(gmm.InputError, match="input"):
        gmm.threshold(da.from_zarr(store)).save(path, overwrite=True)
    np.testing.assert_array_equal(tifffile.imread(path), render_block())


def test_saved_nifti_opened_by_nibabel_is_not_replaced(tmp_path):
    path = save_array(render_block(), tmp_path / "input.nii", "YX")
    with pytest.raises(gmm.InputError, match="would replace or change the input"):
        gmm.threshold(nibabel.load(path).dataobj).save(path, overwrite=True)


def test_mask_file_is_not_replaced(tmp_path):
    path = save_array(np.ones((40, 48), np.uint8), tmp_path / "mask.tif", "YX")
    with pytest.raises(gmm.InputError, match="would replace or change the input"):
        gmm.threshold(render_block(), mask=gmm.read(path)).save(path, overwrite=True)


def test_third_party_file_at_secondary_output_path_is_not_replaced(tmp_path, result):
    write_tiff(tmp_path / "a_corrected.tif")
    expected_files = read_tree(tmp_path)
    for options in ({}, {"replace_confirmed": True}):
        with pytest.raises(gmm.InputError, match=r"a_corrected\.tif .* did not write it"):
            result.save(tmp_path / "a.tif", OUTPUTS, overwrite=True, **options)
    assert read_tree(tmp_path) == expected_files


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_output_of_another_kind_is_not_replaced(tmp_path, result, suffix):
    (path,) = result.save(tmp_path / f"a{suffix}", ["corrected"])
    with pytest.raises(gmm.InputError, match="'corrected', not 'labels'"):
        result.save(path, overwrite=True)


def test_store_with_added_arrays_is_not_replaced(tmp_path, result):
    (path,) = result.save(tmp_path / "a.zarr")
    (path / "desktop.ini").write_text("[.ShellClassInfo]")
    (path / "._zarr.json").write_bytes(b"\0\5")
    result.save(path, overwrite=True)
    zarr.open_group(path).create_array("annotations", data=render_block())
    with pytest.raises(gmm.InputError, match="'annotations' was added"):
        result.save(path, overwrite=True)


def test_third_party_label_store_is_not_replaced(tmp_path, result):
    (path,) = result.save(tmp_path / "truth.zarr")
    del zarr.open_group(path).attrs["napari-gmm"]
    with pytest.raises(gmm.InputError, match="did not write it"):
        result.save(path, overwrite=True)


def test_empty_file_and_confirmed_file_are_replaced(tmp_path, result):
    (tmp_path / "empty.tif").touch()
    result.save(tmp_path / "empty.tif", overwrite=True)
    path = write_tiff(tmp_path / "foreign.tif")
    with pytest.raises(gmm.InputError, match="the input"):
        result.save(path, replace_confirmed=True, inputs=[path])
    result.save(path, replace_confirmed=True)
    np.testing.assert_array_equal(read_pixels(path), result.labels)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("stem", ["a", "a_corrected"])
def test_file_created_during_save_is_preserved(tmp_path, result, suffix, overwrite, stem):
    path = tmp_path / f"{stem}{suffix}"
    with pytest.raises(gmm.InputError, match="during the save"):
        result.save(
            tmp_path / f"a{suffix}",
            OUTPUTS,
            overwrite=overwrite,
            progress=lambda *_: path.write_bytes(b"other"),
        )
    assert list(tmp_path.glob("a*")) == [path]
    assert path.read_bytes() == b"other"


@pytest.mark.parametrize(
    ("name", "changed_name"), [("a.tif", "a.tif"), ("a.zarr", "a.zarr/0/c/0/0")]
)
def test_file_modified_during_save_is_preserved(tmp_path, result, name, changed_name):
    (path,) = result.save(tmp_path / name)
    with pytest.raises(gmm.InputError, match="during the save"):
        result.save(
            path, overwrite=True, progress=lambda *_: (tmp_path / changed_name).write_text("x")
        )
    assert (tmp_path / changed_name).read_text() == "x"


def intercept_renames(monkeypatch, callback):
    """Call `callback(source, destination)` before every rename and hard link."""

    def wrap_function(function):
        def call_with_callback(source, destination, **options):
            callback(Path(source), Path(destination))
            return function(source, destination, **options)

        return call_with_callback

    for name in ("replace", "rename", "link"):
        monkeypatch.setattr(os, name, wrap_function(getattr(os, name)))


def test_file_created_immediately_before_rename_is_preserved(tmp_path, monkeypatch, result):
    path = tmp_path / "a.tif"
    intercept_renames(
        monkeypatch, lambda _, destination: destination == path and path.write_text("other")
    )
    with pytest.raises(gmm.InputError, match="during the save"):
        result.save(path, OUTPUTS)
    assert read_tree(tmp_path) == {path: b"other"}


@pytest.mark.parametrize("suffix", [".ome.tif", ".ome.zarr"])
def test_kill_during_overwrite_leaves_consistent_recoverable_outputs(
    tmp_path, monkeypatch, result, previous_result, suffix
):
    directory = tmp_path / "output"
    names = [path.name for path in previous_result.save(directory / f"a{suffix}", OUTPUTS)]
    snapshots = []  # the states that a kill can leave

    def record_snapshot(source, destination):
        if directory in (source.parent, destination.parent):
            snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots))))

    with monkeypatch.context() as patch:
        intercept_renames(patch, record_snapshot)
        result.save(directory / names[0], OUTPUTS, overwrite=True)
    assert len(snapshots) >= 4

    def compare_with_previous_result(snapshot):
        return [
            np.array_equal(read_pixels(snapshot / name), getattr(previous_result, output))
            for name, output in zip(names, OUTPUTS, strict=True)
            if (snapshot / name).exists()
        ]

    for snapshot in snapshots:
        assert len(set(compare_with_previous_result(snapshot))) <= 1
        with pytest.raises(gmm.InputError, match="already exists"):
            result.save(snapshot / names[0], OUTPUTS)
        assert compare_with_previous_result(snapshot) == [True, True]
        result.save(snapshot / names[0], OUTPUTS, overwrite=True)
        assert compare_with_previous_result(snapshot) == [False, False]
        assert sorted(path.name for path in snapshot.iterdir()) == sorted(names)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_failed_rename_restores_previous_files(
    tmp_path, monkeypatch, result, previous_result, suffix
):
    path, _ = previous_result.save(tmp_path / f"a{suffix}", OUTPUTS)
    expected_files = read_tree(tmp_path)
    failing_sources = []

    def fail_labels_rename(source, destination):
        if destination == path:
            failing_sources.append(source)
            if source == failing_sources[0]:
                raise OSError(errno.EIO, "Input/output error")

    intercept_renames(monkeypatch, fail_labels_rename)
    with pytest.raises(gmm.InputError, match="Input/output error"):
        result.save(path, OUTPUTS, overwrite=True)
    assert read_tree(tmp_path) == expected_files


DOCUMENT_WRITERS = {
    "model": lambda result, path: result.model.save(path),
    "settings": lambda result, path: gmm.save_settings(result.settings, path),
    "csv": lambda result, path: gmm.write_csv(path, result.class_table()),
}
WRITERS = {
    "a.json": DOCUMENT_WRITERS["model"],
    "a.csv": DOCUMENT_WRITERS["csv"],
    "a.tif": lambda result, path: result.save(path, overwrite=True),
    "a.zarr": lambda result, path: result.save(path, overwrite=True),
}


@pytest.mark.parametrize("name", WRITERS)
def test_transient_permission_error_is_retried(tmp_path, monkeypatch, result, name):
    attempts = []

    def deny_first_two_attempts(source, destination):
        if tmp_path / name in (source, destination):
            attempts.append(source)
            if attempts.count(source) <= 2:
                raise PermissionError(errno.EACCES, "In use by another process")

    intercept_renames(monkeypatch, deny_first_two_attempts)
    for _ in range(2):
        attempts.clear()
        WRITERS[name](result, tmp_path / name)
    assert list(tmp_path.iterdir()) == [tmp_path / name]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_staging_path_length_is_bounded(tmp_path, monkeypatch, result, suffix):
    lengths = []
    intercept_renames(monkeypatch, lambda *paths: lengths.extend(map(len, map(str, paths))))
    path = tmp_path / f"{'n' * 47}{suffix}"
    for _ in range(2):
        result.save(path, ["labels", "memberships"], overwrite=True)
    assert max(lengths) <= len(str(path)) + 25


def test_maximum_length_file_name_is_saved(tmp_path, result):
    assert result.save(tmp_path / f"{'n' * 251}.tif")[0].exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
def test_full_disk_raises_resource_error_in_every_format(tmp_path):
    script = """
import resource, numpy as np, napari_gmm as gmm
from napari_gmm.io import save_array
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
for dtype in ("float32", "uint16"):
    data = (np.random.default_rng(0).random((2, 300, 300)) * 60_000).astype(dtype)
    for name in ("a.ome.tif", "a.tif", "a.nii", "a.nii.gz", "a.zarr"):
        try:
            save_array(data, name, "ZYX", output="image")
        except gmm.ResourceError as error:
            print(error)
"""
    command = [sys.executable, "-B", "-c", script]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout.count("enough free space") == 10, process.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "wrap", [da.from_array, xr.DataArray, lambda data: xr.DataArray(da.from_array(data, 16))]
)
def test_save_array_accepts_dask_and_xarray(tmp_path, wrap):
    path = save_array(wrap(render_block()), tmp_path / "a.tif", "YX")
    np.testing.assert_array_equal(read_pixels(path), render_block())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_excess_axes_are_rejected_before_reading_pixels(tmp_path, suffix):
    data = da.zeros((2,) * 9, np.uint8).map_blocks(lambda _: 1 / 0, meta=np.empty((0,) * 9, "u1"))
    with pytest.raises(gmm.InputError, match=r"ax[ei]s"):
        save_array(data, tmp_path / f"a{suffix}", "IIIIIIZYX")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", DOCUMENT_WRITERS)
def test_document_replaces_only_file_of_same_kind(tmp_path, result, kind):
    write = DOCUMENT_WRITERS[kind]
    write_tiff(tmp_path / "image.tif")
    write_tiff(tmp_path / "image.csv")
    write_nifti(tmp_path / "image.nii.gz", render_block((2, 40, 48)))
    (store,) = result.save(tmp_path / "labels.zarr")
    (tmp_path / "script.py").write_text("a, b = 1, 2")
    (tmp_path / "other.json").write_text('{"method": "otsu"}')
    for other_kind in DOCUMENT_WRITERS.keys() - {kind}:
        DOCUMENT_WRITERS[other_kind](result, tmp_path / other_kind)
    expected_files = read_tree(tmp_path)
    for path in [*tmp_path.iterdir(), store / "zarr.json"]:
        with pytest.raises(gmm.InputError, match="is not replaced"):
            write(result, path)
    assert read_tree(tmp_path) == expected_files
    (tmp_path / "same_kind").touch()
    for _ in range(2):
        write(result, tmp_path / "same_kind")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_edited_document_of_same_kind_is_replaced(tmp_path, result, encoding):
    (tmp_path / "a.json").write_text(' {"method": "threshold"}', encoding)
    gmm.save_settings(result.settings, tmp_path / "a.json")
    assert gmm.load_settings(tmp_path / "a.json") == result.settings
    (tmp_path / "a.CSV").write_text("name;area\n", encoding)
    gmm.write_csv(tmp_path / "a.CSV", {"count": [1]})
    assert (tmp_path / "a.CSV").read_text("utf-8-sig") == "count\n1\n"


@pytest.mark.parametrize("load", [gmm.load_model, gmm.load_settings])
@pytest.mark.parametrize("head", [b"II*\0", b"{", b'{"format": "napari-gmm model", '])
def test_oversized_document_is_rejected_without_full_read(tmp_path, load, head):
    (tmp_path / "a.json").write_bytes(head)
    os.truncate(tmp_path / "a.json", 1_900_000_000)
    start_time = time.process_time()
    with pytest.raises(gmm.InputError, match=r"too large|not valid JSON"):
        load(tmp_path / "a.json")
    assert time.process_time() - start_time < 0.5
    (tmp_path / "a.json").unlink()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/zero and /dev/fd")
def test_unbounded_device_is_rejected_and_pipe_is_read():
    with pytest.raises(gmm.InputError, match="model file"):
        gmm.load_model("/dev/zero")
    reader, writer = os.pipe()
    os.write(writer, b'{"method": "threshold"}')
    os.close(writer)
    assert gmm.load_settings(f"/dev/fd/{reader}") == gmm.ThresholdSettings()
    os.close(reader)


@pytest.mark.parametrize("suffix", [".tif", ".TIFF", ".nii", *SUFFIXES])
def test_every_output_overwrites_previous_save(tmp_path, suffix):
    result = gmm.local_gmm(render_block((2, 3, 40, 48)), axes="TZYX")
    for _ in range(2):
        paths = result.save(tmp_path / f"a{suffix}", result.outputs, overwrite=True)
    assert sorted(tmp_path.iterdir()) == sorted(paths)


@pytest.mark.parametrize("inputs", ["~/input.tif", Path("~/input.tif"), ["~/input.tif"]])
def test_inputs_protects_single_path_and_expands_home_directory(tmp_path, monkeypatch, inputs):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    path = write_tiff(tmp_path / "input.tif")
    with pytest.raises(gmm.InputError, match="would replace or change the input"):
        save_array(render_block(), path, "YX", replace_confirmed=True, inputs=inputs)
    assert save_array(render_block(), tmp_path / "other.tif", "YX", inputs=inputs).exists()


def test_failed_directory_replacement_restores_destination(tmp_path, monkeypatch):
    staged_path = save_array(render_block(), tmp_path / "staging" / "a.zarr", "YX")
    destination = save_array(render_block(shift=5), tmp_path / "a.zarr", "YX")
    expected_files = read_tree(destination)

    def fail_staged_rename(source, _):
        if source == staged_path:
            raise OSError(errno.EIO, "Input/output error")

    intercept_renames(monkeypatch, fail_staged_rename)
    with pytest.raises(OSError, match="Input/output error"):
        replace_atomically(staged_path, destination)
    assert read_tree(destination) == expected_files
