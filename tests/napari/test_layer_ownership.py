"""Layers that a run must preserve, and results that must remain valid after an error or edit."""

import numpy as np
import pytest
from phantoms import compute_agreement, make_moving_disc, make_off_center_disc, render_classes

import napari_gmm as gmm


def test_objects_layer_used_as_mask_is_preserved(viewer, dock_widget):
    viewer.add_image(
        render_classes(2 * make_off_center_disc(radius=25) + make_off_center_disc(radius=10)),
        name="cells",
    )
    driver = dock_widget("Threshold")
    driver.widget.thresholds.value = (200,)
    driver.run_segmentation()
    driver.click_button(driver.widget.measure.objects)
    mask = viewer.layers["cells objects"]
    expected_mask = mask.data.copy()
    driver.widget.mask.value = mask
    driver.widget.thresholds.value = None
    for _ in range(2):
        assert (
            compute_agreement(driver.run_segmentation().data, make_off_center_disc(radius=10))
            > 0.99
        )
        driver.click_button(driver.widget.measure.objects)
        assert driver.widget.mask.value is mask
    assert mask in viewer.layers
    np.testing.assert_array_equal(mask.data, expected_mask)


def test_run_preserves_input_layers_of_other_widget(viewer, dock_widget):
    viewer.add_image(render_classes(make_off_center_disc()), name="cells")
    driver = dock_widget()
    other_driver = dock_widget("Threshold")
    driver.widget.outputs["corrected"].value = True
    input_layers = [
        driver.run_segmentation(),
        viewer.layers["cells bias"],
        viewer.layers["cells corrected"],
    ]
    expected_arrays = [layer.data for layer in input_layers]
    fields = (other_driver.widget.mask, other_driver.widget.flat_field, other_driver.widget.image)
    for field, layer in zip(fields, input_layers, strict=True):
        field.value = layer
    driver.widget.outputs["bias"].value = False
    driver.run_segmentation()
    for field, layer, expected_array in zip(fields, input_layers, expected_arrays, strict=True):
        assert layer in viewer.layers
        assert field.value is layer
        assert layer.data is expected_array


@pytest.mark.parametrize("field_name", ["mask", "scribbles", "flat_field", "channels"])
def test_run_reports_error_after_input_layer_removal(viewer, dock_widget, field_name):
    is_labels = field_name in ("mask", "scribbles")
    add_layer = viewer.add_labels if is_labels else viewer.add_image
    layer = add_layer(np.ones((64, 80), np.uint8), name="auxiliary")
    viewer.add_image(render_classes(make_off_center_disc()), name="cells")
    driver = dock_widget()
    field = getattr(driver.widget, field_name)
    field.value = [layer] if field_name == "channels" else layer
    viewer.layers.remove(layer)
    viewer.add_points()
    driver.click_button(driver.widget.run)
    assert "'auxiliary' was removed" in driver.message
    assert "cells labels" not in viewer.layers
    field.value = [] if field_name == "channels" else None
    assert compute_agreement(driver.run_segmentation().data, make_off_center_disc()) > 0.99


def test_mask_field_resets_when_removed_with_image(viewer, dock_widget):
    viewer.add_image(render_classes(make_off_center_disc()))
    driver = dock_widget("Threshold")
    driver.widget.mask.value = viewer.add_labels(np.ones((64, 80), np.uint8))
    viewer.layers.clear()
    viewer.add_image(render_classes(make_off_center_disc()), name="cells")
    assert compute_agreement(driver.run_segmentation().data, make_off_center_disc()) > 0.99


def test_renamed_output_layers_are_measured_but_not_overwritten(viewer, dock_widget):
    viewer.add_image(render_classes(make_off_center_disc()), name="cells")
    driver = dock_widget()
    driver.run_segmentation().name = "run A"
    driver.click_button(driver.widget.measure.objects)
    for role in ("objects", "bias", "histogram"):
        viewer.layers[f"cells {role}"].name = f"{role} A"
    expected_arrays = {
        layer.name: layer.data for layer in viewer.layers if layer.name.endswith(" A")
    }
    driver.widget.background.value = "bright"
    driver.widget.outputs["histogram"].value = False
    assert compute_agreement(driver.run_segmentation().data, ~make_off_center_disc()) > 0.99
    assert len(expected_arrays) == 4
    for name, expected_array in expected_arrays.items():
        assert viewer.layers[name].data is expected_array


@pytest.mark.parametrize("frame_count", [1, 3])
def test_rendering_error_does_not_discard_labels(viewer, dock_widget, monkeypatch, frame_count):
    def raise_index_error(*_, **__):
        raise IndexError("empty curve")

    monkeypatch.setattr("PIL.ImageDraw.ImageDraw.line", raise_index_error)
    truth = make_moving_disc(frame_count).squeeze()
    viewer.add_image(render_classes(truth), name="cells")
    driver = dock_widget("Threshold")
    assert compute_agreement(driver.run_segmentation().data, truth) > 0.99
    assert frame_count > 1 or "histogram layer could not be rendered" in driver.message


@pytest.mark.usefixtures("hidden_viewer")
def test_class_slider_length_equals_class_count(viewer, dock_widget):
    viewer.add_image(render_classes(np.broadcast_to(np.arange(80) // 20, (64, 80))), name="cells")
    driver = dock_widget()
    driver.widget.bias.value = False
    driver.run_segmentation()
    driver.show_all_components("membership")
    assert viewer.dims.current_step[0] == 1
    for class_count in (2, 4, 3):
        driver.widget.classes.value = class_count
        driver.run_segmentation()
        assert viewer.dims.nsteps[0] == class_count


@pytest.mark.parametrize("channel_count", [1, 2])
def test_object_features_exclude_in_place_image_edit_after_run(viewer, dock_widget, channel_count):
    channel_layer = viewer.add_image(render_classes(make_off_center_disc(), 1))
    image = viewer.add_image(render_classes(make_off_center_disc()), name="cells")
    driver = dock_widget()
    driver.widget.channels.value = [channel_layer][: channel_count - 1]
    driver.run_segmentation()
    edited_pixels = render_classes(make_off_center_disc(center=(30, 15)))
    image.data[:] = edited_pixels
    channel_layer.data[:] = edited_pixels
    driver.click_button(driver.widget.measure.objects)
    if "cells objects" in viewer.layers:
        means = viewer.layers["cells objects"].features.filter(like="mean_intensity").iloc[1:]
        np.testing.assert_allclose(means, 200, atol=5)
    else:
        assert "changed" in driver.widget.measure.runner.message_label.value
    assert (
        compute_agreement(driver.run_segmentation().data, make_off_center_disc(center=(30, 15)))
        > 0.99
    )


def test_preview_updates_after_in_place_image_edit(viewer, dock_widget):
    image = viewer.add_image(render_classes(make_off_center_disc()), name="cells")
    driver = dock_widget("Threshold")
    driver.widget.preview.value = True
    driver.wait_until_idle()
    image.data[:] = render_classes(make_off_center_disc(center=(30, 15)))
    image.refresh()
    driver.wait_until_idle()
    expected = gmm.threshold(image.data).labels
    np.testing.assert_array_equal(viewer.layers["cells preview"].data, expected)
