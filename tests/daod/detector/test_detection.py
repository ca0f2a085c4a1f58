import math
from dataclasses import replace

import pytest
import torch
import torchvision
from torchvision.models.detection._utils import BoxCoder

from daod.detector.boxes import BACKGROUND, IGNORED, Objects, decode, encode, match
from daod.detector.faster_rcnn import Pass
from daod.detector.rpn import Rpn, RpnOutput
from daod.detector.settings import HeadSettings, RpnSettings
from daod.detector.suppression import Detections, first_survivors, hard_nms, soft_nms


def objects_of(*boxes, ignored=()):
    corners = (torch.tensor(some, dtype=torch.float32).reshape(-1, 4) for some in (boxes, ignored))
    return Objects(next(corners), torch.zeros(len(boxes), dtype=torch.long), next(corners))


def test_box_coding_matches_torchvision():
    boxes, references = (
        torch.cat([corner := 50 * torch.rand(9, 2), corner + 5 + 40 * torch.rand(9, 2)], 1) for _ in range(2)
    )
    deltas = encode(boxes, references, (10, 5))
    torch.testing.assert_close(deltas, BoxCoder((10, 10, 5, 5)).encode_single(boxes, references))
    torch.testing.assert_close(decode(deltas, references, (10, 5)), boxes)


def test_matching():
    boxes = torch.tensor([[0.0, 0, 10, 8], [0, 0, 10, 5], [0, 0, 10, 2], [52, 52, 56, 56], [20, 0, 30, 4]])
    objects = objects_of((0, 0, 10, 10), (20, 0, 30, 10), ignored=[(50, 50, 90, 90)])
    assert match(boxes, objects, 0.3, 0.7).tolist() == [0, IGNORED, BACKGROUND, IGNORED, IGNORED]
    assert match(boxes, objects, 0.3, 0.7, keep_best=True).tolist() == [0, IGNORED, BACKGROUND, IGNORED, 1]


def test_eq_2_rpn_terms_worked_example():
    """Three anchors in a row: a match that is 2 pixels off, one in the background, and one across the border."""
    rpn = Rpn(
        4,
        RpnSettings(
            anchor_sizes=(16,),
            anchor_ratios=(1,),
            ignore_border_anchors=True,
            train_proposals=(9, 9),
            test_proposals=(9, 9),
        ),
        (16,),
    )
    anchors = rpn.anchors([torch.zeros(1, 4, 1, 3)])
    assert anchors.tolist() == [[0, 0, 16, 16], [16, 0, 32, 16], [32, 0, 48, 16]]
    output = RpnOutput(None, torch.tensor([[math.log(3), 0, 9]]), torch.zeros(1, 3, 4), anchors)
    losses = rpn.losses(output, [(16, 40)], [objects_of((2, 0, 18, 16))])
    assert [loss.item() for loss in losses.values()] == pytest.approx([(math.log(4 / 3) + math.log(2)) / 2, 2 / 16 / 2])
    assert rpn.propose(output, [(16, 40)], (3, 2))[0].tolist() == [[32, 0, 40, 16], [0, 0, 16, 16]]


def test_eq_2_head_terms_worked_example(make_run):
    """With its last layers at zero the head finds four classes equally likely, and moves no box."""
    detector = make_run("rpa").start()
    detector.settings = replace(detector.settings, head=replace(detector.settings.head, smooth_l1_beta=1.0))
    for layer in (detector.head.classifier, detector.head.regressor):
        layer.weight.data.zero_()
    seen = Pass(detector, [torch.zeros(3, 64, 64)])
    seen.proposals = [torch.tensor([[4.0, 0, 24, 20], [40, 40, 60, 60]])]
    losses = detector.losses(seen, [objects_of((0, 0, 20, 20))])
    assert losses["class"].item() == pytest.approx(math.log(4))
    assert losses["box"].item() == pytest.approx((10 * 4 / 20 - 0.5) / 3)  # the true box is the third region


@pytest.mark.parametrize("name", ["rpa", "dapro", "teacher"])
def test_d1_a_batch_without_boxes(name, make_run):
    detector = make_run(name).start()
    losses = detector.losses(
        Pass(detector, [255 * torch.rand(3, 64, 80), 255 * torch.rand(3, 9, 64)]), [objects_of()] * 2
    )
    sum(losses.values()).backward()
    assert losses["box"] == losses["rpn_box"] == 0
    assert losses["class"].isfinite()
    assert losses["rpn_class"] > 0
    assert all(p.grad.isfinite().all() for p in detector.parameters() if p.grad is not None)
    assert detector.rpn.conv.weight.grad.any()


def test_suppression():
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 6], [0, 0, 10, 10]])
    candidates = Detections(boxes, torch.tensor([0, 0, 1]), torch.tensor([0.9, 0.8, 0.5]))
    settings = HeadSettings(samples=1, min_score=0.001, nms_iou=0.5)
    assert hard_nms(candidates, settings).scores.tolist() == pytest.approx([0.9, 0.5])
    assert soft_nms(candidates, settings).scores.tolist() == pytest.approx([0.9, 0.5, 0.8 * math.exp(-(0.6**2) / 0.5)])
    assert soft_nms(candidates.select(candidates.scores > 1), settings).boxes.shape == (0, 4)


@pytest.mark.parametrize("spread", [3, 30, 300])
@pytest.mark.parametrize("count", [1, 20, 900])
def test_the_first_survivors_are_torchvisions(spread, count):
    corners = spread * torch.rand(800, 2)
    boxes, scores = (
        torch.cat([corners, corners + 20], 1),
        torch.rand(800).round(decimals=2).sort(descending=True).values,
    )
    assert torch.equal(first_survivors(boxes, scores, 0.7, count), torchvision.ops.nms(boxes, scores, 0.7)[:count])
