"""Images with ground truth: generated phantoms, and directories of real images."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage as ndi

import napari_gmm as gmm

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    """An image, its true labels, and the settings that every method receives."""

    image: np.ndarray
    truth: np.ndarray
    classes: int = 2
    background: str = "dark"
    mask: np.ndarray | None = None
    spacing: tuple[float, ...] | None = None
    bias: np.ndarray | None = None  # the true field, with a mean of 1
    targets: str | None = None

    def segment(self, method: Callable[..., gmm.Result], **settings: object) -> gmm.Result:
        if method is gmm.local_gmm:
            settings["classes"] = self.classes
        return method(
            self.image,
            axes="ZYX"[-self.image.ndim :],
            background=self.background,
            mask=self.mask,
            spacing=self.spacing,
            **{"targets": self.targets} | settings,
        )

    def compute_dice(self, labels: np.ndarray) -> float:
        """Return the mean Dice of the labels above 0. A label absent from both sides scores 1."""
        scores = []
        for label in range(1, self.classes + (self.background == "none")):
            actual = labels == label
            expected = self.truth == label
            total = actual.sum() + expected.sum()
            scores.append(2 * (actual & expected).sum() / total if total else 1.0)
        return float(np.mean(scores))


def make_texture(shape: Shape, sigma: float, rng: np.random.Generator) -> np.ndarray:
    """Return smooth noise with a standard deviation of 1, upsampled if `sigma` is large."""
    factor = max(sigma / 2, 1)
    coarse_shape = [int(size / factor) + 3 for size in shape]
    texture = ndi.gaussian_filter(rng.standard_normal(coarse_shape, np.float32), sigma / factor)
    for axis, size in enumerate(shape if factor > 1 else ()):
        fractions, lower = np.modf(np.arange(size, dtype=np.float32) / np.float32(factor))
        before = texture.take(lower.astype(int), axis)
        after = texture.take(lower.astype(int) + 1, axis)
        texture = before + (after - before) * fractions.reshape(-1, *[1] * (len(shape) - axis - 1))
    texture = texture[tuple(map(slice, shape))]
    return (texture - texture.mean()) / texture.std()


def make_bias_field(shape: Shape, amplitude: float, rng: np.random.Generator) -> np.ndarray:
    """Return a field that spans 1 - `amplitude` to 1 + `amplitude`, divided by its mean."""
    axes = np.ix_(*(np.linspace(0, 1, size, dtype=np.float32) for size in shape))
    waves = sum(
        np.cos(sum(rng.normal(0, 2) * axis for axis in axes) + rng.uniform(0, 6)) for _ in range(4)
    )
    field = 1 - amplitude + 2 * amplitude * (waves - waves.min()) / np.ptp(waves)
    return field / field.mean()


def _render_case(
    levels: np.ndarray,
    truth: np.ndarray,
    amplitude: float,
    noise: float,
    rng: np.random.Generator,
    **settings,
) -> Case:
    field = make_bias_field(truth.shape, amplitude, rng)
    image = rng.normal(ndi.gaussian_filter(levels.astype(np.float32), 0.6) * field, noise)
    return Case(image.clip(0).astype(np.uint16), truth.astype(np.uint8), bias=field, **settings)


def make_phases(shape: Shape, classes: int, amplitude: float, rng: np.random.Generator) -> Case:
    texture = make_texture(shape, 6, rng)
    index = np.digitize(texture, np.quantile(texture, np.arange(1, classes) / classes))
    step = 1800 / (classes - 1)
    levels = 1200 + step * index
    return _render_case(
        levels, index + 1, amplitude, step / 4, rng, classes=classes, background="none"
    )


def make_porous_phases(shape: Shape, amplitude: float, rng: np.random.Generator) -> Case:
    """Return two textured phases, with pores in 1% of the frame."""
    is_pore = make_texture(shape, 5, rng) > 2.3
    index = np.where(is_pore, 0, 1 + (make_texture(shape, 6, rng) > 0))
    levels = np.array([300, 1000, 1500])[index] + 80 * make_texture(shape, 5, rng)
    return _render_case(levels, index + 1, amplitude, 50, rng, classes=3, background="none")


def make_nuclei(shape: Shape, rng: np.random.Generator, amplitude: float = 0.2) -> Case:
    truth = make_texture(shape, 7, rng) > 0.9
    brightness = 600 * np.exp(0.25 * make_texture(shape, 12, rng))
    return _render_case(150 + brightness * truth, truth, amplitude, 15, rng)


def make_head(rng: np.random.Generator) -> Case:
    """Return three folded tissues, with about a million voxels in the mask."""
    shape = (112, 144, 128)
    axes = np.ix_(*(np.linspace(-1, 1, size) for size in shape))
    radius = np.sqrt(sum(axis**2 for axis in axes))
    tissue = 3 - np.digitize(radius + 0.15 * make_texture(shape, 3, rng), [0.75, 1.05])
    truth = tissue * (radius < 0.99)
    levels = np.array([20, 45, 95, 130])[truth]
    return _render_case(levels, truth, 0.2, 5, rng, classes=3, background="none", mask=truth > 0)


def make_phantom_sets(seed: int) -> dict[str, list[Case]]:
    rng = np.random.default_rng(seed)
    plane = (384, 448)
    volume = (64, 96, 96)
    y, x = np.indices(plane)
    phase_parameters = [(plane, 3, 0.6), (plane, 4, 0.5), (plane, 5, 0.3), (volume, 3, 0.5)]
    large_objects = [make_texture(plane, 45, rng) > 0.2 for _ in range(8)]
    targets = [np.hypot(y - 150, x - 200) < radius for radius in (5, 8, 14, 28) * 2]
    amplitudes = (0, 0.2, 0.4, 0.6) * 2
    empty = np.zeros(plane)
    return {
        "3 to 5 phases": [make_phases(*parameters, rng) for parameters in phase_parameters * 2],
        "nuclei": [make_nuclei(plane, rng, amplitude) for amplitude in amplitudes],
        "objects as wide as the shading": [
            _render_case(1000 + 600 * truth, truth, amplitude, 150, rng)
            for truth, amplitude in zip(large_objects, amplitudes, strict=True)
        ],
        "one small target": [
            _render_case(1000 + 300 * truth, truth, 0, 80, rng) for truth in targets
        ],
        "empty frames": [
            _render_case(1000 + empty, empty, amplitude, 40, rng) for amplitude in amplitudes
        ],
        "textured phases with pores": [
            make_porous_phases(shape, amplitude, rng)
            for shape in (plane, volume)
            for amplitude in amplitudes[:3]
        ],
    }


def load_cases(
    directory: Path, classes: int, background: str, targets: str | None = None
) -> Iterator[Case]:
    """Yield each `<name>.*` with its `<name>_truth.*`. Colour is converted to luminance.

    With the background "none", truth 0 is masked out.
    """
    for truth_path in sorted(directory.glob("*_truth.*")):
        (image,) = gmm.read_all(next(directory.glob(truth_path.name.split("_truth")[0] + ".*")))
        (truth_image,) = gmm.read_all(truth_path)
        truth = np.asarray(truth_image.data if truth_image.indices is None else truth_image.indices)
        pixels = np.asarray(image.data)
        if pixels.ndim > truth.ndim:
            pixels = pixels[..., :3] @ [0.2125, 0.7154, 0.0721]
        mask = truth > 0 if background == "none" and not truth.all() else None
        truth = truth > 0 if classes == 2 else truth
        yield Case(pixels, truth, classes, background, mask, image.spacing, targets=targets)


def load_set(argument: str) -> tuple[str, list[Case]]:
    """Load `DIRECTORY[:OPTION...]`. An option is a background, a class count or "rare"."""
    path = Path(argument)
    name, *options = path.name.split(":")
    background = next((option for option in options if option in ("bright", "none")), "dark")
    classes = next((int(option) for option in options if option.isdigit()), 2)
    targets = "rare" if "rare" in options else None
    cases = list(load_cases(path.with_name(name), classes, background, targets))
    if not cases:
        raise SystemExit(f"{path.with_name(name)} holds no file named <name>_truth.<suffix>")
    return name, cases
