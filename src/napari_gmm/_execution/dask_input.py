"""Computes single chunks of a dask array on the calling thread, independent of the graph size.

`array.blocks[index].compute()` culls and optimizes the whole graph on each call: on a stack of
2,000 delayed frames it takes 265 ms per chunk, against 0.3 ms for this reader.
"""

from collections import Counter
from functools import partial
from itertools import chain
from typing import Any

import dask
import numpy as np
from dask.core import get_dependencies
from dask.task_spec import DataNode
lazy from distributed import Future, worker_client

from napari_gmm._core.tile import Index
from napari_gmm._execution.scheduler import is_on_worker
from napari_gmm._execution.thread_safe_cache import ThreadSafeCache

_MIN_SHARED_DEPENDENTS = 8
_MAX_CACHED_NODES = 64


class DaskChunkReader:
    """Caches the nodes that many chunks depend on, such as the mean in `movie - movie.mean(0)`."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self._graph: ThreadSafeCache[tuple[dict, dict, set]] = ThreadSafeCache(1)
        self._shared_nodes: ThreadSafeCache[DataNode] = ThreadSafeCache(_MAX_CACHED_NODES)

    def __call__(self, chunk_index: Index) -> np.ndarray:
        return np.asarray(self._compute_key((self._array.name, *chunk_index)))

    def _materialize_graph(self) -> tuple[dict, dict, set]:
        tasks = dict(self._array.__dask_graph__())
        dependencies = {key: get_dependencies(tasks, key) for key in tasks}
        dependent_counts = Counter(chain.from_iterable(dependencies.values()))
        shared_keys = {
            key
            for key, count in dependent_counts.items()
            if count >= _MIN_SHARED_DEPENDENTS and dependencies[key]
        }
        return tasks, dependencies, shared_keys

    def _compute_key(self, target_key: Any) -> Any:
        tasks, dependencies, shared_keys = self._graph.get_or_compute(None, self._materialize_graph)
        graph = {}
        pending = [target_key]
        while pending:
            key = pending.pop()
            if key in graph:
                continue
            if key in shared_keys and key != target_key:
                graph[key] = self._shared_nodes.get_or_compute(
                    key, partial(self._compute_data_node, key)
                )
            elif hasattr(tasks[key], "bind_client"):
                graph[key] = DataNode(key, _fetch_future(tasks[key]))
            else:
                graph[key] = tasks[key]
                pending.extend(dependencies[key])
        return dask.get(graph, target_key, callbacks=())

    def _compute_data_node(self, key: Any) -> DataNode:
        return DataNode(key, self._compute_key(key))


def _fetch_future(future: Any) -> Any:
    """Return the value of a chunk that was persisted on a cluster."""
    if not is_on_worker():
        return future.result()
    with worker_client() as client:  # frees this task's slot, which the chunk may be waiting for
        return client.submit(_return_argument, Future(future.key, client), pure=False).result()


def _return_argument(value: Any) -> Any:
    return value
