"""The fitted parameters of one frame. The field names are keys in model files."""

from operator import not_
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator, PositiveInt

MAX_OPENING_RADIUS = 3

FitStatus = Literal["ok", "one class", "fewer classes", "no pixels"]


def get_fit_status(class_count: int, requested_class_count: int) -> FitStatus:
    """Return the status of a fit that has `class_count` classes."""
    if class_count < 2:
        return "one class" if class_count else "no pixels"
    return "ok" if class_count == requested_class_count else "fewer classes"


def _validate_finite_array(values: object) -> np.ndarray:
    array = np.asarray(values, np.float64)
    is_finite = np.isfinite(array)
    if not is_finite.all():
        raise ValueError(f"must hold finite numbers only, got {array[~is_finite][0]}")
    return array


FiniteArray = Annotated[
    np.ndarray, PlainValidator(_validate_finite_array), PlainSerializer(np.ndarray.tolist)
]


class FrozenRecord(BaseModel):
    """An immutable, JSON-serializable record that rejects unknown keys and non-finite floats."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class BiasField(FrozenRecord):
    """Uneven illumination and background, on a coarse grid.

    pixel = pivot + shift + bias * (corrected - pivot), where bias = 1 + slope * shift.

    Attributes
    ----------
    shift : ndarray of shape (C, z, y, x)
        The field offset at nodes that span the frame's region from edge to edge.
    pivot : ndarray of shape (C,)
        The intensity that changes by exactly `shift`.
    slope : ndarray of shape (C,)
        The gain coefficient: 0 for an additive field, ``1 / pivot`` for a multiplicative one.
    level : ndarray of shape (C,)
        A positive reference intensity, relative to which the shifts of two frames are compared.
    gain : ndarray of shape (z, y, x) or None
        The bias of the outputs, if the labels follow the objects' contrast by a contrast map.
        It depends on the intensity 0, and labels must not.
    """

    shift: FiniteArray
    pivot: FiniteArray
    slope: FiniteArray
    level: FiniteArray
    gain: FiniteArray | None = None

    def compute_gain_nodes(self) -> np.ndarray:
        """Return the (C, z, y, x) bias of the outputs at the nodes."""
        if self.gain is not None:
            return np.broadcast_to(self.gain, self.shift.shape)
        return 1 + self.slope[:, None, None, None] * self.shift


class PeakRelativeThreshold(FrozenRecord):
    """An object boundary level that depends on the local maximum intensity.

    Values are scaled so that the background mean is 0 and the global threshold is 1. A pixel
    belongs to an object if its local maximum `peak` exceeds 1 and its value exceeds
    ``clip(lift + share * peak, floor, ceiling)``.

    Attributes
    ----------
    ground : {0, 1}
        The index of the background class.
    share : float
        The fraction of the local maximum.
    floor, ceiling : float
        The lower and upper bound of the boundary level.
    lift : float
        The constant term of the boundary level.
    contrast : ndarray of shape (z, y, x) or None
        The relative object contrast (about 1) at grid nodes. Values are divided by it first.
    radius : float or None
        The radius of the local maximum, in pixels of the finest axis. None is 6, or 3 in a volume.
    """

    ground: Literal[0, 1]
    share: float
    floor: float
    ceiling: float
    lift: float = 0.0
    contrast: FiniteArray | None = None
    radius: float | None = None


class Surround(FrozenRecord):
    """A margin or a rim: the pixels inside the convex polytope `outer` and outside `inner`.

    Attributes
    ----------
    inner, outer : ndarray of shape (n, 4)
        Planes in pixel coordinates. A pixel is inside if no ``plane @ (z, y, x, 1)`` is positive.
    """

    inner: FiniteArray
    outer: FiniteArray


class ScoreCorrection(FrozenRecord):
    """A local change of the two-class score: it gains ``offset * max(abs(score), unit)``.

    Attributes
    ----------
    offsets : ndarray of shape (z, y, x)
        The offsets at grid nodes, from -2 to 2. Beyond the grid, the nearest node applies.
    first, stride : tuple of int
        The pixel coordinates of the first node, and the pixels between nodes.
    unit : float
        The typical magnitude of a score.
    """

    offsets: FiniteArray
    first: tuple[int, int, int]
    stride: tuple[PositiveInt, PositiveInt, PositiveInt]
    unit: float


class FrameFit(FrozenRecord):
    """The classes of a frame, darkest first, in image units after bias field removal.

    K is the number of fitted classes, which can be less than the number requested. C is the
    number of channels.

    Attributes
    ----------
    status : {"ok", "one class", "fewer classes", "no pixels"}
        Whether the fit has the requested number of classes.
    means : ndarray of shape (K, C)
        The class means.
    covariances : ndarray of shape (K, C, C)
        The class covariance matrices.
    weights : ndarray of shape (K,)
        The mixture weights.
    thresholds : ndarray of shape (K - 1,)
        The class boundaries on the channel mean. Empty if `joint` is true.
    joint : bool
        Whether pixels are scored by the multivariate Gaussians instead of by `thresholds`.
    pooled : bool
        Whether joint scores use the pooled covariance and equal weights, which makes them linear.
    opening_radii : dict of int to int
        For a class index, the radius in pixels of the opening that removes its thin layers.
    rims : PeakRelativeThreshold or None
        The rule for boundary pixels, if any.
    sensitivity : float
        The octaves by which the threshold lies nearer to the background than the automatic one.
    score_shift : float
        A constant that is added to the joint scores.
    pins : dict of int to int
        The class index of each scribble label.
    learned : dict of str to bool, float or str
        The settings that the scribbles changed. If `background` is among them, the two classes
        are in reverse order, so that they get the labels of the changed setting.
    correction : ScoreCorrection or None
        The local correction that the scribbles gave, if any.
    field : BiasField or None
        The bias field, if any.
    blur : float
        The sigma, in pixels, of the Gaussian blur that is applied before scoring.
    smoothing : float
        The weight (lambda) of the neighbourhood term.
    score_scale : float
        The factor on the smoothed scores in the memberships. It does not change the labels.
    pure_means : ndarray of shape (K, C) or None
        The intensities of pixels that one class fills, for unmixing. None means `means`.
    padding : float or None
        Pixels that equal this value on every channel are excluded.
    surrounds : tuple of Surround
        The pixels in any of these regions are excluded.
    quality : float
        The expected Dice of the labels.
    energy : tuple of float
        The energy of the local GMM at each iteration.
    converged : bool
        Whether the iteration converged.
    chosen : dict of str to bool, float or str
        The automatically selected values, keyed by the setting that overrides each.
    """

    status: FitStatus
    means: FiniteArray
    covariances: FiniteArray
    weights: FiniteArray
    thresholds: FiniteArray
    joint: bool = False
    pooled: bool = False
    opening_radii: dict[int, Annotated[int, Field(ge=1, le=MAX_OPENING_RADIUS)]] = {}
    rims: PeakRelativeThreshold | None = None
    sensitivity: float = Field(0.0, exclude_if=not_)
    score_shift: float = Field(0.0, exclude_if=not_)
    pins: dict[int, int] = {}
    learned: dict[str, bool | float | str] = Field({}, exclude_if=not_)
    correction: ScoreCorrection | None = Field(None, exclude_if=not_)
    field: BiasField | None = None
    blur: float = 0.0
    smoothing: float = 0.0
    score_scale: float = Field(1.0, gt=0, le=1)
    pure_means: FiniteArray | None = None
    padding: float | None = None
    surrounds: tuple[Surround, ...] = ()
    quality: float = 0.0
    energy: tuple[float, ...] = ()
    converged: bool = True
    chosen: dict[str, bool | float | str] = {}
