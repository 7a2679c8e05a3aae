"""Input discovery, result names and path redaction in a batch."""

import errno
import io
import os
import sys
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr
from file_helpers import AFFINE, list_visible_names, read_summary, run_command, write_tiff
from phantoms import is_close_to_truth, make_block, render_block

import napari_gmm as gmm
from napari_gmm.batch import run_batch
from napari_gmm.io import Calibration, save_array


def list_labels(directory):
    return [name for name in list_visible_names(directory) if "_labels" in name]


def write_plate(path, wells):
    root = zarr.open_group(path, mode="a")
    root.attrs["ome"] = {"version": "0.5", "plate": {"wells": [{"path": well} for well in wells]}}
    for well, shift in wells.items():
        if well not in root:
            field = root.create_group(f"{well}/0")
            axes = [{"name": name, "type": "space"} for name in "yx"]
            multiscale = {"axes": axes, "datasets": [{"path": "0"}]}
            field.attrs["ome"] = {"version": "0.5", "multiscales": [multiscale]}
            field.create_array("0", data=render_block(shift=shift))


def test_input_with_same_stem_is_not_used_as_mask(output_directory, capsys):
    write_tiff("in/a.tif")
    PIL.Image.fromarray(render_block(dtype=np.uint8)).save("in/a.jpg")
    assert run_command("threshold", "in", "-o", output_directory, "--mask", "in") == 1
    assert "no mask for a.tif. Add one named a_mask." in capsys.readouterr().err
    tifffile.imwrite("in/a_labels.tif", np.ones((40, 48), np.uint8))
    assert run_command("threshold", "in", "-o", output_directory, "--mask", "in") == 0
    assert [row["mask"] for row in read_summary(output_directory)] == ["a_labels.tif"] * 2


def test_shared_mask_is_relative_to_each_stage_position(output_directory, capsys):
    for name, origin in {"a": 100, "b": 900, "mask": 100}.items():
        calibration = Calibration(spacing={"Y": 1, "X": 1}, origin={"X": origin}, unit="um")
        save_array(
            render_block(), f"{name}.ome.zarr", "YX", output="image", calibration=calibration
        )
    flags = ["-o", output_directory, "--mask", "mask.ome.zarr"]
    assert run_command("threshold", "b.ome.zarr", *flags) == 1
    assert "800 micrometer" in capsys.readouterr().err
    assert run_command("threshold", "a.ome.zarr", "b.ome.zarr", *flags) == 0


def test_brackets_in_input_path_are_literal(output_directory, capsys):
    write_tiff("i1.tif")
    assert run_command("threshold", "i[1].tif", "-o", output_directory) == 1
    assert "i[1].tif does not exist" in capsys.readouterr().err
    write_tiff("day[1]/a.tif")
    assert run_command("threshold", "day[1]/*.tif", "-o", output_directory) == 0
    assert list_labels(output_directory) == ["a_labels.tif"]


@pytest.mark.parametrize("is_relative", [False, True])
@pytest.mark.parametrize("user_directory", ["home/jane doe", "accounts/jane doe"])
def test_outputs_contain_no_absolute_path_or_user_name(
    tmp_path, monkeypatch, capsys, is_relative, user_directory
):
    home = tmp_path / user_directory
    if user_directory.startswith("accounts"):
        monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(home))
    write_tiff(home / "a.tif")
    write_tiff(home / "my masks" / "a.tif")
    write_tiff(home / "my data" / "no mask.tif")
    write_tiff(tmp_path / "other" / "a.tif", 3)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    root = Path("..", user_directory) if is_relative else home
    inputs = [root / "a.tif", root / "my data", root / "gone.tif", tmp_path / "other"]
    output_directory = root / "results"
    for _ in range(2):
        assert (
            run_command("threshold", *inputs, "--mask", root / "my masks", "-o", output_directory)
            == 1
        )
    assert "2 already done, 2 failed" in capsys.readouterr().out
    notes = {row["file"]: row["note"] for row in read_summary(output_directory)}
    assert notes["my data/no mask.tif"].startswith("my masks has no mask for no mask.tif")
    assert notes["gone.tif"].startswith("gone.tif does not exist")
    for path in filter(Path.is_file, output_directory.rglob("*")):
        content = path.name.encode() + path.read_bytes()
        for private_text in ("jane doe", tmp_path.name, "../"):
            assert private_text.encode() not in content


@pytest.mark.parametrize("name", ["b.zarr", "deeper"])
def test_unreadable_directory_is_reported_as_failure(output_directory, monkeypatch, capsys, name):
    write_tiff("in/a.tif")
    Path("in", name).mkdir()
    stat = os.stat

    def deny_entries(path, **options):
        if isinstance(path, str | Path) and Path(path).parent.name == name:
            raise PermissionError(errno.EACCES, "Permission denied")
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", deny_entries)  # root ignores permission bits
    assert run_command("threshold", "in", "-o", output_directory, "--recursive") == 1
    assert "permissions" in capsys.readouterr().err
    assert [row["status"] for row in read_summary(output_directory)] == ["ok", "failed"]


def test_result_names_are_stable_when_wells_are_added(output_directory, capsys):
    wells = {"B/3": 0, "D/11": 3}
    for added in ({}, {"A/1": 6}):
        wells |= added
        write_plate("plate.ome.zarr", wells)
        assert run_command("threshold", "plate.ome.zarr", "-o", output_directory) == 0
    assert "1 segmented, 2 already done" in capsys.readouterr().out
    assert [row["position_name"] for row in read_summary(output_directory)] == ["A1", "B3", "D11"]
    for well, shift in wells.items():
        labels = gmm.read(output_directory / f"plate_{well.replace('/', '')}_labels.ome.zarr").data
        assert is_close_to_truth(labels, make_block(shift=shift))


@pytest.mark.parametrize("inputs", [["in"], ["in/a.img", "in/a.hdr"]])
def test_nifti_pair_is_segmented_once(output_directory, inputs):
    for directory in ("in", "masks"):
        Path(directory).mkdir()
        nibabel.Nifti1Pair(render_block((5, 40, 48)).T, AFFINE).to_filename(f"{directory}/a.img")
    assert run_command("threshold", *inputs, "-o", output_directory, "--mask", "masks") == 0
    assert list_labels(output_directory) == ["a_labels.nii.gz"]


def test_multi_file_positions_are_segmented_once(output_directory):
    images = "".join(
        f'<Image ID="Image:{index}"><Pixels ID="Pixels:{index}" DimensionOrder="XYZCT" '
        'Type="uint16" SizeX="48" SizeY="40" SizeZ="1" SizeC="1" SizeT="1"><TiffData IFD="0" '
        f'PlaneCount="1"><UUID FileName="p{index}.ome.tif">urn:uuid:{index}</UUID></TiffData>'
        "</Pixels></Image>"
        for index in range(3)
    )
    binary_only_xml = '<BinaryOnly MetadataFile="p1.ome.tif" UUID="urn:uuid:1"/>'
    for index in range(3):
        text = (
            '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{index}">{images if index == 1 else binary_only_xml}</OME>'
        )
        write_tiff(f"in/p{index}.ome.tif", 3 * index, description=text, metadata=None, ome=False)
    for inputs in ("in", "in/p2.ome.tif", "in/p1.ome.tif"):
        assert run_command("threshold", inputs, "-o", output_directory) == 0
    assert len(list_labels(output_directory)) == 3
    for index, row in enumerate(read_summary(output_directory)):
        assert is_close_to_truth(
            gmm.read(output_directory / row["labels"]).data, make_block(shift=3 * index)
        )


def test_reader_notice_is_written_to_summary(output_directory):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # orientation
    PIL.Image.fromarray(render_block(dtype=np.uint8)).save("a.jpg", exif=exif)
    assert run_command("threshold", "a.jpg", "-o", output_directory) == 0
    assert read_summary(output_directory)[0]["note"] == gmm.read("a.jpg").notice != ""


def test_thumbnail_error_does_not_fail_image(output_directory, monkeypatch):
    def raise_index_error(*arguments, **options):
        raise IndexError

    monkeypatch.setattr(PIL.Image.Image, "save", raise_index_error)
    assert run_command("threshold", write_tiff("a.tif"), "-o", output_directory) == 0
    assert read_summary(output_directory)[0]["status"] == "ok"
    assert "could not be drawn" in (output_directory / "contact_sheet.html").read_text("utf-8")


def test_unencodable_file_name_is_escaped_on_console(monkeypatch):
    write_tiff("in/a.tif")
    Path("in/核.tif").write_bytes(b"II*")
    console = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", console)
        patch.setattr(sys, "stderr", console)
        assert run_command("threshold", "in", "-o", "細胞") == 1
    assert b"1 segmented, 1 failed" in console.buffer.getvalue()


def test_staging_path_length_is_bounded(output_directory, monkeypatch):
    name = "n" * 43
    lengths = []
    replace = os.replace

    def record_path_length(source, destination):
        lengths.append(len(str(source)))
        replace(source, destination)

    monkeypatch.setattr(os, "replace", record_path_length)
    assert (
        run_command(
            "threshold", write_tiff(f"{name}.tif"), "-o", output_directory, "--format", "zarr"
        )
        == 0
    )
    assert max(lengths) - len(str(output_directory / f"{name}_labels.ome.zarr")) < 64


@pytest.mark.parametrize("mask_wells", [["D/11"], ["B/3", "D/11"]])
def test_mask_plate_with_missing_wells_is_matched_by_name(output_directory, mask_wells):
    write_plate("plate.ome.zarr", {"A/1": 0, "B/3": 0, "D/11": 0})
    write_plate("mask.ome.zarr", dict.fromkeys(mask_wells, 0))
    flags = ["-o", output_directory, "--mask", "mask.ome.zarr"]
    assert run_command("threshold", "plate.ome.zarr", *flags) == 1
    rows = read_summary(output_directory)
    segmented_wells = [row["position_name"] for row in rows if row["status"] == "ok"]
    assert segmented_wells == [well.replace("/", "") for well in mask_wells]
    assert "has no position A1" in rows[0]["note"]


def test_run_batch_accepts_paths_as_single_strings(output_directory):
    write_tiff("in/a.tif")
    model = gmm.threshold(render_block()).model
    model.save("model.json")
    report = run_batch("in", output_directory, model.settings, model=model, read_from="model.json")
    assert [outcome.status for outcome in report.outcomes] == ["done"]
    assert read_summary(output_directory)[0]["model"] == "model.json"


def test_wildcard_is_expanded_under_home_directory(tmp_path, output_directory, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path))
    write_tiff("in/a.tif")
    assert run_command("threshold", "~/in/*.tif", "-o", output_directory) == 0
