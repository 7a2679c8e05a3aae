"""Schedules the images of a batch: small ones in parallel, and then large ones sequentially."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Event, Semaphore, Thread
from typing import Literal

from napari_gmm._batch.image_job import ImageJob, ImageSummary
from napari_gmm._batch.image_task import ImageTask
from napari_gmm._batch.workers import (
    JOBS_PER_WORKER,
    JobRunner,
    connect_cluster_workers,
    start_local_workers,
)
from napari_gmm._errors import Cancelled, InputError
from napari_gmm._execution.scheduler import ExecutionContext, ProgressCallback, get_active_client
from napari_gmm.io._image import MAX_EAGER_READ_BYTES

IMAGES_PER_WORKER = 40  # with fewer, the batch would finish before another process had started
_PROGRESS_INTERVAL_SECONDS = 0.1
_PROGRESS_UNITS_PER_IMAGE = 100
_MAX_IN_FLIGHT_BYTES = 2**31  # for all small images together, whatever the core count
_BYTES_PER_PIXEL = 16


@dataclass(frozen=True)
class ImageStatus:
    """The result of a batch for one image.

    Attributes
    ----------
    path : Path
        The absolute path of the input file.
    position : int or None
        The 1-based position, in a file of several images.
    status : {"done", "kept", "failed"}
        "kept" means that the outputs were already up to date.
    message : str
        The error message of a failure. Otherwise, any notices about the image.
    position_name : str or None
        The well, in a plate.
    result_name : str or None
        The stem of the output files. None if the file could not be opened.
    keeps_earlier_rows : bool
        Whether another version wrote the existing outputs from the same inputs and settings.
        Their rows then stay in summary.csv, even if the status is "failed".
    """

    path: Path
    position: int | None
    status: Literal["done", "kept", "failed"]
    message: str = ""
    position_name: str | None = None
    result_name: str | None = None
    keeps_earlier_rows: bool = False

    def __str__(self) -> str:
        position = self.position_name or self.position
        location = f"{self.path}, position {position}" if position else self.path
        return f"{location}: {self.message or self.status}"


def run_tasks(
    tasks: list[ImageTask],
    threads: int,
    progress: ProgressCallback,
    on_status: Callable[[ImageStatus], None],
) -> None:
    """Run `tasks` in a background thread. `progress` and `on_status` are called on this thread."""
    scheduler = _TaskScheduler(threads)
    total_units = _PROGRESS_UNITS_PER_IMAGE * max(len(tasks), 1)
    thread = Thread(target=scheduler.run_all_tasks, args=[tasks])
    thread.start()
    try:
        finished_count = 0
        done_units = 0
        while finished_count < len(tasks):
            finished_images = finished_count + scheduler.get_partial_progress()
            # The partial progress of an image resets before its status is dequeued.
            done_units = max(done_units, int(_PROGRESS_UNITS_PER_IMAGE * finished_images))
            progress(done_units, total_units)
            try:
                status = scheduler.statuses.get(timeout=_PROGRESS_INTERVAL_SECONDS)
            except Empty:
                continue
            if isinstance(status, BaseException):
                raise status
            on_status(status)
            finished_count += 1
    finally:
        scheduler.cancel.set()
        thread.join()
    progress(_PROGRESS_UNITS_PER_IMAGE * len(tasks), total_units)


class _TaskScheduler:
    """Runs tasks until `cancel` is set, and queues their statuses or a fatal exception."""

    def __init__(self, threads: int) -> None:
        self.cancel = Event()
        self.statuses = SimpleQueue[ImageStatus | BaseException]()
        self._context = ExecutionContext(threads, self.cancel)
        self._local_slots = Semaphore(1)  # limits the jobs that run in this process
        self._exclusive_task: ImageTask | None = None  # running, with no other task in parallel

    def get_partial_progress(self) -> float:
        task = self._exclusive_task
        return 0.0 if task is None else task.completed_fraction

    def run_all_tasks(self, tasks: list[ImageTask]) -> None:
        try:
            small_tasks = [task for task in tasks if task.image.data.nbytes <= MAX_EAGER_READ_BYTES]
            large_tasks = [task for task in tasks if task.image.data.nbytes > MAX_EAGER_READ_BYTES]
            if small_tasks:
                self._run_in_parallel(small_tasks)
            for task in large_tasks:
                self._context.check_cancelled()
                self._exclusive_task = task
                self._run_task(None, task, self._context)
        except BaseException as error:
            self.statuses.put(error)

    def _run_in_parallel(self, tasks: list[ImageTask]) -> None:
        task_bytes = _BYTES_PER_PIXEL * max(task.image.data.size for task in tasks)
        max_parallel = min(len(tasks), max(_MAX_IN_FLIGHT_BYTES // max(task_bytes, 1), 1))
        context = self._context
        queued_count = 0
        if (client := get_active_client()) is not None:
            max_parallel = min(max_parallel, max(sum(client.nthreads().values()), 1))
            context = ExecutionContext(max_parallel, self.cancel)  # a thread waits for each job
            workers = connect_cluster_workers(
                client, tasks[0].context.provenance.directory, self.cancel
            )
        else:
            max_parallel = min(max_parallel, context.threads)
            worker_count = min(max_parallel - 1, len(tasks) // IMAGES_PER_WORKER)
            workers = start_local_workers(worker_count, self.cancel)
            queued_count = worker_count * (JOBS_PER_WORKER - 1)  # a thread waits for each of them
            context = ExecutionContext(context.threads + queued_count, self.cancel)
        self._local_slots = Semaphore(max_parallel)
        self._exclusive_task = tasks[0] if len(tasks) == 1 else None
        with workers as run_on_worker:
            context.run_tasks(
                partial(self._run_task, run_on_worker),
                tasks,
                lambda _: None,
                item_count=max_parallel + queued_count,
                working_bytes=0,
                result_bytes=0,
            )

    def _run_task(
        self, run_on_worker: JobRunner | None, task: ImageTask, context: ExecutionContext
    ) -> None:
        def run_job(job: ImageJob) -> ImageSummary:
            if run_on_worker and (summary := run_on_worker(job)):
                return summary
            with self._local_slots:
                return job.write_outputs(context.threads, self.cancel, task.update_progress)

        status = _execute_task(task, run_job, self.cancel)
        self._exclusive_task = None
        self.statuses.put(status)


def _execute_task(
    task: ImageTask, run_job: Callable[[ImageJob], ImageSummary], cancel: Event
) -> ImageStatus:
    """Run `task`, and convert any exception to the status "failed"."""
    status: Literal["done", "kept", "failed"] = "failed"
    try:
        status = "done" if task.update_outputs(run_job, cancel) else "kept"
        message = task.notice
    except (InputError, Cancelled, OSError) as error:
        # The staging directory is internal, so the message names the output directory.
        provenance = task.context.provenance
        staging_directory = provenance.get_staging_directory(task.result_name)
        message = str(error).replace(str(staging_directory), str(provenance.output_directory))
    except MemoryError:
        message = (
            f"The process ran out of memory for an image of shape {task.image.data.shape}. Use "
            "fewer threads."
        )
    except Exception as error:  # a bug that one image triggers must not stop the others
        logging.getLogger("napari_gmm").exception("Unexpected error in %s", task.source.path)
        message = f"Unexpected {type(error).__name__}: {error}"
    return ImageStatus(
        task.source.path,
        task.image.position,
        status,
        message,
        task.image.name,
        task.result_name,
        task.differs_only_in_version,
    )
