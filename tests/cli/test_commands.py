"""The segmentation commands, from their flags to the files that they write."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import psutil
import pytest
import tifffile
from file_helpers import (
    AFFINE,
    OME_PIXEL_SIZES,
    list_visible_names,
    read_summary,
    run_command,
    write_nifti,
    write_tiff,
)
from phantoms import is_close_to_truth, make_block, render_block

import napari_gmm as gmm
from napari_gmm._batch import code_generation
from napari_gmm._cli.app import app
from napari_gmm.batch import run_batch
from napari_gmm.io._file_view import build_file_views


@pytest.fixture(autouse=True)
def chdir_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def list_imported_modules(*arguments):
    code = f"import sys, napari_gmm._cli as c; c.main({list(arguments)}); print('', *sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    return set(process.stdout.splitlines()[-1].split())


def test_help_does_not_import_numpy_and_run_does_not_import_qt():
    assert not list_imported_modules("local-gmm", "--help") & {"numpy", "numba", "dask", "tifffile"}
    write_tiff("a.tif")
    module_names = list_imported_modules("threshold", "a.tif", "-o", "out")
    assert "tifffile" in module_names
    assert not module_names & {"napari", "qtpy", "PyQt6", "magicgui"}


@pytest.mark.parametrize("model", [gmm.ThresholdSettings, gmm.LocalGmmSettings])
def test_help_lists_all_settings_and_valid_examples(model, capsys):
    run_command(model().method.replace("_", "-"), "--help")
    text = capsys.readouterr().out
    for name in model.model_fields.keys() - {"method"}:
        assert f"--{name.replace('_', '-')} " in text
    examples = app[model().method.replace("_", "-")].help_epilogue.splitlines()[1:]
    assert "Examples:" in text
    for example in examples:
        assert app.parse_args(shlex.split(example)[1:])[0].__name__ == model().method


def test_time_series_outputs_match_python_api_in_file_units(output_directory):
    time_series = render_block((5, 40, 48))
    time_series[3] = 40
    tifffile.imwrite("m.ome.tif", time_series, metadata=OME_PIXEL_SIZES | {"axes": "TYX"})
    flags = ["--outputs", "bias,objects", "instances"]
    assert run_command("local-gmm", "m.ome.tif", "-o", output_directory, *flags) == 0
    expected = gmm.local_gmm(time_series, axes="TYX", spacing=(0.5, 0.25))
    np.testing.assert_array_equal(
        tifffile.imread(output_directory / "m_labels.ome.tif"), expected.labels
    )
    np.testing.assert_array_equal(
        tifffile.imread(output_directory / "m_bias.ome.tif"), expected.bias
    )
    assert tifffile.imread(output_directory / "m_instances.ome.tif").max((1, 2)).tolist() == [
        1,
        2,
        3,
        0,
        4,
    ]
    rows = read_summary(output_directory)
    assert [row["status"] for row in rows] == ["ok", "ok", "ok", "one class", "ok"]
    assert [row["objects"] for row in rows] == list("11101")
    assert [float(row["size_1"]) for row in rows] == (expected.labels.sum((1, 2)) / 8).tolist()
    assert rows[0]["size_unit"] == "um2"
    assert float(rows[0]["threshold_1"]) == pytest.approx(expected.frames[0].thresholds[0])
    assert "area_um2" in (output_directory / "m_objects.csv").read_text("utf-8-sig")


def test_volume_without_z_spacing_is_measured_in_pixels(output_directory):
    write_tiff("v.ome.tif", shape=(5, 40, 48), metadata=OME_PIXEL_SIZES | {"axes": "ZYX"})
    run_command("threshold", "v.ome.tif", "-o", output_directory, "--outputs", "objects")
    assert read_summary(output_directory)[0]["size_unit"] == "pixels"
    assert "_um" not in (output_directory / "v_objects.csv").read_text("utf-8-sig")


def test_spacing_override_is_reported(output_directory, capsys):
    write_tiff("a.ome.tif", metadata=OME_PIXEL_SIZES)
    run_command("threshold", "a.ome.tif", "-o", output_directory, "--spacing", 2, 3, "--unit", "mm")
    assert "replaces its own (0.5 0.25 micrometer)" in capsys.readouterr().err
    saved = gmm.read(output_directory / "a_labels.ome.tif")
    assert (saved.spacing, saved.calibration.unit) == ((2, 3), "millimeter")
    assert (
        float(read_summary(output_directory)[0]["size_1"]),
        read_summary(output_directory)[0]["size_unit"],
    ) == (
        6 * saved.data.sum(),
        "mm2",
    )


def test_axes_flag_is_required_for_stacks_and_ignored_for_2d_images(output_directory, capsys):
    write_tiff("in/stack.tif", shape=(5, 40, 48))
    write_tiff("in/plane.tif")
    assert run_command("threshold", "in", "-o", output_directory) == 1
    assert "--axes TYX" in capsys.readouterr().err
    assert run_command("threshold", "in", "-o", output_directory, "--axes", "TYX") == 0
    assert [row["axes"] for row in read_summary(output_directory)] == ["YX"] + ["TYX"] * 5


@pytest.mark.parametrize("flags", [[], ["--axes", "TZYX", "--spacing", 2, 0.5, 0.4]])
def test_nifti_mask_is_broadcast_over_frames(output_directory, flags):
    mask = np.zeros((5, 40, 48), np.uint8)
    mask[1:, :, 12:] = 1
    write_nifti("scan.nii.gz", render_block((2, 5, 40, 48)))
    write_nifti("brain.nii", mask)
    assert (
        run_command(
            "threshold", "scan.nii.gz", "-o", output_directory, "--mask", "brain.nii", *flags
        )
        == 0
    )
    labels = nibabel.load(output_directory / "scan_labels.nii.gz")
    assert is_close_to_truth(np.asarray(labels.dataobj).T, make_block((2, 5, 40, 48)) * mask)
    np.testing.assert_allclose(labels.affine, AFFINE, atol=1e-6)


def test_mask_with_flipped_affine_is_rejected(output_directory, capsys):
    write_nifti("scan.nii", render_block((5, 40, 48)))
    flipped = nibabel.Nifti1Image(make_block((5, 40, 48)).T, AFFINE @ np.diag([-1, 1, 1, 1]))
    flipped.to_filename("brain.nii")
    assert run_command("threshold", "scan.nii", "-o", output_directory, "--mask", "brain.nii") == 1
    assert "brain.nii is flipped" in capsys.readouterr().err


def test_input_files_are_closed_after_each_image(output_directory):
    write_tiff("a.tif", compression="lzw")
    write_nifti("b.nii.gz", render_block((5, 40, 48)))
    open_files = []

    def record_open_files(outcome):
        open_files.extend(
            file for file in psutil.Process().open_files() if file.path == str(outcome.path)
        )

    report = run_batch(
        ["a.tif", "b.nii.gz"],
        output_directory,
        gmm.ThresholdSettings(),
        on_outcome=record_open_files,
    )
    assert [outcome.status for outcome in report.outcomes] == ["done", "done"]
    assert not open_files


@pytest.mark.parametrize("masks", ["masks", "in"])
def test_mask_directory_is_matched_by_stem(tmp_path, output_directory, capsys, masks):
    columns = np.indices((40, 48))[1]
    (tmp_path / "masks").mkdir()
    for name in "abc":
        write_tiff(f"in/{name}.tif")
    PIL.Image.fromarray(columns > 15).convert("RGB").save(f"{masks}/a_mask.png")
    tifffile.imwrite(f"{masks}/B_mask.tif", columns < 20)
    assert run_command("threshold", "in", "-o", output_directory, "--mask", masks) == 1
    assert "no mask for c.tif" in capsys.readouterr().err
    assert is_close_to_truth(
        gmm.read(output_directory / "a_labels.tif").data, make_block() * (columns > 15)
    )
    assert is_close_to_truth(
        gmm.read(output_directory / "b_labels.tif").data, make_block() * (columns < 20)
    )
    assert len(read_summary(output_directory)) == 3


@pytest.mark.parametrize(
    ("output_format", "name"), [("zarr", "a_labels.ome.zarr"), ("nifti", "a_labels.nii.gz")]
)
def test_recursive_run_writes_requested_format(output_directory, output_format, name):
    write_tiff("in/deep/a.tif")
    for _ in range(2):
        assert (
            run_command(
                "threshold", "in", "-o", output_directory, "--format", output_format, "--recursive"
            )
            == 0
        )
    assert list_visible_names(output_directory) == [
        name,
        "contact_sheet.html",
        "settings.json",
        "summary.csv",
    ]
    assert is_close_to_truth(
        gmm.read(output_directory / name).data,
        make_block() if output_format == "zarr" else make_block().T,
    )


def test_large_file_is_streamed(output_directory, monkeypatch):
    for module in ("io._image", "_batch.scheduling"):
        monkeypatch.setattr(f"napari_gmm.{module}.MAX_EAGER_READ_BYTES", 0)
    write_tiff("m.ome.tif", shape=(3, 2, 40, 48), metadata={"axes": "TCYX"}, compression="lzw")
    assert (
        run_command(
            "threshold", "m.ome.tif", "-o", output_directory, "--channel", 1, "--format", "nifti"
        )
        == 0
    )
    labels = nibabel.load(output_directory / "m_labels.nii.gz").get_fdata().T[:, 0]
    assert is_close_to_truth(labels, make_block((3, 2, 40, 48))[:, 1])


def test_flags_override_saved_settings(tmp_path, output_directory):
    write_tiff("a.tif")
    write_tiff("b.tif", 1)
    run_command(
        "threshold",
        "a.tif",
        "-o",
        output_directory,
        "--background",
        "bright",
        "--smoothing",
        1,
        "--thresholds",
        "-5",
    )
    first = gmm.ThresholdSettings(background="bright", smoothing=1, thresholds=(-5,))
    flags = [
        "--settings",
        output_directory / "settings.json",
        "--thresholds",
        "auto",
        "--smoothing",
        0,
    ]
    assert run_command("threshold", "b.tif", "-o", output_directory, *flags) == 0
    recorded_settings = [
        gmm.load_settings(output_directory / row["settings"])
        for row in read_summary(output_directory)
    ]
    assert recorded_settings == [first, gmm.ThresholdSettings(background="bright", smoothing=0)]
    assert gmm.load_settings(output_directory / "settings.json") == first


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_file_with_bom_and_crlf_is_loaded(tmp_path, output_directory, encoding):
    text = json.dumps({"method": "threshold", "background": "bright"}, indent=2)
    (tmp_path / "s.json").write_text(text, encoding, newline="\r\n")
    assert (
        run_command(
            "threshold", write_tiff("a.tif"), "-o", output_directory, "--settings", "s.json"
        )
        == 0
    )
    assert is_close_to_truth(gmm.read(output_directory / "a_labels.tif").data, 1 - make_block())


def test_apply_matches_python_api(output_directory):
    write_tiff("control.tif", shape=(5, 40, 48))
    write_tiff("treated.tif", 3, shape=(5, 40, 48))
    run_command(
        "local-gmm",
        "control.tif",
        "-o",
        "fit",
        "--axes",
        "TYX",
        "--time",
        "shared",
        "--outputs",
        "model",
    )
    assert (
        run_command("apply", "fit/control_model.json", "treated.tif", "-o", output_directory) == 0
    )
    expected = gmm.load_model("fit/control_model.json").apply(render_block((5, 40, 48), 3))
    np.testing.assert_array_equal(
        tifffile.imread(output_directory / "treated_labels.tif"), expected.labels
    )
    assert read_summary(output_directory)[0]["model"] == "control_model.json"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gone.tif"], "gone.tif does not exist"),
        (["empty"], "There is no TIFF"),
        (["a.tif", "--classes", "40"], "'classes' cannot be '40'"),
        (["a.tif", "--spacing", "wide"], "'spacing' cannot be 'wide'"),
        (["a.tif", "--threads", "0"], "'threads' cannot be '0'"),
        (["a.tif", "--outputs", "edges"], "no output 'edges'"),
        (["a.tif", "--axes", "TZYX"], "do not fit a.tif"),
        (["a.tif", "--mask", "gone.png"], "gone.png does not exist"),
        (["a.tif", "--unit", "seconds"], "unit of length"),
        (["a.tif", "--split"], "--outputs objects"),
        (["a.tif", "--settings", "typo.json"], "'clases' is not a setting"),
        (["a.tif", "--settings", "other.json"], "Run napari-gmm threshold"),
    ],
)
def test_invalid_arguments_print_cause(tmp_path, capsys, arguments, cause):
    write_tiff("a.tif")
    (tmp_path / "empty").mkdir()
    (tmp_path / "typo.json").write_text('{"method": "local_gmm", "clases": 3}')
    (tmp_path / "other.json").write_text('{"method": "threshold"}')
    assert run_command("local-gmm", *arguments, "-o", "out") == 1
    assert cause in capsys.readouterr().err


def test_contact_sheet_is_self_contained_and_sorted_by_status(tmp_path, output_directory):
    write_tiff("in/a good.tif")
    tifffile.imwrite("in/blank.tif", np.full((40, 48), 9, np.uint8))
    (tmp_path / "in/cut.tif").write_bytes(b"II*")
    run_command("threshold", "in", "-o", output_directory)
    html = (output_directory / "contact_sheet.html").read_text("utf-8")
    assert re.findall(r"<h3>(.*)\n", html) == ["cut.tif", "blank.tif", "a good.tif"]
    assert re.findall(r'src="([a-z]*)', html) == ["data"] * 4
    assert str(tmp_path) not in html


def test_interrupted_batch_reports_finished_images(output_directory):
    for index in range(12):
        write_tiff(f"in/{index}.tif")

    def raise_interrupt(outcome):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_batch(
            ["in"], output_directory, gmm.ThresholdSettings(), threads=1, on_outcome=raise_interrupt
        )
    finished = [row["labels"] for row in read_summary(output_directory)]
    assert 0 < len(finished) < 12
    assert sorted(finished) == [
        name for name in list_visible_names(output_directory) if "_labels" in name
    ]


def test_script_without_main_guard_runs_once(output_directory):
    for index in range(41):
        write_tiff(f"in/{index}.tif", index % 4)
    Path("script.py").write_text(
        "import napari_gmm as gmm\nfrom napari_gmm.batch import run_batch\nprint('started')\n"
        f"print(run_batch(['in'], {str(output_directory)!r}, gmm.ThresholdSettings(), threads=2))"
    )
    process = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert process.stderr == ""
    assert process.stdout.count("started") == 1
    assert "41 segmented" in process.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="the command is split as a POSIX shell would")
@pytest.mark.parametrize("channels", [[1], [0, 1]])
def test_generated_code_reproduces_layer_labels(tmp_path, channels):
    name = "-it's $(a) b.ome.tif"
    write_tiff(name, shape=(5, 2, 40, 48), metadata=OME_PIXEL_SIZES | {"axes": "ZCYX"})
    image = gmm.read(name)
    views = [build_file_views(image)[channel] for channel in channels]
    pixels = np.stack([view.arrange_pixels(image.data) for view in views]).squeeze()
    settings = gmm.LocalGmmSettings(
        axes="CTYX"[-pixels.ndim :],
        spacing=(0.5, 0.25),
        background="bright",
        bias=False,
        smoothing=0.25,
    )
    expected = gmm.segment(pixels, settings).labels
    file_settings = code_generation.convert_layer_settings(settings, views)
    assert (file_settings.axes, file_settings.spacing) == ("TCYX", None)
    assert (
        run_command(*shlex.split(code_generation.generate_command_line(file_settings, name))[1:])
        == 0
    )
    np.testing.assert_array_equal(gmm.read(f"results/{name[:-8]}_labels.ome.tif").data, expected)
    for call in (
        code_generation.generate_python_call(file_settings, name),
        code_generation.generate_python_call(settings),
    ):
        namespace = {"image": pixels}
        exec(call, namespace)
        np.testing.assert_array_equal(namespace["result"].labels, expected)


def test_apply_with_adapt_follows_exposure(output_directory):
    gmm.local_gmm(render_block()).model.save("model.json")
    tifffile.imwrite("dim.tif", render_block(shift=3) // 4)
    run_command("apply", "model.json", "dim.tif", "-o", "out")
    assert not tifffile.imread(output_directory / "dim_labels.tif").any()
    run_command("apply", "model.json", "dim.tif", "-o", "out", "--adapt", "--overwrite")
    labels = tifffile.imread(output_directory / "dim_labels.tif")
    assert is_close_to_truth(labels, make_block(shift=3))
