"""RoIAlign as a sparse matrix from pixels to bins. `embedding_bag` applies it, and its transpose, as a gather."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from daod_kernels.dispatch import sum_dtype
from daod_kernels.roi_align.geometry import Grid, empty_output
from daod_kernels.roi_align.torch_weights import axes

CHUNK = 2**22  # output elements handled at once: small enough to change type or layout within the cache


def _matrix(input: Tensor, rois: Tensor, grid: Grid) -> tuple[Tensor, Tensor, Tensor]:
    """The non-zero entries in order of bin: their bins, pixels and weights."""
    image, down, across = axes(input, rois, grid)
    (top, row_weights), (left, column_weights) = down.window(), across.window()
    height, width = input.shape[2:]
    tall, wide = row_weights.shape[2], column_weights.shape[2]
    weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
    bins, within = weights.view(-1, tall * wide).nonzero(as_tuple=True)
    corners = ((image[:, None, None] * height + top) * width + left.mT).flatten()
    moves = (torch.arange(tall, device=top.device)[:, None] * width + torch.arange(wide, device=top.device)).flatten()
    pixels = corners.index_select(0, bins).add_(moves.index_select(0, within))
    return bins, pixels, weights.view(-1).index_select(0, within.add(bins, alpha=tall * wide))


def _chunks(input: Tensor, rois: Tensor, grid: Grid) -> Iterator[slice]:
    if input.numel():
        # A chunk is at least as large as the map, so that adding up the chunks' gradients stays a small part.
        size = max(CHUNK, input.numel()) // (max(input.shape[1], 64) * grid.rows * grid.columns) + 1
        yield from (slice(start, start + size) for start in range(0, len(rois), size))


def _gather(table: Tensor, sources: Tensor, weights: Tensor, destinations: Tensor, count: int) -> Tensor:
    """Row `d` of the result sums `weights * table[sources]` over the entries whose sorted destination is `d`."""
    offsets = torch.searchsorted(destinations, torch.arange(count, device=table.device, dtype=destinations.dtype))
    return F.embedding_bag(sources, table, offsets, mode="sum", per_sample_weights=weights)


def as_rows(maps: Tensor) -> Tensor:
    """`[B, C, H, W]` as one row per position, in the type of sums; a view where it is channels_last already."""
    return maps.detach().permute(0, 2, 3, 1).contiguous().to(sum_dtype(maps)).flatten(0, 2)


def forward(input: Tensor, rois: Tensor, *settings: Any) -> list[Tensor]:
    grid = Grid(*settings)
    output, table = empty_output(input, rois, grid), as_rows(input)
    if not input.numel():
        output.zero_()
    for chunk in _chunks(input, rois, grid):
        bins, pixels, weights = _matrix(input, rois[chunk], grid)
        part = output[chunk].permute(0, 2, 3, 1)
        part.copy_(_gather(table, pixels, weights, bins, part.shape[:3].numel()).view(part.shape))
    return [output]


def backward(
    grad: Tensor, reused: list[Tensor], needs: list[bool], input: Tensor, rois: Tensor, *settings: Any
) -> list[Tensor | None]:
    grid = Grid(*settings)
    batch, channels, height, width = input.shape
    total = grad.new_zeros(batch * height * width, channels, dtype=sum_dtype(input))
    for chunk in _chunks(input, rois, grid):
        bins, pixels, weights = _matrix(input, rois[chunk], grid)
        pixels, order = pixels.sort(stable=True)
        bins, weights = bins.index_select(0, order), weights.index_select(0, order)
        total += _gather(as_rows(grad[chunk]), bins, weights, pixels, len(total))
    return [total.view(batch, height, width, channels).permute(0, 3, 1, 2)]
