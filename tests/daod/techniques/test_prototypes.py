import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import torchvision

from daod.detector.faster_rcnn import FasterRcnn
from daod.detector.outputs import Depth
from daod.detector.structures import Detections, Proposals
from daod.techniques.grad_cam import grad_cam
from daod.techniques.prototypes import Prototypes, by_overlap
from daod.techniques.pseudo_labels import PseudoLabels, keep_top_fraction
from daod.techniques.rpn_self_training import RpnSelfTraining
from daod.techniques.true_labels import TrueLabels
from daod.training.stage import Step
from daod_kernels.prototype_loss.reference import prototype_loss
from tests.kernel_checks import assert_near, wide
from tests.steps import first_batch, proposals_of, seen_step, targets_of

OBJECT = targets_of((10, 10, 60, 60), label=2)
FOREGROUND = [[10.0, 10, 60, 55], [12, 10, 60, 60]]
NEITHER = [[10, 10, 60, 35]]
BACKGROUND = [[100, 40, 170, 120]]


def outputs_with(trainer, proposals):
    """The detector's outputs for a target image, with these proposals in place of its own."""
    return trainer.detector(first_batch(trainer).target._replace(proposals=proposals_of(proposals)), Depth.PROPOSALS)


def test_each_class_keeps_its_own_share_above_the_floor():
    scores = torch.tensor([0.9, 0.5, 0.8, 0.7, 0.6, 0.01, 0.1, 0.06, 0.04])
    kept = keep_top_fraction(scores, torch.tensor([0, 0, 0, 0, 0, 0, 1, 1, 2]), 0.6, 0.05)
    assert scores[kept].tolist() == pytest.approx([0.9, 0.8, 0.7, 0.1, 0.06])


def test_pseudo_labels_are_ranked_across_views_and_survive_a_checkpoint(last_stage):
    found = [
        [view, 0, 0, width, 9, 1, score]
        for view, width, score in ((40, 9, 0.2), (40, 4, 0.1), (41, 9, 0.8), (41, 4, 0.9))
    ]
    labels, loaded = (
        last_stage("rpa", pseudo_labels=PseudoLabels(refresh=1)).techniques["pseudo_labels"] for _ in range(2)
    )
    labels.keep(torch.tensor(found).double(), 0.5)
    loaded.load_state_dict(labels.state_dict())
    for batch_number, wanted in ((40, []), (41, [[0, 0, 9, 9]])):
        loaded.fetch(batch_number)
        targets = loaded.pseudo_labels(None, None)
        assert targets.boxes[targets.valid].tolist() == wanted


def plain_cam(head, pooled, label):
    """By autograd, in float64. Without a label, it is for the foreground logits under their probabilities."""
    head, pooled = copy.deepcopy(head).double(), pooled.detach().requires_grad_()
    logits = head.classifier(head.fc7(head.fc6(pooled.flatten(1)).relu()).relu())
    scores = (logits * logits.detach().softmax(1))[:, :-1] if label is None else logits[:, label]
    (gradient,) = torch.autograd.grad(scores.sum(), pooled)
    cam = torch.einsum("nc,nchw->nhw", gradient.mean((2, 3)), pooled.detach()).relu()
    return (cam - cam.amin((1, 2), keepdim=True)) / (cam.amax((1, 2), keepdim=True) + 1e-8)


@pytest.mark.parametrize("label", [2, None])
def test_grad_cam_in_float64_leaves_the_head_alone(label, make_run):
    head, pooled = make_run("rpa").start().head.eval(), torch.randn(3, 32, 7, 7)
    cam = grad_cam(head, pooled, label and torch.full((3,), label))
    assert_near(cam, plain_cam(head, wide(pooled), label), 1e-4)
    assert cam.any()
    assert not cam.requires_grad
    assert all(parameter.grad is None for parameter in head.parameters())


@pytest.mark.parametrize(("with_cam", "fused"), [(False, False), (True, False), (True, True)])
def test_the_alignment_of_eq_4_5_6_and_8_and_its_gradients_match_float64(with_cam, fused, last_stage):
    trainer = last_stage(
        "rpa", alignment=Prototypes(grad_cam="foreground" if with_cam else "off", fused=fused, margin=-0.2)
    )
    technique, detector = trainer.techniques["prototypes"], trainer.detector
    seen = outputs_with(trainer, FOREGROUND + NEITHER + BACKGROUND)

    def pool(maps):
        return torchvision.ops.roi_align(maps, [torch.tensor(FOREGROUND + BACKGROUND * 2).double()], 7, 1 / 16)

    def rpn_conv(maps):
        return F.conv2d(maps, wide(detector.rpn.conv.weight), wide(detector.rpn.conv.bias), padding=1).relu()

    top, labels, prototypes = wide(seen.levels[0]), torch.tensor([1, 1, 0, 0]), wide(technique.prototypes)
    cam = plain_cam(detector.head, pool(top).detach(), 2) * labels[:, None, None] if with_cam else None
    wanted = prototype_loss(
        pool(rpn_conv(top)) if fused else rpn_conv(pool(top)), labels, prototypes, cam=cam, margin=-0.2
    )
    found = technique.alignment(seen, by_overlap(seen.proposals, OBJECT))
    assert_near(found, wanted, 1e-5)
    grads = (
        torch.autograd.grad(found, [seen.levels[0], technique.prototypes]),
        torch.autograd.grad(wanted, [top, prototypes]),
    )
    for grad, reference in zip(*grads, strict=True):
        assert_near(grad / reference.norm(), reference / reference.norm(), 1e-4)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("proposals", [BACKGROUND, FOREGROUND])
def test_without_one_of_the_groups_the_loss_is_zero(proposals, fused, last_stage):
    trainer = last_stage("rpa", alignment=Prototypes(fused=fused))
    seen = outputs_with(trainer, proposals)
    (loss := trainer.techniques["prototypes"].alignment(seen, by_overlap(seen.proposals, OBJECT))).backward()
    assert loss == 0
    assert not trainer.detector.rpn.conv.weight.grad.any()


def test_labels_are_refreshed_on_schedule_and_prototypes_start_once(last_stage, monkeypatch):
    trainer = last_stage("rpa", steps=16, pseudo_labels=PseudoLabels(refresh=0.25, keep_fraction=1))

    def best_proposal(detector, outputs):
        one = torch.ones(1, 1)
        return Detections(outputs.proposals.boxes[:, :1], labels=0 * one.long(), scores=one, valid=one.bool())

    monkeypatch.setattr(FasterRcnn, "detections", best_proposal)
    labels, technique, labelled, norms = trainer.techniques["pseudo_labels"], trainer.techniques["prototypes"], [], []
    for number in trainer.context.schedule.steps:
        labels.begin(number), technique.begin(number)
        labelled.append(tuple(labels.rows[:, 0].unique().tolist()))
        norms.append(technique.prototypes.norm(dim=1).tolist())
        technique.prototypes.data *= 2
        assert trainer.detector.training
    assert labelled == [(5, 6, 7, 8)] * 4 + [(9, 10, 11, 12)] * 4 + [(13, 14, 15)] * 3
    assert norms == [pytest.approx([2**n] * 2) for n in range(11)]


@pytest.mark.parametrize(("kind", "shares"), [("hard", [0, 0, 1, 0]), ("soft", [0.3, 0.1, 0.4, 0.2])])
def test_the_region_heads_labels_follow_its_probabilities(kind, shares, last_stage):
    trainer = last_stage("rpa", alignment=Prototypes(target_labels=kind))
    classifier = trainer.detector.head.classifier
    classifier.weight.data.zero_()
    classifier.bias.data = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()
    outputs = replace(
        outputs_with(trainer, []), proposals=Proposals(torch.zeros(1, 5000, 4), torch.ones(1, 5000).bool())
    )
    groups = trainer.techniques["prototypes"].by_region_head(outputs)
    found = [groups.background.sum(), *groups.labels[groups.foreground].bincount(minlength=3)]
    assert [count / 5000 for count in found] == pytest.approx(shares, abs=0.03)


@pytest.mark.parametrize("boxes", [False, True])
def test_pseudo_labels_can_train_the_rpn_itself(boxes, last_stage):
    trainer = last_stage("rpa", alignment=RpnSelfTraining(boxes))
    step = Step(target=outputs_with(trainer, []), pseudo_labels=OBJECT)
    sum(trainer.techniques["rpn_self_training"].losses(step).values()).backward()
    rpn = trainer.detector.rpn
    assert (rpn.objectness.weight.grad.any(), rpn.regressor.weight.grad is not None) == (True, boxes)
    assert trainer.detector.head.fc6.weight.grad is None


def test_only_the_oracles_stage_is_given_the_targets_labels(last_stage):
    usual, oracle = last_stage("rpa"), last_stage("rpa", pseudo_labels=TrueLabels())
    assert not any(len(sample.boxes) for sample in usual.context.target.dataset.samples)
    assert first_batch(usual).target_truth is None
    batch = first_batch(oracle)
    assert torch.equal(batch.target.pixels, first_batch(usual).target.pixels)
    sample = oracle.context.target.dataset.samples[oracle.context.target.crop(oracle.next_step).sample]
    labels = seen_step(oracle, batch)[0].pseudo_labels
    assert labels.labels[labels.valid].tolist() == sample.labels.tolist()
