"""Suppression of overlapping boxes, among proposals and among an image's detections."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import batched_nms, box_iou, nms

from daod.detector.settings import HeadSettings

SOFT_SIGMA = 0.5


class Detections(NamedTuple):
    boxes: Tensor  # [N, 4] corners
    labels: Tensor  # [N] zero-based classes
    scores: Tensor  # [N], falling

    def select(self, which: Tensor) -> "Detections":
        return Detections(*(part[which] for part in self))


def first_survivors(boxes: Tensor, scores: Tensor, iou: float, count: int) -> Tensor:
    """`nms(...)[:count]` of falling scores. Only better boxes suppress a box, so a CPU tries the best few first."""
    tried = 3 * count
    while boxes.is_cpu and not torch.compiler.is_exporting() and 0 < 2 * tried <= len(boxes):
        if len(kept := nms(boxes[:tried], scores[:tried], iou)) >= count:
            return kept[:count]
        tried *= 3
    return nms(boxes, scores, iou)[:count]


def hard_nms(candidates: Detections, settings: HeadSettings) -> Detections:
    boxes, labels, scores = candidates
    if torch.compiler.is_exporting():  # `batched_nms` branches on the number of boxes; this moves the classes apart
        kept = nms(boxes + labels[:, None] * F.pad(boxes.flatten() + 1, (0, 1)).amax(0), scores, settings.nms_iou)
    else:
        kept = batched_nms(boxes, scores, labels, settings.nms_iou)
    return candidates.select(kept[: settings.detections])


def soft_nms(candidates: Detections, settings: HeadSettings) -> Detections:
    """Gaussian soft-NMS within each class (Bodla et al., 2017), as DA-Pro's test scripts use it."""
    boxes, labels, scores = (part.cpu().clone() for part in candidates)
    kept, final = [], []
    for _ in range(min(settings.detections, len(scores))):
        best = int(scores.argmax())
        if scores[best] <= settings.min_score:
            break
        kept.append(best)
        final.append(float(scores[best]))
        scores *= (-(box_iou(boxes[best, None], boxes)[0] * (labels == labels[best])).square() / SOFT_SIGMA).exp()
        scores[best] = 0
    return Detections(boxes[kept], labels[kept], torch.tensor(final))
