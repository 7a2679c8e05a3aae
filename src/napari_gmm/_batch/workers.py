"""Runs the jobs of a batch in other processes: local ones, or the workers of a cluster.

Small images spend most of their time in the interpreter, where threads cannot run in parallel.
"""

import os
import signal
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Event, Semaphore
from typing import Any, Protocol

lazy import loky
lazy from distributed import KilledWorker

from napari_gmm._batch.garbage_collection import reduce_garbage_collection
from napari_gmm._batch.image_job import ImageJob, ImageSummary, import_segmentation
from napari_gmm._errors import ResourceError
from napari_gmm._execution.scheduler import ExecutionContext
from napari_gmm._execution.shared_directory import DirectoryProbe, create_probe
from napari_gmm.io._staging import report_write_errors

# One job runs and one is queued, so that a worker does not idle while its files are published.
JOBS_PER_WORKER = 2
_IDLE_TIMEOUT_SECONDS = 10  # terminates the workers of a parent that was killed
# Prevents scripts in the working directory from shadowing modules in a worker.
_SAFE_PATH_VARIABLE = "PYTHONSAFEPATH"


class JobRunner(Protocol):
    def __call__(self, job: ImageJob, /) -> ImageSummary | None:
        """Run `job` in another process, or return None if the caller must run it.

        Raise Cancelled once the batch is cancelled, and ResourceError if the process dies.
        """


@contextmanager
def start_local_workers(worker_count: int, cancel: Event) -> Iterator[JobRunner]:
    """Start processes with loky, which unlike multiprocessing does not import the main script."""
    free_slots = Semaphore(0)

    def run_job(job: ImageJob) -> ImageSummary | None:
        if not free_slots.acquire(blocking=False):
            return None
        try:
            future = executor.submit(_run_job, job)
        except loky.BrokenProcessPool:
            return None
        try:
            return ExecutionContext(cancel=cancel).wait_for_result(future)
        except loky.BrokenProcessPool:
            raise ResourceError(
                f"A worker process exited while {job.image.path.name} was being segmented, "
                "possibly out of memory. Run again, with fewer threads."
            ) from None
        finally:
            free_slots.release()

    if not worker_count:
        yield run_job
        return
    with _set_safe_path():
        executor = loky.ProcessPoolExecutor(
            worker_count,
            timeout=_IDLE_TIMEOUT_SECONDS,
            initializer=_initialize_worker,
            env={_SAFE_PATH_VARIABLE: "1"},
        )
        for _ in range(worker_count):
            started = executor.submit(import_segmentation)
            started.add_done_callback(lambda _: free_slots.release(JOBS_PER_WORKER))
    try:
        yield run_job
    finally:
        executor.shutdown(kill_workers=True)  # safe, since only the parent publishes files


@contextmanager
def _set_safe_path() -> Iterator[None]:
    """Set PYTHONSAFEPATH for loky's resource tracker, which ignores the executor's `env`."""
    with ExitStack() as stack:
        if _SAFE_PATH_VARIABLE not in os.environ:
            os.environ[_SAFE_PATH_VARIABLE] = "1"
            stack.callback(os.environ.pop, _SAFE_PATH_VARIABLE)
        yield


@contextmanager
def connect_cluster_workers(
    client: Any, staging_directory: Path, cancel: Event
) -> Iterator[JobRunner]:
    """Run whole jobs on the workers that can write to `staging_directory`."""
    with ExitStack() as stack:
        with report_write_errors(staging_directory):
            probe = stack.enter_context(create_probe(staging_directory))

        def run_job(job: ImageJob) -> ImageSummary | None:
            paths = {name: path.resolve() for name, path in job.output_paths.items()}
            job = replace(job, output_paths=paths, is_distributed=False)
            future = client.submit(_run_job_if_shared, job, probe, pure=False)
            try:
                return ExecutionContext(cancel=cancel).wait_for_result(future)
            except KilledWorker as error:
                raise ResourceError(
                    f"{error.allowed_failures + 1} cluster worker(s) died while segmenting "
                    f"{job.image.path.name}, possibly out of memory. Raise the workers' "
                    "memory_limit or check their logs, and run again."
                ) from error
            except CancelledError as error:
                raise ResourceError(
                    f"The cluster cancelled the task for {job.image.path.name}. Check that its "
                    "scheduler is running, and run again."
                ) from error
            finally:
                future.release()  # the scheduler drops the task if it has not started

        yield run_job


class _ProbeCancelEvent(Event):
    """Is set once the client removes `probe`. dask cannot interrupt a task that is running."""

    def __init__(self, probe: DirectoryProbe) -> None:
        super().__init__()
        self._probe = probe

    def is_set(self) -> bool:
        return not self._probe.path.exists()


def _initialize_worker() -> None:
    reduce_garbage_collection()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent process handles Ctrl+C


def _run_job(job: ImageJob) -> ImageSummary:
    return job.write_outputs(1, Event())


def _run_job_if_shared(job: ImageJob, probe: DirectoryProbe) -> ImageSummary | None:
    return job.write_outputs(1, _ProbeCancelEvent(probe)) if probe.is_shared() else None
