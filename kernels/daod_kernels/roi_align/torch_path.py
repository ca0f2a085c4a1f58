"""RoIAlign as two gathers: each bin from its pixels, and each pixel's gradient from its bins."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from daod_kernels.roi_align.geometry import Grid, empty_output
from daod_kernels.roi_align.torch_sparse import Matrix, as_rows, matrices, summed_maps

CHUNK = 2**20  # output elements made at once, so that they change type or layout within the cache


def _matrices(input: Tensor, rois: Tensor, grid: Grid, elements: int) -> Iterator[tuple[slice, Matrix]]:
    return matrices(input, rois, grid, elements // max(input.shape[1] * grid.rows * grid.columns, 1))


def forward(input: Tensor, rois: Tensor, *settings: Any) -> list[Tensor]:
    grid = Grid(*settings)
    output, table = empty_output(input, rois, grid), as_rows(input)
    if not input.numel():
        output.zero_()
    for chunk, matrix in _matrices(input, rois, grid, CHUNK):
        part = output[chunk].permute(0, 2, 3, 1)
        part.copy_(matrix.times(table, part.shape[:3].numel()).view(part.shape))
    return [output]


def backward(
    grad: Tensor, reused: list[Tensor], needs: list[bool], input: Tensor, rois: Tensor, *settings: Any
) -> list[Tensor | None]:
    # Each chunk gives a whole map, so a chunk is several maps large, and adding them up stays a small part.
    chunks = _matrices(input, rois, Grid(*settings), max(CHUNK, 5 * input.numel()))
    return [summed_maps(((matrix, as_rows(grad[chunk])) for chunk, matrix in chunks), input)]
