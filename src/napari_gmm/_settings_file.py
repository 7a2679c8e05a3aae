"""Creates settings from a mapping, and reads and writes settings files."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from napari_gmm._errors import InputError
from napari_gmm._settings import LocalGmmSettings, Settings, ThresholdSettings
from napari_gmm._utils import versioned_json
from napari_gmm._utils.versioned_json import PathLike

VERSION = 3  # earlier versions only lack optional keys
MAX_MEBIBYTES = 1
_SETTINGS_BY_METHOD: dict[str, type[Settings]] = {
    "threshold": ThresholdSettings,
    "local_gmm": LocalGmmSettings,
}


def create_settings(values: Mapping[str, Any]) -> Settings:
    """Return the validated settings of the method that `values["method"]` names."""
    method = values.get("method")
    if not isinstance(method, str) or method not in _SETTINGS_BY_METHOD:
        actual = "missing" if method is None else repr(method)
        raise InputError(f"'method' is {actual}. Set it to 'threshold' or 'local_gmm'.")
    settings_class = _SETTINGS_BY_METHOD[method]
    try:
        return settings_class.model_validate(values)
    except ValidationError as error:
        raise InputError(
            versioned_json.format_validation_error(error, list(settings_class.model_fields))
        ) from None


def save_settings(settings: Settings, path: PathLike) -> None:
    """Write settings atomically, as a JSON file that `load_settings` and the command line read.

    Parameters
    ----------
    settings : ThresholdSettings or LocalGmmSettings
        The settings to write, such as `Result.settings`.
    path : path-like
        The file to write.

    Raises
    ------
    InputError
        If `path` cannot be written.

    Examples
    --------
    >>> import napari_gmm as gmm
    >>> gmm.save_settings(gmm.LocalGmmSettings(classes=3), "three_classes.json")
    """
    header = versioned_json.build_header("settings", VERSION) | {"method": settings.method}
    text = json.dumps(header | settings.model_dump(mode="json"), indent=2)
    versioned_json.write_atomically(path, text + "\n")


def load_settings(path: PathLike) -> Settings:
    """Read a settings file.

    Parameters
    ----------
    path : path-like
        A JSON file with the key "method". Omitted settings take their defaults.

    Returns
    -------
    ThresholdSettings or LocalGmmSettings
        The class is selected by "method".

    Raises
    ------
    InputError
        If the file is unreadable, is from a newer version, or has an unknown key or an invalid
        value.

    Examples
    --------
    >>> import napari_gmm as gmm
    >>> gmm.save_settings(gmm.ThresholdSettings(smoothing=1.5), "smoothed.json")
    >>> gmm.load_settings("smoothed.json").smoothing
    1.5
    """
    text = versioned_json.read_with_size_limit(path, "settings", MAX_MEBIBYTES)
    try:
        return create_settings(versioned_json.parse_document(text, "settings", VERSION))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
