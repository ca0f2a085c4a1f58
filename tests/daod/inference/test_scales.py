"""Tiles, and the search for a target's scale."""

import math
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

import daod
from daod.adaptation.options import TrainOptions
from daod.adaptation.training import train
from daod.detector.weights import save_model
from daod.inference import batched
from daod.inference.found import Found
from daod.inference.object_scale import settings_for_target
from daod.inference.tiles import WHOLE_PIXELS, Tile, merged, tiles_of
from daod.model import Model
from tests import squares

FRAME, MOSAIC = (320, 180), (2560, 1440)


@pytest.fixture
def detector_for(make_run, monkeypatch):
    """A detector that sees images of this size at their own resolution."""

    def make(size, *, exact=True):
        if exact:
            monkeypatch.setattr(batched, "_detect_batch", squares.detect_batch)
        detector = make_run("teacher").start().eval()
        own = detector.settings
        rpn = replace(own.rpn, anchor_sizes=(12, 20, 30, 60, 100, 200))
        head = replace(own.head, max_detections=1000 if exact else 5)
        sides = {"short_side": min(size), "long_side": 4 * min(size), "image_size": size}
        return detector.with_settings(replace(own, rpn=rpn, head=head, **sides))

    return make


@pytest.mark.parametrize(
    ("usual", "size", "side"),
    [
        (FRAME, MOSAIC, 20),  # a wider view
        (FRAME, MOSAIC, 400),  # the same view in finer detail
        (MOSAIC, MOSAIC, 20),
        (MOSAIC, MOSAIC, 170),
        (MOSAIC, FRAME, 40),  # a piece of the usual image
    ],
)
def test_every_object_is_found_once_and_whole(usual, size, side, detector_for):
    truth = squares.grid(size, side, step=side + 77)
    (found,) = Model(detector_for(usual)).predict(squares.picture(size, truth))
    overlaps = box_iou(torch.from_numpy(truth), found["boxes"])
    assert (overlaps.amax(1) > 0.8).all()
    assert len(found["boxes"]) == len(truth)


def test_the_scale_with_more_confident_detections_for_its_size_keeps_its_scores():
    """Both scales find one object. The finer one had 16 times as many pixels along a side to find it in."""
    tiles = [Tile((side, side), (0, 0, side, side), (0, 0, side, side)) for side in (100, 1600)]
    parts = [Found(np.array([[left, 0.0, left + 9, 9]]), np.zeros(1, int), np.array([0.8])) for left in (0, 50)]
    assert merged(parts, tiles, 0.5, 9).scores.tolist() == pytest.approx([0.8, 0.8 / 2**1.25])


@pytest.mark.parametrize("size", [(12_000, 9000), (50_000, 200), (1601, 1500)])
def test_tiles_stay_small_and_their_cores_cover_the_image_once(size, detector_for):
    tiles = tiles_of(*size, detector_for(size if min(size) > 200 else FRAME).settings)
    finest = [tile for tile in tiles if tile.size == max(tile.size for tile in tiles)]
    windows, cores = (np.array([getattr(tile, name) for tile in finest]) for name in ("window", "core"))
    assert (windows[:, 2:] - windows[:, :2]).prod(1).max() <= WHOLE_PIXELS
    assert (cores[:, 2:] - cores[:, :2]).prod(1).sum() == np.prod(finest[0].size)
    assert torch.equal(box_iou(*[torch.from_numpy(cores)] * 2) > 0, torch.eye(len(cores), dtype=torch.bool))
    assert [*cores[:, :2].min(0), *cores[:, 2:].max(0)] == [0, 0, *finest[0].size]


def test_images_near_the_usual_size_and_small_ones_are_seen_once(detector_for):
    settings = detector_for(FRAME).settings
    assert not any(tiles_of(*size, settings) for size in (FRAME, (480, 270), (180, 320), (32, 18)))


def test_a_real_network_gives_a_large_image_more_room_unless_the_user_limits_it(detector_for, tmp_path):
    save_model(detector_for(FRAME, exact=False), tmp_path / "model.safetensors")
    images = [squares.picture(size, squares.grid(size, 20, 50)) for size in (FRAME, (640, 360), FRAME)]
    for options, counts in (({}, [5, 20, 5]), ({"tiles": False}, [5, 5, 5]), ({"max_detections": 4}, [4, 4, 4])):
        found = daod.load(tmp_path, **options).predict(images)
        assert [len(one["scores"]) for one in found] == counts


@pytest.mark.parametrize(
    ("size", "side", "zoom"),
    [
        (FRAME, 24, 1),
        (FRAME, 8, 3),
        (FRAME, 6, 4),
        (FRAME, 16, 1.5),
        (FRAME, 72, 1 / 3),
        (FRAME, 30, 1),
        ((1280, 720), 24, 1),
    ],
)
def test_the_target_is_resized_until_its_objects_are_as_large_as_the_sources(size, side, zoom, detector_for, tmp_path):
    source = squares.dataset(tmp_path / "source", FRAME, squares.grid(FRAME, 24, 60))
    target = squares.dataset(tmp_path / "target", size, squares.grid(size, side, side + 15)).unlabelled()
    settings = settings_for_target(detector_for(FRAME), source, target, half=False)
    assert (settings.image_size, settings.usual_zoom) == (size, pytest.approx(zoom, rel=0.06))


def test_a_target_whose_small_objects_are_hidden_is_not_shrunk(detector_for, tmp_path):
    small, large = squares.grid((200, 180), 16, 40), np.array([[210.0, 5, 290, 85], [210, 95, 290, 175]])
    source = squares.dataset(tmp_path / "source", FRAME, np.concatenate([small[:8], large]))
    target = squares.dataset(tmp_path / "target", FRAME, large, count=8).unlabelled()
    assert settings_for_target(detector_for(FRAME), source, target, half=False).usual_zoom == 1


@pytest.mark.parametrize(("trial_pixels", "tried"), [(math.inf, (2, 2)), (640 * 360 * 2, (2, 1)), (0, (1, 1))])
def test_a_target_in_which_nothing_is_found_keeps_its_size_and_is_seldom_enlarged(
    trial_pixels, tried, detector_for, tmp_path, monkeypatch
):
    source = squares.dataset(tmp_path / "source", FRAME, squares.grid(FRAME, 24, 60))
    empty = squares.dataset(tmp_path / "target", FRAME, np.zeros((0, 4)), count=8).unlabelled()
    detector, detect_batch = detector_for(FRAME), Mock(wraps=squares.detect_batch)
    monkeypatch.setattr(batched, "_detect_batch", detect_batch)
    assert settings_for_target(detector, source, empty, half=False, trial_pixels=trial_pixels).usual_zoom == 1
    heights = Counter(image.pixels.shape[1] for call in detect_batch.call_args_list for image in call.args[0])
    assert (heights[180], heights[360], heights[720]) == (8, *tried)


def test_the_teachers_stage_crops_the_target_around_its_objects_and_the_model_keeps_the_scale(
    make_run, monkeypatch, tmp_path
):
    monkeypatch.setattr(batched, "_detect_batch", squares.detect_batch)
    source = squares.dataset(tmp_path / "source", FRAME, squares.grid(FRAME, 20, 60))
    in_a_corner = squares.grid((45, 45), 10, 20)
    target = squares.dataset(tmp_path / "target", FRAME, in_a_corner)
    overrides = ("random_crops=0", "zooms=1", "target_search.searched_share=100")
    run = replace(make_run("teacher", source=source, overrides=overrides), target=target)
    trainer = run.trainer(run.start(), 1)
    trainer.techniques["target_search"].start()
    crops = [trainer.context.target.crop(position) for position in range(20)]
    assert all(crop.size[1] == pytest.approx(360, abs=9) and max(crop.window[:2]) < 60 for crop in crops)
    assert trainer.context.batches(source=False, target=True).load(0).target_truth is None

    run.train("test")
    assert daod.load(run.checkpoints[-1]).detector.settings.short_side == crops[0].size[1]


def test_without_a_source_a_wider_view_keeps_its_detail(detector_for, tmp_path):
    target = squares.dataset(tmp_path / "target", (1280, 720), squares.grid((1280, 720), 24, 90)).unlabelled()
    assert settings_for_target(detector_for(FRAME), target, target, half=False).usual_zoom == 1


def test_training_says_how_many_boxes_vanish_in_resizing(weights, tmp_path, capsys):
    source = squares.dataset(tmp_path / "source", MOSAIC, np.array([[0.0, 0, 20, 20], [500, 500, 900, 900]]), count=1)
    options = TrainOptions(method="rpa-source-only", source=(source.path,), out=tmp_path / "out", scale="demo", steps=2)
    train(replace(options, weights=weights["rpa"]), source, source)
    assert "1 of them have a side under 4 pixels" in capsys.readouterr().err
