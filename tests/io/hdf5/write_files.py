"""Writes the HDF5 files of the tests, which are then compressed with `gzip -9n`.

It needs h5py, which has no build for Python 3.15 yet.
"""

import json
from pathlib import Path

import h5py
import numpy as np

DIRECTORY = Path(__file__).parent
PIXELS = np.arange(3 * 2 * 5 * 6 * 7, dtype=np.uint16).reshape(3, 2, 5, 6, 7)  # TCZYX


def set_text_attributes(node, **attributes):
    """Imaris stores each attribute as an array of characters."""
    for name, value in attributes.items():
        node.attrs[name] = np.frombuffer(str(value).encode(), "S1")


with h5py.File(DIRECTORY / "datasets.h5", "w") as file:
    file["fiji/channel0"] = PIXELS[0, 0].astype(">u2")
    file["fiji/channel0"].attrs["element_size_um"] = np.float32([2, 0.3, 0.4])
    dataset = file.create_dataset("ilastik", data=PIXELS[:, 0, 0], compression="gzip", shuffle=True)
    dataset.attrs["axistags"] = json.dumps({"axes": [{"key": key} for key in "tyx"]})
    file["labeled"] = PIXELS[0, :, 0]
    for dimension, label in zip(file["labeled"].dims, "cyx", strict=True):
        dimension.label = label
    file["plain"] = PIXELS[0, 0]
    file["dangling"] = h5py.SoftLink("/missing")
    file["text"] = "not an image"
    file["vector"] = np.arange(4)

with h5py.File(DIRECTORY / "external.h5", "w") as file:
    file["link"] = h5py.ExternalLink("datasets.h5", "/plain")

with h5py.File(DIRECTORY / "movie.ims", "w") as file:
    for level, pixels in enumerate((PIXELS, PIXELS[..., ::2, :6:2])):
        for frame, channel in np.ndindex(3, 2):
            group = file.create_group(
                f"DataSet/ResolutionLevel {level}/TimePoint {frame}/Channel {channel}"
            )
            depth, height, width = pixels.shape[2:]
            set_text_attributes(group, ImageSizeZ=depth, ImageSizeY=height, ImageSizeX=width)
            padded = np.pad(pixels[frame, channel], [(0, 8 - size) for size in pixels.shape[2:]])
            group.create_dataset("Data", data=padded, chunks=(4, 8, 8), compression="gzip")
    info = file.create_group("DataSetInfo")
    extents = {"ExtMin0": 10, "ExtMax0": 13.5, "ExtMin1": 0, "ExtMax1": 1.5, "ExtMin2": -5}
    set_text_attributes(info.create_group("Image"), **extents, ExtMax2=5, Unit="um")
    set_text_attributes(info.create_group("Channel 0"), Name="DAPI")
    set_text_attributes(info.create_group("Channel 1"), Name="(name not specified)")
    set_text_attributes(
        info.create_group("TimeInfo"),
        TimePoint1="2020-01-01 23:59:59.000",
        TimePoint2="2020-01-02 00:00:00.500",
        TimePoint3="2020-01-02 00:00:09.000",
    )
