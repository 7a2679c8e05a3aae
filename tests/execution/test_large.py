"""Lazy input: chunk read counts and peak memory."""

import os
import pickle
import subprocess
import sys
import tracemalloc
from unittest import mock

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from phantoms import count_chunk_reads, make_ellipsoid, render_movie, render_shaded

import napari_gmm as gmm
from napari_gmm._execution import chunk_cache, spill_file

VOLUME = render_shaded(make_ellipsoid((30, 60, 70), 0.35))


def create_stored_array(kind, array, directory):
    if kind == "memmap":
        np.save(directory / "image.npy", array)
        return np.load(directory / "image.npy", mmap_mode="r")
    store = zarr.create_array(directory / "image.zarr", data=array, chunks=(2, 25, 30))
    return store if kind == "zarr" else xr.DataArray(da.from_zarr(store), dims=("t", "y", "x"))


@pytest.mark.parametrize("kind", ["zarr", "memmap", "xarray"])
def test_stored_arrays_return_dask_outputs(method, kind, tiles, tmp_path):
    expected = method(render_movie(3), axes="TYX").labels
    tiles(2048)
    labels = method(create_stored_array(kind, render_movie(3), tmp_path), axes="TYX").labels
    assert isinstance(labels, da.Array)
    np.testing.assert_array_equal(labels, expected)


def test_memory_map_is_pickled_by_path(tmp_path):
    view = create_stored_array("memmap", render_movie(40), tmp_path)[5:, ::-1, 3:]
    payload = pickle.dumps(gmm.threshold(view, axes="TYX", time="independent").labels)
    assert len(payload) < view.nbytes / 10
    np.testing.assert_array_equal(pickle.loads(payload)[2], gmm.threshold(np.array(view[2])).labels)


@pytest.mark.parametrize("is_tiled", [False, True])
def test_computing_one_frame_reads_only_its_chunks(method, tiles, is_tiled):
    tiles(2048 if is_tiled else 10**6)
    lazy, reads = count_chunk_reads(render_movie(6), (1, 32, 40))
    labels = method(lazy, axes="TYX", time="independent").labels
    assert not reads
    labels[4].compute()
    assert reads == {(4, y, x): 1 for y in (0, 1) for x in (0, 1)}


@pytest.mark.parametrize("radius", [0, 0.3])
def test_one_frame_reads_five_reference_frames_by_default(method, radius):
    movie = render_shaded(np.stack([make_ellipsoid((64, 80), radius)] * 41))
    lazy, reads = count_chunk_reads(movie, (1, -1, -1))
    labels = method(lazy, axes="TYX").labels
    assert not reads
    labels[7].compute()
    assert reads == {(index, 0, 0): 1 for index in (0, 7, 10, 20, 30, 40)}


def test_reference_frames_larger_than_cache_are_sampled_once(tiles, monkeypatch):
    tiles(1024)
    monkeypatch.setattr(chunk_cache, "MAX_CACHE_BYTES", 1000)
    lazy, reads = count_chunk_reads(render_movie(30, (32, 64)), (1, -1, -1))
    gmm.threshold(lazy, axes="TYX").stream(["labels"])
    assert set(reads.values()) == {2}


@pytest.mark.parametrize("time", [None, "independent", "shared", "smooth"])
@pytest.mark.parametrize("chunks", [(1, -1, -1), (7, 30, 30)])
def test_time_series_is_read_once_for_all_outputs(method, time, chunks):
    lazy, reads = count_chunk_reads(render_movie(20), chunks)
    result = method(lazy, axes="TYX", time=time)
    result.stream(result.outputs, histograms=True)
    assert len(result.frames) == len(list(result.histogram)) == 20
    assert result.model.fits
    assert set(reads.values()) == {1}


def test_dask_outputs_computed_together_share_one_read(method):
    lazy, reads = count_chunk_reads(render_movie(4), (1, -1, -1))
    result = method(lazy, axes="TYX")
    labels, _ = da.compute(result.labels, result.memberships)
    assert [frame.sizes[1] for frame in result.frames] == labels.sum((1, 2)).tolist()
    assert set(reads.values()) == {1}


@pytest.mark.parametrize("chunks", [(1, -1, -1), (8, 16, 16)])
def test_volume_larger_than_cache_is_read_twice(method, tiles, monkeypatch, chunks):
    expected = method(VOLUME, axes="ZYX").labels
    tiles(30_000)
    monkeypatch.setattr(chunk_cache, "MAX_CACHE_BYTES", 20_000)
    lazy, reads = count_chunk_reads(VOLUME, chunks)
    labels = np.empty_like(expected)
    method(lazy, axes="ZYX").stream({"labels": labels})
    np.testing.assert_array_equal(labels, expected)
    assert set(reads.values()) == {2}


def test_spill_failure_disables_spilling_and_preserves_labels(tiles, monkeypatch):
    expected = gmm.threshold(VOLUME, axes="ZYX").labels
    tiles(30_000)
    monkeypatch.setattr(chunk_cache, "MAX_CACHE_BYTES", 20_000)
    monkeypatch.setattr(
        spill_file.SpillFile, "write_array", mock.Mock(side_effect=OSError(28, "No space"))
    )
    np.testing.assert_array_equal(
        gmm.threshold(da.from_array(VOLUME, 20), axes="ZYX").labels, expected
    )
    assert spill_file.SpillFile.write_array.call_count == 1


def test_shared_dask_dependency_is_computed_once():
    lazy, reads = count_chunk_reads(render_movie(12), (1, -1, -1))
    gmm.threshold(lazy / lazy.max(), axes="TYX").stream(["labels"])
    assert set(reads.values()) == {2}


def test_long_time_series_reads_only_requested_frame(method):
    frame = render_shaded(make_ellipsoid((64, 64)))
    lazy, reads = count_chunk_reads(frame[None], -1)
    movie = da.broadcast_to(lazy, (10_000, 64, 64), (1, 64, 64))
    labels = method(movie, axes="TYX", time="independent").labels
    np.testing.assert_array_equal(labels[7_777], method(frame).labels)
    assert sum(reads.values()) == 1


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_peak_memory_is_independent_of_frame_count():
    frame = render_shaded(make_ellipsoid((512, 512)))

    def stream_labels(frame_count):
        lazy = da.arange(frame_count, chunks=1, dtype=np.uint16)[:, None, None] + frame
        gmm.threshold(lazy, axes="TYX", threads=1).stream(["labels"])

    stream_labels(1)
    long_series_bytes = measure_peak_bytes(lambda: stream_labels(90))
    short_series_bytes = measure_peak_bytes(lambda: stream_labels(30))
    assert long_series_bytes < short_series_bytes + 10 * frame.nbytes


def test_oversized_requests_raise_before_computing(method):
    huge_movie = np.broadcast_to(np.uint8(1), (2**20, 2**10, 2**13))
    with pytest.raises(gmm.ResourceError, match="more memory than is free"):
        method(huge_movie, axes="TYX")
    with pytest.raises(gmm.InputError, match="above the limit"):
        method(np.broadcast_to(np.uint8(1), (2**30, 2**30)))


PREAMBLE = """
import numpy as np, napari_gmm as gmm
frame = np.random.default_rng(0).normal(100, 5, (256, 256)).astype(np.uint8)
frame[50:150, 50:150] += 90
"""


def run_script(code, **environment):
    process = subprocess.run(
        [sys.executable, "-c", PREAMBLE + code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="needs an address-space limit")
def test_address_space_limit_rejects_allocation_but_allows_streaming():
    stdout = run_script("""
import psutil, resource
first = gmm.threshold(frame, threads=1)
first.memberships
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**27,) * 2)
result = first.model.prepare(np.broadcast_to(frame, (400, 256, 256)), axes="TYX", threads=1)
try:
    result.memberships
except gmm.InputError as error:
    print(error)
result.stream(["memberships"])
print(len(result.model.fits))
""")
    assert "would take 0.2 GiB" in stdout
    assert stdout.endswith("400\n")


def test_concurrent_runs_succeed_with_numba_workqueue_layer():
    stdout = run_script(
        """
from concurrent.futures import ThreadPoolExecutor
def measure_area(method):
    return method(np.stack([frame] * 4), axes="TYX", threads=2).labels.sum() / 4
print(*ThreadPoolExecutor(4).map(measure_area, [gmm.threshold, gmm.local_gmm] * 2))
""",
        NUMBA_THREADING_LAYER="workqueue",
    )
    assert list(map(float, stdout.split())) == pytest.approx([10_000] * 4, rel=0.01)


def test_threshold_runs_without_writable_kernel_cache():
    stdout = run_script("""
from numba.core import caching
def raise_permission_error(self):
    raise PermissionError("read-only file system")
caching._CacheLocator.ensure_cache_path = raise_permission_error
noise_free = np.where(frame > 145, 190, 100).astype(np.uint8)  # compiles fewer kernels
print(gmm.threshold(noise_free).labels.sum())
""")
    assert int(stdout) == pytest.approx(10_000, rel=0.01)
