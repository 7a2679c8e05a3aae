"""The manual's links, generated reference and examples."""

import doctest
import re
import runpy
from functools import partial
from importlib import import_module

import distributed
import pytest
import tifffile
import zarr
from doc_examples import JOB_PAGE_NAMES, ROOT, run_examples

from napari_gmm.samples import bleaching_movie

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
VIEWER_PAGE = "napari.md"  # its example runs in tests/napari
EXAMPLE_PAGES = [
    page
    for page in PAGES
    if "```python" in page.read_text("utf-8") and page.name not in (VIEWER_PAGE, *JOB_PAGE_NAMES)
]
DOCTEST_MODULES = [
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
    for path in sorted((ROOT / "src").rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


def test_settings_reference_is_current():
    script = runpy.run_path(ROOT / "docs" / "make_settings.py")
    actual = script["PAGE"].read_text(encoding="utf-8")
    assert actual == script["render_page"](), "run python docs/make_settings.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_architecture_names_existing_files():
    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    paths = re.findall(r"`([\w/]+\.py|[\w/]+/)`", text)
    roots = (ROOT, ROOT / "src" / "napari_gmm")
    assert paths
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=lambda page: page.name)
def test_page_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    movie = bleaching_movie().image[:6]
    if 'read("nuclei.ome.tif")' in page.read_text("utf-8"):
        metadata = {"axes": "TYX", "PhysicalSizeX": 0.65, "PhysicalSizeY": 0.65}
        tifffile.imwrite("nuclei.ome.tif", movie, metadata=metadata)
    zarr.create_array("movie.zarr", data=movie, chunks=(1, *movie.shape[1:]))
    local_client = partial(
        distributed.Client,
        processes=False,
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        host="127.0.0.1",
        protocol="tcp",
    )
    monkeypatch.setattr(distributed, "Client", lambda address: local_client())
    assert "result" in run_examples(page, image=movie[0])


@pytest.mark.parametrize("name", DOCTEST_MODULES)
def test_docstring_examples_pass(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = doctest.testmod(import_module(name))
    assert results.attempted > 0
    assert results.failed == 0
