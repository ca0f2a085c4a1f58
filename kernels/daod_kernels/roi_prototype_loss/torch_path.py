"""Pooling as `[boxes, pixels] @ [pixels, C]`, and its gradient as the transposed product."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from daod_kernels.dispatch import sum_dtype
from daod_kernels.prototype_loss.torch_path import contrast, contrast_backward
from daod_kernels.roi_align.geometry import Grid
from daod_kernels.roi_align.torch_weights import axes

CHUNK = 2**20  # weights held at once


def _groups(input: Tensor, rois: Tensor, grid: Grid, by_bin: bool) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    """Boxes of one image at a time: the image, their row numbers, and their `Ay` and `Ax`."""
    if not input.numel() or not len(rois):
        return
    image, *both = axes(input, rois, grid)
    down, across = (axis.dense() if by_bin else axis.merged().dense() * axis.first.shape[1] for axis in both)
    for index in image.unique().tolist():
        for rows in (image == index).nonzero()[:, 0].split(CHUNK // input.shape[2:].numel() + 1):
            yield index, rows, down[rows], across[rows]


def _weight_maps(down: Tensor, across: Tensor, cam: Tensor | None, rows: Tensor) -> Tensor:
    if cam is None:
        return (down.mT * across).flatten(1)
    return (down.mT @ ((1 + cam[rows].to(down.dtype)) @ across)).flatten(1)


def forward(
    input: Tensor, prototypes: Tensor, cam: Tensor | None, labels: Tensor, rois: Tensor, margin: float, *settings: Any
) -> list[Tensor]:
    maps = input.to(sum_dtype(input)).flatten(2)
    pooled = maps.new_zeros(len(rois), input.shape[1])
    for image, rows, down, across in _groups(input, rois, Grid(*settings), cam is not None):
        pooled[rows] = _weight_maps(down, across, cam, rows) @ maps[image].T
    return contrast(pooled, prototypes, labels, margin)


def backward(
    grad: Tensor,
    reused: list[Tensor],
    needs: list[bool],
    input: Tensor,
    prototypes: Tensor,
    cam: Tensor | None,
    labels: Tensor,
    rois: Tensor,
    margin: float,
    *settings: Any,
) -> list[Tensor | None]:
    grad_pooled, grad_prototypes = contrast_backward(grad, reused, needs, prototypes)
    if grad_pooled is None:
        return [None, grad_prototypes, None]
    grad_maps = torch.zeros_like(input.flatten(2), dtype=grad.dtype) if needs[0] else None
    grad_cam = torch.zeros_like(cam, dtype=grad.dtype) if cam is not None and needs[2] else None
    for image, rows, down, across in _groups(input, rois, Grid(*settings), cam is not None):
        if grad_maps is not None:
            grad_maps[image].addmm_(grad_pooled[rows].T, _weight_maps(down, across, cam, rows))
        if grad_cam is not None:
            response = grad_pooled[rows] @ input[image].flatten(1).to(grad.dtype)
            grad_cam[rows] = down @ response.unflatten(1, input.shape[2:]) @ across.mT
    return [None if grad_maps is None else grad_maps.view(input.shape), grad_prototypes, grad_cam]
