"""Reading each format: axes, calibration, lazy indexing and corrupt files."""

import json
import pickle
import struct

import imagecodecs
import nibabel
import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr
from file_helpers import AFFINE, OME_PIXEL_SIZES, write_nifti
from hypothesis import given
from hypothesis import strategies as st
from phantoms import render_block

import napari_gmm as gmm
from napari_gmm.io import _lazy_arrays, _tiff_pixels

STACK = render_block((2, 5, 40, 48))
RGB_PIXELS = np.random.default_rng(0).integers(0, 256, (40, 48, 3), np.uint8)
TIFF_OPTIONS = {
    "plain": {},
    "big endian": {"byteorder": ">"},
    "bigtiff": {"bigtiff": True},
    "lzw strips": {"compression": "lzw", "rowsperstrip": 7, "predictor": True},
    "zstd tiles": {"compression": "zstd", "tile": (16, 16), "byteorder": ">"},
}


@pytest.mark.parametrize("options", TIFF_OPTIONS.values(), ids=TIFF_OPTIONS)
def test_ome_tiff_has_lazy_pixels_and_calibration(tmp_path, options, monkeypatch):
    monkeypatch.setattr(_tiff_pixels, "MAX_WHOLE_PAGE_BYTES", 0)
    metadata = OME_PIXEL_SIZES | {"axes": "TZYX", "PhysicalSizeZ": 1500, "PhysicalSizeZUnit": "nm"}
    metadata |= {"TimeIncrement": 3, "TimeIncrementUnit": "min"}
    tifffile.imwrite(tmp_path / "a.ome.tif", STACK, metadata=metadata, **options)
    (image,) = gmm.read_all(tmp_path / "a.ome.tif")
    assert (image.axes, image.spacing) == ("TZYX", (1.5, 0.5, 0.25))
    assert (image.calibration.unit, image.calibration.time_unit) == ("micrometer", "minute")
    assert image.calibration.spacing["T"] == 3
    assert not isinstance(image.data, np.ndarray)
    np.testing.assert_array_equal(image.data[1, 1:4, 9:33, 5:], STACK[1, 1:4, 9:33, 5:])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(image.data)), STACK)


def test_imagej_hyperstack_has_axes_and_spacing(tmp_path):
    metadata = {"axes": "ZCYX", "unit": "\\u00B5m", "spacing": 0.4}
    stack = STACK.swapaxes(0, 1)
    tifffile.imwrite(tmp_path / "a.TIF", stack, imagej=True, resolution=(4, 2), metadata=metadata)
    image = gmm.read(tmp_path / "a.TIF")
    assert (image.axes, image.spacing) == ("ZCYX", (0.4, 0.5, 0.25))
    assert image.calibration.unit == "micrometer"
    np.testing.assert_array_equal(image.data, stack)


@pytest.mark.parametrize("description", [None, "ImageJ=1.53f\nimages=5\nslices=5\nloop=false\n"])
def test_plain_stack_requires_axes(tmp_path, description):
    tifffile.imwrite(tmp_path / "a.tif", STACK[0], description=description, metadata=None)
    with pytest.raises(gmm.InputError, match="--axes TYX or --axes ZYX"):
        gmm.read(tmp_path / "a.tif")
    assert gmm.read(tmp_path / "a.tif", "tyx").axes == "TYX"
    with pytest.raises(gmm.InputError, match=r"do not fit a\.tif"):
        gmm.read(tmp_path / "a.tif", "YX")


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_appended_pages_are_read_as_stack(tmp_path, compression):
    for plane in STACK[0]:
        tifffile.imwrite(tmp_path / "a.tif", plane, append=True, compression=compression)
    np.testing.assert_array_equal(gmm.read(tmp_path / "a.tif", "ZYX").data, STACK[0])


@pytest.mark.parametrize("planar_config", ["contig", "separate"])
def test_rgb_slide_has_pyramid_levels_without_thumbnail(tmp_path, monkeypatch, planar_config):
    monkeypatch.setattr(_tiff_pixels, "MAX_WHOLE_PAGE_BYTES", 0)
    axis_order = (0, 1, 2) if planar_config == "contig" else (2, 0, 1)
    options = {
        "tile": (16, 16),
        "photometric": "rgb",
        "planarconfig": planar_config,
        "compression": "zlib",
    }
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        file.write(RGB_PIXELS.transpose(axis_order), subifds=1, **options)
        file.write(RGB_PIXELS[::2, ::2].transpose(axis_order), subfiletype=1, **options)
        file.write(RGB_PIXELS[::8, ::8], photometric="rgb", metadata={"Name": "Thumbnail"})
    (image,) = gmm.read_all(tmp_path / "a.ome.tif")
    assert image.axes == "".join("YXS"[axis] for axis in axis_order)
    np.testing.assert_array_equal(
        image.data[1:, 1:, 1:], RGB_PIXELS.transpose(axis_order)[1:, 1:, 1:]
    )
    np.testing.assert_array_equal(image.levels[0], RGB_PIXELS[::2, ::2].transpose(axis_order))


def test_unknown_singleton_axis_becomes_image_axis(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", STACK[0, :1])
    assert gmm.read(tmp_path / "a.tif").axes == "IYX"


def test_renaming_z_to_t_drops_z_spacing(tmp_path):
    metadata = OME_PIXEL_SIZES | {"axes": "ZYX", "PhysicalSizeZ": 2}
    tifffile.imwrite(tmp_path / "a.ome.tif", STACK[0], metadata=metadata)
    assert gmm.read(tmp_path / "a.ome.tif", "TYX").calibration.spacing == {"Y": 0.5, "X": 0.25}


@pytest.mark.parametrize(
    ("resolution", "unit", "spacing"),
    [
        (72, "inch", None),
        (300, "inch", None),
        (28.3465, "centimeter", None),
        (2e4, "centimeter", (0.5, 0.5)),
    ],
)
def test_print_resolution_gives_no_spacing(tmp_path, resolution, unit, spacing):
    tifffile.imwrite(
        tmp_path / "a.tif", render_block(), resolution=(resolution, resolution), resolutionunit=unit
    )
    assert gmm.read(tmp_path / "a.tif").spacing == spacing


def test_multi_position_tiff_gives_one_image_per_position(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        for position in (1, 2):
            file.write(
                render_block((40 * position, 48)),
                metadata=OME_PIXEL_SIZES | {"PhysicalSizeX": position},
            )
    assert [image.spacing for image in gmm.read_all(tmp_path / "a.ome.tif")] == [(0.5, 1), (0.5, 2)]
    assert gmm.read(tmp_path / "a.ome.tif", position=2).data.shape == (80, 48)
    with pytest.raises(gmm.InputError, match="holds 2 image"):
        gmm.read(tmp_path / "a.ome.tif")


def test_palette_tiff_is_rgb_except_in_imagej_files(tmp_path):
    palette = np.random.default_rng(0).integers(0, 2**16, (3, 256), np.uint16)
    indices = RGB_PIXELS[..., 0]
    tifffile.imwrite(tmp_path / "a.tif", indices, colormap=palette)
    tifffile.imwrite(tmp_path / "b.tif", indices, colormap=palette, imagej=True)
    np.testing.assert_array_equal(gmm.read(tmp_path / "a.tif").data, palette.T[indices])
    np.testing.assert_array_equal(gmm.read(tmp_path / "b.tif").data, indices)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "A.NII.GZ"])
def test_nifti_intensity_scaling_is_applied(tmp_path, name):
    file = nibabel.Nifti1Image(STACK.T.astype(np.int16), AFFINE)
    file.header.set_slope_inter(0.5, -100)
    file.header.set_xyzt_units("mm", "msec")
    file.to_filename(tmp_path / name.lower())
    (image,) = gmm.read_all((tmp_path / name.lower()).rename(tmp_path / name))
    assert (image.axes, image.spacing) == ("XYZT", (0.4, 0.5, 2))
    assert (image.calibration.unit, image.calibration.time_unit) == ("millimeter", "millisecond")
    np.testing.assert_allclose(image.calibration.affine, AFFINE, atol=1e-6)
    expected = STACK.T * 0.5 - 100
    np.testing.assert_array_equal(image.data[3:20, 5:9, 1:4], expected[3:20, 5:9, 1:4])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(image.data)), expected)


def write_ome_zarr(path, version):
    group = zarr.open_group(path, mode="w", zarr_format=2 if version == "0.4" else 3)
    group.create_array("s0", data=STACK[0], chunks=(2, 16, 16))
    group.create_array("s1", data=STACK[0, :, ::2, ::2])
    axes = [{"name": "t", "type": "time", "unit": "second"}]
    axes += [{"name": name, "type": "space", "unit": "nanometer"} for name in "yx"]
    transformations = [
        {"type": "scale", "scale": [1, 3, 4]},
        {"type": "translation", "translation": [0, 7, 0]},
    ]
    multiscale = {
        "axes": axes,
        "datasets": [
            {"path": name, "coordinateTransformations": transformations} for name in ("s0", "s1")
        ],
        "coordinateTransformations": [{"type": "scale", "scale": [5, 10, 10]}],
    }
    attributes = {"version": version, "multiscales": [multiscale]}
    group.attrs.update(attributes if version == "0.4" else {"ome": attributes})


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_ome_zarr_has_calibration_and_pyramid_levels(tmp_path, version):
    write_ome_zarr(tmp_path / "a.ome.zarr", version)
    image = gmm.read(tmp_path / "a.ome.zarr")
    assert image.axes == "TYX"
    assert image.calibration == gmm.Calibration(
        spacing={"T": 5, "Y": 30, "X": 40}, origin={"Y": 70}, unit="nm", time_unit="s"
    )
    np.testing.assert_array_equal(image.data, STACK[0])
    assert [level.shape for level in image.levels] == [(5, 20, 24)]


def test_zarr_group_gives_one_position_per_image(tmp_path):
    zarr.open_group(tmp_path / "set.zarr", mode="w")
    for name in "01":
        write_ome_zarr(tmp_path / "set.zarr" / name, "0.5")
    assert [image.position for image in gmm.read_all(tmp_path / "set.zarr")] == [1, 2]


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        (RGB_PIXELS[..., 0], RGB_PIXELS[..., 0]),
        (RGB_PIXELS[..., :2], RGB_PIXELS[..., 0]),
        (RGB_PIXELS, RGB_PIXELS),
        (RGB_PIXELS[..., [0, 1, 2, 0]], RGB_PIXELS),
        (render_block() * 257, render_block() * 257),
        (RGB_PIXELS * np.uint16(251), RGB_PIXELS * np.uint16(251)),
    ],
    ids=["gray", "gray and alpha", "rgb", "rgba", "16-bit gray", "16-bit rgb"],
)
def test_png_gives_gray_or_rgb_at_stored_bit_depth(tmp_path, pixels, expected):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))
    image = gmm.read(tmp_path / "a.png")
    assert image.axes == "YXS"[: expected.ndim]
    np.testing.assert_array_equal(image.data, expected, strict=True)


def test_palette_png_and_cmyk_jpeg_are_read_as_rgb(tmp_path):
    palette_image = PIL.Image.fromarray(RGB_PIXELS).quantize(16)
    palette_image.save(tmp_path / "a.png", transparency=0)
    np.testing.assert_array_equal(gmm.read(tmp_path / "a.png").data, palette_image.convert("RGB"))
    PIL.Image.new("RGB", (48, 40), (200, 30, 90)).convert("CMYK").save(tmp_path / "a.jpg")
    np.testing.assert_allclose(gmm.read(tmp_path / "a.jpg").data[5, 5], (200, 30, 90), atol=3)


def test_rgb_sample_axis_is_not_accepted_as_x(tmp_path):
    PIL.Image.fromarray(RGB_PIXELS).save(tmp_path / "a.png")
    assert gmm.read(tmp_path / "a.png", "YX").axes == "YXS"
    with pytest.raises(gmm.InputError, match="do not fit"):
        gmm.read(tmp_path / "a.png", "TYX")


FILE_WRITERS = {
    "plain.tif": lambda path: tifffile.imwrite(path, STACK[0], metadata=None),
    "lzw.tif": lambda path: tifffile.imwrite(path, STACK[0], metadata=None, compression="lzw"),
    "imagej.tif": lambda path: tifffile.imwrite(path, STACK, imagej=True),
    "a.ome.tif": lambda path: tifffile.imwrite(path, STACK, compression="zlib"),
    "a.nii": lambda path: write_nifti(path, STACK),
    "a.nii.gz": lambda path: write_nifti(path, STACK),
    "a.png": lambda path: PIL.Image.fromarray(RGB_PIXELS).save(path),
    "a.jpg": lambda path: PIL.Image.fromarray(RGB_PIXELS).save(path),
}


@pytest.mark.parametrize("name", FILE_WRITERS)
def test_truncated_file_raises_error_with_file_name(tmp_path, name):
    path = tmp_path / name
    FILE_WRITERS[name](path)
    content = path.read_bytes()
    for length in np.linspace(0, 0.97 * len(content), 25).astype(int):
        path.write_bytes(content[:length])
        with pytest.raises(gmm.InputError, match=f"{name} is damaged or cut short"):
            [np.asarray(image.data) for image in gmm.read_all(path)]


def write_oversized_tiff(path, **options):
    tifffile.imwrite(path, render_block(), metadata=None, **options)
    with tifffile.TiffFile(path, mode="r+") as file:
        for tag in ("ImageWidth", "ImageLength"):
            file.pages[0].tags[tag].overwrite(2_000_000)


def write_oversized_ome_tiff(path):
    tifffile.imwrite(path, render_block(), ome=True)
    description = tifffile.tiffcomment(path).replace('SizeT="1"', 'SizeT="2000000000"')
    tifffile.tiffcomment(path, description.encode())


def write_oversized_imagej_tiff(path):
    description = "ImageJ=1.53f\nimages=2000000000\nframes=2000000000\n"
    tifffile.imwrite(path, render_block(), description=description, metadata=None)


def write_oversized_nifti(path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    with nibabel.openers.Opener(path, "wb") as file:
        header.write_to(file)


def write_oversized_png(path):
    PIL.Image.fromarray(RGB_PIXELS).save(path)
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", 2_000_000, 2_000_000)
    data[29:33] = struct.pack(">I", imagecodecs.zlib_crc32(data[12:29]))
    path.write_bytes(data)


def write_oversized_zarr(path):
    write_ome_zarr(path, "0.5")
    metadata_path = path / "s0" / "zarr.json"
    metadata = json.loads(metadata_path.read_text()) | {"shape": [5, 10**6, 10**6]}
    metadata_path.write_text(json.dumps(metadata))


OVERSIZED_FILE_WRITERS = {
    "raw.tif": write_oversized_tiff,
    "compressed.tif": lambda path: write_oversized_tiff(path, compression="zlib"),
    "tiled.tif": lambda path: write_oversized_tiff(path, compression="zlib", tile=(16, 16)),
    "imagej.tif": write_oversized_imagej_tiff,
    "a.ome.tif": write_oversized_ome_tiff,
    "a.nii": write_oversized_nifti,
    "a.nii.gz": write_oversized_nifti,
    "a.png": write_oversized_png,
    "a.zarr": write_oversized_zarr,
}


@pytest.mark.parametrize("name", OVERSIZED_FILE_WRITERS)
def test_header_with_oversized_shape_is_rejected(tmp_path, name):
    OVERSIZED_FILE_WRITERS[name](tmp_path / name)
    with pytest.raises(gmm.InputError, match="claims"):
        gmm.read_all(tmp_path / name)


def test_missing_or_unsupported_file_raises_error_with_file_name(tmp_path):
    with pytest.raises(gmm.InputError, match=r"gone\.tif does not exist"):
        gmm.read(tmp_path / "gone.tif")
    (tmp_path / "a.vsi").write_bytes(b"")
    with pytest.raises(gmm.InputError, match=r"a\.vsi is not a file of a supported format"):
        gmm.read(tmp_path / "a.vsi")


@given(st.data(), st.permutations(range(4)))
def test_lazy_array_indexing_matches_numpy(data, axis_order):
    expected = STACK.transpose(axis_order)
    key = tuple(
        data.draw(st.slices(size) | st.integers(-size, size - 1)) for size in expected.shape
    )[: data.draw(st.integers(1, 4))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_lazy_arrays, "MAX_STRIDED_READ_PIXELS", 500)
        np.testing.assert_array_equal(
            _lazy_arrays.RearrangedArray(STACK, axis_order)[key], expected[key], strict=True
        )


def test_lazy_array_with_too_many_indices_raises_index_error():
    with pytest.raises(IndexError, match="5 indices"):
        _lazy_arrays.RearrangedArray(STACK, range(4))[0, 0, 0, 0, 0]


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_png_and_jpeg_pixels_are_writeable(tmp_path, name):
    FILE_WRITERS[name](tmp_path / name)
    assert gmm.read(tmp_path / name).data.flags.writeable
