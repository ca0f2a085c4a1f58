"""VGG16 as a backbone, and its two dense layers as a region head: RPA's detector."""

from collections.abc import Mapping, Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from daod.detector.conv import Conv, normal_
from daod.detector.parts import STRIDE, Backbone, Maps, RegionHead, Restyle, unchanged
from daod.detector.settings import DetectorSettings
from daod_kernels import Backend, roi_align

BINS = 7
BLOCKS = ((1, 2), (2, 2), (4, 3), (8, 3), (8, 3))  # each block's multiple of the width, and its convolutions
TAPS = {4: "pool1", 9: "pool2", 13: "relu3_2", 20: "relu4_2", 29: "top"}  # by torchvision's layer numbers


class VggBackbone(Backbone):
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

    def __init__(self, width: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        channels = 3
        for multiple, convolutions in BLOCKS:
            for _ in range(convolutions):
                layers += [Conv(channels, multiple * width, 3), nn.ReLU(inplace=True)]
                channels = multiple * width
            layers.append(nn.MaxPool2d(2))
        self.features = nn.Sequential(*layers[:-1])
        self.channels = {name: multiple * width for name, (multiple, _) in zip(TAPS.values(), BLOCKS, strict=True)}

    def forward(self, x: Tensor, restyle: Restyle = unchanged) -> Maps:
        maps = {}
        for index, layer in enumerate(self.features):
            x = layer(x)
            if index in TAPS:
                x = maps[TAPS[index]] = restyle(TAPS[index], x)
        return maps


class VggHead(RegionHead):
    def __init__(self, settings: DetectorSettings) -> None:
        super().__init__()
        width, classes, self.dropout = settings.width, len(settings.classes), settings.head.dropout
        self.fc6, self.fc7 = nn.Linear(8 * width * BINS**2, 64 * width), nn.Linear(64 * width, 64 * width)
        self.classifier, self.regressor = nn.Linear(64 * width, classes + 1), nn.Linear(64 * width, 4 * classes)
        normal_(self.classifier, 0.01)
        normal_(self.regressor, 0.001)

    def pool(self, top: Tensor, boxes: Sequence[Tensor], kernels: Backend) -> Tensor:
        """RPA's Eq. 4."""
        return roi_align(top, boxes, BINS, 1 / STRIDE, backend=kernels)

    def dense(self, pooled: Tensor) -> Tensor:
        hidden = F.dropout(self.fc6(pooled.flatten(1)).relu(), self.dropout, self.training)
        return F.dropout(self.fc7(hidden).relu(), self.dropout, self.training)

    def embed(self, top: Tensor, boxes: Sequence[Tensor], kernels: Backend) -> Tensor:
        return self.dense(self.pool(top, boxes, kernels))

    def logits(self, embeddings: Tensor, kernels: Backend) -> Tensor:
        return self.classifier(embeddings)

    def deltas(self, embeddings: Tensor) -> Tensor:
        return self.regressor(embeddings).unflatten(1, (-1, 4))

    def class_loss(self, embeddings: Tensor, labels: Tensor, kernels: Backend) -> Tensor:
        return F.cross_entropy(self.classifier(embeddings), labels, reduction="sum") / max(len(labels), 1)


def from_timm(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """timm's VGG16 under the detector's names. It stores the dense layers as convolutions."""
    dense = {"pre_logits.fc1": "head.fc6", "pre_logits.fc2": "head.fc7"}
    renamed = {}
    for name, tensor in weights.items():
        layer, _, kind = name.rpartition(".")
        if layer in dense:
            renamed[f"{dense[layer]}.{kind}"] = tensor.flatten(1) if kind == "weight" else tensor
        else:
            renamed[f"backbone.{name}"] = tensor
    return renamed
