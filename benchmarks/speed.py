"""Times both methods against their peers, then each feature, ten times the size, and start-up.

    python benchmarks/speed.py [--images DIRECTORY] [--only peers features scaling start]

`--images` tiles the 2048 x 2048 frame from a directory's TIFFs instead of generating it.
`--brain` replaces the generated head. OpenCV is timed if opencv-python-headless is installed.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path

import cases
import dask.array as da
import numpy as np
import recipe
import tifffile
from peers import run_n4_atropos
from report import create_parser, report_table
from sklearn.mixture import GaussianMixture
lazy import cv2
lazy import nibabel

import napari_gmm as gmm

FRAME_SIDE = 2048
MAX_REPEATS = 50
Function = Callable[[], object]

PEER_METHOD = """\
`python benchmarks/speed.py --only peers --images DIRECTORY --brain IMAGE MASK --ants-python
PYTHON`. Each time is the best of several runs at default settings with compiled kernels, from the
array to the labels, fit included; a job that takes over 3 s runs once. The frame is a 2048 x 2048
uint16 mosaic of BBBC039 nuclei, and the small frames and the 520 x 696 files are crops of it. The
script is `benchmarks/recipe.py`: blur + Otsu, `label` and `regionprops_table`. For the files both
sides are new processes that write labels and tables, and the command also writes its reports.
N4 + Atropos is timed only with `--ants-python`."""
FEATURE_METHOD = """\
`python benchmarks/speed.py --only features --images DIRECTORY`, timed as above, with
`local_gmm` on the same frame unless the row says otherwise. The last column is the peak of the
memory that NumPy allocates, the outputs included."""
SCALING_METHOD = """\
`python benchmarks/speed.py --only scaling --images DIRECTORY`: the time and the peak memory of a
larger job, as multiples of those of a smaller one."""
START_METHOD = """\
`python benchmarks/speed.py --only start --images DIRECTORY`: a new process, from its start to the
labels of the frame. The first run compiles the kernels, and later ones load them from disk.
Python's bytecode is cached, as it is after `pip install`."""


def measure_seconds(*functions: Function, budget: float = 3.0) -> list[float]:
    """Return the best time of each. They alternate, so that changes in load affect all alike."""
    best_times = [np.inf] * len(functions)
    deadline = time.perf_counter() + budget
    for repeat in range(MAX_REPEATS):
        for index, function in enumerate(functions):
            if repeat and best_times[index] > budget:
                continue
            start = time.perf_counter()
            function()
            best_times[index] = min(best_times[index], time.perf_counter() - start)
        if repeat and time.perf_counter() > deadline:
            break
    return best_times


def make_frame(directory: Path | None) -> np.ndarray:
    if directory is None:
        return cases.make_nuclei((FRAME_SIDE, FRAME_SIDE), np.random.default_rng(0)).image
    tiles = [tifffile.imread(path) for path in sorted(directory.glob("*.tif"))]
    row_count, column_count = (-(-FRAME_SIDE // size) for size in tiles[0].shape)
    tile_iterator = cycle(tiles)
    mosaic = np.block(
        [[next(tile_iterator) for _ in range(column_count)] for _ in range(row_count)]
    )
    return mosaic[:FRAME_SIDE, :FRAME_SIDE].copy()


def make_small_frames(frame: np.ndarray, count: int) -> np.ndarray:
    """Return `count` different 256 x 256 crops of `frame`."""
    corners = np.random.default_rng(0).integers(FRAME_SIDE - 256, size=(count, 2))
    return np.stack([frame[y : y + 256, x : x + 256] for y, x in corners])


def make_brain(paths: list[Path] | None) -> cases.Case:
    """Return the volume in `paths` (an image and its mask), or a generated head."""
    head = cases.make_head(np.random.default_rng(0))
    if paths is None:
        return head
    image, mask = (nibabel.load(path) for path in paths)
    labels = np.asarray(mask.dataobj)
    spacing = tuple(map(float, image.header.get_zooms()))
    return replace(
        head, image=np.asarray(image.dataobj), truth=labels, mask=labels > 0, spacing=spacing
    )


def measure_peak_bytes(function: Function) -> int:
    tracemalloc.start()
    function()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes


def run_process(*arguments: str | Path, **variables: str) -> None:
    """Run a command with Python's bytecode cache enabled, and `variables` in its environment."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables
    subprocess.run(arguments, env=environment, check=True, stdout=subprocess.DEVNULL)


def run_gaussian_mixture(image: np.ndarray) -> np.ndarray:
    return GaussianMixture(2, random_state=0).fit_predict(image.reshape(-1, 1).astype(float))


def generate_comparisons(
    frame: np.ndarray, directory: Path
) -> Iterator[tuple[str, Function, str, Function]]:
    local_gmm = partial(gmm.local_gmm, frame)
    threshold = partial(gmm.threshold, frame)
    blur_and_otsu = partial(recipe.run_blur_and_otsu, frame)
    local_gmm().objects()  # loads the kernels
    threshold()
    yield "`local_gmm`, frame", local_gmm, "GaussianMixture", partial(run_gaussian_mixture, frame)
    yield "`local_gmm`, frame", local_gmm, "blur + Otsu", blur_and_otsu
    yield "`threshold`, frame", threshold, "scikit-image Otsu", partial(recipe.run_otsu, frame)
    if find_spec("cv2"):
        opencv_otsu = partial(cv2.threshold, frame, 0, 1, cv2.THRESH_OTSU)
        yield "`threshold`, frame", threshold, "OpenCV Otsu", opencv_otsu
    yield (
        "`local_gmm` and object table, frame",
        lambda: local_gmm().objects().table,
        "the script",
        partial(recipe.measure_objects, frame),
    )
    small_frames = make_small_frames(frame, 256)
    movie = np.stack([np.roll(frame, 37 * index, 1) for index in range(12)])
    lazy_movie = da.from_array(movie, (1, -1, -1))
    for method in (gmm.local_gmm, gmm.threshold):
        run = partial(method, axes="TYX")
        yield (
            f"`{method.__name__}`, 256 independent frames of 256 x 256",
            partial(run, small_frames, time="independent"),
            "blur + Otsu",
            lambda: list(map(recipe.run_blur_and_otsu, small_frames)),
        )
        name = f"`{method.__name__}`, 12 frames"
        yield name, partial(run, movie, threads=2), "one thread", partial(run, movie, threads=1)
        yield (
            f"{name} through dask",
            lambda run=run: run(lazy_movie).labels.compute(),
            "a loop in memory",
            lambda method=method: [method(image).labels for image in movie],
        )
    images = directory / "images"
    images.mkdir()
    for index in range(200):
        tifffile.imwrite(images / f"{index}.tif", frame[7 * index :, 5 * index :][:520, :696])
    executable = Path(sysconfig.get_path("scripts"), "napari-gmm")
    command = partial(run_process, executable, "local-gmm")
    command(images / "0.tif", "--objects", "--output", directory / "first")
    yield (
        "200 files to object tables, on the command line",
        partial(command, images, "--objects", "--overwrite", "--output", directory / "output"),
        "the script",
        partial(run_process, sys.executable, recipe.__file__, images, directory / "script"),
    )


def format_ratio(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}"


def compare_with_peers(
    frame: np.ndarray, brain: cases.Case, ants_python: Path | None
) -> Iterator[dict[str, str]]:
    def format_row(name: str, peer: str, seconds: float, peer_seconds: float) -> dict[str, str]:
        return {
            "Job": name,
            "ms": f"{seconds * 1e3:,.0f}",
            "Peer": peer,
            "Peer's ms": f"{peer_seconds * 1e3:,.0f}",
            "Times faster": format_ratio(peer_seconds / seconds),
        }

    if ants_python:
        brain.segment(gmm.local_gmm)
        (seconds,) = measure_seconds(partial(brain.segment, gmm.local_gmm))
        name = f"`local_gmm`, a brain of {np.count_nonzero(brain.mask) / 1e6:.1f} million voxels"
        yield format_row(name, "N4 + Atropos", seconds, run_n4_atropos(brain, ants_python)[1])
    with tempfile.TemporaryDirectory() as directory:
        for name, function, peer, peer_function in generate_comparisons(frame, Path(directory)):
            yield format_row(name, peer, *measure_seconds(function, peer_function))


def generate_features(
    frame: np.ndarray, brain: cases.Case, directory: Path
) -> Iterator[tuple[str, int, Function]]:
    rng = np.random.default_rng(1)
    segment = gmm.local_gmm
    size = frame.size
    small = make_small_frames(frame, 32)
    large = np.tile(frame, (4, 4))
    noisy = cases.make_phases(frame.shape, 2, 0.3, rng)
    mask = cases.make_texture(frame.shape, 90, rng) > -1
    scribbles = np.zeros(frame.shape, np.uint8)
    scribbles[::50] = 1 + segment(frame).labels[::50]
    yield "2048 x 2048", size, partial(segment, frame)
    yield "2048 x 2048, `threshold`", size, partial(gmm.threshold, frame)
    yield "8192 x 8192", large.size, partial(segment, large)
    yield "8192 x 8192, `threshold`", large.size, partial(gmm.threshold, large)
    name = "32 frames of 256 x 256"
    yield name, small.size, partial(segment, small, axes="TYX")
    yield f"{name}, `threshold`", small.size, partial(gmm.threshold, small, axes="TYX")
    for mode in ("shared", "smooth"):
        yield f"{name}, {mode} time", small.size, partial(segment, small, axes="TYX", time=mode)
    yield "brain, 3 classes", brain.image.size, partial(brain.segment, segment)
    yield "float64", size, partial(segment, frame.astype(float))
    yield "noisy enough for smoothing", size, partial(noisy.segment, segment)
    yield "RGB", size, partial(segment, np.dstack([frame, frame.T, frame[::-1]]), axes="YXS")
    yield "mask", size, partial(segment, frame, mask=mask)
    yield "scribbles", size, partial(segment, frame, scribbles=scribbles)
    yield "a model on another frame", size, partial(segment(frame).model.apply, frame.T.copy())
    for output in ("memberships", "bias", "corrected", "histogram"):
        yield f"labels and {output}", size, lambda output=output: getattr(segment(frame), output)
    yield "labels and object table", size, lambda: segment(frame).objects().table
    for suffix in ("ome.tif", "ome.zarr", "nii.gz"):
        path = directory / f"labels.{suffix}"
        name = f"labels saved as {suffix}"
        yield name, size, lambda path=path: segment(frame).save(path, overwrite=True)


def measure_features(frame: np.ndarray, brain: cases.Case) -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory() as directory:
        for name, pixel_count, function in generate_features(frame, brain, Path(directory)):
            function()  # compiles the kernels that only this feature uses
            (seconds,) = measure_seconds(function, budget=0.5)
            yield {
                "Job": name,
                "ms": f"{seconds * 1e3:.1f}" if seconds < 0.1 else f"{seconds * 1e3:,.0f}",
                "Megapixels/s": f"{pixel_count / seconds / 1e6:.0f}",
                "Bytes per pixel": f"{measure_peak_bytes(function) / pixel_count:.1f}",
            }


def generate_scaled_jobs(frame: np.ndarray) -> Iterator[tuple[str, Function, Function]]:
    rng = np.random.default_rng(2)
    phases = (cases.make_phases(frame.shape, count, 0.1, rng) for count in (2, 8))
    yield "8 classes against 2", *(partial(case.segment, gmm.local_gmm) for case in phases)
    large = np.tile(frame, (5, 2))
    movie = make_small_frames(frame, 80)
    for method in (gmm.local_gmm, gmm.threshold):
        name = f"`{method.__name__}`"
        yield f"{name}, 10 times the pixels", partial(method, frame), partial(method, large)
        run = partial(method, axes="TYX")
        yield f"{name}, 80 frames against 8", partial(run, movie[:8]), partial(run, movie)
    channels = rng.normal(frame[:512, :512], frame.std() / 10, (30, 512, 512)).astype(np.float32)
    for class_count in (2, 3):
        run = partial(gmm.local_gmm, axes="CYX", classes=class_count)
        name = f"{class_count} classes, 30 channels against 3"
        yield name, partial(run, channels[:3]), partial(run, channels)


def measure_scaling(frame: np.ndarray) -> Iterator[dict[str, str]]:
    for name, small_job, large_job in generate_scaled_jobs(frame):
        small_job()
        small_seconds, large_seconds = measure_seconds(small_job, large_job, budget=2)
        yield {
            "Job": name,
            "ms": f"{large_seconds * 1e3:,.0f}",
            "Time": format_ratio(large_seconds / small_seconds),
            "Memory": format_ratio(measure_peak_bytes(large_job) / measure_peak_bytes(small_job)),
        }


def measure_start_up(frame: np.ndarray) -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "frame.npy")
        np.save(path, frame)

        def run_function(module: str, name: str) -> None:
            code = f"import numpy, {module}; {module}.{name}(numpy.load({str(path)!r}))"
            search_path = [str(Path(recipe.__file__).parent), os.environ.get("PYTHONPATH", "")]
            run_process(
                *(sys.executable, "-c", code),
                PYTHONPATH=os.pathsep.join(search_path),
                NUMBA_CACHE_DIR=str(Path(directory, name)),
            )

        run_recipe = partial(run_function, "recipe", "run_blur_and_otsu")
        run_process(sys.executable, "-c", "from napari_gmm import local_gmm")  # writes bytecode
        for method in ("local_gmm", "threshold"):
            run_method = partial(run_function, "napari_gmm", method)
            start = time.perf_counter()
            run_method()
            first_seconds = time.perf_counter() - start
            later_seconds, recipe_seconds = measure_seconds(run_method, run_recipe, budget=6)
            for name, seconds in (("first run", first_seconds), ("later", later_seconds)):
                yield {
                    "Process": f"`{method}`, {name}",
                    "s": f"{seconds:.2f}",
                    "Times a process that runs blur + Otsu": f"{seconds / recipe_seconds:.1f}",
                }


def main() -> None:
    names = ["peers", "features", "scaling", "start"]
    parser = create_parser(__doc__)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--brain", type=Path, nargs=2, metavar=("IMAGE", "MASK"), help="NIfTI")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--ants-python", type=Path, help="an interpreter that has antspyx")
    options = parser.parse_args()
    frame = make_frame(options.images)
    brain = make_brain(options.brain)
    sections = {
        "peers": (
            "Speed against peers",
            PEER_METHOD,
            compare_with_peers(frame, brain, options.ants_python),
        ),
        "features": ("Speed of each feature", FEATURE_METHOD, measure_features(frame, brain)),
        "scaling": ("Cost of larger jobs", SCALING_METHOD, measure_scaling(frame)),
        "start": ("Start-up time", START_METHOD, measure_start_up(frame)),
    }
    for name in options.only:
        report_table(*sections[name], options.record)


if __name__ == "__main__":
    main()
