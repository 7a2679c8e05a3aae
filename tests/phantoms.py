"""Synthetic images with exact ground truth, and the metrics that compare labels with it."""

from collections import Counter

import dask.array as da
import numpy as np
from scipy import ndimage as ndi


def make_disc(shape, radius, center=None, spacing=1):
    """Return the mask of a disc or ball. `center` is in pixels, `radius` in units of `spacing`."""
    center = np.array(shape) / 2 if center is None else center
    spacing = np.broadcast_to(spacing, len(shape))
    offsets = [
        (np.arange(length) - coordinate) * axis_spacing
        for length, coordinate, axis_spacing in zip(shape, center, spacing, strict=True)
    ]
    return sum(offset**2 for offset in np.ix_(*offsets)) < radius**2


def make_off_center_disc(shape=(64, 80), center=(30, 45), radius=14):
    return make_disc(shape, radius, center)


def make_moving_disc(frame_count=6):
    """Return a (T, Y, X) mask of a disc that moves along X."""
    centers = [(30, 20 + 40 * t / frame_count) for t in range(frame_count)]
    return np.stack([make_off_center_disc((64, 80), center) for center in centers])


def make_ellipsoid(shape, radius=0.3):
    """Return the mask of a centered ellipsoid whose `radius` is a fraction of each axis."""
    coordinates = [np.linspace(-0.5, 0.5, length) if length > 1 else [0] for length in shape]
    return sum(grid**2 for grid in np.meshgrid(*coordinates, indexing="ij")) < radius**2


def make_block(shape=(40, 48), shift=0):
    """Return labels of a rectangle whose row depends on `shift` and on the plane index.

    It is off center, so that a flip or a transposition changes the labels.
    """
    labels = np.zeros(shape, np.uint8)
    for index, plane in enumerate(labels.reshape(-1, *shape[-2:])):
        top = 4 + (shift + index) % 8
        plane[top : top + 16, 6:30] = 1
    return labels


def make_texture(shape, sigma, seed=0):
    """Return white noise blurred with a Gaussian of `sigma`, scaled to a std of 1."""
    texture = ndi.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma)
    return texture / texture.std()


def make_blobs(shape, sigma=2.0, fraction=0.4, seed=0):
    """Return a mask of random blobs that cover `fraction` of the pixels."""
    texture = make_texture(shape, sigma, seed)
    return texture > np.quantile(texture, 1 - fraction)


def make_grains(shape, class_count, diameter, seed=0):
    """Return labels with equal class fractions, in grains of about `diameter` pixels."""
    texture = make_texture(shape, diameter / 3, seed)
    return np.digitize(texture, np.quantile(texture, np.arange(1, class_count) / class_count))


def make_bias_field(shape, amplitude, seed=0):
    """Return a smooth multiplicative field with a mean of 1, in about 1 +/- `amplitude`."""
    rng = np.random.default_rng(seed)
    coordinates = np.ix_(*(np.linspace(0, 1, length) for length in shape))
    waves = 0
    for _ in range(4):
        phase = sum(rng.normal(0, 2) * coordinate for coordinate in coordinates)
        waves = waves + np.cos(phase + rng.uniform(0, 6))
    field = 1 - amplitude + 2 * amplitude * (waves - waves.min()) / np.ptp(waves)
    return field / field.mean()


def render_float(truth, dark=100, bright=200, noise=10, seed=0):
    """Return a float64 image of the mask `truth`, with Gaussian noise of std `noise`."""
    return np.random.default_rng(seed).normal(np.where(truth, bright, dark), noise)


def render_uint16(truth, seed=0, dark=1000, bright=2000, noise=80):
    return render_float(truth, dark, bright, noise, seed).round().astype(np.uint16)


def render_blurred(intensities, bias_field, noise, seed=0, blur=0.6):
    """Blur `intensities` by the sigma `blur`, multiply by `bias_field`, and add Gaussian noise."""
    noiseless = ndi.gaussian_filter(np.asarray(intensities, float), blur) * bias_field
    return np.random.default_rng(seed).normal(noiseless, noise)


def render_shaded(truth, seed=0):
    """Return uint16 under a linear bias field, with so much noise that many labels depend on
    spatial smoothing, and therefore on the halo."""
    bias_field = np.linspace(0.85, 1.15, truth.shape[-1])
    return (render_uint16(truth, seed, noise=220).clip(1, 5000) * bias_field).astype(np.uint16)


def render_movie(frame_count=6, shape=(64, 80)):
    return render_shaded(np.broadcast_to(make_ellipsoid(shape), (frame_count, *shape)))


def render_block(shape=(40, 48), shift=0, dtype=np.uint16):
    noise = np.random.default_rng(shift).normal(0, 2, shape)
    return (40 + 150.0 * make_block(shape, shift) + noise).astype(dtype)


def render_classes(truth, seed=0):
    """Return uint16 with class means of 100, 200, ... and a noise std of 4."""
    return np.random.default_rng(seed).normal(100 + 100 * truth, 4).astype(np.uint16)


def compute_dice(labels, truth):
    """Return the Dice coefficient of the non-zero pixels of `labels` and `truth`."""
    actual = np.asarray(labels) > 0
    expected = truth > 0
    return 2 * (actual & expected).sum() / (actual.sum() + expected.sum())


def compute_agreement(labels, truth):
    """Return the fraction of pixels in which `labels` equals `truth`."""
    return np.mean(np.asarray(labels) == truth)


def is_close_to_truth(labels, expected):
    """Return whether under 2% of `labels` differ, which allows for corners rounded by smoothing."""
    return labels.shape == expected.shape and (np.asarray(labels) != expected).mean() < 0.02


def count_chunk_reads(array, chunks):
    """Return `array` as a dask array, and a counter of the evaluations of each chunk index."""
    read_counts = Counter()

    def record_read(block, block_id=None):
        read_counts[block_id] += 1
        return block

    return da.from_array(array, chunks).map_blocks(record_read, meta=array[:0]), read_counts
