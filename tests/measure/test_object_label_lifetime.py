"""The object labels of a lazy result stay valid in other processes, or raise InputError."""

import copy
import gc
import os
import pickle
import shutil
import subprocess
import sys
import tempfile

import dask.array as da
import numpy as np
import pytest
from distributed import Client

import napari_gmm as gmm

IMAGE = np.kron(np.eye(4, dtype=np.uint8)[::-1] * [1, 0, 1, 1], np.ones((8, 8))).astype(np.uint8)
SCRIPT_PREAMBLE = """
import os, pickle, sys
import dask.array as da, numpy as np, napari_gmm as gmm
image = np.zeros((32, 32), np.uint8)
image[8:16, 8:16] = 1
labels = gmm.prepare(da.from_array(image), gmm.ThresholdSettings()).objects(labels=image).labels
"""


def find_objects(as_array=da.from_array):
    movie = np.stack([IMAGE, 0 * IMAGE, IMAGE])
    return gmm.prepare(as_array(movie), gmm.ThresholdSettings(axes="TYX")).objects(labels=movie)


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("clone", [lambda value: pickle.loads(pickle.dumps(value)), copy.deepcopy])
def test_copied_labels_stay_valid_after_original_is_deleted(temporary_directory, clone):
    objects = clone(find_objects())
    gc.collect()
    np.testing.assert_array_equal(objects.labels, find_objects(np.asarray).labels, strict=True)
    del objects
    gc.collect()
    assert not list(temporary_directory.iterdir())


def test_cluster_computes_labels_after_original_is_deleted(temporary_directory):
    labels = find_objects().labels
    expected = labels.compute()
    options = {"processes": False, "n_workers": 1, "dashboard_address": None}
    with Client(**options) as client:
        persisted = labels.persist()
        future = client.compute(labels[2] + 1)
        del labels
        gc.collect()
        np.testing.assert_array_equal(persisted.compute(), expected)
        np.testing.assert_array_equal(future.result(), expected[2] + 1)


@pytest.mark.parametrize("read_labels", [np.asarray, pickle.dumps])
def test_removed_store_raises_input_error(temporary_directory, read_labels):
    labels = find_objects().labels
    for path in temporary_directory.iterdir():
        shutil.rmtree(path)
    with pytest.raises(gmm.InputError, match="has been removed"):
        read_labels(labels)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_store_lifetime_equals_process_lifetime(temporary_directory):
    script = f"""{SCRIPT_PREAMBLE}
if not (child_pid := os.fork()):
    sys.exit()
os.waitpid(child_pid, 0)
pickle.dump(labels, sys.stdout.buffer)
sys.stdout.flush()
sys.stdin.read()
"""
    unrelated_directory = temporary_directory / "napari-gmm-demo"
    unrelated_directory.mkdir()
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        labels = pickle.load(process.stdout)
        live_paths = set(temporary_directory.rglob("*"))
        find_objects()
        gc.collect()
        assert set(temporary_directory.rglob("*")) == live_paths
        process.kill()
    find_objects()
    gc.collect()
    assert list(temporary_directory.iterdir()) == [unrelated_directory]
    assert labels.sum().compute() == 64


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_objects_under_memory_limit_succeeds_or_raises_input_error(temporary_directory):
    script = f"""{SCRIPT_PREAMBLE}
import psutil, resource
movie = np.zeros((48, 1024, 1024), np.uint8)
movie[:, 8:16, 8:16] = 1
result = gmm.prepare(movie, gmm.ThresholdSettings(axes="TYX", thresholds=[0.5]), threads=1)
result.frames
for headroom in (2**20, 150 * 2**20):
    limit = psutil.Process().memory_info().vms + headroom
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    try:
        print(len(result.objects(labels=movie)))
    except gmm.InputError as error:
        print(error)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    low_limit_output, high_limit_output = process.stdout.splitlines()
    assert low_limit_output == "48" or "not enough memory" in low_limit_output
    assert high_limit_output == "48"
