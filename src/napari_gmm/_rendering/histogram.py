"""Renders a frame's histogram, fitted classes and thresholds as an RGB image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageDraw

from napari_gmm._rendering.palette import BACKGROUND_COLOR, TEXT_COLOR, get_label_color, load_font
lazy from napari_gmm._core.histogram import Histogram

DEFAULT_HISTOGRAM_SIZE = (560, 420)  # width, height

_ALL_PIXELS_COLOR = "#3a414e"
_SAMPLED_COLOR = "#4d6f96"
_AXIS_COLOR = "#98a1ae"
_SAMPLED_OPACITY = "b0"  # hexadecimal alpha
_SUPERSAMPLING_FACTOR = 2  # Pillow does not anti-alias lines
_MAX_HEIGHT_FRACTION = 0.88  # of the plot area, for the highest peak
_MAX_TICK_COUNT = 7
_MAX_MAGNITUDE = 1e300  # differences and multiples of such values do not overflow
_MIN_RELATIVE_SPAN = 1e-13  # float64 cannot subdivide a narrower axis


@dataclass(frozen=True)
class _PlotArea:
    """The plot's rectangle in image pixels, its intensity range and its font size."""

    left: int
    top: int
    width: int
    height: int
    min_intensity: float
    max_intensity: float
    font_size: int

    @property
    def intensity_span(self) -> float:
        return self.max_intensity - self.min_intensity

    def compute_x_offsets(self, intensities: np.ndarray) -> np.ndarray:
        """Return the distance in pixels from the left edge, clipped to the plot area."""
        offsets = np.clip(intensities, self.min_intensity, self.max_intensity) - self.min_intensity
        return offsets / self.intensity_span * self.width


def draw_histogram(
    histogram: Histogram, labels: Sequence[int], size: tuple[int, int] = DEFAULT_HISTOGRAM_SIZE
) -> np.ndarray:
    """Return a (height, width, 3) uint8 RGB image of `size` (width, height).

    `labels` has the label of each fitted class, darkest first. Counts are on a square-root scale,
    and each histogram is normalized to its maximum, so that a rare class and a small sample are
    both visible.
    """
    width, height = size
    font_size = max(round(min(width / 31, height / 24)), 9)
    histogram = _make_finite(histogram)
    min_intensity, max_intensity = _get_axis_limits(histogram.bin_edges)
    plot = _PlotArea(
        left=font_size,
        top=2 * font_size + 4,
        width=width - 2 * font_size,
        height=height - 5 * font_size - 8,
        min_intensity=min_intensity,
        max_intensity=max_intensity,
        font_size=font_size,
    )
    rgb_image = Image.new("RGB", size, BACKGROUND_COLOR)
    rgb_image.paste(_render_curves(histogram, labels, plot), (plot.left, plot.top))
    draw = ImageDraw.Draw(rgb_image)
    _draw_legend(draw, histogram, labels, plot)
    _draw_axis(draw, plot)
    _draw_thresholds(draw, histogram.thresholds, plot)
    return np.asarray(rgb_image)


def _make_finite(histogram: Histogram) -> Histogram:
    """Return the histogram with finite values, non-negative counts and no undefined threshold."""

    def clip_values(values: np.ndarray, minimum: float) -> np.ndarray:
        return np.nan_to_num(np.asarray(values, float)).clip(minimum, _MAX_MAGNITUDE)

    finite_thresholds = histogram.thresholds[np.isfinite(histogram.thresholds)]
    return replace(
        histogram,
        bin_edges=clip_values(histogram.bin_edges, -_MAX_MAGNITUDE),
        counts=clip_values(histogram.counts, 0),
        sampled=clip_values(histogram.sampled, 0),
        components=clip_values(histogram.components, 0),
        thresholds=clip_values(finite_thresholds, -_MAX_MAGNITUDE),
    )


def _get_axis_limits(bin_edges: np.ndarray) -> tuple[float, float]:
    """Return the range of `bin_edges`, widened if it has no representable width."""
    low = float(bin_edges.min())
    high = float(bin_edges.max())
    magnitude = max(abs(low), abs(high))
    if high - low > max(magnitude * _MIN_RELATIVE_SPAN, 1 / _MAX_MAGNITUDE):
        return low, high
    margin = max(magnitude / 2, 0.5)
    return low - margin, high + margin


def _render_curves(histogram: Histogram, labels: Sequence[int], plot: _PlotArea) -> Image.Image:
    """Return the plot area with both histograms and the density of each fitted class."""
    canvas_size = (plot.width * _SUPERSAMPLING_FACTOR, plot.height * _SUPERSAMPLING_FACTOR)
    canvas = Image.new("RGB", canvas_size, BACKGROUND_COLOR)
    draw = ImageDraw.Draw(canvas, "RGBA")

    def compute_vertices(values: np.ndarray, counts: np.ndarray, max_count: float) -> list[float]:
        height_fractions = _MAX_HEIGHT_FRACTION * np.sqrt(counts / (max_count or 1))
        vertices = np.c_[plot.compute_x_offsets(values), plot.height * (1 - height_fractions)]
        return (vertices * _SUPERSAMPLING_FACTOR).ravel().tolist()

    max_sampled_count = max(histogram.sampled.max(), histogram.components.max(initial=0))
    for counts, max_count, color in (
        (histogram.counts, histogram.counts.max(), _ALL_PIXELS_COLOR),
        (histogram.sampled, max_sampled_count, _SAMPLED_COLOR + _SAMPLED_OPACITY),
    ):
        corner_counts = np.pad(counts.repeat(2), 1)
        vertices = compute_vertices(histogram.bin_edges.repeat(2), corner_counts, max_count)
        draw.polygon(vertices, fill=color)
    line_width = max(plot.font_size * _SUPERSAMPLING_FACTOR // 6, 3)
    for label, curve in zip(labels, histogram.components, strict=True):
        is_visible = np.convolve(curve > max_sampled_count * 1e-4, np.ones(3))[1:-1] > 0
        if not is_visible.any():  # the class is outside the axis limits, or negligibly small
            continue
        intensities = histogram.centres[is_visible]
        vertices = compute_vertices(intensities, curve[is_visible], max_sampled_count)
        draw.line(vertices, fill=get_label_color(label), width=line_width)
    return canvas.reduce(_SUPERSAMPLING_FACTOR)


def _draw_legend(
    draw: ImageDraw.ImageDraw, histogram: Histogram, labels: Sequence[int], plot: _PlotArea
) -> None:
    # Caption, swatch colors, and half the swatch height relative to the font size.
    entries: list[tuple[str, Sequence[str | tuple[int, ...]], float]] = [
        ("all pixels", [_ALL_PIXELS_COLOR], 0.35),
        (histogram.sampled_name, [_SAMPLED_COLOR], 0.35),
        ("fitted classes", [get_label_color(label) for label in labels], 0.1),
    ]
    font = load_font(plot.font_size)
    x = float(plot.left)
    y = plot.font_size * 1.2
    for caption, colors, relative_half_height in entries:
        if not colors:
            continue
        swatch_width = max(plot.font_size / len(colors), plot.font_size / 3)
        half_height = relative_half_height * plot.font_size
        for color in colors:
            draw.rectangle((x, y - half_height, x + swatch_width, y + half_height), fill=color)
            x += swatch_width
        draw.text((x + plot.font_size / 2, y), caption, TEXT_COLOR, font, anchor="lm")
        x += font.getlength(caption) + 1.6 * plot.font_size


def _draw_axis(draw: ImageDraw.ImageDraw, plot: _PlotArea) -> None:
    """Draw the intensity axis, omitting tick labels that would overlap or be clipped."""
    font = load_font(plot.font_size)
    axis_y = plot.top + plot.height
    draw.line((plot.left, axis_y, plot.left + plot.width, axis_y), _AXIS_COLOR)
    min_text_x = 0.0
    for intensity in _compute_ticks(plot.min_intensity, plot.max_intensity):
        x = plot.left + float(plot.compute_x_offsets(intensity))
        draw.line((x, axis_y, x, axis_y + 4), _AXIS_COLOR)
        text = _format_intensity(intensity, plot)
        half_width = font.getlength(text) / 2
        if x - half_width >= min_text_x and x + half_width <= 2 * plot.left + plot.width:
            draw.text((x, axis_y + 5), text, TEXT_COLOR, font, anchor="ma")
            min_text_x = x + half_width + plot.font_size / 2
    title = "intensity (heights on a square-root scale)"
    title_position = (plot.left + plot.width / 2, axis_y + 1.4 * plot.font_size + 6)
    draw.text(title_position, title, _AXIS_COLOR, font, anchor="ma")


def _draw_thresholds(draw: ImageDraw.ImageDraw, thresholds: np.ndarray, plot: _PlotArea) -> None:
    """Draw a dashed line at each threshold, with its value unless that overlaps the previous."""
    font = load_font(plot.font_size)
    min_text_x = 0.0
    for threshold in thresholds:
        x = plot.left + float(plot.compute_x_offsets(threshold))
        for y in range(plot.top + plot.font_size + 4, plot.top + plot.height - 4, 9):
            draw.line((x, y, x, y + 4), TEXT_COLOR, 2)
        text = _format_intensity(threshold, plot)
        text_width = font.getlength(text)
        text_x = min(max(x - text_width / 2, plot.left), plot.left + plot.width - text_width)
        if text_x >= min_text_x:
            draw.text((text_x, plot.top), text, TEXT_COLOR, font)
            min_text_x = text_x + text_width + plot.font_size / 2


def _compute_ticks(low: float, high: float) -> np.ndarray:
    """Return up to `_MAX_TICK_COUNT` values in [low, high], at a step of 1, 2 or 5 times 10^n."""
    min_step = (high - low) / _MAX_TICK_COUNT
    candidate_steps = np.array([1, 2, 5, 10]) * 10 ** np.floor(np.log10(min_step))
    step = candidate_steps[candidate_steps >= min_step][0]
    tick_count = int(high // step + -low // step) + 1
    return (np.ceil(low / step) + np.arange(_MAX_TICK_COUNT))[:tick_count] * step


def _format_intensity(intensity: float, plot: _PlotArea) -> str:
    """Format `intensity` with a precision of about 1/1000 of the plot's intensity span."""
    decimals = 2 - int(np.floor(np.log10(plot.intensity_span) - 0.5))
    return f"{round(float(intensity), decimals) + 0.0:.12g}"
