"""Checks whether napari can open a window."""

import os
import subprocess
import sys

# Qt aborts the whole process when it cannot start, so the check runs in a subprocess.
_PROBE_SCRIPT = """
try:
    from qtpy.QtGui import QOpenGLContext
    from qtpy.QtWidgets import QApplication
except ImportError:
    raise SystemExit("the [all] extra or the system libraries listed in .ci/run are missing")
app = QApplication([])
if app.platformName() in ("offscreen", "minimal"):
    raise SystemExit("Qt is set to draw off screen")
if not QOpenGLContext().create():
    raise SystemExit("OpenGL is not available")
"""


def get_display_error() -> str | None:
    """Return the reason that a viewer cannot open, or None if it can."""
    if sys.platform == "linux" and not (os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")):
        return "there is no display"
    probe = subprocess.run(
        [sys.executable, "-c", _PROBE_SCRIPT], capture_output=True, text=True, errors="replace"
    )
    if probe.returncode == 0:
        return None
    lines = probe.stderr.strip().splitlines() or [f"exit status {probe.returncode}"]
    # Python prints the cause on its last line, Qt on its first.
    return f"Qt cannot start ({lines[-1] if probe.returncode == 1 else lines[0]})"
