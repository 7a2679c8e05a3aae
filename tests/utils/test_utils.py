"""Error handling of the thread pool, the CSV writer and the tracing of Zarr stores."""

import errno
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import napari_gmm as gmm
from napari_gmm._utils import threads
from napari_gmm._utils.array_origin import get_zarr_directory
from napari_gmm._utils.memory_errors import report_memory_errors


def test_worker_thread_error_stops_remaining_items(monkeypatch):
    calling_thread = threading.current_thread()
    both_started = threading.Barrier(2, timeout=60)
    started_items = []

    def process_item(item):
        started_items.append(item)
        if item < 2:
            both_started.wait()
        if threading.current_thread() is not calling_thread:
            raise ZeroDivisionError
        pool.submit(int).result()  # the pool's only thread is free once the error has propagated

    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(threads, "_get_thread_pool", lambda: pool)
        with pytest.raises(ZeroDivisionError):
            threads.map_in_threads(process_item, range(10), 2)
    assert sorted(started_items) == [0, 1]


def test_csv_columns_of_unequal_length_are_rejected(tmp_path):
    with pytest.raises(gmm.InputError, match=r"differ in length: .*'area': 1"):
        gmm.write_csv(tmp_path / "a.csv", {"label": [1, 2], "area": [5]})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("error_number", "expected_class"),
    [(errno.ENOSPC, gmm.ResourceError), (errno.EROFS, gmm.InputError)],
)
def test_write_error_class_depends_on_errno(tmp_path, monkeypatch, error_number, expected_class):
    def fail_write(*arguments, **options):
        raise OSError(error_number, "Write failed")

    monkeypatch.setattr(Path, "write_text", fail_write)
    with pytest.raises(gmm.InputError, match="Cannot write") as raised:
        gmm.write_csv(tmp_path / "a.csv", {"label": [1]})
    assert raised.type is expected_class


def test_memory_error_raises_resource_error():
    with pytest.raises(gmm.ResourceError, match="memory to save"), report_memory_errors("save"):
        raise MemoryError


@pytest.mark.parametrize(
    ("protocol", "expected"),
    [(("file", "local"), Path("data/0")), ("file", Path("data/0")), ("filecache", None)],
)
def test_only_file_protocol_has_local_zarr_directory(protocol, expected):
    store = SimpleNamespace(fs=SimpleNamespace(protocol=protocol), path="data")
    assert get_zarr_directory(SimpleNamespace(store=store, path="0")) == expected
