"""Recognizes the outputs that release 0.1.0 wrote from the same inputs and settings."""

from collections.abc import Mapping

from napari_gmm._batch.options import OBJECT_OUTPUTS
from napari_gmm._batch.parameter_hashes import dump_label_settings
from napari_gmm._batch.provenance import ImageRecord, compute_file_signature, compute_json_hash
from napari_gmm._batch.result_files import ResultFiles
from napari_gmm._settings import ObjectSettings, Settings
from napari_gmm.io import Image


def migrate_parameter_hashes(
    record: ImageRecord,
    files: ResultFiles,
    image: Image,
    settings: Settings,
    auxiliary_images: Mapping[str, Image],
) -> None:
    """Replace each hash of 0.1.0 in `record` that this run's inputs and settings reproduce.

    Outputs of an applied model never match, because 0.1.0 gave them another image's statistics.
    """
    if settings.unit not in (None, image.calibration.unit):
        return
    values = dump_label_settings(settings, record.version, record.settings)
    values["spacing"] = settings.spacing or image.spacing
    signatures = {role: _compute_signature(other) for role, other in auxiliary_images.items()}
    common = (compute_json_hash("0.1.0", None, None), values, _compute_signature(image), signatures)
    migrated = dict(record.files)
    object_text = _format_object_settings(settings.objects or ObjectSettings())
    for name, path in files.paths.items():
        objects = object_text if name in OBJECT_OUTPUTS else None
        parameter_hash, *file_signature = migrated.get(path.name, [""])
        if parameter_hash == compute_json_hash(common, objects):
            migrated[path.name] = [files.parameter_hashes[name], *file_signature]
    files.provenance.update_record(record, files=migrated)


def _format_object_settings(settings: ObjectSettings) -> str:
    """Return `str(settings)` as in 0.1.0: `model_dump` omits the newer fields at their defaults."""
    return " ".join(f"{name}={value!r}" for name, value in settings.model_dump().items())


def _compute_signature(image: Image) -> str:
    return compute_file_signature(*(image.parts or [image.path]))
