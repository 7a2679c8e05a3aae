"""The flat-field command: estimates one flat field from image files, and saves it."""

from pathlib import Path
from typing import Any

import numpy as np

from napari_gmm._batch.discovery import InputScanner
from napari_gmm._batch.options import BatchOptions
from napari_gmm._batch.redaction import make_printable
from napari_gmm._cli.commands import expand_wildcards, parse_options
from napari_gmm._cli.execution_options import ExecutionOptions
from napari_gmm._errors import InputError
from napari_gmm._flat_field import estimate_flat_and_dark_field, estimate_flat_field
from napari_gmm._utils.axis_codes import FRAME_AXES, remove_axes
from napari_gmm.io import Image, read, save_array
from napari_gmm.io._destination import get_output_format


def write_flat_field(
    inputs: list[Path], output_path: Path, axes: str | None, flags: dict[str, Any]
) -> int:
    options = parse_options(BatchOptions, flags)
    execution_options = parse_options(ExecutionOptions, flags)
    output_path = output_path.expanduser()
    get_output_format(output_path)  # raises for an unknown suffix, before the images are read
    mask = options.mask and read(options.mask)
    dark_field = read(path) if isinstance(path := options.dark_field, Path) else path
    auxiliary_images = [image for image in (mask, dark_field) if isinstance(image, Image)]
    images = _find_images(inputs, output_path, auxiliary_images, options)
    images = [image.with_axes(axes) for image in images]
    keywords: dict[str, Any] = {"mask": mask, "threads": execution_options.threads}
    offsets: float | np.ndarray = 0.0
    if dark_field is None:
        flat_field, offsets = estimate_flat_and_dark_field(images, **keywords)
    else:
        flat_field = estimate_flat_field(images, dark_field=dark_field, **keywords)
    save_array(
        flat_field,
        output_path,
        remove_axes(images[0].axes, FRAME_AXES),
        output="flat_field",
        calibration=images[0].calibration,
        overwrite=options.overwrite,
        inputs=[*images, *auxiliary_images],
    )
    if not execution_options.quiet:
        print(
            f"Wrote {make_printable(output_path)} from {len(images)} image(s). The illumination "
            f"ranges from {flat_field.min():.2f} to {flat_field.max():.2f}."
        )
        if np.any(offsets):
            values = ", ".join(f"{offset:.4g}" for offset in np.ravel(offsets))
            print(f"The camera offset is about {values}. Subtract it with --dark-field.")
    return 0


def _find_images(
    inputs: list[Path], output_path: Path, auxiliary_images: list[Image], options: BatchOptions
) -> list[Image]:
    scanner = InputScanner(output_path, [image.path for image in auxiliary_images], options)
    for path in expand_wildcards(inputs):
        scanner.scan_path(path, lambda: None)
    if scanner.read_errors:
        raise InputError(next(iter(scanner.read_errors.values())))
    images = [source.image for source in scanner.sources if source.image.output != "flat_field"]
    if not images:
        raise InputError(
            f"There is no TIFF or other readable image in {', '.join(map(str, inputs))}. Check the "
            "path, or add --recursive to search subdirectories."
        )
    return images
