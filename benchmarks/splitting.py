"""Scores object splitting against instance labels: python benchmarks/splitting.py DIRECTORY ..."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from report import create_parser, report_table

import napari_gmm as gmm

MIN_OBJECT_PIXELS = 20
METHOD = """\
`python benchmarks/splitting.py DIRECTORY ...`, for directories of images with `*_truth.png`
instance labels; here [public sets](accuracy.md#data), on which the weights of `split` were fitted.
Objects are taken from the true foreground, so the scores exclude errors of segmentation. A match
has an intersection over union above 0.5, and objects under 20 pixels are left out."""


def count_matches(truth: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the numbers of true objects, detections, matches and true objects split in parts."""
    overlaps = np.zeros((truth.max() + 1, labels.max() + 1), int)
    np.add.at(overlaps, (truth, labels), 1)
    true_sizes = overlaps.sum(1)[1:, None]
    detected_sizes = overlaps.sum(0)[1:]
    is_counted = true_sizes[:, 0] >= MIN_OBJECT_PIXELS
    overlaps = overlaps[1:, 1:][is_counted]
    true_sizes = true_sizes[is_counted]
    matches = overlaps > 0.5 * (true_sizes + detected_sizes - overlaps)
    parts = (overlaps > 0.15 * true_sizes) & (overlaps > 0.5 * detected_sizes)
    return np.array([len(overlaps), len(detected_sizes), matches.sum(), (parts.sum(1) > 1).sum()])


def read_case(truth_path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the instance labels at `truth_path`, and their image in grayscale."""
    image_path = next(truth_path.parent.glob(truth_path.name.replace("_truth.png", ".*")))
    truth = np.asarray(Image.open(truth_path), np.int32)
    return truth, np.asarray(Image.open(image_path).convert("F"))


def score_image(truth: np.ndarray, image: np.ndarray | None, split: bool) -> np.ndarray:
    objects = gmm.measure_objects(truth > 0, image, split=split, min_size=MIN_OBJECT_PIXELS)
    return count_matches(truth, objects.labels.astype(np.int32))


def score_directory(directory: Path) -> Iterator[dict[str, object]]:
    cases = [read_case(path) for path in sorted(directory.glob("*_truth.png"))]
    for name, split, has_image in [
        ("none", False, False),
        ("shape", True, False),
        ("shape and intensity", True, True),
    ]:
        totals = sum(
            score_image(truth, image if has_image else None, split) for truth, image in cases
        )
        true_count, detected_count, match_count, oversplit_count = totals
        yield {
            "Set": directory.name,
            "Split by": name,
            "True objects": true_count,
            "Detected": detected_count,
            "Matched": match_count,
            "F1": f"{2 * match_count / (true_count + detected_count):.2f}",
            "Wrongly split": oversplit_count,
        }


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("directories", type=Path, nargs="+")
    options = parser.parse_args()
    rows = (row for directory in options.directories for row in score_directory(directory))
    report_table("Splitting objects", METHOD, rows, options.record)
