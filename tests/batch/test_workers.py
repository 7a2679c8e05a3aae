"""Jobs in local worker processes and on a cluster: results, dead workers and cancellation."""

import os
import time
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import tifffile
from file_helpers import read_summary, run_command, write_tiff
from phantoms import render_block

import napari_gmm as gmm
from napari_gmm._batch import scheduling, workers
from napari_gmm._batch.image_job import ImageJob
from napari_gmm._errors import ResourceError
from napari_gmm.batch import run_batch

TIMEOUT_SECONDS = 120  # includes the start of a worker process
MAX_STOP_SECONDS = 20


def wait_until(condition):
    """Return the first truthy value of `condition()`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


@pytest.fixture
def force_local_worker(monkeypatch):
    """Start one worker for 2 or more images, and retry each job until that worker is idle."""

    @contextmanager
    def start_local_workers(worker_count, cancel):
        def run_job(job):
            return wait_until(lambda: try_job(job) or cancel.is_set())

        assert worker_count == 1
        with workers.start_local_workers(worker_count, cancel) as try_job:
            yield run_job

    monkeypatch.setattr(scheduling, "IMAGES_PER_WORKER", 2)
    monkeypatch.setattr(scheduling, "start_local_workers", start_local_workers)


@pytest.fixture
def cluster():
    """Two workers in this process, so that monkeypatches apply to them. No task is retried."""
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={
            "dashboard": False,
            "dashboard_address": "127.0.0.1:0",
            "allowed_failures": 0,
        },
    ) as cluster:
        yield cluster


def test_small_images_run_in_worker_process(
    output_directory, monkeypatch, capsys, force_local_worker
):
    for index in range(4):
        write_tiff(f"in/{index}.tif", index)
    tifffile.imwrite("in/4.tif", np.zeros((8, 8), np.complex64))
    local_jobs = []
    Path("signal.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.setattr(ImageJob, "write_outputs", lambda job, *_: local_jobs.append(job))
    assert run_command("threshold", "in", "-o", output_directory, "--threads", 2) == 1
    assert "complex" in capsys.readouterr().err
    assert local_jobs == []
    for index in range(4):
        labels = tifffile.imread(output_directory / f"{index}_labels.tif")
        np.testing.assert_array_equal(labels, gmm.threshold(render_block(shift=index)).labels)


def test_dead_local_worker_raises_resource_error():
    job = SimpleNamespace(
        image=SimpleNamespace(path=Path("a.tif")), write_outputs=lambda *_: os._exit(1)
    )
    with workers.start_local_workers(1, Event()) as run_job:
        with pytest.raises(ResourceError, match=r"exited while a\.tif"):
            wait_until(lambda: run_job(job))
        assert run_job(job) is None  # the remaining jobs run in the parent process


def test_keyboard_interrupt_terminates_busy_local_worker(
    tmp_path, output_directory, monkeypatch, force_local_worker
):
    inputs = [write_tiff("a.tif"), write_tiff("b.tif")]
    pid_directory = tmp_path / "pids"
    pid_directory.mkdir()
    interrupt_times = []
    sleep_seconds = TIMEOUT_SECONDS

    def sleep_in_worker(job):
        (pid_directory / str(os.getpid())).touch()
        time.sleep(sleep_seconds)

    def interrupt_after_start(done, total):
        if any(pid_directory.iterdir()):
            interrupt_times.append(time.monotonic())
            raise KeyboardInterrupt

    monkeypatch.setattr(workers, "_run_job", sleep_in_worker)
    settings = gmm.ThresholdSettings()
    with pytest.raises(KeyboardInterrupt):
        run_batch(inputs, output_directory, settings, threads=2, progress=interrupt_after_start)
    assert time.monotonic() - interrupt_times[0] < MAX_STOP_SECONDS
    (pid_file,) = pid_directory.iterdir()
    assert not psutil.pid_exists(int(pid_file.name))
    assert read_summary(output_directory) == []


def test_scheduler_flag_submits_jobs_to_cluster(output_directory, cluster):
    write_tiff("m.tif", shape=(5, 40, 48), compression="zlib")
    flags = ["--axes", "TYX", "--format", "zarr", "--scheduler", cluster.scheduler_address]
    assert run_command("threshold", "m.tif", "-o", output_directory, *flags) == 0
    assert cluster.scheduler.n_tasks >= 1  # the whole file is one task
    expected = gmm.threshold(render_block((5, 40, 48)), axes="TYX").labels
    np.testing.assert_array_equal(gmm.read(output_directory / "m_labels.ome.zarr").data, expected)


def test_killed_cluster_worker_fails_only_its_image(output_directory, monkeypatch, cluster):
    from distributed import get_worker

    write_outputs = ImageJob.write_outputs

    def kill_worker_for_b(job, *arguments):
        if job.result_name == "a":
            return write_outputs(job, *arguments)
        wait_until((output_directory / "a_labels.tif").exists)
        remove_worker = cluster.scheduler.remove_worker
        cluster.sync(remove_worker, get_worker().address, stimulus_id="test", close=False)
        return None

    monkeypatch.setattr(ImageJob, "write_outputs", kill_worker_for_b)
    inputs = [write_tiff("a.tif"), write_tiff("b.tif")]
    with cluster.get_client():
        report = run_batch(inputs, output_directory, gmm.ThresholdSettings())
    (failure,) = report.failures
    assert failure.message.startswith("1 cluster worker(s) died while segmenting b.tif")
    assert [row["status"] for row in read_summary(output_directory)] == ["ok", "failed"]


def test_progress_exception_cancels_running_cluster_job(output_directory, monkeypatch, cluster):
    job_started = Event()
    job_cancelled = Event()

    def block_until_cancelled(job, threads, cancel):
        job_started.set()
        wait_until(cancel.is_set)
        job_cancelled.set()

    def raise_after_start(done, total):
        if job_started.is_set():
            raise TimeoutError

    monkeypatch.setattr(ImageJob, "write_outputs", block_until_cancelled)
    inputs = [write_tiff("a.tif")]
    start_time = time.monotonic()
    with cluster.get_client():
        with pytest.raises(TimeoutError):
            run_batch(inputs, output_directory, gmm.ThresholdSettings(), progress=raise_after_start)
        assert job_cancelled.wait(MAX_STOP_SECONDS)
    assert time.monotonic() - start_time < MAX_STOP_SECONDS
    assert read_summary(output_directory) == []
