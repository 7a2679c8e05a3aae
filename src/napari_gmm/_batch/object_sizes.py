"""Lists the sizes in the settings, whose values are in the unit of the spacing."""

from napari_gmm._settings import Settings

_SIZE_FIELDS = ("min_size", "max_size", "ring_width")


def get_object_sizes(settings: Settings) -> dict[str, float]:
    """Return the nonzero sizes by name. Those of a child have names such as "spots.min_size"."""
    diameter = getattr(settings, "object_diameter", None)
    sizes = {"object_diameter": diameter} if diameter else {}
    if settings.objects is None:
        return sizes
    sizes |= {name: value for name in _SIZE_FIELDS if (value := getattr(settings.objects, name))}
    for child in settings.objects.children:
        child_sizes = get_object_sizes(child.settings)
        sizes |= {f"{child.name}.{name}": value for name, value in child_sizes.items()}
    return sizes
