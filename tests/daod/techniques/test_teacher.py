import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from daod.data import Dataset, Sample
from daod.methods import Sizes, Teacher
from daod.methods.sizes import TYPICAL, Resolution
from daod.methods.teacher import TARGET_COLOURS
from daod.techniques.distillation import Distillation
from daod.techniques.ema import MovingAverage
from tests.steps import first_batch, seen_step, take_step


@pytest.mark.parametrize("weight_on_host", [True, False])
def test_a_moving_average_survives_a_checkpoint_and_skips_a_bad_step(weight_on_host, monkeypatch):
    """The second form is the one that a GPU takes."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", weight_on_host)
    average, rule, loaded = torch.zeros(1), MovingAverage(0.5), MovingAverage(0.5)
    rule.update([average], [torch.tensor([8.0])], torch.tensor(True))
    loaded.load_state_dict(rule.state_dict())
    for value, applied in ((4.0, True), (100.0, False), (2.0, True)):
        loaded.update([average], [torch.tensor([value])], torch.tensor(applied))
    assert (average.item(), loaded.updates) == (4, 3)


def test_the_average_goes_on_through_the_stages_and_is_the_model(make_run):
    run = make_run("teacher", steps=100)
    model, (first, last) = run.train("test").state_dict(), map(load_file, run.checkpoints)
    assert (first["techniques.ema.rule.updates"], last["techniques.ema.rule.updates"]) == (50, 100)
    assert not torch.equal(first["techniques.ema.average.rpn.conv.weight"], first["rpn.conv.weight"])
    assert all(torch.equal(tensor, last[f"techniques.ema.average.{name}"]) for name, tensor in model.items())


def test_source_only_has_the_same_recipe_without_the_target(make_run):
    (first, alone), (burn_in, teaching) = (make_run("teacher", adapt=adapt).recipe.stages for adapt in (False, True))
    without_target = tuple(
        technique for technique in teaching.techniques if not (technique.target_depth or technique.reads_target)
    )
    assert (first, alone) == (burn_in, replace(teaching, name="source-only", techniques=without_target))


@pytest.mark.parametrize(("dimming", "imitated"), [(1, True), (9, False)])
def test_a_much_darker_target_is_not_imitated(dimming, imitated, last_stage):
    trainer = last_stage("teacher", histograms=replace(TARGET_COLOURS, chance=1))
    batch = first_batch(trainer)
    dimmed = torch.zeros(2, 3, 256).index_add_(2, torch.arange(256) // dimming, batch.target.histograms)
    prepared = trainer.techniques["histograms"].prepare(batch._replace(target=batch.target._replace(histograms=dimmed)))
    assert torch.equal(prepared.source.pixels, batch.source.pixels) != imitated


def test_the_teacher_sees_the_target_as_it_is_and_the_student_does_not(last_stage):
    trainer = last_stage("teacher")
    batch = first_batch(trainer)
    step, _ = seen_step(trainer, batch)
    assert torch.equal(step.teacher.images.pixels, batch.target.pixels)
    assert (step.target.images.pixels == 128).all(1).float().mean() == pytest.approx(
        Distillation().mask_fraction, abs=0.15
    )
    assert not trainer.techniques["ema"].teacher().training
    assert not step.teacher.rpn.objectness.requires_grad


def test_the_distilled_terms_match_a_worked_example(last_stage):
    """With their last layers' weights at zero, both detectors give their biases everywhere."""
    trainer = last_stage("teacher", distillation=Distillation(threshold=0.5, weight=2), overrides=("rpn.loss=sampled",))
    teacher, student, classes = (
        trainer.techniques["ema"].teacher(),
        trainer.detector,
        torch.tensor([0.1, 0.6, 0.2, 0.1]),
    )
    for detector in (teacher, student):
        for layer in (
            detector.rpn.objectness,
            detector.rpn.regressor,
            detector.head.classifier,
            detector.head.regressor,
        ):
            layer.weight.data.zero_()
    teacher.head.classifier.bias.copy_(classes.log()), teacher.rpn.objectness.bias.fill_(np.log(3))
    student.head.classifier.bias.data = torch.tensor([0.0, 1, 2, 3])
    student.rpn.objectness.bias.data.fill_(np.log(4)), student.head.regressor.bias.data.fill_(0.25)
    step, losses = seen_step(trainer, first_batch(trainer))
    wanted = {
        "distilled_rpn_class": -0.75 * np.log(0.8) - 0.25 * np.log(0.2),
        "distilled_rpn_box": 0,
        "distilled_class": -(classes * F.log_softmax(torch.tensor([0.0, 1, 2, 3]), 0)).sum().item(),
        "distilled_box": 4 * 0.25,
    }
    assert {name: loss.item() / 2 for name, loss in losses.items() if name in wanted} == pytest.approx(wanted, abs=1e-5)
    assert step.pseudo_labels.labels[step.pseudo_labels.valid].unique().tolist() == [1]


def test_a_target_without_pseudo_labels_still_trains(last_stage):
    trainer = last_stage("teacher", distillation=Distillation(threshold=1))
    before = copy.deepcopy(trainer.detector.rpn.conv.weight)
    assert seen_step(trainer, first_batch(trainer))[1]["distilled_rpn_box"] == 0
    take_step(trainer, 4)
    trainer.monitor.report()
    assert trainer.monitor.history[1].isfinite()
    assert not torch.equal(trainer.detector.rpn.conv.weight, before)


@pytest.mark.parametrize(
    ("image", "box", "short_side", "ratio"),
    [
        ((640, 360), (20, 10), 511, 0.5),
        ((4000, 3000), (300, 600), 224, 2),
        ((4000, 3000), (20, 20), 3000, 1),
        ((4000, 3000), (8, 8), 6000, 1),
        ((64, 48), (30, 30), 96, 1),
    ],
)
def test_sizes_follow_the_data(image, box, short_side, ratio, tmp_path):
    sample = Sample(0, tmp_path, *image, np.array([[0.0, 0, *box]]), np.zeros(1, int), np.zeros(1, int))
    sizes = Sizes.of(Dataset(tmp_path, "", [sample], ("thing",)))
    zoom = sizes.zoom(Resolution(20, 224, 512))
    assert (sizes.sides(zoom)[0], sizes.ratios) == (short_side, (ratio,) * 3)
    assert sizes.anchors(zoom, 6)[0] <= zoom * np.sqrt(np.prod(box)) <= sizes.anchors(zoom, 6)[-1]


@pytest.mark.parametrize(("images", "steps"), [(20, [1000, 2000]), (2048, [7200, 14_400]), (10**6, [20_000, 40_000])])
def test_the_length_at_paper_scale_follows_the_amount_of_data(images, steps):
    """2,048 images of 1280×720 are 2,880 crops. Thirty times those are 21,600 batches of four."""
    method = Teacher(scale="paper", sizes=replace(TYPICAL, images=images))
    assert [stage.steps for stage in method.stages()] == steps


@pytest.mark.parametrize(("labels", "least_zoom"), [([0, 0, 1, 1], 0.55), ([0, 1, 0, 1], 0.75)])
def test_a_source_whose_classes_each_have_one_size_is_zoomed_out_further(labels, least_zoom, tmp_path):
    boxes = np.array([[0.0, 0, side, side] for side in (20, 20, 200, 200)])
    source = Dataset(
        tmp_path, "", [Sample(0, tmp_path, 640, 360, boxes, np.array(labels), np.zeros(4, int))], ("a", "b")
    )
    assert min(Teacher().for_source(source).stages()[0].images.zooms) == least_zoom
