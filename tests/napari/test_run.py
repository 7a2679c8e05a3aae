"""The Run button: the output layers, their transforms, and their update by later runs."""

import numpy as np
import pytest
from magicgui.widgets import Container
from npe2 import PluginManager
from phantoms import compute_agreement, make_moving_disc, make_off_center_disc, render_classes
from viewer_driver import LAYER_TRANSFORM, WidgetDriver, assert_aligned

import napari_gmm as gmm
from napari_gmm._napari.demo import run_demo_widget


def get_layer_roles(viewer):
    return [layer.name.removeprefix("cells").strip() for layer in viewer.layers]


class TestVisibleViewer:
    @pytest.fixture
    def viewer(self, visible_viewer):
        return visible_viewer

    @pytest.mark.parametrize(
        ("widget_name", "method", "default_roles"),
        [
            ("Threshold", gmm.threshold, ["histogram"]),
            ("Local GMM", gmm.local_gmm, ["histogram", "bias", "membership"]),
        ],
    )
    def test_run_adds_aligned_layers_equal_to_api_result(
        self, viewer, dock_widget, widget_name, method, default_roles
    ):
        image = viewer.add_image(
            render_classes(make_off_center_disc()), name="cells", **LAYER_TRANSFORM
        )
        driver = dock_widget(widget_name)
        assert isinstance(driver.widget, Container)
        labels = driver.run_segmentation()
        assert get_layer_roles(viewer) == ["", *default_roles, "labels"]
        assert [layer.visible for layer in viewer.layers[1:]] == [False] * len(default_roles) + [
            True
        ]
        assert viewer.dims.ndim == 2
        assert viewer.layers.selection.active is labels
        assert compute_agreement(labels.data, make_off_center_disc()) > 0.99

        for checkbox in driver.widget.outputs.values():
            checkbox.value = True
        assert driver.run_segmentation() is labels
        result = method(image.data, spacing=(0.5, 0.25))
        for layer in viewer.layers[2:]:
            role = layer.name.split()[-1]
            expected = getattr(result, "memberships" if role == "membership" else role)
            if role in ("membership", "volume_fractions"):
                expected = expected[1]
            np.testing.assert_array_equal(layer.data, expected)
            assert_aligned(layer, image)
            assert layer.metadata["napari_gmm"]["settings"] == result.settings.model_dump(
                mode="json"
            )
        assert "cells uncertainty" in viewer.layers
        assert viewer.layers[-1] is labels
        histogram_extent = viewer.layers["cells histogram"].extent.world
        assert (histogram_extent[0] >= image.extent.world[0] - 0.5).all()
        assert (histogram_extent[1] <= image.extent.world[1] + 0.5).all()


@pytest.mark.usefixtures("hidden_viewer")
def test_segment_menu_lists_widgets_and_sample_metadata_sets_fields(viewer, dock_widget):
    manifest = PluginManager.instance().get_manifest("napari-gmm").contributions
    menu_commands = {item.command for item in manifest.menus["napari/layers/segment"]}
    names = {widget.display_name for widget in manifest.widgets if widget.command in menu_commands}
    assert {"Threshold", "Local GMM"} <= names
    viewer.open_sample("napari-gmm", "shaded_volume")
    widget = dock_widget().widget
    assert (widget.axes.value, widget.classes.value) == ("ZYX", 3)
    widget.image.value = viewer.add_image(render_classes(make_off_center_disc()))
    assert (widget.axes.value, widget.classes.value, widget.background.value) == ("YX", 2, "dark")


@pytest.mark.usefixtures("hidden_viewer")
def test_rerun_updates_layers_in_place_and_preserves_painted_labels(viewer, dock_widget):
    image = viewer.add_image(render_classes(make_off_center_disc()), name="cells")
    driver = dock_widget()
    first_labels = driver.run_segmentation()
    layers = list(viewer.layers)
    driver.widget.background.value = "bright"
    image.translate = (5, 6)
    driver.run_segmentation()
    assert list(viewer.layers) == layers
    assert compute_agreement(first_labels.data, ~make_off_center_disc()) > 0.99
    assert_aligned(first_labels, image)

    first_labels.paint((3, 3), 7)
    painted_data = first_labels.data.copy()
    second_labels = driver.run_segmentation()
    assert second_labels is not first_labels
    assert first_labels in viewer.layers
    assert first_labels.name in driver.message
    np.testing.assert_array_equal(first_labels.data, painted_data)
    assert second_labels.data.max() == 1

    dock_widget("Threshold").run_segmentation()
    assert get_layer_roles(viewer) == ["", "histogram", "labels (painted)", "labels"]


@pytest.mark.usefixtures("hidden_viewer")
def test_histogram_layer_varies_with_time_but_not_z_or_channel(viewer, dock_widget):
    truth = np.broadcast_to(make_moving_disc(3)[:, None], (3, 5, 64, 80))
    gains = np.uint16([1, 2, 3]).reshape(3, 1, 1, 1, 1)
    pixels = np.stack([render_classes(truth), render_classes(0 * truth)], 1) * gains
    viewer.add_image(pixels, name="cells", axis_labels=tuple("tczyx"), scale=(10, 1, 2, 1, 1))
    viewer.dims.point = (20, 1, 8, 0, 0)
    ranges = viewer.dims.range[:3]
    driver = dock_widget("Threshold")
    driver.widget.channel.value = 0
    labels = driver.run_segmentation()
    histogram = viewer.layers["cells histogram"]
    histogram.visible = True
    labels.visible = True
    assert viewer.dims.range[:3] == ranges
    assert viewer.dims.point[:3] == (20, 1, 8)
    rgb_images = []
    for t, c, z in [(0, 0, 0), (0, 1, 4), (2, 1, 4)]:
        viewer.dims.set_point((0, 1, 2), (10 * t, c, 2 * z))
        assert compute_agreement(labels._slice.image.raw, truth[t, z]) > 0.99
        rgb_images.append(histogram._slice.image.raw)
    assert rgb_images[0].std() > 0
    np.testing.assert_array_equal(rgb_images[0], rgb_images[1])
    assert (rgb_images[0] != rgb_images[2]).any()


def test_labels_of_multiscale_level_align_with_image(viewer, dock_widget):
    pixels = render_classes(make_off_center_disc((128, 160), (60, 90), 28))
    image = viewer.add_image([pixels, pixels[::2, ::2]], name="cells", **LAYER_TRANSFORM)
    driver = dock_widget("Threshold")
    assert driver.run_segmentation().data.shape == (128, 160)
    driver.widget.level.value = 1
    labels = driver.run_segmentation()
    assert compute_agreement(labels.data, make_off_center_disc()) > 0.99
    np.testing.assert_allclose(labels.data_to_world((10, 20)), image.data_to_world((20.5, 40.5)))


def test_invalid_inputs_report_errors_and_next_run_succeeds(viewer, dock_widget):
    driver = dock_widget()
    widget = driver.widget
    driver.click_button(widget.run)
    assert "no image" in driver.message
    image = viewer.add_image(render_classes(make_off_center_disc()), name="cells")
    for field, invalid_value, expected_text in [
        (widget.axes, "TYX", "3 letters"),
        (widget.axes, "QX", "unknown letter"),
        (widget.window, "wide", "Window cannot be 'wide'"),
        (widget.spacing, (1, 0), "greater than 0"),
    ]:
        valid_value = field.value
        field.value = invalid_value
        driver.click_button(widget.run)
        assert expected_text in driver.message
        field.value = valid_value
    image.data = np.full((64, 80), np.nan, np.float32)
    driver.click_button(widget.run)
    assert "NaN" in driver.message
    assert len(viewer.layers) == 1
    image.data = render_classes(make_off_center_disc())
    assert compute_agreement(driver.run_segmentation().data, make_off_center_disc()) > 0.99


def test_image_field_keeps_renamed_layer_and_excludes_outputs(viewer, dock_widget):
    image = viewer.add_image(render_classes(make_off_center_disc()), name="cells")
    other_image = viewer.add_image(render_classes(make_off_center_disc()), name="other")
    driver = dock_widget()
    driver.widget.image.value = image
    driver.widget.thresholds.value = (150,)
    labels = driver.run_segmentation()
    image.name = "renamed"
    assert driver.widget.image.value is image
    assert driver.widget.thresholds.value == (150,)
    assert set(driver.widget.image.choices) == {image, other_image}
    driver.click_button(driver.widget.run)
    assert viewer.layers[-1] is labels
    driver.widget.image.value = other_image
    assert driver.widget.thresholds.value is None


@pytest.mark.usefixtures("hidden_viewer")
def test_demo_docks_widget_and_adds_labels_layer(viewer, qtbot):
    WidgetDriver(viewer, run_demo_widget(viewer), qtbot).wait_until_idle()
    assert viewer.layers[-1].name.endswith("labels")
    assert viewer.layers[-1].data.any()
