"""The top of the dock: its layout, the summary line, the Show row and the brushes."""

import dask.array as da
import numpy as np
import pytest
from napari.layers import Image
from phantoms import compute_agreement, make_moving_disc, make_off_center_disc, render_classes
from qtpy.QtWidgets import QScrollArea
from skimage.color import hed2rgb

import napari_gmm as gmm
from napari_gmm._napari.layers.background_inference import is_brightfield
from napari_gmm._napari.widgets.formatting import format_byte_count

TWO_DISCS = make_off_center_disc() | make_off_center_disc(center=(10, 10), radius=4)


def list_visible_layers(viewer):
    return [layer.name for layer in viewer.layers if layer.visible]


class TestVisibleViewer:
    @pytest.fixture
    def viewer(self, visible_viewer):
        return visible_viewer

    def test_sections_are_ordered_and_fit_a_1366_by_740_window(self, viewer, dock_widget):
        for name in ("other " * 30, "cells " * 30):
            viewer.add_image(render_classes(make_moving_disc(2)), name=name)
        driver = dock_widget()
        widget = driver.widget
        driver.run_segmentation()
        driver.qtbot.wait(50)
        controls = [
            widget.image,
            widget.background,
            widget.axes,  # a guess
            widget.run,
            widget.summary.label,
            widget.switcher.keep,
            widget.correction.brushes[0],
            widget.measure.objects,
            widget.use_on_folder,
        ]
        qt_widgets = [*(control.native for control in controls), widget.folds["Reuse"]]
        assert all(qt_widget.isVisible() for qt_widget in qt_widgets)
        tops = [item.mapTo(widget.native, item.rect().topLeft()).y() for item in qt_widgets]
        assert tops == sorted(tops)
        assert not widget.window.native.isVisible()
        assert not widget.outputs["bias"].native.isVisible()
        scroll_area = widget.native.findChild(QScrollArea)
        assert scroll_area.verticalScrollBar().maximum() == 0

        driver.measure_objects("Per frame")
        widget.classes.value = 16
        for section in (*widget.folds.values(), widget.measure.options):
            section.set_open(True)
        driver.qtbot.wait(50)
        assert scroll_area.horizontalScrollBar().maximum() == 0
        assert widget.native.width() < 400
        assert viewer.window.geometry()[2:] == (1366, 740)


def test_summary_line_follows_object_settings_and_frame(viewer, dock_widget):
    truth = np.stack([TWO_DISCS, make_off_center_disc()])
    viewer.add_image(render_classes(truth), name="cells", scale=(1, 2, 2), units=("s", "um", "um"))
    viewer.dims.set_current_step(0, 0)
    driver = dock_widget("Threshold")
    widget = driver.widget
    labels = driver.run_segmentation().data
    quality = widget.get_run_state().result.frames[0].quality
    size = f"{4 * labels[0].sum()} µm² ({labels[0].mean():.1%})"
    assert widget.summary.label.value == f"2 objects, {size}, {quality:.0%} sure"
    min_size = widget.measure.form.fields["min_size"]
    assert min_size.label == "Minimum size (µm²)"
    min_size.value = 400
    driver.wait_until_idle()
    assert widget.summary.label.value.startswith(f"1 object, {4 * labels[0, 16:, 16:].sum()} µm²")
    min_size.value = 9000
    driver.wait_until_idle()
    assert widget.summary.label.value.endswith("drop every object.")
    min_size.value = 0
    viewer.dims.set_current_step(0, 1)
    driver.wait_until_idle()
    assert widget.summary.label.value.startswith(f"1 object, {4 * labels[1].sum()} µm²")


@pytest.mark.usefixtures("hidden_viewer")
def test_show_buttons_replace_labels_and_keep_preserves_run(viewer, dock_widget):
    truth = make_moving_disc(4)
    viewer.add_image(render_classes(truth), name="cells", scale=(2, 1, 1))
    driver = dock_widget()
    switcher = driver.widget.switcher
    labels = driver.run_segmentation()
    for role in ("histogram", "bias", "membership"):
        driver.click_button(switcher.buttons[role])
        assert list_visible_layers(viewer) == ["cells", f"cells {role}"]
    assert compute_agreement(viewer.layers["cells membership"].data > 0.5, truth) > 0.99
    driver.click_button(switcher.buttons["membership"])
    assert list_visible_layers(viewer) == ["cells", "cells labels"]
    viewer.layers["cells histogram"].visible = True  # as its eye does
    assert not labels.visible
    viewer.dims.ndisplay = 3
    assert list_visible_layers(viewer) == ["cells", "cells labels"]
    viewer.dims.ndisplay = 2

    driver.click_button(switcher.keep)
    driver.widget.background.value = "bright"
    assert compute_agreement(driver.run_segmentation().data, ~truth) > 0.99
    assert list_visible_layers(viewer) == ["cells", "cells labels (run 1)", "cells labels"]
    assert compute_agreement(labels.data, truth) > 0.99
    assert compute_agreement(viewer.layers["cells membership (run 1)"].data > 0.5, truth) > 0.99
    driver.click_button(switcher.keep)
    assert viewer.layers[-1].name == "cells labels (run 2)"


def test_bias_limits_are_centered_on_1_and_cover_all_frames(viewer, dock_widget):
    gains = 1 + np.multiply.outer([0, 0, 0.5], np.linspace(-1, 1, 80))[:, None]
    pixels = render_classes(make_moving_disc(3)) * gains
    viewer.add_image(da.from_array(pixels, (1, -1, -1)), name="cells")
    driver = dock_widget()
    driver.widget.bias.value = True
    driver.widget.time.value = "independent"
    driver.run_segmentation()
    bias = viewer.layers["cells bias"]
    deviation = np.abs(np.asarray(bias.data) - 1).max()
    assert deviation > 0.3
    assert bias.contrast_limits == pytest.approx([1 - deviation, 1 + deviation], abs=0.01)
    low_color, neutral_color, high_color = bias.colormap.map([0, 0.5, 1])[:, :3]
    assert (low_color.argmax(), high_color.argmax()) == (2, 0)
    assert np.ptp(neutral_color) < 0.1


def test_export_writes_only_checked_layers_and_shows_their_size(
    viewer, dock_widget, choose_file, tmp_path
):
    image = viewer.add_image(render_classes(TWO_DISCS), name="cells")
    driver = dock_widget()
    driver.run_segmentation()
    reuse = driver.widget.reuse
    choices = reuse.export_choices
    assert choices.total.value.startswith("5.12 kB")
    assert choices.checkboxes["bias"].text == "bias (20.5 kB)"
    choices.checkboxes["membership"].value = True
    assert choices.total.value.startswith("46.1 kB")
    choose_file(tmp_path / "a_labels.ome.tif")
    driver.click_button(reuse.buttons["Export results"])
    names = {path.name for path in tmp_path.glob("*.tif")}
    assert names == {"a_labels.ome.tif", "a_membership.ome.tif"}
    np.testing.assert_array_equal(
        gmm.read(tmp_path / "a_membership.ome.tif").data, gmm.local_gmm(image.data).memberships
    )


@pytest.mark.parametrize(
    ("byte_count", "expected"), [(0, "0 bytes"), (999_999, "1 MB"), (1_100_000_000, "1.1 GB")]
)
def test_byte_counts_have_three_significant_digits(byte_count, expected):
    assert format_byte_count(byte_count) == expected


def test_brush_strokes_update_labels_without_run(viewer, dock_widget):
    bands = np.broadcast_to(np.arange(80) * 3 // 80, (64, 80))
    image = viewer.add_image(render_classes(bands), name="cells")
    driver = dock_widget()
    widget = driver.widget
    widget.bias.value = False
    labels = driver.run_segmentation()
    automatic_labels = labels.data.copy()
    background_brush, objects_brush = widget.correction.brushes

    def paint_stroke(brush, *columns):
        driver.click_button(brush)
        assert brush.native.isChecked()
        layer = viewer.layers.selection.active
        layer.brush_size = 9
        for column in columns:
            layer.paint((30, column), layer.selected_label)
        driver.wait_until_idle()
        return layer

    paint_stroke(objects_brush, 68)
    scribbles = paint_stroke(background_brush, 12, 40)
    assert compute_agreement(labels.data, bands > 1) > 0.97
    paint_stroke(objects_brush, 40)
    assert compute_agreement(labels.data, bands > 0) > 0.97
    scribbles.undo()
    driver.wait_until_idle()
    assert compute_agreement(labels.data, bands > 1) > 0.97
    driver.click_button(widget.correction.clear)
    np.testing.assert_array_equal(labels.data, automatic_labels)

    widget.image.value = viewer.add_image(render_classes(make_moving_disc(2)), name="movie")
    assert widget.scribbles.value is None
    driver.run_segmentation()
    driver.click_button(background_brush)
    widget.scribbles.value.paint((0, 3, 3), 1)
    driver.wait_until_idle()
    assert "movie preview" in viewer.layers
    widget.image.value = image
    assert widget.scribbles.value is scribbles
    widget.classes.value = 3
    captions = [brush.text for brush in widget.correction.brushes]
    assert captions == ["Background", "Label 1", "Label 2"]


def render_slide(hematoxylin):
    density = np.zeros((*hematoxylin.shape, 3))
    density[..., 0] = 0.1 * hematoxylin
    noise = np.random.default_rng(0).normal(0, 2, density.shape)
    return (240 * hed2rgb(density) + noise).clip(0, 255).astype(np.uint8)


def test_only_absorbing_colors_on_bright_background_are_brightfield():
    slide = render_slide(TWO_DISCS)
    gray = render_classes(TWO_DISCS)
    assert is_brightfield(Image(slide))
    assert is_brightfield(Image(da.from_array(slide[None])))
    for pixels in (255 - slide, np.dstack([gray] * 3), gray, np.full(slide.shape, np.nan)):
        layer = Image(pixels, rgb=pixels.ndim == 3, contrast_limits=(0, 255), visible=False)
        assert not is_brightfield(layer)


def test_glass_of_rgb_slide_is_background(viewer, dock_widget):
    viewer.add_image(render_slide(TWO_DISCS), name="slide")
    driver = dock_widget("Threshold")
    widget = driver.widget
    assert compute_agreement(driver.run_segmentation().data, TWO_DISCS) > 0.99
    assert widget.channel.native.itemText(2) == "green"
    widget.image.value = viewer.add_image(render_classes(TWO_DISCS))
    assert widget.background.value == "dark"


def test_automatic_class_count_is_reported_and_has_volume_fractions(viewer, dock_widget):
    bands = np.broadcast_to(np.arange(80) * 3 // 80, (64, 80))
    image = viewer.add_image(render_classes(bands), name="cells")
    driver = dock_widget()
    widget = driver.widget
    widget.bias.value = False
    widget.classes.value = "auto"
    widget.outputs["volume_fractions"].value = True
    assert compute_agreement(driver.run_segmentation().data, bands) > 0.99
    assert widget.summary.label.value.startswith("3 classes found.")
    assert len(widget.correction.brushes) == 3
    assert viewer.dims.ndim == 2
    expected = gmm.local_gmm(image.data, classes="auto", bias=False).volume_fractions
    np.testing.assert_array_equal(viewer.layers["cells volume_fractions"].data, expected[2])
    widget.fields.load_settings(gmm.LocalGmmSettings(classes=4))
    widget.fields.load_settings(gmm.LocalGmmSettings(classes="auto"))
    assert widget.fields.read_settings().classes == "auto"
