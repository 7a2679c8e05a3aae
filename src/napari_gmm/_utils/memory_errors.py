"""Translates the exceptions that exhausted memory causes into `ResourceError`."""

from collections.abc import Iterator
from contextlib import contextmanager

from napari_gmm._errors import ResourceError

# Under an address space limit, starting a thread or loading a library can fail first.
_OUT_OF_MEMORY_MESSAGES = (
    "can't start new thread",
    "failed to map segment",
    "Cannot allocate memory",
)


@contextmanager
def report_memory_errors(operation: str) -> Iterator[None]:
    """Raise `ResourceError` if memory runs out. `operation` is a verb phrase, for the message."""
    try:
        yield
    except (MemoryError, RuntimeError, ImportError) as error:
        has_memory_message = any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)
        if not (isinstance(error, MemoryError) or has_memory_message):
            raise
        raise ResourceError(
            f"There is not enough memory to {operation}. Free memory, raise the memory limit of "
            "this process, or use threads=1."
        ) from error
