from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from daod.data import Dataset, Sample, open_dataset
from daod.loading.examples import load_example, with_at_most
from daod.loading.images import as_tensor
from daod.loading.loader import Batches, loading
from daod.loading.sampler import Crop, CropSampler, ImageSettings, vanishing_objects
from daod.methods import Rpa, Teacher
from daod.methods.sizes import TYPICAL
from tests import trees

CPU = torch.device("cpu")


def sampler_of(folder, short_side, long_side, **settings):
    detector = replace(Rpa().detector(), short_side=short_side, long_side=long_side)
    return CropSampler(open_dataset(folder), ImageSettings(**settings), detector, seed=[0])


def test_boxes_past_the_border_stay_inside_when_flipped(tmp_path):
    (sample,) = open_dataset(trees.voc(tmp_path, "a", [("car", (-1, 5, 30, 25)), ("car", (60, 5, 101, 25))])).samples
    plain, flipped = (load_example(sample, Crop(0, flip, (100, 50), (0, 0, 100, 50))) for flip in (False, True))
    assert plain.boxes.tolist() == [[0, 5, 30, 25], [60, 5, 100, 25]]
    assert flipped.boxes.tolist() == [[70, 5, 100, 25], [0, 5, 40, 25]]
    assert torch.equal(flipped.pixels.flip(2), plain.pixels)


def test_a_crop_drops_a_flattened_box_and_ignores_a_sliver(tmp_path):
    objects = [("car", (0, 5, 20, 25)), ("car", (0, 30, 24, 40)), ("person", (40, 10, 50, 35))]
    (sample,) = open_dataset(trees.coco(tmp_path, "a", objects)).samples
    found = load_example(sample, Crop(0, False, (200, 100), (40, 0, 140, 100)))
    assert found.boxes.tolist() == [[0, 60, 8, 80], [40, 20, 60, 70]]
    assert (found.is_object.tolist(), found.labels[1]) == ([False, True], 1)


def test_resizing_a_window_alone_gives_that_part_of_the_resized_image():
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 140, 3), dtype=np.uint8))
    for size in ((70, 45), (203, 131)):
        whole = torch.from_numpy(np.array(image.resize(size, Image.Resampling.BILINEAR))).permute(2, 0, 1)
        assert (as_tensor(image, size, (11, 7, 60, 40)).int() - whole[:, 7:40, 11:60]).abs().max() <= 1


def test_given_proposals_follow_the_crop(tmp_path):
    (sample,) = open_dataset(trees.coco(tmp_path, "a")).samples
    sample = replace(sample, proposals=np.array([[0.0, 0, 9, 9], [30, 5, 40, 25]]))
    assert load_example(sample, Crop(0, True, (200, 100), (40, 0, 140, 100))).proposals.tolist() == [[60, 10, 80, 50]]


def test_a_cap_on_objects_keeps_other_ones_in_each_epoch(tmp_path):
    trees.coco(tmp_path, "a", [("car", (left, 5, left + 9, 25)) for left in range(0, 90, 10)])
    sampler = sampler_of(tmp_path, 50, 100, batch_size=1, max_objects=2)
    example = load_example(sampler.dataset.samples[0], Crop(0, False, (100, 50), (0, 0, 100, 50)))
    assert len({tuple(with_at_most(2, example, seed).boxes[:, 0]) for seed in range(9)}) > 5
    batches = [Batches(sampler, None, 1).load(epoch).truth for epoch in range(9)]
    assert {int(truth.valid.sum()) for truth in batches} == {2}
    assert not any(truth.ignored.any() for truth in batches)
    assert len({truth.boxes[0, :, 0].sum().item() for truth in batches}) > 4


@pytest.mark.parametrize("workers", [0, 2])
def test_boxes_stay_on_their_pixels_and_each_epoch_shows_every_image(workers, tmp_path):
    trees.voc(tmp_path, "abc", [("car", (60, 10, 80, 30))])
    for path in (tmp_path / "JPEGImages").iterdir():
        picture = Image.new("RGB", trees.SIZE)
        picture.paste("white", (60, 10, 80, 30))
        picture.save(path, quality=100)
    sampler = sampler_of(tmp_path, 50, 150, batch_size=3, zooms=(1, 2), crop=(64, 60))
    with loading(Batches(sampler, None, 1), range(5), CPU, workers) as batches:
        for number, (images, truth, *_) in enumerate(batches):
            assert sorted(sampler.crop(position).sample for position in sampler.positions(number)) == [0, 1, 2]
            for pixels, (height, width), boxes in zip(images.pixels, images.sizes, truth.boxes, strict=True):
                white = (pixels[0, :height, :width] > 127).nonzero().flip(1)
                assert [*white.amin(0), *white.amax(0) + 1] == pytest.approx(boxes[0].tolist(), abs=1)
    assert number == 4
    assert {sampler.crop(position).size for position in range(15)} == {(100, 50), (150, 75)}


def test_images_of_many_sizes_come_in_a_few_shapes_and_those_of_one_size_are_not_padded(tmp_path):
    random = np.random.default_rng(0)
    (tmp_path / "mixed").mkdir()
    for number in range(60):
        Image.new("RGB", tuple(random.integers(60, 200, 2))).save(tmp_path / f"mixed/{number}.png")
    mixed = Batches(None, sampler_of(tmp_path / "mixed", 64, 300, batch_size=2, zooms=(0.8, 1, 1.3)), 1)
    shapes = {mixed.load(number).target.pixels.shape[2:] for number in range(60)}
    assert max(len(set(sides)) for sides in zip(*shapes, strict=True)) <= 4
    alike = Batches(sampler_of(trees.voc(tmp_path / "alike", "ab"), 67, 300, batch_size=2), None, 1).load(0).source
    assert (alike.padded, alike.pixels.shape) == (False, (2, 3, 67, 134))


def sampler_of_boxes(images, **settings):
    """`images` has the width, the height, the side of the objects and their labels for each image."""
    samples = []
    for width, height, side, labels in images:
        boxes = np.tile([width / 2, height / 2, width / 2 + side, height / 2 + side], (len(labels), 1))
        samples.append(Sample(0, Path(), width, height, boxes, np.array(labels), np.zeros(len(labels), int)))
    dataset = Dataset(Path(), "", samples, ("common", "rare"))
    method = Teacher(scale="small", sizes=replace(TYPICAL, width=640, height=360, small=20))
    return CropSampler(dataset, ImageSettings(batch_size=1, **settings), method.detector(), seed=[0])


@pytest.mark.parametrize(("class_balance", "share"), [(0, 1 / 10), (1, 1 / 4), (0.5, 7 / 40)])
def test_a_rare_class_is_drawn_by_the_fourth_root_of_its_objects(class_balance, share):
    sampler = sampler_of_boxes([(640, 360, 20, [1]), *[(640, 360, 20, [0] * 9)] * 9], class_balance=class_balance)
    assert np.mean([sampler.crop(position).sample == 0 for position in range(2000)]) == pytest.approx(share, abs=0.025)


def test_an_odd_large_image_is_enlarged_only_if_its_objects_would_vanish():
    images = [(640, 360, 20, [0]), (3840, 2160, 120, [0]), (3840, 2160, 18, [0])]
    sampler = sampler_of_boxes(images, crop=(320, 192))
    sizes = {crop.sample: crop.size for crop in map(sampler.crop, range(3))}
    assert sizes == {0: (640, 360), 1: (640, 360), 2: (5760, 3240)}
    assert vanishing_objects(sampler.dataset, sampler.detector, sampler.settings) == 0
    assert vanishing_objects(sampler.dataset, sampler.detector, replace(sampler.settings, crop=None)) == 1
