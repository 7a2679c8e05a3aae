"""Detects file formats by suffix, and loads their reader and writer modules."""

import os
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Literal, NamedTuple

from napari_gmm._errors import InputError

# The first suffix of a format is its default. A compound suffix precedes its last component.
SUFFIXES = {
    "tiff": (".ome.tif", ".ome.tiff", ".ome.btf", ".ome.tf8", ".tif", ".tiff", ".btf", ".tf8"),
    "nifti": (".nii.gz", ".nii"),
    "zarr": (".ome.zarr", ".zarr"),
    "png_jpeg": (".png", ".jpg", ".jpeg"),
}
# Containers without a writer. Their results take the default suffix of the format.
READ_ONLY_SUFFIXES = {
    "tiff": (".lsm", ".stk", ".svs", ".ndpi", ".qptiff"),
    "nifti": (".hdr.gz", ".img.gz", ".hdr", ".img"),
    "zarr": (".ome.zarr.zip", ".zarr.zip", ".ozx"),
    "czi": (".czi",),
    "nd2": (".nd2",),
    "lif": (".lif",),
    "dicom": (".dcm", ".dicom"),
    "nrrd": (".nrrd", ".nhdr"),
    "mha": (".mha", ".mhd"),
    "mrc": (".mrc.gz", ".map.gz", ".mrc", ".mrcs", ".map", ".rec"),
    "hdf5": (".h5", ".hdf5"),
    "ims": (".ims",),
    "mgh": (".mgz", ".mgh"),
}


class FormatInfo(NamedTuple):
    title: str
    output_format: str  # NIfTI for formats with a patient coordinate system, which it preserves
    library: str | None = None  # the module that the `formats` extra installs


FORMATS = {
    "tiff": FormatInfo("TIFF", "tiff"),
    "nifti": FormatInfo("NIfTI", "nifti"),
    "zarr": FormatInfo("OME-Zarr", "zarr"),
    "png_jpeg": FormatInfo("PNG, JPEG", "tiff"),
    "czi": FormatInfo("CZI", "tiff", "czifile"),
    "nd2": FormatInfo("ND2", "tiff", "nd2"),
    "lif": FormatInfo("LIF", "tiff", "liffile"),
    "dicom": FormatInfo("DICOM", "nifti", "pydicom"),
    "nrrd": FormatInfo("NRRD", "nifti", "nrrd"),
    "mha": FormatInfo("MetaImage", "nifti"),
    "mrc": FormatInfo("MRC", "tiff", "mrcfile"),
    "hdf5": FormatInfo("HDF5", "tiff", "pyfive"),
    "ims": FormatInfo("Imaris", "tiff", "pyfive"),
    "mgh": FormatInfo("MGZ", "nifti"),
}
_FORMAT_BY_SUFFIX = {
    suffix: file_format
    for table in (SUFFIXES, READ_ONLY_SUFFIXES)
    for file_format, suffixes in table.items()
    for suffix in suffixes
}
ZARR_METADATA_FILES = ("zarr.json", ".zgroup", ".zarray")
DICOM_PREAMBLE_BYTES = 128
DICOM_MAGIC = b"DICM"


def split_suffix(path: Path) -> tuple[str, str]:
    """Return the stem and the lowercase format suffix: ("a", ".ome.tif") for a.OME.TIF."""
    name = Path(os.path.abspath(path)).name  # noqa: PTH100 - resolves "." but no symbolic link
    for suffix in _FORMAT_BY_SUFFIX:
        if name.lower().endswith(suffix):
            return name[: -len(suffix)], suffix
    return name, ""


def get_output_suffix(source: Path, file_format: str) -> str:
    """Return the suffix of `source` if `file_format` can write it, or else the default suffix."""
    _, suffix = split_suffix(source)
    return suffix if suffix in SUFFIXES[file_format] else SUFFIXES[file_format][0]


def get_default_output_format(file_format: str | None) -> str:
    """Return "tiff", "nifti" or "zarr": the format for the results of a file of `file_format`."""
    return "tiff" if file_format is None else FORMATS[file_format].output_format


def is_nifti_pair_data_file(path: Path) -> bool:
    """Return whether `path` is the `.img` of a NIfTI pair, which is listed under its `.hdr`."""
    stem, suffix = split_suffix(path)
    if not suffix.startswith(".img"):
        return False
    header_suffix = suffix.replace("img", "hdr")
    header_names = (stem + header_suffix, stem + header_suffix.upper())
    return any(path.with_name(name).exists() for name in header_names)


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".mgz")


def is_zarr_store(path: Path) -> bool:
    return any((path / name).is_file() for name in ZARR_METADATA_FILES)


def is_dicom_file(path: Path) -> bool:
    """Return whether `path` is a DICOM image, by suffix or content: many have no suffix."""
    _, suffix = split_suffix(path)
    if suffix:
        return _FORMAT_BY_SUFFIX[suffix] == "dicom"
    if path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(DICOM_PREAMBLE_BYTES + 4)[DICOM_PREAMBLE_BYTES:] == DICOM_MAGIC
    except OSError:
        return False


def _is_dicom_directory(directory: Path) -> bool:
    """Return whether `directory` has DICOM files, and no subdirectory or other image file."""
    has_dicom_file = False
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            path = Path(entry.path)
            if entry.is_dir() or _FORMAT_BY_SUFFIX.get(split_suffix(path)[1], "dicom") != "dicom":
                return False
            has_dicom_file = has_dicom_file or is_dicom_file(path)
    return has_dicom_file


def detect_format(path: Path) -> str | None:
    """Return a key of `FORMATS`, or None. A directory may be a Zarr store or a DICOM series."""
    _, suffix = split_suffix(path)
    file_format = _FORMAT_BY_SUFFIX.get(suffix)
    if path.is_dir():
        # An unreadable store counts as Zarr, so that opening it reports the permission error.
        if is_zarr_store(path) or (file_format == "zarr" and is_access_denied(path)):
            return "zarr"
        return "dicom" if _is_dicom_directory(path) else None
    if suffix.startswith(".img") and not is_nifti_pair_data_file(path):
        return None  # disk images and raw data have this suffix too
    return file_format or ("dicom" if is_dicom_file(path) else None)


def is_access_denied(path: Path) -> bool:
    """Return whether `stat` is denied on `path`, or on its entries if it is a directory.

    `Path.exists` and `Path.is_file` return False in that case, as for a missing file.
    """
    try:
        (path / ZARR_METADATA_FILES[0] if path.is_dir() else path).stat()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def load_format_module(file_format: str, role: Literal["reader", "writer"]) -> ModuleType:
    """Import the module `_<file_format>_<role>`, and with it that format's library only.

    A reader defines `read_images`. A writer defines `get_stored_axis_order` and `write_file`.
    """
    title, _, library = FORMATS[file_format]
    if library is not None:
        try:
            import_module(library)
        except ImportError as error:
            raise InputError(
                f"Reading {title} requires the module {library}, which cannot be imported "
                f'({error}). Install the formats extra: pip install "napari-gmm[formats]".'
            ) from error
    return import_module(f"napari_gmm.io._{file_format}_{role}")
