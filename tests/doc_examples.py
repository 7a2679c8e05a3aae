"""Extracts and runs the code blocks of a page of the manual."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
# tests/test_job_pages.py runs these, on files whose true measurements it knows.
JOB_PAGE_NAMES = (
    "nuclear-ratio.md",
    "count-spots.md",
    "count-nuclei.md",
    "stain.md",
    "nuclear-volumes.md",
    "plate.md",
)


def run_examples(page, **namespace):
    """Execute the page's Python blocks in order, and return their shared namespace."""
    for code in re.findall(r"(?s)```python\n(.*?)```", page.read_text(encoding="utf-8")):
        exec(compile(code, page, "exec"), namespace)
    return namespace


def list_commands(page):
    """Return the arguments of each `napari-gmm` command in the page's shell blocks."""
    blocks = re.findall(r"(?s)```sh\n(.*?)```", page.read_text(encoding="utf-8"))
    commands = (shlex.split(line) for block in blocks for line in block.splitlines())
    return [command[1:] for command in commands if command[:1] == ["napari-gmm"]]
