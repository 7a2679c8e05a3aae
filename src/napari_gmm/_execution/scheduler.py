"""Submits tasks to dask: its threaded scheduler by default, or the active distributed client."""

import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import batched
from threading import Event
from typing import Any

lazy from dask.local import get_async
lazy from distributed import KilledWorker

from napari_gmm._errors import Cancelled, ResourceError
from napari_gmm._execution.shared_value import SharedValue, load_shared_value
from napari_gmm._utils.threads import cancel_check

ProgressCallback = Callable[[int, int], object]

# Tasks are submitted in windows, because dask keeps every result until it is consumed.
_MAX_PENDING_BYTES = 2**29
_MAX_TASKS_PER_THREAD = 32
# With one task per thread, a finished thread would idle until the caller's thread gets the GIL.
_SUBMITTED_TASKS_PER_THREAD = 4
_CANCEL_POLL_SECONDS = 0.1


def _import_distributed_if_in_use() -> Any:
    """Return dask.distributed if anything has started to import it, and otherwise None."""
    # Unlike a lookup in sys.modules, the import waits for another thread to finish initializing it.
    return import_module("distributed") if sys.modules.get("distributed") else None


def is_on_worker() -> bool:
    """Return whether this thread is running a task of a dask.distributed cluster."""
    distributed = _import_distributed_if_in_use()
    return distributed is not None and hasattr(distributed.worker.thread_state, "execution_state")


def get_active_client() -> Any:
    """Return the default dask.distributed client, or None if there is none or on a worker."""
    if (distributed := _import_distributed_if_in_use()) is None or is_on_worker():
        return None
    try:
        return distributed.default_client()
    except ValueError:
        return None


@dataclass(frozen=True)
class ExecutionContext:
    """The thread count or cluster client that runs tasks, and their cancel event."""

    threads: int = 1
    cancel: Event | None = None
    client: Any = None
    on_tile_sampled: Callable[[], None] = lambda: None  # called for each tile that has been sampled

    def check_cancelled(self) -> None:
        """Raise Cancelled if `cancel` is set."""
        if self.cancel is not None and self.cancel.is_set():
            raise Cancelled("The run was cancelled.")

    def run_task[Item, Value](
        self, task: Callable[[Item, ExecutionContext], Value], item: Item
    ) -> Value:
        """Return `task(item, self)`. `cancel` is checked before it, and between its subtiles."""
        self.check_cancelled()
        with cancel_check.set(self.check_cancelled):
            return task(item, self)

    def run_tasks[Item, Value](
        self,
        task: Callable[[Item, ExecutionContext], Value],
        items: Iterable[Item],
        on_result: Callable[[Value], object],
        *,
        item_count: int,
        working_bytes: int,
        result_bytes: int,
    ) -> None:
        """Run `task(item, context)` for each item.

        `on_result` is called on this thread, in the order of `items`. `item_count` may be an upper
        bound. `working_bytes` is the memory of one running task, and `result_bytes` of its result.
        """
        max_results = _MAX_PENDING_BYTES // max(result_bytes, 1)
        if self.client is not None:
            self._run_on_cluster(task, items, on_result, max_results)
            return
        max_running = max(_MAX_PENDING_BYTES // max(working_bytes, 1), 2)
        thread_count = max(min(self.threads, item_count, max_running), 1)
        task_context = ExecutionContext(max(self.threads // thread_count, 1), self.cancel)
        if thread_count == 1:  # nothing to schedule, and importing dask would delay a first result
            for item in items:
                on_result(task_context.run_task(task, item))
            return
        # A pool per call: dask's default one hangs after a fork, and leaves tasks running on error.
        pool = ThreadPoolExecutor(thread_count)
        try:
            for window in batched(items, _get_window_size(thread_count, max_results), strict=False):
                calls = [partial(task_context.run_task, task, item) for item in window]
                self._run_in_threads(calls, on_result, pool, thread_count)
        finally:
            pool.shutdown(cancel_futures=True)

    def _run_in_threads(
        self,
        calls: Sequence[Callable[[], Any]],
        on_result: Callable[[Any], object],
        pool: ThreadPoolExecutor,
        thread_count: int,
    ) -> None:
        results: dict[int, Any] = {}
        next_index = 0

        def run_call(index: int) -> None:
            results[index] = calls[index]()  # not returned, or dask would keep it until the end

        def deliver_results(*_: Any) -> None:
            nonlocal next_index
            while next_index in results:
                self.check_cancelled()
                on_result(results.pop(next_index))
                next_index += 1

        graph = {_get_task_key(index): (run_call, index) for index in range(len(calls))}
        get_async(
            pool.submit,
            _SUBMITTED_TASKS_PER_THREAD * thread_count,
            graph,
            list(graph),
            callbacks=[(None, None, None, deliver_results, None)],  # posttask, on this thread
            chunksize=1,
        )

    def _run_on_cluster(
        self,
        task: Callable[[Any, ExecutionContext], Any],
        items: Iterable[Any],
        on_result: Callable[[Any], object],
        max_results: int,
    ) -> None:
        # Sent once. A task's result, unlike scattered data, is computed again if its worker dies.
        remote_task = self.client.submit(
            load_shared_value, SharedValue(task).serialize(), pure=False
        )
        thread_count = max(sum(self.client.nthreads().values()), 1)
        window_size = _get_window_size(thread_count, max_results * thread_count // 2)
        for window in batched(items, window_size, strict=False):
            futures = [
                self.client.submit(_call_on_worker, remote_task, item, pure=False, priority=-index)
                for index, item in enumerate(window)
            ]
            futures.reverse()
            try:
                while futures:
                    result = self._wait_for_cluster(futures[-1])
                    futures.pop()
                    on_result(result)
            finally:
                self.client.cancel(futures)

    def wait_for_result(self, future: Any) -> Any:
        """Return the result of any `future`. `cancel` is polled, as no worker may be alive."""
        self.check_cancelled()
        while not future.done():
            with suppress(TimeoutError):
                future.exception(_CANCEL_POLL_SECONDS)
            self.check_cancelled()
        return future.result()

    def _wait_for_cluster(self, future: Any) -> Any:
        try:
            return self.wait_for_result(future)
        except KilledWorker as error:
            raise ResourceError(
                f"{error.allowed_failures + 1} cluster worker(s) died while running one task, "
                "possibly out of memory. Raise the workers' memory_limit or check their logs, and "
                "run again."
            ) from error


def _get_window_size(thread_count: int, max_results: int) -> int:
    return thread_count * min(max(max_results // thread_count, 1), _MAX_TASKS_PER_THREAD)


def _get_task_key(index: int) -> str:
    """Return a task key. dask starts independent tasks in descending order of their keys."""
    return f"napari-gmm-task-{10**6 - index:07d}"


def _call_on_worker(task: SharedValue[Callable[[Any, ExecutionContext], Any]], item: Any) -> Any:
    return task.value(item, ExecutionContext())
