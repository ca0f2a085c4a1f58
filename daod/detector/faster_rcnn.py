"""The one Faster R-CNN that every method trains: a backbone, an RPN and a region head."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import clip_boxes_to_image

from daod.detector.boxes import BACKGROUND, IGNORED, Objects, balanced, decode, encode, match
from daod.detector.networks import NETWORKS
from daod.detector.parts import DELTA_WEIGHTS, Backbone, Maps, RegionHead, Restyle, unchanged
from daod.detector.rpn import Rpn, RpnOutput
from daod.detector.settings import DetectorSettings
from daod.detector.suppression import Detections, hard_nms
from daod_kernels import Backend

FOREGROUND_IOU = 0.5


class Regions(NamedTuple):
    """Training regions of one image."""

    boxes: Tensor  # [R, 4]
    labels: Tensor  # [R]; the background is the number of classes
    objects: Tensor  # [F, 4]: the true boxes of the foreground regions, which come first


class FasterRcnn(nn.Module):
    def __init__(self, settings: DetectorSettings, kernels: Backend = "auto") -> None:
        super().__init__()
        self.settings, self.kernels = settings, kernels
        self.backbone: Backbone = NETWORKS[settings.network].backbone(settings)
        self.rpn = Rpn(self.backbone.channels[self.backbone.levels[0]], settings.rpn, settings.strides)
        self.head: RegionHead = NETWORKS[settings.network].head(settings)

    @property
    def device(self) -> torch.device:
        return self.rpn.conv.weight.device

    def sample_regions(self, proposals: Tensor, objects: Objects, count: int | None) -> Regions:
        """A balanced draw of `count` from the proposals and true boxes; without `count`, all that are not ignored."""
        boxes = torch.cat([proposals, objects.boxes])
        matches = match(boxes, objects, FOREGROUND_IOU, FOREGROUND_IOU)
        limits = (
            (int((matches != IGNORED).sum()), 1.0) if count is None else (count, self.settings.head.foreground_fraction)
        )
        foreground, background = balanced(matches >= 0, matches == BACKGROUND, *limits)
        labels = F.pad(objects.labels[matches[foreground]], (0, len(background)), value=len(self.settings.classes))
        return Regions(boxes[torch.cat([foreground, background])], labels, objects.boxes[matches[foreground]])

    def losses(self, seen: "Pass", truth: Sequence[Objects]) -> dict[str, Tensor]:
        """The four terms of the detection loss, RPA's Eq. 2."""
        count = self.settings.head.samples
        regions = [self.sample_regions(*image, count) for image in zip(seen.proposals, truth, strict=True)]
        embeddings = self.head.embed(seen.levels, [some.boxes for some in regions], self.kernels)
        boxes, labels, objects = map(torch.cat, zip(*regions, strict=True))
        rows = (labels < len(self.settings.classes)).nonzero()[:, 0]
        deltas = self.head.deltas(embeddings)[rows, labels[rows]]
        wanted = encode(objects, boxes[rows], DELTA_WEIGHTS)
        box_loss = F.smooth_l1_loss(deltas, wanted, reduction="sum", beta=self.settings.head.smooth_l1_beta)
        return self.rpn.losses(seen.rpn, seen.sizes, truth) | {
            "class": self.head.class_loss(embeddings, labels, self.kernels),
            "box": box_loss / max(len(labels), 1),
        }

    def candidates(self, proposals: Tensor, embeddings: Tensor, size: tuple[int, int]) -> Detections:
        """Each proposal's refined box for each class that it may be, before suppression."""
        scores = self.head.logits(embeddings, self.kernels).softmax(1)[:, :-1]
        boxes = clip_boxes_to_image(decode(self.head.deltas(embeddings), proposals[:, None], DELTA_WEIGHTS), size)
        usable = (scores > self.settings.head.min_score) & (boxes[..., 2:] > boxes[..., :2]).all(2)
        return Detections(boxes[usable], usable.nonzero()[:, 1], scores[usable])


@dataclass
class Pass:
    """A batch on its way through a detector. Each result is computed when first asked for, and then shared."""

    detector: FasterRcnn
    images: Sequence[Tensor]
    """`[3, H, W]` each, of 0 to 255, on the detector's device."""
    restyle: Restyle = unchanged
    given: Sequence[Tensor] = ()
    """Each image's proposals, best first, in place of the RPN's."""

    @property
    def sizes(self) -> list[tuple[int, int]]:
        return [(image.shape[1], image.shape[2]) for image in self.images]

    @cached_property
    def maps(self) -> Maps:
        return self.detector.backbone(self.detector.backbone.batch(self.images), self.restyle)

    @property
    def levels(self) -> list[Tensor]:
        return [self.maps[name] for name in self.detector.backbone.levels]

    @cached_property
    def rpn(self) -> RpnOutput:
        return self.detector.rpn(self.levels)

    def propose(self, *, training: bool) -> list[Tensor]:
        settings = self.detector.settings.rpn
        counts = settings.train_proposals if training else settings.test_proposals
        return [some[: counts[1]] for some in self.given] or self.detector.rpn.propose(self.rpn, self.sizes, counts)

    @cached_property
    def proposals(self) -> list[Tensor]:
        return self.propose(training=self.detector.training)

    @cached_property
    def embeddings(self) -> Sequence[Tensor]:
        """Of every proposal, by image."""
        embeddings = self.detector.head.embed(self.levels, self.proposals, self.detector.kernels)
        return embeddings.split([some.shape[0] for some in self.proposals])

    def detections(self) -> list[Detections]:
        images = zip(self.proposals, self.embeddings, self.sizes, strict=True)
        return [hard_nms(self.detector.candidates(*image), self.detector.settings.head) for image in images]
