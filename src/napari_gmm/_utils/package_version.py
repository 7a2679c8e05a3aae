"""The version of the installed distribution."""

from functools import cache
lazy from importlib.metadata import version


@cache
def get_package_version() -> str:
    """Return the version of napari-gmm. The lookup scans `sys.path`, so it is cached."""
    return version("napari-gmm")
