"""Helpers that write phantom files, run the command line and read its outputs."""

import csv
from pathlib import Path

import nibabel
import numpy as np
import tifffile
from phantoms import render_block

from napari_gmm._cli import main

AFFINE = np.array([[0, -0.5, 0, 10], [0.4, 0, 0, -20], [0, 0, 2, 5], [0, 0, 0, 1]])
OME_PIXEL_SIZES = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.5}


def write_tiff(path, shift=0, shape=(40, 48), **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, render_block(shape, shift), photometric="minisblack", **options)
    return path


def write_nifti(path, volume):
    """`volume` is in C order, with X last."""
    image = nibabel.Nifti1Image(volume.T, AFFINE)
    image.header.set_xyzt_units("mm", "sec")
    image.to_filename(path)
    return path


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


def read_table(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_summary(directory):
    return read_table(directory / "summary.csv")


def list_visible_names(directory):
    return sorted(path.name for path in directory.iterdir() if not path.name.startswith("."))
