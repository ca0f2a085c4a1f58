"""The region head of two dense layers, on one map or on a pyramid."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from daod.detector.conv import normal_
from daod.detector.linear import Linear
from daod.detector.parts import RegionHead
from daod.detector.settings import DetectorSettings
from daod_kernels import Backend, roi_align

BINS = 7
CELLS = 14  # a region is pooled from the coarsest level on which its side spans this many cells


class DenseHead(RegionHead):
    def __init__(self, settings: DetectorSettings, channels: int, hidden: int, *, aligned: bool) -> None:
        super().__init__()
        self.strides, self.aligned, self.dropout = settings.strides, aligned, settings.head.dropout
        self.fc6, self.fc7 = Linear(channels * BINS**2, hidden), Linear(hidden, hidden)
        classes = len(settings.classes)
        self.classifier, self.regressor = nn.Linear(hidden, classes + 1), nn.Linear(hidden, 4 * classes)
        normal_(self.classifier, 0.01)
        normal_(self.regressor, 0.001)

    def pool(self, levels: Sequence[Tensor], boxes: Sequence[Tensor], kernels: Backend) -> Tensor:
        """RPA's Eq. 4."""
        if len(levels) == 1:
            return roi_align(levels[0], boxes, BINS, 1 / self.strides[0], aligned=self.aligned, backend=kernels)
        rois = torch.cat([F.pad(some, (1, 0), value=image) for image, some in enumerate(boxes)])
        areas = (rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])
        chosen = (areas[:, None] >= rois.new_tensor([(CELLS * stride) ** 2 for stride in self.strides[1:]])).sum(1)
        pooled = levels[0].new_empty(rois.shape[0], levels[0].shape[1], BINS, BINS)
        for index, (level, stride) in enumerate(zip(levels, self.strides, strict=True)):
            rows = (chosen == index).nonzero()[:, 0]
            found = roi_align(level, rois[rows], BINS, 1 / stride, aligned=self.aligned, backend=kernels)
            pooled[rows] = found.to(pooled.dtype)
        return pooled

    def dense(self, pooled: Tensor) -> Tensor:
        hidden = F.dropout(self.fc6(pooled.flatten(1)).relu(), self.dropout, self.training)
        return F.dropout(self.fc7(hidden).relu(), self.dropout, self.training)

    def embed(self, levels: Sequence[Tensor], boxes: Sequence[Tensor], kernels: Backend) -> Tensor:
        return self.dense(self.pool(levels, boxes, kernels))

    def logits(self, embeddings: Tensor, kernels: Backend) -> Tensor:
        return self.classifier(embeddings).float()

    def deltas(self, embeddings: Tensor) -> Tensor:
        return self.regressor(embeddings).float().unflatten(1, (-1, 4))

    def class_loss(self, embeddings: Tensor, labels: Tensor, kernels: Backend) -> Tensor:
        return F.cross_entropy(self.logits(embeddings, kernels), labels, reduction="sum") / max(len(labels), 1)
