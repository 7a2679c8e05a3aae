"""Units and precision of the tables, and measurement of edited labels."""

import csv

import dask.array as da
import numpy as np
import pytest
import tifffile

import napari_gmm as gmm


def make_image():
    """Return an image with two bright squares, of 100 and 400 pixels."""
    image = np.random.default_rng(0).integers(38, 43, (60, 64)).astype(np.uint16)
    image[5:15, 5:15] += 150
    image[30:50, 30:50] += 150
    return image


MASK = make_image() > 100


@pytest.fixture
def micrometer_image(tmp_path):
    metadata = {"axes": "YX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    tifffile.imwrite(tmp_path / "a.ome.tif", make_image(), metadata=metadata)
    return gmm.read(tmp_path / "a.ome.tif")


@pytest.mark.parametrize("settings_unit", [None, "um", "mm"])
def test_unit_converts_file_spacing(micrometer_image, settings_unit):
    result = gmm.threshold(micrometer_image, unit=settings_unit)
    class_table = result.class_table(unit="nm")
    assert class_table["area_nm2"] == pytest.approx(class_table["pixels"] * 500**2)
    table = result.objects(labels=MASK, unit="nm", min_size=101 * 500**2).table
    assert table["area_nm2"] == pytest.approx([400 * 500**2])
    assert table["centroid_x_nm"] == pytest.approx([39.5 * 500])
    assert result.objects(labels=MASK, unit="pixel").table["area"].tolist() == [100, 400]


def test_unit_names_explicit_spacing_unless_settings_have_unit(micrometer_image):
    for image in (make_image(), micrometer_image):
        table = gmm.threshold(image, spacing=(3, 3)).objects(labels=MASK, unit="nm").table
        assert table["area_nm2"].tolist() == [900, 3600]
        result = gmm.threshold(image, spacing=(3, 3), unit="um")
        assert result.objects(labels=MASK).table["area_um2"].tolist() == [900, 3600]
        assert result.objects(labels=MASK, unit="nm").table["area_nm2"].tolist() == [9e8, 36e8]


@pytest.mark.parametrize("measure", [gmm.Result.class_table, gmm.Result.objects])
def test_inconvertible_unit_raises_input_error(micrometer_image, measure):
    with pytest.raises(gmm.InputError, match="cannot be converted to unit='s'"):
        measure(gmm.threshold(micrometer_image), unit="s")
    with pytest.raises(gmm.InputError, match="needs a pixel size"):
        measure(gmm.threshold(make_image()), unit="um")


def test_uncalibrated_image_is_measured_in_pixels_despite_settings_unit():
    result = gmm.threshold(make_image(), unit="um")
    assert "area" in result.class_table()
    with pytest.raises(gmm.InputError, match="min_size=5 is in"):
        result.objects(min_size=5)


def test_stored_object_settings_are_defaults_in_settings_unit(micrometer_image):
    result = gmm.threshold(micrometer_image, unit="um", objects={"min_size": 50})
    for unit in (None, "nm", "mm", "pixel"):
        assert result.objects(labels=MASK, unit=unit).table["pixels"].tolist() == [400]
    assert len(result.objects(labels=MASK, min_size=0)) == 2
    assert len(result.objects(labels=MASK, split=True)) == 1


@pytest.mark.parametrize(
    ("options", "spacing", "unit"),
    [
        ({"unit": "nm"}, 0.5, "micrometer"),
        ({"unit": "nm", "spacing": 200}, 200, "nanometer"),
        ({"spacing": 2}, 2, "micrometer"),
    ],
)
def test_saved_calibration_uses_settings_unit(tmp_path, micrometer_image, options, spacing, unit):
    (path,) = gmm.threshold(micrometer_image, **options).save(tmp_path / "labels.ome.tif")
    assert (gmm.read(path).spacing, gmm.read(path).calibration.unit) == ((spacing, spacing), unit)


def test_saved_array_has_explicit_spacing_and_unit(tmp_path):
    (path,) = gmm.threshold(make_image(), spacing=2, unit="mm").save(tmp_path / "labels.zarr")
    assert (gmm.read(path).spacing, gmm.read(path).calibration.unit) == ((2, 2), "millimeter")


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.uint64])
@pytest.mark.parametrize("as_array", [np.asarray, da.from_array])
def test_mean_intensity_is_exact_at_large_offset(tmp_path, dtype, as_array):
    image = make_image().astype(dtype) + 10**9
    table = gmm.local_gmm(as_array(image), bias=False).objects(labels=MASK).table
    expected = [image[5:15, 5:15].mean(), image[30:50, 30:50].mean()]
    assert table["mean_intensity"] == pytest.approx(expected, abs=1e-5)
    assert table["mean_corrected"] == pytest.approx(expected, abs=1e-5)
    gmm.write_csv(tmp_path / "a.csv", table)
    rows = csv.DictReader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines())
    assert [float(row["mean_intensity"]) for row in rows] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("as_array", [np.asarray, da.from_array])
def test_tables_reflect_in_place_label_edits(as_array):
    result = gmm.threshold(as_array(make_image()))
    result.class_table()
    result.labels[:] = 0
    result.labels[:2, :5] = 1
    result.labels[9, :3] = 7
    table = result.class_table()
    assert dict(zip(table["label"], table["pixels"], strict=True)) == {0: 3827, 1: 10, 7: 3}
    assert result.objects().table["pixels"].tolist() == [10]
    assert result.objects(label=7).table["pixels"].tolist() == [3]


def test_objects_accepts_labels_read_from_file(tmp_path, micrometer_image):
    result = gmm.threshold(micrometer_image)
    (path,) = result.save(tmp_path / "labels.nii")
    np.testing.assert_array_equal(
        result.objects(labels=gmm.read(path)).labels, result.objects().labels
    )


def test_features_row_index_equals_label():
    objects = gmm.threshold(make_image()).objects(labels=MASK)
    assert objects.features["index"].tolist() == [0, 1, 2]
    assert objects.features["pixels"].tolist() == [0, 100, 400]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_csv_escapes_formulas_for_any_delimiter(tmp_path, delimiter):
    names = ["a;=1+1.tif", "a\t@b", "a; +1", 'a;"=1"', "a\n=1", "a\r-1", "a,=1", "\uff1d1", "a;b"]
    gmm.write_csv(tmp_path / "a.csv", {"name": names, "n": range(len(names)), "a;=b": names})
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file, delimiter=delimiter))
    assert not [cell for row in rows for cell in row if cell.strip()[:1] in tuple("=+-@\uff1d")]
    assert delimiter != "," or rows[-1] == ["a;b", "8", "a;b"]
