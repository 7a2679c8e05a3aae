"""Renders the contact sheet: a self-contained HTML page of bounded size.

It has the failed images, the doubtful images and a sample of the others.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

lazy import jinja2

from napari_gmm._batch.doubtful_frames import get_doubt_sort_key
from napari_gmm._batch.report_items import ReportItem
lazy from napari_gmm._rendering.palette import CLASS_COLORS

MAX_SAMPLE_COUNT = 24  # of the images that are not doubtful
# With two lists, the page stays under 10 MB.
MAX_DOUBTFUL_BYTES = 5_000_000
MAX_SAMPLE_BYTES = 2_500_000
MAX_LIST_BYTES = 1_000_000  # for the entries of one section that have no thumbnails
_THRESHOLD_COLUMN = re.compile(r"threshold_\d+")

type ImageContext = dict[str, Any]


@dataclass(frozen=True)
class _Section:
    """`image_count` includes the images that have no entry in `entries`, which are HTML."""

    title: str
    image_count: int
    entries: list[str]


def select_sample[Item](items: Sequence[Item]) -> list[Item]:
    """Return up to `MAX_SAMPLE_COUNT` evenly spaced `items`, starting with the first."""
    sample_count = min(len(items), MAX_SAMPLE_COUNT)
    return [items[index * len(items) // sample_count] for index in range(sample_count)]


def render_contact_sheet(items: list[ReportItem]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,  # file names may contain markup
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_number"] = _format_number
    entry_template = environment.get_template("contact_sheet_entry.html")

    def render_entry(image: ImageContext, show_thumbnails: bool) -> str:
        return entry_template.render(image=image, show_thumbnails=show_thumbnails)

    settings = {item.settings_file_name: item.record.settings for item in items if item.record}
    sections = _build_sections(list(map(_build_image_context, items)), render_entry)
    template = environment.get_template("contact_sheet.html")
    return template.render(sections=sections, settings=settings)


def _build_sections(
    images: list[ImageContext], render_entry: Callable[[ImageContext, bool], str]
) -> list[_Section]:
    def render_entries(
        images: list[ImageContext], show_thumbnails: bool, max_bytes: int
    ) -> list[str]:
        entries = (render_entry(image, show_thumbnails) for image in images)
        return list(_take_within_size(entries, max_bytes))

    failed = [image for image in images if "row" not in image]
    segmented = [image for image in images if "row" in image]
    segmented.sort(key=lambda image: get_doubt_sort_key(image["row"]))
    doubtful = [image for image in segmented if image["note"]]
    fine = [image for image in segmented if not image["note"]]
    doubtful_entries = render_entries(doubtful, True, MAX_DOUBTFUL_BYTES)
    doubtful_entries += render_entries(doubtful[len(doubtful_entries) :], False, MAX_LIST_BYTES)
    sample = select_sample([image for image in fine if image["is_rendered"]])
    sections = [
        _Section("Failed", len(failed), render_entries(failed, False, MAX_LIST_BYTES)),
        _Section("Doubtful", len(doubtful), doubtful_entries),
        _Section("Fine", len(fine), render_entries(sample, True, MAX_SAMPLE_BYTES)),
    ]
    return [section for section in sections if section.image_count]


def _take_within_size(entries: Iterable[str], max_bytes: int) -> Iterator[str]:
    """Yield the leading `entries` whose total size in UTF-8 is at most `max_bytes`."""
    byte_count = 0
    for entry in entries:
        byte_count += len(entry.encode())
        if byte_count > max_bytes:
            return
        yield entry


def _build_image_context(item: ReportItem) -> ImageContext:
    """Return the template variables of one image. A failed image has no "row"."""
    if item.record is None:
        return item.identity | {"note": item.failure}
    rows = item.record.rows
    thumbnails = item.record.card
    row = rows[thumbnails["frame"]]
    labels = [label for label in range(len(CLASS_COLORS)) if f"size_{label}" in row]
    return {
        **item.identity,
        **thumbnails,
        "is_rendered": thumbnails.get("is_rendered", True),
        "note": row["note"],
        "notice": item.record.notice,
        "row": row,
        "frame_count": len(rows),
        "flagged_frame_count": sum(bool(frame_row["note"]) for frame_row in rows),
        "thresholds": [value for name, value in row.items() if _THRESHOLD_COLUMN.fullmatch(name)],
        "classes": [(label, CLASS_COLORS[label], row[f"size_{label}"]) for label in labels],
        "unit": row["size_unit"].replace("um", "µm").replace("2", "²").replace("3", "³"),
    }


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
