"""Sample data and object features as napari layers."""

import numpy as np
import pytest
from napari.components import ViewerModel
from napari.layers import Labels

import napari_gmm as gmm
from napari_gmm import samples


@pytest.mark.parametrize("key", samples.SAMPLES)
def test_sample_opens_with_calibrated_image_as_top_layer(key):
    sample = samples.SAMPLES[key]()
    viewer = ViewerModel()
    for data, options, layer_type in getattr(samples, f"open_{key}")():
        getattr(viewer, f"add_{layer_type}")(data, **options)
    layer = viewer.layers[-1]
    assert np.array_equal(layer.data, sample.image)
    assert "".join(layer.axis_labels).upper() + "S" * layer.rgb == sample.settings.axes
    assert tuple(layer.scale[-2:]) == (sample.settings.spacing or (1, 1))[-2:]
    assert type(sample.settings)(**layer.metadata["suggested_settings"]) == sample.settings


def test_layer_status_shows_features_of_object_under_cursor():
    objects = gmm.threshold(samples.bleaching_movie().truth[0]).objects()
    layer = Labels(objects.labels, features=objects.features)
    status = layer.get_status(np.argwhere(objects.labels == 2)[0])
    assert f"pixels: {np.count_nonzero(objects.labels == 2)}," in status["coordinates"]
