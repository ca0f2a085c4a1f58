import math
from dataclasses import replace

import pytest
import torch
import torchvision
from torchvision.models.detection._utils import BoxCoder

from daod.detector.anchors import Anchors
from daod.detector.boxes import decode, encode, iou
from daod.detector.losses import SampledRpnLoss, quality_rpn_loss
from daod.detector.matching import draw_balanced, match
from daod.detector.outputs import Depth
from daod.detector.rpn import Rpn, RpnOutput
from daod.detector.settings import HeadSettings, RpnSettings
from daod.detector.structures import Detections, full_canvas
from daod.detector.suppression import hard_nms, soft_nms
from daod.methods import Rpa
from tests.steps import proposals_of, targets_of


def random_boxes(count):
    corners = 50 * torch.rand(count, 2)
    return torch.cat([corners, corners + 5 + 40 * torch.rand(count, 2)], 1)


def test_box_coding_and_overlaps_match_torchvision():
    boxes, references = random_boxes(9), random_boxes(9)
    deltas = encode(boxes, references, (10, 5))
    torch.testing.assert_close(deltas, BoxCoder((10, 10, 5, 5)).encode_single(boxes, references))
    torch.testing.assert_close(decode(deltas, references, (10, 5)), boxes)
    torch.testing.assert_close(iou(boxes[None], references)[0], torchvision.ops.box_iou(boxes, references))


@pytest.mark.parametrize("keep_best", [False, True])
def test_boxes_match_objects_and_avoid_ignored_regions(keep_best):
    proposals = proposals_of([[0, 0, 10, 8], [0, 0, 10, 5], [0, 0, 10, 2], [52, 52, 56, 56], [20, 0, 30, 4]])
    targets = targets_of((0, 0, 10, 10), (20, 0, 30, 10), ignored=[(50, 50, 90, 90)])
    objects, foreground, background = match(proposals.boxes, proposals.valid, targets, 0.3, 0.7, keep_best=keep_best)
    assert foreground[0].nonzero()[:, 0].tolist() == ([0, 4] if keep_best else [0])
    assert objects[0, [0, 4]].tolist() == [0, 1]
    assert background[0].nonzero()[:, 0].tolist() == [2]


@pytest.mark.parametrize("corner", [(300, 200), (301, 203), (517, 311), (640, 250), (811, 333), (905, 270)])
def test_every_anchor_that_holds_a_small_box_ties_for_it(corner):
    """The authors' smallest anchor has 88×176 pixels. Counted in whole numbers, these are the cells where it fits."""
    anchors = Anchors(Rpa().detector().rpn, (16,))([torch.zeros(1, 1, 37, 75)])
    left, top = corner
    matches = match(anchors, None, targets_of((left, top, left + 30, top + 30)), 0.3, 0.7, keep_best=True)
    columns = sum(centre - 44 <= left and left + 30 <= centre + 44 for centre in range(8, 1200, 16))
    rows = sum(centre - 88 <= top and top + 30 <= centre + 88 for centre in range(8, 592, 16))
    assert matches.foreground.sum() == rows * columns
    assert (anchors[matches.foreground[0], 2:] - anchors[matches.foreground[0], :2]).unique(dim=0).tolist() == [
        [88, 176]
    ]


def test_rounding_does_not_choose_among_anchors_of_equal_area():
    settings = replace(Rpa().detector().rpn, whole_pixel_anchors=False)
    anchors = Anchors(settings, (16,))([torch.zeros(1, 1, 37, 75)])
    box = torch.tensor([517.0, 311, 547, 341])
    holds_it = (anchors[:, :2] <= box[:2]).all(1) & (anchors[:, 2:] >= box[2:]).all(1)
    smallest = torchvision.ops.box_area(anchors) < 130**2
    matches = match(anchors, None, targets_of(box.tolist()), 0.3, 0.7, keep_best=True)
    assert torch.equal(matches.foreground[0], holds_it & smallest)


@pytest.mark.parametrize(("foreground", "background", "drawn"), [(30, 50, (4, 12)), (2, 50, (2, 14)), (30, 3, (4, 3))])
def test_a_balanced_draw_is_uniform_and_fills_up_with_background(foreground, background, drawn):
    places = torch.arange(100).expand(2000, -1)
    draw = draw_balanced(places < foreground, places >= 100 - background, 16, 0.25)
    is_background = draw.valid & ~draw.foreground
    assert (draw.foreground.sum(1).unique().item(), is_background.sum(1).unique().item()) == drawn
    for chosen, first, count in ((draw.foreground, 0, foreground), (is_background, 100 - background, background)):
        shares = (draw.indices[chosen] - first).bincount() / chosen.sum()
        assert shares.tolist() == pytest.approx([1 / count] * count, rel=0.25)


def test_the_rpns_terms_of_eq_2_match_a_worked_example():
    """Three anchors in a row: a match that is 2 pixels off, one in the background, and one across the border."""
    counts = {"train_proposals": (9, 9), "test_proposals": (9, 9)}
    rpn = Rpn(4, RpnSettings(anchor_sizes=(16,), anchor_ratios=(1,), ignore_border_anchors=True, **counts), (16,))
    anchors, sizes = rpn.anchors([torch.zeros(1, 4, 1, 3)]), torch.tensor([[16, 40]])
    assert anchors.tolist() == [[0, 0, 16, 16], [16, 0, 32, 16], [32, 0, 48, 16]]
    output = RpnOutput(None, torch.tensor([[math.log(3), 0, 9]]), torch.zeros(1, 3, 4), anchors, None)
    losses = SampledRpnLoss(rpn.settings)(output, sizes, targets_of((2, 0, 18, 16)))
    assert [loss.item() for loss in losses.values()] == pytest.approx([(math.log(4 / 3) + math.log(2)) / 2, 2 / 16 / 2])
    assert rpn.propose(output, sizes, (3, 2), "auto").boxes.tolist() == [[[32, 0, 40, 16], [0, 0, 16, 16]]]


@pytest.mark.parametrize("ignored", [(), [(140, 0, 160, 16)]])
def test_the_quality_loss_matches_a_worked_example(ignored):
    """Ten anchors in a row, each with a chance of 1/4. The object overlaps the first by 7/9 and the second by 1/15."""
    anchors = torch.tensor([[16.0 * place, 0, 16 * place + 16, 16] for place in range(10)])
    output = RpnOutput(None, torch.full((1, 10), -math.log(3)), torch.zeros(1, 10, 4), anchors, None)
    losses = quality_rpn_loss(output, None, targets_of((2, 0, 18, 16), ignored=ignored))
    wanted = [7 / 9, 1 / 15, *[0] * (7 if ignored else 8)]
    focal = sum(-(iou * math.log(1 / 4) + (1 - iou) * math.log(3 / 4)) * (iou - 1 / 4) ** 2 for iou in wanted)
    assert [loss.item() for loss in losses.values()] == pytest.approx([focal / 18, (2 / 9 + 14 / 15) / 18], rel=1e-5)


def test_the_heads_terms_of_eq_2_match_a_worked_example(make_run):
    """With its last layers at zero the head finds four classes equally likely, and moves no box."""
    detector = make_run("rpa", overrides=("head.smooth_l1_beta=1",)).start()
    for layer in (detector.head.classifier, detector.head.regressor):
        layer.weight.data.zero_()
    images = full_canvas(torch.zeros(1, 3, 64, 64), proposals_of([[4, 0, 24, 20], [40, 40, 60, 60]]))
    losses = detector.losses(detector(images, Depth.PROPOSALS), targets_of((0, 0, 20, 20)))
    assert losses["class"].item() == pytest.approx(math.log(4))
    assert losses["box"].item() == pytest.approx((10 * 4 / 20 - 0.5) / 3)  # the true box is the third region


@pytest.mark.parametrize("name", ["rpa", "dapro", "teacher"])
@pytest.mark.parametrize("size", [(64, 80), (9, 64)])
def test_a_batch_without_boxes_trains_the_background(name, size, make_run):
    detector = make_run(name).start()
    losses = detector.losses(detector(full_canvas(255 * torch.rand(1, 3, *size)), Depth.PROPOSALS), targets_of())
    sum(losses.values()).backward()
    assert losses["box"] == losses["rpn_box"] == 0
    assert losses["class"].isfinite()
    assert losses["rpn_class"] > 0
    assert all(p.grad.isfinite().all() for p in detector.parameters() if p.grad is not None)
    assert detector.rpn.conv.weight.grad.any()


def test_hard_suppression_drops_an_overlapping_box_and_soft_suppression_lowers_its_score():
    boxes = torch.tensor([[[0.0, 0, 10, 10], [0, 0, 10, 6], [0, 0, 10, 10], [0, 0, 10, 10]]])
    scores = torch.tensor([[0.9, 0.8, 0.5, 1.0]])
    candidates = Detections(boxes, torch.tensor([[0, 0, 1, 0]]), scores, valid=scores < 1)
    settings = HeadSettings(samples=1, min_score=0.001, nms_iou=0.5)
    hard, soft = (suppress(candidates, settings, "auto") for suppress in (hard_nms, soft_nms))
    assert hard.scores[hard.valid].tolist() == pytest.approx([0.9, 0.5])
    assert soft.scores[soft.valid].tolist() == pytest.approx([0.9, 0.5, 0.8 * math.exp(-(0.6**2) / 0.5)])
    assert not soft_nms(candidates._replace(valid=scores > 1), settings, "auto").valid.any()
