"""Volume fractions and the automatic class count, in Python, files and the command line."""

import numpy as np
import pytest
import tifffile
from file_helpers import read_summary, run_command
from phantoms import compute_agreement, count_chunk_reads, make_grains, render_classes

import napari_gmm as gmm

TRUTH = make_grains((96, 96), 3, 24)
IMAGE = render_classes(TRUTH)


def test_class_table_measures_partial_volume():
    fractions = np.kron(np.arange(8) % 2, np.ones((64, 12)))
    fractions[:, 11::24] = 0.3  # labelled as background
    movie = np.random.default_rng(0).normal(100 + 200 * fractions, 3, (2, *fractions.shape))
    table = gmm.local_gmm(movie, axes="TYX", spacing=0.5, unit="um").class_table()
    expected = np.tile([(1 - fractions).sum(), fractions.sum()], 2)
    np.testing.assert_allclose(table["unmixed_pixels"], expected, rtol=0.01)
    np.testing.assert_allclose(table["unmixed_area_um2"], expected / 4, rtol=0.01)
    np.testing.assert_allclose(table["unmixed_fraction"], expected / fractions.size, rtol=0.01)
    assert table["pixels"][1] < 0.98 * expected[1]


def test_volume_fractions_stream_and_save(tiles, tmp_path):
    expected = gmm.local_gmm(IMAGE, classes=3).volume_fractions
    assert expected.shape == (3, *IMAGE.shape)
    tiles(4096)
    lazy, _ = count_chunk_reads(IMAGE, 40)
    result = gmm.local_gmm(lazy, classes=3)
    np.testing.assert_array_equal(result.volume_fractions, expected)
    (path,) = result.save(tmp_path / "fractions.ome.tif", ["volume_fractions"])
    np.testing.assert_array_equal(np.squeeze(gmm.read(path).data), expected)
    assert gmm.threshold(IMAGE).volume_fractions is None


def test_automatic_count_holds_for_all_frames_and_the_model():
    blank = render_classes(0 * TRUTH)
    result = gmm.local_gmm(np.stack([blank, IMAGE, blank]), axes="IYX", classes="Auto")
    assert [frame.chosen["classes"] for frame in result.frames] == [3] * 3
    assert result.memberships.shape[0] == result.settings.classes == 3
    assert compute_agreement(result.labels[1], TRUTH) > 0.98
    model = gmm.Model.from_json(result.model.to_json())
    assert model.apply(render_classes(TRUTH > 0)).settings.classes == 3


def test_automatic_count_finds_exact_levels_but_not_photon_counts():
    truth = make_grains((96, 96), 5, 40)
    np.testing.assert_array_equal(gmm.local_gmm(truth, classes="auto").labels, truth)
    photons = np.random.default_rng(0).poisson(3.0 * (truth > 2))
    assert gmm.local_gmm(photons, classes="auto").settings.classes == 2


def test_automatic_count_respects_thresholds_and_scribbles():
    assert gmm.local_gmm(IMAGE, classes="auto", thresholds=150).settings.classes == 2
    scribbles = np.zeros(IMAGE.shape, np.uint8)
    scribbles[:4, 0] = 1, 2, 3, 4
    pending = gmm.prepare(IMAGE, gmm.LocalGmmSettings(classes="auto"), scribbles=scribbles)
    assert pending.settings.classes == 4


@pytest.mark.parametrize("classes", [1, 17, "many", None])
def test_invalid_class_count_is_refused(classes):
    with pytest.raises(gmm.InputError, match="classes"):
        gmm.local_gmm(IMAGE, classes=classes)


def test_command_reports_count_and_unmixed_sizes(tmp_path):
    tifffile.imwrite(tmp_path / "rock.tif", IMAGE)
    results = tmp_path / "results"
    flags = ["--classes", "auto", "--outputs", "volume_fractions"]
    assert run_command("local-gmm", tmp_path / "rock.tif", "-o", results, *flags) == 0
    (row,) = read_summary(results)
    assert row["classes"] == "3"
    fractions = tifffile.imread(results / "rock_volume_fractions.tif")
    sizes = [float(row[f"unmixed_size_{label}"]) for label in range(3)]
    np.testing.assert_allclose(sizes, fractions.sum((1, 2)), rtol=1e-4)
    assert gmm.load_settings(results / "settings.json").classes == "auto"
