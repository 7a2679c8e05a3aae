"""The flags that select the threads, the dask scheduler and the verbosity of a command."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import Field

from napari_gmm._errors import InputError
from napari_gmm._settings import ValidatedModel

CONNECT_TIMEOUT_SECONDS = 10


class ExecutionOptions(ValidatedModel):
    threads: int | None = Field(
        None, ge=1, title="Threads", description="The number of cores to use. The default is all."
    )
    scheduler: str | None = Field(
        None,
        title="Scheduler",
        description="Address of a running dask scheduler, whose workers can read the inputs.",
    )
    quiet: bool = Field(False, title="Quiet", description="Print failures only.")


@contextmanager
def connect_to_scheduler(address: str | None) -> Iterator[None]:
    """Make a client of the scheduler at `address` the active one. Do nothing if it is None."""
    if address is None:
        yield
        return
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs dask.distributed: pip install distributed") from None
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No dask scheduler answers at {address} (timeout={CONNECT_TIMEOUT_SECONDS} s): "
            f"{error}. Check that it is running, and give --scheduler as in tcp://host:8786."
        ) from None
    with client:
        yield
