"""Selection of the channels and RGB(A) samples that are passed to the method."""

from dataclasses import dataclass

import numpy as np

from napari_gmm._errors import InputError
from napari_gmm._inputs.axes import Axes
from napari_gmm._inputs.stains import compute_stain_densities
from napari_gmm._settings import Settings, Stain
from napari_gmm._utils.axis_codes import CHANNEL_AXES, remove_axes

MAX_CHANNELS = 64
_STRIP_PIXELS = 2**16  # stays in cache, and needs no second full-size array
# ITU-R BT.709, as in scikit-image.
_LUMINANCE_WEIGHTS = np.array([0.2125, 0.7154, 0.0721], np.float32)


@dataclass(frozen=True)
class ChannelSelection:
    """The ranges of the C and S axes to read, and whether they become luminance or a stain."""

    axis_codes: str  # of the image
    channels: range
    samples: range
    uses_luminance: bool
    has_alpha: bool  # the sample after `samples`, which is read too
    stain: Stain | None = None

    @property
    def channel_count(self) -> int:
        """The number of channels that are passed to the method."""
        is_reduced = self.uses_luminance or self.stain is not None
        return 1 if is_reduced else len(self.channels) * len(self.samples)

    def expand_slices(self, slices: tuple[slice, ...]) -> tuple[slice, ...]:
        """Convert slices of the labels to slices of the image, by adding the C and S ranges."""
        samples = range(self.samples.start, self.samples.stop + self.has_alpha)
        ranges = {"C": self.channels, "S": samples}
        label_slices = iter(slices)
        return tuple(
            slice(ranges[code].start, ranges[code].stop) if code in ranges else next(label_slices)
            for code in self.axis_codes
        )

    def move_channels_first(self, block: np.ndarray) -> np.ndarray:
        """Return a block of the image as (channel, label axes...)."""
        channel_axes = [
            self.axis_codes.index(code) for code in CHANNEL_AXES if code in self.axis_codes
        ]
        if not channel_axes:
            return block[None]
        block = np.moveaxis(block, channel_axes, range(len(channel_axes)))
        if self.has_alpha:
            block = block[*[slice(None)] * (len(channel_axes) - 1), :-1]
        block = block.reshape(-1, *block.shape[len(channel_axes) :])
        if self.stain is not None:
            return compute_stain_densities(block, [self.stain])
        return _compute_luminance(block)[None] if self.uses_luminance else block

    def find_blank_pixels(self, block: np.ndarray) -> np.ndarray | None:
        """Return where a block is transparent over pure black or white, or None without alpha.

        Editors store that in an empty margin. Alpha over any other color excludes nothing,
        because the last sample of an array need not be an opacity.
        """
        if not self.has_alpha:
            return None
        *colors, alpha = np.moveaxis(block, self.axis_codes.index("S"), 0)
        extremes = (0, np.iinfo(block.dtype).max) if block.dtype.kind in "iu" else (0, 1, 255)
        is_blank = (alpha == 0) & np.isin(colors[0], extremes)
        for color in colors[1:]:
            is_blank &= color == colors[0]
        if "C" in self.axis_codes:
            is_blank = is_blank.all(remove_axes(self.axis_codes, "S").index("C"))
        return is_blank


def _compute_luminance(rgb: np.ndarray) -> np.ndarray:
    luminance = np.zeros(rgb.shape[1:], np.result_type(rgb.dtype, np.float32))
    axis = next((axis for axis, size in enumerate(luminance.shape) if size > 1), 0)
    strip_count = min(luminance.size // _STRIP_PIXELS + 1, luminance.shape[axis])
    pairs = zip(
        np.array_split(luminance, strip_count, axis),
        np.array_split(rgb, strip_count, axis + 1),
        strict=True,
    )
    with np.errstate(invalid="ignore", over="ignore"):
        for target, strip in pairs:
            for sample, weight in zip(strip, _LUMINANCE_WEIGHTS, strict=True):
                target += sample * weight
    return luminance


def select_all_channels(axes: Axes) -> ChannelSelection:
    """Return the selection of every channel and color, without alpha."""
    # The second of two samples, and the fourth, is alpha.
    samples = range(3 if axes.get_length("S") > 2 else 1)
    return ChannelSelection(axes.axis_codes, range(axes.get_length("C")), samples, False, False)


def select_channels(axes: Axes, settings: Settings) -> ChannelSelection:
    """Return the selection that is passed to the method."""
    all_channels = select_all_channels(axes)
    channels = all_channels.channels
    samples = all_channels.samples
    sample_count = axes.get_length("S")
    if (channel := settings.channel) is not None:
        channel_count = len(channels) if "C" in axes.axis_codes else sample_count
        if channel >= channel_count:
            raise InputError(
                f"channel is {channel}, but with axes={axes.axis_codes!r} the image has "
                f"{channel_count} channel(s), indexed from 0. Choose one below {channel_count}, "
                "or correct axes."
            )
        if "C" in axes.axis_codes:
            channels = range(channel, channel + 1)
        else:
            samples = range(channel, channel + 1)
    if settings.stain is not None and len(channels) * len(samples) != 3:
        raise InputError(
            f"stain={settings.stain!r} needs red, green and blue, but axes={axes.axis_codes!r} and "
            f"channel={channel} select {len(channels) * len(samples)} channel(s). Pass an RGB "
            "image, such as axes='YXS' without channel, or omit stain."
        )
    is_single_channel = settings.method == "threshold" and settings.stain is None
    if is_single_channel and len(channels) > 1:
        raise InputError(
            f"The image has {len(channels)} channels; method='threshold' requires one. Choose it "
            f"with channel (0 to {len(channels) - 1}), or use the local GMM, which models them all."
        )
    has_alpha = sample_count in (2, 4) and samples == range(sample_count - 1)
    uses_luminance = is_single_channel and len(samples) > 1
    return ChannelSelection(
        axes.axis_codes, channels, samples, uses_luminance, has_alpha, settings.stain
    )


def check_channel_count(selection: ChannelSelection) -> None:
    """Raise InputError if there are too many channels to model jointly."""
    if selection.channel_count > MAX_CHANNELS:
        raise InputError(
            f"axes={selection.axis_codes!r} gives {selection.channel_count} channels; at most "
            f"{MAX_CHANNELS} are modelled jointly. Check the order of the letters, or choose one "
            "with channel."
        )
