"""Creates every Zarr array that this package writes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import zarr
from numpy.typing import DTypeLike
from zarr.abc.store import Store
from zarr.codecs import BloscCodec, BytesCodec, ZstdCodec


def create_zarr_array(
    store: Path | Store,
    shape: Sequence[int],
    chunks: Sequence[int],
    dtype: DTypeLike,
    *,
    purpose: Literal["output", "working"],
    name: str | None = None,
    dimension_names: Sequence[str] | None = None,
    separator: Literal["/", "."] = "/",
) -> zarr.Array:
    """Create an empty array in Zarr format 3, with little-endian values and a fill value of 0.

    Parameters
    ----------
    store : Path or zarr.abc.store.Store
        The directory or store.
    shape, chunks : sequence of int
        The shape of the array, and of one chunk.
    dtype : data-type
        The type of the values.
    purpose : {"output", "working"}
        An "output" array is compressed with Blosc, omits chunks of zeros, and replaces an existing
        array. A "working" array stores every chunk, so that a missing chunk is detectable, as one
        Zstandard frame with a checksum.
    name : str, optional
        The path of the array within `store`. The default is the root.
    dimension_names : sequence of str, optional
        The name of each axis.
    separator : {"/", "."}
        The separator of the indices in a chunk key, as in "c/0/1".
    """
    is_output = purpose == "output"
    compressor = (
        BloscCodec(cname="zstd", clevel=1, shuffle="shuffle")
        if is_output
        else ZstdCodec(checksum=True)
    )
    return zarr.create_array(
        store,
        name=name,
        shape=tuple(shape),
        chunks=tuple(chunks),
        dtype=np.dtype(dtype),
        fill_value=0,
        zarr_format=3,
        serializer=BytesCodec(endian="little"),
        compressors=compressor,
        chunk_key_encoding={"name": "default", "separator": separator},
        dimension_names=dimension_names,
        config={"write_empty_chunks": not is_output},
        overwrite=is_output,
    )
