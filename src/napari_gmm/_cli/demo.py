"""`napari-gmm demo`: opens a sample in napari or, without a display, writes results to disk."""

from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from napari_gmm._api import segment
from napari_gmm._cli.display import get_display_error
from napari_gmm._core.inference.apply import get_class_labels
from napari_gmm._errors import InputError
from napari_gmm._rendering.histogram import draw_histogram
from napari_gmm._rendering.outline import draw_outlines, read_middle_plane
from napari_gmm._rendering.palette import BACKGROUND_COLOR, TEXT_COLOR, load_font
from napari_gmm._result import Result
from napari_gmm._utils.csv_file import write_csv
from napari_gmm.io import Calibration
from napari_gmm.io._staging import report_write_errors
from napari_gmm.samples import SAMPLES, Sample
lazy from napari_gmm._napari.demo import open_demo

DEFAULT_DIRECTORY_NAME = "napari-gmm-demo"

# The layout of overview.png, in pixels.
_PANEL_SIZE = 360
_PANEL_MARGIN = 12
_TITLE_HEIGHT = 40
_HISTOGRAM_HEIGHT = 270


def run_demo(output_directory: Path | None = None) -> None:
    """Open the viewer, unless `output_directory` is given or no window can open."""
    if output_directory is None:
        if (reason := get_display_error()) is None:
            open_demo()
            return
        print(f"napari cannot open a window: {reason}.")
        output_directory = _find_unused_directory()
    overview_path = output_directory / "overview.png"
    if overview_path.exists():
        raise InputError(f"{overview_path} already exists. Choose another --output.")
    print(
        f"Writing results to {output_directory}. The first run also compiles the kernels.",
        flush=True,
    )
    with report_write_errors(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
        columns = [
            _segment_sample(key, make_sample(), output_directory)
            for key, make_sample in SAMPLES.items()
        ]
        Image.fromarray(np.hstack(columns)).save(overview_path)
    print(f"Done. Open {overview_path.resolve()} to see the results.")


def _find_unused_directory() -> Path:
    names = (
        DEFAULT_DIRECTORY_NAME if index == 1 else f"{DEFAULT_DIRECTORY_NAME}-{index}"
        for index in count(1)
    )
    return next(path for path in map(Path, names) if not path.exists())


def _segment_sample(key: str, sample: Sample, output_directory: Path) -> np.ndarray:
    """Write a sample's labels and tables, and return its column of the overview."""
    result = segment(sample.image, sample.settings, mask=sample.mask)
    spacing = result.axes.spacing if sample.unit else {}
    if sample.frame_interval:
        spacing = spacing | {"T": sample.frame_interval}
    calibration = Calibration(spacing=spacing, unit=sample.unit, time_unit="s")
    result.save(output_directory / f"{key}_labels.ome.tif", calibration=calibration)
    write_csv(output_directory / f"{key}_classes.csv", result.class_table(unit=sample.unit))
    if sample.instances is not None:
        write_csv(
            output_directory / f"{key}_objects.csv",
            result.objects(unit=sample.unit, split=True).table,
        )
    title = f"{sample.name}: {sample.settings.method}"
    print(f"  {title}", flush=True)
    return _render_column(title, result)


def _render_column(title: str, result: Result) -> np.ndarray:
    """Return the middle frame's image, outlines and histogram, stacked vertically."""
    image, labels = read_middle_plane(result.image, result.labels, result.axes.axis_codes)
    frame_index = len(result.frames) // 2
    class_labels = get_class_labels(len(result.fit(frame_index).weights), result.settings).tolist()
    panels = (
        draw_outlines(image, np.zeros_like(labels), _PANEL_SIZE),
        draw_outlines(image, labels, _PANEL_SIZE),
        draw_histogram(
            result.histogram_of(frame_index), class_labels, (_PANEL_SIZE, _HISTOGRAM_HEIGHT)
        ),
    )
    cell_size = _PANEL_SIZE + _PANEL_MARGIN
    column = Image.new(
        "RGB", (cell_size, _TITLE_HEIGHT + 2 * cell_size + _HISTOGRAM_HEIGHT), BACKGROUND_COLOR
    )
    ImageDraw.Draw(column).text(
        (cell_size / 2, _TITLE_HEIGHT / 2), title, TEXT_COLOR, load_font(18), anchor="mm"
    )
    for row_index, panel in enumerate(map(Image.fromarray, panels)):
        left = (cell_size - panel.width) // 2
        top = _TITLE_HEIGHT + row_index * cell_size
        if row_index < 2:  # center the images vertically, but not the histogram
            top += (_PANEL_SIZE - panel.height) // 2
        column.paste(panel, (left, top))
    return np.asarray(column)
