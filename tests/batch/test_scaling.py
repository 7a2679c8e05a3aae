"""The size of the contact sheet, and the work per position, do not grow with the batch."""

import re
from dataclasses import replace

import numpy as np
import tifffile
from file_helpers import read_summary, run_command, write_tiff
from phantoms import is_close_to_truth, make_block, render_block

import napari_gmm as gmm
from napari_gmm._batch import auxiliary_inputs, contact_sheet
from napari_gmm._batch.provenance import load_image_records
from napari_gmm._batch.report_items import ReportItem


def list_entries(html, title):
    section = re.search(rf'(?s)<section id="{title}">.*?</section>', html)[0]
    return re.findall(r"<h3>(.*)\n", section)


def test_contact_sheet_has_doubtful_images_and_sample(output_directory, monkeypatch):
    monkeypatch.setattr(contact_sheet, "MAX_SAMPLE_COUNT", 2)
    for index in range(6):
        write_tiff(f"in/{index}.tif")
    tifffile.imwrite("in/5.tif", np.full((40, 48), 9, np.uint8))
    assert run_command("threshold", "in", "-o", output_directory) == 0
    html = (output_directory / "contact_sheet.html").read_text("utf-8")
    assert list_entries(html, "Doubtful") == ["5.tif"]
    assert list_entries(html, "Fine") == ["0.tif", "3.tif"]
    assert "a sample of 2 of 5 images" in html
    assert html.count("<img") == 6
    records = load_image_records(output_directory)
    assert sorted(record.name for record in records if "outline" in record.card) == ["0", "3", "5"]


def test_contact_sheet_of_large_batch_is_under_10_megabytes(output_directory):
    run_command("threshold", write_tiff("a.tif"), "-o", output_directory)
    (record,) = load_image_records(output_directory)
    record.card["outline"] += "A" * 150_000  # the size of a thumbnail of color noise
    items = []
    for index in range(2000):
        identity = {"file": f"{index}{'&' * 200}.tif", "position": None}
        row = record.rows[0] | {"quality": 0.2 - index / 10_000, "note": "The result is doubtful."}
        doubtful = replace(record, rows=[row])
        items += [ReportItem(identity, other, "settings.json") for other in (record, doubtful)]
        items.append(ReportItem(identity, failure="核" * 300))
    html = contact_sheet.render_contact_sheet(items)
    assert len(html.encode()) < 10_000_000
    assert list_entries(html, "Doubtful")[0].startswith("1999&amp;")
    assert len(list_entries(html, "Doubtful")) > 500
    assert len(list_entries(html, "Fine")) > 10
    assert all(f"2000 {title}" in html for title in ("failed", "doubtful", "fine"))


def test_mask_file_in_directory_is_opened_once_for_all_positions(
    tmp_path, output_directory, monkeypatch
):
    (tmp_path / "masks").mkdir()
    masks = [np.indices((40, 48))[1] > 10 + 2 * index for index in range(4)]
    with (
        tifffile.TiffWriter("a.ome.tif") as image_file,
        tifffile.TiffWriter("masks/a.ome.tif") as mask_file,
    ):
        for mask in masks:
            image_file.write(render_block())
            mask_file.write(mask.astype(np.uint8))
    opened_paths = []
    open_sources = auxiliary_inputs.open_sources

    def record_path(path):
        opened_paths.append(path)
        return open_sources(path)

    monkeypatch.setattr(auxiliary_inputs, "open_sources", record_path)
    flags = ["-o", output_directory, "--mask", "masks", "--threads", 1]
    assert run_command("threshold", "a.ome.tif", *flags) == 0
    assert len(opened_paths) == 1
    for row, mask in zip(read_summary(output_directory), masks, strict=True):
        labels = gmm.read(output_directory / row["labels"]).data
        assert is_close_to_truth(labels, make_block() * mask)
