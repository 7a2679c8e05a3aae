"""The classical recipes that the benchmarks compare with."""

import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from cases import Case
from scipy import ndimage as ndi
from skimage import filters
from sklearn.mixture import GaussianMixture

THRESHOLD_RULES = {
    "Otsu": filters.threshold_otsu,
    "Li": filters.threshold_li,
    "Yen": filters.threshold_yen,
    "triangle": filters.threshold_triangle,
}
GLOBAL_PEERS = {prefix + rule for prefix in ("", "blur + ") for rule in THRESHOLD_RULES}
MAX_MIXTURE_PIXELS = 100_000


def run_peers(case: Case, ants_python: Path | None) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the labels of each peer that suits the number of classes."""
    if case.classes == 2:
        return _run_two_class_peers(case)
    return _run_multi_class_peers(case, ants_python)


def _run_two_class_peers(case: Case) -> Iterator[tuple[str, np.ndarray]]:
    image = case.image.astype(np.float32)
    image = image.max() - image if case.background == "bright" else image
    blurred = ndi.gaussian_filter(image, 1)
    window = max(image.shape) // 8 | 1
    variants = {
        "": image,
        "blur + ": blurred,
        "flatten + ": blurred - ndi.uniform_filter(ndi.uniform_filter(image, 2 * window), window),
        "top-hat + ": ndi.white_tophat(blurred, window),
    }
    for prefix, values in variants.items():
        for name, rule in THRESHOLD_RULES.items():
            yield prefix + name, values > rule(values)
    inverted = (image.max() - image) / max(np.ptp(image), 1e-9)
    yield "Sauvola", inverted < filters.threshold_sauvola(inverted, 51, r=0.5)


def _run_multi_class_peers(
    case: Case, ants_python: Path | None
) -> Iterator[tuple[str, np.ndarray]]:
    mask = np.ones(case.image.shape, bool) if case.mask is None else case.mask
    image = case.image.astype(np.float32)
    for prefix, values in {"": image, "blur + ": ndi.gaussian_filter(image, 1)}.items():
        inside = values[mask]
        thresholds = filters.threshold_multiotsu(inside, case.classes, nbins=64)
        yield f"{prefix}multi-Otsu", (np.digitize(values, thresholds) + 1) * mask
        sample = inside[:: len(inside) // MAX_MIXTURE_PIXELS + 1, None].astype(float)
        mixture = GaussianMixture(case.classes, random_state=0).fit(sample)
        ranks = mixture.means_.ravel().argsort().argsort()
        labels = np.zeros(image.shape, np.uint8)
        labels[mask] = 1 + ranks[mixture.predict(inside[:, None].astype(float))]
        yield f"{prefix}GaussianMixture", labels
    if ants_python and case.mask is not None:
        yield "N4 + Atropos", run_n4_atropos(case, ants_python)[0]


def run_n4_atropos(case: Case, ants_python: Path) -> tuple[np.ndarray, float]:
    """Return the labels and the seconds taken, without starting the interpreter `ants_python`."""
    spacing = case.spacing or (1.0,) * case.image.ndim
    with tempfile.TemporaryDirectory() as directory:
        input_path = Path(directory, "input.npz")
        output_path = Path(directory, "output.npz")
        np.savez(
            input_path, image=case.image, mask=case.mask, spacing=spacing, classes=case.classes
        )
        script = Path(__file__).with_name("n4_atropos.py")
        subprocess.run([ants_python, "-P", script, input_path, output_path], check=True)
        with np.load(output_path) as output:
            return output["labels"], float(output["seconds"])
