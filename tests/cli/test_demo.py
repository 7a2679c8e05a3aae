import sys
from pathlib import Path

import pytest
from PIL import Image

import napari_gmm as gmm
from napari_gmm import samples
from napari_gmm._cli import demo, display, main


def test_demo_without_display_writes_to_new_directory(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(demo, "get_display_error", lambda: "there is no display")
    monkeypatch.chdir(tmp_path)
    Path("napari-gmm-demo").mkdir()
    demo.run_demo()
    stdout = capsys.readouterr().out
    directory = Path("napari-gmm-demo-2")
    assert "no display" in stdout
    assert str((directory / "overview.png").resolve()) in stdout
    assert not list(Path("napari-gmm-demo").iterdir())
    with Image.open(directory / "overview.png") as overview:
        assert overview.width > overview.height > 1000
    for key in ("small_target", "shaded_volume", "bleaching_movie"):
        sample = samples.SAMPLES[key]()
        saved = gmm.read(directory / f"{key}_labels.ome.tif")
        assert (saved.data != sample.truth).sum() < 0.1 * (sample.truth > 0).sum(), key
        assert saved.spacing == sample.settings.spacing
    rows = (directory / "bleaching_movie_objects.csv").read_text(encoding="utf-8").splitlines()
    assert len(rows) - 1 == pytest.approx(12 * 36, rel=0.02)


@pytest.mark.parametrize("platform", ["offscreen", "no-such-platform"])
def test_unusable_qt_platform_returns_display_error(monkeypatch, platform):
    monkeypatch.setattr(sys, "platform", "other")
    monkeypatch.setenv("QT_QPA_PLATFORM", platform)
    assert display.get_display_error().startswith("Qt cannot start (")


def test_demo_does_not_overwrite_overview(tmp_path):
    (tmp_path / "overview.png").write_bytes(b"other")
    assert main(["demo", "--output", str(tmp_path)]) != 0
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"other"]
