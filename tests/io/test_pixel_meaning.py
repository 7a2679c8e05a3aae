"""Transparency, palettes, orientation and color models of images and masks."""

import pickle

import imagecodecs
import nibabel
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import tifffile
from file_helpers import OME_PIXEL_SIZES, run_command
from phantoms import is_close_to_truth, make_block, render_block

import napari_gmm as gmm

GRAY_PIXELS = render_block(dtype=np.uint8)
RGB_PIXELS = np.random.default_rng(0).integers(0, 256, (40, 48, 3), np.uint8)
MASK = np.zeros((40, 48), bool)
MASK[:, :20] = True
ALPHA = MASK * np.uint8(255)
WHITE = np.full((40, 48), 255, np.uint8)


@pytest.mark.parametrize("shape", [(3, 40, 48), (4, 40, 48), (2, 4, 40, 48)])
@pytest.mark.parametrize("metadata", [{}, None])
@pytest.mark.filterwarnings("ignore:.*stored as RGB:DeprecationWarning")
def test_tifffile_default_planar_rgb_requires_axes(tmp_path, shape, metadata):
    tifffile.imwrite(tmp_path / "a.tif", render_block(shape), metadata=metadata)
    with pytest.raises(gmm.InputError, match="--axes"):
        gmm.read(tmp_path / "a.tif")
    image = gmm.read(tmp_path / "a.tif", "TZYX"[-len(shape) :])
    assert is_close_to_truth(gmm.threshold(image).labels, make_block(shape))


def test_planar_rgb_from_other_software_has_sample_axis(tmp_path):
    options = {"photometric": "rgb", "planarconfig": "separate", "metadata": None}
    tifffile.imwrite(tmp_path / "a.tif", render_block((3, 40, 48)), software="Scanner", **options)
    assert gmm.read(tmp_path / "a.tif").axes == "SYX"


def test_fourth_sample_is_alpha_only_if_declared(tmp_path):
    pixels = np.dstack([RGB_PIXELS, GRAY_PIXELS])
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb", extrasamples=["unspecified"])
    assert gmm.read(tmp_path / "a.tif").axes == "YXC"
    tifffile.imwrite(tmp_path / "b.tif", pixels)
    with pytest.raises(gmm.InputError, match="--axes YXC"):
        gmm.read(tmp_path / "b.tif")


def write_palette_image(path, indices, palette, **options):
    pillow_image = PIL.Image.fromarray(indices.astype(np.uint8))
    pillow_image.putpalette(palette)
    pillow_image.save(path, **options)


def write_samples(path, *samples, **options):
    PIL.Image.fromarray(np.dstack(samples).squeeze()).save(path, **options)


def write_16_bit_png(path, *samples):
    path.write_bytes(imagecodecs.png_encode(np.dstack(samples) * np.uint16(257)))


MASK_WRITERS = {
    "rgba.png": lambda path: write_samples(path, WHITE, WHITE, WHITE, ALPHA),
    "rgba.tif": lambda path: write_samples(path, WHITE, WHITE, WHITE, ALPHA),
    "gray_alpha.png": lambda path: write_samples(path, WHITE, ALPHA),
    "gray_alpha.tif": lambda path: write_samples(path, WHITE, ALPHA),
    "gray_alpha_16.png": lambda path: write_16_bit_png(path, WHITE, ALPHA),
    "black_on_transparent.png": lambda path: write_samples(path, ~WHITE, ALPHA),
    "opaque.png": lambda path: write_samples(path, ALPHA, WHITE),
    "color_key.png": lambda path: write_samples(path, ALPHA | 9, transparency=9),
    "color_key_16.png": lambda path: write_samples(path, ALPHA | np.uint16(9), transparency=9),
    "palette.png": lambda path: write_palette_image(path, MASK, [255, 255, 255, 0, 0, 0]),
    "palette.tif": lambda path: write_palette_image(path, MASK, [68, 1, 84, 250, 230, 30]),
    "palette_key.png": lambda path: write_palette_image(path, ~MASK, [9, 0, 0] * 2, transparency=1),
    "palette_alpha.png": lambda path: write_palette_image(
        path, MASK + 1, [9] * 9, transparency=bytes([255, 0, 128])
    ),
    "white_is_zero.tif": lambda path: tifffile.imwrite(path, ~ALPHA, photometric="miniswhite"),
    "fax.tif": lambda path: tifffile.imwrite(path, ~MASK, metadata=None, software="Fax"),
    "boolean.tif": lambda path: tifffile.imwrite(path, MASK),
    "inverting_lut.tif": lambda path: tifffile.imwrite(
        path, ALPHA, photometric="miniswhite", description="ImageJ=1.54f\n", metadata=None
    ),
}


@pytest.mark.parametrize("name", MASK_WRITERS)
def test_mask_file_is_equivalent_to_boolean_mask(tmp_path, name):
    MASK_WRITERS[name](tmp_path / name)
    expected = gmm.threshold(GRAY_PIXELS, mask=MASK).labels
    result = gmm.threshold(GRAY_PIXELS, mask=gmm.read(tmp_path / name))
    np.testing.assert_array_equal(result.labels, expected)
    tifffile.imwrite(tmp_path / "a.tif", GRAY_PIXELS)
    options = ("--mask", tmp_path / name, "-o", tmp_path / "out")
    assert run_command("threshold", tmp_path / "a.tif", *options) == 0
    np.testing.assert_array_equal(gmm.read(tmp_path / "out" / "a_labels.tif").data, expected)


def test_black_scribbles_on_transparent_layer_form_class(tmp_path):
    scribbles = np.zeros((40, 48), np.uint8)
    scribbles[30:34, 5:40] = 1
    scribbles[8:12, 10:25] = 2
    alpha = (scribbles > 0) * np.uint8(255)
    write_samples(tmp_path / "a.png", (scribbles == 2) * np.uint8(255), alpha)
    result = gmm.local_gmm(GRAY_PIXELS, scribbles=gmm.read(tmp_path / "a.png"))
    assert is_close_to_truth(result.labels, gmm.local_gmm(GRAY_PIXELS, scribbles=scribbles).labels)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("sample_count", [1, 3])
def test_transparent_margin_is_excluded(tmp_path, name, sample_count):
    write_samples(tmp_path / name, *[GRAY_PIXELS | ~ALPHA] * sample_count, ALPHA)
    assert is_close_to_truth(gmm.threshold(gmm.read(tmp_path / name)).labels, make_block() * MASK)


@pytest.mark.parametrize("bit_depth", [8, 12, 16])
def test_white_is_zero_is_inverted(tmp_path, bit_depth):
    pixels = render_block(dtype=np.uint8 if bit_depth == 8 else np.uint16)
    options = {"photometric": "miniswhite", "bitspersample": bit_depth}
    tifffile.imwrite(tmp_path / "a.tif", 2**bit_depth - 1 - pixels, **options)
    np.testing.assert_array_equal(gmm.read(tmp_path / "a.tif").data, pixels, strict=True)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_orientation_is_applied(tmp_path, name, orientation):
    exif = PIL.Image.Exif()
    exif[274] = orientation
    PIL.Image.fromarray(RGB_PIXELS).save(tmp_path / name, exif=exif)
    with PIL.Image.open(tmp_path / name) as pillow_image:
        expected = np.asarray(PIL.ImageOps.exif_transpose(pillow_image))
    (image,) = gmm.read_all(tmp_path / name)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(image.data)), expected)
    np.testing.assert_array_equal(image.data[3:9, 20:, 1], expected[3:9, 20:, 1])
    assert bool(image.notice) == (orientation != 1)


def test_orientation_applies_to_alpha_and_spacing(tmp_path):
    tifffile.imwrite(
        tmp_path / "a.tif",
        np.dstack([GRAY_PIXELS | ~ALPHA, ALPHA]),
        extrasamples=["unassalpha"],
        resolution=(40000, 20000),
        resolutionunit="centimeter",
        extratags=[(274, "H", 1, 6, True)],
    )
    image = gmm.read(tmp_path / "a.tif")
    assert image.spacing == (0.25, 0.5)
    assert is_close_to_truth(gmm.threshold(image).labels, np.rot90(make_block() * MASK, -1))


@pytest.mark.parametrize("mode", ["CMYK", "YCbCr", "LAB"])
def test_cmyk_ycbcr_and_lab_are_converted_to_rgb(tmp_path, mode):
    PIL.Image.new("RGB", (48, 40), (200, 130, 90)).convert(mode).save(tmp_path / "a.tif")
    image = gmm.read(tmp_path / "a.tif")
    assert image.axes == "YXS"
    np.testing.assert_allclose(image.data[5, 5], (200, 130, 90), atol=5)


@pytest.mark.parametrize("role", ["mask", "scribbles", "flat_field"])
@pytest.mark.parametrize(
    ("voxel_size", "shift", "is_rejected"), [(1.0001, 0.001, False), (1, 30, True), (2, 0, True)]
)
def test_auxiliary_volume_on_different_grid_is_rejected(
    tmp_path, role, voxel_size, shift, is_rejected
):
    def read_volume(name, pixels, voxel_size, shift):
        affine = nibabel.affines.from_matvec(np.eye(3) * voxel_size, [5 + shift, 0, 0])
        volume = nibabel.Nifti1Image(pixels.T, affine)
        volume.header.set_xyzt_units("mm")
        volume.to_filename(tmp_path / name)
        return gmm.read(tmp_path / name)

    image = read_volume("a.nii", render_block((5, 40, 48)), 1, 0)
    auxiliary = {role: read_volume("b.nii", make_block((5, 40, 48)) + 1, voxel_size, shift)}
    if is_rejected and not (role == "flat_field" and shift):
        with pytest.raises(gmm.InputError, match="not on the grid"):
            gmm.local_gmm(image, **auxiliary)
    else:
        gmm.local_gmm(image, **auxiliary)


def test_mask_without_origin_matches_any_stage_position(tmp_path):
    metadata = OME_PIXEL_SIZES | {"Plane": {"PositionX": [900], "PositionY": [-40]}}
    tifffile.imwrite(tmp_path / "a.ome.tif", GRAY_PIXELS, metadata=metadata)
    tifffile.imwrite(tmp_path / "b.ome.tif", ALPHA, metadata=OME_PIXEL_SIZES)
    result = gmm.threshold(gmm.read(tmp_path / "a.ome.tif"), mask=gmm.read(tmp_path / "b.ome.tif"))
    assert is_close_to_truth(result.labels, make_block() * MASK)
