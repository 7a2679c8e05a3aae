"""Inputs and results that change during a batch, or between two runs."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr
from file_helpers import OME_PIXEL_SIZES, list_visible_names, read_summary, run_command, write_tiff
from phantoms import is_close_to_truth, make_block, render_block

import napari_gmm as gmm
from napari_gmm._batch import image_task
from napari_gmm.batch import run_batch

STORED = Path(__file__).parents[1] / "stored"
REPORTS = ["contact_sheet.html", "settings.json", "summary.csv"]


def get_statuses(directory):
    return [row["status"] for row in read_summary(directory)]


def run_with_change(inputs, output_directory, change):
    """Call `change` once all headers are read, before any image is segmented."""
    Path("corrupt.tif").write_bytes(b"II*")

    def on_outcome(outcome):
        if outcome.path.name == "corrupt.tif":
            change()

    settings = gmm.ThresholdSettings()
    report = run_batch([*inputs, "corrupt.tif"], output_directory, settings, on_outcome=on_outcome)
    return [outcome.status for outcome in report.outcomes[1:]]


def write_store(path):
    array = zarr.create_array(path, shape=(40, 48), chunks=(20, 24), dtype="uint16")
    array[:] = render_block()
    return Path(path)


def test_input_modified_after_scan_is_reopened(output_directory):
    def write_time_series(frame_count):
        write_tiff("m.ome.tif", shape=(frame_count, 40, 48), metadata={"axes": "TYX"})

    write_time_series(3)
    assert run_with_change(["m.ome.tif"], output_directory, lambda: write_time_series(10)) == [
        "done"
    ]
    assert is_close_to_truth(
        gmm.read(output_directory / "m_labels.ome.tif").data, make_block((10, 40, 48))
    )


def test_renamed_store_fails_and_is_segmented_on_rerun(output_directory):
    store = write_store("a.zarr")
    assert run_with_change([store], output_directory, lambda: store.rename("b.zarr")) == ["failed"]
    Path("b.zarr").rename(store)
    assert run_with_change([store], output_directory, lambda: None) == ["done"]
    assert is_close_to_truth(gmm.read(output_directory / "a_labels.zarr").data, make_block())


def test_input_modified_during_segmentation_fails(output_directory, monkeypatch):
    save = PIL.Image.Image.save

    def replace_input(*arguments, **options):  # the contact sheet's thumbnails are rendered last
        write_tiff("a.tif", 5)
        save(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(PIL.Image.Image, "save", replace_input)
        assert run_command("threshold", write_tiff("a.tif"), "-o", output_directory) == 1
    assert run_command("threshold", "a.tif", "-o", output_directory) == 0
    assert is_close_to_truth(gmm.read(output_directory / "a_labels.tif").data, make_block(shift=5))


@pytest.mark.parametrize("name", ["a.tif", "mask.tif"])
def test_replaced_input_with_equal_size_and_mtime_is_detected(output_directory, name):
    command = [
        "threshold",
        write_tiff("a.tif"),
        "-o",
        output_directory,
        "--mask",
        write_tiff("mask.tif"),
    ]
    assert run_command(*command) == 0
    before = Path(name).stat()
    write_tiff(name, 5)
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert Path(name).stat().st_size == before.st_size
    assert run_command(*command) == 1
    assert get_statuses(output_directory) == ["failed"]


def test_copied_inputs_with_new_mtimes_are_up_to_date(output_directory, capsys):
    write_tiff("in/a.tif")
    write_store("in/b.zarr")
    Path("in/c.tif").write_bytes(b"II*")
    run_command("threshold", "in", "-o", output_directory)
    rows = read_summary(output_directory)
    shutil.copytree("in", "copy", copy_function=shutil.copyfile)
    run_command("threshold", "copy", "-o", output_directory)
    assert "2 already done, 1 failed" in capsys.readouterr().out
    assert read_summary(output_directory) == rows


@pytest.mark.parametrize("store", ["a.zarr", "out/a_labels.zarr"])
def test_system_files_in_store_are_ignored(output_directory, capsys, store):
    assert run_command("threshold", write_store("a.zarr"), "-o", output_directory) == 0
    for name in ("._zarr.json", "desktop.ini", "Thumbs.db"):
        Path(store, name).write_text("x")
    assert run_command("threshold", "a.zarr", "-o", output_directory) == 0
    assert "1 already done" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "labels"), [([], "a_labels.tif"), (["--format", "zarr"], "a_labels.ome.zarr")]
)
def test_overwrite_removes_unrequested_outputs(output_directory, flags, labels):
    command = ["threshold", write_tiff("a.tif"), "-o", output_directory]
    assert run_command(*command, "--outputs", "objects", "instances", "edges", "model") == 0
    (output_directory / "a_notes.txt").write_text("user data")
    command += ["--background", "bright", *flags]
    assert run_command(*command) == 1
    assert run_command(*command, "--overwrite") == 0
    assert list_visible_names(output_directory) == [labels, "a_notes.txt", *REPORTS]


def test_edited_stale_table_blocks_overwrite(output_directory, capsys):
    command = ["threshold", write_tiff("a.tif"), "-o", output_directory]
    assert run_command(*command, "--outputs", "objects") == 0
    (output_directory / "a_objects.csv").write_text("edited")
    assert run_command(*command, "--background", "bright", "--overwrite") == 1
    assert "a_objects.csv" in capsys.readouterr().err
    assert (output_directory / "a_objects.csv").read_text() == "edited"
    assert is_close_to_truth(gmm.read(output_directory / "a_labels.tif").data, make_block())


def test_failed_status_persists_until_successful_rerun(output_directory):
    command = ["threshold", write_tiff("a.tif"), "-o", output_directory]
    assert run_command(*command) == 0
    rows = read_summary(output_directory)
    assert run_command(*command, "--background", "bright") == 1
    assert run_command("threshold", write_tiff("b.tif", 1), "-o", output_directory) == 0
    assert get_statuses(output_directory) == ["failed", "ok"]
    Path("a.tif").write_bytes(b"II*")
    assert run_command(*command, "--overwrite") == 1
    assert get_statuses(output_directory) == ["failed", "ok"]
    write_tiff("a.tif")
    assert run_command(*command) == 0
    assert read_summary(output_directory)[:1] == rows


def test_summary_edited_during_run_is_preserved(output_directory):
    assert run_command("threshold", write_tiff("a.tif"), "-o", output_directory) == 0
    report = run_batch(
        [write_tiff("b.tif", 1)],
        output_directory,
        gmm.ThresholdSettings(),
        on_outcome=lambda _: (output_directory / "summary.csv").write_text("edited"),
    )
    assert (output_directory / "summary.csv").read_text() == "edited"
    assert "b.tif" in (output_directory / "summary_2.csv").read_text("utf-8-sig")
    assert "summary_2.csv" in report.notes[0]


@pytest.mark.parametrize("first_output", ["in", "in/results"])
def test_previous_outputs_are_skipped_unless_explicit(output_directory, first_output):
    write_tiff("in/a.tif")
    assert run_command("threshold", "in", "-o", first_output, "--outputs", "edges") == 0
    tifffile.imwrite(f"{first_output}/a_labels.tif", make_block())  # edited in another program
    assert run_command("threshold", "in", "-o", output_directory, "--recursive") == 0
    assert list_visible_names(output_directory) == ["a_labels.tif", *REPORTS]
    assert run_command("threshold", f"{first_output}/a_edges.tif", "-o", output_directory) == 0


@pytest.fixture
def released_directory(tmp_path):
    return copy_released_directory("0.1.0", tmp_path)


def copy_released_directory(version, tmp_path):
    directory = shutil.copytree(STORED / f"released-{version}", tmp_path / "released")
    for name, mtime in json.loads((directory / "mtimes.json").read_text()).items():
        os.utime(directory / name, ns=(mtime, mtime))
    return directory


def test_released_output_directory_is_migrated(released_directory):
    output_directory = released_directory / "results"
    before = read_summary(output_directory)
    assert (
        run_command(
            "local-gmm", write_tiff(released_directory / "images" / "z.tif"), "-o", output_directory
        )
        == 0
    )
    for row, expected in zip(read_summary(output_directory), before, strict=False):
        assert row["file"] == expected["file"]
        assert (row["status"], row["objects"]) == (expected["status"], expected["objects"])
    assert len(read_summary(output_directory)) == len(before) + 1
    for path in (output_directory / ".napari-gmm").rglob("*.json"):
        assert "experiment" not in path.read_text()


@pytest.mark.parametrize("options", [[], ["--outputs", "objects", "model", "--min-size", 5]])
def test_released_outputs_with_equal_settings_count_as_done(released_directory, capsys, options):
    output_directory = released_directory / "results"
    (released_directory / "images" / "corrupt.tif").unlink()
    command = ["local-gmm", released_directory / "images", "-o", output_directory, *options]
    for _ in range(2):
        assert run_command(*command) == 0
        output = capsys.readouterr()
        assert "2 already done" in output.out
        assert "version 0.1.0" in output.err
    assert run_command(*command, "--background", "bright") == 1


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_later_version_resumes_released_directory(tmp_path, monkeypatch, capsys, version):
    monkeypatch.setattr(image_task, "get_package_version", lambda: "99.0")
    directory = copy_released_directory(version, tmp_path)
    (directory / "images" / "corrupt.tif").unlink(missing_ok=True)
    write_tiff(directory / "images" / "z.ome.tif", metadata=OME_PIXEL_SIZES)
    command = ["local-gmm", directory / "images", "-o", directory / "results", "--objects"]
    assert run_command(*command, "--min-size", 5) == 0
    output = capsys.readouterr()
    assert "1 segmented, 2 already done" in output.out
    assert f"from version {version}" in output.err
    lines = (directory / "results" / "objects.csv").read_text("utf-8-sig").splitlines()
    assert [line.split(",")[:4] for line in lines] == [
        ["file", "position", "frame", "object"],
        *(["a.ome.tif", "", "0", number] for number in "12"),
        *(["b.tif", "", frame, number] for frame, number in zip("0011", "1234", strict=True)),
        ["z.ome.tif", "", "0", "1"],
    ]
    assert run_command(*command, "--min-size", 5, "--exclude-border") == 1
    assert capsys.readouterr().err.count("--overwrite") == 3


def test_released_outputs_with_other_settings_require_overwrite(released_directory, capsys):
    output_directory = released_directory / "results"
    command = ["local-gmm", released_directory / "images", "-o", output_directory]
    run_command(*command, "--outputs", "objects", "model")
    assert capsys.readouterr().err.count("another version") == 2
    assert get_statuses(output_directory) == ["ok", "ok", "ok", "failed"]
    run_command(*command, "--overwrite")
    assert list_visible_names(output_directory) == ["a_labels.ome.tif", "b_labels.tif", *REPORTS]
    assert get_statuses(output_directory) == ["ok", "ok", "ok", "failed"]
    assert np.any(gmm.read(output_directory / "b_labels.tif").data)
