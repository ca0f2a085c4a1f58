"""RoIAlign as two gathers, with no atomics: each bin from its pixels, and each pixel's gradient from its bins."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from daod_kernels.launching import block, dot_precision, launch, load_tile, store_tile
from daod_kernels.roi_align.geometry import Grid, empty_output
from daod_kernels.roi_align.triton_weights import Tables, make_tables, pixel_strip, strip_grid, touching

CHANNELS = tl.constexpr(128)
STRIP = tl.constexpr(16)  # pixels, and bins, in the backward pass's matrix product
SCANNED = tl.constexpr(128)  # boxes tested at once


@triton.jit
def gather_bins(
    input: tl.tensor,
    strides: "tuple[int, ...]",
    shape: "tuple[int, ...]",
    tables: Tables,
    bins: "tuple[int, int]",
    box: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    channel: tl.tensor,
) -> tl.tensor:
    """The `[columns, channels]` tile of one row of one box's bins."""
    _, channels, height, width = shape
    rows, columns = bins
    spans = tables.spans + box * 2 * (rows + columns)
    top, bottom = tl.load(spans + 2 * row), tl.load(spans + 2 * row + 1)
    left = tl.load(spans + 2 * (rows + column), column < columns, other=0)
    right = tl.load(spans + 2 * (rows + column) + 1, column < columns, other=0)
    image = input + tl.load(tables.extents + box).to(tl.int64) * strides[0]
    total = tl.zeros([column.shape[0], channel.shape[0]], tl.float32)
    for move in range(tl.max(right - left)):
        x = (left + move).to(tl.int64)
        across = tl.load(tables.across + (box * columns + column) * width + x, x < right, other=0.0)
        for y in range(top, bottom):
            down = tl.load(tables.down + (box * rows + row) * height + y)
            line = image + tl.cast(y, tl.int64) * strides[2]
            total += (down * across)[:, None] * load_tile(
                line, x * strides[3], channel * strides[1], x < right, channel < channels
            )
    return total


@triton.jit
def _forward_kernel(
    input: tl.tensor,
    strides: "tuple[int, ...]",
    shape: "tuple[int, ...]",
    tables: Tables,
    bins: "tuple[int, int]",
    output: tl.tensor,
    output_strides: "tuple[int, ...]",
    COLUMNS: tl.constexpr,
) -> None:
    box, row = tl.program_id(0).to(tl.int64) // bins[0], tl.program_id(0) % bins[0]
    channel = block(tl.program_id(1), CHANNELS)
    line = output + box * output_strides[0] + row * output_strides[2]
    for column_block in range(tl.cdiv(bins[1], COLUMNS)):
        column = block(column_block, COLUMNS)
        tile = gather_bins(input, strides, shape, tables, bins, box, row, column, channel)
        store_tile(
            line, column * output_strides[3], channel * output_strides[1], column < bins[1], channel < shape[1], tile
        )


@triton.jit
def _mix_rows(
    grad: tl.tensor,
    strides: "tuple[int, ...]",
    down: tl.tensor,
    rows: int,
    height: int,
    column: tl.tensor,
    channel: tl.tensor,
    column_mask: tl.tensor,
    channel_mask: tl.tensor,
) -> tl.tensor:
    """One box's gradient summed over its rows of bins, each by its weight at one row of pixels."""
    total = tl.zeros([STRIP, CHANNELS], tl.float32)
    for row_block in range(tl.cdiv(rows, STRIP)):
        row = row_block * STRIP + tl.arange(0, STRIP)
        used = tl.load(down + row * height, row < rows, other=0.0) > 0
        for one in range(tl.min(tl.where(used, row, rows)), tl.max(tl.where(used, row + 1, 0))):
            line = grad + tl.cast(one, tl.int64) * strides[2]
            total += tl.load(down + one * height) * load_tile(
                line, column * strides[3], channel * strides[1], column_mask, channel_mask
            )
    return total


@triton.jit
def _backward_kernel(
    grad: tl.tensor,
    grad_strides: "tuple[int, ...]",
    tables: Tables,
    bins: "tuple[int, int]",
    count: int,
    result: tl.tensor,
    strides: "tuple[int, ...]",
    shape: "tuple[int, ...]",
    PRECISION: tl.constexpr,
) -> None:
    _, channels, height, width = shape
    rows, columns = bins
    image, y, left = pixel_strip(height, width, STRIP)
    x, channel = left + tl.arange(0, STRIP), block(tl.program_id(1), CHANNELS)
    total = tl.zeros([STRIP, CHANNELS], tl.float32)
    for scan in range(tl.cdiv(count, SCANNED)):
        boxes = block(scan, SCANNED)
        pending = tl.where(touching(tables, boxes, count, image, y, left, left + STRIP), boxes, count)
        for _hit in range(tl.sum((pending < count).to(tl.int32))):
            box = tl.min(pending)  # in order, so the sum is the same every time
            pending = tl.where(pending == box, count, pending)
            for column_block in range(tl.cdiv(columns, STRIP)):
                column = block(column_block, STRIP)
                across = load_tile(tables.across, x, (box * columns + column) * width, x < width, column < columns)
                down, used = tables.down + box * rows * height + y, tl.max(across, 0) > 0
                own = grad + box * grad_strides[0]
                mixed = _mix_rows(own, grad_strides, down, rows, height, column, channel, used, channel < channels)
                total = tl.dot(across, mixed, total, input_precision=PRECISION)
    line = result + image * strides[0] + y * strides[2]
    store_tile(line, x * strides[3], channel * strides[1], x < width, channel < channels, total)


def forward(input: Tensor, rois: Tensor, *settings: Any) -> list[Tensor]:
    grid = Grid(*settings)
    output, tables = empty_output(input, rois, grid), make_tables(input, rois, grid)
    if (
        input.stride(1) != 1 and output.numel() > input.numel()
    ):  # gathers coalesce over channels, and this copy is small
        input = input.contiguous(memory_format=torch.channels_last)
    programs = (len(rois) * grid.rows, triton.cdiv(input.shape[1], CHANNELS.value))
    arguments = input, input.stride(), tuple(input.shape), tables, grid[:2], output, output.stride()
    launch(_forward_kernel, programs, *arguments, COLUMNS=8 if grid.columns <= 8 else 16, num_warps=4)
    return [output]


def backward(
    grad: Tensor, reused: list[Tensor], needs: list[bool], input: Tensor, rois: Tensor, *settings: Any
) -> list[Tensor | None]:
    grid, result = Grid(*settings), torch.empty_like(input)
    boxes = make_tables(input, rois, grid), grid[:2], len(rois)
    arguments = grad, grad.stride(), *boxes, result, result.stride(), tuple(input.shape)
    programs = strip_grid(input, STRIP.value, CHANNELS.value)
    launch(_backward_kernel, programs, *arguments, PRECISION=dot_precision(input), num_warps=4, num_stages=1)
    return [result]
