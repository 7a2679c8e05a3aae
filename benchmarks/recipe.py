"""The short script that benchmarks/speed.py compares with: blur + Otsu, and an object table.

python benchmarks/recipe.py INPUT_DIRECTORY OUTPUT_DIRECTORY
"""

import csv
import sys
from pathlib import Path

import numpy as np
from scipy import ndimage as ndi
from skimage.filters import threshold_otsu
lazy import tifffile
lazy from skimage.measure import label, regionprops_table


def run_otsu(image: np.ndarray) -> np.ndarray:
    return image > threshold_otsu(image)


def run_blur_and_otsu(image: np.ndarray) -> np.ndarray:
    return run_otsu(ndi.gaussian_filter(image, 1, output=np.float32))


def measure_objects(image: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    mask = run_blur_and_otsu(image)
    properties = ("label", "area", "centroid", "intensity_mean")
    return mask, regionprops_table(label(mask), image, properties)


def process_directory(input_directory: Path, output_directory: Path) -> None:
    output_directory.mkdir(exist_ok=True)
    for path in sorted(input_directory.glob("*.tif")):
        mask, table = measure_objects(tifffile.imread(path))
        tifffile.imwrite(output_directory / path.name, mask.view(np.uint8), compression="zlib")
        with (output_directory / f"{path.stem}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([table, *zip(*table.values(), strict=True)])


if __name__ == "__main__":
    process_directory(*map(Path, sys.argv[1:]))
