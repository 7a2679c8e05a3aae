"""The E and M steps and the initial partition, against literal references."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage as ndi
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from napari_gmm._core.inference.opening import dilate_mask
from napari_gmm._core.mixture.em import (
    ConstantField,
    EnergyTerms,
    Observations,
    initialize_mixture,
    run_e_step,
    run_em,
)
from napari_gmm._core.mixture.partition import partition_values
from napari_gmm._core.mixture.two_classes import refine_two_classes

POINT_COUNT = 300
WEIGHTS = np.full(POINT_COUNT, 1 / POINT_COUNT)


def make_mixture(seed, terms, has_gains):
    rng = np.random.default_rng(seed)
    indices = rng.integers(3, size=POINT_COUNT)
    gains = rng.uniform(0.7, 1.3, (2, POINT_COUNT)) ** has_gains
    values = gains * indices + rng.normal(0, 0.4, (2, 2)) @ rng.normal(size=(2, POINT_COUNT))
    field = ConstantField(Observations(values, gains))
    return initialize_mixture(
        field, np.where(np.arange(POINT_COUNT) % 3, indices, 0), WEIGHTS, terms
    )


def test_published_energy_is_negative_log_likelihood():
    terms = EnergyTerms(min_variance=0)
    mixture = run_em(make_mixture(0, terms, False), WEIGHTS, terms, 5, 0)
    values = mixture.field.observations.values.T
    log_densities = [
        np.log(weight) + multivariate_normal(mean, covariance).logpdf(values)
        for mean, covariance, weight in zip(*mixture.classes, strict=True)
    ]
    assert mixture.energy == pytest.approx(-logsumexp(log_densities, 0).mean() - np.log(2 * np.pi))


@settings(max_examples=25)
@given(st.integers(0, 999), st.booleans(), st.booleans(), st.booleans(), st.floats(0.2, 1))
def test_no_iteration_raises_energy(seed, is_pooled, has_partial_volumes, has_cells, temperature):
    terms = EnergyTerms(
        prior_weight=1.0 if has_cells else 0.6,
        temperature=temperature,
        is_pooled=is_pooled,
        has_partial_volumes=has_partial_volumes,
        cells=np.arange(POINT_COUNT) // 10 if has_cells else None,
        outlier_cost=6.0,
        min_variance=1e-3,
    )
    # `run_em` would discard a rising step and stop, so all 4 energies must be there.
    mixture = run_em(make_mixture(seed, terms, True), WEIGHTS, terms, 4, -np.inf)
    assert len(mixture.energies) == 4
    memberships, _ = run_e_step(
        mixture.field.observations, mixture.classes, mixture.memberships, terms
    )
    assert (memberships.sum(0) <= 1 + 1e-9).all()


def test_partition_separates_rare_class_and_marks_outliers():
    sizes = [100, 6000, 3900, 12]
    truth = np.repeat([0, 1, 2, -1], sizes)
    values = np.random.default_rng(0).normal(np.repeat([-1, 0, 1, 9], sizes), 0.05)
    terms = EnergyTerms(prior_weight=0.6, outlier_cost=45, min_variance=0.04**2)
    np.testing.assert_array_equal(partition_values(values, np.ones(len(values)), 3, terms), truth)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 0), (1, 1e9)])
def test_two_classes_are_recovered_at_given_threshold(scale, offset):
    rng = np.random.default_rng(0)
    values = np.r_[rng.normal(100, 10, 3000), rng.normal(160, 12, 1000)]
    classes = refine_two_classes(values * scale + offset, 130 * scale + offset)
    np.testing.assert_allclose((classes.means - offset) / scale, [100, 160], atol=1)
    np.testing.assert_allclose(np.sqrt(classes.variances) / scale, [10, 12], rtol=0.06)
    np.testing.assert_allclose(classes.weights, [0.75, 0.25], atol=0.01)
    assert all(later <= earlier for earlier, later in pairwise(classes.energies))


def test_threshold_beyond_all_values_gives_empty_class():
    classes = refine_two_classes(np.random.default_rng(0).normal(size=500), 9)
    assert classes.weights[1] < 1e-4
    assert classes.means[1] == pytest.approx(9, abs=0.1)


@given(st.integers(0, 99), st.tuples(*[st.integers(0, 3)] * 3))
def test_dilation_matches_scipy(seed, radii):
    mask = np.random.default_rng(seed).random((3, 9, 12)) < 0.03
    expected = ndi.maximum_filter(mask, 2 * np.array(radii) + 1, mode="constant")
    np.testing.assert_array_equal(dilate_mask(mask, radii), expected)
