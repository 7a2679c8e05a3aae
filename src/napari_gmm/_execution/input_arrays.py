"""The image and its auxiliary inputs (mask, scribbles, flat and dark field), read as tiles."""

from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from functools import cached_property, partial, reduce
from math import prod
from typing import Any

import numpy as np

from napari_gmm._core.inference.apply import compute_apply_halo
from napari_gmm._core.sampling.frame_sample import compute_sample_halo
from napari_gmm._core.threshold.edge_pixels import compute_edge_halo
from napari_gmm._core.tile import Box, FrameGeometry, Index, Tile
from napari_gmm._errors import InputError
from napari_gmm._execution.block_grid import BlockGrid
from napari_gmm._execution.region_reader import RegionReader
from napari_gmm._execution.thread_safe_cache import ThreadSafeCache
from napari_gmm._inputs import validation
from napari_gmm._inputs.axes import get_xarray_axis_codes, resolve_axes
from napari_gmm._inputs.channels import ChannelSelection, select_channels
from napari_gmm._inputs.metadata import align_auxiliary, get_image_spacing, get_opaque_pixels
from napari_gmm._inputs.stains import check_stain_dtype
from napari_gmm._settings import Settings, Stain
from napari_gmm._utils.auxiliary_roles import CAMERA_FIELD_ROLES
from napari_gmm._utils.axis_codes import CHANNEL_AXES, find_axis_indices

_MAX_FLAT_FIELD_SAMPLES = 256  # per axis, to estimate the mean of the flat field
# These affect neither the pixels that are read nor the sample.
_FIT_SETTINGS = {
    *("thresholds", "sensitivity", "boundary_offset", "object_diameter", "targets"),
    *("bias", "shading", "window", "rims", "blur", "smoothing"),
}


class InputArrays:
    """The validated inputs of a run: their axes, block grid and one reader per array."""

    def __init__(
        self,
        image: Any,
        settings: Settings,
        mask: Any,
        scribbles: Any,
        flat_field: Any,
        dark_field: Any = None,
    ) -> None:
        is_from_file = hasattr(image, "with_axes")
        if is_from_file:
            image = image.with_axes(settings.axes)
            settings = settings.model_copy(update={"axes": image.axes})
        array = validation.check_image(image.data if is_from_file else image)
        if settings.stain is not None:
            _check_no_camera_fields(settings.stain, flat_field, dark_field)
            settings = _resolve_stain_settings(settings, settings.stain, array.dtype)
        self.source = image
        # As given, so that a save can refuse to replace their files.
        self.auxiliary_inputs = (mask, scribbles, flat_field, dark_field)
        named_axes = get_xarray_axis_codes(image)
        if settings.spacing is None:
            axis_codes = resolve_axes(array.shape, named_axes, settings).axis_codes
            settings = settings.model_copy(
                update=get_image_spacing(image, axis_codes, settings.unit)
            )
        axes = resolve_axes(array.shape, named_axes, settings)
        self.axes = axes
        spacing = settings.spacing and axes.spacing_values
        self.settings = settings.model_copy(update={"axes": axes.axis_codes, "spacing": spacing})
        validation.check_frame_count(axes)
        self.channel_selection = select_channels(axes, settings)
        self.grid = BlockGrid(
            axes,
            max(validation.get_class_count(settings), 2 * self.channel_selection.channel_count),
        )
        self.unmasked_geometry = FrameGeometry.from_shape(axes.space_shape, axes.relative_spacing)
        is_tiled = self.grid.tiles_per_frame > 1
        self.halo = compute_max_halo(self.unmasked_geometry, settings) if is_tiled else (0, 0, 0)
        self._is_time_coupled = settings.time in ("shared", "smooth")
        self._geometries: ThreadSafeCache[FrameGeometry] = ThreadSafeCache()
        self.image = self._create_reader("image", array, has_channel_axes=True)
        self.opaque: RegionReader | None = None
        self.mask: RegionReader | None = None
        self.scribbles: RegionReader | None = None
        if (opaque := get_opaque_pixels(image, axes)) is not None:
            self.opaque = self._create_reader("image's alpha", opaque)
        if mask is not None:
            mask = validation.check_mask(align_auxiliary(mask, "mask", image, axes), axes)
            self.mask = self._create_reader("mask", mask)
        if scribbles is not None:
            scribbles = align_auxiliary(scribbles, "scribbles", image, axes)
            scribbles = validation.check_scribbles(scribbles, axes, settings)
            if scribbles is not None:
                self.scribbles = self._create_reader("scribbles", scribbles)
        self.flat_field = self._create_field_reader("flat_field", flat_field, image)
        self.dark_field = self._create_field_reader("dark_field", dark_field, image)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the original inputs. Workers use the readers, which pickle without file data."""
        return self.__dict__ | {"source": None, "auxiliary_inputs": ()}

    def with_settings(self, settings: Settings) -> InputArrays:
        """Return the inputs under `settings`. Readers are reused if only _FIT_SETTINGS differ."""
        settings = settings.model_copy(update={"axes": settings.axes or self.axes.axis_codes})
        fit_values = {name: value for name, value in self.settings if name in _FIT_SETTINGS}
        if settings.model_copy(update=fit_values) == self.settings and (
            self.grid.tiles_per_frame == 1
            or compute_max_halo(self.unmasked_geometry, settings) == self.halo
        ):
            inputs = copy(self)
            inputs.settings = settings
            inputs.source = self.source
            inputs.auxiliary_inputs = self.auxiliary_inputs
            return inputs
        mask, scribbles = (reader and reader.array for reader in (self.mask, self.scribbles))
        inputs = InputArrays(self.source, settings, mask, scribbles, *self.auxiliary_inputs[2:])
        inputs.auxiliary_inputs = self.auxiliary_inputs
        return inputs

    def _create_reader(self, name: str, array: Any, has_channel_axes: bool = False) -> RegionReader:
        spans = partial(
            _compute_block_spans,
            self.grid,
            self.halo,
            self.channel_selection if has_channel_axes else None,
        )
        if not has_channel_axes:
            return RegionReader(name, array, self.axes.label_shape, self.grid.chunks, spans)
        block_slices = self.channel_selection.expand_slices(self.grid[0].slices)
        block_shape = tuple(axis_slice.stop - axis_slice.start for axis_slice in block_slices)
        return RegionReader(name, array, self.axes.shape, block_shape, spans)

    def _create_field_reader(self, role: str, field: Any, image: Any) -> RegionReader | None:
        if field is None:
            return None
        name = role.replace("_", " ")
        field = align_auxiliary(field, role, image, self.axes)
        field = validation.check_camera_field(field, name, self.axes)
        is_per_channel = not validation.is_broadcastable_to_labels(field, self.axes)
        return self._create_reader(name, field, is_per_channel)

    def create_block_reader(self, name: str, array: Any) -> RegionReader:
        """Return a reader of an array that broadcasts to the labels, for blocks without halos."""
        spans = partial(_compute_block_spans, self.grid, (0, 0, 0), None)
        return RegionReader(name, array, self.axes.label_shape, self.grid.chunks, spans)

    def create_channel_reader(self, selection: ChannelSelection) -> RegionReader:
        """Return a reader of the image, for blocks without halos and one index of C at a time."""
        first_channel = replace(selection, channels=range(1))

        def compute_spans() -> list[list[slice]]:
            spans = _compute_block_spans(self.grid, (0, 0, 0), first_channel)
            if (axis := self.axes.axis_codes.find("C")) >= 0:
                spans[axis] = [slice(channel, channel + 1) for channel in selection.channels]
            return spans

        block_shape = tuple(span.stop for span in first_channel.expand_slices(self.grid[0].slices))
        return RegionReader("image", self.image.array, self.axes.shape, block_shape, compute_spans)

    def read_tile(self, frame: Index, core: Box, halo: Index, is_last_read: bool = False) -> Tile:
        """Read `core` with `halo`. `is_last_read` marks the final read of a block of the grid."""
        box = core.add_halo(tuple(map(max, halo, self.halo))) & self.grid.frame_box
        slices = self.axes.get_slices(frame, box)
        raw_pixels = self.image.read_region(
            self.channel_selection.expand_slices(slices), is_last_read
        )
        pixels = self.axes.to_frame(self.channel_selection.move_channels_first(raw_pixels))
        if self.dark_field is not None:
            dtype = np.result_type(pixels.dtype, np.float32)
            with np.errstate(over="ignore", invalid="ignore"):
                pixels = np.subtract(pixels, self.read_dark(frame, box, is_last_read), dtype=dtype)
        if self.flat_field is not None:
            gain = self.read_gain(frame, box, is_last_read)
            can_reuse_gain = gain.shape == pixels.shape and np.can_cast(pixels.dtype, gain.dtype)
            with np.errstate(over="ignore", invalid="ignore"):
                pixels = np.divide(pixels, gain, out=gain if can_reuse_gain else None)
        mask = self.read_included_pixels(slices, is_last_read)
        if (is_blank := self.channel_selection.find_blank_pixels(raw_pixels)) is not None:
            is_opaque = self.axes.to_frame(~is_blank)
            mask = is_opaque if mask is None else mask & is_opaque
        scribbles = None
        if self.scribbles is not None:
            scribbles = validation.cast_scribbles_to_uint8(
                self.axes.to_frame(self.scribbles.read_region(slices, is_last_read))
            )
        tile = Tile(pixels, box, core, mask, scribbles)
        return tile if halo == self.halo or core == box else tile.get_subtile(core, halo)

    def read_included_pixels(
        self, slices: tuple[slice, ...], is_last_read: bool = False
    ) -> np.ndarray | None:
        """Return the (Z, Y, X) pixels inside the mask and the file's alpha, or None for all."""
        masks = [] if self.mask is None else [self._read_mask(slices, is_last_read)]
        if self.opaque is not None:
            masks.append(self.axes.to_frame(self.opaque.read_region(slices, is_last_read)))
        return reduce(np.logical_and, masks) if masks else None

    def _read_channels(
        self, reader: RegionReader, slices: tuple[slice, ...], is_last_read: bool
    ) -> np.ndarray:
        if reader.shape != self.axes.shape:
            return self.axes.to_frame(reader.read_region(slices, is_last_read)[None])
        values = reader.read_region(self.channel_selection.expand_slices(slices), is_last_read)
        return self.axes.to_frame(self.channel_selection.move_channels_first(values))

    def _read_mask(self, slices: tuple[slice, ...], is_last_read: bool = False) -> np.ndarray:
        assert self.mask is not None
        mask = self.axes.to_frame(self.mask.read_region(slices, is_last_read))
        return mask if mask.dtype == bool else validation.binarize_mask(mask)

    def read_dark(self, frame: Index, box: Box, is_last_read: bool = False) -> np.ndarray:
        """Return the dark field, as (C, Z, Y, X) or (1, Z, Y, X)."""
        assert self.dark_field is not None
        return self._read_channels(self.dark_field, self.axes.get_slices(frame, box), is_last_read)

    def read_gain(self, frame: Index, box: Box, is_last_read: bool = False) -> np.ndarray:
        """Return the flat field divided by its mean, with NaN where it is not positive."""
        assert self.flat_field is not None
        flat_values = self._read_channels(
            self.flat_field, self.axes.get_slices(frame, box), is_last_read
        )
        gain = np.divide(
            flat_values, self._flat_field_mean, out=np.empty(flat_values.shape, np.float32)
        )
        gain[gain <= 0] = np.nan
        gain[np.isinf(gain)] = np.nan
        return gain

    @cached_property
    def _flat_field_mean(self) -> float:
        assert self.flat_field is not None
        slices = tuple(
            slice(None, None, -(-size // _MAX_FLAT_FIELD_SAMPLES))
            for size in self.flat_field.array.shape
        )
        sample = np.asarray(self.flat_field.array[slices], np.float64)
        sample = np.sort(sample[np.isfinite(sample) & (sample > 0)])
        if not sample.size:
            raise InputError(
                f"The flat field of shape {self.flat_field.array.shape} has no positive values. "
                "Pass an image of the illumination as flat_field."
            )
        return float(sample.mean())

    def get_time_series(self, frame: Index) -> list[Index]:
        """Return the frames whose indices differ from `frame` only along T."""
        if (time_axis := self.axes.time_axis) is None:
            return [frame]
        time_indices = range(self.axes.frame_shape[time_axis])
        return [(*frame[:time_axis], index, *frame[time_axis + 1 :]) for index in time_indices]

    def find_scribbled_frames(self, series: list[Index]) -> list[Index]:
        """Return the frames of `series` with scribbles, unless those are broadcast along T."""
        scribbles = self.scribbles
        time_axis = self.axes.time_axis
        if (
            scribbles is None
            or time_axis is None
            or scribbles.padded_shape[self.axes.frame_axes[time_axis]] == 1
        ):
            return []
        return [
            frame
            for frame in series
            if any(
                scribbles.read_region(block.slices).any()
                for block in self.grid.get_frame_blocks(frame)
            )
        ]

    def count_scribble_labels(self) -> int:
        """Return the number of distinct non-zero values in the scribbles."""
        if self.scribbles is None:
            return 0
        parts = (self.scribbles.read_region(block.slices) for block in self.grid)
        labels: set[int] = set()
        for values in [self.scribbles.array] if self.scribbles.is_in_memory else parts:
            labels.update(np.unique(values[values != 0]).tolist())
        return len(labels)

    def get_geometry(self, frame: Index) -> FrameGeometry:
        """Return the geometry of `frame`. That of jointly fitted frames bounds all their masks."""
        if self.mask is None:
            return self.unmasked_geometry
        mask_frame_shape = [self.mask.padded_shape[axis] for axis in self.axes.frame_axes]
        mask_frame = tuple(
            index if size > 1 else 0 for index, size in zip(frame, mask_frame_shape, strict=True)
        )
        time_axis = self.axes.time_axis
        if self._is_time_coupled and time_axis is not None and mask_frame_shape[time_axis] > 1:
            first_frame = (*mask_frame[:time_axis], 0, *mask_frame[time_axis + 1 :])
            return self._geometries.get_or_compute(
                first_frame, lambda: self._compute_mask_geometry(self.get_time_series(first_frame))
            )
        return self._geometries.get_or_compute(
            mask_frame, lambda: self._compute_mask_geometry([mask_frame])
        )

    def _compute_mask_geometry(self, frames: Iterable[Index]) -> FrameGeometry:
        """Return the geometry whose region is the bounding box of the masks of `frames`."""
        projections = [np.zeros(size, bool) for size in self.axes.space_shape]
        max_pixel_count = 0
        for frame in frames:
            pixel_count = 0
            for block in self.grid.get_frame_blocks(frame):
                mask = self._read_mask(block.slices)
                pixel_count += int(np.count_nonzero(mask))
                rows = np.asarray(mask.any(2))
                z_slice, y_slice, x_slice = block.box.get_slices(self.grid.frame_box)
                projections[0][z_slice] |= rows.any(1)
                projections[1][y_slice] |= rows.any(0)
                projections[2][x_slice] |= mask.any((0, 1))
            max_pixel_count = max(max_pixel_count, pixel_count)
        unmasked = self.unmasked_geometry
        if not max_pixel_count:
            return unmasked
        indices = [np.flatnonzero(projection) for projection in projections]
        start = tuple(int(axis_indices[0]) for axis_indices in indices)
        stop = tuple(int(axis_indices[-1]) + 1 for axis_indices in indices)
        return FrameGeometry(unmasked.shape, unmasked.spacing, Box(start, stop), max_pixel_count)

    @property
    def fit_settings(self) -> Settings:
        """The settings to fit with, whose `object_diameter` is in pixels of the finest axis.

        A flat field replaces the estimated one unless `bias` is set.
        """
        changes: dict[str, Any] = {}
        if self.flat_field is not None and getattr(self.settings, "bias", False) is None:
            changes["bias"] = False
        if diameter := getattr(self.settings, "object_diameter", None):
            sizes = self.axes.space_shape[::-1]
            steps = zip((self.settings.spacing or ())[::-1], sizes, strict=False)
            pixel_size = min((step for step, size in steps if size > 1), default=1)
            changes["object_diameter"] = diameter / pixel_size
        return self.settings.model_copy(update=changes) if changes else self.settings

    @property
    def frame_bytes(self) -> int:
        values_per_pixel = len(self.channel_selection.channels) * len(
            self.channel_selection.samples
        )
        return prod(self.axes.space_shape) * values_per_pixel * self.image.array.dtype.itemsize

    def record_checksums(self, threads: int) -> None:
        """Hash the arrays that are read as views. The mask and the scribbles are copies."""
        for reader in filter(None, (self.image, self.flat_field, self.dark_field)):
            reader.record_checksums(threads)

    def check_unchanged(self, frame: Index, box: Box, threads: int) -> None:
        """Raise InputError if the in-memory pixels of `box` differ from their checksums.

        Tiles are views, so call this after computing from one, not before.
        """
        slices = self.axes.get_slices(frame, box)
        for reader in filter(None, (self.image, self.flat_field, self.dark_field)):
            reader.check_unchanged(
                self.channel_selection.expand_slices(slices)
                if reader.shape == self.axes.shape
                else slices,
                threads,
            )

    def clear_caches(self) -> None:
        """Release the chunks that are still cached for blocks that were not requested."""
        readers = (self.opaque, self.mask, self.scribbles, self.flat_field, self.dark_field)
        for reader in filter(None, (self.image, *readers)):
            reader.clear_cache()


def _check_no_camera_fields(stain: Stain, *fields: Any) -> None:
    for role, field in zip(CAMERA_FIELD_ROLES, fields, strict=True):
        if field is not None:
            raise InputError(
                f"{role} cannot be combined with stain={stain!r}. Correct the image first, so "
                f"that black is 0 and white is 1, or omit {role}."
            )


def _resolve_stain_settings(settings: Settings, stain: Stain, dtype: np.dtype) -> Settings:
    """Return settings under which glass, whose optical density is the lowest, is background."""
    check_stain_dtype(dtype, stain)
    if settings.background == "bright":
        return settings.model_copy(update={"background": "dark"})
    return settings


def compute_max_halo(geometry: FrameGeometry, settings: Settings) -> Index:
    """Return the (Z, Y, X) halo that is sufficient for sampling and for every output."""
    halos = [compute_sample_halo(geometry, settings), compute_apply_halo(geometry, settings)]
    if settings.method == "threshold":
        halos.append(compute_edge_halo(geometry, settings))
    return tuple(map(max, *halos))


def _compute_block_spans(
    grid: BlockGrid, halo: Index, channel_selection: ChannelSelection | None
) -> list[list[slice]]:
    """Return, for each axis, the slices that the blocks of `grid` read with their halos."""
    halo_by_axis = dict(zip(grid.axes.space_axes[::-1], halo[::-1], strict=False))
    spans = []
    for axis, (size, block_size) in enumerate(zip(grid.axes.label_shape, grid.chunks, strict=True)):
        axis_halo = halo_by_axis.get(axis, 0)
        spans.append(
            [
                slice(max(start - axis_halo, 0), min(start + block_size + axis_halo, size))
                for start in range(0, size, block_size)
            ]
        )
    if channel_selection is not None:
        image_slices = channel_selection.expand_slices(grid[0].slices)
        for axis in find_axis_indices(grid.axes.axis_codes, CHANNEL_AXES):
            spans.insert(axis, [image_slices[axis]])
    return spans
