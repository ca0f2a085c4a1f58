from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from daod.data import open_dataset
from daod.training.solver import Solver
from daod.training.views import Feed, View, ViewSettings, render
from tests import trees


def test_d3_boxes_past_the_border_stay_inside_when_flipped(tmp_path):
    (sample,) = open_dataset(trees.voc(tmp_path, "a", [("car", (-1, 5, 30, 25)), ("car", (60, 5, 101, 25))])).samples
    plain, flipped = (render(sample, View(0, flip, (100, 50), (0, 0, 100, 50))) for flip in (False, True))
    assert plain.objects.boxes.tolist() == [[0, 5, 30, 25], [60, 5, 100, 25]]
    assert flipped.objects.boxes.tolist() == [[70, 5, 100, 25], [0, 5, 40, 25]]
    assert torch.equal(flipped.image.flip(2), plain.image)


def test_d2_a_crop_drops_a_flattened_box_and_ignores_a_sliver(tmp_path):
    objects = [("car", (0, 5, 20, 25)), ("car", (0, 30, 24, 40)), ("person", (40, 10, 50, 35))]
    (sample,) = open_dataset(trees.coco(tmp_path, "a", objects)).samples
    found = render(sample, View(0, False, (200, 100), (40, 0, 140, 100))).objects
    assert (found.boxes.tolist(), found.labels.tolist(), found.ignored.tolist()) == (
        [[40, 20, 60, 70]],
        [1],
        [[0, 60, 8, 80]],
    )


def test_given_proposals_follow_the_view_and_a_cap_leaves_objects_out(tmp_path):
    (sample,) = open_dataset(trees.coco(tmp_path, "a", [("car", (30, 5, 40, 25)), ("car", (50, 5, 60, 25))])).samples
    sample = replace(sample, proposals=np.array([[0.0, 0, 9, 9], [30, 5, 40, 25]]))
    found = render(sample, View(0, True, (200, 100), (40, 0, 140, 100)), max_objects=1)
    assert (found.proposals.tolist(), len(found.objects.boxes), len(found.objects.ignored)) == (
        [[60, 10, 80, 50]],
        1,
        0,
    )


def test_boxes_stay_on_their_pixels_and_each_epoch_shows_every_image(tmp_path):
    trees.voc(tmp_path, "abc", [("car", (60, 10, 80, 30))])
    for path in (tmp_path / "JPEGImages").iterdir():
        (picture := Image.new("RGB", trees.SIZE)).paste("white", (60, 10, 80, 30))
        picture.save(path, quality=100)
    settings = ViewSettings(batch=3, short_sides=(50, 100), long_side=150, crop=(64, 48))
    with ThreadPoolExecutor(1) as pool:
        feed = Feed(open_dataset(tmp_path), settings, [0], pool)
        for step in range(5):
            assert sorted(view.sample for view in feed.views(step)) == [0, 1, 2]
            for image, objects, *_ in feed.examples(step, [step + 1], torch.device("cpu")):
                white = (image[0] > 127).nonzero().flip(1)
                assert [*white.amin(0), *white.amax(0) + 1] == pytest.approx(objects.boxes[0].tolist(), abs=1)
    assert {feed.view(position).size for position in range(15)} == {(100, 50), (150, 75)}


def test_the_papers_schedules():
    rpa, dapro = (
        Solver(kind="sgd", rate=1, weight_decay=0, decay="step"),
        Solver(kind="sgd", rate=1, weight_decay=0, warm_up=0.2),
    )
    assert [rpa.factor(step, 80_000) for step in (0, 49_999, 50_000)] == [1, 1, 0.1]
    assert [dapro.factor(step, 25_000) for step in (0, 2500, 5000, 24_999)] == pytest.approx([0.001, 0.5005, 1, 1])
