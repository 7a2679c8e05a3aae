"""Arrays that read only the indexed region, and the errors of reading a file."""

import errno
import math
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
lazy from numpy.typing import DTypeLike

from napari_gmm._errors import InputError, ResourceError

# The largest bounding box that is read in one call for an index with a step.
MAX_STRIDED_READ_PIXELS = 2**24
MAX_COMPRESSION_RATIO = 2**21  # above that of bzip2 on a constant image
# Exhausted memory or file descriptors, which say nothing about the file's content.
_RESOURCE_ERROR_CODES = (errno.ENOMEM, errno.EMFILE, errno.ENFILE)

Region = tuple[slice, ...]


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert the exceptions of a format's library to an InputError that names `path`.

    Each library raises many exception types for a corrupt file, so all of them are caught.
    """
    try:
        yield
    except InputError, MemoryError:
        raise
    except PermissionError as error:
        raise make_permission_error(path) from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _RESOURCE_ERROR_CODES:
            raise ResourceError(
                f"Cannot read {path.name}: {error.strerror} (errno {error.errno}). Free memory "
                "or close files, or raise the resource limits of this process."
            ) from error
        raise make_corrupt_file_error(path, str(error) or type(error).__name__) from error


def make_permission_error(path: Path) -> InputError:
    return InputError(f"{path.name} may not be read (permission denied). Check its permissions.")


def make_corrupt_file_error(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path.name} is damaged or cut short ({cause.rstrip('.')}). Copy or export it again."
    )


def check_data_file_exists(header_path: Path, data_path: Path) -> None:
    if not data_path.exists():
        raise InputError(
            f"{header_path.name} is a header whose pixels are in {data_path.name}, which is "
            "missing. Keep both files in one directory."
        )


def make_size_mismatch_error(path: Path, byte_count: int) -> InputError:
    return make_corrupt_file_error(
        path, f"its header claims {byte_count:,} bytes of pixel data, more than the file contains"
    )


def get_file_signature(path: Path) -> tuple[int, ...]:
    """Return the `stat` fields that reveal a write or replacement, even at equal size and mtime."""
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):  # its timestamps change with any entry, such as desktop.ini
        return (status.st_ino,)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def check_file_signature(path: Path, expected: tuple[int, ...]) -> None:
    """Raise InputError if `path` is missing or its signature differs from `expected`."""
    with translate_read_errors(path):
        try:
            actual = get_file_signature(path)
        except FileNotFoundError, NotADirectoryError:
            raise InputError(
                f"{path.name} was moved, renamed or removed after it was opened. Open it again."
            ) from None
    if actual != expected:
        raise InputError(
            f"{path.name} was changed or replaced after it was opened (its inode, size or "
            "timestamps differ). Wait until it is completely written, and open it again."
        )


class LazyArray(ABC):
    """A picklable array that supports NumPy's indexing with integers, slices and an ellipsis."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.shape = tuple(map(int, shape))
        self.dtype = np.dtype(dtype).newbyteorder("=")
        self.ndim = len(shape)
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    @abstractmethod
    def read(self, region: Region) -> np.ndarray:
        """Return the pixels in `region`: one non-empty slice per axis, with bounds and no step."""

    def __getitem__(self, key: Any) -> np.ndarray:
        selections = [
            range(length)[index]
            for length, index in zip(self.shape, self._expand_ellipsis(key), strict=True)
        ]
        shape = [len(selection) for selection in selections if isinstance(selection, range)]
        if 0 in shape:
            return np.empty(shape, self.dtype)
        ranges = [
            selection if isinstance(selection, range) else range(selection, selection + 1)
            for selection in selections
        ]
        block_key = [slice(None) if isinstance(selection, range) else 0 for selection in selections]
        return self._read_ranges(ranges)[*block_key]

    def _expand_ellipsis(self, key: Any) -> tuple[Any, ...]:
        """Return `key` with one integer or slice per axis."""
        key = key if isinstance(key, tuple) else (key,)
        if Ellipsis not in key:
            key = (*key, Ellipsis)
        index = key.index(Ellipsis)
        omitted_count = self.ndim - len(key) + 1
        if omitted_count < 0:
            raise IndexError(f"Got {len(key) - 1} indices for an array with ndim={self.ndim}.")
        return (*key[:index], *[slice(None)] * omitted_count, *key[index + 1 :])

    def _read_ranges(self, ranges: list[range]) -> np.ndarray:
        """Return the pixels at `ranges`: one non-empty range per axis, with any step."""
        bounding_box = tuple(
            slice(min(indices[0], indices[-1]), max(indices[0], indices[-1]) + 1)
            for indices in ranges
        )
        box_size = math.prod(get_region_shape(bounding_box))
        requested_size = math.prod(map(len, ranges))
        if box_size <= max(requested_size, MAX_STRIDED_READ_PIXELS):
            block = self.read(bounding_box).astype(self.dtype, copy=False)
            strided = block[tuple(slice(None, None, indices.step) for indices in ranges)]
            return strided if box_size == requested_size else strided.copy()
        # Bisect, so that a strided index of a huge array does not load its whole bounding box.
        axis = next(axis for axis, indices in enumerate(ranges) if len(indices) > 1)
        midpoint = len(ranges[axis]) // 2
        blocks = [
            self._read_ranges([*ranges[:axis], half, *ranges[axis + 1 :]])
            for half in (ranges[axis][:midpoint], ranges[axis][midpoint:])
        ]
        return np.concatenate(blocks, axis)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)

    def __len__(self) -> int:
        return self.shape[0]


class FileArray(LazyArray):
    """Pixels in files, readable while `path` and `parts` keep their initial signatures."""

    def __init__(
        self, path: Path, shape: tuple[int, ...], dtype: DTypeLike, parts: Iterable[Path] = ()
    ) -> None:
        super().__init__(shape, dtype)
        self.path = path.resolve()
        self.signatures = {file.resolve(): get_file_signature(file) for file in (path, *parts)}

    def check_unchanged(self) -> None:
        """Raise InputError if a file was changed, replaced, renamed or removed."""
        for path, signature in self.signatures.items():
            check_file_signature(path, signature)

    @abstractmethod
    def decode(self, region: Region) -> np.ndarray:
        """Return the pixels in `region`. `read` translates the library's exceptions."""

    def read(self, region: Region) -> np.ndarray:
        self.check_unchanged()
        try:
            with translate_read_errors(self.path):
                return self.decode(region)
        finally:  # a concurrent modification takes precedence over the decoding error it causes
            self.check_unchanged()


class RawPixels(FileArray):
    """Uncompressed pixels of `stored_dtype` in C order, from byte `offset` of the file."""

    def __init__(
        self,
        path: Path,
        shape: tuple[int, ...],
        stored_dtype: np.dtype,
        offset: int,
        parts: Iterable[Path] = (),
    ) -> None:
        super().__init__(path, shape, stored_dtype, parts)
        self.stored_dtype = stored_dtype
        self.offset = offset
        if not 0 <= offset <= path.stat().st_size - self.nbytes:
            raise make_size_mismatch_error(path, self.nbytes)

    def decode(self, region: Region) -> np.ndarray:
        # One mapping per read, so that memory pages of earlier reads do not stay resident.
        memory_map = np.memmap(self.path, self.stored_dtype, "r", self.offset, self.shape)
        return np.array(memory_map[region], self.dtype)


class SingleChunkPixels(FileArray):
    """Pixels that are compressed in one piece. `load` is picklable, and decodes them all."""

    def __init__(
        self,
        path: Path,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        load: Callable[[Path], np.ndarray],
        parts: Iterable[Path] = (),
    ) -> None:
        super().__init__(path, shape, dtype, parts)
        self.chunks = self.shape
        self._load = load
        if self.nbytes > path.stat().st_size * MAX_COMPRESSION_RATIO:
            raise make_size_mismatch_error(path, self.nbytes)

    def decode(self, region: Region) -> np.ndarray:
        return np.array(self._load(self.path).reshape(self.shape)[region], self.dtype)


class RearrangedArray(LazyArray):
    """A lazy view of `data` with transposed, inserted or dropped axes.

    `axis_order` lists axes of `data`, with None for a new axis of length 1. Each unlisted axis is
    indexed by its entry in `fixed_indices`, or by 0.
    """

    def __init__(
        self,
        data: Any,
        axis_order: Sequence[int | None],
        fixed_indices: Mapping[int, int] | None = None,
    ) -> None:
        shape = tuple(1 if axis is None else data.shape[axis] for axis in axis_order)
        super().__init__(shape, data.dtype)
        self.data = data
        self.axis_order = tuple(axis_order)
        self.fixed_indices = dict(fixed_indices or {})
        if chunk_shape := get_chunk_shape(data):
            self.chunks = tuple(1 if axis is None else chunk_shape[axis] for axis in axis_order)

    def read(self, region: Region) -> np.ndarray:
        slice_by_axis = dict(zip(self.axis_order, region, strict=True))
        key = tuple(
            slice_by_axis.get(axis, self.fixed_indices.get(axis, 0))
            for axis in range(len(self.data.shape))
        )
        source_axes = [axis for axis in self.axis_order if axis is not None]
        permutation = [sorted(source_axes).index(axis) for axis in source_axes]
        return np.asarray(self.data[key]).transpose(permutation).reshape(get_region_shape(region))


class StackedArray(LazyArray):
    """`arrays`, which have one shape, along a new first axis."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        dtype = np.result_type(*{array.dtype for array in arrays})
        super().__init__((len(arrays), *arrays[0].shape), dtype)
        self.arrays = list(arrays)
        if chunk_shape := get_chunk_shape(arrays[0]):
            self.chunks = (1, *chunk_shape)

    def read(self, region: Region) -> np.ndarray:
        return np.stack([np.asarray(array[region[1:]]) for array in self.arrays[region[0]]])

    def __deepcopy__(self, memo: dict[int, Any]) -> StackedArray:
        return self  # it is read-only


def rearrange_axes(
    data: Any, axis_order: Sequence[int | None], fixed_indices: Mapping[int, int] | None = None
) -> Any:
    """Return a `RearrangedArray`, a NumPy array for NumPy input, or `data` for the identity."""
    if list(axis_order) == list(range(len(data.shape))):
        return data
    view = RearrangedArray(data, axis_order, fixed_indices)
    return view[...] if isinstance(data, np.ndarray) else view


def get_chunk_shape(data: Any) -> tuple[int, ...] | None:
    """Return the shape of one chunk of a dask, Zarr or file array, or None if it is unchunked."""
    return getattr(data, "chunksize", None) or getattr(data, "chunks", None)


def get_region_shape(region: Region) -> tuple[int, ...]:
    return tuple(axis_slice.stop - axis_slice.start for axis_slice in region)
