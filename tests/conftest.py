"""Fixtures that run both methods in memory and in tiles, and the set-up of all tests.

Tests under napari/ need a display and skip without one. Property tests are seeded.
"""

import functools
import os
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import napari_gmm as gmm
from napari_gmm._cli.display import get_display_error
from napari_gmm._execution import block_grid

VIEWER_TESTS = Path(__file__).parent / "napari"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@functools.cache
def start_qt(config):
    """Load the plugins that would crash without Qt's system libraries, or say why not."""
    reason = get_display_error()
    if reason is None:
        config.pluginmanager.import_plugin("pytestqt.plugin")
        config.pluginmanager.import_plugin("napari.utils._testsupport")
    return reason


class ViewerModule(pytest.Module):
    def collect(self):
        if reason := start_qt(self.config):
            pytest.skip(f"viewer tests need a window, but {reason}")
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    if VIEWER_TESTS in module_path.parents:
        return ViewerModule.from_parent(parent, path=module_path)
    return None


def forbid_viewer_skip(report, path):
    if os.getenv("NAPARI_GMM_REQUIRE_VIEWER") and report.skipped and VIEWER_TESTS in path.parents:
        report.outcome = "failed"
        report.longrepr = (
            f"NAPARI_GMM_REQUIRE_VIEWER is set, so this may not skip: {report.longrepr}"
        )
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return forbid_viewer_skip((yield), collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return forbid_viewer_skip((yield), item.path)


@pytest.fixture(params=["threshold", "local_gmm"])
def method(request):
    return getattr(gmm, request.param)


@pytest.fixture
def tiles(monkeypatch):
    """Call it to have later runs cut two-class frames into tiles of that many pixels."""
    return lambda pixels=1024: monkeypatch.setattr(block_grid, "MAX_BLOCK_VALUES", 2 * pixels)


def _chunked(method, image, **options):
    image = np.asarray(image)
    result = method(da.from_array(image, [max(n // 3, 1) for n in image.shape]), **options)
    result.stream(["labels"])
    return result


@pytest.fixture(params=["in memory", "chunked"])
def run(request, method, tiles):
    if request.param == "in memory":
        return method
    tiles(4096)
    return functools.partial(_chunked, method)
