"""The RPN's two kinds of loss, and the box loss that the region head shares with the first."""

import torch
import torch.nn.functional as F
from torch import Tensor

from daod.detector.boxes import UNIT_WEIGHTS, corner_limits, decode, encode, paired_iou
from daod.detector.matching import Draw, assign_best, draw_balanced, match
from daod.detector.rpn import RpnOutput
from daod.detector.settings import RpnSettings
from daod.detector.structures import Targets, masked_mean, take

NEGATIVE_IOU = 0.3
SAMPLES = 256  # anchors of each image that the sampled loss trains on
FOREGROUND_FRACTION = 0.5
ANCHORS_PER_OBJECT = 9
LEAST_OBJECTS = 2  # by which the quality loss is divided, so that a batch without any is not weighted most


def box_loss(deltas: Tensor, wanted: Tensor, draw: Draw, beta: float = 0.0) -> Tensor:
    """The smooth L1 error of the foreground's `[B, K, 4]` deltas, over the number of all drawn boxes."""
    foreground = draw.foreground[..., None]
    errors = F.smooth_l1_loss(deltas, torch.where(foreground, wanted, deltas.detach()), reduction="sum", beta=beta)
    return errors / draw.valid.sum().clamp_min(1)


class SampledRpnLoss:
    """The two RPN terms of Faster R-CNN and of RPA's Eq. 2, on a balanced draw of anchors."""

    def __init__(self, settings: RpnSettings) -> None:
        self.settings = settings

    def sample(self, output: RpnOutput, sizes: Tensor, targets: Targets) -> tuple[Draw, Tensor]:
        """The draw, and for each anchor in it the `[B, K]` row of the targets that it overlaps most."""
        anchors, usable = output.anchors, output.on_image
        if self.settings.ignore_border_anchors:
            within = ((anchors >= 0) & (anchors <= corner_limits(sizes))).all(2)
            usable = within if usable is None else usable & within
        matches = match(anchors, usable, targets, NEGATIVE_IOU, self.settings.positive_iou, keep_best=True)
        draw = draw_balanced(matches.foreground, matches.background, SAMPLES, FOREGROUND_FRACTION)
        return draw, take(matches.objects, draw.indices)

    def __call__(
        self, output: RpnOutput, sizes: Tensor, targets: Targets, teacher: RpnOutput | None = None
    ) -> dict[str, Tensor]:
        """With a `teacher`, its outputs are what the drawn anchors learn, and the targets only choose the draw."""
        draw, objects = self.sample(output, sizes, targets)
        if teacher is None:
            chances = draw.foreground.float()
            deltas = encode(take(targets.boxes, objects), output.anchors[draw.indices], UNIT_WEIGHTS)
        else:
            chances = take(teacher.objectness, draw.indices).sigmoid()
            deltas = take(teacher.deltas, draw.indices)
        entropies = F.binary_cross_entropy_with_logits(take(output.objectness, draw.indices), chances, reduction="none")
        return {
            "rpn_class": masked_mean(entropies, draw.valid),
            "rpn_box": box_loss(take(output.deltas, draw.indices), deltas, draw, self.settings.smooth_l1_beta),
        }


def quality_rpn_loss(
    output: RpnOutput, sizes: Tensor, targets: Targets, teacher: RpnOutput | None = None
) -> dict[str, Tensor]:
    """The quality focal loss (Li et al., 2020) on every anchor, and a generalised IoU loss on each object's best ones.

    An object's anchors learn the IoU of their own boxes with it, and all others learn 0. With a `teacher`, every anchor
    learns the teacher's estimate.
    """
    assigned = assign_best(output.anchors, output.on_image, targets, ANCHORS_PER_OBJECT)
    boxes = decode(take(output.deltas, assigned.indices), output.anchors[assigned.indices], UNIT_WEIGHTS)
    overlaps, generalised = paired_iou(boxes, assigned.objects)
    if teacher is None:
        reached = overlaps.detach() * assigned.valid
        wanted = torch.zeros_like(output.objectness).scatter_reduce_(1, assigned.indices, reached, "amax")
    else:
        wanted = teacher.objectness.sigmoid()
    counted = ~assigned.ignored | (wanted > 0)
    if output.on_image is not None:
        counted = counted & output.on_image

    entropies = F.binary_cross_entropy_with_logits(output.objectness, wanted, reduction="none")
    focal = entropies * (output.objectness.sigmoid() - wanted).square()
    count = assigned.valid.sum().clamp_min(LEAST_OBJECTS * ANCHORS_PER_OBJECT)
    return {"rpn_class": (focal * counted).sum() / count, "rpn_box": ((1 - generalised) * assigned.valid).sum() / count}
