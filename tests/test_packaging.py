import ast
import re
import sys
import tomllib
from importlib import metadata, resources
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def distribution(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def imported_packages():
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.split(".")[0]


def test_installed_manifest_is_the_top_level_one():
    installed = resources.files("napari_gmm_manifest") / "napari.yaml"
    assert installed.read_bytes() == (ROOT / "napari.yaml").read_bytes(), (
        "install the project again"
    )


def test_dependencies_are_what_the_source_imports():
    owners = metadata.packages_distributions()
    packages = set(imported_packages()) - sys.stdlib_module_names - {"napari_gmm"}
    imported = {distribution(owners[package][0]) for package in packages}
    assert PROJECT["optional-dependencies"]["cluster"] == ["dask[distributed]"]
    declared = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["formats"]
    assert imported - {"distributed"} == set(map(distribution, declared)) - {"xsdata"}  # only a cap
    assert "napari-gmm[formats]" in PROJECT["optional-dependencies"]["all"]
