"""Flat-field estimation, and the dark field in Python, models and the command line."""

from threading import Event

import numpy as np
import pytest
import tifffile
from file_helpers import read_summary, run_command
from phantoms import compute_dice, count_chunk_reads, make_blobs, make_texture
from scipy import ndimage as ndi

import napari_gmm as gmm

SHAPE = (96, 128)


def make_vignette(shape=SHAPE, center=0.2):
    """Return the cosine-fourth falloff of a lens, with mean 1."""
    coordinates = np.ix_(*(np.linspace(-1, 1, size) for size in shape))
    field = (1 + 0.3 * sum((axis - center) ** 2 for axis in coordinates)) ** -2
    return field / field.mean()


def make_truths(shape=SHAPE, frame_count=6):
    return np.array([make_blobs(shape, 3, 0.2, seed) for seed in range(frame_count)])


def render_frames(field, offset=0.0, background=100, objects=500, frame_count=6):
    """Return textured objects under `field`, with frame gains, shot noise and `offset`."""
    rng = np.random.default_rng(0)
    truths = make_truths(field.shape, frame_count)
    texture = 1 + 0.1 * make_texture(truths.shape, (0, *[2] * field.ndim))
    gains = rng.uniform(0.8, 1.2, (frame_count, *[1] * field.ndim))
    photons = rng.poisson(np.where(truths, objects * texture, background) * gains * field)
    return photons + rng.normal(offset, 2, truths.shape)


def compute_rms_error(estimate, expected):
    return np.sqrt(np.mean((estimate / expected - 1) ** 2))


FIELD = make_vignette()
FRAMES = render_frames(FIELD, 200)


@pytest.mark.parametrize(
    ("offset", "background", "objects"),
    [(0, 100, 500), (200, 100, 500), (200, 0, 500), (300, 900, 300), (-50, 100, 500)],
)
def test_field_and_offset_are_recovered(offset, background, objects):
    frames = render_frames(FIELD, offset, background, objects)
    flat_field, dark_field = gmm.estimate_flat_and_dark_field(frames, axes="IYX")
    assert (flat_field.dtype, flat_field.shape) == (np.float32, SHAPE)
    assert flat_field.mean() == pytest.approx(1, abs=1e-5)
    assert compute_rms_error(flat_field, FIELD) < 0.02
    assert dark_field == pytest.approx(offset, abs=0.05 * background + 2)


def test_even_illumination_gives_ones():
    for frames in (render_frames(np.ones(SHAPE), 200), np.zeros((2, *SHAPE))):
        np.testing.assert_allclose(gmm.estimate_flat_field(frames, axes="TYX"), 1, atol=0.02)


def test_blank_frames_use_the_given_dark_field():
    dark_field = np.linspace(100, 200, SHAPE[1]) * np.ones(SHAPE)
    frames = np.random.default_rng(0).poisson(500 * FIELD, (3, *SHAPE)) + dark_field
    flat_field = gmm.estimate_flat_field(frames, axes="IYX", dark_field=dark_field)
    assert compute_rms_error(flat_field, FIELD) < 0.01
    assert gmm.estimate_flat_and_dark_field(frames, axes="IYX")[1] == 0


def test_few_static_objects_determine_no_offset():
    objects = make_blobs(SHAPE, 3, 0.08) * np.linspace(100, 400, SHAPE[1])
    scene = 100 + objects + ndi.gaussian_filter(objects, 8)  # with halos, under even light
    movie = np.random.default_rng(0).normal(scene, 2, (8, *SHAPE))
    flat_field, dark_field = gmm.estimate_flat_and_dark_field(movie, axes="TYX")
    assert dark_field == 0
    assert compute_rms_error(flat_field, 1) < 0.1


def test_volume_has_a_field_along_depth():
    field = make_vignette((10, 48, 56))
    volumes = render_frames(field, 200, frame_count=3)
    assert compute_rms_error(gmm.estimate_flat_field(volumes, axes="IZYX"), field) < 0.03


@pytest.mark.parametrize("axes", ["TCYX", "CTYX"])
def test_each_channel_has_its_own_field_and_offset(axes):
    fields = np.array([FIELD, make_vignette(center=-0.3)])
    channels = [render_frames(fields[index], 100 + 200 * index, frame_count=2) for index in (0, 1)]
    image = np.stack(channels, axes.index("C"))  # as many frames as channels
    flat_field, dark_field = gmm.estimate_flat_and_dark_field(image, axes=axes)
    assert compute_rms_error(flat_field, fields) < 0.03
    np.testing.assert_allclose(dark_field, [[[100]], [[300]]], atol=15)
    result = gmm.threshold(
        image, axes=axes, channel=1, flat_field=flat_field, dark_field=dark_field
    )
    expected = (channels[1] - dark_field[1]) / flat_field[1]
    np.testing.assert_allclose(result.corrected, expected, rtol=0.01)


def test_excluded_pixels_are_ignored():
    frames = FRAMES.copy()
    frames[:, :, :20] = 5000
    frames[2] = np.nan
    mask = np.arange(SHAPE[1]) >= 20
    ratio = (gmm.estimate_flat_field(frames, axes="IYX", mask=mask) / FIELD)[:, mask]
    assert ratio.std() < 0.02 * ratio.mean()


def test_lists_and_tiles_equal_one_stack(tiles):
    frames = FRAMES[:3].repeat(4, 1).repeat(4, 2)
    expected = gmm.estimate_flat_field(frames, axes="IYX")
    tiles(2**15)
    np.testing.assert_array_equal(gmm.estimate_flat_field(list(frames), axes="IYX"), expected)


def test_long_stack_is_subsampled_and_read_once():
    lazy, reads = count_chunk_reads(render_frames(FIELD[::4, ::4], frame_count=300), (1, -1, -1))
    steps = []
    flat_field = gmm.estimate_flat_field(
        lazy, axes="TYX", progress=lambda *step: steps.append(step)
    )
    assert compute_rms_error(flat_field, FIELD[::4, ::4]) < 0.02
    assert (len(reads), set(reads.values()), steps[-1]) == (128, {1}, (129, 129))


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        ([], {}, "images is empty"),
        (FRAMES, {}, "Give axes"),
        ([FRAMES[0], FRAMES[1, :50]], {}, r"shape \(50, 128\)"),
        (np.full(SHAPE, np.nan), {}, "no pixels"),
        (FRAMES[0], {"dark_field": np.nan}, "finite number"),
        (FRAMES[0], {"dark_field": np.zeros((5, 5))}, "dark field has shape"),
    ],
)
def test_invalid_input_is_refused(images, options, message):
    with pytest.raises(gmm.InputError, match=message):
        gmm.estimate_flat_field(images, **options)


def test_estimation_can_be_cancelled():
    cancel = Event()
    with pytest.raises(gmm.Cancelled):
        gmm.estimate_flat_field(FRAMES[0], progress=lambda *_: cancel.set(), cancel=cancel)


@pytest.mark.parametrize("dark_field", [200, np.full(SHAPE, 200, np.uint16)])
def test_dark_field_is_subtracted_before_the_flat_field(run, dark_field):
    image = FRAMES[0].round().astype(np.uint16)
    image[0, 0] = 190  # below the dark field, and unsigned
    result = run(image, flat_field=FIELD, dark_field=dark_field)
    np.testing.assert_allclose(result.corrected, (image - 200.0) / FIELD, rtol=1e-5)
    np.testing.assert_allclose(result.additive_background, 200)
    assert compute_dice(result.labels, make_truths()[0]) > 0.95
    objects = result.objects()
    expected = image[np.asarray(objects.labels) == 1].mean()
    assert objects.table["mean_intensity"][0] == pytest.approx(expected)


@pytest.mark.parametrize(
    "options", [{}, {"dark_field": 150}, {"dark_field": 150, "flat_field": FIELD, "bias": True}]
)
def test_fields_and_corrected_reconstruct_the_image(options):
    image = FRAMES[0] + np.linspace(0, 200, SHAPE[1])
    result = gmm.local_gmm(image, **options)
    reconstructed = result.bias * result.corrected + result.additive_background
    np.testing.assert_allclose(reconstructed, image, rtol=1e-4)


def test_model_requires_its_dark_field():
    result = gmm.threshold(FRAMES[0], flat_field=FIELD, dark_field=200)
    model = gmm.Model.from_json(result.model.to_json())
    reapplied = model.apply(FRAMES[0], flat_field=FIELD, dark_field=200)
    np.testing.assert_array_equal(reapplied.labels, result.labels)
    with pytest.raises(gmm.InputError, match="dark_field=None"):
        model.apply(FRAMES[0], flat_field=FIELD)


def test_commands_estimate_and_apply_the_fields(tmp_path, capsys):
    images = tmp_path / "images"
    images.mkdir()
    frames = FRAMES.astype(np.float32)
    for index, frame in enumerate(frames):
        tifffile.imwrite(images / f"{index}.tif", frame)
    flat_path = images / "flat.tif"
    assert run_command("flat-field", images, "--output", flat_path) == 0
    assert "camera offset is about" in capsys.readouterr().out
    flat_field = tifffile.imread(flat_path)
    np.testing.assert_array_equal(flat_field, gmm.estimate_flat_field(frames, axes="IYX"))
    assert run_command("flat-field", images / "0.tif", "-o", images / "0.tif", "--overwrite") == 1
    np.testing.assert_array_equal(tifffile.imread(images / "0.tif"), frames[0])

    results = tmp_path / "results"
    tifffile.imwrite(tmp_path / "dark.tif", np.full(SHAPE, 190, np.uint16))
    command = ["threshold", images, "-o", results, "--flat-field", flat_path]
    command += ["--outputs", "corrected", "additive_background", "--dark-field"]
    assert run_command(*command, 200) == 0
    assert [row["dark_field"] for row in read_summary(results)] == ["200"] * 6
    corrected = tifffile.imread(results / "0_corrected.tif")
    np.testing.assert_allclose(corrected, (frames[0] - 200) / flat_field, rtol=1e-4)
    assert run_command(*command, 200) == 0
    assert "6 already done" in capsys.readouterr().out
    assert run_command(*command, 190) == 1
    assert run_command(*command, tmp_path / "dark.tif", "--overwrite") == 0
    np.testing.assert_allclose(tifffile.imread(results / "0_additive_background.tif"), 190)
