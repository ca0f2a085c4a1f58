"""Self-training with soft labels, after ALDI (Kay et al., 2024).

The teacher, a moving average of the detector, sees the target images as they are. The detector sees them strongly
augmented, and learns the teacher's outputs at the RPN and the region head. The teacher's confident detections only
choose which anchors and regions are compared.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from daod.detector.boxes import BACKGROUND, Objects, balanced, match
from daod.detector.faster_rcnn import FOREGROUND_IOU, Pass
from daod.techniques.augmentation import RECOLOUR, masked
from daod.training.stage import Context, Step, Technique, TechniqueSettings


@dataclass(frozen=True, kw_only=True)
class Distilled(TechniqueSettings):
    """Follows `Averaged`, and labels the target for the techniques that follow it."""

    cost = 1.4

    weight: float = 1.0
    threshold: float = 0.6
    """The least score of a pseudo-label."""
    temperature: float = 1.0
    """Divides the teacher's logits; below 1 it sharpens them."""
    mask_block: int = 16
    mask_fraction: float = 0.3

    def build(self, context: Context) -> Technique:
        return Distillation(context, self)


class Distillation(Technique):
    def __init__(self, context: Context, settings: Distilled) -> None:
        super().__init__(context)
        self.settings = settings
        context.roles.labeller = self.objects

    def prepare(self, step: Step) -> None:
        block, fraction = self.settings.mask_block, self.settings.mask_fraction
        step.target.images = [masked(RECOLOUR(image), block, fraction) for image in step.target.images]

    def objects(self, step: Step) -> list[Objects]:
        confident = (found.select(found.scores >= self.settings.threshold) for found in step.teacher.detections())
        return [Objects(found.boxes, found.labels, found.boxes[:0]) for found in confident]

    def _rpn_losses(self, student: Pass, teacher: Pass, labels: Sequence[Objects]) -> dict[str, Tensor]:
        chosen, positive, _ = student.detector.rpn.sample(student.rpn.anchors, student.sizes, labels)
        wanted = (teacher.rpn.objectness[chosen] / self.settings.temperature).sigmoid()
        entropy = F.binary_cross_entropy_with_logits(student.rpn.objectness[chosen], wanted, reduction="sum")
        error = F.l1_loss(student.rpn.deltas[positive], teacher.rpn.deltas[positive], reduction="sum")
        return {"rpn_class": entropy / max(len(wanted), 1), "rpn_box": error / max(len(wanted), 1)}

    def _head_losses(self, student: Pass, teacher: Pass, labels: Sequence[Objects]) -> dict[str, Tensor]:
        """On a balanced draw from the teacher's proposals, which it has embedded already."""
        head, settings, kernels = student.detector.head, student.detector.settings.head, student.detector.kernels
        boxes, taught = [], []
        for proposals, embeddings, objects in zip(teacher.proposals, teacher.embeddings, labels, strict=True):
            matches = match(proposals, objects, FOREGROUND_IOU, FOREGROUND_IOU)
            rows = torch.cat(
                balanced(matches >= 0, matches == BACKGROUND, settings.samples, settings.foreground_fraction)
            )
            boxes.append(proposals[rows])
            taught.append(embeddings[rows])
        own, teachers = head.embed(student.levels, boxes, kernels), torch.cat(taught)
        wanted = (teacher.detector.head.logits(teachers, kernels) / self.settings.temperature).softmax(1)
        classes = wanted.argmax(1)
        rows = (classes < wanted.shape[1] - 1).nonzero()[:, 0]
        deltas, wanted_deltas = (
            d[rows, classes[rows]] for d in (head.deltas(own), teacher.detector.head.deltas(teachers))
        )
        return {
            "class": F.cross_entropy(head.logits(own, kernels), wanted, reduction="sum") / max(len(own), 1),
            "box": F.l1_loss(deltas, wanted_deltas, reduction="sum") / max(len(own), 1),
        }

    def losses(self, step: Step) -> dict[str, Tensor]:
        seen = step.target, step.teacher, step.pseudo_labels
        losses = self._rpn_losses(*seen) | self._head_losses(*seen)
        return {f"distilled_{name}": self.settings.weight * loss for name, loss in losses.items()}
