"""RPN prototype alignment (RPA §3.2 and §3.3)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from daod.detector.boxes import BACKGROUND, IGNORED, Objects, draw, match
from daod.detector.faster_rcnn import Pass
from daod.detector.parts import STRIDE
from daod.detector.vgg import BINS, VggHead
from daod.progress import track
from daod.techniques.grad_cam import grad_cam
from daod.techniques.pseudo_labels import PseudoLabels
from daod.training.stage import Context, Step, Technique, TechniqueSettings
from daod_kernels import prototype_loss, roi_prototype_loss

LOW_IOU, HIGH_IOU = 0.3, 0.7
STARTING_PROPOSALS = 100


@dataclass(frozen=True, kw_only=True)
class Prototypes(TechniqueSettings):
    cost = 0.8

    weight: float = 0.1
    """λ2 of Eq. 7, for each domain."""
    margin: float = 0.0
    rate_factor: float = 10.0
    keep_fraction: float = 0.6
    """ρ: the part of each class's detections that become pseudo-labels."""
    min_score: float = 0.05
    refresh: float = 3 / 80
    """The part of the schedule between two rounds of pseudo-labelling."""
    grad_cam: bool = True
    fused: bool = False
    """Pool the RPN's own map, in place of running its convolution on each pooled region. A different function."""
    max_foreground: int | None = None
    """Per image; the paper takes all."""

    def build(self, context: Context) -> Technique:
        return PrototypeAlignment(context, self)


class PrototypeAlignment(Technique):
    def __init__(self, context: Context, settings: Prototypes) -> None:
        super().__init__(context)
        self.settings = settings
        self.prototypes = nn.Parameter(0.01 * torch.randn(2, context.detector.backbone.channels["top"]))
        self.pseudo_labels = PseudoLabels()

    @property
    def head(self) -> VggHead:
        assert isinstance(self.context.detector.head, VggHead)
        return self.context.detector.head

    def optimizer(self) -> torch.optim.Optimizer:
        solver = self.context.stage.solver
        return solver.optimizer([self.prototypes], self.settings.rate_factor * solver.rate)

    def prepare(self, step: Step) -> None:
        stage = self.context.stage
        period = max(round(self.settings.refresh * stage.schedule), 1)
        if (step.number - stage.steps.start) % period == 0:
            coming = range(step.number, min(step.number + period, stage.steps.stop))
            self.context.detector.eval()
            self._label(coming)
            if step.number == stage.steps.start:
                self._start_at_target_means(coming)
            self.context.detector.train()

    @torch.no_grad()
    def _label(self, steps: range) -> None:
        """Pseudo-label the target views that these steps will see."""
        context, settings = self.context, self.settings
        views = [
            view for n in track(steps, "Pseudo-labels") for view in context.detector.detect(Step(context, n).target)
        ]
        self.pseudo_labels.replace(
            steps.start * context.stage.views.batch, views, settings.keep_fraction, settings.min_score
        )

    def _pseudo_objects(self, number: int) -> list[Objects]:
        batch = self.context.stage.views.batch
        return [self.pseudo_labels.objects(number * batch + slot, self.prototypes.device) for slot in range(batch)]

    @torch.no_grad()
    def _start_at_target_means(self, steps: range) -> None:
        """Each prototype starts as the direction of the summed features (Eq. 5) of its group of target proposals."""
        detector, sums = self.context.detector, torch.zeros_like(self.prototypes)
        for number in track(steps, "Prototypes"):
            seen = Step(self.context, number).target
            for image, objects in enumerate(self._pseudo_objects(number)):
                if len(objects.boxes):
                    boxes, one = seen.proposals[image][:STARTING_PROPOSALS], slice(image, image + 1)
                    matches = match(boxes, objects, LOW_IOU, HIGH_IOU)
                    boxes, matches = boxes[matches != IGNORED], matches[matches != IGNORED]
                    if self.settings.fused:
                        features = self.head.pool(seen.rpn.hidden[one], [boxes], detector.kernels)
                    else:
                        features = detector.rpn.hidden(self.head.pool(seen.top[one], [boxes], detector.kernels))
                    sums += torch.stack([matches < 0, matches >= 0]).to(sums.dtype) @ features.mean((2, 3))
        self.prototypes.copy_(torch.where(sums.any(1, keepdim=True), F.normalize(sums), self.prototypes))

    def _sample(self, proposals: Tensor, objects: Objects) -> tuple[Tensor, Tensor]:
        """Foreground proposals, then as many background ones; and the class of each, -1 for background."""
        matches = match(proposals, objects, LOW_IOU, HIGH_IOU)
        background = draw(matches == BACKGROUND, len(proposals))
        foreground = draw(matches >= 0, (self.settings.max_foreground or len(proposals)) if len(background) else 0)
        background = background[torch.arange(len(foreground), device=background.device) % max(len(background), 1)]
        classes = F.pad(objects.labels[matches[foreground]], (0, len(background)), value=-1)
        return proposals[torch.cat([foreground, background])], classes

    def alignment(self, seen: Pass, truth: Sequence[Objects]) -> Tensor:
        """Eq. 6 for one domain, on the features of Eq. 4 and 5, or of Eq. 8 with Grad-CAM."""
        detector, settings = self.context.detector, self.settings
        boxes, by_image = zip(*map(self._sample, seen.proposals, truth), strict=True)
        classes, cam = torch.cat(by_image), None
        foreground = classes >= 0
        if settings.grad_cam and len(classes):
            chosen = [some[labels >= 0] for some, labels in zip(boxes, by_image, strict=True)]
            cam = seen.top.new_zeros(len(classes), BINS, BINS)
            cam[foreground] = grad_cam(
                self.head, self.head.pool(seen.top.detach(), chosen, detector.kernels), classes[foreground]
            )
        options: dict[str, Any] = {"cam": cam, "margin": settings.margin, "backend": detector.kernels}
        if settings.fused:
            return roi_prototype_loss(
                seen.rpn.hidden,
                boxes,
                foreground,
                self.prototypes,
                output_size=BINS,
                spatial_scale=1 / STRIDE,
                **options,
            )
        features = detector.rpn.hidden(self.head.pool(seen.top, boxes, detector.kernels))
        return prototype_loss(features, foreground, self.prototypes, **options)

    def losses(self, step: Step) -> dict[str, Tensor]:
        return {
            "alignment_source": self.settings.weight * self.alignment(step.source, step.truth),
            "alignment_target": self.settings.weight * self.alignment(step.target, self._pseudo_objects(step.number)),
        }
