"""Parsing of flag values, units and object settings, and their records in a batch."""

import shlex
import sys

import numpy as np
import pytest
import tifffile
from file_helpers import list_visible_names, read_summary, run_command, write_tiff
from phantoms import render_block

import napari_gmm as gmm
from napari_gmm._batch import code_generation
from napari_gmm.batch import run_batch


@pytest.fixture(autouse=True)
def create_input_directory(tmp_path):
    (tmp_path / "in").mkdir()


def write_squares(path, pixel_size=0.5, unit="µm"):
    """Write squares of 36, 144 and 256 pixels: 9, 36 and 64 µm² at 0.5 µm."""
    image = np.random.default_rng(0).normal(40, 2, (40, 64))
    for left, side in ((4, 6), (16, 12), (36, 16)):
        image[10 : 10 + side, left : left + side] += 150
    sizes = {f"PhysicalSize{axis}": pixel_size for axis in "XY"}
    units = {f"PhysicalSize{axis}Unit": unit for axis in "XY"}
    tifffile.imwrite(path, image.astype(np.uint16), metadata=sizes | units if unit else None)


def get_column(directory, name):
    return [row[name] for row in read_summary(directory)]


@pytest.mark.parametrize(
    ("flags", "spellings"),
    [
        (["--spacing", "1,25"], ["1.25", "1 25"]),
        (["--spacing", "0,5", "0,5"], ["0.5", "0 5"]),
        (["--thresholds", "1,500"], ["1.500", "1500", "1 500"]),
        (["--thresholds", "1,000,000"], ["1000000"]),
        (["--min-size", "1,5", "--outputs", "objects"], ["1.5"]),
        (["--smoothing", "0,5"], ["0.5"]),
    ],
)
def test_ambiguous_comma_in_number_is_rejected(output_directory, capsys, flags, spellings):
    assert run_command("threshold", write_tiff("a.tif"), "-o", output_directory, *flags) == 1
    message = capsys.readouterr().err
    assert all(spelling in message for spelling in spellings)
    assert not output_directory.exists()


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [(["0.5,0.25"], "0.5 0.25"), (["1,", "25"], "1 25"), (["2"], "2 2"), (["AUTO"], "")],
)
def test_unambiguous_spacing_is_parsed(output_directory, tokens, expected):
    assert (
        run_command("threshold", write_tiff("a.tif"), "-o", output_directory, "--spacing", *tokens)
        == 0
    )
    assert get_column(output_directory, "spacing") == [expected]


@pytest.mark.parametrize(
    ("spelling", "suffix"),
    [("TIFF", ".tif"), ("tif", ".tif"), (".nii.gz", ".nii.gz"), ("OME-Zarr", ".ome.zarr")],
)
def test_flag_choices_are_case_insensitive(output_directory, spelling, suffix):
    flags = ["--format", spelling, "--background", "Dark", "--outputs", "Edges"]
    flags += ["--channel", "AUTO", "--threads", "Auto"]
    assert run_command("threshold", write_tiff("a.tif"), "-o", output_directory, *flags) == 0
    assert f"a_edges{suffix}" in list_visible_names(output_directory)


@pytest.mark.parametrize("flags", [["--min-size", 20], ["--spacing", 0.5]])
@pytest.mark.parametrize("unit", ["nm", None])
def test_unitless_length_is_rejected_for_mixed_units(output_directory, capsys, flags, unit):
    write_squares("in/a.ome.tif")
    write_squares("in/b.ome.tif", 500, unit)
    assert (
        run_command("threshold", "in", "-o", output_directory, "--outputs", "objects", *flags) == 1
    )
    assert "--unit" in capsys.readouterr().err
    assert run_command("threshold", "in", "-o", output_directory, "--outputs", "objects") == 0


def test_unit_flag_converts_spacing_of_each_file(output_directory):
    write_squares("in/a.ome.tif")
    write_squares("in/b.ome.tif", 500, "nm")
    assert (
        run_command(
            "threshold", "in", "-o", output_directory, "--objects", "--min-size", 20, "--unit", "um"
        )
        == 0
    )
    first, second = read_summary(output_directory)
    for name, expected in {"objects": "2", "size_unit": "um2", "min_size": "20"}.items():
        assert first[name] == second[name] == expected
    assert first["size_1"] == second["size_1"]
    assert "area_um2" in (output_directory / "b_objects.csv").read_text("utf-8-sig")


@pytest.mark.parametrize("interface", ["settings", "model", "python"])
def test_saved_min_size_is_converted_between_units(tmp_path, output_directory, interface):
    write_squares("a.ome.tif")
    write_squares("b.ome.tif", 500, "nm")
    flags = ["--outputs", "objects", "model", "--min-size", 20, "--fill-holes"]
    assert run_command("threshold", "a.ome.tif", "-o", "first", *flags) == 0
    saved = gmm.load_settings("first/settings.json")
    assert (saved.unit, saved.objects.min_size, saved.objects.fill_holes) == ("micrometer", 20, 1)
    if interface == "python":
        assert not run_batch(["b.ome.tif"], output_directory, saved).failures
        assert gmm.load_settings(output_directory / "settings.json") == saved
        assert len(gmm.segment(gmm.read("b.ome.tif"), saved).objects()) == 2
        return
    command = {
        "settings": ["threshold", "--settings", "first/settings.json"],
        "model": ["apply", "first/a_model.json"],
    }[interface]
    command += ["b.ome.tif", "--outputs", "objects", "-o"]
    assert run_command(*command, output_directory) == 0
    assert get_column(output_directory, "objects") == ["2"]
    assert run_command(*command, "larger", "--min-size", 50) == 0
    assert get_column(tmp_path / "larger", "objects") == ["1"]
    assert gmm.load_settings("larger/settings.json").objects.fill_holes
    assert run_command(*command, "other", "--unit", "nm") == 1


def test_min_size_with_unit_fails_only_uncalibrated_image(output_directory):
    write_squares("in/a.ome.tif")
    write_squares("in/b.tif", unit=None)
    assert (
        run_command(
            "threshold", "in", "-o", output_directory, "--objects", "--min-size", 20, "--unit", "um"
        )
        == 1
    )
    assert get_column(output_directory, "status") == ["ok", "failed"]
    assert (
        run_command(
            "threshold", "in", "-o", "labels", "--settings", output_directory / "settings.json"
        )
        == 0
    )


def test_object_outputs_added_on_rerun_stay_recorded(output_directory):
    write_squares("a.ome.tif")
    command = ["threshold", "a.ome.tif", "-o", output_directory]
    assert run_command(*command) == 0
    assert run_command(*command, "--outputs", "objects", "--min-size", 20) == 0
    assert run_command(*command, "--outputs", "edges") == 0
    assert get_column(output_directory, "objects") == ["2"]
    assert gmm.load_settings(output_directory / "settings.json").objects.min_size == 20
    assert run_command(*command, "--outputs", "instances") == 1  # they would not match the table


@pytest.mark.skipif(sys.platform == "win32", reason="the command is split as a POSIX shell would")
def test_generated_code_reproduces_objects(tmp_path):
    write_squares("a.ome.tif", 500, "nm")
    settings = gmm.ThresholdSettings(unit="um", objects={"min_size": 20, "split": True})
    assert (
        run_command(*shlex.split(code_generation.generate_command_line(settings, "a.ome.tif"))[1:])
        == 0
    )
    assert get_column(tmp_path / "results", "objects") == ["2"]
    assert gmm.load_settings("results/settings.json") == settings
    namespace = {}
    exec(code_generation.generate_python_call(settings, "a.ome.tif"), namespace)
    assert len(namespace["objects"]) == 2


def test_apply_reports_per_image_statistics(tmp_path, output_directory):
    tifffile.imwrite("control.tif", render_block())
    noise = np.random.default_rng(1).normal(0, 12, (40, 48))
    treated = {
        "bright": render_block() + 90 * (render_block() > 100),
        "noisy": render_block() + noise,
    }
    for name, image in treated.items():
        tifffile.imwrite(f"in/{name}.tif", image.astype(np.float32))
    assert run_command("local-gmm", "control.tif", "--output", "fitted", "--outputs", "model") == 0
    assert (
        run_command("apply", "fitted/control_model.json", "in", "--output", output_directory) == 0
    )
    assert list(map(float, get_column(output_directory, "mean_1"))) == pytest.approx(
        [280, 190], rel=0.05
    )
    assert (
        get_column(output_directory, "quality")[1] != get_column(tmp_path / "fitted", "quality")[0]
    )


@pytest.mark.parametrize("interface", ["settings", "model"])
def test_unitless_min_size_is_noted_in_summary(tmp_path, output_directory, interface):
    write_squares("a.tif", unit=None)
    write_squares("b.ome.tif")
    flags = ["--outputs", "objects", "model", "--min-size", 40]
    assert run_command("threshold", "a.tif", "-o", "first", *flags) == 0
    assert "min_size=40 is in pixels" in get_column(tmp_path / "first", "note")[0]
    command = {
        "settings": ["threshold", "--settings", "first/settings.json"],
        "model": ["apply", "first/a_model.json"],
    }[interface]
    command += ["b.ome.tif", "-o", output_directory]
    for output_name in ("objects", "labels", "edges"):  # the table remains, and so does its note
        assert run_command(*command, "--outputs", output_name) == 0
        assert "(micrometer), not in pixels" in get_column(output_directory, "note")[0]
    assert run_command(*command, "--objects", "--unit", "um") == 0
    assert get_column(output_directory, "note") == [""]


def test_identical_notices_are_counted_on_console(output_directory, capsys):
    for index in range(5):
        write_tiff(f"in/{index}.tif")
    assert run_command("threshold", "in", "-o", output_directory, "--objects", "--min-size", 4) == 0
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 4
    assert lines[-1].startswith("Note: 2 more image(s): min_size=4")
    assert all(get_column(output_directory, "note"))
