"""The fields of a result, scribbles, previews and streaming."""

import subprocess
import sys
from functools import partial
from threading import Event
from unittest import mock

import numpy as np
import pytest
from phantoms import (
    compute_dice,
    count_chunk_reads,
    make_ellipsoid,
    render_movie,
    render_shaded,
    render_uint16,
)

import napari_gmm as gmm
from napari_gmm._core.tile import Tile
from napari_gmm._execution import fitter, outputs

DISC = make_ellipsoid((72, 90))
IMAGE = render_shaded(DISC)


def test_package_import_defers_heavy_dependencies():
    code = "import sys, napari_gmm as g; g.load_settings; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numba", "dask", "napari", "qtpy", "scipy"} & set(modules)


@pytest.mark.parametrize(
    ("background", "labels", "means"),
    [("dark", (0, 1), (1e3, 2e3)), ("bright", (0, 1), (2e3, 1e3)), ("none", (1, 2), (1e3, 2e3))],
)
def test_records_are_in_label_order_with_exact_sizes(run, background, labels, means):
    mask = make_ellipsoid(DISC.shape, 0.5)
    image = render_uint16(DISC).astype(float)
    image[30, :] = np.nan
    result = run(image, mask=mask, background=background)
    record = result.frames[0]
    included = mask & np.isfinite(image)
    assert (record.status, record.labels, record.excluded) == ("ok", labels, (~included).sum())
    assert record.sizes == tuple(
        (np.asarray(result.labels)[included] == label).sum() for label in labels
    )
    np.testing.assert_allclose(record.means.ravel(), means, rtol=0.05)


def test_uncertainty_is_one_minus_top_membership_difference():
    image = IMAGE + 900 * make_ellipsoid(DISC.shape, 0.15)
    result = gmm.local_gmm(image, classes=3, mask=make_ellipsoid(DISC.shape, 0.5))
    sorted_memberships = np.sort(result.memberships, axis=0)
    expected = np.where(
        make_ellipsoid(DISC.shape, 0.5), 1 - (sorted_memberships[-1] - sorted_memberships[-2]), 0
    )
    np.testing.assert_allclose(result.uncertainty, expected, atol=1e-6)
    assert result.uncertainty.max() > 0.5


def test_edge_pixels_are_near_object_boundary():
    edges = gmm.threshold(render_uint16(DISC)).edges > 0
    boundary = make_ellipsoid(DISC.shape, 0.37) & ~make_ellipsoid(DISC.shape, 0.23)
    assert (edges & boundary).sum() > max(50, 0.9 * edges.sum())


def test_stack_has_one_histogram_per_frame(method):
    result = method(np.stack([IMAGE, IMAGE * 10]), axes="IYX")
    dim, bright = result.histogram
    assert bright.thresholds == pytest.approx(10 * dim.thresholds, rel=0.01)
    np.testing.assert_array_equal(method(IMAGE).histogram.counts, dim.counts)


def test_multichannel_outputs_preserve_image_axes():
    image = np.stack([np.stack([IMAGE, IMAGE // 2], axis=1)] * 3)
    result = gmm.local_gmm(image, axes="TYCX", bias=False)
    assert result.layout("corrected").axes == "TYCX"
    np.testing.assert_allclose(result.corrected, image, rtol=1e-5)
    assert result.memberships.shape == (2, 3, *DISC.shape)


def test_flat_field_is_divided_out_and_returned_as_bias(run):
    illumination = np.tile(np.repeat([0.4, 1.6], 9), 5) * np.ones((72, 1))
    result = run(render_uint16(DISC) * illumination, flat_field=3000 * illumination)
    assert compute_dice(result.labels, DISC) > 0.97
    np.testing.assert_allclose(result.bias, illumination, rtol=1e-5)
    np.testing.assert_allclose(result.corrected, render_uint16(DISC), rtol=1e-4)
    with pytest.raises(gmm.InputError, match="flat_field"):
        result.model.apply(IMAGE)


def test_scribble_values_above_uint8_preserve_labels():
    scribbles = np.zeros(DISC.shape, np.int64)
    scribbles[2, :20] = 1
    scribbles[36, 40:50] = 2
    large = gmm.local_gmm(IMAGE, scribbles=scribbles * 256)
    np.testing.assert_array_equal(large.labels, gmm.local_gmm(IMAGE, scribbles=scribbles).labels)


def test_memberships_are_computed_once_on_first_access(method, monkeypatch):
    apply_fit = mock.Mock(wraps=outputs.apply_fit)
    monkeypatch.setattr(outputs, "apply_fit", apply_fit)
    result = method(IMAGE)
    assert result.frames[0].status == "ok"
    assert result.memberships is result.memberships
    assert [call.args[4] for call in apply_fit.call_args_list] == [["labels"], ["memberships"]]


def test_mask_is_copied_and_modified_image_raises_input_error(method):
    image = IMAGE.copy()
    mask = make_ellipsoid(DISC.shape, 0.5)
    result = method(image, mask=mask)
    mask[:] = True
    assert not result.memberships[:, 0, 0].any()
    image[:] = image[::-1]
    assert result.frames[0].sizes[1] == result.labels.sum()
    assert result.model.fits
    with pytest.raises(gmm.InputError, match="changed since"):
        _ = result.uncertainty


@pytest.mark.parametrize("time", [None, "independent", "shared", "smooth"])
def test_preview_matches_full_result(method, tiles, time):
    movie = render_movie(5)
    expected = method(movie, axes="TYX", time=time)
    tiles()
    lazy = gmm.prepare(movie, expected.settings)
    region = np.s_[7:41, 30:77]
    preview = lazy.preview(3, region, ["labels", "memberships"])
    np.testing.assert_array_equal(preview["labels"], expected.labels[3][region])
    np.testing.assert_array_equal(preview["memberships"], expected.memberships[:, 3, 7:41, 30:77])


def test_preview_and_threshold_change_reuse_sample(method, monkeypatch):
    result = method(render_uint16(DISC))
    monkeypatch.setattr(fitter, "sample_tile", None)
    assert result.preview(0, np.s_[30:40, 40:50])["labels"].all()
    higher = result.with_settings(result.settings.model_copy(update={"thresholds": (2600,)}))
    assert not higher.preview()["labels"].any()
    assert higher.record().thresholds == (2600,)


def test_stream_delivers_selected_blocks_in_order(method):
    movie = render_movie(5)
    lazy, reads = count_chunk_reads(movie, (1, -1, -1))
    result = method(lazy, axes="TYX", time="independent")
    target = np.full(movie.shape, 9, np.uint8)
    delivered_frames = []
    progress_calls = []
    result.stream(
        {"labels": target},
        lambda block, _: delivered_frames.append(block.frame),
        blocks=[result.blocks[index] for index in (3, 0, 4)],
        progress=lambda *step: progress_calls.append(step),
    )
    assert (delivered_frames, progress_calls) == ([(3,), (0,), (4,)], [(1, 3), (2, 3), (3, 3)])
    assert (target[1:3] == 9).all()
    np.testing.assert_array_equal(target[3], method(movie[3]).labels)
    assert sorted(reads) == [(0, 0, 0), (3, 0, 0), (4, 0, 0)]


def test_cancel_stops_sampling_of_tiled_frame(method, tiles):
    tiles(4096)
    lazy, reads = count_chunk_reads(np.tile(IMAGE, (8, 8)), 64)
    cancel = Event()
    with pytest.raises(gmm.Cancelled):
        method(lazy, threads=1).stream(["labels"], progress=lambda *_: cancel.set(), cancel=cancel)
    assert 0 < len(reads) <= 4


@pytest.mark.parametrize("threads", [1, 2])
def test_cancel_stops_between_subtiles_of_one_block(monkeypatch, threads):
    cancel = Event()
    result = gmm.prepare(np.tile(IMAGE, (24, 24)), gmm.ThresholdSettings(), threads=threads)
    result.fit()
    get_subtile = Tile.get_subtile
    subtile_cores = []

    def cancel_at_first_subtile(tile, core, halo):
        subtile_cores.append(core)
        cancel.set()
        return get_subtile(tile, core, halo)

    monkeypatch.setattr(Tile, "get_subtile", cancel_at_first_subtile)
    assert len(result.blocks) == 1
    for compute in (partial(result.stream, ["labels"]), result.preview):
        cancel.clear()
        subtile_cores.clear()
        with pytest.raises(gmm.Cancelled):
            compute(cancel=cancel)
        assert 0 < len(subtile_cores) <= 2 * threads


@pytest.mark.parametrize("time", [None, "independent", "smooth"])
def test_checkpoints_skip_only_unchanged_blocks(method, time):
    movie = render_movie(10)
    checkpoints = {}
    target = np.zeros((10, 64, 80), np.uint8)
    settings = method(movie[:1], axes="TYX", time=time).settings
    gmm.prepare(movie, settings).stream({"labels": target}, checkpoints=checkpoints)
    checkpoints[4] = checkpoints[4][:-5]
    movie[9, 0, 0] += 1
    resumed = gmm.prepare(movie, settings)
    recomputed = []
    resumed.stream(
        {"labels": target}, lambda block, _: recomputed.append(block.index), checkpoints=checkpoints
    )
    assert {4, 9} <= set(recomputed) <= ({4, 9} if time != "smooth" else set(range(10)))
    fresh = gmm.segment(movie, settings)
    np.testing.assert_array_equal(target, fresh.labels)
    assert [frame.sizes for frame in resumed.frames] == [frame.sizes for frame in fresh.frames]
    assert resumed.model.to_json() == fresh.model.to_json()
