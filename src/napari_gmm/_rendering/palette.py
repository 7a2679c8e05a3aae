"""The colors and the font of all rendered images, plots and layers."""

from functools import lru_cache

from PIL import ImageColor, ImageFont

# Indexed by label. Label 0 is transparent in a layer; its gray is for curves. Labels 1 to 7 are the
# Okabe-Ito colors, which are distinguishable with color blindness. Green is first because it
# contrasts with stained tissue.
CLASS_COLORS = (
    *("#9aa5b1", "#009e73", "#e69f00", "#56b4e9", "#cc79a7", "#f0e442", "#d55e00", "#0072b2"),
    *("#9467e0", "#9acd32", "#ff6f91", "#2fd9cb", "#b5835a", "#c7b8ff", "#ffc9a3", "#b4f0b4"),
    "#e040fb",
)
BACKGROUND_COLOR = "#1b1e24"
TEXT_COLOR = "#e6e9ee"


def get_label_color(label: int) -> tuple[int, ...]:
    """Return the 8-bit RGB color of `label`. Labels beyond `CLASS_COLORS` cycle through it."""
    index = 1 + (label - 1) % (len(CLASS_COLORS) - 1) if label else 0
    return ImageColor.getrgb(CLASS_COLORS[index])


@lru_cache(maxsize=16)
def load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Return Pillow's bundled font, so that rendering does not depend on the installed fonts."""
    return ImageFont.load_default(size)
