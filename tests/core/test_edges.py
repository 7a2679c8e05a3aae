"""Edge detection from zero crossings of the Laplacian."""

import numpy as np
import pytest
from scipy import ndimage as ndi

from napari_gmm._core.threshold.edges import (
    compute_laplacian,
    compute_neighbor_offsets,
    find_edges,
    interleave_images,
    select_edge_ends,
    strip_nan_border,
)


def build_batch(image, spacing=(1.0, 1.0, 1.0)):
    """Return `image` as an interleaved, NaN-padded batch of one, and its neighbor offsets."""
    image = np.array(image, np.float32, ndmin=4)
    batch = interleave_images(image)
    return batch, compute_neighbor_offsets(batch.shape, spacing)


def extract_image(flat_values, batch):
    return strip_nan_border(flat_values.reshape(batch.shape)).squeeze()


def find_edge_mask(image, strength):
    """Return the mask of the pixels that the published algorithm samples."""
    batch, offsets = build_batch(image)
    edges = find_edges(batch.ravel(), np.ones(batch.size, bool), offsets, published=True)
    edge_mask = np.zeros(batch.size, bool)
    edge_mask[edges.ends[select_edge_ends(edges, offsets, strength, published=True)]] = True
    return extract_image(edge_mask, batch)


@pytest.mark.parametrize(
    ("profile", "expected_laplacian", "expected_run_sums"),
    [
        ([0, 0, 6, 6], [0, 6, -6, 0], [0, 6, -6, 0]),
        ([0, 0, 3, 6, 6], [0, 3, 0, -3, 0], [0, 3, 0, -3, 0]),
        ([0, 0, 1, 6, 6], [0, 1, 4, -5, 0], [0, 5, 0, -5, 0]),
        ([0, 0, 5, 6, 6], [0, 5, -4, -1, 0], [0, 5, 0, -5, 0]),
        ([6, 6, 1, 0, 0], [0, -5, 4, 1, 0], [0, -5, 0, 5, 0]),
        ([6, 6, 5, 0, 0], [0, -1, -4, 5, 0], [0, -5, 0, 5, 0]),
    ],
)
def test_laplacian_and_run_sums_match_paper_figure_1(
    profile, expected_laplacian, expected_run_sums
):
    batch, offsets = build_batch(profile)
    flat_values = compute_laplacian(batch.ravel(), offsets.strides, offsets.spacing)
    assert extract_image(flat_values, batch).tolist() == expected_laplacian
    edges = find_edges(batch.ravel(), np.ones(batch.size, bool), offsets, published=True)
    run_sums = np.zeros(batch.size)
    run_sums[edges.ends] = edges.run_sums
    assert extract_image(run_sums, batch).tolist() == expected_run_sums


def test_default_edge_ends_exclude_low_gradient_tails():
    profile = [0, 0, 1, 4, 10, 13, 14, 14]
    batch, offsets = build_batch(profile)
    for published, expected_ends in [(True, [0, 14]), (False, [1, 13])]:
        edges = find_edges(batch.ravel(), np.ones(batch.size, bool), offsets, published)
        assert batch.ravel()[edges.ends].T.tolist() == [expected_ends]


def test_3d_laplacian_uses_spacing():
    volume = np.random.default_rng(0).random((8, 9, 10))
    spacing = (3.0, 1.0, 1.5)
    batch, offsets = build_batch(volume, spacing)
    expected = sum(
        ndi.correlate1d(volume, [1, -2, 1], axis, mode="nearest") / axis_spacing**2
        for axis, axis_spacing in enumerate(spacing)
    )
    actual = extract_image(
        compute_laplacian(batch.ravel(), offsets.strides, offsets.spacing), batch
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("ndim", [2, 3])
def test_both_sides_of_boundary_are_sampled(ndim):
    box = np.pad(np.ones((6,) * ndim, bool), 4)
    assert (find_edge_mask(box, 0.5) == ndi.binary_dilation(box) & ~ndi.binary_erosion(box)).all()


def test_edges_below_strength_are_rejected():
    image = np.tile([0, 0, 0, 1, 1, 1, 7, 7, 7], (8, 1))
    assert np.flatnonzero(find_edge_mask(image, 0.5).any(0)).tolist() == [2, 3, 5, 6]
    assert np.flatnonzero(find_edge_mask(image, 2.0).any(0)).tolist() == [5, 6]


def test_isolated_pixels_are_rejected():
    image = np.zeros((9, 9))
    image[4, 4] = 1  # its Laplacian is -4, and that of its neighbors is 1
    assert find_edge_mask(image, 0.5).sum() == 5
    assert not find_edge_mask(image, 2.0).any()


def test_nan_pixels_produce_no_edges():
    image = np.full((12, 12), 5.0)
    image[3:8, 3:8] = np.nan
    assert not find_edge_mask(image, 0.0).any()
