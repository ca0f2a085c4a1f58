"""The parts in which torchvision's Faster R-CNN differs from the default detector, so that its detections match."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torchvision.models import resnet50
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead, TwoMLPHead

from daod.detector.anchors import Anchors
from daod.detector.backbones.base import IMAGENET_MEAN, IMAGENET_STD, Backbone, Maps
from daod.detector.heads.dense import BINS, DenseHead
from daod.detector.rpn import Rpn, RpnOutput
from daod.detector.settings import DetectorSettings, RpnSettings
from daod_kernels import Backend, pyramid_roi_align

CHANNELS = 256
HIDDEN = 1024
POOLED_LEVELS = 4  # the fifth serves the RPN alone
SAMPLING_RATIO = 2


class ResNetPyramid(Backbone):
    """torchvision's ResNet-50 and feature pyramid. The second version has batch norms in the pyramid."""

    levels = ("0", "1", "2", "3", "pool")
    multiple = 32

    def __init__(self, *, second_version: bool) -> None:
        super().__init__(IMAGENET_MEAN, IMAGENET_STD)
        stages = {f"layer{number + 1}": str(number) for number in range(POOLED_LEVELS)}
        norm = nn.BatchNorm2d if second_version else None
        stock = BackboneWithFPN(resnet50(), stages, [256, 512, 1024, 2048], CHANNELS, norm_layer=norm)
        self.body = stock.body
        self.fpn = stock.fpn
        self.channels = dict.fromkeys(self.levels, CHANNELS)
        self.guard_against_padding()

    def map_sizes(self, sizes: Tensor, stride: int) -> Tensor:
        """Each image's unpadded size on a level. It is rounded up, since the last level's pooling keeps an odd row."""
        return -(-super().map_sizes(sizes, 1) // stride)

    def extract(self, x: Tensor, restyle: Callable[[str, Tensor], Tensor]) -> Maps:
        return {name: restyle(name, level) for name, level in self.fpn(self.body(x)).items()}


class CornerAnchors(Anchors):
    """Anchors of whole pixels around each cell's top left corner.

    torchvision takes a level's stride as the canvas's side over the level's, rounded down. So the last level's is
    under 64 wherever that does not divide the canvas.
    """

    def __init__(self, settings: RpnSettings, strides: Sequence[int]) -> None:
        super().__init__(settings, strides)
        self.offsets.round_()

    def centres(self, cells: Tensor, index: int, levels: Sequence[Tensor]) -> Tensor:
        height, width = (self.strides[0] * levels[0].shape[axis] // levels[index].shape[axis] for axis in (2, 3))
        return torch.cat([cells[..., :1] * width, cells[..., 1:2] * height] * 2, -1)


class LevelwiseRpn(Rpn):
    """An RPN that takes the top anchors of each level, and runs NMS within each level, as torchvision's does."""

    def __init__(self, settings: DetectorSettings, *, second_version: bool) -> None:
        super().__init__(CHANNELS, settings.rpn, settings.strides)
        self.anchors = CornerAnchors(settings.rpn, settings.strides)
        self.second_conv = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1) if second_version else None

    def hidden(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        hidden = super().hidden(features, mask)
        if self.second_conv is None:
            return hidden
        return self.second_conv(hidden if mask is None else hidden * mask).relu_()

    def best_anchors(self, logits: Tensor, output: RpnOutput, count: int) -> tuple[Tensor, Tensor, Tensor | None]:
        scores, indices, groups = [], [], []
        first = 0
        for number, level in enumerate(output.hidden):
            anchors = level.shape[2] * level.shape[3] * self.anchors.per_cell
            best = logits[:, first : first + anchors].topk(min(count, anchors))
            scores.append(best.values)
            indices.append(best.indices + first)
            groups.append(torch.full_like(best.indices, number))
            first += anchors
        return torch.cat(scores, 1), torch.cat(indices, 1), torch.cat(groups, 1)


class TorchvisionHead(DenseHead):
    """Two dense layers, or in the second version four convolutions and one dense layer."""

    def __init__(self, settings: DetectorSettings, *, second_version: bool) -> None:
        super().__init__(settings, channels=1, hidden=HIDDEN)
        del self.fc6, self.fc7
        if second_version:
            self.layers = FastRCNNConvFCHead((CHANNELS, BINS, BINS), [CHANNELS] * 4, [HIDDEN], nn.BatchNorm2d)
        else:
            self.layers = TwoMLPHead(CHANNELS * BINS**2, HIDDEN)

    def embed(self, levels: Sequence[Tensor], boxes: Tensor, extents: Tensor | None, kernels: Backend) -> Tensor:
        levels, strides = levels[:POOLED_LEVELS], self.strides[:POOLED_LEVELS]
        pooled = pyramid_roi_align(levels, boxes, BINS, strides, SAMPLING_RATIO, extents=extents, backend=kernels)
        return self.layers(pooled).unflatten(0, boxes.shape[:2])
