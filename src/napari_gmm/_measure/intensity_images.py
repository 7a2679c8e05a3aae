"""The images that are measured in each object, and the names of their columns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from napari_gmm._errors import InputError
from napari_gmm._execution.block_grid import Block
from napari_gmm._execution.block_processor import Arrays
from napari_gmm._execution.input_arrays import InputArrays
from napari_gmm._execution.outputs import get_layout
from napari_gmm._execution.region_reader import RegionReader
from napari_gmm._inputs.channels import select_all_channels
from napari_gmm._inputs.metadata import align_auxiliary, get_channel_names
from napari_gmm._inputs.stains import compute_stain_densities
from napari_gmm._inputs.validation import check_label_shape
from napari_gmm._settings import Stain


class IntensityImages:
    """Reads, one at a time, every image whose intensities go into the table.

    Attributes
    ----------
    outputs : list of str
        The outputs of the run that `iter_images` needs.
    intensity_indices, corrected_indices : dict of str to int
        The position in `iter_images` of each image, by the suffix of its columns: "_" and its
        name, or "" for the segmented quantity.
    image_count : int
        The length of `iter_images`.
    has_channel_columns : bool
        Whether the channels of the image have columns under their names or indices.
    """

    def __init__(
        self,
        inputs: InputArrays,
        outputs: Sequence[str],
        extra_images: Any,
        channel_names: Sequence[str] | None,
    ) -> None:
        self.outputs = list(outputs)
        self._inputs = inputs
        self._extra_readers = _create_extra_readers(inputs, extra_images)
        selection = inputs.channel_selection
        self._all_channels = select_all_channels(inputs.axes)
        suffixes = _list_channel_suffixes(inputs, channel_names) if outputs else []
        self.has_channel_columns = any(suffixes)

        segmented_suffixes = [""]
        if outputs and selection.channel_count > 1:
            first_index = selection.channels.start * len(selection.samples)
            segmented_suffixes = suffixes[first_index : first_index + selection.channel_count]
        names = segmented_suffixes.copy() if outputs else []
        self.corrected_indices = {}
        if "corrected64" in outputs:
            self.corrected_indices = {suffix: len(names) + i for i, suffix in enumerate(names)}
        indices = {suffix: index for index, suffix in enumerate(names)}
        self.image_count = len(names) * len(outputs)

        self._channel_reader = None
        other_suffixes = []
        if len(suffixes) == selection.channel_count:  # the run reads every channel already
            indices |= {suffix: index for index, suffix in enumerate(suffixes)}
        elif outputs:
            self._channel_reader = inputs.create_channel_reader(self._all_channels)
            other_suffixes += suffixes
        if selection.stain is not None:
            other_suffixes += [f"_{stain}" for stain in get_args(Stain)]
        other_suffixes += [f"_{name}" for name in self._extra_readers]
        for index, suffix in enumerate(other_suffixes, self.image_count):
            indices[suffix] = index
        self.image_count += len(other_suffixes)
        self.intensity_indices = indices

    def get_output_channels(self, arrays: Arrays, name: str) -> np.ndarray:
        """Return the output `name` of a block as (C, Z, Y, X)."""
        axis = get_layout(name, self._inputs, self._inputs.settings).extra_dim
        channels = arrays[name][None] if axis is None else np.moveaxis(arrays[name], axis, 0)
        return self._inputs.axes.to_frame(channels)

    def iter_images(self, block: Block, arrays: Arrays) -> Iterator[np.ndarray]:
        """Yield each (Z, Y, X) image of a block, so that memory does not grow with their count."""
        for name in self.outputs:
            yield from self.get_output_channels(arrays, name)
        if self._channel_reader is not None:
            yield from self._iter_channels(self._channel_reader, block)
        for reader in self._extra_readers.values():
            yield self._inputs.axes.to_frame(reader.read_region(block.slices, is_last_read=True))

    def _iter_channels(self, reader: RegionReader, block: Block) -> Iterator[np.ndarray]:
        """Yield every channel of the image and then, for a slide, the density of each stain."""
        selection = self._inputs.channel_selection
        rgb: list[np.ndarray] = []
        for channel in self._all_channels.channels:
            single = replace(self._all_channels, channels=range(channel, channel + 1))
            pixels = reader.read_region(single.expand_slices(block.slices), is_last_read=True)
            samples = self._inputs.axes.to_frame(single.move_channels_first(pixels))
            yield from samples
            if selection.stain is not None and channel in selection.channels:
                rgb.extend(samples)
        if rgb:
            yield from compute_stain_densities(rgb, get_args(Stain))


def _list_channel_suffixes(inputs: InputArrays, names: Sequence[str] | None) -> list[str]:
    """Return the column suffix of each channel and RGB sample; "" for one unnamed channel."""
    selection = select_all_channels(inputs.axes)
    channel_count = selection.channel_count
    if names is None:
        names = get_channel_names(inputs.source, inputs.axes)
        if len(selection.samples) > 1:
            names = [f"{name}_{sample}" for name in names for sample in selection.samples]
        if len(set(names)) != channel_count or channel_count == len(selection.samples) > 1:
            names = list(map(str, range(channel_count))) if channel_count > 1 else []
    elif (
        isinstance(names, str)
        or not all(isinstance(name, str) and name for name in names)
        or not len(set(names)) == len(names) == channel_count
    ):
        raise InputError(
            f"channel_names is {names!r}, but the image has {channel_count} channel(s). Give a "
            "list with a different, non-empty name for each."
        )
    return [f"_{name}" for name in names] or [""]


def _create_extra_readers(inputs: InputArrays, images: Any) -> dict[str, RegionReader]:
    if images is None:
        return {}
    if not isinstance(images, Mapping) or not all(isinstance(key, str) and key for key in images):
        raise InputError(
            "intensity_images should map non-empty names to arrays, as in {'gfp': image[1]}; got "
            f"{list(images) if isinstance(images, Mapping) else type(images).__name__}."
        )
    readers = {}
    for name, image in images.items():
        description = f"intensity image {name!r}"
        array = align_auxiliary(image, "intensity_images", inputs.source, inputs.axes)
        array = check_label_shape(array, description, inputs.axes)
        readers[name] = inputs.create_block_reader(description, array)
    return readers
