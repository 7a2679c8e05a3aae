"""The published local GMM compared with a float64 reference implementation and scikit-learn."""

import numpy as np
import pytest
from phantoms import make_bias_field, make_grains
from scipy import ndimage as ndi
from scipy.special import softmax, xlogy
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture

import napari_gmm as gmm

SHAPE = (64, 80)


def make_phantom(classes, amplitude, seed):
    truth = make_grains(SHAPE, classes, 14, seed)
    unbiased = np.random.default_rng(seed).normal(100 + 60 * truth, 11)
    return unbiased * make_bias_field(SHAPE, amplitude, seed), truth


def run_k_means(image, classes):
    centers = np.quantile(image, (np.arange(classes) + 0.5) / classes)[:, None]
    labels = KMeans(classes, init=centers, n_init=1, tol=0).fit_predict(image.reshape(-1, 1))
    return labels.reshape(image.shape)


def run_reference_model(f, classes, window, smoothing, iteration_count=60):
    """Return the labels of the image `f`, and the energy after each iteration.

    The symbols are those of the published model: memberships `u`, class weights `gamma`, class
    means `c` and bias field `beta`.
    """

    def build_window_matrix(size):
        weights = np.exp(-0.5 * (np.subtract.outer(*[np.arange(size)] * 2) / window) ** 2)
        return weights / weights.sum(1, keepdims=True)

    row_window, column_window = map(build_window_matrix, f.shape)

    def apply_window(values):
        return row_window @ values @ column_window.T

    def average_neighbors(u):
        return ndi.convolve(u, np.outer([1, 2, 1], [1, 2, 1])[None] / 16, mode="nearest")

    def compute_class_means(u, values):
        return (u * values).sum((1, 2), keepdims=True) / u.sum((1, 2), keepdims=True)

    def compute_squared_residuals(c, beta):
        return f**2 * apply_window(beta**-2) - 2 * c * f * apply_window(1 / beta) + c**2

    u = (run_k_means(f, classes) == np.arange(classes)[:, None, None]) * 1.0
    beta = np.ones_like(f)
    gamma = u.mean((1, 2), keepdims=True)
    c = compute_class_means(u, f)
    variance = compute_class_means(u, compute_squared_residuals(c, beta))
    energies = []
    for _ in range(iteration_count):
        data_term = compute_squared_residuals(c, beta) / (2 * variance)
        neighborhood_term = smoothing * average_neighbors(1 - u)
        u = softmax(np.log(gamma / variance**0.5) - data_term - neighborhood_term, 0)

        gamma = u.mean((1, 2), keepdims=True)
        c = compute_class_means(u, f * apply_window(1 / beta))
        variance = compute_class_means(u, compute_squared_residuals(c, beta))

        s = apply_window(f * (u * c / variance).sum(0))
        t = apply_window(f**2 * (u / variance).sum(0))
        beta = (np.sqrt(s**2 + 4 * t) - s) / 2
        mean_beta = beta.mean()
        beta = beta / mean_beta
        c = c * mean_beta
        variance = variance * mean_beta**2

        data_term = compute_squared_residuals(c, beta) / (2 * variance)
        cost = data_term + np.log(variance**0.5 / gamma) + apply_window(np.log(beta))
        energies.append((u * (cost + smoothing / 2 * average_neighbors(1 - u)) + xlogy(u, u)).sum())
    return u.argmax(0), np.array(energies)


@pytest.mark.parametrize(("classes", "seed"), [(2, 0), (2, 1), (3, 2)])
def test_published_mode_matches_reference_implementation(classes, seed):
    image, truth = make_phantom(classes, 0.15, seed)
    labels, energies = run_reference_model(image, classes, window=10, smoothing=2)
    assert (np.diff(energies) < 1e-6 * np.abs(energies[1:])).all()
    assert np.mean(labels == truth) > 0.97
    result = gmm.local_gmm(image, classes=classes, window=10, smoothing=2, published=True)
    assert np.mean(result.labels == labels) >= 0.995
    frame = result.frames[0]
    assert frame.converged
    assert frame.energy[-1] < frame.energy[0]


@pytest.mark.parametrize("classes", [2, 3])
def test_published_mode_without_bias_or_smoothing_matches_sklearn_em(classes):
    image, _ = make_phantom(classes, 0.1, 3)
    values = image.reshape(-1, 1)
    initial_labels = run_k_means(image, classes).ravel()
    groups = [values[initial_labels == label] for label in range(classes)]
    reference = GaussianMixture(
        classes,
        tol=1e-9,
        max_iter=500,
        weights_init=[len(group) / len(values) for group in groups],
        means_init=[group.mean(0) for group in groups],
        precisions_init=[[[1 / group.var()]] for group in groups],
    ).fit(values)
    result = gmm.local_gmm(image, classes=classes, bias=False, smoothing=0, published=True)
    frame = result.frames[0]
    np.testing.assert_allclose(frame.means, reference.means_, rtol=2e-3)
    np.testing.assert_allclose(np.ravel(frame.sigmas), reference.covariances_.ravel() ** 0.5, 0.02)
    expected = reference.predict_proba(values).T.reshape(classes, *SHAPE)
    np.testing.assert_allclose(result.memberships, expected, atol=0.02)
