"""A value that many tasks use, and that a cluster copies between its workers."""

import pickle
from typing import Any

lazy import cloudpickle


class SharedValue[Value]:
    """A copy is pickled as the bytes that it was loaded from.

    Tasks fill the caches of the value, so pickling it again on a busy worker would iterate over
    dictionaries that other threads are changing.
    """

    def __init__(self, value: Value, payload: bytes | None = None) -> None:
        self.value = value
        self._payload = payload

    def __reduce__(self) -> tuple[Any, ...]:
        return load_shared_value, (self._payload or self.serialize(),)

    def serialize(self) -> bytes:
        return cloudpickle.dumps(self.value)


def load_shared_value(payload: bytes) -> SharedValue[Any]:
    return SharedValue(pickle.loads(payload), payload)
