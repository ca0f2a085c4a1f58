import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision

from benchmarks import plain_operators
from daod.detector.boxes import Objects
from daod.detector.faster_rcnn import Pass
from daod.detector.suppression import Detections
from daod.techniques.grad_cam import grad_cam
from daod.techniques.prototypes import Prototypes, by_overlap
from daod.techniques.pseudo_labels import PseudoLabels, keep_top_fraction
from daod.techniques.rpn_self_training import RpnSelfTraining
from daod.training.stage import Step
from tests.kernel_checks import assert_near, wide

OBJECT = Objects(torch.tensor([[10.0, 10, 60, 60]]), torch.tensor([2]), torch.zeros(0, 4))
FOREGROUND, NEITHER, BACKGROUND = [[10.0, 10, 60, 55], [12, 10, 60, 60]], [[10, 10, 60, 35]], [[100, 40, 170, 120]]


def test_each_class_keeps_its_own_share_above_the_floor():
    scores = torch.tensor([0.9, 0.5, 0.8, 0.7, 0.6, 0.01, 0.1, 0.06, 0.04])
    kept = keep_top_fraction(scores, torch.tensor([0, 0, 0, 0, 0, 0, 1, 1, 2]), 0.6, 0.05)
    assert scores[kept].tolist() == pytest.approx([0.9, 0.8, 0.7, 0.1, 0.06])


def test_pseudo_labels_are_ranked_across_views_and_survive_a_checkpoint(last_stage):
    found = [
        [view, 0, 0, width, 9, 1, score]
        for view, width, score in ((40, 9, 0.2), (40, 4, 0.1), (41, 9, 0.8), (41, 4, 0.9))
    ]
    labels, loaded = (last_stage("rpa").techniques["PseudoLabels"] for _ in range(2))
    labels.keep(torch.tensor(found).double(), 0.5)
    loaded.load_state_dict(labels.state_dict())
    assert [loaded.objects(Step(loaded.context, batch))[0].boxes.tolist() for batch in (40, 41)] == [[], [[0, 0, 9, 9]]]


def plain_cam(head, pooled, label):
    """With the gradient written out: the classifier's row, back through the layers that are active."""
    head = copy.deepcopy(head).double().requires_grad_(False)
    first = head.fc6(pooled.flatten(1))
    gradient = (
        head.classifier.weight[label] * (head.fc7(first.relu()) > 0) @ head.fc7.weight * (first > 0)
    ) @ head.fc6.weight
    cam = torch.einsum("nc,nchw->nhw", gradient.view(pooled.shape).mean((2, 3)), pooled).relu()
    return (cam - cam.amin((1, 2), keepdim=True)) / (cam.amax((1, 2), keepdim=True) + 1e-8)


def test_grad_cam_in_float64_leaves_the_head_alone(make_run):
    head, pooled = make_run("rpa").start().head.eval(), torch.randn(3, 32, 7, 7)
    cam = grad_cam(head, pooled, torch.full((3,), 2))
    assert_near(cam, plain_cam(head, wide(pooled), 2), 1e-4)
    assert cam.any()
    assert not cam.requires_grad
    assert all(parameter.grad is None for parameter in head.parameters())


@pytest.mark.parametrize(("with_cam", "fused"), [(False, False), (True, False), (True, True)])
def test_eq_4_5_6_and_8_in_float64(with_cam, fused, last_stage):
    trainer = last_stage(
        "rpa", alignment=Prototypes(grad_cam="foreground" if with_cam else "off", fused=fused, margin=-0.2)
    ).eval()
    technique, detector, seen = trainer.techniques["Prototypes"], trainer.detector, Step(trainer.context, 3).source
    seen.proposals = [torch.tensor(FOREGROUND + NEITHER + BACKGROUND)]

    def pool(maps):
        return torchvision.ops.roi_align(maps, [torch.tensor(FOREGROUND + BACKGROUND * 2).double()], 7, 1 / 16)

    def rpn_conv(maps):
        return F.conv2d(maps, wide(detector.rpn.conv.weight), wide(detector.rpn.conv.bias), padding=1).relu()

    top, labels, prototypes = wide(seen.levels[0]), torch.tensor([1, 1, 0, 0]), wide(technique.prototypes)
    cam = plain_cam(detector.head, pool(top).detach(), 2) * labels[:, None, None] if with_cam else None
    wanted = plain_operators.prototype_loss(
        pool(rpn_conv(top)) if fused else rpn_conv(pool(top)), labels, prototypes, cam, -0.2
    )
    found = technique.alignment(seen, by_overlap(seen.proposals, [OBJECT]))
    assert_near(found, wanted, 1e-5)
    grads = (
        torch.autograd.grad(found, [seen.levels[0], technique.prototypes]),
        torch.autograd.grad(wanted, [top, prototypes]),
    )
    for grad, reference in zip(*grads, strict=True):
        assert_near(grad, reference, 1e-4)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("proposals", [BACKGROUND, FOREGROUND])
def test_d1_without_one_of_the_groups_the_loss_is_zero(proposals, fused, last_stage):
    trainer = last_stage("rpa", alignment=Prototypes(fused=fused))
    seen = Step(trainer.context, 3).target
    seen.proposals = [torch.tensor(proposals).float()]
    (loss := trainer.techniques["Prototypes"].alignment(seen, by_overlap(seen.proposals, [OBJECT]))).backward()
    assert loss == 0
    assert not trainer.detector.rpn.conv.weight.grad.any()


def test_labels_are_refreshed_on_schedule_and_prototypes_start_once(last_stage, monkeypatch):
    trainer = last_stage("rpa", steps=16, pseudo_labels=PseudoLabels(refresh=0.25, keep_fraction=1))
    monkeypatch.setattr(
        Pass, "detections", lambda seen: [Detections(seen.proposals[0][:1], torch.tensor([0]), torch.ones(1))]
    )
    labels, technique, labelled, norms = trainer.techniques["PseudoLabels"], trainer.techniques["Prototypes"], [], []
    for number in trainer.context.stage.steps:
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
    classifier, seen = trainer.detector.head.classifier, Step(trainer.context, 3).target
    classifier.bias.data = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()
    seen.embeddings = [torch.zeros(5000, classifier.in_features)]
    (classes,) = trainer.techniques["Prototypes"]._by_region_head(seen)
    assert ((classes + 1).bincount(minlength=4) / 5000).tolist() == pytest.approx(shares, abs=0.03)


@pytest.mark.parametrize("boxes", [False, True])
def test_pseudo_labels_can_train_the_rpn_itself(boxes, last_stage):
    trainer = last_stage("rpa", alignment=RpnSelfTraining(boxes))
    (step := Step(trainer.context, 3)).pseudo_labels = [OBJECT]
    sum(trainer.techniques["RpnSelfTraining"].losses(step).values()).backward()
    rpn = trainer.detector.rpn
    assert (rpn.objectness.weight.grad.any(), rpn.regressor.weight.grad is not None) == (True, boxes)
    assert trainer.detector.head.fc6.weight.grad is None
