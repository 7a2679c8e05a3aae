"""Time and client traffic of a save and of a batch, on a local cluster of 1 and of 2 processes.

python benchmarks/cluster.py [--frames 96] [--files 96]
"""

import pickle
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import tifffile
import zarr
from cases import make_nuclei
from distributed import Client, Future, LocalCluster
from report import create_parser, report_table

import napari_gmm as gmm
from napari_gmm.batch import run_batch

METHOD = """\
`python benchmarks/cluster.py` runs `local_gmm` on a `LocalCluster` of single-threaded
processes, after one small run on each. The save writes the labels and bias of a Zarr movie of
2048 x 2048 frames as OME-Zarr. The batch segments TIFF files of 1024 x 1024 pixels. The last
column is the pickled size of all results that the client received; the client and the scheduler
share the same cores as the workers."""


def measure_run(run: Callable[[], object]) -> tuple[float, int]:
    """Return the seconds that `run` takes, and the bytes of the task results that it receives."""
    result_sizes = []
    get_result = Future.result

    def record_result(future: Future, timeout: float | None = None) -> object:
        value = get_result(future, timeout)
        result_sizes.append(len(pickle.dumps(value)))
        return value

    with patch.object(Future, "result", record_result):
        start = time.perf_counter()
        run()
        return time.perf_counter() - start, sum(result_sizes)


def save_movie(movie: zarr.Array, path: Path) -> None:
    gmm.local_gmm(movie, axes="TYX").save(path, ["labels", "bias"])


def measure_cluster(directory: Path, frame_count: int, file_count: int) -> Iterator[dict]:
    frame = make_nuclei((2048, 2048), np.random.default_rng(0)).image
    shape = (frame_count, *frame.shape)
    movie = zarr.create_array(
        directory / "movie.zarr", shape=shape, chunks=(1, *frame.shape), dtype=frame.dtype
    )
    for index in range(frame_count):
        movie[index] = np.roll(frame, 37 * index, 1)
    paths = [directory / f"{index}.tif" for index in range(file_count)]
    for index, path in enumerate(paths):
        tifffile.imwrite(path, np.roll(frame, 37 * index, 1)[:1024, :1024])
    settings = gmm.LocalGmmSettings()
    for worker_count in (1, 2):
        output = directory / f"output{worker_count}"
        jobs = {
            f"save, {frame_count} frames": (
                partial(save_movie, movie, output / "labels.ome.zarr"),
                5 * movie.size,
            ),
            f"batch, {file_count} files": (
                partial(run_batch, paths, output / "batch", settings),
                file_count * 1024**2,
            ),
        }
        with (
            LocalCluster(
                n_workers=worker_count,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            ) as cluster,
            Client(cluster),
        ):
            run_batch(paths[:4], output / "warm-up", settings)
            for name, (run, output_bytes) in jobs.items():
                seconds, received_bytes = measure_run(run)
                yield {
                    "Job": name,
                    "Workers": worker_count,
                    "s": f"{seconds:.1f}",
                    "Uncompressed output, MB": f"{output_bytes / 1e6:.0f}",
                    "Through the client, MB": f"{received_bytes / 1e6:.1f}",
                }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--frames", type=int, default=96)
    parser.add_argument("--files", type=int, default=96)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        rows = measure_cluster(Path(directory), options.frames, options.files)
        report_table("Cluster", METHOD, rows, options.record)


if __name__ == "__main__":
    main()
