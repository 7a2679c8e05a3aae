"""Unsupervised segmentation of noisy, unevenly lit images and stacks."""

# Lazy, so that napari and `napari-gmm --help` start without importing numba.
from napari_gmm._errors import Cancelled, InputError, ResourceError
lazy from napari_gmm._api import local_gmm, measure_objects, prepare, segment, threshold
lazy from napari_gmm._flat_field import estimate_flat_and_dark_field, estimate_flat_field
lazy from napari_gmm._result import Alternative, Model, Result, load_model
lazy from napari_gmm._settings import (
    ChildSegmentation,
    LocalGmmSettings,
    ObjectSettings,
    ThresholdSettings,
)
lazy from napari_gmm._settings_file import load_settings, save_settings
lazy from napari_gmm._utils.csv_file import write_csv
lazy from napari_gmm._utils.package_version import get_package_version as _get_package_version
lazy from napari_gmm.io import Calibration, read, read_all

__all__ = [
    "Alternative",
    "Calibration",
    "Cancelled",
    "ChildSegmentation",
    "InputError",
    "LocalGmmSettings",
    "Model",
    "ObjectSettings",
    "ResourceError",
    "Result",
    "ThresholdSettings",
    "estimate_flat_and_dark_field",
    "estimate_flat_field",
    "load_model",
    "load_settings",
    "local_gmm",
    "measure_objects",
    "prepare",
    "read",
    "read_all",
    "save_settings",
    "segment",
    "threshold",
    "write_csv",
]


def __getattr__(name: str) -> str:
    if name == "__version__":
        return _get_package_version()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
