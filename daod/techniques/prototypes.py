"""RPN prototype alignment (RPA §3.2 and §3.3)."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from daod.detector.heads.dense import BINS, DenseHead
from daod.detector.matching import draw, match
from daod.detector.outputs import Depth, Outputs
from daod.detector.settings import Fraction
from daod.detector.structures import Proposals, Targets, take
from daod.runtime import processes
from daod.runtime.progress import track
from daod.techniques.grad_cam import grad_cam
from daod.training.stage import Context, Step, Technique, TechniqueSettings
from daod_kernels import prototype_loss, roi_prototype_loss

LOW_IOU, HIGH_IOU = 0.3, 0.7
STARTING_PROPOSALS = 100  # of each image, whose features the prototypes start from


@dataclass(frozen=True, kw_only=True)
class Prototypes(TechniqueSettings):
    """Pulls the RPN's features of both domains towards one background and one foreground prototype.

    It needs a technique that labels the target.
    """

    key = "prototypes"
    cost = 0.45

    weight: NonNegativeFloat = 0.1
    """λ2 of Eq. 7, for each domain."""
    margin: float = 0.0
    lr_factor: PositiveFloat = 10.0
    """The prototypes learn at this multiple of the stage's learning rate."""
    start: Fraction = 3 / 80
    """The part of the schedule over whose target crops the prototypes start as means. With 0 they start at random."""
    target_labels: Literal["overlap", "hard", "soft"] = "overlap"
    """A target proposal's class: that of the pseudo-label it overlaps, the region head's best guess, or a draw from the
    region head's probabilities, which weights its two losses by them on average."""
    grad_cam: Literal["off", "foreground", "all", "soft"] = "foreground"
    """For the logit of its class on each foreground proposal, or on all; or for the foreground logits together."""
    fused: bool = False
    """Pool the RPN's finest map, in place of running its convolution on each pooled region. The result differs."""
    max_foreground: PositiveInt = 256
    """The most foreground proposals of one image that are aligned. Beyond that they are a random draw."""

    def build(self, context: Context) -> Technique:
        return PrototypeAlignment(context, self)


class Groups(NamedTuple):
    """What each of `[B, P]` proposals is taken for."""

    foreground: Tensor
    background: Tensor
    labels: Tensor  # the class of each foreground proposal


def by_overlap(proposals: Proposals, targets: Targets) -> Groups:
    matches = match(proposals.boxes, proposals.valid, targets, LOW_IOU, HIGH_IOU)
    return Groups(matches.foreground, matches.background, take(targets.labels, matches.objects))


class PrototypeAlignment(Technique):
    """See `Prototypes`."""

    def __init__(self, context: Context, settings: Prototypes) -> None:
        super().__init__(context)
        self.settings = settings
        self.prototypes = nn.Parameter(0.01 * torch.randn(2, context.detector.rpn.conv.out_channels))

    @property
    def head(self) -> DenseHead:
        assert isinstance(self.context.detector.head, DenseHead)
        return self.context.detector.head

    def optimizer(self) -> torch.optim.Optimizer:
        return self.context.stage.solver.build([self.prototypes], self.settings.lr_factor)

    def _pool(self, outputs: Outputs, levels: list[Tensor], boxes: Tensor) -> Tensor:
        detector = self.context.detector
        return self.head.pool(levels, boxes, detector.extents(outputs), detector.kernels)

    def _features(self, outputs: Outputs, boxes: Tensor) -> Tensor:
        """`[B * R, C, 7, 7]`: Eq. 4 and 5, before the mean."""
        if self.settings.fused:
            return self._pool(outputs, outputs.rpn.hidden[:1], boxes)
        return self.context.detector.rpn.hidden(self._pool(outputs, outputs.levels, boxes))

    def begin(self, number: int) -> None:
        schedule = self.context.schedule
        if number == schedule.steps.start and self.settings.start:
            self.context.detector.eval()
            try:
                self._start_at_target_means(schedule.steps[: schedule.part(self.settings.start)])
            finally:
                self.context.detector.train()

    @torch.no_grad()
    def _start_at_target_means(self, steps: range) -> None:
        """Each prototype starts as the direction of the summed features of its group of target proposals."""
        context = self.context
        numbers = context.own_batches(steps)
        sums = torch.zeros_like(self.prototypes)
        with context.loading(numbers, source=False, target=True) as batches:
            for number, batch in zip(track(numbers, "Prototypes"), batches, strict=True):
                labels = context.label_target(number, batch)
                outputs = context.detector(batch.target, Depth.PROPOSALS)
                boxes, valid, _ = outputs.proposals.first(STARTING_PROPOSALS)
                groups = by_overlap(Proposals(boxes, valid & labels.valid.any(1, keepdim=True)), labels)
                means = self._features(outputs, boxes).float().mean((2, 3))
                members = torch.stack([groups.background.flatten(), groups.foreground.flatten()])
                sums += (members[..., None] * means).sum(1)
        processes.summed(sums)
        self.prototypes.copy_(torch.where(sums.any(1, keepdim=True), F.normalize(sums), self.prototypes))

    @torch.no_grad()
    def by_region_head(self, outputs: Outputs) -> Groups:
        regions = self.context.detector.classify(outputs, outputs.proposals)
        logits = regions.logits
        if self.settings.target_labels == "soft":  # the Gumbel-max draw
            logits = logits - (-torch.rand_like(logits).log()).log()
        labels = logits.argmax(2)
        is_background = labels == logits.shape[2] - 1
        return Groups(regions.valid & ~is_background, regions.valid & is_background, labels)

    def _draw_pairs(self, groups: Groups) -> tuple[Tensor, Tensor, Tensor]:
        """`[B, F]` foreground proposals, a background one for each, and which of those pairs are valid.

        An image with too few background proposals repeats them, and one with none has no pairs.
        """
        background, is_background = draw(groups.background, self.settings.max_foreground)
        foreground, is_foreground = draw(groups.foreground, self.settings.max_foreground)
        available = is_background.sum(1, keepdim=True)
        places = torch.arange(foreground.shape[1], device=foreground.device) % available.clamp_min(1)
        return foreground, take(background, places), is_foreground & (available > 0)

    @torch.no_grad()
    def _cam(self, outputs: Outputs, boxes: Tensor, labels: Tensor) -> Tensor | None:
        """`[B * 2F, 7, 7]` for `[B, 2F, 4]` boxes, of which the first half is foreground with `[B, F]` labels."""
        mode, count = self.settings.grad_cam, labels.shape[1]
        if mode == "off":
            return None
        if mode == "all":
            labels = F.pad(labels, (0, count), value=len(self.context.detector.settings.classes))
        pooled = self._pool(outputs, outputs.levels, boxes[:, : labels.shape[1]])
        cam = grad_cam(self.head, pooled, None if mode == "soft" else labels.flatten()).unflatten(0, labels.shape)
        return F.pad(cam, (0, 0, 0, 0, 0, 2 * count - labels.shape[1])).flatten(0, 1)

    def alignment(self, outputs: Outputs, groups: Groups) -> Tensor:
        """Eq. 6 for one domain, on the features of Eq. 4 and 5, or of Eq. 8 with Grad-CAM."""
        detector, settings = self.context.detector, self.settings
        foreground, background, valid = self._draw_pairs(groups)
        # The boxes of unused places are zeros, which cost the least to pool.
        both_valid = valid.repeat(1, 2)
        boxes = take(outputs.proposals.boxes, torch.cat([foreground, background], 1)) * both_valid[..., None]
        labels = torch.cat([torch.ones_like(foreground), torch.zeros_like(background)], 1).flatten()
        options: dict[str, Any] = {
            "cam": self._cam(outputs, boxes, take(groups.labels, foreground)),
            "valid": both_valid.flatten(),
            "margin": settings.margin,
            "backend": detector.kernels,
        }
        if not settings.fused:
            return prototype_loss(self._features(outputs, boxes), labels, self.prototypes, **options)
        return roi_prototype_loss(
            outputs.rpn.hidden[0],
            boxes,
            labels,
            self.prototypes,
            output_size=BINS,
            spatial_scale=1 / self.head.strides[0],
            aligned=self.head.aligned,
            extents=detector.extents(outputs),
            **options,
        )

    def losses(self, step: Step) -> dict[str, Tensor]:
        source_groups = by_overlap(step.source.proposals, step.truth)
        if self.settings.target_labels == "overlap":
            target_groups = by_overlap(step.target.proposals, step.pseudo_labels)
        else:
            target_groups = self.by_region_head(step.target)
        return {
            "alignment_source": self.settings.weight * self.alignment(step.source, source_groups),
            "alignment_target": self.settings.weight * self.alignment(step.target, target_groups),
        }
