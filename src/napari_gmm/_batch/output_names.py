"""The names of the object outputs: "objects" and "instances", and "objects-spots" for a child."""

from napari_gmm._batch.options import OBJECT_OUTPUTS
from napari_gmm._settings import Settings

_CHILD_SEPARATOR = "-"  # no child name contains it


def join_output_name(kind: str, child_name: str) -> str:
    return f"{kind}{_CHILD_SEPARATOR}{child_name}" if child_name else kind


def split_output_name(output_name: str) -> tuple[str, str]:
    """Return the kind of output, and the name of its child segmentation or ""."""
    kind, _, child_name = output_name.partition(_CHILD_SEPARATOR)
    return kind, child_name


def is_object_output(output_name: str) -> bool:
    return split_output_name(output_name)[0] in OBJECT_OUTPUTS


def list_child_outputs(kind: str, settings: Settings) -> list[str]:
    """Return the outputs that accompany the output `kind`: one for each child segmentation."""
    children = settings.objects.children if settings.objects and kind in OBJECT_OUTPUTS else ()
    return [join_output_name(kind, child.name) for child in children]


def parse_output_name(file_name: str, result_name: str) -> str:
    """Return "labels" for a_labels.ome.tif, whose `result_name` is "a"."""
    return file_name.removeprefix(f"{result_name}_").partition(".")[0]
