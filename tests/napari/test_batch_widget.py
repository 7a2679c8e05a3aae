"""The Batch widget."""

from threading import Event

import pytest
from file_helpers import read_summary, write_tiff
from phantoms import is_close_to_truth, make_block
from qtpy.QtGui import QDesktopServices
from viewer_driver import TIMEOUT_MS

import napari_gmm as gmm
from napari_gmm._batch.image_job import ImageJob
from napari_gmm._napari.widgets.batch_widget import BatchWidget


@pytest.fixture
def widget(qtbot, tmp_path):
    for index in range(6):
        write_tiff(tmp_path / "in" / f"{index}.tif", index)
    widget = BatchWidget()
    qtbot.addWidget(widget.native)
    widget.folder.value = tmp_path / "in"
    widget.output.value = tmp_path / "out"
    return widget


def wait_for_message(widget, qtbot):
    """Wait until the batch has stopped, and return its status message."""
    qtbot.waitUntil(lambda: not widget.runner.is_busy, timeout=TIMEOUT_MS)
    return widget.runner.message_label.value


def test_batch_run_segments_directory_with_loaded_settings(
    widget, qtbot, tmp_path, choose_file, monkeypatch
):
    settings = gmm.ThresholdSettings(background="bright")
    gmm.save_settings(settings, choose_file(tmp_path / "settings.json"))
    (tmp_path / "in" / "broken.tif").write_bytes(b"II*")
    widget.load.native.click()
    widget.outputs["objects"].native.click()
    widget.run.native.click()
    message = wait_for_message(widget, qtbot)
    assert "6 segmented, 1 failed" in message
    assert "broken.tif is damaged" in message
    assert is_close_to_truth(
        gmm.read(tmp_path / "out" / "5_labels.tif").data, 1 - make_block(shift=5)
    )
    assert (tmp_path / "out" / "5_objects.csv").exists()
    assert gmm.load_settings(tmp_path / "out" / "settings.json") == settings
    opened_urls = []
    monkeypatch.setattr(QDesktopServices, "openUrl", opened_urls.append)
    widget.sheet.native.click()
    assert opened_urls[0].fileName() == "contact_sheet.html"


def test_cancel_keeps_completed_outputs_and_next_run_resumes(widget, qtbot, tmp_path, monkeypatch):
    write_outputs = ImageJob.write_outputs
    last_job_started = Event()

    def block_last_job(job, threads, cancel, progress):
        if job.result_name == "5":
            last_job_started.set()
            cancel.wait(60)
        return write_outputs(job, threads, cancel, progress)

    with monkeypatch.context() as patch:
        patch.setattr(ImageJob, "write_outputs", block_last_job)
        widget.run.native.click()
        qtbot.waitUntil(
            lambda: last_job_started.is_set() and widget.runner.progress_bar.native.value() > 800,
            timeout=TIMEOUT_MS,
        )
        widget.runner.cancel_button.native.click()
        assert wait_for_message(widget, qtbot) == "Cancelled."
    assert len(read_summary(tmp_path / "out")) == 5
    widget.run.native.click()
    assert "1 segmented, 5 already done" in wait_for_message(widget, qtbot)


def test_empty_output_field_does_not_default_to_working_directory(widget):
    widget.output.line_edit.value = ""
    widget.run.native.click()
    assert not widget.runner.is_busy
    assert "a folder for the results" in widget.runner.message_label.value
