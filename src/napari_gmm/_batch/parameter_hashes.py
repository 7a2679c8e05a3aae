"""Hashes of everything that determines an output, by which a rerun recognizes it."""

from collections.abc import Collection, Mapping
from typing import Any, get_args

from napari_gmm._batch.options import OBJECT_OUTPUTS, BatchOutputName
from napari_gmm._batch.output_names import list_child_outputs
from napari_gmm._batch.provenance import InputRecords, compute_json_hash
from napari_gmm._settings import ObjectSettings, Settings
from napari_gmm.io import Image

TABLE_SETTINGS = {"objects", "unit"}
_VERSIONS_WITHOUT_AUTO_TIME = ("", "0.1.0", "0.2.0")  # the records of 0.1.0 have no version


def compute_parameter_hashes(
    version: str,
    image: Image,
    settings: Settings,
    inputs: InputRecords,
    outputs: Collection[str],
    recorded_settings: Mapping[str, Any] | None = None,
) -> dict[str, str]:
    """Return the hash of each output that a run with `settings` and `outputs` defines.

    With the `version` and the `recorded_settings` of an earlier release, return its hashes.
    """
    content_hashes = {role: record["hash"] for role, record in inputs.items()}
    values = dump_label_settings(settings, version, recorded_settings)
    # The calibration of a multi-file dataset can come from a file that has no pixels.
    calibration = (image.spacing, settings.unit or image.calibration.unit)
    base_hash = compute_json_hash(version, values, calibration, content_hashes)
    object_values = (settings.objects or ObjectSettings()).model_dump()
    objects_hash = compute_json_hash(base_hash, object_values)
    parameter_hashes = dict.fromkeys(get_args(BatchOutputName), base_hash)
    for kinds in (OBJECT_OUTPUTS, ("model",)):  # a model stores the object settings
        is_requested = any(kind in outputs for kind in kinds)
        for kind in kinds:
            del parameter_hashes[kind]
            if is_requested:
                output_names = [kind, *list_child_outputs(kind, settings)]
                parameter_hashes |= dict.fromkeys(output_names, objects_hash)
    return parameter_hashes


def dump_label_settings(
    settings: Settings, version: str, recorded_settings: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return the settings that affect the labels, as JSON values.

    A setting that `recorded_settings` lacks is newer than they are, and is omitted at its default.
    The default of `time` is that of `version`, the release that wrote `recorded_settings`.
    """
    values = settings.model_dump(mode="json", exclude=TABLE_SETTINGS)
    if recorded_settings is None:
        return values
    if version in _VERSIONS_WITHOUT_AUTO_TIME:
        values["time"] = settings.time or "independent"
    names = recorded_settings.keys() | settings.model_dump(exclude_defaults=True).keys()
    return {name: value for name, value in values.items() if name in names}
