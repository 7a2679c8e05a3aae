"""The class table and CSV output."""

import csv
from threading import Event

import numpy as np
import pytest
import tifffile

import napari_gmm as gmm
from napari_gmm._utils.csv_file import write_csv


def make_stripes():
    """Return three stripes of 10, 20 and 30 rows, and a mask of 20 of their 50 columns."""
    image = np.repeat([10.0, 50, 90], [10, 20, 30])[:, None] * np.ones(50)
    return image, np.arange(50) < 20


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_class_table_measures_masked_pixels_per_frame():
    image, mask = make_stripes()
    movie = np.stack([image, 0 * image + 10])
    result = gmm.local_gmm(movie, axes="TYX", spacing=(0.5, 4), classes=3, mask=mask)
    table = result.class_table(unit="mm")
    assert table["t"].tolist() == [0, 0, 0, 1, 1, 1]
    assert table["label"].tolist() == [0, 1, 2, 0, 1, 2]
    assert table["area_mm2"].tolist() == [400, 800, 1200, 2400, 0, 0]
    assert table["fraction"] == pytest.approx([1 / 6, 2 / 6, 3 / 6, 1, 0, 0])


@pytest.mark.parametrize(
    ("background", "expected_counts"),
    [("dark", {0: 180, 1: 400, 2: 600, 7: 50}), ("none", {1: 180, 2: 400, 3: 600, 7: 50})],
)
def test_class_table_counts_edited_labels_and_omits_excluded_pixels(background, expected_counts):
    image, mask = make_stripes()
    result = gmm.local_gmm(image, classes=3, mask=mask, background=background)
    painted = result.labels.copy()
    painted[0] = 7
    table = result.class_table(labels=painted)
    assert dict(zip(table["label"], table["pixels"], strict=True)) == expected_counts


@pytest.mark.parametrize(
    ("z_metadata", "column", "expected_total"),
    [({"PhysicalSizeZ": 2}, "volume_um3", 3000), ({}, "volume", 6000)],
)
def test_file_unit_requires_spacing_for_all_axes(tmp_path, z_metadata, column, expected_total):
    metadata = {"axes": "ZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5} | z_metadata
    tifffile.imwrite(tmp_path / "a.ome.tif", np.stack([make_stripes()[0]] * 2), metadata=metadata)
    table = gmm.local_gmm(gmm.read(tmp_path / "a.ome.tif"), classes=3).class_table()
    assert table[column].sum() == expected_total


@pytest.mark.parametrize("measure", [gmm.Result.class_table, gmm.Result.objects])
def test_measurement_reports_progress_and_supports_cancellation(measure):
    movie = np.stack([make_stripes()[0]] * 30)
    cancel = Event()
    result = gmm.prepare(movie, gmm.LocalGmmSettings(axes="TYX", classes=3), threads=1)
    with pytest.raises(gmm.Cancelled):
        measure(result, progress=lambda completed, total: cancel.set(), cancel=cancel)


def test_csv_escapes_formula_text_and_formats_numbers(tmp_path):
    names = ["=cmd.tif", " @sum", "\t+1", "-2", 'é, "x"\ny']
    write_csv(
        tmp_path / "a.csv", {"=name": names, "value": np.array([-1.5, np.nan, 1e-9, 3, 0.1 * 3])}
    )
    assert read_csv_rows(tmp_path / "a.csv") == [
        ["'=name", "value"],
        ["'=cmd.tif", "-1.5"],
        ["' @sum", ""],
        ["'\t+1", "1e-09"],
        ["'-2", "3"],
        ['é, "x"\ny', "0.3"],
    ]


def test_csv_encodes_carriage_returns_and_surrogates(tmp_path):
    write_csv(tmp_path / "a.csv", {"file": ["a\r=1", "caf\udce9"]})
    assert read_csv_rows(tmp_path / "a.csv") == [["file"], ["a\n=1"], ["caf\\udce9"]]


def test_csv_accepts_rows_with_different_columns(tmp_path):
    write_csv(tmp_path / "a.csv", [{"file": "a", "n": -1}, {"file": "b", "error": "broken"}])
    assert read_csv_rows(tmp_path / "a.csv") == [
        ["file", "n", "error"],
        ["a", "-1", ""],
        ["b", "", "broken"],
    ]


def test_failed_csv_write_preserves_existing_file(tmp_path):
    write_csv(tmp_path / "a.csv", {"n": [1]})
    with pytest.raises(ValueError, match="differ in length"):
        write_csv(tmp_path / "a.csv", {"n": [2, 3], "m": [4]})
    assert [read_csv_rows(path) for path in tmp_path.iterdir()] == [[["n"], ["1"]]]
