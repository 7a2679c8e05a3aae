"""Files in released formats must keep opening. Add new ones, and never rewrite these."""

from pathlib import Path

import numpy as np
import pytest
from phantoms import make_disc

import napari_gmm as gmm

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("name", ["local_gmm-model-1", "threshold-model-1", "local_gmm-model-2"])
def test_released_model_file_reproduces_labels(name):
    truth = make_disc((24, 40), 8)
    y, x = np.indices(truth.shape)
    image = np.where(truth, 200, 100) * (1 + x / 100) + (7 * y + 13 * x) % 11
    model = gmm.load_model(FIXTURE_DIRECTORY / f"{name}.json")
    np.testing.assert_array_equal(model.apply(image).labels, truth)


def test_version_1_settings_load():
    expected = gmm.LocalGmmSettings(classes=3, background="none", window=40, time="independent")
    assert gmm.load_settings(FIXTURE_DIRECTORY / "settings-1.json") == expected
