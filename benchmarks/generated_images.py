"""Random two-class images with exact truth, so that the score meets many kinds of image."""

import numpy as np
from cases import Case, make_texture
from scipy import ndimage as ndi


def draw_log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def generate_ellipses(rng, shape, radius, coverage, elongation):
    """Return the instance labels of random ellipses, which may touch."""
    instances = np.zeros(shape, np.int32)
    count = min(int(coverage * instances.size / (np.pi * radius**2 * elongation)) + 1, 1500)
    density = make_texture(shape, shape[0] / 6, rng) * rng.uniform(0, 1.5)
    centers = rng.integers(0, shape, (4 * count, 2))
    priorities = density[tuple(centers.T)] + rng.gumbel(size=len(centers))
    size_spread = rng.uniform(0.05, 0.4)
    exponent = rng.choice([2, 2, 2, 4])
    for label, (y, x) in enumerate(centers[np.argsort(-priorities)[:count]], 1):
        minor = max(radius * np.exp(rng.normal(0, size_spread)), 1.5)
        major = minor * elongation * rng.uniform(1, 1.3)
        angle = rng.uniform(0, np.pi)
        extent = int(1.3 * major) + 1
        rows = slice(max(y - extent, 0), min(y + extent + 1, shape[0]))
        columns = slice(max(x - extent, 0), min(x + extent + 1, shape[1]))
        dy, dx = np.ogrid[rows, columns]
        along = ((dy - y) * np.cos(angle) + (dx - x) * np.sin(angle)) / major
        across = ((dx - x) * np.cos(angle) - (dy - y) * np.sin(angle)) / minor
        instances[rows, columns][along**exponent + across**exponent < 1] = label
    return instances


def generate_lines(rng, shape, half_width):
    """Return a mask of curved lines: parts of the zero level set of a random field."""
    field = ndi.gaussian_filter(make_texture(shape, half_width * rng.uniform(4, 25), rng), 2)
    distance = np.abs(field) / (np.hypot(*np.gradient(field)) + 1e-6)
    widths = half_width * np.exp(0.25 * make_texture(shape, 30, rng))
    is_kept = make_texture(shape, draw_log_uniform(rng, 8, 60), rng) > rng.uniform(-2, 0.5)
    return (distance < widths) & is_kept


def generate_objects(rng, shape, kind, radius=None):
    """Return instance labels, and the objects' typical half-width."""
    if kind == "lines":
        half_width = min(radius or draw_log_uniform(rng, 1, 6), 6)
        return ndi.label(generate_lines(rng, shape, half_width))[0], half_width
    if kind == "phases":
        sigma = draw_log_uniform(rng, 3, 50)
        mask = make_texture(shape, sigma, rng) > rng.uniform(-0.5, 1.2)
        return ndi.label(mask)[0], 1.5 * sigma
    if kind == "sparse":
        radius = draw_log_uniform(rng, 2.5, 25)
        coverage = rng.integers(0, 6) * np.pi * radius**2 / np.prod(shape)
        return generate_ellipses(rng, shape, radius, coverage, 1), radius
    radius = radius or draw_log_uniform(rng, *((3, 35) if kind == "cells" else (2, 8)))
    elongation = 1 if kind == "cells" else rng.uniform(2, 8)
    coverage = draw_log_uniform(rng, 0.02, 0.8)
    return generate_ellipses(rng, shape, radius, coverage, elongation), radius


def generate_image(rng, kind, has_two_levels=False):
    """Return a float32 image of bright objects of the given `kind`, and their mask."""
    shape = tuple(rng.integers(160, 1400 if kind == "sparse" and rng.random() < 0.4 else 520, 2))
    instances, radius = generate_objects(rng, shape, kind)
    complexity = (
        0.25 if has_two_levels else rng.choice([0.25, 1, 1])
    )  # scales the probability of each degradation
    if not 12 < np.count_nonzero(instances) < 0.8 * instances.size:
        return generate_image(rng, kind, has_two_levels)
    truth = instances > 0

    def draw_strength(probability, maximum):
        return rng.uniform(0, maximum) * (rng.random() < probability * complexity)

    levels = np.exp(draw_strength(0.7, 0.6) * rng.normal(size=instances.max() + 1).clip(-1.5, 2.5))
    if has_two_levels or rng.random() < 0.2:  # dim objects beside bright ones
        levels[rng.random(len(levels)) < rng.uniform(0.1, 0.7)] *= draw_log_uniform(rng, 2.5, 28)
    signal = levels[instances].astype(np.float32) * truth
    texture_sigma = draw_log_uniform(rng, 1, max(radius, 2))
    signal *= np.exp(draw_strength(0.6, 0.4) * make_texture(shape, texture_sigma, rng))
    signal *= np.exp(draw_strength(0.4, 0.5) * make_texture(shape, shape[0] / 8, rng))
    if rng.random() < 0.4 * complexity:  # domed or hollow objects
        depth = 2 * ndi.uniform_filter(truth.astype(np.float32), int(2 * radius) | 1) - 1
        signal *= np.exp(rng.uniform(-0.8, 1.2) * depth.clip(0))
    if kind == "sparse" and rng.random() < 0.5:  # a few objects far above any clutter
        signal *= draw_log_uniform(rng, 2, 30)
    image = ndi.gaussian_filter(signal, draw_log_uniform(rng, 0.5, max(min(radius / 3, 3), 0.6)))
    if halo := draw_strength(0.35, 0.7):
        halo *= rng.choice([1, 1, -0.7])
        size = int(min(radius * rng.uniform(1.5, 5), 60)) | 1
        image += halo * ndi.uniform_filter(ndi.uniform_filter(signal, size), size)
    image += draw_strength(0.4, 0.16) * make_texture(shape, draw_log_uniform(rng, 1, 12), rng)
    haze_sigma = min(max(radius * rng.uniform(2, 8), 15), shape[0] / 3)
    image += draw_strength(0.4, 0.6) * make_texture(shape, haze_sigma, rng)
    if (
        kind != "sparse" and rng.random() < 0.3 * complexity
    ):  # faint, defocused objects are background
        defocused = generate_objects(rng, shape, rng.choice([kind, "lines"]), radius)[0] > 0
        defocused = ndi.gaussian_filter(defocused.astype(np.float32), max(radius / 2, 1.5))
        image += rng.uniform(0.05, 0.4) * defocused * ~truth
    if (
        radius < 8 and kind != "sparse" and rng.random() < 0.35 * complexity
    ):  # stains, or a tissue's outline
        stain = make_texture(shape, rng.uniform(25, 70), rng) - rng.uniform(-0.7, 1.2)
        image += rng.uniform(0.1, 0.9) / (1 + np.exp((-stain * rng.uniform(3, 25)).clip(max=50)))
    if kind != "sparse" and rng.random() < 0.15 * complexity:  # debris
        debris = generate_ellipses(rng, shape, rng.uniform(2, 6), 0.04 * truth.mean(), 1) > 0
        image += rng.uniform(-2, 8) * ndi.gaussian_filter(debris.astype(np.float32), 1.5)
    image += draw_log_uniform(rng, 0.05, 3) - np.quantile(image[::4, ::4], 0.02)
    image *= np.exp(draw_strength(0.5, 0.35) * make_texture(shape, max(shape) / 3, rng))
    if rng.random() < 0.14:  # row or column offsets
        image += rng.normal(
            0, rng.uniform(0.05, 0.3), (shape[0], 1) if rng.random() < 0.5 else shape[1]
        )
    if rng.random() < 0.06 and radius > 4:  # single photons
        return rng.poisson(image.clip(0) * draw_log_uniform(rng, 0.3, 3)).astype(np.float32), truth
    noise = rng.standard_normal(shape, np.float32)
    if rng.random() < 0.3:
        noise = 1.5 * ndi.gaussian_filter(noise, rng.uniform(0.5, 1.2))
    if rng.random() < 0.4:  # shot noise
        noise *= np.sqrt(image.clip(0.02) / np.median(image[truth]).clip(0.02))
    max_noise = min(0.3 + radius / 15, 1.4)
    noise_std = draw_log_uniform(rng, 0.02 if rng.random() < 0.6 else 0.2, max_noise)
    return (image + noise_std * noise).astype(np.float32), truth


def generate_volume(rng):
    """Return a volume of bright blobs under haze, and their mask."""
    shape = tuple(rng.integers((24, 64, 64), (56, 128, 128)))
    blobs, haze = (make_texture(shape, sigma, rng) for sigma in (rng.uniform(2, 8), 14))
    truth = blobs > rng.uniform(0, 2.2)
    signal = truth * np.exp(rng.uniform(0, 0.4) * make_texture(shape, rng.uniform(2, 12), rng))
    image = ndi.gaussian_filter(signal, rng.uniform(0.5, 1.5)) + rng.uniform(-0.3, 0.3) * haze
    image += rng.uniform(0, 0.6) * ndi.uniform_filter(signal, 15)
    return (image + rng.normal(0, draw_log_uniform(rng, 0.05, 1), shape)).astype(np.float32), truth


def generate_clutter_image(rng):
    """Return an image of up to three small, bright targets among clouds, and their mask."""
    shape = tuple(rng.integers(160, 400, 2))
    radius = draw_log_uniform(rng, 2, 7)
    coverage = rng.integers(0, 3) * np.pi * radius**2 / np.prod(shape)
    truth = generate_ellipses(rng, shape, radius, coverage, 1) > 0
    clouds = sum(sigma / 30 * make_texture(shape, sigma, rng) for sigma in (4, 10, 30))
    image = ndi.gaussian_filter(truth.astype(np.float32), rng.uniform(0.5, 1.5))
    image += rng.uniform(0, 0.6) * clouds.clip(rng.uniform(-2, 1))
    return (image + rng.normal(0, draw_log_uniform(rng, 0.01, 0.2), shape)).astype(
        np.float32
    ), truth


def generate_sets(count, rng):
    """Return about `count` cases by kind, and a tenth as many for `targets="rare"`."""
    fractions = {"cells": 0.34, "lines": 0.26, "rods": 0.13, "phases": 0.12, "sparse": 0.15}
    pairs = {
        kind: [generate_image(rng, kind) for _ in range(int(count * fraction) + 1)]
        for kind, fraction in fractions.items()
    }
    kinds = rng.choice(["cells", "cells", "rods", "lines"], count // 4 + 1)
    pairs["two levels"] = [generate_image(rng, kind, has_two_levels=True) for kind in kinds]
    pairs["volumes"] = [generate_volume(rng) for _ in range(count // 20 + 1)]
    pairs["clutter"] = [generate_clutter_image(rng) for _ in range(count // 10 + 1)]
    return {
        f"generated {kind}": [
            Case(*pair, targets="rare" if kind == "clutter" else None) for pair in kind_pairs
        ]
        for kind, kind_pairs in pairs.items()
    }
