"""Self-training with soft labels, after ALDI (Kay et al., 2024).

The teacher, a moving average of the detector, sees the target images as they are. The detector sees them strongly
augmented, and learns the teacher's outputs at the RPN and at the region head. The teacher's confident detections
choose which regions are compared. They also guide the RPN's boxes, as its kind of loss has it.
"""

from dataclasses import dataclass

import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from daod.detector.faster_rcnn import FOREGROUND_IOU, deltas_of_class
from daod.detector.losses import box_loss
from daod.detector.matching import draw_balanced, match
from daod.detector.outputs import Depth, Outputs
from daod.detector.settings import Fraction
from daod.detector.structures import Targets, masked_mean, take
from daod.loading.batch import Batch
from daod.loading.transforms import Recolour, mask_blocks
from daod.training.stage import Context, Step, Technique, TechniqueSettings


@dataclass(frozen=True, kw_only=True)
class Distillation(TechniqueSettings):
    """Needs a teacher, such as `Ema` gives. It labels the target for the stage's other techniques too."""

    key = "distillation"
    source_depth = Depth.NOTHING
    target_depth = Depth.RPN
    cost = 0.4

    weight: NonNegativeFloat = 1.0
    threshold: Fraction = 0.6
    """The least score of a pseudo-label."""
    temperature: PositiveFloat = 1.0
    """It divides the teacher's logits, so a value below 1 sharpens them."""
    mask_block: PositiveInt = 16
    """The side, in pixels, of the blocks that are hidden from the detector."""
    mask_fraction: Fraction = 0.3

    def build(self, context: Context) -> Technique:
        return DistillationLoss(context, self)


class DistillationLoss(Technique):
    """See `Distillation`."""

    def __init__(self, context: Context, settings: Distillation) -> None:
        super().__init__(context)
        self.settings = settings
        self.recolour = Recolour()

    def prepare(self, batch: Batch) -> Batch:
        pixels = mask_blocks(self.recolour(batch.target), self.settings.mask_block, self.settings.mask_fraction)
        return batch._replace(target=batch.target._replace(pixels=pixels))

    def pseudo_labels(self, batch: Batch, teacher: Outputs) -> Targets:
        return self.context.detector.detections(teacher, min_score=self.settings.threshold).as_targets()

    def _rpn_losses(self, step: Step) -> dict[str, Tensor]:
        taught = step.teacher.rpn
        taught = taught._replace(objectness=taught.objectness / self.settings.temperature)
        return self.context.detector.rpn_losses(step.target.rpn, step.target.images.sizes, step.pseudo_labels, taught)

    def _head_losses(self, step: Step) -> dict[str, Tensor]:
        """On a balanced draw from the teacher's proposals, which the teacher has classified already."""
        detector, taught = self.context.detector, step.teacher.regions
        head = detector.settings.head
        matches = match(taught.boxes, taught.valid, step.pseudo_labels, FOREGROUND_IOU, FOREGROUND_IOU)
        draw = draw_balanced(matches.foreground, matches.background, head.samples, head.foreground_fraction)
        embeddings = detector.embed(step.target, take(taught.boxes, draw.indices))

        wanted = (take(taught.logits, draw.indices) / self.settings.temperature).softmax(2)
        logits = detector.head.logits(embeddings, detector.kernels)
        entropies = F.cross_entropy(logits.flatten(0, 1), wanted.flatten(0, 1), reduction="none")

        # Boxes are compared wherever the teacher's best guess is not the background.
        labels = wanted.argmax(2)
        objects = draw._replace(foreground=draw.valid & (labels < len(detector.settings.classes)))
        deltas = deltas_of_class(detector.head.deltas(embeddings), labels)
        wanted_deltas = deltas_of_class(take(taught.deltas, draw.indices), labels)
        return {"class": masked_mean(entropies, draw.valid.flatten()), "box": box_loss(deltas, wanted_deltas, objects)}

    def losses(self, step: Step) -> dict[str, Tensor]:
        losses = self._rpn_losses(step) | self._head_losses(step)
        return {f"distilled_{name}": self.settings.weight * loss for name, loss in losses.items()}
