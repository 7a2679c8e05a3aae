"""A cache that computes each value once, even if several threads request it concurrently."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any


class ThreadSafeCache[Value]:
    """With a `capacity`, the least recently used values are evicted.

    `functools.lru_cache` does not fit: it computes a value again in each thread that misses it.
    """

    def __init__(self, capacity: int | None = None) -> None:
        self._capacity = capacity
        self._values: OrderedDict[Hashable, Value] = OrderedDict()
        self._key_locks: dict[Hashable, Lock] = {}
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        # A bounded cache holds large values, which are not sent to another process.
        with self._lock:
            items = list(self._values.items()) if self._capacity is None else []
        return ThreadSafeCache, (self._capacity,), None, None, iter(items)

    def __setitem__(self, key: Hashable, value: Value) -> None:
        with self._lock:
            self._values[key] = value
            if self._capacity is not None and len(self._values) > self._capacity:
                self._values.popitem(last=False)

    def get_cached(self, key: Hashable) -> Value | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def get_or_compute(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        with self._lock:
            key_lock = self._key_locks.setdefault(key, Lock())
        try:
            with key_lock:
                if (value := self.get_cached(key)) is None:
                    value = compute()
                    self[key] = value
                return value
        finally:
            self._key_locks.pop(key, None)
