"""The Zarr stores of on-disk labels: duplication, painting and deletion."""

import gc
import shutil
from copy import deepcopy

import dask.array as da
import numpy as np
import pytest
import zarr
from napari.layers import Layer
from phantoms import compute_agreement, make_moving_disc, render_classes
from viewer_driver import BlockingTimeSeries

import napari_gmm as gmm

PIPELINES = ["BatchedCodecPipeline", "FusedCodecPipeline"]


@pytest.fixture
def driver(viewer, dock_widget, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    viewer.add_image(da.from_array(render_classes(make_moving_disc(3)), (1, -1, -1)), name="cells")
    driver = dock_widget("Threshold")
    driver.widget.outputs["histogram"].value = False
    return driver


@pytest.fixture(params=PIPELINES)
def pipeline(request):
    with zarr.config.set({"codec_pipeline.path": f"zarr.core.codec_pipeline.{request.param}"}):
        yield


def test_store_is_deleted_unless_painted_or_in_store_directory(viewer, driver, tmp_path):
    store_directory = tmp_path / "stores"
    store_directory.mkdir()
    unpainted_path = driver.run_segmentation().data.store.root
    labels = driver.run_segmentation()
    painted_path = labels.data.store.root
    labels.paint((1, 3, 3), 9)
    driver.widget.folder.value = store_directory
    persistent_path = driver.run_segmentation().data.store.root
    assert labels in viewer.layers
    del labels
    viewer.layers.clear()
    driver.wait_until_idle()
    gc.collect()
    assert not unpainted_path.exists()
    assert zarr.open_array(painted_path)[1, 3, 3] == 9
    assert persistent_path.parent == store_directory
    assert compute_agreement(zarr.open_array(persistent_path)[:], make_moving_disc(3)) > 0.99


def test_duplicated_layer_has_separate_store_and_is_unchanged_by_next_run(viewer, driver):
    original = driver.run_segmentation()
    expected = original.data[:]
    data, state, layer_type = original.as_layer_data_tuple()  # as napari's Duplicate Layer does
    duplicate = viewer.add_layer(Layer.create(deepcopy(data), state | {"name": "copy"}, layer_type))
    np.testing.assert_array_equal(duplicate.data[:], expected)
    duplicate.paint((1, 3, 3), 9)
    np.testing.assert_array_equal(original.data[:], expected)
    assert driver.run_segmentation() is original
    gc.collect()
    assert (duplicate.name, duplicate.data[1, 3, 3]) == ("copy", 9)
    np.testing.assert_array_equal(duplicate.data[0], expected[0])


@pytest.mark.parametrize("writer", ["brush", "other handle"])
def test_painted_store_persists_after_layer_removal(viewer, driver, pipeline, writer):
    labels = driver.run_segmentation()
    path = labels.data.store.root
    if writer == "brush":
        labels.paint((1, 3, 3), 9)
    else:
        zarr.open_array(path)[1, 3, 3] = 9
    assert driver.run_segmentation() is not labels
    del labels
    viewer.layers.clear()
    driver.wait_until_idle()
    gc.collect()
    assert zarr.open_array(path)[1, 3, 3] == 9


def test_reading_deleted_store_raises_input_error(viewer, driver, pipeline):
    labels = driver.run_segmentation()
    labels.visible = False
    shutil.rmtree(labels.data.store.root / "c" / "2")
    with pytest.raises(gmm.InputError, match="deleted"):
        labels.data[2]
    shutil.rmtree(labels.data.store.root)
    with pytest.raises(gmm.InputError, match="deleted"):
        labels.data[0]


def test_renaming_labels_during_run_adds_no_second_layer(viewer, dock_widget):
    series = BlockingTimeSeries(render_classes(make_moving_disc(3)))
    viewer.add_image(series.data, name="cells")
    driver = dock_widget("Threshold")
    driver.widget.time.value = "independent"  # the default reads reference frames first
    series.allow_frames([1])
    driver.click_button(driver.widget.run, wait=False)
    driver.wait_until(lambda: "cells labels" in viewer.layers)
    viewer.layers["cells labels"].name = "run A"
    series.allow_frames(range(3))
    driver.wait_until_idle()
    assert "cells labels" not in viewer.layers
    assert driver.run_segmentation() is not viewer.layers["run A"]
    assert viewer.layers["run A"].data[:].any((1, 2)).all()
