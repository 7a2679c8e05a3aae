"""Units of length and time, under their OME-Zarr names, which napari accepts too."""

from typing import NamedTuple


class UnitDefinition(NamedTuple):
    symbol: str  # as in OME-TIFF
    size: float  # in meters or seconds
    aliases: tuple[str, ...] = ()


LENGTH_UNITS = {
    "picometer": UnitDefinition("pm", 1e-12),
    "angstrom": UnitDefinition("Å", 1e-10, ("\\u00c5",)),
    "nanometer": UnitDefinition("nm", 1e-9),
    "micrometer": UnitDefinition("µm", 1e-6, ("um", "micron", "\\u00b5m")),
    "millimeter": UnitDefinition("mm", 1e-3),
    "centimeter": UnitDefinition("cm", 1e-2),
    "inch": UnitDefinition("in", 0.0254, ("inches",)),
    "meter": UnitDefinition("m", 1.0),
    "kilometer": UnitDefinition("km", 1e3),
}
TIME_UNITS = {
    "picosecond": UnitDefinition("ps", 1e-12),
    "nanosecond": UnitDefinition("ns", 1e-9),
    "microsecond": UnitDefinition("µs", 1e-6, ("us", "usec")),
    "millisecond": UnitDefinition("ms", 1e-3, ("msec",)),
    "second": UnitDefinition("s", 1.0, ("sec",)),
    "minute": UnitDefinition("min", 60.0),
    "hour": UnitDefinition("h", 3600.0, ("hr",)),
    "day": UnitDefinition("d", 86400.0),
}


def parse_unit_name(text: object, units: dict[str, UnitDefinition]) -> str | None:
    """Return the key in `units` of which `text` is the name, symbol or an alias; otherwise None."""
    # Case folding also maps the micro sign and the Greek mu to one character.
    token = str(text).strip().casefold().replace("metre", "meter")
    for name, unit in units.items():
        spellings = {spelling.casefold() for spelling in (name, unit.symbol, *unit.aliases)}
        if token in spellings or (len(token) > 3 and token.removesuffix("s") in spellings):
            return name
    return None


def convert_value(value: float, source_unit: str, target_unit: str) -> float:
    """Convert `value` between two units of length, or of time, to 12 significant digits."""
    if source_unit == target_unit:
        return value
    units = LENGTH_UNITS | TIME_UNITS
    return float(f"{value * units[source_unit].size / units[target_unit].size:.12g}")
