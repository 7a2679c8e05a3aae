"""Threads, forks, dask's options and the kernel cache, each in a separate process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import napari_gmm as gmm

PREAMBLE = """
import numpy as np, napari_gmm as gmm
image = np.random.default_rng(0).normal(100, 5, (256, 256)).astype(np.uint8)
image[50:150, 50:150] += 90
"""


def run_python(code, **environment):
    process = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def test_lazy_result_computes_during_concurrent_distributed_import():
    code = """
import sys, threading, zarr
result = gmm.threshold(zarr.array(image))
threading.Thread(target=__import__, args=("distributed",)).start()
while "distributed" not in sys.modules:
    pass
print(result.frames[0].status)
"""
    assert run_python(PREAMBLE + code) == "ok"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_releases_input_arrays():
    code = """
import gc, os, weakref
large = np.tile(image, (8, 8))
gmm.threshold(large, threads=2)
if os.fork() == 0:
    copy = large.copy()
    reference = weakref.ref(copy)
    gmm.threshold(copy, threads=2)
    del copy
    gmm.threshold(large, threads=2)
    gc.collect()
    os._exit(reference() is not None)
print(os.wait()[1])
"""
    assert run_python(PREAMBLE + code) == "0"


def test_dask_query_planning_preserves_outputs():
    code = """
import dask.array as da
movie = np.stack([image, image.T, image[::-1]])
expected = gmm.threshold(movie, axes="TYX")
actual = gmm.threshold(da.from_array(movie, (1, 100, 100))[:, ::-1][:, ::-1] + 0, axes="TYX")
assert np.array_equal(actual.labels.compute(), expected.labels)
assert np.array_equal(actual.memberships[1, 2].compute(), expected.memberships[1, 2])
assert np.array_equal(actual.objects().labels.compute(), expected.objects().labels)
"""
    run_python(PREAMBLE + code, DASK_ARRAY__QUERY_PLANNING="True")


@pytest.fixture
def run_kernels(tmp_path):
    """Return a function that runs a kernel whose callee, in another file, returns a value."""
    (kernel_file,) = Path(gmm.__file__).parent.rglob("kernel.py")
    parts = kernel_file.with_suffix("").relative_to(Path(gmm.__file__).parents[1]).parts
    header = f"from {'.'.join(parts)} import kernel\n"
    (tmp_path / "caller.py").write_text(
        f"{header}from callee import get_value\n@kernel\ndef call(): return get_value()\n"
    )

    def run_kernel(value):
        (tmp_path / "callee.py").write_text(f"{header}@kernel\ndef get_value(): return {value}\n")
        code = "from caller import call; print(call(), len(call.stats.cache_hits))"
        cache = str(tmp_path / "cache")
        return run_python(code, PYTHONPATH=str(tmp_path), NUMBA_CACHE_DIR=cache).split()

    return run_kernel


def test_kernel_cache_recompiles_after_corruption_or_callee_change(run_kernels, tmp_path):
    assert run_kernels(1) == ["1", "0"]
    assert run_kernels(22) == ["22", "0"]
    for pattern in ("*.nbi", "*.nbc"):
        files = list((tmp_path / "cache").rglob(pattern))
        assert files
        for path in files:
            path.write_bytes(b"")
        assert run_kernels(22) == ["22", "0"]
    assert run_kernels(22) == ["22", "1"]
