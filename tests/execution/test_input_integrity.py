"""Inputs that are modified or removed during a run, or are inconsistent with their metadata."""

import shutil

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from phantoms import compute_dice, make_disc, render_float

import napari_gmm as gmm

TRUTH = make_disc((72, 90), 20)
IMAGE = render_float(TRUTH, 1000, 2000, 50).astype(np.uint16)
MOVIE = np.stack([IMAGE, IMAGE[::-1], IMAGE[:, ::-1]])


@given(
    st.tuples(*(st.integers(0, size - 1) for size in MOVIE.shape)),
    st.sampled_from(["C", "F"]),
    st.booleans(),
)
def test_modified_pixel_raises_input_error(index, order, is_deferred):
    movie = np.array(MOVIE, order=order)
    create_result = gmm.prepare if is_deferred else gmm.segment
    result = create_result(movie, gmm.ThresholdSettings(axes="TYX"))
    movie[index] += 1
    with pytest.raises(gmm.InputError, match="changed since"):
        result.objects()


def test_modified_preview_halo_raises_input_error(tiles):
    tiles(1024)
    image = IMAGE.copy()
    result = gmm.local_gmm(image)
    image[32, 32] = 0
    with pytest.raises(gmm.InputError, match="changed since"):
        result.preview(0, np.s_[10:32, 10:32])


def test_image_modified_during_run_raises_input_error(method):
    movie = MOVIE.copy()
    with pytest.raises(gmm.InputError, match="changed since"):
        method(movie, axes="TYX", threads=1, progress=lambda *_: movie.fill(0))


def test_modified_flat_field_raises_input_error():
    flat_field = np.ones(IMAGE.shape)
    result = gmm.local_gmm(IMAGE, flat_field=flat_field)
    flat_field[5, 6] = 2
    with pytest.raises(gmm.InputError, match="flat field has been changed"):
        _ = result.corrected


@pytest.mark.parametrize("kind", ["memmap", "zarr"])
def test_lazy_image_rewritten_between_passes_raises_input_error(tmp_path, kind):
    if kind == "zarr":
        image = zarr.create_array(tmp_path / "image.zarr", shape=IMAGE.shape, dtype=IMAGE.dtype)
    else:
        image = np.memmap(tmp_path / "image.raw", IMAGE.dtype, "w+", shape=IMAGE.shape)
    image[:] = IMAGE
    result = gmm.threshold(image)
    assert result.frames[0].status == "ok"
    image[:10] = 0
    with pytest.raises(gmm.InputError, match="changed since"):
        result.objects()


OPENERS = {
    "zarr": lambda path: zarr.open_array(path / "image"),
    "dask": lambda path: da.from_zarr(path / "image")[:, 1:],
    "xarray": lambda path: xr.open_zarr(path, consolidated=False)["image"],
    "xarray without dask": lambda path: xr.open_zarr(path, chunks=None, consolidated=False).image,
}


@pytest.mark.parametrize("opener", OPENERS)
def test_moved_zarr_store_raises_input_error(tmp_path, opener):
    path = tmp_path / "movie.zarr"
    xr.Dataset({"image": (("t", "y", "x"), MOVIE)}).to_zarr(path, consolidated=False)
    result = gmm.threshold(OPENERS[opener](path), axes="TYX")
    shutil.move(path, tmp_path / "renamed.zarr")
    with pytest.raises(gmm.InputError, match="moved, removed or replaced"):
        result.labels.compute()


def test_dask_chunk_dtype_mismatch_raises_input_error(method):
    image = da.from_array(IMAGE, 40).map_blocks(lambda block: block / 4096, dtype=np.uint16)
    with pytest.raises(gmm.InputError, match=r"declares dtype uint16.*float64"):
        method(image).labels.compute()


def test_single_pixel_zarr_chunks_raise_input_error():
    image = zarr.create_array({}, shape=(512, 512), chunks=(1, 1), dtype="uint8")
    with pytest.raises(gmm.InputError, match="262,144 chunks"):
        gmm.threshold(image)


def test_rectilinear_zarr_chunks_match_in_memory_labels(method):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        chunks = [[10, 40, 22], [60, 30]]
        image = zarr.create_array({}, shape=IMAGE.shape, chunks=chunks, dtype=IMAGE.dtype)
        image[:] = IMAGE
        np.testing.assert_array_equal(method(image).labels, method(IMAGE).labels)


@pytest.mark.parametrize("pixel_count", [1024, 10**6])
def test_lazy_output_shape_matches_computed_shape(tiles, pixel_count):
    tiles(pixel_count)
    result = gmm.local_gmm(da.from_array(MOVIE[:, :30], 40), axes="TYX")
    assert result.labels.shape == result.labels.compute().shape == (3, 30, 90)
    assert result.memberships.shape == (2, 3, 30, 90)


def test_dask_labels_edited_by_assignment_are_measured():
    result = gmm.threshold(da.from_array(IMAGE, 40))
    result.labels[:3, :3] = 1
    assert len(result.objects()) == 2


def make_calibrated_xarray(values, unit="um", **spacing):
    coordinates = {
        name: (name, step * np.arange(size), {"units": unit})
        for (name, step), size in zip(spacing.items(), values.shape, strict=True)
    }
    return xr.DataArray(values, coordinates, list(spacing))


def test_xarray_coordinates_set_spacing():
    volume = np.stack([IMAGE] * 3)
    result = gmm.threshold(make_calibrated_xarray(volume, z=2, y=-0.5, x=0.5))
    assert result.settings.spacing == (2, 0.5, 0.5)
    table = result.class_table()
    np.testing.assert_allclose(table["volume_um3"], 0.5 * table["pixels"])


def test_nonuniform_xarray_coordinates_require_spacing():
    image = xr.DataArray(IMAGE, {"y": np.arange(72) ** 1.5, "x": np.arange(90)}, ("y", "x"))
    with pytest.raises(gmm.InputError, match="not evenly spaced"):
        gmm.threshold(image)
    assert gmm.threshold(image, spacing=0.5).settings.spacing == (0.5, 0.5)


def test_xarray_mask_is_aligned_by_coordinates():
    image = make_calibrated_xarray(IMAGE, y=0.5, x=0.5)
    mask_values = np.indices(IMAGE.shape)[0] < 40
    mask = make_calibrated_xarray(mask_values, "nm", y=500, x=500)
    expected = gmm.threshold(IMAGE, mask=mask_values).labels
    np.testing.assert_array_equal(gmm.threshold(image, mask=mask[::-1].T).labels, expected)
    with pytest.raises(gmm.InputError, match="coordinates of mask"):
        gmm.threshold(image, mask=mask.assign_coords(y=mask.y + 5000))


@pytest.mark.parametrize("fill", [0, 255])
def test_blank_transparent_margin_is_excluded(run, fill):
    gray = render_float(TRUTH, 60, 120, 5).astype(np.uint8)
    image = np.dstack([gray, gray, gray, np.full_like(gray, 255)])
    image[:, :15] = (fill, fill, fill, 0)
    result = run(image, axes="YXS")
    assert compute_dice(np.asarray(result.labels), TRUTH) > 0.97
    assert result.frames[0].excluded == 15 * len(image)


def test_setting_keywords_are_case_insensitive():
    settings = gmm.local_gmm(IMAGE, background="Dark", shading="AUTO", time="Shared").settings
    assert (settings.background, settings.shading, settings.time) == ("dark", None, "shared")
