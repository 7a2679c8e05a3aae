"""Synthetic TIFF files in the layouts of microscopes, slide scanners and ImageJ."""

import json
import struct

import numpy as np
import pytest
import tifffile
from file_helpers import OME_PIXEL_SIZES, read_summary, run_command
from phantoms import is_close_to_truth, make_block, render_block

import napari_gmm as gmm

OME_TEMPLATE = (
    '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"{}>{}</OME>'
)
POSITION_STACKS = np.stack([render_block((3, 40, 48), shift) for shift in (0, 4)])


def build_ome_xml(file_names, first_ifds, ifd_stride=1, attributes=""):
    images = ""
    for position, (name, first_ifd) in enumerate(zip(file_names, first_ifds, strict=True)):
        data = "".join(
            f'<TiffData FirstT="{frame}" IFD="{first_ifd + frame * ifd_stride}" PlaneCount="1">'
            f'<UUID FileName="{name}">urn:uuid:{name}</UUID></TiffData>'
            for frame in range(3)
        )
        images += (
            f'<Image ID="Image:{position}"><Pixels DimensionOrder="XYCZT" Type="uint16" SizeX="48" '
            f'SizeY="40" SizeZ="1" SizeC="1" SizeT="3" PhysicalSizeX="0.0">{data}</Pixels></Image>'
        )
    return OME_TEMPLATE.format(attributes, images)


def write_micro_manager(path, planes, ome, resolution=20000):
    """Write a Micro-Manager stack. `planes` are (position, frame) pairs in acquisition order."""
    settings = {"MicroManagerVersion": "2.0", "Frames": 3, "Positions": 2, "Interval_ms": 250}
    summary_bytes = json.dumps(settings).encode().ljust(200)
    data = bytearray(40) + summary_bytes

    def append_bytes(content):
        data.extend(content + bytes(len(content) % 2))
        return len(data) - len(content) - len(content) % 2

    def append_text_tag(tag, text):
        return tag, 2, len(text) + 1, append_bytes(text.encode() + b"\0")

    imagej = "ImageJ=1.51\nframes=3\nhyperstack=true\nunit=um\n"
    descriptions = [append_text_tag(270, text) for text in (ome, imagej) if text]
    resolution_offset = append_bytes(struct.pack("<II", resolution, 1))
    index_map = b""
    link_offset = 4
    for index, (position, frame) in enumerate(planes):
        pixels = POSITION_STACKS[position, frame].astype("<u2").tobytes()
        tags = [(256, 4, 1, 48), (257, 4, 1, 40), (258, 3, 1, 16), (259, 3, 1, 1), (262, 3, 1, 1)]
        tags += [] if index else descriptions
        tags += [(273, 4, 1, append_bytes(pixels)), (277, 3, 1, 1), (278, 3, 1, 40)]
        tags += [(279, 4, 1, len(pixels)), (282, 5, 1, resolution_offset)]
        tags += [(283, 5, 1, resolution_offset)]
        tags += [(296, 3, 1, 3), append_text_tag(51123, json.dumps({"FrameIndex": frame}))]
        entries = b"".join(struct.pack("<HHII", *tag) for tag in tags)
        offset = append_bytes(struct.pack("<H", len(tags)) + entries + bytes(4))
        struct.pack_into("<I", data, link_offset, offset)
        link_offset = len(data) - 4
        index_map += struct.pack("<5I", 0, 0, frame, position, offset)
    map_offset = append_bytes(struct.pack("<II", 3453623, len(planes) + 1) + index_map + bytes(20))
    data[:4] = b"II*\0"
    header = (54773648, map_offset, 483765892, 0, 99384722, 0, 2355492, len(summary_bytes))
    struct.pack_into("<8I", data, 8, *header)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    return path


def write_ome_file_set(directory, metadata_name):
    names = [f"a_MMStack_Pos{position}.ome.tif" for position in range(2)]
    full_xml = build_ome_xml(names, [0, 0])
    binary_only_xml = OME_TEMPLATE.format(
        "", f'<BinaryOnly MetadataFile="{metadata_name}" UUID="urn:uuid:m"/>'
    )
    for position, name in enumerate(names):
        planes = [(position, frame) for frame in range(3)]
        write_micro_manager(
            directory / name, planes, full_xml if name == metadata_name else binary_only_xml
        )
    if metadata_name not in names:
        (directory / metadata_name).write_text(full_xml)
    return [directory / name for name in names]


@pytest.mark.parametrize("has_ome", [True, False])
@pytest.mark.parametrize(
    ("resolution", "spacing"), [(20000, (0.5, 0.5)), (1, None), (2**32 - 1, None)]
)
def test_micro_manager_resolution_is_per_centimeter(tmp_path, has_ome, resolution, spacing):
    ome = build_ome_xml(["a.ome.tif"], [0]) if has_ome else None
    path = write_micro_manager(tmp_path / "a.ome.tif", [(0, 0), (0, 1), (0, 2)], ome, resolution)
    image = gmm.read(path)
    assert (image.axes, image.spacing) == ("TYX", spacing)
    assert image.calibration.unit == (spacing and "micrometer")


@pytest.mark.parametrize(
    "metadata_name", ["a_MMStack_Pos0.ome.tif", "a_MMStack_Pos1.ome.tif", "a.companion.ome"]
)
def test_binary_only_set_gives_each_position_once(tmp_path, metadata_name):
    for path in write_ome_file_set(tmp_path / "in", metadata_name):
        np.testing.assert_array_equal([image.data for image in gmm.read_all(path)], POSITION_STACKS)
    assert run_command("threshold", tmp_path / "in", "-o", tmp_path / "out") == 0
    first_path, second_path = sorted((tmp_path / "out").glob("*_labels.ome.tif"))
    assert is_close_to_truth(gmm.read(first_path).data, make_block((3, 40, 48), 0))
    assert is_close_to_truth(gmm.read(second_path).data, make_block((3, 40, 48), 4))
    assert len(read_summary(tmp_path / "out")) == 6


def test_renamed_set_files_give_only_contained_positions(tmp_path):
    paths = write_ome_file_set(tmp_path, "a_MMStack_Pos0.ome.tif")
    renamed = [path.rename(tmp_path / f"{index}.tif") for index, path in enumerate(paths)]
    np.testing.assert_array_equal([gmm.read(path).data for path in renamed], POSITION_STACKS)


@pytest.mark.parametrize("is_name_reused", [False, True])
def test_renamed_file_is_ordered_by_index_map(tmp_path, is_name_reused):
    planes = [(position, frame) for frame in range(3) for position in range(2)]
    ome = build_ome_xml(["a_MMStack.ome.tif"] * 2, [0, 1], 2)
    if is_name_reused:
        write_micro_manager(tmp_path / "a_MMStack.ome.tif", planes[::-1], ome)
    images = gmm.read_all(write_micro_manager(tmp_path / "renamed.tif", planes, ome))
    np.testing.assert_array_equal([image.data for image in images], POSITION_STACKS)
    assert [(image.axes, image.spacing) for image in images] == [("TYX", (0.5, 0.5))] * 2
    assert images[1].calibration.spacing["T"] == 250


def test_renamed_ome_tiff_uses_ome_metadata(tmp_path):
    ome = build_ome_xml(["old.ome.tif"] * 2, [0, 3])
    options = {"description": ome, "metadata": None, "photometric": "minisblack"}
    tifffile.imwrite(tmp_path / "a.tif", POSITION_STACKS, **options)
    np.testing.assert_array_equal(
        [image.data for image in gmm.read_all(tmp_path / "a.tif")], POSITION_STACKS
    )


def write_imagej(path, pixels, entries, **options):
    tifffile.imwrite(path, pixels, description=f"ImageJ=1.54f\n{entries}", metadata=None, **options)
    return path


@pytest.mark.parametrize(
    ("entries", "function"),
    [
        ("cf=0\nc0=-32768.0\nc1=1.0\n", lambda x: x - 32768),
        ("cf=0\nc0=0.5\nc1=-2.0E-2\n", lambda x: 0.5 - 0.02 * x),
        ("cf=0\nc0=-100\nc1=1\nzeroclip=true\n", lambda x: np.maximum(x - 100, 0)),
        ("cf=1\nc0=1\nc1=2\nc2=3\n", lambda x: 1 + 2 * x + 3 * x**2),
        ("cf=4\nc0=2\nc1=0.01\n", lambda x: 2 * np.exp(0.01 * x)),
        ("cf=21\n", lambda x: np.log10(255 / x)),
        ("cf=20\n", lambda x: x),
    ],
)
def test_imagej_value_calibration_is_applied(tmp_path, entries, function):
    image = gmm.read(write_imagej(tmp_path / "a.tif", render_block(), entries))
    np.testing.assert_allclose(image.data, function(render_block().astype(float)), rtol=1e-6)


def test_unsupported_imagej_function_is_rejected(tmp_path):
    with pytest.raises(gmm.InputError, match="cf=22"):
        gmm.read(write_imagej(tmp_path / "a.tif", render_block(), "cf=22\n"))


@pytest.mark.parametrize("dpi", [75, 96, 220, 350, 400, 1200])
def test_integer_dpi_gives_no_spacing(tmp_path, dpi):
    for resolution, unit in [(dpi, "inch"), (round(dpi / 2.54, 2), "centimeter")]:
        tifffile.imwrite(
            tmp_path / "a.tif",
            render_block(),
            resolution=(resolution, resolution),
            resolutionunit=unit,
        )
        assert gmm.read(tmp_path / "a.tif").spacing is None
    write_imagej(tmp_path / "b.tif", render_block(), "unit=inch\n", resolution=(dpi, dpi))
    assert gmm.read(tmp_path / "b.tif").spacing is None


@pytest.mark.parametrize("spacing", [0.65, 6.5, 30, 50, 100])
@pytest.mark.parametrize(("unit", "micrometers_per_unit"), [("inch", 25400), ("centimeter", 10000)])
def test_microscope_resolution_gives_spacing(tmp_path, spacing, unit, micrometers_per_unit):
    resolution = (micrometers_per_unit / spacing,) * 2
    tifffile.imwrite(tmp_path / "a.tif", render_block(), resolution=resolution, resolutionunit=unit)
    assert gmm.read(tmp_path / "a.tif").spacing == (spacing, spacing)


def test_ome_planes_give_time_step_z_spacing_and_origin(tmp_path):
    plane = {
        "DeltaT": [0, 10, 2010, 2020, 4000, 4010],
        "DeltaTUnit": ["ms"] * 6,
        "PositionX": [1.5] * 6,
        "PositionXUnit": ["mm"] * 6,
        "PositionY": [-20] * 6,
        "PositionZ": [7, 9] * 3,
    }
    metadata = OME_PIXEL_SIZES | {"axes": "TZYX", "Plane": plane}
    tifffile.imwrite(tmp_path / "a.ome.tif", render_block((3, 2, 40, 48)), metadata=metadata)
    calibration = gmm.read(tmp_path / "a.ome.tif").calibration
    assert calibration.spacing == {"T": 2000, "Z": 2, "Y": 0.5, "X": 0.25}
    assert calibration.origin == {"Z": 7, "Y": -20, "X": 1500}
    assert calibration.time_unit == "millisecond"


def test_uneven_timestamps_give_no_time_step(tmp_path):
    metadata = {"axes": "TYX", "Plane": {"DeltaT": [0, 1, 60]}}
    tifffile.imwrite(tmp_path / "a.ome.tif", POSITION_STACKS[0], metadata=metadata)
    image = gmm.read(tmp_path / "a.ome.tif")
    assert "T" not in image.calibration.spacing
    assert "unevenly" in image.notice


def write_lsm(path, stack, **options):
    """Write a Zeiss LSM file. `stack` has the axes (position, Z, Y, X)."""
    info = np.zeros((), tifffile.TIFF.CZ_LSMINFO)
    sizes = dict(zip("PZYX", stack.shape, strict=True)) | {"Channels": 1, "Time": 1}
    for name, size in sizes.items():
        info[f"Dimension{name}"] = size
    for code, size in zip("ZYX", (2e-6, 5e-7, 2.5e-7), strict=True):
        info[f"VoxelSize{code}"] = size
    info["MagicNumber"] = 67127628
    info["StructureSize"] = info.nbytes
    tags = [(34412, "B", info.nbytes, info.tobytes(), True)]
    with tifffile.TiffWriter(path) as file:
        for plane in stack.reshape(-1, *stack.shape[2:]):
            file.write(plane, metadata=None, extratags=tags, **options)
            file.write(plane[::4, ::4], metadata=None, subfiletype=1)
            tags = []


@pytest.mark.parametrize("compression", [None, "lzw"])
def test_lsm_has_positions_and_voxel_size(tmp_path, compression):
    write_lsm(tmp_path / "a.lsm", POSITION_STACKS, compression=compression)
    images = gmm.read_all(tmp_path / "a.lsm")
    assert [(image.axes, image.spacing) for image in images] == [("ZYX", (2, 0.5, 0.25))] * 2
    np.testing.assert_array_equal([image.data for image in images], POSITION_STACKS)
    assert run_command("threshold", tmp_path / "a.lsm", "-o", tmp_path / "out") == 0
    assert gmm.read(tmp_path / "out" / "a_pos1_labels.ome.tif").spacing == (2, 0.5, 0.25)


def test_stk_has_voxel_size(tmp_path):
    path = tmp_path / "a.stk"
    planes = [value for _ in range(3) for value in (2, 1, 2460000, 0, 2460000, 0)]
    tags = [(33628, "I", 8, (0,) * 8, True), (33629, "2I", 9, planes, True)]
    tifffile.imwrite(
        path, POSITION_STACKS[0], photometric="minisblack", truncate=True, extratags=tags
    )
    data = bytearray(path.read_bytes().replace(b'{"shape"', b" " * 8))
    with tifffile.TiffFile(path, is_stk=False) as file:
        uic1_tag = file.pages.first.tags[33628]
        uic2_tag = file.pages.first.tags[33629]
    # MetaMorph's tag count is the number of (ID, value) pairs in UIC1, and of planes in UIC2.
    struct.pack_into("<I", data, uic1_tag.offset + 4, 4)
    struct.pack_into("<I", data, uic2_tag.offset + 4, 3)
    end = len(data)
    struct.pack_into("<8I", data, uic1_tag.valueoffset, 3, 1, 4, end, 5, end + 8, 6, end + 16)
    path.write_bytes(data + struct.pack("<5I", 1, 4, 1, 2, 3) + b"um\0")
    image = gmm.read(path)
    assert (image.axes, image.spacing) == ("ZYX", (2, 0.5, 0.25))
    np.testing.assert_array_equal(image.data, POSITION_STACKS[0])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.svs", {"description": "Aperio Image Library v12\n48x40|AppMag = 20|MPP = 0.499"}),
        (
            "a.qptiff",
            {
                "software": "PerkinElmer-QPI",
                "resolution": (1e4 / 0.499,) * 2,
                "resolutionunit": "centimeter",
            },
        ),
    ],
)
def test_slide_spacing_comes_from_scanner_metadata(tmp_path, name, options):
    pixels = np.stack([render_block(dtype=np.uint8)] * 3, -1)
    with tifffile.TiffWriter(tmp_path / name) as file:
        file.write(pixels, tile=(16, 16), compression="zlib", metadata=None, **options)
        file.write(pixels[::8, ::8], metadata=None)
    image = gmm.read(tmp_path / name)
    assert (image.axes, image.spacing) == ("YXS", (0.499, 0.499))
    np.testing.assert_array_equal(image.data, pixels)


def test_ndpi_spacing_comes_from_resolution_tags(tmp_path):
    path = tmp_path / "a.ndpi"
    tags = [(271, "s", 0, "Hamamatsu", True), (65420, "I", 1, 1, True), (65421, "f", 1, 20, True)]
    options = {"resolution": (20000, 20000), "resolutionunit": "centimeter", "extratags": tags}
    tifffile.imwrite(path, render_block(), metadata=None, **options)
    # NDPI has 64-bit page offsets, and the high half of each tag's value after the IFD.
    data = path.read_bytes()
    (tag_count,) = struct.unpack_from("<H", data, 8)
    page_header = data[8 : 10 + 12 * tag_count] + bytes(8 + 4 * tag_count)
    path.write_bytes(data[:4] + struct.pack("<Q", len(data)) + data[12:] + page_header)
    image = gmm.read(path)
    assert image.spacing == (0.5, 0.5)
    np.testing.assert_array_equal(image.data, render_block())


@pytest.mark.parametrize("value", ["", "1,5", "NaN"])
def test_invalid_ome_plane_values_are_ignored(tmp_path, value):
    planes = {key: [value] * 3 for key in ("DeltaT", "PositionX")}
    metadata = OME_PIXEL_SIZES | {"axes": "TYX", "Plane": planes}
    tifffile.imwrite(tmp_path / "a.ome.tif", POSITION_STACKS[0], metadata=metadata)
    image = gmm.read(tmp_path / "a.ome.tif")
    assert image.calibration == gmm.Calibration(spacing={"Y": 0.5, "X": 0.25}, unit="um")
    assert not image.notice


def test_invalid_imagej_spacing_and_origin_are_ignored(tmp_path):
    entries = "images=3\nslices=3\nunit=um\nspacing=1,5\nxorigin=2,5\n"
    options = {"resolution": (4, 2), "photometric": "minisblack"}
    image = gmm.read(write_imagej(tmp_path / "a.tif", POSITION_STACKS[0], entries, **options))
    assert image.calibration == gmm.Calibration(spacing={"Y": 0.5, "X": 0.25}, unit="um")
