"""The public exceptions."""


class InputError(ValueError):
    """An argument or a file is invalid. The message gives the cause, then the remedy."""


class ResourceError(InputError):
    """The input is valid, but the disk, the memory or a worker process failed."""


class Cancelled(Exception):
    """The run stopped because its `cancel` event was set."""
