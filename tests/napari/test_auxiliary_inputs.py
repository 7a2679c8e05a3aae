"""Masks, scribbles, flat fields and additional channels that are read from layers."""

import numpy as np
import pytest
from phantoms import compute_agreement, make_moving_disc, make_off_center_disc, render_classes
from viewer_driver import LAYER_TRANSFORM, assert_aligned

import napari_gmm as gmm


def test_labels_mask_is_resampled_and_rejected_if_extent_differs(viewer, dock_widget):
    image = viewer.add_image(render_classes(make_off_center_disc()), name="cells", scale=(2, 2))
    mask = np.zeros((64, 80), np.uint8)
    mask[:30] = 3
    untransformed_mask = viewer.add_labels(mask)
    downsampled_mask = viewer.add_labels(mask[::2, ::2], scale=(4, 4), translate=(1, 1))
    translated_mask = viewer.add_labels(mask, scale=(2, 2), translate=(30, 0), name="translated")
    driver = dock_widget()
    for layer in (untransformed_mask, downsampled_mask):
        driver.widget.mask.value = layer
        np.testing.assert_array_equal(
            driver.run_segmentation().data, gmm.local_gmm(image.data, mask=mask).labels
        )
    driver.widget.mask.value = translated_mask
    driver.click_button(driver.widget.run)
    assert "'translated'" in driver.message
    assert "same ground" in driver.message


def test_output_labels_used_as_mask_are_not_overwritten(viewer, dock_widget):
    viewer.add_image(
        render_classes(2 * make_off_center_disc(radius=25) + make_off_center_disc(radius=10)),
        name="cells",
    )
    threshold_driver = dock_widget("Threshold")
    threshold_driver.widget.thresholds.value = (200,)
    mask = threshold_driver.run_segmentation()
    driver = dock_widget()
    driver.widget.mask.value = mask
    driver.widget.bias.value = False
    driver.widget.thresholds.value = (350,)
    labels = driver.run_segmentation()
    assert driver.widget.mask.value is mask
    assert compute_agreement(mask.data, make_off_center_disc(radius=25)) > 0.99
    assert compute_agreement(labels.data, make_off_center_disc(radius=10)) > 0.99


def test_shapes_mask_is_read_in_world_coordinates(viewer, dock_widget):
    truth = make_moving_disc(3)
    image = viewer.add_image(
        render_classes(truth), name="cells", scale=(1, 2, 0.5), translate=(0, 10, 20)
    )
    corners = [(1, 5, 10), (1, 5, 70), (1, 45, 70), (1, 45, 10)]
    shapes = viewer.add_shapes([[image.data_to_world(corner) for corner in corners]])
    driver = dock_widget()
    driver.widget.background.value = "none"
    driver.widget.mask.value = shapes
    expected_mask = np.zeros(truth.shape, bool)
    expected_mask[:, 5:46, 10:71] = True
    np.testing.assert_array_equal(driver.run_segmentation().data > 0, expected_mask)

    shapes.add_ellipses([[image.data_to_world((2, y, x)) for _, y, x in corners]])
    labels = driver.run_segmentation().data
    y, x = np.indices((64, 80))
    assert not labels[0].any()
    np.testing.assert_array_equal(labels[1] > 0, expected_mask[1])
    assert compute_agreement(labels[2] > 0, np.hypot((y - 25) / 20.5, (x - 40) / 30.5) < 1) > 0.99


def test_scribbles_determine_label_of_intermediate_intensity(viewer, dock_widget):
    bands = np.broadcast_to(np.arange(80) * 3 // 80, (64, 80))
    image = viewer.add_image(render_classes(bands), name="cells", **LAYER_TRANSFORM)
    driver = dock_widget()
    driver.widget.bias.value = False
    driver.click_button(driver.widget.new_scribbles)
    scribbles = driver.widget.scribbles.value
    assert_aligned(scribbles, image)
    assert (viewer.layers.selection.active, scribbles.mode) == (scribbles, "paint")
    scribbles.brush_size = 9
    scribbles.paint((30, 12), 1)
    scribbles.paint((30, 68), 2)
    for middle_label in (1, 2):
        scribbles.paint((30, 40), middle_label)
        assert compute_agreement(driver.run_segmentation().data, bands > 2 - middle_label) > 0.97
        assert (viewer.layers.selection.active, scribbles.mode) == (scribbles, "paint")


def test_flat_field_replaces_estimated_bias_field(viewer, dock_widget):
    gain = np.linspace(0.3, 1.7, 80, dtype=np.float32) * np.ones((64, 1), np.float32)
    flat_field = viewer.add_image(gain)
    viewer.add_image(render_classes(make_moving_disc(2)) * gain, name="cells")
    driver = dock_widget()
    driver.widget.flat_field.value = flat_field
    assert compute_agreement(driver.run_segmentation().data, make_moving_disc(2)) > 0.99
    np.testing.assert_allclose(viewer.layers["cells bias"].data[1], gain, rtol=1e-3)


@pytest.mark.usefixtures("hidden_viewer")
def test_channel_layers_and_rgb_image_are_segmented_jointly(viewer, dock_widget):
    left_disc = make_off_center_disc(center=(30, 20))
    right_disc = make_off_center_disc(center=(30, 60))
    t2_layer = viewer.add_image(
        render_classes(right_disc, 1) * np.uint16(2), name="t2", **LAYER_TRANSFORM
    )
    t1_layer = viewer.add_image(render_classes(left_disc), name="t1", **LAYER_TRANSFORM)
    driver = dock_widget()
    driver.widget.classes.value = 3
    driver.widget.channels.value = [t2_layer]
    expected = gmm.local_gmm(
        np.stack([t1_layer.data, t2_layer.data]), axes="CYX", spacing=(2, 1), classes=3
    )
    np.testing.assert_array_equal(driver.run_segmentation().data, expected.labels)
    assert compute_agreement(expected.labels > 0, left_disc | right_disc) > 0.99
    np.testing.assert_array_equal(viewer.layers["t1 bias"].data, expected.bias[0])
    assert viewer.dims.ndim == 2
    np.testing.assert_array_equal(driver.show_all_components("bias").data, expected.bias)
    assert_aligned(viewer.layers["t1 bias"], t1_layer)

    rgb_image = np.stack(
        [
            render_classes(left_disc),
            render_classes(right_disc, 1),
            render_classes(0 * left_disc, 2),
        ],
        -1,
    ).astype(np.uint8)
    image = viewer.add_image(rgb_image, name="stain", **LAYER_TRANSFORM)
    driver.widget.image.value = image
    assert driver.widget.axes.value == "YXS"
    labels = driver.run_segmentation()
    assert {labels.data[2, 2], labels.data[30, 20], labels.data[30, 60]} == {0, 1, 2}
    for role in ("labels", "bias", "membership"):
        assert_aligned(viewer.layers[f"stain {role}"], image)
    driver.widget.classes.value = 2
    driver.widget.channel.value = 1
    assert compute_agreement(driver.run_segmentation().data, right_disc) > 0.99
    assert not viewer.layers["stain bias"].rgb
