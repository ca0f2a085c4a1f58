"""Pooling and its gradient as the library's products with the boxes' weight maps, which `triton_maps` writes.

    pooled     = maps · pixels
    grad_input = mapsᵀ · grad_pooled
    grad_maps  = grad_pooled · pixelsᵀ, needed only for the gradient of `cam`

The maps are in the type of the input, and the sums in float32. Boxes go in parts that bound the maps' memory. The first
part, which is usually the only one, is kept for the backward pass, and the others are made again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from daod_kernels.products import aligned, float32_product
from daod_kernels.prototype_loss import triton_contrast
from daod_kernels.roi_align.geometry import Grid
from daod_kernels.roi_align.triton_weights import Tables, make_tables
from daod_kernels.roi_prototype_loss.triton_maps import Part, fold_maps, write_maps

MOST_WEIGHTS = 2**25  # in one part: 128 MB in float32


class Plan(NamedTuple):
    """How the boxes are grouped, and how many of each group go into a part."""

    groups: int
    group_images: int
    group_boxes: int
    pixels: int  # of a group's images
    part_boxes: Any  # an integer, which is symbolic while tracing

    @staticmethod
    def of(input: Tensor, boxes: Tensor) -> "Plan":
        batch, _, height, width = input.shape
        groups, group_images = (batch, 1) if boxes.ndim == 3 else (1, batch)
        group_boxes = boxes.shape[-2]
        pixels = group_images * height * width
        most_boxes = torch.sym_max(MOST_WEIGHTS // torch.sym_max(groups * aligned(pixels), 1), 1)
        return Plan(groups, group_images, group_boxes, pixels, torch.sym_min(most_boxes, group_boxes))

    def parts(self) -> list[Part]:
        """The parts that the boxes are split into. There is always one, which is empty if there are no boxes."""
        firsts = range(0, self.group_boxes, self.part_boxes) if self.group_boxes else [0]
        return [
            Part(first, min(self.part_boxes, self.group_boxes - first), self.group_boxes, self.group_images)
            for first in firsts
        ]

    def empty_maps(self, input: Tensor, boxes: int) -> Tensor:
        """`[groups, boxes, pixels]`, with each map starting at an address that suits the library."""
        stride = aligned(self.pixels)
        return input.new_empty_strided((self.groups, boxes, self.pixels), (boxes * stride, stride, 1))

    def make_maps(self, input: Tensor, tables: Tables, cam: Tensor | None, part: Part) -> Tensor:
        """The `[groups, part.boxes, pixels]` weight maps of one part."""
        maps = self.empty_maps(input, part.boxes)
        write_maps(maps, tables, None if cam is None else cam.contiguous(), part)
        return maps

    def pixel_rows(self, input: Tensor) -> Tensor:
        """The `[B, C, H, W]` input as `[groups, pixels, C]`, which is a view if it is channels_last."""
        return input.permute(0, 2, 3, 1).contiguous().view(self.groups, self.pixels, input.shape[1])


def empty_outputs(
    input: Tensor, prototypes: Tensor, cam: Tensor | None, labels: Tensor, valid: Tensor | None, boxes: Tensor, *_: Any
) -> list[Tensor]:
    """Tensors like those that `triton_contrast.contrast` returns, and then the first part's maps."""
    plan = Plan.of(input, boxes)
    return [*triton_contrast.empty_outputs(input, prototypes, cam, labels), plan.empty_maps(input, plan.part_boxes)]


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
    plan = Plan.of(input, boxes)
    tables = make_tables(input, boxes, Grid(*settings), extents)
    pixels = plan.pixel_rows(input)
    first, *others = plan.parts()
    first_maps = plan.make_maps(input, tables, cam, first)
    pooled = float32_product(first_maps, pixels)
    if others:
        rest = [float32_product(plan.make_maps(input, tables, cam, part), pixels) for part in others]
        pooled = torch.cat([pooled, *rest], dim=1)
    return [*triton_contrast.contrast(pooled.flatten(0, 1), prototypes, labels, valid, margin), first_maps]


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
    *of_contrast, first_maps = reused
    grad_pooled, grad_prototypes = triton_contrast.contrast_backward(grad, of_contrast, needs, prototypes)
    if grad_pooled is None:
        return [None, grad_prototypes, None]

    batch, channels, height, width = input.shape
    plan = Plan.of(input, boxes)
    parts = plan.parts()
    grad_rows = grad_pooled.to(input.dtype).view(plan.groups, plan.group_boxes, channels)
    if len(parts) == 1 and not needs[2]:
        grad_pixels = torch.bmm(first_maps.mT, grad_rows)
        return [grad_pixels.view(batch, height, width, channels).permute(0, 3, 1, 2), grad_prototypes, None]

    tables = make_tables(input, boxes, Grid(*settings), extents)
    grad_parts = grad_rows.split([part.boxes for part in parts], dim=1)
    grad_input = grad_cam = None
    if needs[0]:
        grad_pixels = float32_product(first_maps.mT, grad_parts[0])
        for part, rows in zip(parts[1:], grad_parts[1:], strict=True):
            grad_pixels += float32_product(plan.make_maps(input, tables, cam, part).mT, rows)
        grad_input = grad_pixels.view(batch, height, width, channels).permute(0, 3, 1, 2)
    if cam is not None and needs[2]:
        pixels = plan.pixel_rows(input)
        grad_cam = cam.new_empty(cam.shape)
        for part, rows in zip(parts, grad_parts, strict=True):
            fold_maps(float32_product(rows, pixels.mT), tables, grad_cam, part)
    return [grad_input, grad_prototypes, grad_cam]
