"""Box arithmetic that the RPN and the region head share: coding, clipping and overlaps."""

import math

import torch
from torch import Tensor

MAX_LOG_GROWTH = math.log(1000 / 16)
UNIT_WEIGHTS = (1.0, 1.0)  # of the RPN's deltas
TINY_AREA = 1e-9  # keeps the overlap of two padding rows at 0


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def encode(boxes: Tensor, references: Tensor, weights: tuple[float, float]) -> Tensor:
    """The deltas that move `references` onto `boxes`. `weights` scale the shift and the logarithm of the size."""
    centre, size = _centre_and_size(boxes)
    from_centre, from_size = _centre_and_size(references)
    shift = weights[0] * (centre - from_centre) / from_size
    growth = weights[1] * (size / from_size).log()
    return torch.cat([shift, growth], -1)


def decode(deltas: Tensor, references: Tensor, weights: tuple[float, float]) -> Tensor:
    """The inverse of `encode`."""
    centre, size = _centre_and_size(references)
    centre = centre + deltas[..., :2] / weights[0] * size
    half = (deltas[..., 2:] / weights[1]).clamp_max(MAX_LOG_GROWTH).exp() * size / 2
    return torch.cat([centre - half, centre + half], -1)


def corner_limits(sizes: Tensor) -> Tensor:
    """`[B, 1, 4]`: the largest value of each coordinate in images of these `[B, 2]` heights and widths."""
    return sizes.flip(1).repeat(1, 2)[:, None]


def clip(boxes: Tensor, sizes: Tensor) -> Tensor:
    """`[B, N, 4]` boxes, cut to their images."""
    return boxes.clamp_min(0).minimum(corner_limits(sizes))


def shorter_side(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).amin(-1)


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersections(first: Tensor, second: Tensor) -> Tensor:
    """`[B, M, N]`: the area that each of `[B, M, 4]` boxes shares with each of `[B, N, 4]` or `[N, 4]` others."""
    rows = first.mT.contiguous()[..., None]
    columns = second.mT.contiguous()[..., None, :]

    def shared_length(low: int, high: int) -> Tensor:
        start = torch.maximum(rows[..., low, :, :], columns[..., low, :, :])
        end = torch.minimum(rows[..., high, :, :], columns[..., high, :, :])
        return end.sub_(start).clamp_min_(0)

    return shared_length(0, 2).mul_(shared_length(1, 3))


def iou_from(shared: Tensor, first_areas: Tensor, second_areas: Tensor) -> Tensor:
    union = (first_areas + TINY_AREA)[..., None] + second_areas[..., None, :]
    return shared / union.sub_(shared)


def paired_iou(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The IoU and the generalised IoU (Rezatofighi et al., 2019) of each box with the other one in its row."""
    inner, outer = torch.minimum(first, second), torch.maximum(first, second)
    widths, heights = (inner[..., 2:] - outer[..., :2]).clamp_min(0).unbind(-1)
    shared = widths * heights
    union = area(first) + area(second) - shared + TINY_AREA
    hull = area(torch.cat([inner[..., :2], outer[..., 2:]], -1)) + TINY_AREA
    return shared / union, shared / union + union / hull - 1


def iou(first: Tensor, second: Tensor) -> Tensor:
    """`[B, M, N]`: intersection over union, for the arguments of `intersections`."""
    return iou_from(intersections(first, second), area(first), area(second))
