"""Runs one task at a time in a background thread, with a progress bar, Cancel and error messages.

It uses `threading.Thread` in place of the workers of superqt and napari. Those share a thread pool
with one slot per core, so a preview would wait for a run. They also emit no signal when a generator
raises RuntimeError, and replace the process-wide warning handlers while they run.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

from magicgui.widgets import Container, Label, ProgressBar, PushButton
from psygnal import Signal
from qtpy.QtCore import QObject, Qt
from qtpy.QtCore import Signal as QtSignal
from qtpy.QtWidgets import QApplication, QSizePolicy

from napari_gmm._errors import Cancelled, InputError

_MESSAGE_STYLE = "padding: 4px 0;"  # the height of the Cancel button, so the layout does not shift
_ERROR_STYLE = "border-left: 3px solid #e5534b; padding-left: 4px;"
_PROGRESS_STEP_COUNT = 1000

_logger = logging.getLogger("napari_gmm")


class _MainThreadDispatcher(QObject):
    """Calls each submitted function on the thread that created this object.

    superqt's `ensure_main_thread` connects a Future for each call, and freeing that Future on the
    calling thread crashes PySide6.
    """

    submitted = QtSignal(object)

    def __init__(self) -> None:
        super().__init__()
        self.submitted.connect(self._call_function, Qt.ConnectionType.QueuedConnection)

    def _call_function(self, function: Callable[[], object]) -> None:
        function()


@cache
def _get_dispatcher() -> _MainThreadDispatcher:
    return _MainThreadDispatcher()


def _call_on_main_thread(function: Callable[..., object], *args: Any) -> None:
    with suppress(RuntimeError):  # the dispatcher is deleted when the application exits
        _get_dispatcher().submitted.emit(partial(function, *args))


class TaskContext:
    """The argument of a background task: its cancel event, and its access to the main thread."""

    def __init__(self, runner: BackgroundRunner) -> None:
        self._runner = runner
        self._progress_step = -1
        self.cancel_event = threading.Event()

    def raise_if_cancelled(self) -> None:
        """Raise Cancelled if the task was cancelled or the interpreter is exiting."""
        if self.cancel_event.is_set() or not threading.main_thread().is_alive():
            raise Cancelled

    def report_progress(self, completed_count: int, total_count: int) -> None:
        """Update the progress bar, or raise Cancelled if the task was cancelled."""
        self.raise_if_cancelled()
        step = _PROGRESS_STEP_COUNT * completed_count // max(total_count, 1)
        if step != self._progress_step:
            self._progress_step = step
            self.post_to_main_thread(self._runner.show_progress, step)

    def post_to_main_thread(self, callback: Callable[..., None], *args: Any) -> None:
        """Queue `callback(*args)` on the main thread. It is skipped if the task is cancelled."""
        _call_on_main_thread(self._runner.call_unless_cancelled, self, partial(callback, *args))


class BackgroundRunner:
    """Runs the most recent task: a new task cancels the active one, and starts when that stops.

    `status_bar` contains the progress bar, the Cancel button and the message label.
    """

    finished = Signal()
    failed = Signal(str)
    cancelled = Signal()  # Cancel was clicked. `finished` follows when the thread has stopped.

    def __init__(self) -> None:
        self.progress_bar = ProgressBar(max=_PROGRESS_STEP_COUNT)
        self.progress_bar.native.setTextVisible(False)
        self.cancel_button = PushButton(text="Cancel")
        self.message_label = Label(visible=False)
        make_plain_text(self.message_label)
        self._progress_row: Container[Any] = Container(
            widgets=[self.progress_bar, self.cancel_button],
            layout="horizontal",
            labels=False,
            visible=False,
        )
        self._progress_row.margins = (0, 0, 0, 0)
        self.status_bar: Container[Any] = Container(
            widgets=[self.message_label, self._progress_row],
            layout="horizontal",
            labels=False,
            gui_only=True,
        )
        self.status_bar.margins = (0, 0, 0, 0)
        for index, stretch in enumerate((2, 3)):
            self.status_bar.native.layout().setStretch(index, stretch)
        self._active_context: TaskContext | None = None
        self._pending_launch: Callable[[], None] | None = None
        self._is_closed = False
        _get_dispatcher()  # created here, so that it belongs to the main thread
        self.cancel_button.clicked.connect(self._on_cancel_clicked)
        self.status_bar.native.destroyed.connect(self.close)
        if application := QApplication.instance():
            application.aboutToQuit.connect(self.close)

    @property
    def is_busy(self) -> bool:
        return self._active_context is not None

    @property
    def is_result_expected(self) -> bool:
        """Like `is_busy`, but False while a cancelled task is stopping and none is pending."""
        context = self._active_context
        return self.has_pending_task or (context is not None and not context.cancel_event.is_set())

    @property
    def has_pending_task(self) -> bool:
        """Whether another task starts when the active task has stopped."""
        return self._pending_launch is not None

    def start_task[T](
        self, task: Callable[[TaskContext], T], on_done: Callable[[T], None], message: str = ""
    ) -> None:
        """Call `task(context)` in a thread, then `on_done(result)` on the main thread.

        `message` is displayed while the task runs.
        """
        self.cancel_task()
        self._pending_launch = partial(self._launch_thread, task, on_done, message)
        if self.is_busy:
            self._show_started(message)
        else:
            self._start_pending_task()

    def cancel_task(self) -> None:
        """Cancel the task. It stops at its next progress report, and its callbacks are skipped."""
        self._pending_launch = None
        if self._active_context is not None:
            self._active_context.cancel_event.set()

    def close(self) -> None:
        """Cancel the task and start no other, without accessing the possibly deleted Qt widgets."""
        self._is_closed = True
        self.cancel_task()

    def show_message(self, text: str, error: bool = False) -> None:
        self.message_label.native.setStyleSheet(_MESSAGE_STYLE + _ERROR_STYLE * error)
        self.message_label.value = text
        self.message_label.visible = bool(text)

    def call_reporting_errors(self, callback: Callable[[], object]) -> None:
        """Call `callback` synchronously, and display any exception as an error message."""
        try:
            callback()
        except Exception as error:
            self._report_failure(format_error(error))

    def show_progress(self, step: int) -> None:
        self.progress_bar.native.setRange(0, _PROGRESS_STEP_COUNT)
        self.progress_bar.native.setValue(step)

    def call_unless_cancelled(self, context: TaskContext, callback: Callable[[], None]) -> None:
        if not context.cancel_event.is_set():
            self.call_reporting_errors(callback)

    def _report_failure(self, message: str) -> None:
        self.show_message(message, error=True)
        self.failed.emit(message)

    def _on_cancel_clicked(self) -> None:
        if self.is_busy:
            self.cancel_task()
            self.show_message("Cancelled.")
            self._progress_row.visible = False
            self.cancelled.emit()

    def _start_pending_task(self) -> None:
        launch_thread = self._pending_launch
        self._pending_launch = None
        if launch_thread is not None and not self._is_closed:
            launch_thread()

    def _launch_thread[T](
        self, task: Callable[[TaskContext], T], on_done: Callable[[T], None], message: str
    ) -> None:
        self._active_context = TaskContext(self)
        self._show_started(message)
        threading.Thread(target=self._run_task, args=(self._active_context, task, on_done)).start()

    def _show_started(self, message: str) -> None:
        self.show_message(message)
        self.progress_bar.native.setRange(0, 0)  # indeterminate until the first progress report
        self._progress_row.visible = True

    def _run_task[T](
        self, context: TaskContext, task: Callable[[TaskContext], T], on_done: Callable[[T], None]
    ) -> None:
        try:
            result = task(context)
            context.post_to_main_thread(self.show_message, "")
            context.post_to_main_thread(on_done, result)
        except Cancelled:
            pass
        except Exception as error:
            # During interpreter shutdown, starting a thread raises RuntimeError.
            is_exiting = isinstance(error, RuntimeError) and str(error).endswith("shutdown")
            if not is_exiting:
                context.post_to_main_thread(self._report_failure, format_error(error))
        finally:
            _call_on_main_thread(self._on_task_stopped)

    def _on_task_stopped(self) -> None:
        self._active_context = None
        if not self._is_closed:
            self._progress_row.visible = False
            self.finished.emit()
            self._start_pending_task()


def format_error(error: Exception) -> str:
    """Return the message to display for `error`: the cause, then the remedy."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, OSError):
        path_suffix = f" ({error.filename})" if error.filename else ""
        return (
            f"A file could not be read or written: {error.strerror or error}{path_suffix}. "
            "Check the directory's permissions and free space, or choose another directory."
        )
    if isinstance(error, MemoryError):
        return (
            f"The process ran out of memory ({str(error) or 'MemoryError'}). "
            "Remove other layers or close other programs, then try again."
        )
    _logger.error("Unexpected error", exc_info=error)
    return f"Unexpected {type(error).__name__}: {error}. The traceback is in napari's log."


@contextmanager
def contain_rendering_error(role: str, notes: list[str] | None = None) -> Iterator[None]:
    """Log an error in the layer with `role` and add it to `notes`, so that the run continues."""
    try:
        yield
    except Cancelled:
        raise
    except Exception as error:
        note = f"The {role} layer could not be rendered ({type(error).__name__}: {error})."
        _logger.warning(note, exc_info=error)
        if notes is not None:
            notes.append(note)


def make_plain_text(label: Label) -> None:
    """Disable rich text in `label`, since messages contain arbitrary layer and file names."""
    label.native.setTextFormat(Qt.TextFormat.PlainText)
    label.native.setWordWrap(True)
    label.native.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
    label.native.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
