"""Throughput and peak memory on lazy uint16 data, at one and ten times a size.

python benchmarks/large_data.py [--gib 4] [--scales 1 10] [--threads 1 2]
"""

import itertools
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import dask.array as da
import numpy as np
import psutil
from report import create_parser, report_table

import napari_gmm as gmm

CHUNKS = {"movie": (1, 2048, 2048), "slide": (1, 2048, 2048), "volume": (64, 256, 256)}
METHOD = """\
`python benchmarks/large_data.py` streams the labels of a uint16 movie and of a single volume.
The input is generated chunk by chunk and the labels are discarded, so storage is not timed.
Each row has its own process. The last column is the mean number of times that an input chunk
was read."""


def compute_shape(kind: str, pixel_count: float) -> tuple[int, ...]:
    if kind == "movie":
        return round(pixel_count / 2048**2), 2048, 2048
    if kind == "slide":
        return 1, round(pixel_count**0.5), round(pixel_count**0.5)
    return (round(pixel_count ** (1 / 3)),) * 3


def make_spheres(shape: tuple[int, ...]) -> np.ndarray:
    """Return noisy spheres, 64 pixels apart."""
    offsets = np.ix_(*((np.arange(size) % 64 - 32) * (size > 1) for size in shape))
    inside = sum(offset**2 for offset in offsets) < 20**2
    noise = np.random.default_rng(0).integers(0, 400, shape, np.uint16)
    return noise + np.where(inside, np.uint16(2000), np.uint16(1000))


def measure_streaming(kind: str, method: str, gib: float, threads: int) -> dict[str, object]:
    pattern = make_spheres(CHUNKS[kind])
    read_counter = itertools.count()
    axes = "TYX" if kind == "movie" else "ZYX"
    segment = getattr(gmm, method)
    segment(pattern[:, :256, :256], axes=axes)  # compiles the kernels

    def generate_chunk(block: np.ndarray) -> np.ndarray:
        next(read_counter)
        return pattern[tuple(map(slice, block.shape))].copy()

    template = da.empty(compute_shape(kind, gib * 2**29), dtype=np.uint16, chunks=CHUNKS[kind])
    image = template.map_blocks(generate_chunk, meta=pattern[:0])
    process = psutil.Process()
    resident_bytes = []
    finished = threading.Event()

    def sample_memory() -> None:
        while not finished.wait(0.01):
            resident_bytes.append(process.memory_info().rss)

    threading.Thread(target=sample_memory, daemon=True).start()
    start = time.perf_counter()
    segment(image, axes=axes, threads=threads).stream(["labels"])
    seconds = time.perf_counter() - start
    finished.set()
    return {
        "Input": kind,
        "Method": f"`{method}`",
        "GiB": f"{gib:g}",
        "Threads": threads,
        "Megapixels/s": f"{image.size / seconds / 1e6:.0f}",
        "Peak GiB": f"{max(resident_bytes) / 2**30:.2f}",
        "Reads": f"{next(read_counter) / image.npartitions:.2f}",
    }


def measure_in_new_process(case: tuple[str, str, float, int]) -> dict[str, object]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(measure_streaming, *case).result()


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--gib", type=float, default=4, help="size of the input at scale 1")
    parser.add_argument("--scales", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--kinds", nargs="+", choices=CHUNKS, default=["movie", "volume"])
    methods = ["threshold", "local_gmm"]
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    options = parser.parse_args()
    sizes = [options.gib * scale for scale in options.scales]
    cases = itertools.product(options.kinds, options.methods, sizes, options.threads)
    report_table("Large data", METHOD, map(measure_in_new_process, cases), options.record)


if __name__ == "__main__":
    main()
