"""RoIAlign's sparse matrix with each box's bins folded into one row, so that pooling is one gather."""

from typing import Any

import torch
from torch import Tensor

from daod_kernels.prototype_loss.torch_contrast import contrast, contrast_backward, empty_outputs
from daod_kernels.roi_align import torch_path as roi_align
from daod_kernels.roi_align.geometry import Grid, as_rois
from daod_kernels.roi_align.torch_sparse import as_rows, box_matrices, summed_maps

__all__ = ["backward", "empty_outputs", "forward"]

CAM_BOXES = 32  # how many boxes are pooled at once for the gradient of `cam`


def forward(
    input: Tensor,
    prototypes: Tensor,
    cam: Tensor | None,
    labels: Tensor,
    valid: Tensor | None,
    boxes: Tensor,
    extents: Tensor | None,
    margin: float,
    *settings: Any,
) -> list[Tensor]:
    rois = as_rois(boxes, input)
    table = as_rows(input)
    pooled = table.new_zeros(len(rois), input.shape[1])
    for chunk, matrix in box_matrices(input, rois, Grid(*settings), cam, extents):
        pooled[chunk] = matrix.times(table, len(rois[chunk]))
    return contrast(pooled, prototypes, labels, valid, margin)


def backward(
    grad: Tensor,
    reused: list[Tensor],
    needs: list[bool],
    input: Tensor,
    prototypes: Tensor,
    cam: Tensor | None,
    labels: Tensor,
    valid: Tensor | None,
    boxes: Tensor,
    extents: Tensor | None,
    margin: float,
    *settings: Any,
) -> list[Tensor | None]:
    grad_pooled, grad_prototypes = contrast_backward(grad, reused, needs, prototypes)
    rois = as_rois(boxes, input)
    grad_input = grad_cam = None
    if grad_pooled is not None and needs[0]:
        chunks = box_matrices(input, rois, Grid(*settings), cam, extents)
        grad_input = summed_maps(((matrix, grad_pooled[chunk]) for chunk, matrix in chunks), input)
    if grad_pooled is not None and needs[2]:
        maps = input.to(grad.dtype).contiguous(memory_format=torch.channels_last)
        parts = []
        for some_rois, grad_rows in zip(rois.split(CAM_BOXES), grad_pooled.split(CAM_BOXES), strict=True):
            (bins,) = roi_align.forward(maps, some_rois, extents, *settings)
            parts.append(torch.einsum("nchw,nc->nhw", bins, grad_rows))
        grad_cam = torch.cat(parts)
    return [grad_input, grad_prototypes, grad_cam]
