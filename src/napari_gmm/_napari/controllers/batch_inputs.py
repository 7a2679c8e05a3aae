"""The layers that a batch takes over from a segmentation widget: strokes and camera fields."""

from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

import numpy as np

from napari_gmm._napari.controllers.request import RunRequest
from napari_gmm._result import Model
from napari_gmm._settings import Settings
from napari_gmm._utils.auxiliary_roles import CAMERA_FIELD_ROLES
lazy from napari_gmm.io import save_array

_IMAGE_SETTING_NAMES = ("axes", "spacing", "unit", "channel", "frame_interval")
_HASH_LENGTH = 8


@dataclass(frozen=True, eq=False)
class BatchInputs:
    """`request` is the widget's run. Its methods read pixels, so call them in a worker thread."""

    request: RunRequest
    layer_names: dict[str, str]  # of the layers that are taken over, by role

    def fit_model(self, settings: Settings) -> Model | None:
        """Return the model that the strokes give under the batch's `settings`, if there are any."""
        if "scribbles" not in self.layer_names:
            return None
        image_values = {name: getattr(self.request.settings, name) for name in _IMAGE_SETTING_NAMES}
        request = replace(self.request, settings=settings.model_copy(update=image_values))
        return request.prepare_result().model

    def save_camera_fields(self, output_directory: Path) -> dict[str, Path]:
        """Write the flat and dark field, and return their paths by role.

        The names contain a hash of the pixels, so no file is replaced and a batch can be resumed.
        """
        snapshot = self.request.snapshot
        paths = {}
        for role in self.layer_names.keys() & CAMERA_FIELD_ROLES:
            values = np.ascontiguousarray(self.request.auxiliary_arrays[role], np.float32)
            has_channels = values.ndim > len(snapshot.label_axes)
            axes = (snapshot.axes if has_channels else snapshot.label_axes)[-values.ndim :]
            digest = sha256(values.data).hexdigest()[:_HASH_LENGTH]
            paths[role] = output_directory / f"{role}_{digest}.ome.tif"
            if not paths[role].exists():
                output_directory.mkdir(parents=True, exist_ok=True)
                save_array(values, paths[role], axes, output=role)
        return paths
