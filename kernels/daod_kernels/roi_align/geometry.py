"""What both back ends of RoIAlign take and return."""

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from daod_kernels.checks import check

FARTHEST = 2.0**24  # in map pixels. Beyond it float32 cannot tell pixels apart, and a box counts as not finite.


class Grid(NamedTuple):
    """How a box is cut into bins and sampled."""

    rows: int
    columns: int
    spatial_scale: float
    sampling_ratio: int
    aligned: bool

    @staticmethod
    def checked(size: int | Sequence[int], spatial_scale: float, sampling_ratio: int, aligned: bool) -> "Grid":
        sides = tuple(size) if isinstance(size, Sequence) else (size, size)
        if len(sides) != 2 or not all(isinstance(side, Integral) and side > 0 for side in sides):
            raise ValueError(f"output_size must be a positive integer or a pair of them, not {size}")
        return Grid(int(sides[0]), int(sides[1]), float(spatial_scale), int(sampling_ratio), bool(aligned))


def as_rois(boxes: Tensor | Sequence[Tensor], input: Tensor) -> Tensor:
    """Either of torchvision's box formats as `[N, 5]`."""
    if isinstance(boxes, Tensor):
        check("boxes", boxes, ("N", 5), input)
        return boxes.detach()
    rois = [input.new_empty(0, 5, dtype=torch.float32)]  # makes the result at least float32, which holds any index
    for index, some in enumerate(boxes):
        check(f"boxes[{index}]", some, ("N", 4), input)
        rois.append(torch.cat([rois[0].new_full((some.shape[0], 1), index), some.detach()], dim=1))
    return torch.cat(rois)


def is_channels_last(input: Tensor) -> bool:
    return input.stride(1) == 1 and not input.is_contiguous()


def empty_output(input: Tensor, rois: Tensor, grid: Grid) -> Tensor:
    layout = torch.channels_last if is_channels_last(input) else torch.contiguous_format
    shape = (rois.shape[0], input.shape[1], grid.rows, grid.columns)
    return torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=layout)
