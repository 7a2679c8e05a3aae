"""Properties of the synthetic sample images."""

import numpy as np
import pytest
from scipy import ndimage as ndi

from napari_gmm import samples


def test_bleaching_movie_decays_to_one_third_and_has_touching_nuclei():
    movie = samples.bleaching_movie()
    assert movie.image[-1].mean() / movie.image[0].mean() == pytest.approx(1 / 3, abs=0.02)
    assert ndi.label(movie.truth[0])[1] == 30
    assert movie.instances[0].max() == 36


def test_shaded_volume_classes_separate_only_after_bias_correction():
    volume = samples.shaded_volume()
    corrected = volume.image / volume.bias
    gray_matter = volume.truth == 2
    white_matter = volume.truth == 3
    assert np.quantile(volume.image[gray_matter], 0.9) > np.quantile(
        volume.image[white_matter], 0.1
    )
    assert np.quantile(corrected[gray_matter], 0.99) < np.quantile(corrected[white_matter], 0.01)
