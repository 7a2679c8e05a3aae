"""Object labels in a temporary store, as a dask array that is valid in any process."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any
from uuid import uuid4

import dask.array as da
import imagecodecs
import numpy as np
from dask.array.core import normalize_chunks

from napari_gmm._core.tile import Index
from napari_gmm._errors import InputError
from napari_gmm._utils.temporary_directories import TemporaryDirectory
from napari_gmm.io._staging import report_write_errors
from napari_gmm.io._zarr_store import create_zarr_array

_DTYPE = np.dtype("<u4")


class _ChunkFile:
    """One compressed chunk file. It holds a reference to its directory, and pickles as bytes.

    Pickling the path is not enough: the directory is removed when its process exits.
    """

    def __init__(self, directory: TemporaryDirectory, name: str) -> None:
        self._directory = directory
        self._name = name

    def __bytes__(self) -> bytes:
        try:
            return (self._directory.path / self._name).read_bytes()
        except OSError as error:
            raise _make_missing_store_error(self._directory) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> _ChunkFile:
        return self


def store_labels(shape: Index, chunks: Index, write_labels: Callable[[Any], None]) -> da.Array:
    """Return the uint32 labels that `write_labels` writes to every pixel of its argument."""
    directory = TemporaryDirectory("objects-")
    try:
        with report_write_errors(directory.path):
            array = create_zarr_array(
                directory.path, shape, chunks, _DTYPE, purpose="working", separator="."
            )
            write_labels(array)
        # zarr recreates a removed directory, and reads the chunks that were in it as zeros.
        if not (directory.path / "zarr.json").exists():
            raise _make_missing_store_error(directory)
    except BaseException:
        directory.remove()  # a stored traceback would hold a reference to it
        raise
    chunk_sizes = normalize_chunks(chunks, shape)
    # One reader for each chunk, so that a slice of the array is pickled without the other chunks.
    readers = np.empty([len(axis_sizes) for axis_sizes in chunk_sizes], object)
    for index, valid_shape in zip(np.ndindex(readers.shape), product(*chunk_sizes), strict=True):
        chunk_file = _ChunkFile(directory, ".".join(map(str, ("c", *index))))
        readers[index] = partial(_decode_chunk, chunk_file, chunks, valid_shape)
    return da.from_array(readers, 1, name=f"objects-{uuid4().hex}").map_blocks(
        _call_reader, chunks=chunk_sizes, meta=np.empty((0,) * len(shape), _DTYPE)
    )


def _call_reader(readers: np.ndarray) -> np.ndarray:
    return readers.item()()


def _decode_chunk(chunk: _ChunkFile | bytes, stored_shape: Index, valid_shape: Index) -> np.ndarray:
    decoded = imagecodecs.zstd_decode(bytes(chunk), out=bytearray)
    return np.frombuffer(decoded, _DTYPE).reshape(stored_shape)[tuple(map(slice, valid_shape))]


def _make_missing_store_error(directory: TemporaryDirectory) -> InputError:
    return InputError(
        f"The temporary store of Objects.labels, {directory.path}, has been removed. Call "
        "objects() again, and save the labels if they must outlive this process."
    )
