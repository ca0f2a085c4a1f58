"""RoIAlign as one would call it without this package. Tests and benchmarks compare with it."""

from collections.abc import Sequence

import torch
import torchvision
from torch import Tensor

from daod_kernels.roi_align.geometry import as_rois


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """torchvision's RoIAlign in at least float32, since it lacks bfloat16, and float16 boxes are too coarse.

    The arguments and the result are those of `daod_kernels.roi_align`.
    """
    dtype = torch.promote_types(input.dtype, torch.float32)
    rois = as_rois(boxes, input).to(dtype)
    pooled = torchvision.ops.roi_align(input.to(dtype), rois, output_size, spatial_scale, sampling_ratio, aligned)
    return pooled.to(input.dtype)
