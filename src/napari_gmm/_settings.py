"""Each setting's name, default, range and help. Forms, flags and docs are generated from it."""

from collections.abc import Iterator
from functools import cache
from numbers import Real
from operator import not_
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    TypeAdapter,
    ValidationInfo,
    field_validator,
)

from napari_gmm._utils.units import LENGTH_UNITS, parse_unit_name

MAX_CLASSES = 16
MAX_BLUR = 4.0
MAX_SENSITIVITY = 4.0

Background = Literal["dark", "bright", "none"]
TimeMode = Literal["independent", "shared", "smooth"]
Stain = Literal["hematoxylin", "eosin", "dab"]  # in the order of skimage.color.rgb2hed
PropertyName = Literal[
    "perimeter",
    "axis_major_length",
    "axis_minor_length",
    "eccentricity",
    "solidity",
    "area",
    "area_bbox",
    "area_convex",
    "area_filled",
    "equivalent_diameter_area",
    "euler_number",
    "extent",
    "feret_diameter_max",
    "orientation",
    "perimeter_crofton",
]
_ClassLabel = Annotated[int, Field(ge=1, le=255)]
_CLASS_COUNT = TypeAdapter[int](Annotated[int, Field(ge=2, le=MAX_CLASSES)])


AUTO = "auto"


def walk_annotation(annotation: Any) -> Iterator[Any]:
    """Yield a type annotation and, recursively, its arguments."""
    yield annotation
    for argument in get_args(annotation):
        yield from walk_annotation(argument)


@cache
def _get_keywords(model_class: type[BaseModel], field_name: str) -> dict[str, str | None]:
    """Map each lower-case keyword that a field accepts to the value that it denotes."""
    annotations = list(walk_annotation(model_class.model_fields[field_name].annotation))
    literals = (
        get_args(annotation) for annotation in annotations if get_origin(annotation) is Literal
    )
    keywords: dict[str, str | None] = {word: word for words in literals for word in words}
    return keywords | {AUTO: None} if NoneType in annotations else keywords


class ValidatedModel(BaseModel):
    """A frozen model of user input. Keywords match in any case, and "auto" denotes None."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _normalize_keywords(cls, value: Any, info: ValidationInfo) -> Any:
        keywords = _get_keywords(cls, info.field_name or "")

        def normalize_keyword(word: Any) -> Any:
            return keywords.get(word.strip().lower(), word) if isinstance(word, str) else word

        return (
            list(map(normalize_keyword, value))
            if isinstance(value, list | tuple)
            else normalize_keyword(value)
        )


def _is_none(value: object) -> bool:
    return value is None


def _get_method(settings: Any) -> Any:
    return settings.get("method") if isinstance(settings, dict) else getattr(settings, "method", "")


class ChildSegmentation(ValidatedModel):
    """A further segmentation of the same image, whose objects are counted in each parent.

    Parameters
    ----------
    name : str
        The key in `Objects.children`, and the prefix of its columns, as in `spots_count`. Letters,
        digits and underscores, starting with a letter.
    settings : ThresholdSettings or LocalGmmSettings
        The method, channel or stain, and object settings. `axes`, `spacing`, `unit` and
        `frame_interval` are replaced by the parent's.

    Raises
    ------
    pydantic.ValidationError
        If `name` is invalid, or `settings` has children of its own.

    Examples
    --------
    >>> import napari_gmm as gmm
    >>> spots = gmm.ChildSegmentation(name="spots", settings=gmm.ThresholdSettings(channel=2))
    >>> recipe = gmm.LocalGmmSettings(channel=0, objects=gmm.ObjectSettings(children=[spots]))
    >>> recipe.objects.children[0].name
    'spots'
    """

    name: str
    settings: Annotated[
        Annotated[ThresholdSettings, Tag("threshold")]
        | Annotated[LocalGmmSettings, Tag("local_gmm")],
        Discriminator(
            _get_method,
            custom_error_type="method",
            custom_error_message="a child's settings should have method 'threshold' or 'local_gmm'",
        ),
    ]

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not (name.isascii() and name.isidentifier() and name[0].isalpha()):
            raise ValueError("a name should start with a letter, followed by letters, digits or _")
        if name in ("object", "object_area", "object_volume"):
            raise ValueError(f"the name {name!r} is reserved for the parent's columns")
        return name

    @field_validator("settings")
    @classmethod
    def _check_depth(cls, settings: Settings) -> Settings:
        if settings.objects is not None and settings.objects.children:
            raise ValueError("a child cannot have children; list them all under the parent")
        return settings


class ObjectSettings(ValidatedModel):
    """How objects are found (hole filling, then splitting, then filters) and measured.

    Parameters
    ----------
    label : int or tuple of int, optional
        The label of the class whose objects are found, from 1 to 255. By default the highest.
        Several classes are merged into one mask.
    min_size : float, default 0
        The minimum area or volume of an object, in the units of the spacing.
    max_size : float, optional
        The maximum area or volume of an object, in the units of the spacing.
    exclude_border : bool, default False
        Whether to drop the objects that touch the border of the frame.
    fill_holes : bool, default False
        Whether the pixels that an object encloses become part of it.
    split : bool, default False
        Whether touching objects are split.
    ring_width : float, optional
        The width of a band around each object in which intensities are measured too, in the unit
        of the spacing.
    properties : tuple of str, optional
        Shape properties of `skimage.measure.regionprops_table` to add as columns.
    children : tuple of ChildSegmentation, optional
        Further segmentations of the same image, whose objects are counted in each object.

    Raises
    ------
    pydantic.ValidationError
        If a keyword is unknown or a value is out of range.

    Examples
    --------
    >>> import napari_gmm as gmm
    >>> settings = gmm.ThresholdSettings(objects=gmm.ObjectSettings(min_size=20, split=True))
    >>> settings.objects.min_size
    20.0
    """

    label: tuple[_ClassLabel, ...] | _ClassLabel | None = Field(
        None,
        title="Label",
        description="Label of the class whose objects are found, or several to merge. Automatic "
        "takes the highest.",
    )
    min_size: float = Field(
        0,
        ge=0,
        title="Minimum size",
        description="Drop objects whose area or volume, in the units of the spacing, is smaller.",
    )
    # Fields with `exclude_if` are absent from files and parameter hashes while at their default.
    max_size: float | None = Field(
        None,
        gt=0,
        exclude_if=_is_none,
        title="Maximum size",
        description="Drop objects whose area or volume, in the units of the spacing, is larger.",
    )
    exclude_border: bool = Field(
        False,
        exclude_if=not_,
        title="Exclude border",
        description="Drop objects that touch the border of the frame.",
    )
    fill_holes: bool = Field(
        False, title="Fill holes", description="Count whatever an object encloses as part of it."
    )
    split: bool = Field(
        False, title="Split touching", description="Split objects that touch each other."
    )
    ring_width: float | None = Field(
        None,
        gt=0,
        exclude_if=_is_none,
        title="Ring width",
        description="Also measure a band of this width around each object, in the unit of the "
        "spacing.",
    )
    properties: tuple[PropertyName, ...] = Field(
        (),
        exclude_if=not_,
        title="Shape columns",
        description="Further columns of shape, as scikit-image defines them.",
    )
    children: tuple[ChildSegmentation, ...] = Field(
        (),
        exclude_if=not_,
        description="Further segmentations of the same image, whose objects are counted in each "
        "object.",
    )

    @field_validator("label")
    @classmethod
    def _normalize_label(cls, label: tuple[int, ...] | int | None) -> tuple[int, ...] | int | None:
        if not isinstance(label, tuple):
            return label
        if not label:
            raise ValueError("it should name at least one class")
        return tuple(sorted(set(label))) if len(set(label)) > 1 else label[0]

    @field_validator("max_size")
    @classmethod
    def _check_size_range(cls, max_size: float | None, info: ValidationInfo) -> float | None:
        if max_size is not None and max_size < info.data.get("min_size", 0):
            raise ValueError(f"it should be at least min_size={info.data['min_size']:g}")
        return max_size

    @field_validator("properties", mode="before")
    @classmethod
    def _wrap_property(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else () if value is None else value

    @field_validator("children")
    @classmethod
    def _check_child_names(
        cls, children: tuple[ChildSegmentation, ...]
    ) -> tuple[ChildSegmentation, ...]:
        # Case-insensitive, because a name becomes part of a file name.
        if len({child.name.lower() for child in children}) < len(children):
            raise ValueError("each child should have a different name")
        return children


class CommonSettings(ValidatedModel):
    """The settings of both methods. None selects a value automatically from the image.

    Parameters
    ----------
    axes : str, optional
        One code per axis: Z, Y, X for space, T time, C channels, S RGB(A) samples, I unrelated
        images. Optional for a 2D image, and for one that names its axes.
    spacing : float or tuple of float, optional
        The positive pixel size of each spatial axis, in the order of `axes`, or one for all.
    background : {"dark", "bright", "none"}, default "dark"
        The class that gets label 0: the darkest, the brightest, or none.
    time : {"independent", "shared", "smooth"}, optional
        Unrelated fits, one fit for all frames, or per-frame fits smoothed over time. By default
        the frames along T share one choice of model, and each fits its own parameters.
    channel : int, optional
        The index of the only channel to use.
    stain : {"hematoxylin", "eosin", "dab"}, optional
        For an RGB slide: the stain whose optical density is segmented.
    frame_interval : float, optional
        The seconds between frames, for the tables. By default the times in the file.
    thresholds : float or tuple of float, optional
        ``classes - 1`` ascending boundaries in corrected intensity, which replace the fitted ones.
    sensitivity : float, default 0
        For two classes: the octaves, from -4 to 4, by which the objects' minimum contrast is
        lowered. At 1, objects of half the automatic contrast count too.
    boundary_offset : float, default 0
        For two classes: moves the outlines outwards (up to 1) or inwards (down to -1).
    targets : {"common", "rare"}, optional
        For two classes: all objects (the default), or only a few sharp targets among clutter.
    margins : bool, optional
        Whether to exclude a margin or rim around the field of view. By default, unless
        `thresholds` is given.
    published : bool, default False
        Whether to run the algorithm as published, without this package's additions.
    unit : str, optional
        The unit of length of `spacing`, of `min_size` and of the tables, such as "um".
    objects : ObjectSettings, optional
        The defaults of `Result.objects`.
    """

    axes: str | None = Field(
        None,
        title="Axes",
        description="One letter per axis: Z, Y, X space, T time, C channels, S RGB(A) samples, "
        "I unrelated images. Optional for 2D.",
    )
    spacing: tuple[Annotated[float, Field(gt=0)], ...] | None = Field(
        None,
        title="Spacing",
        description="Pixel size for each spatial axis, in the order of the axes, or one for all.",
    )
    background: Background = Field(
        "dark",
        title="Objects",
        description="Which class gets label 0: the darkest, the brightest, or none of them.",
    )
    time: TimeMode | None = Field(
        None,
        title="Time",
        description="Fit each frame on its own, fit one model for all frames, or follow drift "
        "and bleaching smoothly. Automatic chooses one model for the movie, and fits its "
        "parameters to each frame.",
    )
    channel: int | None = Field(
        None, ge=0, title="Channel", description="Use this channel only, counted from 0."
    )
    stain: Stain | None = Field(
        None,
        exclude_if=_is_none,
        title="Stain",
        description="For a colour slide: segment the optical density of this stain. Glass is "
        "background.",
    )
    frame_interval: float | None = Field(
        None,
        gt=0,
        exclude_if=_is_none,
        title="Frame interval",
        description="Seconds between frames, for the tables. Automatic takes the file's times.",
    )
    thresholds: tuple[float, ...] | None = Field(
        None,
        title="Thresholds",
        description="Boundaries between the classes, in corrected intensity, to use instead of "
        "the fitted ones.",
    )
    sensitivity: float = Field(
        0,
        ge=-MAX_SENSITIVITY,
        le=MAX_SENSITIVITY,
        exclude_if=not_,
        title="Sensitivity",
        description="For two classes: each step of 1 halves the contrast that an object needs. "
        "Negative values keep only the strongest objects.",
    )
    boundary_offset: float = Field(
        0,
        ge=-1,
        le=1,
        exclude_if=not_,
        title="Boundary offset",
        description="For two classes: move the outlines outwards (positive) or inwards (negative), "
        "relative to each object's contrast.",
    )
    targets: Literal["common", "rare"] | None = Field(
        None,
        title="Targets",
        description="For two classes: outline all objects (the default), or only the few "
        "sharpest targets among clutter.",
    )
    margins: bool | None = Field(
        None,
        exclude_if=_is_none,
        title="Exclude margins",
        description="Find a margin or rim around the field of view, and give it label 0. "
        "Automatic does so unless thresholds are given.",
    )
    published: bool = Field(
        False,
        title="Published algorithm",
        description="Turn off every addition of ours and run the algorithm as published.",
    )
    # These two affect the tables and not the labels. Without a title, they get no form field.
    unit: str | None = Field(
        None,
        exclude_if=_is_none,
        description="Unit of length of `spacing`, of `min_size` and of the tables. A spacing that "
        "comes from the file is converted to it.",
    )
    objects: ObjectSettings | None = Field(
        None, exclude_if=_is_none, description="The defaults of `objects()`."
    )

    @field_validator("spacing", "thresholds", mode="before")
    @classmethod
    def _wrap_scalar(cls, value: Any) -> Any:
        return (value,) if isinstance(value, Real) else value

    @field_validator("unit")
    @classmethod
    def _normalize_unit(cls, text: str | None) -> str | None:
        name = parse_unit_name(text, LENGTH_UNITS)
        if text is not None and name is None:
            raise ValueError("it should be a unit of length, such as nm, um, mm, cm or m")
        return name


class ThresholdSettings(CommonSettings):
    """The settings of `threshold`: selective sampling with Gaussian mixture parameter estimation.

    Instances are immutable. None selects a value automatically from the image.

    Parameters
    ----------
    smoothing : float, optional
        The sigma of the Gaussian blur before thresholding, from 0 to 4 pixels.
    edge_scale : float, optional
        The sigma of the Gaussian blur for edge detection, from 0 to 4 pixels.
    edge_strength : float, optional
        The minimum Laplacian of a sampled edge (L0 in the paper), in intensity units.
    remove_background : bool, default False
        Whether to flatten an uneven or cluttered background before thresholding.
    axes, spacing, background, time, channel, thresholds, targets, published, unit, objects
        See `CommonSettings`, and docs/settings.md.
    stain, frame_interval, sensitivity, boundary_offset
        Likewise.

    Raises
    ------
    pydantic.ValidationError
        If a keyword is unknown or a value is out of range.

    Examples
    --------
    >>> import napari_gmm as gmm
    >>> gmm.ThresholdSettings(axes="ZYX", spacing=(2, 0.5, 0.5), smoothing=1).spacing
    (2.0, 0.5, 0.5)
    """

    method: Literal["threshold"] = "threshold"
    smoothing: float | None = Field(
        None,
        ge=0,
        le=MAX_BLUR,
        title="Smoothing",
        description="Sigma, in pixels, of the Gaussian blur applied before the threshold.",
    )
    edge_scale: float | None = Field(
        None,
        ge=0,
        le=MAX_BLUR,
        title="Edge scale",
        description="Sigma, in pixels, of the blur under which edges are found.",
    )
    edge_strength: float | None = Field(
        None,
        ge=0,
        title="Edge strength",
        description="L0: only edges whose Laplacian exceeds this intensity are sampled.",
    )
    remove_background: bool = Field(
        False,
        title="Remove background",
        description="Flatten an uneven or cluttered background before the threshold.",
    )


class LocalGmmSettings(CommonSettings):
    """The settings of `local_gmm`, the local Gaussian mixture model.

    Instances are immutable. None selects a value automatically from the image.

    Parameters
    ----------
    classes : int or "auto", default 2
        The number of intensity classes, including the background, from 2 to 16. "auto" selects one
        count for all frames, which `Result.settings` then holds.
    bias : bool, optional
        Whether to estimate and remove a bias field.
    shading : {"smooth", "haze"}, optional
        The model of the bias field: smooth illumination of all classes or, for two classes, a
        nonparametric additive background.
    window : float, optional
        The scale of the bias field, at least 2 pixels. A larger window gives a smoother field.
    smoothing : float, optional
        The weight of the neighborhood term (lambda in the paper), from 0 to 50.
    blur : float, optional
        The sigma of the Gaussian blur before classification, from 0 to 4 pixels.
    rims : bool, optional
        For two classes: whether to threshold each object relative to its peak intensity.
    object_diameter : float, optional
        For two classes: the diameter of a typical object, in the unit of the spacing.
    axes, spacing, background, time, channel, thresholds, targets, published, unit, objects
        See `CommonSettings`, and docs/settings.md.
    stain, frame_interval, sensitivity, boundary_offset
        Likewise.

    Raises
    ------
    pydantic.ValidationError
        If a keyword is unknown or a value is out of range.

    Examples
    --------
    >>> import napari_gmm as gmm
    >>> settings = gmm.LocalGmmSettings(classes=3, time="Smooth", window="auto")
    >>> settings.classes, settings.time, settings.window
    (3, 'smooth', None)
    """

    method: Literal["local_gmm"] = "local_gmm"
    classes: int | Literal["auto"] = Field(
        2,
        ge=2,
        le=MAX_CLASSES,
        title="Classes",
        description="Number of intensity classes, the background included. Automatic counts the "
        "peaks of the corrected histogram.",
    )
    bias: bool | None = Field(
        None, title="Bias field", description="Estimate and remove uneven illumination."
    )
    shading: Literal["smooth", "haze"] | None = Field(
        None,
        title="Shading",
        description="Smooth illumination that all classes share, or, for two classes, a haze or "
        "stain that is read from the background between the objects.",
    )
    window: float | None = Field(
        None,
        ge=2,
        le=1e6,
        title="Window",
        description="Scale of the bias field, in pixels. A larger window gives a stiffer field.",
    )
    smoothing: float | None = Field(
        None,
        ge=0,
        le=50,
        title="Smoothing",
        description="Lambda: how strongly a pixel prefers the class of its neighbours.",
    )
    blur: float | None = Field(
        None,
        ge=0,
        le=MAX_BLUR,
        title="Blur",
        description="Sigma, in pixels, of the Gaussian blur applied before classes are scored.",
    )
    rims: bool | None = Field(
        None,
        title="Rims",
        description="For two classes: outline each object at a share of its own brightness, so "
        "that bright objects do not swell and dim ones do not shrink.",
    )
    object_diameter: float | None = Field(
        None,
        gt=0,
        exclude_if=_is_none,
        title="Object diameter",
        description="For two classes: the diameter of a typical object, in the unit of the "
        "spacing. It guides the choice of background and level, and filters nothing.",
    )

    @field_validator("classes", mode="plain", json_schema_input_type=int | Literal["auto"])
    @classmethod
    def _check_classes(cls, value: Any) -> int | str:
        """Apply the limits to a number only, and report its error alone."""
        if isinstance(value, str) and value.strip().lower() == AUTO:
            return AUTO
        return _CLASS_COUNT.validate_python(value)

    @property
    def class_count(self) -> int:
        """The value of `classes` in a run, which has replaced "auto"."""
        assert isinstance(self.classes, int)
        return self.classes


Settings = ThresholdSettings | LocalGmmSettings
