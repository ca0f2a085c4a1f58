"""The one Faster R-CNN that every method trains: a backbone, an RPN and a region head."""

import copy
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from daod.detector.backbones.base import Backbone, Restyle, unchanged
from daod.detector.backbones.clip import ClipBackbone, image_encoder
from daod.detector.backbones.pyramid import Pyramid
from daod.detector.backbones.vgg import VggBackbone
from daod.detector.boxes import clip, decode, encode, shorter_side
from daod.detector.heads.base import DELTA_WEIGHTS, RegionHead
from daod.detector.heads.clip import ClipHead
from daod.detector.heads.dense import DenseHead
from daod.detector.imported.network import LevelwiseRpn, ResNetPyramid, TorchvisionHead
from daod.detector.layers import PUBLISHED_WIDTH, freeze_norms
from daod.detector.losses import SampledRpnLoss, box_loss, quality_rpn_loss
from daod.detector.matching import Draw, draw_balanced, match
from daod.detector.outputs import Depth, Outputs, Regions
from daod.detector.rpn import Rpn
from daod.detector.settings import DetectorSettings
from daod.detector.structures import Detections, ImageBatch, Proposals, Targets, take
from daod.detector.suppression import hard_nms
from daod_kernels import Backend

FOREGROUND_IOU = 0.5


class TrainingRegions(NamedTuple):
    """The regions of a batch that the region head is trained on."""

    boxes: Tensor  # [B, R, 4]
    labels: Tensor  # [B, R]; the background's label is the number of classes
    objects: Tensor  # [B, R, 4]: the true box of each foreground region
    draw: Draw


def _network(settings: DetectorSettings) -> tuple[Backbone, RegionHead]:
    width = settings.width or PUBLISHED_WIDTH
    if settings.network == "vgg16":
        return VggBackbone(width), DenseHead(settings, channels=8 * width, hidden=64 * width)
    if settings.network == "clip-rn50":
        encoder = image_encoder(width)
        return ClipBackbone(encoder), ClipHead(encoder, len(settings.classes))
    pyramid = Pyramid(settings)
    channels = pyramid.channels[pyramid.levels[0]]
    return pyramid, DenseHead(settings, channels=channels, hidden=4 * channels)


def _parts(settings: DetectorSettings) -> tuple[Backbone, RegionHead, Rpn]:
    if settings.is_imported:
        version = {"second_version": settings.network == "torchvision-v2"}
        return ResNetPyramid(**version), TorchvisionHead(settings, **version), LevelwiseRpn(settings, **version)
    backbone, head = _network(settings)
    return backbone, head, Rpn(backbone.channels[backbone.levels[0]], settings.rpn, settings.strides)


def deltas_of_class(deltas: Tensor, labels: Tensor) -> Tensor:
    """`[B, R, 4]`: each region's deltas for its label. The background has none, and gets the last class's."""
    chosen = labels.clamp_max(deltas.shape[2] - 1)
    return deltas.gather(2, chosen[..., None, None].expand(-1, -1, 1, 4))[:, :, 0]


class FasterRcnn(nn.Module):
    """Works on whole padded batches, with no loop over images and no shape that depends on their content."""

    def __init__(self, settings: DetectorSettings, kernels: Backend = "auto") -> None:
        super().__init__()
        self.settings = settings
        self.kernels = kernels
        self.backbone, self.head, self.rpn = _parts(settings)
        self.rpn_losses = quality_rpn_loss if settings.rpn.loss == "quality" else SampledRpnLoss(settings.rpn)
        freeze_norms(self)

    @property
    def device(self) -> torch.device:
        return self.rpn.conv.weight.device

    def with_settings(self, settings: DetectorSettings) -> Self:
        """The same layers, with other sizes or limits."""
        changed = copy.copy(self)
        changed.settings = settings
        return changed

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        freeze_norms(self)
        return self

    def forward(self, images: ImageBatch, depth: Depth = Depth.REGIONS, restyle: Restyle = unchanged) -> Outputs:
        """Run the images through the backbone, and on as far as `depth`."""
        maps, padding = self.backbone(images, restyle)
        return self.deepen(Outputs(images, maps, self.backbone.levels, padding), depth)

    def deepen(self, outputs: Outputs, depth: Depth) -> Outputs:
        """Compute the parts that `outputs` lacks, as far as `depth`."""
        if depth >= Depth.RPN and outputs.rpn is None:
            outputs = replace(outputs, rpn=self.rpn(outputs.levels, outputs.padding))
        if depth >= Depth.PROPOSALS and outputs.proposals is None:
            outputs = replace(outputs, proposals=self.propose(outputs, for_training=self.training))
        if depth >= Depth.REGIONS and outputs.regions is None:
            outputs = replace(outputs, regions=self.classify(outputs, outputs.proposals))
        return outputs

    def propose(self, outputs: Outputs, *, for_training: bool, multiple: int = 1) -> Proposals:
        """The RPN's proposals, or those that came with the images. A large tile takes a `multiple` of them."""
        before, after = self.settings.rpn.train_proposals if for_training else self.settings.rpn.test_proposals
        counts = (multiple * before, multiple * after)
        if given := outputs.images.proposals:
            return given.first(counts[1])
        return self.rpn.propose(outputs.rpn, outputs.images.sizes, counts, self.kernels)

    def extents(self, outputs: Outputs) -> Tensor | None:
        """`[B, 2]`: how far each image's maps reach, in pixels. None if the batch has no padding."""
        return outputs.padding.extents(self.settings.strides)

    def embed(self, outputs: Outputs, boxes: Tensor) -> Tensor:
        """`[B, R, D]`: the region head's embedding of each of `[B, R, 4]` boxes."""
        return self.head.embed(outputs.levels, boxes, self.extents(outputs), self.kernels)

    def classify(self, outputs: Outputs, proposals: Proposals) -> Regions:
        return self.regions_from(proposals, self.embed(outputs, proposals.boxes))

    def regions_from(self, proposals: Proposals, embeddings: Tensor) -> Regions:
        logits = self.head.logits(embeddings, self.kernels)
        deltas = self.head.deltas(embeddings)
        return Regions(proposals.boxes, proposals.valid, embeddings, logits, deltas, proposals.quality)

    def candidates(self, regions: Regions, sizes: Tensor, min_score: float | None = None) -> Detections:
        """Each region's refined box for each class, before suppression.

        `min_score` applies to the class's probability. If the RPN estimates its boxes' quality, the score is then the
        geometric mean of the two.
        """
        scores = regions.logits.softmax(2)[..., :-1]
        boxes = clip(decode(regions.deltas, regions.boxes[:, :, None], DELTA_WEIGHTS).flatten(1, 2), sizes)
        labels = torch.arange(scores.shape[2], device=scores.device).expand_as(scores)
        likely = regions.valid[..., None] & (
            scores > (self.settings.head.min_score if min_score is None else min_score)
        )
        if regions.quality is not None:
            scores = (scores * regions.quality[..., None]).sqrt()
        return Detections(boxes, labels.flatten(1), scores.flatten(1), likely.flatten(1) & (shorter_side(boxes) > 0))

    def detections(self, outputs: Outputs, min_score: float | None = None) -> Detections:
        """The final detections of outputs that reach `Depth.REGIONS`."""
        candidates = self.candidates(outputs.regions, outputs.images.sizes, min_score)
        return hard_nms(candidates, self.settings.head, self.kernels)

    def sample_regions(self, proposals: Proposals, targets: Targets, count: int | None) -> TrainingRegions:
        """A balanced draw of `count` from the proposals and the true boxes. Without `count`, all that are matched."""
        boxes = torch.cat([proposals.boxes, targets.boxes], 1)
        usable = torch.cat([proposals.valid, targets.valid], 1)
        matches = match(boxes, usable, targets, FOREGROUND_IOU, FOREGROUND_IOU)
        fraction = self.settings.head.foreground_fraction if count else 1.0
        draw = draw_balanced(matches.foreground, matches.background, count or boxes.shape[1], fraction)
        objects = take(matches.objects, draw.indices)
        labels = torch.where(draw.foreground, take(targets.labels, objects), len(self.settings.classes))
        return TrainingRegions(take(boxes, draw.indices), labels, take(targets.boxes, objects), draw)

    def losses(self, outputs: Outputs, targets: Targets) -> dict[str, Tensor]:
        """The four terms of the detection loss, RPA's Eq. 2, for outputs that reach `Depth.PROPOSALS`."""
        settings = self.settings.head
        regions = self.sample_regions(outputs.proposals, targets, settings.samples)
        embeddings = self.embed(outputs, regions.boxes)
        deltas = deltas_of_class(self.head.deltas(embeddings), regions.labels)
        wanted = encode(regions.objects, regions.boxes, DELTA_WEIGHTS)
        return self.rpn_losses(outputs.rpn, outputs.images.sizes, targets) | {
            "class": self.head.class_loss(embeddings, regions.labels, regions.draw.valid, self.kernels),
            "box": box_loss(deltas, wanted, regions.draw, settings.smooth_l1_beta),
        }
