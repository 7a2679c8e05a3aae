"""The test for structure, on frames whose content is known."""

import numpy as np
import pytest
from phantoms import make_bias_field, make_blobs, make_disc, make_ellipsoid
from scipy import ndimage as ndi

from napari_gmm._core.normalization import estimate_normalization
from napari_gmm._core.normalized_sample import normalize_samples
from napari_gmm._core.pipeline import sample_tile
from napari_gmm._core.structure import has_structure
from napari_gmm._core.tile import FrameGeometry, Tile
from napari_gmm._settings import LocalGmmSettings

SHAPES = [(3000,), (48, 64), (200, 240), (400, 420), (30, 44, 50)]


def sample_image(image):
    pixels = np.asarray(image, float).reshape((1,) * (4 - image.ndim) + image.shape)
    geometry = FrameGeometry.from_shape(pixels.shape[1:])
    sample = sample_tile(Tile.from_frame(pixels), geometry, LocalGmmSettings())
    return normalize_samples([sample], estimate_normalization([sample.grid]))


def make_shading(rng, shape, amplitude=0.5):
    return make_bias_field(shape, amplitude, rng.integers(1000))


def make_row_offsets(rng, shape, std):
    return rng.normal(0, std, (*shape[:-1], 1))


def make_tiny_target(shape):
    return make_disc(shape, 3.5, np.array(shape) // 3)


def make_disc_lattice(shape):
    return sum((index % 24 - 12) ** 2 for index in np.indices(shape)) < 64


EMPTY_FRAMES = {
    "constant": lambda rng, shape: np.full(shape, 7),
    "white": lambda rng, shape: rng.normal(100, 5, shape),
    "quantized": lambda rng, shape: rng.normal(100, 0.3, shape).round(),
    "resampled": lambda rng, shape: ndi.gaussian_filter(rng.normal(100, 5, shape), 0.8),
    "smoothed": lambda rng, shape: ndi.gaussian_filter(rng.normal(100, 5, shape), 1.5),
    "exponential": lambda rng, shape: rng.exponential(5, shape),
    "lognormal": lambda rng, shape: rng.lognormal(0, 0.8, shape),
    "shaded": lambda rng, shape: rng.normal(1000 * make_shading(rng, shape), 20),
    "low-noise shading": lambda rng, shape: rng.normal(1000 * make_shading(rng, shape), 1),
    "shot noise": lambda rng, shape: rng.poisson(50 * make_shading(rng, shape)),
    "row offsets": lambda rng, shape: rng.normal(make_row_offsets(rng, shape, 4), 12, shape),
    "large row offsets": lambda rng, shape: rng.normal(make_row_offsets(rng, shape, 50), 12, shape),
    "column offsets": lambda rng, shape: rng.normal(rng.normal(0, 20, shape[-1]), 12, shape),
    "dark counts": lambda rng, shape: rng.poisson(0.02, shape),
    "rare dark counts": lambda rng, shape: rng.poisson(0.002, shape),
    "hot pixels": lambda rng, shape: rng.normal(900 * (rng.random(shape) < 3e-4), 5),
    "masked": lambda rng, shape: rng.normal(np.where(make_ellipsoid(shape, 0.45), 9, np.nan), 5),
}
STRUCTURED_FRAMES = {
    "tiny target": lambda rng, shape: rng.normal(8 * make_tiny_target(shape)),
    "wide object": lambda rng, shape: rng.normal(
        (1000 + 300 * make_ellipsoid(shape, 0.4)) * make_shading(rng, shape), 50
    ),
    "step": lambda rng, shape: rng.normal(5 * (np.indices(shape)[-1] > shape[-1] // 2)),
    "bars": lambda rng, shape: rng.normal(5 * (np.indices(shape)[0] % 24 > 11)),
    "fine texture": lambda rng, shape: rng.normal(10 * make_blobs(shape, 2, 0.4, rng.integers(99))),
    "striped discs": lambda rng, shape: rng.normal(
        200 * make_disc_lattice(shape) + make_row_offsets(rng, shape, 50), 15
    ),
    "noise-free disc": lambda rng, shape: ndi.gaussian_filter(1.0 * make_ellipsoid(shape), 1),
}


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", EMPTY_FRAMES)
def test_noise_and_shading_have_no_structure(name, shape):
    assert not has_structure(sample_image(EMPTY_FRAMES[name](np.random.default_rng(0), shape)))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", STRUCTURED_FRAMES)
def test_objects_have_structure(name, shape):
    assert has_structure(sample_image(STRUCTURED_FRAMES[name](np.random.default_rng(0), shape)))


@pytest.mark.parametrize("shape", SHAPES[2:], ids=str)
def test_single_photon_discs_have_structure(shape):
    image = np.random.default_rng(0).poisson(0.03 + 0.45 * make_disc_lattice(shape))
    assert has_structure(sample_image(image))


@pytest.mark.parametrize(
    ("shape", "radius", "contrast"),
    [((3000,), 200, 1.5), ((200, 240), 30, 0.5), ((600, 700), 80, 0.3), ((30, 44, 50), 8, 1)],
)
def test_object_below_the_pixel_noise_has_structure(shape, radius, contrast):
    image = np.random.default_rng(0).normal(contrast * make_disc(shape, radius))
    assert has_structure(sample_image(image))
