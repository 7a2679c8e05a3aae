"""Selection of one class of a per-class output, or one channel of a field.

Either axis would otherwise add a slider to the viewer, even while its layer is hidden.
"""

from dataclasses import replace

from napari_gmm._napari.layers.output_layers import LayerSpec
from napari_gmm._napari.layers.snapshot import LayerSnapshot
from napari_gmm._napari.layers.styles import PER_CLASS_ROLES, get_layer_style
from napari_gmm._utils.axis_codes import remove_axes
from napari_gmm.io._lazy_arrays import rearrange_axes


def count_components(spec: LayerSpec, snapshot: LayerSnapshot) -> int:
    """Return the length of the selectable class or channel axis of `spec`, or 0 if it has none."""
    if not (code := _get_component_code(spec, snapshot)):
        return 0
    return spec.alignment.drop_singleton_axes(spec.levels[0]).shape[spec.axes.index(code)]


def get_default_component(spec: LayerSpec) -> int:
    """Return the index of the foreground class, which has the highest label, or of channel 0."""
    return -1 if spec.role in PER_CLASS_ROLES else 0


def select_component(spec: LayerSpec, snapshot: LayerSnapshot, index: int | None) -> LayerSpec:
    """Return a view of `spec` at `index` of its class or channel axis. None selects all."""
    code = _get_component_code(spec, snapshot)
    if not code or index is None:
        return spec
    index %= count_components(spec, snapshot)
    component_axis = spec.axes.index(code)
    remaining_axes = [axis for axis in range(len(spec.axes)) if axis != component_axis]
    axes = remove_axes(spec.axes, code)
    alignment = snapshot.align_output(axes)
    outputs = map(spec.alignment.drop_singleton_axes, spec.levels)
    views = [rearrange_axes(output, remaining_axes, {component_axis: index}) for output in outputs]
    levels = list(map(alignment.add_singleton_axes, views))
    return replace(
        spec,
        data=levels if spec.is_multiscale else levels[0],
        alignment=alignment,
        axes=axes,
        layer_style=get_layer_style(spec.role),
        component=index,
    )


def _get_component_code(spec: LayerSpec, snapshot: LayerSnapshot) -> str:
    is_selectable = spec.role in (*PER_CLASS_ROLES, "bias", "additive_background")
    return remove_axes(spec.axes, snapshot.layer_axes) if is_selectable else ""
