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


def _from_windows(weights: Tensor, corners: Tensor, width: int) -> Matrix:
    """`[..., tall, wide]` weights, each window a row, that start at the pixels `corners` of maps `width` wide."""
    tall, wide = weights.shape[-2:]
    moves = torch.arange(tall, device=weights.device)[:, None] * width + torch.arange(wide, device=weights.device)
    rows, within = weights.view(-1, tall * wide).nonzero(as_tuple=True)
    pixels = corners.flatten().index_select(0, rows).add_(moves.flatten().index_select(0, within))
    return Matrix(rows, pixels, weights.view(-1).index_select(0, within.add_(rows, alpha=tall * wide)))


def _chunks(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + max(size, 1)) for start in range(0, count, max(size, 1)))


def matrices(input: Tensor, rois: Tensor, grid: Grid, most: int) -> Iterator[tuple[slice, Matrix]]:
    """For at most `most` boxes at a time, the matrix from all pixels to their bins."""
    if not input.numel() or not len(rois):
        return
    image, *both = axes(input, rois, grid)
    (top, down), (left, across) = (axis.window() for axis in both)
    corners = (image[:, None, None] * input.shape[2] + top) * input.shape[3] + left.mT
    for chunk in _chunks(len(rois), min(most, WINDOW // (down[0].numel() * across[0].numel()))):
        weights = down[chunk, :, None, :, None] * across[chunk, None, :, None, :]
        yield chunk, _from_windows(weights, corners[chunk], input.shape[3])


def box_matrices(input: Tensor, rois: Tensor, grid: Grid, cam: Tensor | None) -> Iterator[tuple[slice, Matrix]]:
    """The matrix from all pixels to each box's bins together, up to scale: its row is `Ayᵀ (1 + cam) Ax`."""
    if not input.numel():
        return
    for some in _chunks(len(rois), WINDOW // (grid.rows * input.shape[2] + grid.columns * input.shape[3])):
        image, *both = axes(input, rois[some], grid)
        (top, down), (left, across) = ((axis.merged() if cam is None else axis).window(shared=True) for axis in both)
        corners = (image[:, None, None] * input.shape[2] + top) * input.shape[3] + left
        across = across if cam is None else (1 + cam[some].to(across.dtype)) @ across
        for chunk in _chunks(len(image), WINDOW // (down.shape[2] * across.shape[2])):
            rows = slice(some.start + chunk.start, min(some.start + chunk.stop, some.stop))
            yield rows, _from_windows(down[chunk].mT @ across[chunk], corners[chunk], input.shape[3])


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
