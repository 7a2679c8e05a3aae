"""Decides from the rows of summary.csv which frames and images need inspection."""

from collections.abc import Sequence

from napari_gmm._batch.provenance import Row


def get_doubt_sort_key(row: Row) -> tuple[bool, float]:
    """Return a key that sorts flagged frames first, and then by ascending quality."""
    return not row["note"], row["quality"]


def find_most_doubtful_row(rows: Sequence[Row]) -> Row:
    """Return the row that represents an image: the image is doubtful if this frame is."""
    return min(rows, key=get_doubt_sort_key)
