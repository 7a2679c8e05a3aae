"""Sample images that need no network access, each with suitable settings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage as ndi
from skimage import data

from napari_gmm._settings import LocalGmmSettings, Settings, ThresholdSettings
from napari_gmm._utils.axis_codes import SPACE_AXES, remove_axes, select_axes

LayerData = tuple[np.ndarray, dict[str, Any], str]


@dataclass(frozen=True)
class Sample:
    """An image with suitable settings and, if it is synthetic, its ground truth.

    Attributes
    ----------
    name : str
        The name of the image layer.
    image : ndarray
        The pixels, with the axes `settings.axes`.
    settings : ThresholdSettings or LocalGmmSettings
        Settings for `napari_gmm.segment`, including the axes and any spacing.
    unit : str or None
        The length unit of `settings.spacing`.
    frame_interval : float or None
        The time between frames, in seconds.
    mask : ndarray of bool, shaped like `image`, or None
        The pixels to segment.
    truth : ndarray of uint8, shaped like `image`, or None
        The ground-truth class labels.
    instances : ndarray of uint8, shaped like `image`, or None
        The ground-truth object labels. An object has the same label in every frame.
    bias : ndarray of float32, shaped like one frame, or None
        The multiplicative bias field, with a mean of 1 inside `mask`.

    Examples
    --------
    >>> import napari_gmm as gmm
    >>> from napari_gmm.samples import small_target
    >>> sample = small_target()
    >>> result = gmm.segment(sample.image, sample.settings, mask=sample.mask)
    >>> bool((result.labels == sample.truth).mean() > 0.999)
    True
    """

    name: str
    image: np.ndarray
    settings: Settings
    unit: str | None = None
    frame_interval: float | None = None
    mask: np.ndarray | None = None
    truth: np.ndarray | None = None
    instances: np.ndarray | None = None
    bias: np.ndarray | None = None

    def layers(self) -> list[LayerData]:
        """Convert the sample to napari layer data.

        Returns
        -------
        list of (ndarray, dict, str)
            The data, keyword arguments and type of each layer: a hidden Labels layer if there is
            a mask, then the Image layer, with `settings` in its "suggested_settings" metadata.

        Examples
        --------
        >>> from napari_gmm.samples import small_target
        >>> [(options["name"], layer_type) for _, options, layer_type in small_target().layers()]
        [('small target', 'image')]
        """
        axes = self.settings.axes or ""
        space_axes = select_axes(axes, SPACE_AXES)
        spacing = self.settings.spacing or [1.0] * len(space_axes)
        scales = {"T": self.frame_interval} | dict(zip(space_axes, spacing, strict=True))
        units = {"T": "s"} | dict.fromkeys(space_axes, self.unit or "pixel")
        layer_axes = remove_axes(axes, "S")
        geometry = {
            "axis_labels": tuple(layer_axes.lower()),
            "scale": tuple(scales[axis] for axis in layer_axes),
            "units": tuple(units[axis] for axis in layer_axes),
        }
        settings = self.settings.model_dump(exclude_unset=True) | {"method": self.settings.method}
        image_options = {
            "name": self.name,
            "rgb": "S" in axes,
            "metadata": {"suggested_settings": settings},
        }
        image_layer: LayerData = (self.image, geometry | image_options, "image")
        if self.mask is None:
            return [image_layer]
        mask_options = {"name": f"{self.name} mask", "visible": False}
        return [(self.mask.astype(np.uint8), geometry | mask_options, "labels"), image_layer]


def page() -> Sample:
    """Load scikit-image's scan of a printed page under uneven illumination.

    Returns
    -------
    Sample
        `image` is uint8 with shape (191, 384). There is no ground truth.
    """
    return Sample("page", data.page(), LocalGmmSettings(axes="YX", background="bright"))


def histology() -> Sample:
    """Load scikit-image's micrograph of colonic glands stained with DAB and hematoxylin.

    Acquired at the Center for Microscopy and Molecular Imaging; no known copyright restrictions.

    Returns
    -------
    Sample
        `image` is uint8 RGB with shape (512, 512, 3). There is no ground truth.
    """
    settings = LocalGmmSettings(axes="YXS", background="bright")
    return Sample("histology", data.immunohistochemistry(), settings)


def small_target(seed: int = 0) -> Sample:
    """Generate a noisy frame with one target on 0.4% of it, too small for a histogram mode.

    Parameters
    ----------
    seed : int
        The seed of the noise.

    Returns
    -------
    Sample
        `image` is uint8 with shape (384, 384). `truth` is set.
    """
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:384, :384]
    truth = _compute_elliptical_distance(y - 150, x - 230, radii=(11, 17), angle=0.5) <= 1
    image = 90 + 60 * ndi.gaussian_filter(truth * 1.0, 0.7) + rng.normal(0, 14, truth.shape)
    return Sample(
        "small target",
        _round_to_dtype(image, np.uint8),
        ThresholdSettings(axes="YX"),
        truth=truth.astype(np.uint8),
    )


def shaded_volume(seed: int = 0) -> Sample:
    """Generate an MRI-like head phantom: three tissues, a coil bias field and thick slices.

    Parameters
    ----------
    seed : int
        The seed of the tissue boundaries and the noise.

    Returns
    -------
    Sample
        `image` is uint16 with shape (48, 128, 112) and axes "ZYX". `mask`, `truth` and `bias`
        are set.
    """
    rng = np.random.default_rng(seed)
    shape = (48, 128, 112)
    z, y, x = np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij", sparse=True)
    radius = np.sqrt(z**2 + y**2 + x**2) / 0.95
    perturbation = ndi.gaussian_filter(rng.normal(size=shape), (1.5, 3, 3))
    perturbed_radius = radius + 0.1 * radius * perturbation / perturbation.std()
    ventricles = (z / 0.3) ** 2 + (y / 0.3) ** 2 + ((abs(x) - 0.12) / 0.08) ** 2 < 1
    mask = radius < 1
    truth = np.where(ventricles, 1, 3 - np.digitize(perturbed_radius, [0.72, 0.95])) * mask
    bias = np.exp(0.25 * x - 0.2 * y + 0.12 * z - 0.15 * y**2)
    bias /= bias[mask].mean()
    intensities = np.array([40, 300, 620, 900])[truth]
    return Sample(
        "shaded volume",
        _round_to_dtype(np.abs(intensities * bias + rng.normal(0, 45, shape)), np.uint16),
        LocalGmmSettings(axes="ZYX", spacing=(3.0, 1.5, 1.5), classes=3, background="none"),
        unit="mm",
        mask=mask,
        truth=truth.astype(np.uint8),
        bias=bias.astype(np.float32),
    )


def bleaching_movie(seed: int = 0) -> Sample:
    """Generate a time series of drifting fluorescent nuclei under uneven illumination.

    There are 36 nuclei, 12 of them in touching pairs. The intensity decays exponentially to a
    third of its initial value, and has shot noise and read noise.

    Parameters
    ----------
    seed : int
        The seed of the nuclei's positions, shapes and intensities, and of the noise.

    Returns
    -------
    Sample
        `image` is uint16 with shape (12, 320, 384) and axes "TYX", at 0.65 um per pixel and 60 s
        per frame. `truth` and `instances` have the same shape, and `bias` has shape (320, 384).

    Examples
    --------
    >>> from napari_gmm.samples import bleaching_movie
    >>> movie = bleaching_movie()
    >>> movie.image.shape, movie.settings.axes
    ((12, 320, 384), 'TYX')
    >>> int(movie.instances.max())
    36
    """
    rng = np.random.default_rng(seed)
    frame_count = 12
    shape = (320, 384)
    nuclei = _generate_nuclei(rng, shape)
    intensity_by_label = np.append(1, rng.uniform(2.5, 3.1, nuclei.max()))
    texture = ndi.gaussian_filter(rng.normal(size=shape), 1.5)
    fluorescence = ndi.gaussian_filter(
        intensity_by_label[nuclei] + (nuclei > 0) * 0.12 * texture / texture.std(), 0.8
    )
    y, x = np.ogrid[: shape[0], : shape[1]]
    bias = 0.3 + np.exp(-((y - 90) ** 2 + (x - 110) ** 2) / (2 * 140**2))
    bias /= bias.mean()
    shifts = [(t // 3, t // 2) for t in range(frame_count)]
    bleaching = np.geomspace(1, 1 / 3, frame_count)[:, None, None]
    frames = np.stack([np.roll(fluorescence, shift, (0, 1)) for shift in shifts])
    photons = 150 * bleaching * bias * frames
    instances = np.stack([np.roll(nuclei, shift, (0, 1)) for shift in shifts])
    return Sample(
        "bleaching nuclei",
        _round_to_dtype(4 * rng.poisson(photons) + rng.normal(0, 6, photons.shape), np.uint16),
        LocalGmmSettings(axes="TYX", spacing=(0.65, 0.65)),
        unit="um",
        frame_interval=60.0,
        truth=(instances > 0).astype(np.uint8),
        instances=instances,
        bias=bias.astype(np.float32),
    )


def _generate_nuclei(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    """Return labeled ellipses on a jittered grid, with a touching pair at every fifth point."""
    y, x = np.mgrid[: shape[0], : shape[1]]
    grid_points = [(row, column) for row in range(34, 300, 61) for column in range(34, 360, 62)]
    distances = []
    for index, grid_point in enumerate(grid_points):
        angle = rng.uniform(0, np.pi)
        if index % 5 == 2:
            offset = 9.3 * np.array([np.cos(angle), np.sin(angle)])
            centers = [grid_point + offset, grid_point - offset]
            radii = (10.0, rng.uniform(10, 12))
        else:
            centers = [grid_point + rng.uniform(-11, 11, 2)]
            radii = (rng.uniform(8, 11), rng.uniform(11, 16))
        for row, column in centers:
            distances.append(_compute_elliptical_distance(y - row, x - column, radii, angle))
    return np.where(np.min(distances, 0) <= 1, np.argmin(distances, 0) + 1, 0).astype(np.uint8)


def _compute_elliptical_distance(
    y: np.ndarray, x: np.ndarray, radii: tuple[float, float], angle: float
) -> np.ndarray:
    """Return the distance from the origin, normalized to 1 on an ellipse rotated by `angle`."""
    cos = np.cos(angle)
    sin = np.sin(angle)
    return np.hypot((cos * y + sin * x) / radii[0], (cos * x - sin * y) / radii[1])


def _round_to_dtype(values: np.ndarray, dtype: type[np.unsignedinteger]) -> np.ndarray:
    return values.round().clip(0, np.iinfo(dtype).max).astype(dtype)


SAMPLES: dict[str, Callable[[], Sample]] = {
    "page": page,
    "small_target": small_target,
    "shaded_volume": shaded_volume,
    "bleaching_movie": bleaching_movie,
    "histology": histology,
}


def _make_open_command(create_sample: Callable[[], Sample]) -> Callable[[], list[LayerData]]:
    return lambda: create_sample().layers()


# The File > Open Sample commands that napari.yaml refers to.
open_page = _make_open_command(page)
open_small_target = _make_open_command(small_target)
open_shaded_volume = _make_open_command(shaded_volume)
open_bleaching_movie = _make_open_command(bleaching_movie)
open_histology = _make_open_command(histology)
