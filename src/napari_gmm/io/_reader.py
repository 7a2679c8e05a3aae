"""Opens an image file of any supported format."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

from napari_gmm._errors import InputError
from napari_gmm._utils.axis_codes import UNKNOWN_AXIS
from napari_gmm.io._annotations import normalize_annotations
from napari_gmm.io._file_stack import has_only_dicom_images, list_image_files, stack_files
from napari_gmm.io._formats import FORMATS, detect_format, is_access_denied, load_format_module
from napari_gmm.io._image import Image
from napari_gmm.io._lazy_arrays import (
    check_file_signature,
    get_file_signature,
    make_permission_error,
    translate_read_errors,
)


def read(
    path: str | PathLike[str],
    axes: str | None = None,
    position: int | None = None,
    *,
    stack_axis: str | None = None,
) -> Image:
    """Read one image of a file, with its axes and calibration.

    Parameters
    ----------
    path : str or path-like
        A TIFF, NIfTI, OME-Zarr, PNG, JPEG, CZI, ND2, LIF, DICOM, NRRD, MetaImage, MRC, HDF5, Imaris
        or MGZ file, whose suffix determines the format; or a directory with a DICOM series.
    axes : str, optional
        One letter per axis, such as "TYX", in place of the file's. Required if the file does not
        identify every axis. The S axis of an RGB image may be omitted.
    position : int, optional
        The 1-based index of the image. Required if the file holds several.
    stack_axis : {"Z", "T"}, optional
        Open the files in the directory `path` as the slices ("Z") or frames ("T") of one image, in
        natural sort order: z2 precedes z10. That axis comes first.

    Returns
    -------
    Image
        Its `data` is a NumPy array if it takes up to 64 MiB or is stored as one chunk, and
        otherwise a lazy array that reads the region that is indexed.

    Raises
    ------
    InputError
        If the file is missing, unreadable, corrupt or of another format, or if `axes` or
        `position` is required and missing, or does not match the file.

    See Also
    --------
    read_all : Open every image of a file.

    Examples
    --------
    >>> import numpy as np
    >>> import tifffile
    >>> import napari_gmm as gmm
    >>> tifffile.imwrite("stack.tif", np.zeros((5, 40, 48), np.uint16))
    >>> image = gmm.read("stack.tif", axes="TYX")
    >>> image.axes, image.data.shape
    ('TYX', (5, 40, 48))

    >>> from pathlib import Path
    >>> Path("slices").mkdir()
    >>> for index in (1, 2, 10):
    ...     tifffile.imwrite(f"slices/z{index}.tif", np.full((40, 48), index, np.uint8))
    >>> gmm.read("slices", stack_axis="Z").data[:, 0, 0].tolist()
    [1, 2, 10]
    """
    images = read_all(path, stack_axis=stack_axis)
    is_position_valid = len(images) == 1 if position is None else 1 <= position <= len(images)
    if not is_position_valid:
        raise InputError(
            f"{Path(path).name} holds {len(images)} image(s), but position={position!r}. Pick one "
            f"with position=1 to {len(images)}, or open all of them with read_all()."
        )
    return images[(position or 1) - 1].with_axes(axes).loaded_if_small()


def read_all(path: str | PathLike[str], *, stack_axis: str | None = None) -> list[Image]:
    """Open every image of a file, such as each stage position or well, without loading pixels.

    Parameters
    ----------
    path : str or path-like
        A file or directory, as for `read`.
    stack_axis : {"Z", "T"}, optional
        As for `read`. Files of several positions give one stack per position.

    Returns
    -------
    list of Image
        The images in file order, with lazy `data`. An axis that the file does not identify is
        "?"; name it with `Image.with_axes`.

    Raises
    ------
    InputError
        If the file is missing, unreadable, corrupt or of another format.

    See Also
    --------
    read : Read one image.

    Examples
    --------
    >>> import numpy as np
    >>> import tifffile
    >>> import napari_gmm as gmm
    >>> with tifffile.TiffWriter("positions.ome.tif") as file:
    ...     for height in (40, 80):
    ...         _ = file.write(np.zeros((height, 48), np.uint16))
    >>> [(image.position, image.data.shape) for image in gmm.read_all("positions.ome.tif")]
    [(1, (40, 48)), (2, (80, 48))]
    """
    path = Path(path).expanduser()
    if is_access_denied(path):
        raise make_permission_error(path)
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the file name and the directory.")
    file_format = detect_format(path)
    if stack_axis is not None:
        stack_axis = _validate_stack_axis(path, file_format, stack_axis)
        if (file_format, stack_axis) != ("dicom", "Z"):  # a series is ordered by slice position
            return stack_files(path, read_directory(path), stack_axis)
    if file_format is None and path.is_dir():
        if not has_only_dicom_images(path):
            raise InputError(
                f"{path.name} is a directory, but not a Zarr store or a DICOM series. To open its "
                'files as one image, pass stack_axis="Z" for slices or stack_axis="T" for frames.'
            )
        file_format = "dicom"
    if file_format is None:
        titles = ", ".join(info.title for info in FORMATS.values())
        raise InputError(
            f"{path.name} is not a file of a supported format ({titles}). Convert it to one of "
            "these formats."
        )
    return _read_images(path, file_format)


def read_directory(directory: Path) -> list[list[Image]]:
    """Return the images of each file in natural order, with a multi-file set listed once."""
    images_by_file: list[list[Image]] = []
    visited_paths: set[Path] = set()
    for path in list_image_files(directory):
        if path.resolve() not in visited_paths:
            images = read_all(path)
            images_by_file.append(images)
            visited_paths.update(part.resolve() for image in images for part in image.parts)
    return images_by_file


def _validate_stack_axis(path: Path, file_format: str | None, stack_axis: str) -> str:
    if not isinstance(stack_axis, str) or stack_axis.upper() not in ("Z", "T"):
        raise InputError(f'stack_axis={stack_axis!r}; expected "Z" for slices or "T" for frames.')
    if not path.is_dir() or file_format == "zarr":
        raise InputError(
            f"stack_axis={stack_axis!r} needs a directory of files, but {path.name} is one image "
            "file. Pass its directory, or name its axes with axes=."
        )
    return stack_axis.upper()


def _read_images(path: Path, file_format: str) -> list[Image]:
    reader = load_format_module(file_format, "reader")
    with translate_read_errors(path):
        signature = get_file_signature(path)
        images = [
            normalize_annotations(_resolve_singleton_axes(image))
            for image in reader.read_images(path)
        ]
    check_file_signature(path, signature)
    if not images:
        raise InputError(f"{path.name} holds no image with 2 or more axes. Choose another file.")
    if len(images) == 1:
        return [image if image.is_well else replace(image, name=None) for image in images]
    return [replace(image, position=position) for position, image in enumerate(images, 1)]


def _resolve_singleton_axes(image: Image) -> Image:
    """Replace "?" by I on axes of length 1, where time and depth are equivalent."""
    axes = "".join(
        "I" if code == UNKNOWN_AXIS and length == 1 else code
        for code, length in zip(image.axes, image.data.shape, strict=True)
    )
    return replace(image, axes=axes)
