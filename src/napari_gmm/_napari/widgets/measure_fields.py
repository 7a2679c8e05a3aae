"""The layers that a measurement reads, besides the run's own."""

from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer

from napari_gmm._errors import InputError
from napari_gmm._napari.layers.file_channels import find_channel_layers
from napari_gmm._napari.layers.output_layers import OUTPUT_KEY, get_output_role, has_intensities
from napari_gmm._napari.widgets.input_fields import InputFields
from napari_gmm._napari.widgets.layer_choices import LayerCheckBoxList, LayerComboBox, RemovedLayer


class MeasureFields:
    """Selects the labels to measure, their parents, and further intensity images."""

    def __init__(self, viewer: ViewerModel, inputs: InputFields) -> None:
        self.viewer = viewer
        self.inputs = inputs
        self.labels = LayerComboBox(
            viewer.layers,
            self._is_other_labels,
            is_optional=True,
            empty_caption="(this run)",
            name="labels",
            label="Labels",
            tooltip="<p>Measure any Labels layer, with no run. Image gives the intensities.</p>",
        )
        self.parents = LayerComboBox(
            viewer.layers,
            self._is_other_labels,
            is_optional=True,
            name="parents",
            label="Parents",
            tooltip="<p>A layer of numbered objects. Each measured object gets the number of the "
            "one that it overlaps most.</p>",
        )
        self.intensity_images = LayerCheckBoxList(
            viewer.layers,
            self._is_intensity_candidate,
            name="intensity_images",
            label="Also measure",
            tooltip="<p>Other layers whose intensities are measured. All channels of the image's "
            "file are measured already.</p>",
        )

    def reset_choices(self) -> None:
        for field in (self.labels, self.parents, self.intensity_images):
            field.reset_choices()

    def get_selected_layer(self, field: LayerComboBox) -> Labels | None:
        """Return the layer in `field`, or raise InputError if it was removed."""
        if isinstance(field.value, RemovedLayer):
            raise InputError(
                f"The {field.label} layer {field.value.name!r} was removed. Choose another entry "
                f"in {field.label}."
            )
        return field.value

    def _is_other_labels(self, layer: Layer) -> bool:
        """Return whether `layer` is a Labels layer, other than an output of the selected image."""
        role = get_output_role(layer)
        if not isinstance(layer, Labels) or role == "preview":
            return False
        image = self.inputs.image.value
        return (
            role not in ("labels", "objects")
            or image is None
            or layer.metadata[OUTPUT_KEY]["source"] != str(image.unique_id)
        )

    def _is_intensity_candidate(self, layer: Layer) -> bool:
        image = self.inputs.image.value
        if image is None or not isinstance(layer, Image) or layer in self.inputs.image_layers:
            return False
        return (
            has_intensities(layer)
            and tuple(layer.data.shape) == tuple(image.data.shape[: image.ndim])
            and layer not in find_channel_layers(self.viewer, image).values()
        )
