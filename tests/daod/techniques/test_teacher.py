import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from daod.data import Dataset, Sample
from daod.methods import Sizes
from daod.methods.teacher import LOOK
from daod.techniques.averaging import MovingAverage
from daod.techniques.distillation import Distilled
from daod.training.stage import Step


def test_t5_a_moving_average_survives_a_checkpoint():
    student, average = torch.ones(1), torch.zeros(1)
    (rule := MovingAverage(0.9, warm_up=False)).update([average], [student])
    (loaded := MovingAverage(0.9, warm_up=False)).load_state_dict(rule.state_dict())
    loaded.update([average], [student])
    assert (average.item(), student.item(), loaded.updates) == (pytest.approx(0.19), 1, 2)


def test_the_average_goes_on_through_the_stages_and_is_the_model(make_run):
    run = make_run("teacher", steps=100)
    model, (first, last) = run.train("test").state_dict(), map(load_file, run.checkpoints)
    assert (first["techniques.Averaged.rule._extra_state"], last["techniques.Averaged.rule._extra_state"]) == (50, 100)
    assert not torch.equal(first["techniques.Averaged.average.rpn.conv.weight"], first["rpn.conv.weight"])
    assert all(torch.equal(tensor, last[f"techniques.Averaged.average.{name}"]) for name, tensor in model.items())


def test_source_only_has_the_same_recipe_without_the_target(make_run):
    (first, alone), (burn_in, teaching) = (make_run("teacher", adapt=adapt).recipe.stages for adapt in (False, True))
    without_target = tuple(technique for technique in teaching.techniques if not technique.uses_target)
    assert (first, alone) == (burn_in, replace(teaching, name="source-only", techniques=without_target))


@pytest.mark.parametrize(("dimming", "imitated"), [(1, True), (9, False)])
def test_a_much_darker_target_is_not_imitated(dimming, imitated, last_stage):
    trainer = last_stage("teacher", histograms=replace(LOOK, chance=1))
    step = Step(trainer.context, 4)
    step.target_examples = [
        example._replace(uncropped=example.uncropped // dimming) for example in step.target_examples
    ]
    trainer.techniques["Histograms"].prepare(step)
    assert torch.equal(step.source.images[0], step.source_examples[0].image) != imitated


def test_the_teacher_sees_the_target_as_it_is_and_the_student_does_not(last_stage):
    trainer = last_stage("teacher")
    step = Step(trainer.context, 4)
    trainer.techniques["Distilled"].prepare(step)
    assert torch.equal(step.teacher.images[0], step.target_examples[0].image)
    assert (step.target.images[0] == 128).all(0).float().mean() == pytest.approx(Distilled().mask_fraction, abs=0.15)
    assert not step.teacher.detector.training
    assert not step.teacher.rpn.objectness.requires_grad


def test_the_distilled_terms_worked_example(last_stage):
    """With their last layers' weights at zero, both detectors give their biases everywhere."""
    trainer = last_stage("teacher", distilled=Distilled(threshold=0.5, weight=2))
    teacher, student, classes = trainer.context.roles.teacher, trainer.detector, torch.tensor([0.1, 0.6, 0.2, 0.1])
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
    losses = trainer.techniques["Distilled"].losses(step := Step(trainer.context, 4))
    wanted = {
        "distilled_rpn_class": -0.75 * np.log(0.8) - 0.25 * np.log(0.2),
        "distilled_rpn_box": 0,
        "distilled_class": -(classes * F.log_softmax(torch.tensor([0.0, 1, 2, 3]), 0)).sum().item(),
        "distilled_box": 4 * 0.25,
    }
    assert {name: loss.item() / 2 for name, loss in losses.items()} == pytest.approx(wanted, abs=1e-5)
    assert step.pseudo_labels[0].labels.unique().tolist() == [1]


def test_d1_a_target_without_pseudo_labels_still_trains(last_stage):
    trainer = last_stage("teacher", distilled=Distilled(threshold=1.1))
    before = copy.deepcopy(trainer.detector.rpn.conv.weight)
    assert trainer(4)["distilled_rpn_box"] == 0
    trainer.step(4)
    assert trainer.monitor.history[1].isfinite()
    assert not torch.equal(trainer.detector.rpn.conv.weight, before)


@pytest.mark.parametrize(
    ("image", "box", "short_side", "ratio"),
    [
        ((640, 360), (20, 10), 511, 0.5),
        ((4000, 3000), (300, 600), 224, 2),
        ((4000, 3000), (8, 8), 671, 1),
        ((64, 48), (30, 30), 96, 1),
    ],
)
def test_sizes_follow_the_data(image, box, short_side, ratio, tmp_path):
    sample = Sample(0, tmp_path, *image, np.array([[0.0, 0, *box]]), np.zeros(1, int), np.zeros(1, int))
    sizes = Sizes.of(Dataset(tmp_path, "", [sample], ("thing",)))
    zoom = sizes.zoom(20, 224, 600_000)
    assert (sizes.sides(zoom)[0], sizes.ratios) == (short_side, (ratio,) * 3)
    assert sizes.anchors(zoom, 6)[0] <= zoom * np.sqrt(np.prod(box)) <= sizes.anchors(zoom, 6)[-1]
