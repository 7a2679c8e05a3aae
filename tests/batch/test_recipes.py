"""Recipes with child segmentations, and directories that are read as one stack."""

import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from file_helpers import list_visible_names, read_summary, read_table, run_command, write_tiff
from phantoms import is_close_to_truth, make_block, render_block

import napari_gmm as gmm
from napari_gmm._batch import code_generation


def make_children(name, **object_settings):
    settings = {"method": "threshold", "channel": 1, "objects": object_settings}
    return [{"name": name, "settings": settings}]


def write_channels(path, **metadata):
    channels = np.stack([render_block(), render_block(shift=2)])
    tifffile.imwrite(path, channels, metadata={"axes": "CYX"} | metadata)
    return path


def list_object_files(directory):
    return [name for name in list_visible_names(directory) if "objects" in name or "inst" in name]


def test_child_outputs_follow_recipe_on_reruns(output_directory, capsys):
    command = ["threshold", write_channels("a_b.ome.tif"), "-o", output_directory, "--channel", 0]
    flags = ["--outputs", "objects", "instances", "--children"]
    for _ in range(2):
        assert run_command(*command, *flags, json.dumps(make_children("red_spots"))) == 0
    assert "1 already done" in capsys.readouterr().out
    assert run_command(*command, "--outputs", "edges") == 0
    assert read_summary(output_directory)[0]["red_spots_count"] == "1"
    assert read_table(output_directory / "objects-red_spots.csv")[0]["parent_object"] == "1"
    instances = gmm.read(output_directory / "a_b_instances-red_spots.ome.tif")
    assert is_close_to_truth(instances.data, make_block(shift=2))
    assert run_command(*command, *flags, json.dumps(make_children("foci"))) == 1
    assert run_command(*command, *flags, json.dumps(make_children("foci")), "--overwrite") == 0
    assert list_object_files(output_directory) == [
        "a_b_instances-foci.ome.tif",
        "a_b_instances.ome.tif",
        "a_b_objects-foci.csv",
        "a_b_objects.csv",
        "objects-foci.csv",
        "objects.csv",
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--children", "[{"], "not valid JSON"),
        (["--children", json.dumps(make_children("../x"))], "should start with a letter"),
        (["--children", json.dumps(make_children("c", min_size=4))], "c.min_size is ambiguous"),
        (["--ring-width", 2], "--ring-width is ambiguous"),
        (["--stack-axis", "C"], "'stack_axis' cannot be 'C'"),
    ],
)
def test_invalid_recipe_prints_cause(output_directory, capsys, flags, cause):
    inputs = [
        write_channels("a.ome.tif"),
        write_channels("b.ome.tif", PhysicalSizeX=1, PhysicalSizeY=1),
    ]
    assert run_command("local-gmm", *inputs, "-o", output_directory, "--objects", *flags) == 1
    assert cause in capsys.readouterr().err
    assert not output_directory.exists()


def test_unused_object_settings_are_noted(output_directory, capsys):
    gmm.save_settings(gmm.ThresholdSettings(objects={"split": True}), "recipe.json")
    command = [
        "threshold",
        write_tiff("a.tif"),
        "-o",
        output_directory,
        "--settings",
        "recipe.json",
    ]
    assert run_command(*command) == 0
    assert "add --outputs objects" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="the command is split as a POSIX shell would")
def test_generated_code_reproduces_recipe():
    objects = {"label": (1, 2), "properties": ("perimeter", "solidity"), "exclude_border": True}
    objects |= {"ring_width": 2, "children": make_children("spots", max_size=900)}
    settings = gmm.LocalGmmSettings(channel=0, classes=3, objects=objects)
    command = code_generation.generate_command_line(settings, write_channels("a.ome.tif"))
    assert run_command(*shlex.split(command)[1:]) == 0
    assert gmm.load_settings("results/settings.json") == settings
    namespace = {}
    exec(code_generation.generate_python_call(settings, "a.ome.tif"), namespace)
    assert namespace["result"].settings.objects == settings.objects


def test_each_subdirectory_is_one_movie(output_directory, capsys):
    for name, shifts in {"a": (2, 9, 10), "b": (1, 2)}.items():
        for shift in shifts:
            write_tiff(f"in/{name}/t{shift}.tif", shift)
    flags = ["--stack-axis", "t", "--frame-interval", 30, "--objects", "--recursive"]
    for _ in range(2):
        assert run_command("threshold", "in", "-o", output_directory, *flags) == 0
    assert "2 already done" in capsys.readouterr().out
    expected = np.array([make_block(shift=shift) for shift in (2, 9, 10)])
    assert is_close_to_truth(gmm.read(output_directory / "a_labels.ome.tif").data, expected)
    for rows in (read_summary(output_directory), read_table(output_directory / "objects.csv")):
        assert [(row["file"], row["time_s"]) for row in rows] == [
            *(("a", time) for time in ("0", "30", "60")),
            *(("b", time) for time in ("0", "30")),
        ]
    write_tiff("in/b/t3.tif")
    assert run_command("threshold", "in", "-o", output_directory, *flags) == 1
    assert "1 already done, 1 failed" in capsys.readouterr().out


def test_stack_axis_rejects_file_and_mask_among_slices(output_directory, capsys):
    for name in ("z1", "z2", "mask"):
        write_tiff(f"in/{name}.tif")
    flags = ["-o", output_directory, "--stack-axis", "Z"]
    assert run_command("threshold", "in/z1.tif", *flags) == 1
    assert "needs a directory" in capsys.readouterr().err
    assert run_command("threshold", "in", *flags, "--mask", "in/mask.tif") == 1
    assert "mask.tif is a mask" in capsys.readouterr().err
    Path("in/mask.tif").rename("mask.tif")
    assert run_command("threshold", "in", *flags, "--mask", "mask.tif") == 0
    assert read_summary(output_directory)[0]["axes"] == "ZYX"


def write_dicom_series(directory, volume):
    pydicom = pytest.importorskip("pydicom")
    Path(directory).mkdir(parents=True)
    series_uid = pydicom.uid.generate_uid(entropy_srcs=[directory])
    for index, plane in enumerate(volume):
        dataset = pydicom.Dataset()
        dataset.SOPClassUID = pydicom.uid.MRImageStorage
        dataset.SeriesInstanceUID = series_uid
        dataset.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        dataset.ImagePositionPatient = [0, 0, 2 * index]
        dataset.PixelSpacing = [0.5, 0.5]
        dataset.set_pixel_data(plane, "MONOCHROME2", 16)
        dataset.save_as(f"{directory}/{100 - index}", enforce_file_format=True)


def test_dicom_series_is_one_volume_named_after_its_directory(output_directory):
    volume = render_block((5, 40, 48))
    write_dicom_series("in/t1", volume)
    write_dicom_series("in/t2", volume)
    Path("in/t2/notes").mkdir()
    assert run_command("threshold", "in", "--recursive", "--objects", "-o", output_directory) == 0
    rows = read_summary(output_directory)
    assert [row["labels"] for row in rows] == ["t1_labels.nii.gz", "t2_labels.nii.gz"]
    volumes = [float(row["volume_mm3"]) for row in read_table(output_directory / "objects.csv")]
    assert volumes == pytest.approx([make_block((5, 40, 48)).sum() / 2] * 2, rel=0.05)
