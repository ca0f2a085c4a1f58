"""Self-training on a teacher's confident detections, as in Adaptive Teacher and in MIC.

Only the two classification losses are taken. A high score says that a box's class is right, and not that its edges are.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from daod.detector.outputs import Depth, Outputs
from daod.detector.settings import Fraction
from daod.detector.structures import Targets, masked_mean
from daod.loading.batch import Batch
from daod.loading.transforms import Recolour, mask_blocks
from daod.training.stage import TARGET_PASS_COST, Context, Step, Technique, TechniqueSettings


@dataclass(frozen=True, kw_only=True)
class HardLabels(TechniqueSettings):
    """Trains on the target as if the teacher's detections were its labels. It needs a teacher, such as `Ema` gives."""

    key = "hard_labels"
    source_depth = Depth.NOTHING
    cost = 0.4

    weight: NonNegativeFloat = 1.0
    threshold: Fraction = 0.7
    """The least score of a pseudo-label."""
    by_confidence: bool = False
    """Weight each region's loss by the detector's own highest probability there."""
    skip_empty: bool = False
    """Leave out an image without pseudo-labels, which would otherwise be all background."""

    def build(self, context: Context) -> Technique:
        return HardSelfTraining(context, self)


class HardSelfTraining(Technique):
    """See `HardLabels`."""

    def __init__(self, context: Context, settings: HardLabels) -> None:
        super().__init__(context)
        self.settings = settings

    def pseudo_labels(self, batch: Batch, teacher: Outputs) -> Targets:
        return self.context.detector.detections(teacher, min_score=self.settings.threshold).as_targets()

    def student(self, step: Step) -> Outputs:
        """The outputs that are trained towards the pseudo-labels."""
        return step.target

    def _counted(self, valid: Tensor, labels: Targets) -> Tensor:
        """The `[B, N]` mask without the images that are left out."""
        return valid & labels.valid.any(1, keepdim=True) if self.settings.skip_empty else valid

    def _rpn_loss(self, outputs: Outputs, labels: Targets) -> Tensor:
        rpn = outputs.rpn
        on_image = torch.ones_like(rpn.objectness, dtype=torch.bool) if rpn.on_image is None else rpn.on_image
        rpn = rpn._replace(on_image=self._counted(on_image, labels))
        return self.context.detector.rpn_losses(rpn, outputs.images.sizes, labels)["rpn_class"]

    def _head_loss(self, outputs: Outputs, labels: Targets) -> Tensor:
        detector = self.context.detector
        regions = detector.sample_regions(outputs.proposals, labels, detector.settings.head.samples)
        logits = detector.head.logits(detector.embed(outputs, regions.boxes), detector.kernels).flatten(0, 1)
        entropies = F.cross_entropy(logits, regions.labels.flatten(), reduction="none")
        if self.settings.by_confidence:
            entropies = entropies * logits.detach().softmax(1).amax(1)
        return masked_mean(entropies, self._counted(regions.draw.valid, labels).flatten())

    def losses(self, step: Step) -> dict[str, Tensor]:
        outputs = self.student(step)
        return {
            "pseudo_rpn_class": self.settings.weight * self._rpn_loss(outputs, step.pseudo_labels),
            "pseudo_class": self.settings.weight * self._head_loss(outputs, step.pseudo_labels),
        }


@dataclass(frozen=True, kw_only=True)
class MaskedConsistency(HardLabels):
    """MIC (Hoyer et al.): the detector must find the teacher's objects in a recoloured image with blocks hidden.

    That image takes a pass of its own, so the stage's other techniques still see the target whole.
    """

    key = "masked_consistency"
    target_depth = Depth.RPN  # the least at which a step runs its teacher
    cost = HardLabels.cost + TARGET_PASS_COST

    threshold: Fraction = 0.8
    by_confidence: bool = True
    skip_empty: bool = True
    mask_block: PositiveInt = 32
    """The side of a block, in pixels."""
    mask_fraction: Fraction = 0.5

    def build(self, context: Context) -> Technique:
        return MaskedSelfTraining(context, self)


class MaskedSelfTraining(HardSelfTraining):
    """See `MaskedConsistency`."""

    settings: MaskedConsistency

    def __init__(self, context: Context, settings: MaskedConsistency) -> None:
        super().__init__(context, settings)
        self.recolour = Recolour()

    def student(self, step: Step) -> Outputs:
        plain = step.teacher.images
        pixels = mask_blocks(self.recolour(plain), self.settings.mask_block, self.settings.mask_fraction)
        return self.context.detector(plain._replace(pixels=pixels), Depth.PROPOSALS)
