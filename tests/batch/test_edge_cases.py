"""Corrupt inputs, name collisions and interruptions neither stop a batch nor lose data."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tifffile
from file_helpers import list_visible_names, read_summary, run_command, write_tiff
from phantoms import is_close_to_truth, make_block, render_block

import napari_gmm as gmm
from napari_gmm.io import _tiff_writer


@pytest.fixture
def input_directory(tmp_path):
    for index, name in enumerate("abc"):
        write_tiff(tmp_path / "in" / f"{name}.tif", index)
    return tmp_path / "in"


def read_labels(path):
    return gmm.read(path).data


def read_label_bytes(directory):
    return {
        name: (directory / name).read_bytes()
        for name in list_visible_names(directory)
        if "_labels" in name
    }


def test_mixed_directory_fails_only_corrupt_file(tmp_path, output_directory, capsys):
    directory = tmp_path / "my images"
    write_tiff(directory / "small one.TIF")
    write_tiff(directory / "café größe.tiff", 1, shape=(64, 56))
    PIL.Image.fromarray(render_block(dtype=np.uint8)).save(directory / "photo.PNG")
    (directory / "notes.txt").write_text("not an image")
    (directory / "._small one.TIF").write_bytes(b"\0\5\26\7")
    (directory / "broken.tif").write_bytes((directory / "small one.TIF").read_bytes()[:900])
    assert run_command("threshold", directory, "--output", output_directory) == 1
    assert is_close_to_truth(read_labels(output_directory / "small one_labels.tif"), make_block())
    assert is_close_to_truth(
        read_labels(output_directory / "café größe_labels.tiff"), make_block((64, 56), 1)
    )
    assert is_close_to_truth(read_labels(output_directory / "photo_labels.ome.tif"), make_block())
    statuses = {row["file"]: row["status"] for row in read_summary(output_directory)}
    assert statuses.pop("broken.tif") == "failed"
    assert statuses == dict.fromkeys(["small one.TIF", "café größe.tiff", "photo.PNG"], "ok")
    captured = capsys.readouterr()
    assert "broken.tif is damaged or cut short" in captured.err
    assert "3 segmented, 1 failed; 1 other file(s) skipped" in captured.out


def test_colliding_stems_get_unique_result_names(tmp_path, output_directory):
    write_tiff(tmp_path / "one" / "a.tif", 0)
    PIL.Image.fromarray(render_block(shift=2)).save(tmp_path / "one" / "a.png")
    write_tiff(tmp_path / "two" / "A.tif", 4)
    write_tiff(tmp_path / "three" / "a.tif", 6)
    assert run_command("threshold", tmp_path / "one", tmp_path / "two", "-o", output_directory) == 0
    assert run_command("threshold", tmp_path / "three", "-o", output_directory) == 0
    labels_by_file = {row["file"]: row["labels"] for row in read_summary(output_directory)}
    assert len({name.lower() for name in labels_by_file.values()}) == 4
    for file, shift in {"one/a.tif": 0, "one/a.png": 2, "two/A.tif": 4, "three/a.tif": 6}.items():
        assert is_close_to_truth(
            read_labels(output_directory / labels_by_file[file]), make_block(shift=shift)
        )


@pytest.mark.parametrize("change", ["settings", "image", "mask", "edited labels"])
def test_stale_outputs_require_overwrite(input_directory, output_directory, capsys, change):
    command = ["threshold", input_directory / "a.tif", "-o", output_directory]
    assert run_command(*command) == 0
    if change == "image":
        write_tiff(input_directory / "a.tif", 5)
    elif change == "edited labels":
        tifffile.imwrite(output_directory / "a_labels.tif", make_block() * 7)
    elif change == "mask":
        tifffile.imwrite(
            input_directory / "mask.tif", (np.indices((40, 48))[1] > 15).astype(np.uint8)
        )
        command += ["--mask", input_directory / "mask.tif"]
    else:
        command += ["--background", "bright"]
    before = read_label_bytes(output_directory)
    assert run_command(*command) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert read_label_bytes(output_directory) == before
    assert [row["status"] for row in read_summary(output_directory)] == ["failed"]
    assert run_command(*command, "--overwrite") == 0
    assert read_label_bytes(output_directory) != before


@pytest.mark.parametrize("name", ["a_labels.tif", "summary.csv", "settings.json"])
def test_unrecorded_file_is_not_overwritten(input_directory, output_directory, name):
    output_directory.mkdir()
    (output_directory / name).write_text("user data")
    assert run_command("threshold", input_directory, "-o", output_directory) == (
        name != "settings.json"
    )
    assert (output_directory / name).read_text() == "user data"


def test_file_created_during_run_is_not_overwritten(input_directory, output_directory, monkeypatch):
    write = _tiff_writer.write_file

    def write_with_conflict(*arguments):
        (output_directory / "a_labels.tif").write_text("user data")
        write(*arguments)

    monkeypatch.setattr(_tiff_writer, "write_file", write_with_conflict)
    assert run_command("threshold", input_directory / "a.tif", "-o", output_directory) == 1
    assert (output_directory / "a_labels.tif").read_text() == "user data"


def test_overwrite_never_replaces_input(input_directory, capsys):
    before = write_tiff(input_directory / "a_labels.tif", 5).read_bytes()
    assert run_command("threshold", input_directory, "-o", input_directory, "--overwrite") == 1
    assert "would replace the input" in capsys.readouterr().err
    assert (input_directory / "a_labels.tif").read_bytes() == before
    assert (input_directory / "b_labels.tif").exists()


def test_outputs_in_input_directory_are_skipped(input_directory):
    assert run_command("threshold", input_directory, "-o", input_directory) == 0
    before = list_visible_names(input_directory)
    assert run_command("threshold", input_directory, "-o", input_directory) == 0
    assert list_visible_names(input_directory) == before


def test_rerun_writes_only_missing_outputs(input_directory, output_directory, capsys):
    run_command("threshold", input_directory, "-o", output_directory)
    rows = read_summary(output_directory)
    initial_mtime = (output_directory / "a_labels.tif").stat().st_mtime_ns
    (output_directory / "b_labels.tif").unlink()
    (output_directory / "summary.csv").unlink()
    moved_directory = input_directory.rename(input_directory.with_name("moved"))
    assert run_command("threshold", moved_directory, "-o", output_directory) == 0
    assert "1 segmented, 2 already done" in capsys.readouterr().out
    assert read_summary(output_directory) == rows
    assert (output_directory / "a_labels.tif").stat().st_mtime_ns == initial_mtime
    assert (
        run_command(
            "threshold", moved_directory / "c.tif", "-o", output_directory, "--outputs", "edges"
        )
        == 0
    )
    assert read_summary(output_directory) == rows
    assert (output_directory / "c_edges.tif").exists()


@pytest.mark.parametrize("has_previous_run", [False, True])
def test_rerun_completes_after_kill_at_any_rename(
    tmp_path, input_directory, output_directory, monkeypatch, has_previous_run
):
    command = ["threshold", input_directory / "a.tif", "--outputs", "edges", "--threads", 1, "-o"]
    if has_previous_run:
        run_command("threshold", input_directory / "a.tif", "-o", output_directory)
    # Only renames and links change the directory, so these copies cover every kill point.
    snapshots = []

    def add_snapshot(function):
        def call_after_snapshot(*arguments, **options):
            snapshots.append(
                shutil.copytree(output_directory, tmp_path / f"killed{len(snapshots)}")
            )
            return function(*arguments, **options)

        return call_after_snapshot

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", add_snapshot(Path.replace))
        patch.setattr(os, "link", add_snapshot(os.link))
        run_command(*command, output_directory)
    assert len(snapshots) > 6
    for snapshot in snapshots:
        if (snapshot / "a_labels.tif").exists():
            assert is_close_to_truth(read_labels(snapshot / "a_labels.tif"), make_block())
        assert run_command(*command, snapshot) == 0
        assert list_visible_names(snapshot) == list_visible_names(output_directory)
        assert read_summary(snapshot) == read_summary(output_directory)


def test_rerun_completes_after_full_disk(input_directory, output_directory, monkeypatch, capsys):
    write = _tiff_writer.write_file
    written_paths = []

    def write_until_disk_full(path, *arguments):
        if written_paths:
            path.write_bytes(b"II*")
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, *arguments)
        written_paths.append(path)

    with monkeypatch.context() as patch:
        patch.setattr(_tiff_writer, "write_file", write_until_disk_full)
        assert (
            run_command("threshold", input_directory, "-o", output_directory, "--threads", 1) == 1
        )
    assert (
        f"Cannot write {output_directory / 'b_labels.tif'}: No space left"
        in capsys.readouterr().err
    )
    assert list(read_label_bytes(output_directory)) == ["a_labels.tif"]
    assert run_command("threshold", input_directory, "-o", output_directory) == 0
    assert [row["status"] for row in read_summary(output_directory)] == ["ok"] * 3


def test_multi_position_file_yields_labels_per_position(tmp_path, output_directory):
    with tifffile.TiffWriter(tmp_path / "well.ome.tif") as file:
        for shift in (0, 3, 6):
            file.write(render_block(shift=shift))
    assert run_command("threshold", tmp_path / "well.ome.tif", "-o", output_directory) == 0
    assert [row["position"] for row in read_summary(output_directory)] == ["1", "2", "3"]
    for position, shift in enumerate((0, 3, 6), 1):
        assert is_close_to_truth(
            read_labels(output_directory / f"well_pos{position}_labels.ome.tif"),
            make_block(shift=shift),
        )


def test_multi_file_ome_dataset_is_segmented_once(tmp_path, output_directory, capsys):
    planes = "".join(
        f'<TiffData FirstT="{t}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="t{t}.ome.tif">urn:uuid:{t}</UUID></TiffData>'
        for t in (0, 1)
    )
    for t in (0, 1):
        text = (
            f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{t}">'
            '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint16" '
            f'SizeX="48" SizeY="40" SizeZ="1" SizeC="1" SizeT="2">{planes}</Pixels></Image></OME>'
        )
        write_tiff(tmp_path / "in" / f"t{t}.ome.tif", t, description=text, metadata=None, ome=False)
    assert run_command("threshold", tmp_path / "in", "-o", output_directory) == 0
    assert list(read_label_bytes(output_directory)) == ["t0_labels.ome.tif"]
    assert is_close_to_truth(
        read_labels(output_directory / "t0_labels.ome.tif"), make_block((2, 40, 48))
    )
    (tmp_path / "in" / "t1.ome.tif").unlink()
    assert run_command("threshold", tmp_path / "in", "-o", tmp_path / "other") == 1
    assert "a file of its set" in capsys.readouterr().err


def test_file_names_are_escaped_in_csv_and_html(tmp_path, output_directory):
    write_tiff(tmp_path / "in" / "=cmd.tif")
    write_tiff(tmp_path / "in" / "a&lt;b' onload='x.tif")
    (tmp_path / "in" / "@sum.tif").write_bytes(b"broken")
    run_command("threshold", tmp_path / "in", "-o", output_directory, "--outputs", "objects")
    rows = read_summary(output_directory)
    assert "'=cmd.tif" in [row["file"] for row in rows]
    assert not any(cell.startswith(("=", "@")) for row in rows for cell in row.values())
    assert "\n'=cmd," in (output_directory / "=cmd_objects.csv").read_text("utf-8-sig")
    html = (output_directory / "contact_sheet.html").read_text("utf-8")
    assert "a&amp;lt;b&#39; onload=&#39;x.tif" in html
    assert "b' onload" not in html


def test_oversized_tiff_header_fails_only_its_image(input_directory, output_directory, capsys):
    with tifffile.TiffFile(input_directory / "b.tif", mode="r+") as file:
        for tag in ("ImageWidth", "ImageLength"):
            file.pages[0].tags[tag].overwrite(2_000_000)
    assert run_command("threshold", input_directory, "-o", output_directory) == 1
    assert "claims 8,000,000,000,000 bytes" in capsys.readouterr().err
    assert list(read_label_bytes(output_directory)) == ["a_labels.tif", "c_labels.tif"]


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda text: text[: len(text) // 2].encode(), "cut short"),
        (lambda text: text.replace('"weights"', '"wights"').encode(), "weights"),
        (lambda text: json.dumps(json.loads(text) | {"version": 99}).encode(), "newer"),
        (lambda text: b"\x80\x04}\x94.", "not valid JSON"),
    ],
    ids=["truncated", "edited", "newer", "pickle"],
)
def test_apply_rejects_invalid_model_file(
    tmp_path, input_directory, output_directory, capsys, corrupt, cause
):
    (tmp_path / "model.json").write_bytes(corrupt(gmm.threshold(render_block()).model.to_json()))
    assert (
        run_command("apply", tmp_path / "model.json", input_directory, "-o", output_directory) == 1
    )
    assert cause in capsys.readouterr().err
    assert not output_directory.exists()
