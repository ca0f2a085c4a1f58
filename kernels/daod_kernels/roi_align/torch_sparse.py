"""RoIAlign as a sparse matrix from pixels to bins. `embedding_bag` applies it, or its transpose, as a gather."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from daod_kernels.dispatch import sum_dtype
from daod_kernels.roi_align.geometry import Grid
from daod_kernels.roi_align.torch_weights import axes

WINDOW = 2**20  # entries, zeros included, that are laid out at once


class Matrix(NamedTuple):
    """The non-zero entries, in order of row."""

    rows: Tensor
    columns: Tensor
    weights: Tensor

    def transposed(self) -> "Matrix":
        columns, order = self.columns.sort(stable=True)
        return Matrix(columns, self.rows.index_select(0, order), self.weights.index_select(0, order))

    def times(self, table: Tensor, height: int) -> Tensor:
        offsets = torch.searchsorted(self.rows, torch.arange(height, device=table.device))
        return F.embedding_bag(self.columns, table, offsets, mode="sum", per_sample_weights=self.weights)


def matrices(
    input: Tensor, rois: Tensor, grid: Grid, most: int, *, merged: bool = False
) -> Iterator[tuple[slice, Matrix]]:
    """For at most `most` boxes at a time, the matrix from all pixels to their bins; if `merged`, to each box's mean."""
    if not input.numel() or not len(rois):
        return
    image, *both = axes(input, rois, grid)
    (top, down), (left, across) = ((axis.merged() if merged else axis).window() for axis in both)
    (height, width), tall, wide = input.shape[2:], down.shape[2], across.shape[2]
    corners = (image[:, None, None] * height + top) * width + left.mT
    moves = (torch.arange(tall, device=top.device)[:, None] * width + torch.arange(wide, device=top.device)).flatten()
    size = max(min(most, WINDOW // (corners[0].numel() * tall * wide)), 1)
    for chunk in (slice(start, start + size) for start in range(0, len(rois), size)):
        weights = down[chunk, :, None, :, None] * across[chunk, None, :, None, :]
        bins, within = weights.view(-1, tall * wide).nonzero(as_tuple=True)
        pixels = corners[chunk].flatten().index_select(0, bins).add_(moves.index_select(0, within))
        yield chunk, Matrix(bins, pixels, weights.view(-1).index_select(0, within.add(bins, alpha=tall * wide)))


def as_rows(maps: Tensor) -> Tensor:
    """`[B, C, H, W]` as one row per position, in the type of sums; a view where it is channels_last already."""
    return maps.detach().permute(0, 2, 3, 1).contiguous().to(sum_dtype(maps)).flatten(0, 2)


def summed_maps(parts: Iterator[tuple[Matrix, Tensor]], like: Tensor) -> Tensor:
    """The sum of each transposed matrix times its rows, in the shape of the input `like`."""
    batch, channels, height, width = like.shape
    total = None
    for matrix, rows in parts:
        part = matrix.transposed().times(rows, batch * height * width)
        total = part if total is None else total.add_(part)
    return torch.zeros_like(like) if total is None else total.view(batch, height, width, channels).permute(0, 3, 1, 2)
