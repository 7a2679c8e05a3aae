"""The script in the widgets' page of the manual."""

import numpy as np
import pytest
from doc_examples import ROOT, run_examples
from phantoms import make_grains, render_classes


@pytest.mark.usefixtures("hidden_viewer")
def test_widget_script_produces_labels(viewer, qtbot):
    truth = make_grains((64, 80), 3, 20)
    viewer.add_image(render_classes(truth), name="cells")
    widget = run_examples(ROOT / "docs" / "napari.md", viewer=viewer)["widget"]
    qtbot.waitUntil(lambda: not widget.busy, timeout=300_000)
    assert np.mean(viewer.layers["cells labels"].data == truth) > 0.95
