"""Fits another image with the relative settings of a model, and what its scribbles taught."""

from napari_gmm._core.interaction.learned_settings import adapt_learned_settings
from napari_gmm._execution.engine import Engine
from napari_gmm._execution.input_arrays import InputArrays
from napari_gmm._model.model_file import ModelContents

_ABSOLUTE_SETTINGS = ("thresholds", "edge_strength")  # in the intensities of the fitted image


def create_adapted_engine(
    inputs: InputArrays, contents: ModelContents, threads: int | None
) -> Engine:
    """Return an engine with plain settings. It may read the first frame to choose them."""
    learned = dict(next((each.fit.learned for each in contents.fits if each.fit.learned), {}))
    changes: dict[str, float | str | None] = {
        name: None for name in _ABSOLUTE_SETTINGS if hasattr(inputs.settings, name)
    }
    if learned.pop("background", None) and inputs.settings.background != "none":
        changes["background"] = "bright" if inputs.settings.background == "dark" else "dark"
    if "margins" in learned:
        changes["margins"] = learned.pop("margins")
    engine = Engine(inputs.with_settings(inputs.settings.model_copy(update=changes)), threads)
    if not learned:
        return engine
    frame = (0,) * len(inputs.axes.frame_shape)
    adapted = adapt_learned_settings(
        engine.get_fit(frame),
        engine.get_sample(frame),
        engine.inputs.fit_settings,
        learned,
    )
    if not adapted:
        return engine
    return engine.with_settings(engine.inputs.settings.model_copy(update=adapted))
