"""Minimal writers of formats whose libraries only read, and a check of lazily read pixels."""

import pickle
import struct

import numpy as np

from napari_gmm.io._lazy_arrays import LazyArray


def assert_lazy_pixels_equal(image, expected):
    """Compare the whole array and seeded random regions, after a round trip through pickle."""
    assert isinstance(image.data, LazyArray)
    data = pickle.loads(pickle.dumps(image.data))
    np.testing.assert_array_equal(np.asarray(data), expected)
    rng = np.random.default_rng(0)
    for _ in range(5):
        starts = rng.integers(expected.shape)
        region = tuple(map(slice, starts, rng.integers(starts, expected.shape) + 1))
        np.testing.assert_array_equal(data[region], expected[region])


def write_czi(path, subblocks, metadata="", timestamps=()):
    """`subblocks` holds pairs of start indices by dimension and a uint16 (Y, X) or BGR array."""
    content = bytearray(32 + 512)

    def append_segment(name, payload):
        offset = len(content)
        content.extend(struct.pack("<16sqq", name, len(payload), len(payload)) + payload)
        return offset

    entries = []
    for starts, pixels in subblocks:
        sizes = {"Y": pixels.shape[0], "X": pixels.shape[1]}
        starts = {"X": 0, "Y": 0} | starts
        pixel_type = 1 if pixels.ndim == 2 else 4
        entry = struct.pack("<2siqii6xi", b"DV", pixel_type, len(content), 0, 0, len(starts))
        for name, start in starts.items():
            size = sizes.get(name, 1)
            entry += struct.pack("<4siifi", name.encode(), start, size, 0, size)
        entries.append(entry)
        header = struct.pack("<iiq", 0, 0, pixels.nbytes) + entry.ljust(240, b"\0")
        append_segment(b"ZISRAWSUBBLOCK", header + pixels.astype("<u2").tobytes())
    directory = struct.pack("<i124x", len(entries)) + b"".join(entries)
    directory_offset = append_segment(b"ZISRAWDIRECTORY", directory)
    xml = f"<ImageDocument><Metadata>{metadata}</Metadata></ImageDocument>".encode()
    xml_offset = append_segment(b"ZISRAWMETADATA", struct.pack("<ii248x", len(xml), 0) + xml)
    attachments = []
    if count := len(timestamps):
        times = struct.pack(f"<ii{count}d", 8 + 8 * count, count, *timestamps)
        entry = struct.pack("<2s10xqi16x8s80s", b"A1", len(content), 0, b"CZTIMS", b"TimeStamps")
        attachments.append(entry)
        header = struct.pack("<i12x", len(times)) + entry.ljust(240, b"\0")
        append_segment(b"ZISRAWATTACH", header + times)
    directory = struct.pack("<i252x", len(attachments)) + b"".join(attachments)
    attachment_offset = append_segment(b"ZISRAWATTDIR", directory)
    content[:112] = struct.pack("<16sqq", b"ZISRAWFILE", 512, 512) + struct.pack(
        "<ii40xiqqiq", 1, 0, 0, directory_offset, xml_offset, 0, attachment_offset
    )
    path.write_bytes(content)
    return path


def write_lif(path, pixels, axes, steps, dyes=(), timestamps=()):
    """`pixels` is uint8. `steps` is in meters or seconds; `timestamps` has one time per plane."""
    dimension_ids = {"X": 1, "Y": 2, "Z": 3, "T": 4, "λ": 5, "M": 10}
    strides = dict(zip(axes, pixels.strides, strict=True))
    dimensions = "".join(
        f'<DimensionDescription DimID="{dimension_ids[code]}" NumberOfElements="{size}" Origin="0" '
        f'Length="{steps.get(code, 0) * (size - 1)}" Unit="{"s" if code == "T" else "m"}" '
        f'BitInc="0" BytesInc="{strides[code]}"/>'
        for code, size in zip(axes, pixels.shape, strict=True)
        if code != "C"
    )
    channels = "".join(
        '<ChannelDescription DataType="0" ChannelTag="0" Resolution="8" NameOfMeasuredQuantity="" '
        'Min="0" Max="255" Unit="" LUTName="Gray" IsLUTInverted="0" BitInc="0" '
        f'BytesInc="{index * strides.get("C", 0)}"><ChannelProperty><Key>DyeName</Key>'
        f"<Value>{dye}</Value></ChannelProperty></ChannelDescription>"
        for index, dye in enumerate(dyes or [""])
    )
    ticks = " ".join(f"{131_000_000_000_000_000 + round(time * 1e7):x}" for time in timestamps)
    xml = (
        '<LMSDataContainerHeader Version="2"><Element Name="project"><Children>'
        f'<Element Name="Scan"><Data><Image><ImageDescription><Channels>{channels}</Channels>'
        f"<Dimensions>{dimensions}</Dimensions></ImageDescription>"
        f"<TimeStampList>{ticks}</TimeStampList></Image></Data>"
        f'<Memory Size="{pixels.size}" MemoryBlockID="B"/></Element>'
        "</Children></Element></LMSDataContainerHeader>"
    )
    path.write_bytes(
        struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml))
        + xml.encode("utf-16-le")
        + struct.pack("<IIBQBI", 0x70, 16, 0x2A, pixels.size, 0x2A, 1)
        + "B".encode("utf-16-le")
        + pixels.tobytes()
    )
    return path
