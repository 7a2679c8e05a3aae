"""Execution on a dask.distributed cluster of two local processes."""

import os
from pathlib import Path
from threading import Event, Timer
from unittest import mock

import dask.array as da
import numpy as np
import psutil
import pytest
import tifffile
import zarr
from distributed import Client, KilledWorker, LocalCluster
from phantoms import render_movie

import napari_gmm as gmm
from napari_gmm._execution.scheduler import ExecutionContext
from napari_gmm.batch import BatchOptions, run_batch

MOVIE = render_movie(12)


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def create_worker_only_array(array):
    client_pid = os.getpid()

    def read_block(block):
        assert os.getpid() != client_pid, "read in the client's process"
        return block

    return da.from_array(array, (1, 32, -1)).map_blocks(read_block, meta=array[:0])


@pytest.mark.parametrize("time", [None, "independent", "shared", "smooth"])
@pytest.mark.parametrize("is_tiled", [False, True])
def test_active_client_runs_tasks_on_workers(client, tiles, time, is_tiled):
    expected = gmm.local_gmm(MOVIE[:4], axes="TYX", time=time)
    tiles(4096 if is_tiled else 10**6)
    streamed = gmm.segment(create_worker_only_array(MOVIE[:4]), expected.settings)
    lazy = gmm.segment(create_worker_only_array(MOVIE[:4]), expected.settings)
    labels = np.empty_like(expected.labels)
    streamed.stream({"labels": labels})
    np.testing.assert_array_equal(labels, expected.labels)
    np.testing.assert_array_equal(lazy.labels, expected.labels)
    assert [record.sizes for record in streamed.frames] == [
        record.sizes for record in expected.frames
    ]
    assert streamed.model.to_json() == expected.model.to_json()


def test_persisted_input_matches_in_memory_labels(client):
    result = gmm.threshold(create_worker_only_array(MOVIE).persist(), axes="TYX")
    expected = gmm.threshold(MOVIE, axes="TYX").labels
    labels = np.empty(MOVIE.shape, np.uint8)
    np.testing.assert_array_equal(result.preview(3)["labels"], expected[3])
    np.testing.assert_array_equal(result.labels, expected)
    result.stream({"labels": labels})
    np.testing.assert_array_equal(labels, expected)


@pytest.fixture
def client_writes(monkeypatch):
    """The selections that this process writes to any Zarr array."""
    selections = []
    write = zarr.Array.__setitem__

    def record_write(array, selection, values):
        selections.append(selection)
        write(array, selection, values)

    monkeypatch.setattr(zarr.Array, "__setitem__", record_write)
    return selections


@pytest.mark.parametrize("is_shared", [True, False])
def test_workers_write_chunks_only_to_shared_directory(client, tmp_path, client_writes, is_shared):
    def remove_probe(done, total):
        for path in [] if is_shared else tmp_path.rglob(".probe-*"):
            path.unlink()

    movie = np.concatenate([MOVIE] * 6)  # more than one window of tasks
    result = gmm.threshold(create_worker_only_array(movie), axes="TYX")
    result.save(tmp_path / "labels.ome.zarr", progress=remove_probe)
    assert bool(client_writes) != is_shared
    expected = gmm.threshold(movie, axes="TYX").labels
    np.testing.assert_array_equal(gmm.read(tmp_path / "labels.ome.zarr").data, expected)


@pytest.mark.parametrize("is_shared", [True, False])
def test_batch_files_run_on_workers_if_directory_is_shared(
    client, tmp_path, client_writes, monkeypatch, is_shared
):
    if not is_shared:
        monkeypatch.setattr(Path, "touch", lambda _: None)  # workers find no probe file
    for index, frame in enumerate(MOVIE[:4]):
        tifffile.imwrite(tmp_path / f"{index}.tif", frame)
    options = BatchOptions(format="zarr")
    assert not run_batch([tmp_path], tmp_path / "out", gmm.ThresholdSettings(), options).failures
    assert bool(client_writes) != is_shared
    for index, frame in enumerate(MOVIE[:4]):
        labels = gmm.read(tmp_path / "out" / f"{index}_labels.ome.zarr").data
        np.testing.assert_array_equal(labels, gmm.threshold(frame).labels)


def test_cancel_interrupts_wait_on_cluster_without_workers():
    options = {"host": "127.0.0.1", "dashboard_address": None}
    scheduler_options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=0, scheduler_kwargs=scheduler_options, **options) as cluster,
        Client(cluster),
    ):
        result = gmm.threshold(da.from_array(MOVIE), axes="TYX")
        cancel = Event()
        Timer(0.3, cancel.set).start()
        with pytest.raises(gmm.Cancelled):
            result.stream(["labels"], cancel=cancel)


def test_repeatedly_killed_worker_raises_resource_error():
    client = mock.MagicMock()
    client.submit.return_value.result.side_effect = KilledWorker("task", mock.Mock(), 3)
    with pytest.raises(gmm.ResourceError, match="4 cluster worker"):
        ExecutionContext(client=client).run_tasks(
            print, [0], print, item_count=1, working_bytes=0, result_bytes=0
        )


def test_save_completes_after_worker_is_killed(client, tmp_path):
    worker_process = psutil.Process(next(iter(client.run(os.getpid).values())))

    def kill_worker_after_two_blocks(done, total):
        if done == 2:
            worker_process.kill()

    result = gmm.threshold(create_worker_only_array(MOVIE), axes="TYX")
    result.save(tmp_path / "labels.ome.zarr", progress=kill_worker_after_two_blocks)
    labels = gmm.read(tmp_path / "labels.ome.zarr").data
    assert worker_process.pid not in client.run(os.getpid, on_error="ignore").values()
    np.testing.assert_array_equal(labels, gmm.threshold(MOVIE, axes="TYX").labels)
