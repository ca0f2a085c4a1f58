"""The class-agnostic region proposal network."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from daod.detector.anchors import Anchors
from daod.detector.boxes import UNIT_WEIGHTS, clip, decode, shorter_side
from daod.detector.layers import init_normal
from daod.detector.padding import Padding, erase, spatial_mean
from daod.detector.settings import RpnSettings
from daod.detector.structures import Proposals, take
from daod_kernels import Backend, nms

MIN_PROPOSAL_SIDE = 1e-2
FIRST_QUALITY_LOGIT = -4.6  # 1%, so that the many empty anchors do not swamp the first steps


class RpnOutput(NamedTuple):
    """What the RPN predicts for every anchor of a batch."""

    hidden: list[Tensor]  # [B, C, h, w] for each level, after the convolution and its ReLU
    objectness: Tensor  # [B, A] logits
    deltas: Tensor  # [B, A, 4]
    anchors: Tensor  # [A, 4]
    on_image: Tensor | None  # [B, A]: the anchor's cell is not padding; None if the batch has no padding


def standardise(level: Tensor, mask: Tensor | None) -> Tensor:
    """Centre each channel of each image's map, and scale the whole map to variance 1."""
    centred = level - spatial_mean(level, mask)
    variance = spatial_mean(centred.square(), mask).mean(1, keepdim=True)
    return centred * (variance + 1e-5).rsqrt()


class Rpn(nn.Module):
    """One 3×3 convolution, and from it an objectness logit and a box for each anchor. All levels share them."""

    def __init__(self, channels: int, settings: RpnSettings, strides: Sequence[int]) -> None:
        super().__init__()
        self.settings = settings
        self.anchors = Anchors(settings, strides)
        hidden = settings.channels or channels
        self.conv = nn.Conv2d(channels, hidden, 3, padding=1)
        self.objectness = nn.Conv2d(hidden, self.anchors.per_cell, 1)
        self.regressor = nn.Conv2d(hidden, 4 * self.anchors.per_cell, 1)
        for layer in (self.conv, self.objectness, self.regressor):
            init_normal(layer, 0.01)
        if settings.loss == "quality":
            assert self.objectness.bias is not None
            nn.init.constant_(self.objectness.bias, FIRST_QUALITY_LOGIT)

    def hidden(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        """RPN_conv of RPA's Eq. 5, with the ReLU that the RPN's two outputs see."""
        return self.conv(erase(features, mask)).relu_()

    def forward(self, levels: Sequence[Tensor], padding: Padding) -> RpnOutput:
        hidden = []
        for level in levels:
            mask = padding.mask(level)
            hidden.append(self.hidden(standardise(level, mask) if self.settings.standardise else level, mask))
        # The two 1×1 convolutions run as dense layers, on the cells of all levels at once.
        cells = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in hidden], 1)
        objectness = F.linear(cells, self.objectness.weight.flatten(1), self.objectness.bias).flatten(1)
        deltas = F.linear(cells, self.regressor.weight.flatten(1), self.regressor.bias).view(cells.shape[0], -1, 4)

        anchors = self.anchors(levels)
        on_image = None
        if (extents := padding.extents(self.anchors.strides)) is not None:
            centres = (anchors[:, :2] + anchors[:, 2:]) / 2
            on_image = (centres < extents.flip(1)[:, None]).all(2)
        return RpnOutput(hidden, objectness.float(), deltas.float(), anchors, on_image)

    def best_anchors(self, logits: Tensor, output: RpnOutput, count: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """The `[B, K]` logits and indices of the anchors that go into NMS, and any groups that it keeps apart."""
        scores, indices = logits.topk(min(count, logits.shape[1]))
        return scores, indices, None

    @torch.no_grad()
    def propose(self, output: RpnOutput, sizes: Tensor, counts: tuple[int, int], kernels: Backend) -> Proposals:
        """The best boxes of each image. `counts` are how many are kept before and after NMS."""
        before, after = counts
        logits = output.objectness
        if output.on_image is not None:
            logits = torch.where(output.on_image, logits, -torch.inf)
        scores, best, groups = self.best_anchors(logits, output, before)
        boxes = clip(decode(take(output.deltas, best), output.anchors[best], UNIT_WEIGHTS), sizes)
        scores = torch.where(shorter_side(boxes) > MIN_PROPOSAL_SIDE, scores, -torch.inf)
        kept = nms(boxes, scores, self.settings.nms_iou, after, groups, backend=kernels)
        valid = kept >= 0
        rows = kept.clamp_min(0)
        quality = take(scores, rows).sigmoid() if self.settings.loss == "quality" else None
        return Proposals(torch.where(valid[..., None], take(boxes, rows), 0), valid, quality)
