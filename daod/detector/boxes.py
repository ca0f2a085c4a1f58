"""Box arithmetic that the RPN and the region head share: coding, matching and sampling."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.ops import box_area, box_iou

BACKGROUND, IGNORED = -1, -2  # what `match` gives in place of an object's index
MAX_LOG_GROWTH = math.log(1000 / 16)


@dataclass(frozen=True)
class Objects:
    """Labelled boxes of one image, as `[N, 4]` corners and `[N]` zero-based classes."""

    boxes: Tensor
    labels: Tensor
    ignored: Tensor
    """`[M, 4]` regions that are not taken for background."""

    def to(self, device: torch.device) -> "Objects":
        return Objects(self.boxes.to(device), self.labels.to(device), self.ignored.to(device))


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def encode(boxes: Tensor, references: Tensor, weights: tuple[float, float]) -> Tensor:
    """The deltas that move `references` onto `boxes`; `weights` scale the shift and the log size."""
    (centre, size), (from_centre, from_size) = _centre_and_size(boxes), _centre_and_size(references)
    return torch.cat([weights[0] * (centre - from_centre) / from_size, weights[1] * (size / from_size).log()], -1)


def decode(deltas: Tensor, references: Tensor, weights: tuple[float, float]) -> Tensor:
    centre, size = _centre_and_size(references)
    centre = centre + deltas[..., :2] / weights[0] * size
    half = (deltas[..., 2:] / weights[1]).clamp_max(MAX_LOG_GROWTH).exp() * size / 2
    return torch.cat([centre - half, centre + half], -1)


def match(boxes: Tensor, objects: Objects, low: float, high: float, *, keep_best: bool = False) -> Tensor:
    """For each box, the object that it overlaps by `high` or more, BACKGROUND below `low`, and else IGNORED.

    With `keep_best`, the boxes that overlap an object most are matched whatever their overlap.
    """
    matches = torch.full((len(boxes),), BACKGROUND, device=boxes.device)
    if len(objects.ignored):
        a, b = boxes[:, None], objects.ignored
        shared = (a[..., 2:].minimum(b[:, 2:]) - a[..., :2].maximum(b[:, :2])).clamp_min(0).prod(2)
        matches = matches.masked_fill(shared.amax(1) > box_area(boxes) / 2, IGNORED)
    if len(objects.boxes) and len(boxes):
        overlaps = box_iou(objects.boxes, boxes)
        best, nearest = overlaps.max(0)
        matched = best >= high
        if keep_best:
            matched |= ((overlaps == overlaps.amax(1, keepdim=True)) & (overlaps > 0)).any(0)
        matches = torch.where(matched, nearest, matches.masked_fill(best >= low, IGNORED))
    return matches


def draw(mask: Tensor, count: int) -> Tensor:
    """Up to `count` random indices where `mask` holds."""
    candidates = mask.nonzero()[:, 0]
    return candidates[torch.randperm(len(candidates), device=mask.device)[:count]]


def balanced(foreground: Tensor, background: Tensor, count: int, fraction: float) -> tuple[Tensor, Tensor]:
    """Random indices from two masks: `count` in all, at most `fraction` of them foreground."""
    chosen = draw(foreground, int(count * fraction))
    return chosen, draw(background, count - len(chosen))
