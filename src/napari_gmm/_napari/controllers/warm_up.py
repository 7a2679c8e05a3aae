"""JIT compilation of the kernels in a background thread, before the first run."""

import threading
from contextlib import suppress
from functools import cache
from importlib import import_module

import numpy as np

from napari_gmm._api import prepare
from napari_gmm._settings import Settings


@cache
def start_warm_up(settings_class: type[Settings], dtype: np.dtype, rgb: bool) -> threading.Thread:
    """Segment a small image of `dtype`, once per process. numba compiles once per dtype."""
    # Not a daemon thread: a process that exits during compilation can crash.
    thread = threading.Thread(target=_segment_disc, args=(settings_class, dtype, rgb))
    thread.start()
    return thread


def _segment_disc(settings_class: type[Settings], dtype: np.dtype, rgb: bool) -> None:
    y, x = np.mgrid[-32:32, -32:32]
    disc = (40 + 50 * (np.hypot(y, x) < 16)) * (1 + x / 150)
    image = np.random.default_rng(0).normal(np.dstack([disc] * 3) if rgb else disc, 3)
    with suppress(Exception):  # a real run raises the same error, and displays it
        # Or the first Labels layer and the first brush would import these on the main thread.
        import_module("pandas")
        import_module("napari_gmm._napari.layers.disk_store")
        result = prepare(image.astype(dtype), settings_class(axes="YXS"[: image.ndim]), threads=1)
        for outputs in (["labels"], result.outputs):
            if threading.main_thread().is_alive():
                result.stream(outputs, histograms=True)
