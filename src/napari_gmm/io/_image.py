"""One image of a file: its pixels and metadata."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_gmm._errors import InputError
from napari_gmm._utils.axis_codes import CHANNEL_AXES, UNKNOWN_AXIS, remove_axes
from napari_gmm._utils.units import convert_value
from napari_gmm.io._auxiliary import align_auxiliary_image
from napari_gmm.io._calibration import Calibration
from napari_gmm.io._lazy_arrays import get_chunk_shape, rearrange_axes

MAX_EAGER_READ_BYTES = 64 * 2**20


@dataclass(frozen=True, eq=False)
class Image:
    """One image of a file, as returned by `read` and `read_all`.

    Pass it to `threshold`, `local_gmm` or `Model.apply` in place of an array, and the result
    takes its axes and calibration. It can also be the `mask`, `scribbles` or `flat_field`.

    Attributes
    ----------
    data : array_like
        The pixels: a NumPy array, or a lazy array that reads the region that is indexed.
    axes : str
        One letter per axis of `data`, from "TIZYXCS", or "?" for an axis that the file does not
        identify.
    path : pathlib.Path
        The file or store that was opened.
    calibration : Calibration
        Spacing, origin and units by axis letter.
    position : int or None
        The 1-based index in a file of several images; None in a file of one image.
    levels : tuple of array_like
        The downsampled levels of a pyramid, finest first, with the same `axes` as `data`.
    parts : tuple of pathlib.Path
        The files that hold the pixels; empty if `path` is the only one.
    output : str or None
        The output name, such as "labels", if napari-gmm wrote the file.
    name : str or None
        The name of the well, such as "B3", or of the position, scene or series in a file of several
        images.
    notice : str
        How the file was interpreted, such as an applied orientation tag; otherwise empty.
    level_calibrations : tuple of Calibration
        One entry per entry of `levels`, or empty.
    opaque : array_like of bool or None
        False at fully transparent pixels. Has the shape of `data` without the S axis.
    indices : array_like of int or None
        The indices of a palette image. Has the shape of `data` without the S axis.
    channel_names : tuple of str
        One distinct name per index of the C axis; empty if the file names no channel. An image
        without a C axis has at most one name.
    timestamps : tuple of float
        The recorded time of each index of the T axis, in seconds after the first; empty if the
        file records none. `frame_times` also covers files that store only an interval.
    is_well : bool
        Whether `name` is that of a well in a plate.
    stack_calibration : Calibration or None
        The calibration including steps that the file states for axes that it lacks, as one slice
        of an exported stack does.

    Examples
    --------
    >>> import numpy as np
    >>> import napari_gmm as gmm
    >>> from napari_gmm.io import save_array
    >>> calibration = gmm.Calibration(spacing={"Y": 0.5, "X": 0.25}, unit="um")
    >>> pixels = np.zeros((40, 48), np.uint8)
    >>> path = save_array(pixels, "plane.ome.tif", "YX", calibration=calibration)
    >>> image = gmm.read(path)
    >>> image.axes, image.spacing, image.calibration.unit
    ('YX', (0.5, 0.25), 'micrometer')
    """

    data: Any
    axes: str
    path: Path
    calibration: Calibration = field(default_factory=Calibration)
    position: int | None = None
    levels: tuple[Any, ...] = ()
    parts: tuple[Path, ...] = ()
    output: str | None = None
    name: str | None = None
    notice: str = ""
    level_calibrations: tuple[Calibration, ...] = ()
    opaque: Any = None
    indices: Any = None
    channel_names: tuple[str, ...] = ()
    timestamps: tuple[float, ...] = ()
    is_well: bool = False
    stack_calibration: Calibration | None = None

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """The pixel size along each spatial axis, or None if any of them is uncalibrated."""
        return self.calibration.steps(self.axes)

    @property
    def frame_times(self) -> tuple[float, ...] | None:
        """The time of each index of the T axis in seconds, or None if it is unknown.

        These are the `timestamps`, which may be uneven, or else multiples of the frame interval.
        """
        if "T" not in self.axes:
            return None
        if self.timestamps:
            return self.timestamps
        if (unit := self.calibration.unit_of("T")) is None:
            return None
        start = convert_value(self.calibration.origin.get("T", 0.0), unit, "second")
        step = convert_value(self.calibration.get_signed_step("T"), unit, "second")
        return tuple(start + step * index for index in range(self.get_axis_length("T")))

    def get_axis_length(self, code: str) -> int:
        """Return the length of an axis.

        Parameters
        ----------
        code : str
            The axis letter, such as "C".

        Returns
        -------
        int
            1 if the image has no such axis.
        """
        return self.data.shape[self.axes.index(code)] if code in self.axes else 1

    def loaded_if_small(self) -> Image:
        """Read the pixels into memory if they take up to 64 MiB or are stored as one chunk.

        Returns
        -------
        Image
            A copy whose `data`, `opaque` and `indices` are NumPy arrays or None; otherwise this
            image. `opaque` becomes None if no pixel is transparent.
        """
        is_single_chunk = get_chunk_shape(self.data) == self.data.shape
        if self.data.nbytes > MAX_EAGER_READ_BYTES and not is_single_chunk:
            return self
        data = np.asarray(self.data)
        opaque = None if self.opaque is None else np.asarray(self.opaque)
        return replace(
            self,
            data=data,
            opaque=None if opaque is None or opaque.all() else opaque,
            indices=None if self.indices is None else np.asarray(self.indices),
        )

    def align_to(self, axes: str, role: str, reference: Image | None = None) -> Any:
        """Arrange the pixels as an auxiliary input of another image.

        Parameters
        ----------
        axes : str
            The axes of the other image.
        role : {"mask", "scribbles", "labels", "flat_field", "dark_field", "intensity_images"}
            The use of the pixels. For the first three, a palette image gives its indices, an RGB
            image one integer per color, and transparent pixels give 0.
        reference : Image, optional
            The other image, whose calibration must agree with this image's.

        Returns
        -------
        array_like
            One axis per letter of `axes`, with length 1 where this image lacks the axis. C and S
            are omitted unless this image has such an axis.

        Raises
        ------
        InputError
            If this image has more axes than `axes`, or is on another grid than `reference`.
        """
        return align_auxiliary_image(self, axes, role, reference)

    def move_to(self, reference: Image) -> Image:
        """Take the origin of another image.

        Parameters
        ----------
        reference : Image
            The image whose stage position is copied.

        Returns
        -------
        Image
            The image with that origin, and with its pixel size and NIfTI affine unchanged.
        """
        if not (self.calibration.origin or self.calibration.flipped_axes):
            return self  # an image without an origin matches any stage position
        origin = reference.calibration.convert_unit(self.calibration.unit).origin
        return replace(self, calibration=self.calibration.model_copy(update={"origin": origin}))

    def add_notice(self, sentence: str) -> Image:
        """Append to `notice`.

        Parameters
        ----------
        sentence : str
            The text to append. It may be empty.

        Returns
        -------
        Image
            A copy with the longer `notice`.
        """
        return replace(self, notice=f"{self.notice} {sentence}".strip())

    def with_axes(self, axes: str | None) -> Image:
        """Replace the axis letters. The pixels are not transposed.

        Parameters
        ----------
        axes : str or None
            One letter per axis of `data`, in either case; S may be omitted. None keeps the
            file's letters.

        Returns
        -------
        Image
            The image with these axes. An axis that changes between space and time loses its
            calibration.

        Raises
        ------
        InputError
            If `axes` has the wrong length, or is None while the file's axes contain "?".
        """
        if axes is None:
            if UNKNOWN_AXIS in self.axes:
                raise InputError(self._format_unknown_axes_message())
            return self
        new_axes = self._insert_sample_axis(axes.upper())
        if len(new_axes) != len(self.axes):
            raise InputError(
                f"The axes {axes!r} do not fit {self.path.name}, which has shape "
                f"{self.data.shape} and axes {self.axes}. Give one letter for each of its "
                f"{len(self.axes)} axes."
            )
        axis_mapping = dict(zip(self.axes, new_axes, strict=True))
        has_same_sample_axis = new_axes.find("S") == self.axes.find("S")
        return replace(
            self,
            axes=new_axes,
            calibration=self.calibration.renamed(axis_mapping),
            level_calibrations=tuple(
                calibration.renamed(axis_mapping) for calibration in self.level_calibrations
            ),
            opaque=self.opaque if has_same_sample_axis else self._expand_opaque_mask(new_axes),
            indices=self.indices if has_same_sample_axis else None,
            channel_names=self.channel_names if new_axes.find("C") == self.axes.find("C") else (),
            timestamps=self.timestamps if new_axes.find("T") == self.axes.find("T") else (),
        )

    def _expand_opaque_mask(self, new_axes: str) -> Any:
        """Return `opaque` with a singleton axis where `new_axes` renames the RGB sample axis."""
        axis = self.axes.find("S")
        if self.opaque is None or axis < 0 or "S" in new_axes or self.data.shape[axis] != 3:
            return None
        return rearrange_axes(self.opaque, [*range(axis), None, *range(axis, len(new_axes) - 1)])

    def _insert_sample_axis(self, axes: str) -> str:
        """Add an omitted S to `axes`, so that trailing RGB samples are never taken for X."""
        if "S" not in self.axes or "S" in axes:
            return axes
        if len(axes) == len(self.axes) - 1:
            index = self.axes.index("S")
            return f"{axes[:index]}S{axes[index:]}"
        if self.axes.endswith("S") and not axes.endswith("C"):
            return f"{axes}S"
        return axes

    def _format_unknown_axes_message(self) -> str:
        """Return the error message for `axes` that contain "?", with plausible replacements."""

        def fill_unknown_axes(preferred_codes: str) -> str:
            unused_codes = iter(remove_axes(preferred_codes, self.axes))
            return "".join(
                next(unused_codes, "I") if code == UNKNOWN_AXIS else code for code in self.axes
            )

        candidates = [fill_unknown_axes("TZC"), fill_unknown_axes("ZTC")]
        axis = self.axes.rindex(UNKNOWN_AXIS)
        is_adjacent_to_plane = self.axes.endswith((f"{UNKNOWN_AXIS}YX", f"YX{UNKNOWN_AXIS}"))
        if is_adjacent_to_plane and self.data.shape[axis] in (3, 4):
            for code in remove_axes(CHANNEL_AXES, self.axes):
                candidates.append(candidates[0][:axis] + code + candidates[0][axis + 1 :])
        examples = " or ".join(f"--axes {axes}" for axes in dict.fromkeys(candidates))
        return (
            f"{self.path.name} has shape {self.data.shape} and axes {self.axes}: its metadata "
            "does not say which axis is time (T), depth (Z), channels (C) or colour (S). "
            f"Name the axes in order, as in {examples} (axes= in Python)."
        )
