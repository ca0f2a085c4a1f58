"""The class-agnostic region proposal network."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import clip_boxes_to_image

from daod.detector.boxes import BACKGROUND, Objects, balanced, decode, encode, match
from daod.detector.conv import Conv, normal_
from daod.detector.settings import RpnSettings
from daod.detector.suppression import first_survivors

NEGATIVE_IOU = 0.3
SAMPLES = 256
UNIT_WEIGHTS = (1.0, 1.0)


class RpnOutput(NamedTuple):
    hidden: list[Tensor]  # [B, C, H, W] for each level, after the convolution and its ReLU
    objectness: Tensor  # [B, anchors]
    deltas: Tensor  # [B, anchors, 4]
    anchors: Tensor  # [anchors, 4]


class Rpn(nn.Module):
    def __init__(self, channels: int, settings: RpnSettings, strides: Sequence[int]) -> None:
        super().__init__()
        self.settings, self.strides = settings, strides
        shapes = len(settings.anchor_sizes) // len(strides) * len(settings.anchor_ratios)
        hidden = settings.channels or channels
        self.conv = Conv(channels, hidden, 3)
        self.objectness, self.regressor = Conv(hidden, shapes, 1), Conv(hidden, 4 * shapes, 1)
        for layer in (self.conv, self.objectness, self.regressor):
            normal_(layer, 0.01)

    def hidden(self, features: Tensor) -> Tensor:
        """RPN_conv of RPA's Eq. 5, with the ReLU that the RPN's two outputs see."""
        return self.conv(features).relu_()

    def anchors(self, levels: Sequence[Tensor]) -> Tensor:
        sizes, ratios, device = self.settings.anchor_sizes, self.settings.anchor_ratios, levels[0].device
        shapes = torch.tensor(
            [(size / ratio**0.5, size * ratio**0.5) for size in sizes for ratio in ratios], device=device
        )
        anchors = []
        for level, stride, half in zip(levels, self.strides, (shapes / 2).chunk(len(levels)), strict=True):
            ys, xs = (torch.arange(length, device=device) for length in level.shape[2:])
            centres = (torch.stack(torch.meshgrid(xs, ys, indexing="xy"), 2).view(-1, 1, 2) + 0.5) * stride
            anchors.append(torch.cat([centres - half, centres + half], 2).flatten(0, 1))
        return torch.cat(anchors)

    def _standardised(self, level: Tensor) -> Tensor:
        level = level - level.mean((2, 3), keepdim=True)
        return level * (level.square().mean((1, 2, 3), keepdim=True) + 1e-5).rsqrt()

    def forward(self, levels: Sequence[Tensor]) -> RpnOutput:
        hidden = [self.hidden(self._standardised(level) if self.settings.standardise else level) for level in levels]
        objectness, deltas = (
            torch.cat([layer(level).permute(0, 2, 3, 1).flatten(1) for level in hidden], 1).float()
            for layer in (self.objectness, self.regressor)
        )
        return RpnOutput(hidden, objectness, deltas.unflatten(1, (-1, 4)), self.anchors(levels))

    @torch.no_grad()
    def propose(self, output: RpnOutput, sizes: Sequence[tuple[int, int]], counts: tuple[int, int]) -> list[Tensor]:
        """The best boxes of each image, best first. `sizes` are (height, width)."""
        proposals = []
        for objectness, deltas, size in zip(output.objectness, output.deltas, sizes, strict=True):
            scores, best = objectness.topk(torch.sym_min(counts[0], objectness.shape[0]))
            boxes = clip_boxes_to_image(decode(deltas[best], output.anchors[best], UNIT_WEIGHTS), size)
            usable = (boxes[:, 2:] - boxes[:, :2]).amin(1) > 1e-2
            boxes, scores = boxes[usable], scores[usable]
            proposals.append(boxes[first_survivors(boxes, scores, self.settings.nms_iou, counts[1])])
        return proposals

    def sample(
        self, anchors: Tensor, sizes: Sequence[tuple[int, int]], truth: Sequence[Objects]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A balanced draw: `[B, anchors]` masks of all that are drawn and of the positive, and the latter's boxes."""
        chosen = torch.zeros(len(truth), len(anchors), dtype=torch.bool, device=anchors.device)
        positive, boxes = chosen.clone(), []
        for image, (size, objects) in enumerate(zip(sizes, truth, strict=True)):
            usable = torch.arange(len(anchors), device=anchors.device)
            if self.settings.ignore_border_anchors:
                usable = usable[(anchors == clip_boxes_to_image(anchors, size)).all(1)]
            matches = match(anchors[usable], objects, NEGATIVE_IOU, self.settings.positive_iou, keep_best=True)
            found, background = balanced(matches >= 0, matches == BACKGROUND, SAMPLES, 0.5)
            chosen[image, usable[torch.cat([found, background])]] = positive[image, usable[found]] = True
            boxes.append(objects.boxes[matches[found.sort().values]])
        return chosen, positive, torch.cat(boxes)

    def losses(
        self, output: RpnOutput, sizes: Sequence[tuple[int, int]], truth: Sequence[Objects]
    ) -> dict[str, Tensor]:
        """The two RPN terms of RPA's Eq. 2, each over the sampled anchors."""
        chosen, positive, boxes = self.sample(output.anchors, sizes, truth)
        labels, wanted = positive[chosen].float(), encode(boxes, output.anchors[positive.nonzero()[:, 1]], UNIT_WEIGHTS)
        entropy = F.binary_cross_entropy_with_logits(output.objectness[chosen], labels, reduction="sum")
        error = F.smooth_l1_loss(output.deltas[positive], wanted, reduction="sum", beta=self.settings.smooth_l1_beta)
        return {"rpn_class": entropy / max(len(labels), 1), "rpn_box": error / max(len(labels), 1)}
