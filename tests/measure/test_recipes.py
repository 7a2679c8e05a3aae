"""Whole jobs from one settings file, on phantoms whose answers are known."""

import dask.array as da
import numpy as np
import pytest
import tifffile
from skimage import color, draw

import napari_gmm as gmm
from napari_gmm._execution import block_grid

SHAPE = (128, 160)
CENTERS = [(y, x) for y in (30, 64, 98) for x in (26, 62, 98, 134)]
SPOT_COUNTS = [index % 4 for index in range(len(CENTERS))]


def draw_discs(centers, radius):
    mask = np.zeros(SHAPE, bool)
    for center in centers:
        mask[draw.disk(center, radius, shape=SHAPE)] = True
    return mask


def make_cells():
    """Return (C, Y, X): nuclei, a reporter with a nuclear to cytoplasmic ratio of 2, and spots."""
    nuclei = draw_discs(CENTERS, 10)
    offsets = [(-5, 0), (3, -4), (3, 4)]
    spot_centers = [
        np.add(center, offset)
        for center, count in zip(CENTERS, SPOT_COUNTS, strict=True)
        for offset in offsets[:count]
    ]
    spots = draw_discs([*spot_centers, (8, 80)], 2)
    image = np.stack([100 + 900 * nuclei, 300 + 300 * nuclei, 100 + 900 * spots])
    return np.random.default_rng(0).normal(image, 5).astype(np.uint16)


def make_slide():
    """Return an RGB slide of hematoxylin nuclei on glass, and the mask of its DAB region."""
    is_dab = np.zeros(SHAPE, bool)
    is_dab[10:80, 44:116] = True
    densities = np.dstack([0.1 * draw_discs(CENTERS, 10), np.zeros(SHAPE), 0.05 * is_dab])
    rgb = np.random.default_rng(0).normal(240 * color.hed2rgb(densities), 2)
    return rgb.clip(0, 255).astype(np.uint8), is_dab


def run_recipe(image, settings, directory):
    gmm.save_settings(settings, directory / "recipe.json")
    return gmm.segment(image, gmm.load_settings(directory / "recipe.json")).objects()


def test_ring_ratio_and_spot_count_use_channel_names_of_file(tmp_path):
    metadata = {"axes": "CYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    metadata["Channel"] = {"Name": ["DAPI", "GFP", "FISH"]}
    tifffile.imwrite(tmp_path / "a.ome.tif", make_cells(), metadata=metadata)
    spots = gmm.ChildSegmentation(name="spots", settings=gmm.ThresholdSettings(channel=2))
    settings = gmm.ThresholdSettings(channel=0, objects={"ring_width": 2, "children": [spots]})
    nuclei = run_recipe(gmm.read(tmp_path / "a.ome.tif"), settings, tmp_path)
    assert nuclei.table["ring_ratio_GFP"] == pytest.approx([2] * len(CENTERS), rel=0.03)
    assert nuclei.table["spots_count"].tolist() == SPOT_COUNTS
    spot_table = nuclei.children["spots"].table
    assert np.bincount(spot_table["parent_object"]).tolist() == [1, *SPOT_COUNTS]
    assert nuclei.summary["spots_count"].tolist() == [1 + sum(SPOT_COUNTS)]
    assert nuclei.summary["spots_area_um2"].tolist() == [spot_table["area_um2"].sum()]


def test_summary_has_seconds_and_empty_frames(tmp_path):
    movie = np.stack([100 * draw_discs(CENTERS[:count], 10) for count in (3, 0, 5)])
    settings = gmm.ThresholdSettings(axes="TYX", frame_interval=2.5)
    objects = run_recipe(movie, settings, tmp_path)
    assert objects.table["time_s"].tolist() == [0] * 3 + [5] * 5
    assert objects.summary["time_s"].tolist() == [0, 2.5, 5]
    assert objects.summary["object_count"].tolist() == [3, 0, 5]
    assert objects.summary["mean_intensity"] == pytest.approx([100, np.nan, 100], nan_ok=True)
    assert objects.summary["object_area_fraction"] == pytest.approx((movie > 0).mean((1, 2)))


def test_times_of_file_are_converted_to_seconds(tmp_path):
    movie = np.stack([draw_discs(CENTERS[:1], 10)] * 2).astype(np.uint8)
    metadata = {"axes": "TYX", "TimeIncrement": 2, "TimeIncrementUnit": "min"}
    tifffile.imwrite(tmp_path / "a.ome.tif", movie, metadata=metadata)
    result = gmm.threshold(gmm.read(tmp_path / "a.ome.tif"))
    assert result.objects().table["time_s"].tolist() == [0, 120]
    assert result.class_table()["time_s"].tolist() == [0, 0, 120, 120]
    assert result.objects(frame_times=[1, 7]).table["time_s"].tolist() == [1, 7]
    with pytest.raises(gmm.InputError, match="Give 2 numbers"):
        result.objects(frame_times=[1])


def test_xarray_coordinates_give_channel_names_and_times():
    xarray = pytest.importorskip("xarray")
    coordinates = {"time": np.array([0, 500], "m8[ms]"), "channel": ["DAPI", "GFP"]}
    image = xarray.DataArray(np.ones((2, 2, 3, 4)), coordinates, ("time", "channel", "y", "x"))
    table = gmm.measure_objects(np.ones((2, 3, 4), bool), image).table
    assert table["time_s"].tolist() == [0, 0.5]
    assert table["sum_intensity_GFP"].tolist() == [12, 12]


@pytest.mark.parametrize("background", ["dark", "bright"])
@pytest.mark.parametrize("settings_class", [gmm.ThresholdSettings, gmm.LocalGmmSettings])
def test_slide_gives_nucleus_count_and_stained_area(settings_class, background, tmp_path):
    slide, is_dab = make_slide()
    dab = gmm.ChildSegmentation(name="dab", settings=settings_class(stain="dab"))
    settings = settings_class(
        axes="YXS", stain="hematoxylin", background=background, objects={"children": [dab]}
    )
    nuclei = run_recipe(slide, settings, tmp_path)
    assert len(nuclei) == len(CENTERS)
    assert nuclei.summary["dab_area"] == pytest.approx([is_dab.sum()], rel=0.03)
    densities = color.rgb2hed(slide)[nuclei.labels == 2].mean(0)
    for name, density in zip(("hematoxylin", "eosin", "dab"), densities, strict=True):
        assert nuclei.table[f"mean_intensity_{name}"][1] == pytest.approx(density)


def test_tiled_stain_matches_segmentation_of_rgb2hed(monkeypatch):
    slide, _ = make_slide()
    expected = gmm.threshold(color.rgb2hed(slide)[..., 0].astype(np.float32)).labels
    monkeypatch.setattr(block_grid, "MAX_BLOCK_VALUES", 2**14)
    planes = da.from_array(np.moveaxis(slide, -1, 0), 50)
    actual = gmm.threshold(planes, axes="CYX", stain="hematoxylin").labels
    assert np.array_equal(actual.compute(), expected)


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (float, {}, "Divide the image"),
        (int, {}, "value of white"),
        (np.uint8, {"channel": 0}, "red, green and blue"),
        (np.uint8, {"flat_field": np.ones(SHAPE)}, "flat_field"),
    ],
)
def test_invalid_stain_input_raises_input_error(dtype, options, message):
    with pytest.raises(gmm.InputError, match=message):
        gmm.threshold(make_slide()[0].astype(dtype), axes="YXS", stain="dab", **options)


@pytest.mark.parametrize(
    ("children", "message"),
    [
        ([{"name": "../a", "settings": {"method": "threshold"}}], "start with a letter"),
        ([{"name": "a", "settings": {"channel": 1}}], "should have method"),
        ([{"name": name, "settings": {"method": "threshold"}} for name in "aA"], "different name"),
        ([{"name": "a", "settings": {"method": "threshold", "channel": 5}}], "child 'a'.*channel"),
    ],
)
def test_invalid_children_raise_input_error(children, message):
    result = gmm.prepare(make_cells(), gmm.ThresholdSettings(axes="CYX", channel=0))
    with pytest.raises(gmm.InputError, match=message):
        result.objects(children=children)
