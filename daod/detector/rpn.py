"""The class-agnostic region proposal network."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import clip_boxes_to_image, nms

from daod.detector.boxes import BACKGROUND, Objects, balanced, decode, encode, match
from daod.detector.conv import Conv, normal_
from daod.detector.parts import STRIDE
from daod.detector.settings import RpnSettings

NEGATIVE_IOU = 0.3
SAMPLES = 256
UNIT_WEIGHTS = (1.0, 1.0)


class RpnOutput(NamedTuple):
    hidden: Tensor  # [B, C, H, W], after the convolution and its ReLU
    objectness: Tensor  # [B, anchors]
    deltas: Tensor  # [B, anchors, 4]
    anchors: Tensor  # [anchors, 4]


class Rpn(nn.Module):
    def __init__(self, channels: int, settings: RpnSettings) -> None:
        super().__init__()
        self.settings = settings
        shapes = len(settings.anchor_sizes) * len(settings.anchor_ratios)
        hidden = settings.channels or channels
        self.conv = Conv(channels, hidden, 3)
        self.objectness, self.regressor = Conv(hidden, shapes, 1), Conv(hidden, 4 * shapes, 1)
        for layer in (self.conv, self.objectness, self.regressor):
            normal_(layer, 0.01)

    def hidden(self, features: Tensor) -> Tensor:
        """RPN_conv of RPA's Eq. 5, with the ReLU that the RPN's two outputs see."""
        return self.conv(features).relu_()

    def anchors(self, top: Tensor) -> Tensor:
        sizes, ratios = self.settings.anchor_sizes, self.settings.anchor_ratios
        half = top.new_tensor([(size / ratio**0.5, size * ratio**0.5) for size in sizes for ratio in ratios]) / 2
        ys, xs = (torch.arange(length, device=top.device) for length in top.shape[2:])
        centres = (torch.cartesian_prod(ys, xs).flip(1)[:, None] + 0.5) * STRIDE
        return torch.cat([centres - half, centres + half], 2).flatten(0, 1)

    def forward(self, top: Tensor) -> RpnOutput:
        if self.settings.standardise:
            top = top - top.mean((2, 3), keepdim=True)
            top = top * (top.square().mean((1, 2, 3), keepdim=True) + 1e-5).rsqrt()
        hidden = self.hidden(top)
        objectness, deltas = (layer(hidden).permute(0, 2, 3, 1) for layer in (self.objectness, self.regressor))
        return RpnOutput(hidden, objectness.flatten(1), deltas.reshape(len(top), -1, 4), self.anchors(top))

    @torch.no_grad()
    def propose(self, output: RpnOutput, sizes: Sequence[tuple[int, int]], counts: tuple[int, int]) -> list[Tensor]:
        """The best boxes of each image, best first. `sizes` are (height, width)."""
        proposals = []
        for objectness, deltas, size in zip(output.objectness, output.deltas, sizes, strict=True):
            scores, best = objectness.topk(min(counts[0], len(objectness)))
            boxes = clip_boxes_to_image(decode(deltas[best], output.anchors[best], UNIT_WEIGHTS), size)
            usable = (boxes[:, 2:] - boxes[:, :2]).amin(1) > 1e-2
            boxes, scores = boxes[usable], scores[usable]
            proposals.append(boxes[nms(boxes, scores, self.settings.nms_iou)[: counts[1]]])
        return proposals

    def losses(
        self, output: RpnOutput, sizes: Sequence[tuple[int, int]], truth: Sequence[Objects]
    ) -> dict[str, Tensor]:
        """The two RPN terms of RPA's Eq. 2, each over the sampled anchors."""
        class_loss = box_loss = output.objectness.new_zeros(())
        sampled = 0
        for objectness, deltas, size, objects in zip(output.objectness, output.deltas, sizes, truth, strict=True):
            anchors = output.anchors
            if self.settings.ignore_border_anchors:
                inside = (anchors == clip_boxes_to_image(anchors, size)).all(1)
                anchors, objectness, deltas = anchors[inside], objectness[inside], deltas[inside]
            matches = match(anchors, objects, NEGATIVE_IOU, self.settings.positive_iou, keep_best=True)
            positive, negative = balanced(matches >= 0, matches == BACKGROUND, SAMPLES, 0.5)
            sampled += len(positive) + len(negative)
            class_loss = class_loss + F.softplus(-objectness[positive]).sum() + F.softplus(objectness[negative]).sum()
            wanted = encode(objects.boxes[matches[positive]], anchors[positive], UNIT_WEIGHTS)
            beta = self.settings.smooth_l1_beta
            box_loss = box_loss + F.smooth_l1_loss(deltas[positive], wanted, reduction="sum", beta=beta)
        return {"rpn_class": class_loss / max(sampled, 1), "rpn_box": box_loss / max(sampled, 1)}
