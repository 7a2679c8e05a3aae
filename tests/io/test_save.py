"""Saving results and arrays: formats, tiling, resuming and replacement."""

import errno

import dask.array as da
import nibabel
import numpy as np
import pytest
import tifffile
import yaozarrs
import zarr
from file_helpers import AFFINE, OME_PIXEL_SIZES, list_visible_names, write_nifti
from hypothesis import given
from hypothesis import strategies as st
from phantoms import render_block

import napari_gmm as gmm
from napari_gmm._execution import block_grid
from napari_gmm.io import _array_spec, _staged_output, _tiff_writer, _zarr_writer, save_array

SUFFIXES = [".ome.tif", ".nii.gz", ".ome.zarr"]
CALIBRATION = gmm.Calibration(
    spacing={"T": 5, "Z": 2, "Y": 0.5, "X": 0.25}, origin={"Y": 7}, unit="um", time_unit="s"
)
MOVIE = render_block((6, 40, 48))


@pytest.fixture
def disk_staging(monkeypatch):
    """Stage every output on disk, as if it were too large for memory."""
    monkeypatch.setattr(_staged_output, "MAX_IN_MEMORY_BYTES", 0)


def transpose_pixels(image, axes):
    """Return the pixels of `image` in the order of `axes`, without axes of length 1."""
    file_axes = [axis for axis, size in zip(image.axes, image.data.shape, strict=True) if size > 1]
    return np.asarray(image.data).squeeze().transpose([file_axes.index(axis) for axis in axes])


def test_ome_tiff_pixels_and_calibration_are_readable_by_tifffile(tmp_path):
    result = gmm.local_gmm(render_block((2, 5, 40, 48)), axes="TZYX")
    paths = result.save(tmp_path / "a_labels.ome.tif", ["labels", "bias"], calibration=CALIBRATION)
    assert [path.name for path in paths] == ["a_labels.ome.tif", "a_bias.ome.tif"]
    assert sorted(tmp_path.iterdir()) == sorted(paths)
    np.testing.assert_array_equal(tifffile.imread(paths[1]), result.bias)
    with tifffile.TiffFile(paths[0]) as file:
        np.testing.assert_array_equal(file.asarray(), result.labels, strict=True)
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
        assert file.series[0].axes == "TZYX"
        assert file.pages[0].get_resolution("micrometer") == pytest.approx((4, 2))
    assert pixels.items() >= (OME_PIXEL_SIZES | {"PhysicalSizeZ": 2, "TimeIncrement": 5}).items()
    assert pixels["PhysicalSizeXUnit"] == "µm"


@pytest.mark.parametrize("axes", ["XYZT", "ZYXT", "XYIT"])
def test_nifti_output_preserves_axis_order_and_affine(tmp_path, axes):
    source = write_nifti(tmp_path / "in.nii", render_block((2, 5, 40, 48)))
    result = gmm.local_gmm(gmm.read(source, axes))
    labels, memberships = map(
        nibabel.load, result.save(tmp_path / "a.nii", ["labels", "memberships"])
    )
    np.testing.assert_array_equal(labels.dataobj, result.labels, strict=True)
    np.testing.assert_array_equal(memberships.dataobj, np.moveaxis(result.memberships, 0, -1))
    np.testing.assert_allclose(labels.affine, AFFINE, atol=1e-6)
    assert labels.header.get_xyzt_units() == ("mm", "sec")


def test_affine_is_preserved_through_tiff_round_trip(tmp_path):
    source = write_nifti(tmp_path / "in.nii", render_block((5, 40, 48)))
    gmm.threshold(gmm.read(source)).save(tmp_path / "a.tif")
    labels = gmm.read(tmp_path / "a.tif")
    save_array(labels.data, tmp_path / "b.nii", labels.axes, calibration=labels.calibration)
    np.testing.assert_allclose(nibabel.load(tmp_path / "b.nii").affine, AFFINE, atol=1e-6)


def test_ome_zarr_stores_calibration_pyramid_and_model(tmp_path, monkeypatch):
    monkeypatch.setattr(_zarr_writer, "MAX_COARSEST_LEVEL_LENGTH", 16)
    monkeypatch.setattr(_zarr_writer, "MAX_CHUNK_LENGTH", 8)
    result = gmm.local_gmm(da.from_array(MOVIE), axes="TYX")
    (path,) = result.save(tmp_path / "a.ome.zarr", calibration=CALIBRATION)
    yaozarrs.validate_zarr_store(path)
    group = zarr.open_group(path, mode="r")
    labels = result.labels.compute()
    (multiscale,) = group.attrs["ome"]["multiscales"]
    assert [axis["unit"] for axis in multiscale["axes"]] == ["second", "micrometer", "micrometer"]
    assert len(multiscale["datasets"]) == 3
    for step, level in zip((1, 2, 4), multiscale["datasets"], strict=True):
        np.testing.assert_array_equal(group[level["path"]], labels[:, ::step, ::step])
        scale, translation = level["coordinateTransformations"]
        assert scale["scale"] == [5, step / 2, step / 4]
        assert translation["translation"] == [0, 7, 0]
    reapplied = gmm.load_model(path / "model.json").apply(MOVIE, axes="TYX")
    np.testing.assert_array_equal(reapplied.labels, labels)


@given(
    st.lists(st.sampled_from("TICZ"), unique=True, max_size=3).flatmap(
        lambda outer_axes: st.permutations([*outer_axes, "Y", "X"])
    ),
    st.sampled_from(SUFFIXES),
)
def test_save_array_round_trips_any_axis_order(tmp_path_factory, axes, suffix):
    shape = range(2, 2 + len(axes))
    data = np.arange(np.prod(shape), dtype=np.int64).reshape(shape)
    path = tmp_path_factory.mktemp("axes") / f"a{suffix}"
    if suffix == ".ome.zarr" and {"I", "C"} <= set(axes):
        with pytest.raises(gmm.InputError, match="one axis of channels"):
            save_array(data, path, "".join(axes))
        return
    image = gmm.read(save_array(data, path, "".join(axes), calibration=CALIBRATION))
    np.testing.assert_array_equal(transpose_pixels(image, axes), data)
    assert image.output == "labels"
    assert (image.calibration.spacing["X"], image.calibration.origin["Y"]) == (0.25, 7)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("strip_bytes", [100, 2**20])
def test_tiled_save_matches_untiled_result(
    tmp_path, monkeypatch, disk_staging, suffix, strip_bytes
):
    volume = render_block((20, 40, 48))
    untiled = gmm.local_gmm(volume, axes="ZYX")
    expected = {"labels": untiled.labels, "memberships": untiled.memberships}
    monkeypatch.setattr(block_grid, "MAX_BLOCK_VALUES", 2**15)
    for module in (_array_spec, _zarr_writer):
        monkeypatch.setattr(module, "MAX_STRIP_BYTES", strip_bytes)
    for module in (_array_spec, _tiff_writer):
        monkeypatch.setattr(module, "STRIP_ROW_COUNT", 16)
    result = gmm.local_gmm(da.from_array(volume, 13), axes="ZYX")
    assert len(result.blocks) > 2
    paths = result.save(tmp_path / f"a{suffix}", expected)
    for path, values in zip(paths, expected.values(), strict=True):
        saved = transpose_pixels(gmm.read(path), "CZYX"[-values.ndim :])
        np.testing.assert_allclose(saved, values, atol=1e-5)


def test_saving_multiple_outputs_reads_input_once(tmp_path):
    read_blocks = []

    def record_read(block):
        read_blocks.append(block)
        return block

    movie = da.from_array(MOVIE, (1, -1, -1)).map_blocks(record_read, meta=MOVIE[:0])
    outputs = ["labels", "bias", "corrected", "memberships"]
    gmm.local_gmm(movie, axes="TYX").save(tmp_path / "a.zarr", outputs)
    assert len(read_blocks) == len(MOVIE)


def interrupt_save(result, path, block_count):
    def raise_interrupt(done_count, total_count):
        if done_count == block_count:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        result.save(path, progress=raise_interrupt)


@pytest.fixture
def written_frames(monkeypatch):
    """The index of each frame that is written to a staged array."""
    frames = []
    write_region = _staged_output._write_region

    def record_write(staged_array, axis_order, region, values):
        frames.append(region[0].start)
        write_region(staged_array, axis_order, region, values)

    monkeypatch.setattr(_staged_output, "_write_region", record_write)
    return frames


def threshold_lazily(movie, **settings):
    # All arrays get the same dask name, as when a store is rewritten at the same path.
    return gmm.threshold(da.from_array(movie, (1, -1, -1), name="movie"), axes="TYX", **settings)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_interrupted_save_publishes_nothing_and_resumes(
    tmp_path, disk_staging, written_frames, suffix
):
    path = tmp_path / f"a{suffix}"
    # One thread, so that no block is in flight at the interruption.
    interrupt_save(threshold_lazily(MOVIE, threads=1), path, block_count=4)
    assert list_visible_names(tmp_path) == []
    threshold_lazily(MOVIE, threads=1).save(path)
    assert written_frames == [0, 1, 2, 3, 4, 5]
    assert list(tmp_path.iterdir()) == [path]
    np.testing.assert_array_equal(
        transpose_pixels(gmm.read(path), "TYX"), threshold_lazily(MOVIE).labels
    )


@pytest.mark.parametrize(
    ("movie", "settings"),
    [
        (MOVIE, {"background": "bright"}),
        (MOVIE, {"mask": np.indices((40, 48))[1] > 15}),
        (MOVIE[:, ::-1], {}),
        (np.full_like(MOVIE, 7), {}),
    ],
    ids=["settings", "mask", "pixels", "blank"],
)
def test_resume_discards_blocks_of_changed_input_or_settings(tmp_path, movie, settings):
    interrupt_save(threshold_lazily(MOVIE), tmp_path / "a.zarr", block_count=4)
    threshold_lazily(movie, **settings).save(tmp_path / "a.zarr")
    expected = gmm.threshold(movie, axes="TYX", **settings).labels
    np.testing.assert_array_equal(gmm.read(tmp_path / "a.zarr").data, expected)


def test_resume_recomputes_blocks_overwritten_by_another_save(tmp_path):
    interrupt_save(threshold_lazily(MOVIE), tmp_path / "a.zarr", block_count=4)
    interrupt_save(gmm.threshold(MOVIE[:, ::-1], axes="TYX"), tmp_path / "a.zarr", block_count=2)
    threshold_lazily(MOVIE).save(tmp_path / "a.zarr")
    np.testing.assert_array_equal(
        gmm.read(tmp_path / "a.zarr").data, threshold_lazily(MOVIE).labels
    )


def test_concurrent_save_to_same_path_is_rejected(tmp_path):
    def start_concurrent_save(done_count, total_count):
        with pytest.raises(gmm.InputError, match="Another run"):
            threshold_lazily(MOVIE[:, ::-1]).save(tmp_path / "a.zarr")

    threshold_lazily(MOVIE).save(tmp_path / "a.zarr", progress=start_concurrent_save)
    np.testing.assert_array_equal(
        gmm.read(tmp_path / "a.zarr").data, threshold_lazily(MOVIE).labels
    )


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_existing_file_is_replaced_only_with_overwrite(tmp_path, suffix):
    path = save_array(np.ones((4, 5), np.uint8), tmp_path / f"a{suffix}", "YX")
    result = gmm.threshold(MOVIE[0])
    with pytest.raises(gmm.InputError, match="already exists"):
        result.save(path)
    assert gmm.read(path).data.size == 20
    result.save(path, overwrite=True)
    np.testing.assert_array_equal(transpose_pixels(gmm.read(path), "YX"), result.labels)


def test_full_disk_raises_resource_error_and_preserves_existing_file(tmp_path, monkeypatch):
    path = save_array(np.ones((4, 5), np.uint8), tmp_path / "a.tif", "YX")

    def raise_disk_full(path, *_):
        path.write_bytes(b"II*")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(_tiff_writer, "write_file", raise_disk_full)
    with pytest.raises(gmm.ResourceError, match="No space left"):
        gmm.threshold(MOVIE[0]).save(path, overwrite=True)
    assert list(tmp_path.iterdir()) == [path]
    assert gmm.read(path).data.size == 20


@pytest.mark.parametrize(
    "wrap", [lambda array: array, da.from_zarr, lambda array: da.from_zarr(array)[2:] + 1]
)
def test_input_store_is_not_overwritten(tmp_path, wrap):
    input_array = zarr.open_group(tmp_path / "in.zarr").create_array("0", data=MOVIE)
    with pytest.raises(gmm.InputError, match="the input"):
        gmm.threshold(wrap(input_array), axes="TYX").save(tmp_path / "in.zarr", overwrite=True)


def test_non_zarr_directory_and_unknown_suffix_are_rejected(tmp_path):
    (tmp_path / "a.zarr").mkdir()
    (tmp_path / "a.zarr" / "notes.txt").write_text("user data")
    result = gmm.threshold(MOVIE[0])
    with pytest.raises(gmm.InputError, match="folder with other files"):
        result.save(tmp_path / "a.zarr", overwrite=True)
    with pytest.raises(gmm.InputError, match="which format"):
        result.save(tmp_path / "a.png")
