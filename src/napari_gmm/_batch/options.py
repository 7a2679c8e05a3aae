"""The options of a batch, from which its command-line flags and widget fields are generated."""

import re
from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from napari_gmm._settings import ValidatedModel

SUMMARY_FILE_NAME = "summary.csv"
CONTACT_SHEET_FILE_NAME = "contact_sheet.html"
OBJECT_OUTPUTS = ("objects", "instances")
# Alternative format names, after the removal of ".", "ome" and ".gz".
_FORMAT_ALIASES = {"tif": "tiff", "nii": "nifti", "ngff": "zarr"}

BatchOutputName = Literal[
    "labels",
    "bias",
    "corrected",
    "additive_background",
    "memberships",
    "volume_fractions",
    "uncertainty",
    "edges",
    "objects",
    "instances",
    "model",
]


class BatchOptions(ValidatedModel):
    """The options of `run_batch` that are independent of the segmentation method.

    Parameters
    ----------
    outputs : sequence of str, default ()
        The outputs to write in addition to the labels: "bias", "corrected", "additive_background",
        "memberships", "volume_fractions", "uncertainty", "edges", "objects" (a CSV table per
        image, and ``objects.csv`` for all), "instances" (one label per object) or "model" (JSON).
    format : {"tiff", "zarr", "nifti"}, optional
        The format of the output images. A suffix such as ".tif" or ".nii.gz" is accepted too. The
        default is the format of each input, and TIFF for PNG and JPEG.
    mask : path-like, optional
        The region to segment: one file for all images, or a directory with one file per image.
        The mask of ``a.tif`` has the stem ``a_mask``, ``a_labels`` or ``a``.
    scribbles : path-like, optional
        Label images that constrain the classes: a file or a directory, as for `mask`.
    flat_field : path-like, optional
        A known illumination to divide by: a file or a directory, as for `mask`.
    dark_field : float or path-like, optional
        The signal without light, subtracted first: a number, or a file or directory as for `mask`.
    unit : str, optional
        The unit of length, such as "um", of `spacing`, object sizes and the tables. It overrides
        the `unit` of the settings, and each file's pixel size is converted to it.
    stack_axis : {"Z", "T"}, optional
        Read each input directory as one image, whose files are its slices ("Z") or frames ("T") in
        natural sort order. A DICOM series needs no `stack_axis`.
    adapt : bool, default False
        With a model: whether to fit each image anew, as `Model.adapt_to_image` does.
    recursive : bool, default False
        Whether to search subdirectories of the input directories.
    overwrite : bool, default False
        Whether to replace existing outputs. An input is never replaced.

    Raises
    ------
    pydantic.ValidationError
        If a name is unknown or a value is invalid.

    Examples
    --------
    >>> from napari_gmm.batch import BatchOptions
    >>> options = BatchOptions(outputs=["objects", "bias"], format=".ome.zarr")
    >>> options.outputs, options.format
    (('objects', 'bias'), 'zarr')
    """

    outputs: tuple[BatchOutputName, ...] = Field(
        (),
        title="Outputs",
        description="Outputs in addition to the labels. objects is a table, instances has one "
        "label per object, and model is the input of the apply command.",
    )
    format: Literal["tiff", "zarr", "nifti"] | None = Field(
        None,
        title="Format",
        description="Format of the results. Automatic uses the format of each input, and TIFF "
        "for PNG and JPEG.",
    )
    mask: Path | None = Field(
        None,
        title="Mask",
        description="The region to segment: one file for all images, or a directory with a file "
        "named like each image.",
    )
    scribbles: Path | None = Field(
        None,
        title="Scribbles",
        description="Label images that constrain the classes, with one value per class: a file or "
        "a directory, as for the mask.",
    )
    flat_field: Path | None = Field(
        None,
        title="Flat field",
        description="A known illumination to divide by: a file or a directory, as for the mask.",
    )
    dark_field: float | Path | None = Field(
        None,
        union_mode="left_to_right",
        title="Dark field",
        description="The signal without light, subtracted first: a number, or a file or a "
        "directory as for the mask.",
    )
    unit: str | None = Field(
        None,
        title="Unit",
        description="Unit of the spacing, the object sizes and the tables, such as um or mm. Each "
        "file's pixel size is converted to it.",
    )
    stack_axis: Literal["Z", "T"] | None = Field(
        None,
        title="Stack files as",
        description="Read each directory as one image, whose files are slices (Z) or frames (T). "
        "Automatic reads each file as an image.",
    )
    # Without a title, it gets no form field, and only the apply command has its flag.
    adapt: bool = Field(
        False,
        description="With a model: fit each image anew, with what the model's settings and "
        "scribbles taught, instead of holding its classes fixed.",
    )
    recursive: bool = Field(
        False, title="Subfolders", description="Search subdirectories for images too."
    )
    overwrite: bool = Field(
        False,
        title="Overwrite",
        description="Replace existing results. Inputs are never replaced.",
    )

    @field_validator("stack_axis", mode="before")
    @classmethod
    def _normalize_stack_axis(cls, value: object) -> object:
        return value.strip().upper() if isinstance(value, str) else value

    @field_validator("format", mode="before")
    @classmethod
    def _normalize_format(cls, value: object) -> object:
        """Accept a file suffix, such as tif, .nii.gz or OME-Zarr."""
        if not isinstance(value, str):
            return value
        name = re.sub(r"^\.?(ome[-._]?)?|\.gz$", "", value.strip().lower())
        return _FORMAT_ALIASES.get(name, name)

    @property
    def has_objects(self) -> bool:
        """Whether `outputs` has "objects" or "instances"."""
        return not set(self.outputs).isdisjoint(OBJECT_OUTPUTS)
