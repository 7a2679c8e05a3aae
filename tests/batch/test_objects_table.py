"""objects.csv: the objects of all images of an output directory, across runs."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tifffile
from file_helpers import (
    OME_PIXEL_SIZES,
    list_visible_names,
    read_summary,
    read_table,
    run_command,
    write_tiff,
)
from phantoms import render_block

import napari_gmm as gmm
from napari_gmm.batch import BatchOptions, run_batch


def list_files(output_directory, name="objects.csv"):
    return [row["file"] for row in read_table(output_directory / name)]


def run_with_objects(inputs, output_directory, *flags):
    return run_command("threshold", inputs, "-o", output_directory, "--objects", *flags)


def test_table_has_union_of_columns_and_frames_of_summary(output_directory):
    write_tiff("in/image10.tif")
    tifffile.imwrite("in/empty.tif", np.full((40, 48), 9, np.uint8))
    Path("in/corrupt.tif").write_bytes(b"II*")
    movie = render_block((4, 40, 48))
    movie[1] = 40
    tifffile.imwrite("in/image2.ome.tif", movie, metadata=OME_PIXEL_SIZES | {"axes": "TYX"})
    with tifffile.TiffWriter("in/wells.ome.tif") as file:
        for shift in (0, 3):
            file.write(render_block(shift=shift))
    assert run_with_objects("in", output_directory) == 1
    rows = read_table(output_directory / "objects.csv")
    assert list(rows[0])[:2] == ["file", "position"]
    assert [(row["file"], row["position"], row["frame"], row["object"]) for row in rows] == [
        ("image2.ome.tif", "", "0", "1"),
        ("image2.ome.tif", "", "2", "2"),
        ("image2.ome.tif", "", "3", "3"),
        ("image10.tif", "", "0", "1"),
        ("wells.ome.tif", "1", "0", "1"),
        ("wells.ome.tif", "2", "0", "1"),
    ]
    expected = gmm.threshold(gmm.read("in/image2.ome.tif")).objects().table
    for name in ("t", "area_um2", "centroid_x_um", "mean_intensity"):
        assert [float(row[name]) for row in rows[:3]] == pytest.approx(expected[name], rel=1e-13)
    assert [bool(row["area"]) for row in rows] == [False] * 3 + [True] * 3
    assert [bool(row["area_um2"]) for row in rows] == [True] * 3 + [False] * 3
    counts = Counter((row["file"], row["position"], row["frame"]) for row in rows)
    for row in read_summary(output_directory):
        assert counts[row["file"], row["position"], row["frame"]] == int(row["objects"] or 0)


def test_resumed_batch_gives_same_table_as_uninterrupted_one(tmp_path, output_directory):
    for index in range(8):
        write_tiff(f"in/{index}.tif", index % 4)

    def raise_interrupt(outcome):
        raise KeyboardInterrupt

    arguments = ("in", output_directory, gmm.ThresholdSettings(), BatchOptions(outputs=["objects"]))
    with pytest.raises(KeyboardInterrupt):
        run_batch(*arguments, threads=1, on_outcome=raise_interrupt)
    assert list_files(output_directory) == [row["file"] for row in read_summary(output_directory)]
    run_with_objects("in", "reference")
    for _ in range(2):
        run_batch(*arguments)
        actual = (output_directory / "objects.csv").read_bytes()
        assert actual == (tmp_path / "reference" / "objects.csv").read_bytes()


def test_table_follows_added_refused_and_overwritten_images(output_directory):
    run_with_objects(write_tiff("b.tif"), output_directory)
    run_with_objects(write_tiff("a.tif", 2), output_directory)
    assert run_command("threshold", write_tiff("c.tif"), "-o", output_directory) == 0
    assert list_files(output_directory) == ["a.tif", "b.tif"]
    assert run_with_objects("a.tif", output_directory, "--min-size", 1e6) == 1
    assert list_files(output_directory) == ["b.tif"]
    assert run_with_objects("a.tif", output_directory) == 0
    assert list_files(output_directory) == ["a.tif", "b.tif"]
    assert run_with_objects("a.tif", output_directory, "--min-size", 1e6, "--overwrite") == 0
    assert list_files(output_directory) == ["b.tif"]
    assert run_command("threshold", "a.tif", "b.tif", "-o", output_directory, "--overwrite") == 0
    assert "objects.csv" not in list_visible_names(output_directory)


def test_file_of_user_is_replaced_only_with_overwrite(output_directory, capsys):
    output_directory.mkdir()
    (output_directory / "objects.csv").write_text("user data")
    for _ in range(2):
        assert run_with_objects(write_tiff("a.tif"), output_directory) == 0
        assert "objects_2.csv" in capsys.readouterr().err
    assert (output_directory / "objects.csv").read_text() == "user data"
    assert list_files(output_directory, "objects_2.csv") == ["a.tif"]
    assert run_with_objects("a.tif", output_directory, "--overwrite") == 0
    assert list_files(output_directory) == ["a.tif"]
    assert "objects_2.csv" not in list_visible_names(output_directory)


def test_edited_image_table_is_omitted_with_note(output_directory, capsys):
    run_with_objects(write_tiff("a.tif"), output_directory)
    (output_directory / "a_objects.csv").write_text("=edited")
    assert run_with_objects(write_tiff("b.tif"), output_directory) == 0
    assert "omits 1 table(s)" in capsys.readouterr().err
    assert list_files(output_directory) == ["b.tif"]


def test_file_names_cannot_start_formulas(output_directory):
    for name in ("=cmd.tif", "a;=b,c.tif"):
        write_tiff(f"in/{name}")
    assert run_with_objects("in", output_directory) == 0
    assert list_files(output_directory) == ["'=cmd.tif", "a;=b,c.tif"]
    assert '\n"a;=b,c.tif",' in (output_directory / "objects.csv").read_text("utf-8-sig")
