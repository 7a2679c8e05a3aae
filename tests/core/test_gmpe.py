"""Gaussian mixture parameter estimation (GMPE) from a histogram."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from napari_gmm._core.threshold.gmpe import (
    TAIL_STEPS,
    compute_minimum_error_threshold,
    estimate_mixture,
)

BINS = np.arange(256.0)


def make_exact_histogram(weight1, mean1, std1, mean2, std2):
    return weight1 * norm.pdf(BINS, mean1, std1) + (1 - weight1) * norm.pdf(BINS, mean2, std2)


def estimate_threshold_and_mixture(counts, tail_steps=TAIL_STEPS):
    mixture, threshold = estimate_mixture(counts, tail_steps)
    return threshold, mixture


@pytest.mark.parametrize(
    ("parameters", "truncated", "one_step", "repeated"),
    [
        ((0.7, 100, 15, 150, 15), 131.1, 130.0, 128.8),
        ((0.6, 100, 25, 160, 15), 133.2, 135.0, 136.7),
        ((0.5, 90, 10, 150, 30), 114.5, 112.5, 110.6),
    ],
)
def test_tail_steps_converge_to_optimal_threshold(parameters, truncated, one_step, repeated):
    thresholds = [
        estimate_threshold_and_mixture(make_exact_histogram(*parameters), steps)[0]
        for steps in (0, 1, TAIL_STEPS)
    ]
    assert thresholds == pytest.approx([truncated, one_step, repeated], abs=0.15)


def test_estimate_recovers_parameters_of_overlapping_classes():
    _, mixture = estimate_threshold_and_mixture(make_exact_histogram(0.7, 100, 15, 150, 15))
    np.testing.assert_allclose(mixture, [[0.7, 100, 15], [0.3, 150, 15]], rtol=0.01)


@given(st.floats(0.02, 0.98), st.floats(1, 100), st.floats(2, 40), st.floats(2, 40), st.booleans())
def test_threshold_minimizes_classification_error(weight1, separation, std1, std2, has_equal_stds):
    std2 = std1 if has_equal_stds else std2

    def compute_error(value):
        return weight1 * norm.sf(value, 50, std1) + (1 - weight1) * norm.cdf(
            value, 50 + separation, std2
        )

    threshold = compute_minimum_error_threshold(
        np.array([[weight1, 50, std1], [1 - weight1, 50 + separation, std2]])
    )
    assert 50 <= threshold <= 50 + separation + 1e-9
    assert compute_error(threshold) <= compute_error(
        np.linspace(50, 50 + separation, 20001)
    ).min() * (1 + 1e-9)


def test_zero_variance_classes_give_midpoint_threshold():
    assert estimate_threshold_and_mixture(np.isin(BINS, (10, 30)) * 5.0)[0] == pytest.approx(20)


def test_single_gray_level_gives_no_estimate():
    counts = (BINS == 10) * 5.0
    assert estimate_mixture(counts, 1) is None


@pytest.mark.parametrize("seed", range(20))
def test_sparse_histogram_threshold_lies_between_means(seed):
    rng = np.random.default_rng(seed)
    threshold, mixture = estimate_threshold_and_mixture(
        rng.exponential(size=256) ** 4 * (rng.random(256) < 0.05)
    )
    assert mixture[0, 1] <= threshold <= mixture[1, 1] + 1e-9
    assert mixture[:, 0].sum() == pytest.approx(1)
