"""numba's on-disk cache, keyed on a kernel's imported sources and tolerant of corrupt files.

numba keys an entry on the file that defines the function, although the machine code includes
callees and constants from other files. It has no public hook for the key.
"""

import inspect
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile

_IMPORT_PATTERN = re.compile(rb"^from ([\w.]+) import", re.MULTILINE)
_DECORATOR_PATTERN = re.compile(rb"^@\w*kernel", re.MULTILINE)
_DECORATOR_PATH = Path(__file__).with_name("kernel.py")


@cache
def _collect_kernel_sources(path: Path) -> frozenset[bytes]:
    """Return the source of a module with kernels, and of those that it imports, transitively."""
    source = path.read_bytes()
    if not _DECORATOR_PATTERN.search(source):
        return frozenset()
    modules = (sys.modules.get(name.decode()) for name in _IMPORT_PATTERN.findall(source))
    files = filter(None, (getattr(module, "__file__", None) for module in modules))
    return frozenset({source}).union(*(_collect_kernel_sources(Path(file)) for file in files))


@cache
def _hash_sources(path: Path) -> bytes:
    return sha256(
        b"".join([_DECORATOR_PATH.read_bytes(), *sorted(_collect_kernel_sources(path))])
    ).digest()


class KernelCache(FunctionCache):
    """The cache of one kernel, keyed on its module and the kernel modules that this imports.

    A constant that a kernel reads must therefore be defined in one of those modules.
    """

    def __init__(self, function: Callable[..., Any], can_allocate: bool) -> None:
        super().__init__(function)
        self._can_allocate = can_allocate
        source_hash = _hash_sources(Path(inspect.getfile(function)))
        self._cache_file = _VerifiedCacheFile(
            self.cache_path, self._impl.filename_base, source_hash
        )

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        if self._can_allocate:
            return super().load_overload(sig, target_context)
        # The base class first imports the whole compiler, which only numba's runtime needs.
        return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # on a full disk, the next process compiles again
            super().save_overload(sig, data)


class _VerifiedCacheFile(IndexDataCacheFile):
    """Treats an unreadable, corrupt or mismatched file as a cache miss.

    numba writes the index before the data and reuses file names, so after a kill or a race an
    index can refer to the code of other sources. Each data file therefore repeats its key.
    """

    def save(self, key: Any, data: Any) -> None:
        payload = self._dump(data)
        super().save(key, (self._source_stamp, key, sha256(payload).digest(), payload))

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # unpickling corrupt bytes can raise any exception
            *header, payload = super().load(key)
            if header == [self._source_stamp, key, sha256(payload).digest()]:
                return pickle.loads(payload)
        return None

    def _load_index(self) -> dict[Any, str]:
        with suppress(Exception):
            return super()._load_index()
        return {}
