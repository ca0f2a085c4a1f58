"""Assigns anchors and proposals to objects, and draws the ones that a step trains on."""

from typing import NamedTuple

import torch
from torch import Tensor

from daod.detector.boxes import area, intersections, iou_from
from daod.detector.structures import Targets, take

TIE = 1e-4  # overlaps that differ by less than this share are equal, so that rounding does not choose among them


class Matches(NamedTuple):
    """For each of `[B, N]` boxes. A box that is neither foreground nor background is left out of training."""

    objects: Tensor  # the row of the targets that the box overlaps most
    foreground: Tensor
    background: Tensor


class Draw(NamedTuple):
    """`[B, count]` boxes that were drawn. The foreground comes first, then the background, then padding."""

    indices: Tensor
    valid: Tensor
    foreground: Tensor


class Assignment(NamedTuple):
    """The anchors that are trained to find the objects."""

    indices: Tensor  # [B, K]
    valid: Tensor  # [B, K]
    objects: Tensor  # [B, K, 4]: the box that each should give
    ignored: Tensor  # [B, A]: the anchor lies in an ignored region


def _without_unused_rows(targets: Targets) -> Targets:
    """On a CPU, where reading a value costs nothing, the rows after the last one in use are cut off."""
    if not targets.valid.is_cpu or torch.compiler.is_compiling():
        return targets
    in_use = (targets.valid | targets.ignored).any(0).nonzero()
    count = int(in_use[-1]) + 1 if len(in_use) else 1
    return Targets(*(column[:, :count] for column in targets))


def _overlaps(boxes: Tensor, usable: Tensor | None, targets: Targets) -> tuple[Tensor, Tensor]:
    """The `[B, G, N]` IoU of each object with each usable box, and which `[B, N]` boxes lie in an ignored region."""
    shared = intersections(targets.boxes, boxes)
    box_areas = area(boxes)
    in_ignored_region = (shared * targets.ignored[..., None]).amax(1) > box_areas / 2
    overlaps = iou_from(shared, area(targets.boxes), box_areas).mul_(targets.valid[..., None])
    return (overlaps if usable is None else overlaps.mul_(usable[:, None])), in_ignored_region


def assign_best(anchors: Tensor, usable: Tensor | None, targets: Targets, count: int) -> Assignment:
    """Give each object the `count` anchors that fit it best, however small it is.

    The fit is the IoU, lowered by the distance of the centres. An anchor serves only the object that it fits best.
    """
    targets = _without_unused_rows(targets)
    overlaps, in_ignored_region = _overlaps(anchors, usable, targets)
    own, theirs = ((boxes[..., :2] + boxes[..., 2:]) / 2 for boxes in (targets.boxes, anchors))
    distances = (own[..., :1] - theirs[:, 0]).square_().add_((own[..., 1:] - theirs[:, 1]).square_())
    fits = overlaps.div_(distances.div_(area(targets.boxes)[..., None] + 1).add_(1))
    best, indices = (part.flatten(1) for part in fits.topk(count))
    valid = (best > 0) & (best >= take(fits.amax(1), indices))
    return Assignment(indices, valid, targets.boxes.repeat_interleave(count, 1), in_ignored_region)


def match(
    boxes: Tensor, usable: Tensor | None, targets: Targets, low: float, high: float, *, keep_best: bool = False
) -> Matches:
    """A box is foreground from an IoU of `high` with an object, and background below `low`.

    Args:
        boxes: `[B, N, 4]`, or `[N, 4]` for all images alike.
        usable: `[B, N]`, or None if all boxes are. The others match nothing.
        keep_best: The boxes that overlap an object most are foreground too, however little that is.
    """
    targets = _without_unused_rows(targets)
    overlaps, in_ignored_region = _overlaps(boxes, usable, targets)
    best, objects = overlaps.max(1)
    foreground = best >= high
    if keep_best:
        least = (overlaps.amax(2, keepdim=True) * (1 - TIE)).clamp_min(1e-12)
        foreground = foreground | (overlaps.sub_(least).amax(1) >= 0)
    background = (best < low) & ~(foreground | in_ignored_region)
    return Matches(objects, foreground, background if usable is None else background & usable)


def random_keys(mask: Tensor) -> Tensor:
    """A random number from 0 to 1 for each element. The elements with the largest keys are a uniform draw."""
    return torch.rand(mask.shape, device=mask.device)


def draw(mask: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Up to `count` random indices in each row where the `[B, N]` mask holds, and which of them are valid."""
    keys, indices = torch.where(mask, random_keys(mask), -1).topk(min(count, mask.shape[1]))
    return indices, keys >= 0


def draw_balanced(foreground: Tensor, background: Tensor, count: int, fraction: float) -> Draw:
    """Draw `count` from two `[B, N]` masks, of which at most `fraction` are foreground."""
    count_of_foreground = min(int(count * fraction), foreground.shape[1])
    keys = random_keys(foreground)
    foreground_keys, chosen = torch.where(foreground, keys + 2, -1).topk(count_of_foreground)
    # The chosen foreground outranks all the background, which fills the remaining places.
    ranking = torch.where(background, keys, -1).scatter_reduce_(1, chosen, foreground_keys, "amax")
    ranks, indices = ranking.topk(min(count, foreground.shape[1]))
    return Draw(indices, valid=ranks >= 0, foreground=ranks >= 2)
