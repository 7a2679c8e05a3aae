"""Files that are modified after opening, or that lack read permission."""

import errno
import os
import time
from unittest import mock

import numpy as np
import PIL.Image
import pytest
import tifffile
from file_helpers import run_command, write_nifti
from phantoms import render_block

import napari_gmm as gmm
from napari_gmm._errors import ResourceError

FILE_WRITERS = {
    "raw.tif": lambda path, pixels: tifffile.imwrite(path, pixels),
    "zlib.tif": lambda path, pixels: tifffile.imwrite(path, pixels, compression="zlib"),
    "inverted.tif": lambda path, pixels: tifffile.imwrite(path, pixels, photometric="miniswhite"),
    "a.png": lambda path, pixels: PIL.Image.fromarray(pixels).save(path),
    "a.nii": write_nifti,
}


@pytest.mark.parametrize("name", FILE_WRITERS)
@pytest.mark.parametrize("change", ["grow", "rewrite", "replace", "rename"])
def test_file_changed_after_opening_raises_on_read(tmp_path, name, change):
    path = tmp_path / name
    other_path = tmp_path / f"other_{name}"
    FILE_WRITERS[name](path, render_block())
    FILE_WRITERS[name](other_path, render_block(shift=3))
    status = path.stat()
    (image,) = gmm.read_all(path)
    time.sleep(0.02)  # exceeds the resolution of ctime, which cannot be set
    if change == "rename":
        path.rename(tmp_path / "moved")
    else:
        if change == "replace":
            other_path.replace(path)
        else:
            FILE_WRITERS[name](path, render_block((80 if change == "grow" else 40, 48), 3))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(gmm.InputError, match=f"{name} was .* after it was opened"):
        np.asarray(image.data)


@pytest.mark.parametrize("name", ["a.zarr", "locked/a.tif"])
def test_unreadable_input_raises_permissions_error(tmp_path, monkeypatch, capsys, name):
    directory = tmp_path / "in" / name.split("/")[0]
    directory.mkdir(parents=True)
    tifffile.imwrite(tmp_path / "in" / "b.tif", render_block())
    tifffile.imwrite(directory / "a.tif", render_block())
    original_stat = os.stat

    def deny_stat_in_directory(path, **options):
        if str(path).startswith(f"{directory}{os.sep}"):
            raise PermissionError(13, "Permission denied", str(path))
        return original_stat(path, **options)

    monkeypatch.setattr(os, "stat", deny_stat_in_directory)
    with pytest.raises(gmm.InputError, match="permissions"):
        gmm.read(tmp_path / "in" / name)
    assert run_command("threshold", tmp_path / "in", "--recursive", "-o", tmp_path / "out") == 1
    assert "permissions" in capsys.readouterr().err


@pytest.mark.parametrize("error_code", [errno.ENOMEM, errno.EMFILE])
def test_exhausted_resource_is_not_reported_as_corrupt_file(tmp_path, monkeypatch, error_code):
    tifffile.imwrite(tmp_path / "a.tif", render_block())
    error = OSError(error_code, os.strerror(error_code))
    monkeypatch.setattr(np, "memmap", mock.Mock(side_effect=error))
    with pytest.raises(ResourceError, match=rf"a\.tif.*{error.strerror}"):
        gmm.read(tmp_path / "a.tif")
