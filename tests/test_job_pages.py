"""The code of each job's page gives the true values, and the same ones in Python and in a batch."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr
from doc_examples import ROOT, list_commands, run_examples
from file_helpers import read_summary, read_table, run_command
from phantoms import make_disc
from skimage.color import hed2rgb, rgb2hed
from skimage.measure import regionprops_table
from skimage.segmentation import expand_labels

from napari_gmm.samples import bleaching_movie

SHAPE = (96, 128)
CENTERS = [(24, 24), (26, 96), (68, 40), (70, 61)]  # the last two nuclei touch
RADIUS = 12
GFP_RATIOS = [0.5, 1, 2, 4]
SPOT_COUNTS = [0, 1, 3, 2]
PIXEL_SIZES = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}


@pytest.fixture(autouse=True)
def create_input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()


def make_nuclei():
    return np.array([make_disc(SHAPE, RADIUS, center) for center in CENTERS], bool)


def add_noise(intensities, seed=0):
    noise = np.random.default_rng(seed).normal(0, 8, intensities.shape)
    return (intensities + noise).round().astype(np.uint16)


def render_cells(seed=0):
    """Return the channels DAPI, GFP and spots. One spot is outside the nuclei."""
    nuclei = make_nuclei()
    gfp = np.full(SHAPE, 400.0)
    spots = make_disc(SHAPE, 2, (80, 110)).astype(bool)
    for nucleus, (y, x), ratio, count in zip(nuclei, CENTERS, GFP_RATIOS, SPOT_COUNTS, strict=True):
        gfp[nucleus] = 400 * ratio
        for y_offset, x_offset in [(-6, 0), (5, -5), (5, 5)][:count]:
            spots |= make_disc(SHAPE, 2, (y + y_offset, x + x_offset)).astype(bool)
    return add_noise(np.array([100 + 500 * nuclei.any(0), gfp, 100 + 700 * spots]), seed)


def write_cells():
    cells = render_cells()
    metadata = PIXEL_SIZES | {"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP", "Cy5"]}}
    tifffile.imwrite("images/cells.ome.tif", cells, photometric="minisblack", metadata=metadata)
    return cells


def run_page(name):
    """Run the page's Python code and then its command, and return the Python namespace."""
    namespace = run_examples(ROOT / "docs" / name)
    (command,) = list_commands(ROOT / "docs" / name)
    assert run_command(*command, "--threads", 1) == 0
    return namespace


def assert_rows_equal(rows, table):
    for name, column in table.items():
        if column.dtype == bool:
            assert [row[name] for row in rows] == list(map(str, column))
        else:
            actual = [float(row[name] or "nan") for row in rows]
            np.testing.assert_allclose(actual, column, rtol=1e-12, err_msg=name)


def assert_batch_equals(objects):
    assert_rows_equal(read_table("results/objects.csv"), objects.table)
    for name, children in objects.children.items():
        assert_rows_equal(read_table(f"results/objects-{name}.csv"), children.table)
    summary = {name: column for name, column in objects.summary.items() if name != "t"}
    summary["objects"] = summary.pop("object_count")
    assert_rows_equal(read_summary(Path("results")), summary)


def compute_means(labels, image):
    return regionprops_table(labels, image.astype(float), ["intensity_mean"])["intensity_mean"]


def get_row_indices(objects):
    """Return the table row of the nucleus at each of CENTERS."""
    return objects.labels[*np.transpose(CENTERS)] - 1


def test_nuclear_ratio():
    gfp = write_cells()[1]
    nuclei = run_page("nuclear-ratio.md")["nuclei"]
    ratios = nuclei.table["ring_ratio_GFP"]
    assert len(nuclei) == 4
    assert ratios[get_row_indices(nuclei)] == pytest.approx(GFP_RATIOS, rel=0.1)
    rings = expand_labels(nuclei.labels, 4) * (nuclei.labels == 0)
    expected = compute_means(nuclei.labels, gfp) / compute_means(rings, gfp)
    assert ratios == pytest.approx(expected, rel=1e-3)
    assert_batch_equals(nuclei)


def test_spots_in_nuclei():
    write_cells()
    namespace = run_page("count-spots.md")
    nuclei = namespace["nuclei"]
    assert nuclei.table["spots_count"][get_row_indices(nuclei)].tolist() == SPOT_COUNTS
    assert namespace["spot_counts"].tolist() == nuclei.table["spots_count"].tolist()
    parents = nuclei.children["spots"].table["parent_object"]
    assert np.bincount(parents).tolist() == [1, *nuclei.table["spots_count"]]
    assert_batch_equals(nuclei)


def test_movie_in_seconds():
    movie = bleaching_movie().image[:3]
    metadata = {"axes": "TYX", "PhysicalSizeX": 0.65, "PhysicalSizeY": 0.65}
    metadata |= {"TimeIncrement": 2, "TimeIncrementUnit": "min"}
    tifffile.imwrite("images/movie.ome.tif", movie, photometric="minisblack", metadata=metadata)
    nuclei = run_page("count-nuclei.md")["nuclei"]
    assert nuclei.summary["time_s"].tolist() == [0, 120, 240]
    assert nuclei.summary["object_count"].tolist() == [36] * 3
    expected = [means.mean() for means in map(compute_means, nuclei.labels, movie)]
    assert nuclei.summary["mean_intensity"] == pytest.approx(expected)
    assert_batch_equals(nuclei)


def test_stained_slide():
    is_stained = np.zeros(SHAPE, bool)
    is_stained[48:, 80:] = True
    densities = np.dstack([0.1 * make_nuclei().any(0), np.zeros(SHAPE), 0.08 * is_stained])
    slide = (add_noise(900 * hed2rgb(densities) + 40) // 4).astype(np.uint8)
    PIL.Image.fromarray(slide).save("images/slide.png")
    nuclei = run_page("stain.md")["nuclei"]
    assert len(nuclei) == 4
    assert nuclei.summary["dab_area_fraction"] == pytest.approx([is_stained.mean()], rel=0.03)
    expected = compute_means(nuclei.labels, rgb2hed(slide)[..., 0])
    assert nuclei.table["mean_intensity_hematoxylin"] == pytest.approx(expected, rel=1e-5)
    assert_batch_equals(nuclei)


def test_nuclear_volumes():
    radius = 6
    z, y, x = np.indices((20, 48, 96)) * np.reshape([1, 0.5, 0.5], (3, 1, 1, 1))
    distances = [np.hypot(np.hypot(z - 10, y - 12), x - center) for center in (9, 20, 38)]
    volume = add_noise(100 + 500 * (np.min(distances, 0) <= radius))
    metadata = PIXEL_SIZES | {"axes": "ZYX", "PhysicalSizeZ": 1}
    tifffile.imwrite("images/embryo.ome.tif", volume, metadata=metadata)
    nuclei = run_page("nuclear-volumes.md")["nuclei"]
    assert nuclei.table["volume_um3"] == pytest.approx([4 / 3 * np.pi * radius**3] * 3, rel=0.06)
    assert_batch_equals(nuclei)


def test_plate():
    wells = ["A/1", "B/12"]
    root = zarr.open_group("plate.ome.zarr", mode="w")
    root.attrs["ome"] = {"version": "0.5", "plate": {"wells": [{"path": well} for well in wells]}}
    axes = [{"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"]
    scale = {"type": "scale", "scale": [1, 0.5, 0.5]}
    multiscale = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": [scale]}]}
    for seed, well in enumerate(wells):
        field = root.create_group(f"{well}/0")
        field.attrs["ome"] = {"version": "0.5", "multiscales": [multiscale]}
        field.create_array("0", data=render_cells(seed))
    nuclei = run_page("plate.md")["nuclei"]
    rows = read_table("results/objects.csv")
    assert [list(row.values())[:5] for row in rows] == [
        ["plate.ome.zarr", position, well, "0", number]
        for position, well in (("1", "A1"), ("2", "B12"))
        for number in "1234"
    ]
    assert_rows_equal(rows[:4], nuclei.table)
    assert read_table("repeat/objects.csv") == rows
