import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision

from benchmarks import plain_operators
from daod.detector.boxes import Objects
from daod.detector.suppression import Detections
from daod.techniques.grad_cam import grad_cam
from daod.techniques.prototypes import Prototypes
from daod.techniques.pseudo_labels import PseudoLabels, keep_top_fraction
from daod.training.stage import Step
from tests.kernel_checks import assert_near, wide

OBJECT = Objects(torch.tensor([[10.0, 10, 60, 60]]), torch.tensor([2]), torch.zeros(0, 4))
FOREGROUND, NEITHER, BACKGROUND = [[10.0, 10, 60, 55], [12, 10, 60, 60]], [[10, 10, 60, 35]], [[100, 40, 170, 120]]


def test_each_class_keeps_its_own_share_above_the_floor():
    scores = torch.tensor([0.9, 0.5, 0.8, 0.7, 0.6, 0.01, 0.1, 0.06, 0.04])
    kept = keep_top_fraction(scores, torch.tensor([0, 0, 0, 0, 0, 0, 1, 1, 2]), 0.6, 0.05)
    assert scores[kept].tolist() == pytest.approx([0.9, 0.8, 0.7, 0.1, 0.06])


def test_pseudo_labels_are_ranked_across_views_and_survive_a_checkpoint():
    boxes = torch.tensor([[0.0, 0, 9, 9], [0, 0, 4, 9]])
    views = [
        Detections(boxes, torch.ones(2, dtype=torch.long), torch.tensor(scores)) for scores in ([0.2, 0.1], [0.8, 0.9])
    ]
    (labels := PseudoLabels()).replace(40, views, 0.5, 0.05)
    (loaded := PseudoLabels()).load_state_dict(labels.state_dict())
    assert [loaded.objects(position, "cpu").boxes.tolist() for position in (40, 41)] == [[], [[0, 0, 9, 9]]]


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
    trainer = last_stage("rpa", prototypes=Prototypes(grad_cam=with_cam, fused=fused, margin=-0.2)).eval()
    technique, detector, seen = trainer.techniques["Prototypes"], trainer.detector, Step(trainer.context, 3).source
    seen.proposals = [torch.tensor(FOREGROUND + NEITHER + BACKGROUND)]

    def pool(maps):
        return torchvision.ops.roi_align(maps, [torch.tensor(FOREGROUND + BACKGROUND * 2).double()], 7, 1 / 16)

    def rpn_conv(maps):
        return F.conv2d(maps, wide(detector.rpn.conv.weight), wide(detector.rpn.conv.bias), padding=1).relu()

    top, labels, prototypes = wide(seen.top), torch.tensor([1, 1, 0, 0]), wide(technique.prototypes)
    cam = plain_cam(detector.head, pool(top).detach(), 2) * labels[:, None, None] if with_cam else None
    wanted = plain_operators.prototype_loss(
        pool(rpn_conv(top)) if fused else rpn_conv(pool(top)), labels, prototypes, cam, -0.2
    )
    found = technique.alignment(seen, [OBJECT])
    assert_near(found, wanted, 1e-5)
    grads = torch.autograd.grad(found, [seen.top, technique.prototypes]), torch.autograd.grad(wanted, [top, prototypes])
    for grad, reference in zip(*grads, strict=True):
        assert_near(grad, reference, 1e-4)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("proposals", [BACKGROUND, FOREGROUND])
def test_d1_without_one_of_the_groups_the_loss_is_zero(proposals, fused, last_stage):
    trainer = last_stage("rpa", prototypes=Prototypes(fused=fused))
    seen = Step(trainer.context, 3).target
    seen.proposals = [torch.tensor(proposals).float()]
    (loss := trainer.techniques["Prototypes"].alignment(seen, [OBJECT])).backward()
    assert loss == 0
    assert not trainer.detector.rpn.conv.weight.grad.any()


def test_labels_are_refreshed_on_schedule_and_prototypes_start_once(last_stage):
    trainer = last_stage("rpa", steps=16, prototypes=Prototypes(refresh=0.25, keep_fraction=1))
    trainer.detector.detect = lambda seen: [Detections(seen.proposals[0][:1], torch.tensor([0]), torch.ones(1))]
    technique, labelled, norms = trainer.techniques["Prototypes"], [], []
    for number in trainer.context.stage.steps:
        technique.prepare(Step(trainer.context, number))
        labelled.append(tuple(technique.pseudo_labels.rows[:, 0].unique().tolist()))
        norms.append(technique.prototypes.norm(dim=1).tolist())
        technique.prototypes.data *= 2
        assert trainer.detector.training
    assert labelled == [(5, 6, 7, 8)] * 4 + [(9, 10, 11, 12)] * 4 + [(13, 14, 15)] * 3
    assert norms == [pytest.approx([2**n] * 2) for n in range(11)]
