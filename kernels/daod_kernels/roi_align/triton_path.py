"""RoIAlign as two gathers, with no atomics: each bin from its pixels, and each pixel's gradient from its bins."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from daod_kernels.launching import block, cdiv, dot_precision, launch, load_tile, registers, store_tile
from daod_kernels.roi_align.geometry import Grid, Pyramid, empty_output
from daod_kernels.roi_align.triton_weights import Tables, empty_tables, pick, pyramid_tables

CHANNELS = tl.constexpr(128)
STRIP = tl.constexpr(16)  # pixels, and bins, in the backward pass's matrix product
SCANNED = tl.constexpr(128)  # boxes tested at once
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _gather_bins(
    image: tl.tensor,
    strides: "tuple[int, ...]",
    channels: int,
    tables: Tables,
    pitches: "tuple[int, int]",
    bins: "tuple[int, int]",
    box: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    channel: tl.tensor,
) -> tl.tensor:
    """The `[columns, channels]` tile of one row of one box's bins, from the map at `image`."""
    height, width = pitches
    rows, columns = bins
    spans = tables.spans + box * 2 * (rows + columns)
    top, bottom = tl.load(spans + 2 * row), tl.load(spans + 2 * row + 1)
    left = tl.load(spans + 2 * (rows + column), column < columns, other=0)
    right = tl.load(spans + 2 * (rows + column) + 1, column < columns, other=0)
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
def _pick_strides(strides: "tuple[tuple[int, ...], ...]", level: tl.tensor) -> tuple[tl.tensor, ...]:
    """One level's four strides, from a tuple for each dimension that holds every level's stride."""
    return pick(strides[0], level), pick(strides[1], level), pick(strides[2], level), pick(strides[3], level)


@triton.jit(do_not_specialize=["batch"])
def _forward_kernel(
    output: tl.tensor,
    output_strides: "tuple[int, ...]",
    levels: "tuple[tl.tensor, ...]",
    level_strides: "tuple[tuple[int, ...], ...]",
    batch: int,
    channels: int,
    tables: Tables,
    pitches: "tuple[int, int]",
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program for each row of a box's bins, and each block of channels."""
    TILE: tl.constexpr = 8 if COLUMNS <= 8 else 16
    box, row = tl.program_id(0).to(tl.int64) // ROWS, tl.program_id(0) % ROWS
    channel = block(tl.program_id(1), CHANNELS)
    map = tl.load(tables.extents + box)
    level = map // tl.maximum(batch, 1)
    strides = _pick_strides(level_strides, level)
    image = pick(levels, level) + (map - level * batch).to(tl.int64) * strides[0]
    line = output + box * output_strides[0] + row * output_strides[2]
    for column_block in range(tl.cdiv(COLUMNS, TILE)):
        column = block(column_block, TILE)
        tile = _gather_bins(image, strides, channels, tables, pitches, (ROWS, COLUMNS), box, row, column, channel)
        store_tile(
            line, column * output_strides[3], channel * output_strides[1], column < COLUMNS, channel < channels, tile
        )


@triton.jit
def _touching(
    tables: Tables, boxes: tl.tensor, count: int, map: tl.tensor, y: tl.tensor, left: tl.tensor, right: tl.tensor
) -> tl.tensor:
    """Which of `boxes` have weight in row `y` of `map`, between `left` and `right`."""
    at, real = tables.extents + boxes, boxes < count
    found = real & (tl.load(at, real) == map) & (tl.load(at + count, real) <= y) & (tl.load(at + 2 * count, real) > y)
    return found & (tl.load(at + 3 * count, real) < right) & (tl.load(at + 4 * count, real) > left)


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
def _add_product(
    total: tl.tensor, a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """`total + a @ b`, with `a` and `b` in `DTYPE` on the tensor cores, and the sum in float32."""
    a, b = a.to(DTYPE), b.to(DTYPE)
    if INTERPRETED:  # its `dot` is wrong in bfloat16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def _find_strip(
    batch: int, heights: "tuple[int, ...]", widths: "tuple[int, ...]"
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The level, the image, the row and the first column of this program's strip of pixels.

    Programs take the strips from the last to the first. A coarse level has the most boxes on a pixel, so its programs
    run the longest, and should start first.
    """
    strip = tl.num_programs(0) - 1 - tl.program_id(0)
    level = tl.full([], 0, tl.int32)
    for finer in tl.static_range(len(heights) - 1):
        strips = batch * heights[finer] * tl.cdiv(widths[finer], STRIP)
        beyond = (level == finer) & (strip >= strips)
        strip -= tl.where(beyond, strips, 0)
        level += beyond.to(tl.int32)
    height, strips_per_row = pick(heights, level), tl.cdiv(pick(widths, level), STRIP)
    row = (strip // strips_per_row).to(tl.int64)
    return level, row // height, row % height, (strip % strips_per_row * STRIP).to(tl.int64)


@triton.jit(do_not_specialize=["count", "boxes_per_image", "batch"])
def _backward_kernel(
    grad: tl.tensor,
    grad_strides: "tuple[int, ...]",
    tables: Tables,
    pitches: "tuple[int, int]",
    count: int,
    boxes_per_image: int,
    results: "tuple[tl.tensor, ...]",
    result_strides: "tuple[tuple[int, ...], ...]",
    batch: int,
    channels: int,
    heights: "tuple[int, ...]",
    widths: "tuple[int, ...]",
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program for each strip of a row's pixels, and each block of channels.

    `boxes_per_image` is 0 unless the boxes are padded. If they are, a program looks at its own image's boxes alone.
    """
    level, image, y, left = _find_strip(batch, heights, widths)
    x, channel = left + tl.arange(0, STRIP), block(tl.program_id(1), CHANNELS)
    in_map = x < pick(widths, level)
    total = tl.zeros([STRIP, CHANNELS], tl.float32)
    for scan in range(tl.cdiv(tl.where(boxes_per_image > 0, boxes_per_image, count), SCANNED)):
        boxes = image * boxes_per_image + block(scan, SCANNED)
        pending = tl.where(_touching(tables, boxes, count, level * batch + image, y, left, left + STRIP), boxes, count)
        for _hit in range(tl.sum((pending < count).to(tl.int32))):
            box = tl.min(pending)  # in order, so the sum is the same every time
            pending = tl.where(pending == box, count, pending)
            own, down = grad + box * grad_strides[0], tables.down + box * ROWS * pitches[0] + y
            for column_block in range(tl.cdiv(COLUMNS, STRIP)):
                column = block(column_block, STRIP)
                across = load_tile(tables.across, x, (box * COLUMNS + column) * pitches[1], in_map, column < COLUMNS)
                used = tl.max(across, 0) > 0
                mixed = _mix_rows(own, grad_strides, down, ROWS, pitches[0], column, channel, used, channel < channels)
                total = _add_product(total, across, mixed, grad.dtype.element_ty, PRECISION)
    strides = _pick_strides(result_strides, level)
    line = pick(results, level) + image * strides[0] + y * strides[2]
    store_tile(line, x * strides[3], channel * strides[1], in_map, channel < channels, total)


def _strides(levels: Sequence[Tensor]) -> tuple[tuple[int, ...], ...]:
    """For each of the four dimensions, the strides of all levels."""
    return tuple(zip(*[level.stride() for level in levels], strict=True))


def pool(pyramid: Pyramid, boxes: Tensor, grid: Grid) -> list[Tensor]:
    """The pooled boxes, and then the tables."""
    levels = pyramid.levels
    output = empty_output(levels[0], boxes, grid)
    tables = pyramid_tables(pyramid, boxes, grid)
    if levels[0].stride(1) != 1 and output.numel() > sum(level.numel() for level in levels):
        # Gathers coalesce over channels, and this copy is small.
        levels = tuple(level.contiguous(memory_format=torch.channels_last) for level in levels)
    count, channels, _, _ = output.shape
    launch(
        _forward_kernel,
        (count * grid.rows, cdiv(channels, CHANNELS.value)),
        output,
        output.stride(),
        levels,
        _strides(levels),
        levels[0].shape[0],
        channels,
        tables,
        (tables.down.shape[2], tables.across.shape[2]),
        ROWS=grid.rows,
        COLUMNS=grid.columns,
        num_warps=4,
        **registers(64) if output.dtype == torch.float32 else {},  # In half precision it needs fewer, and never spills.
    )
    return [output, *tables]


def pool_backward(grad: Tensor, reused: list[Tensor], levels: Sequence[Tensor], boxes: Tensor) -> list[Tensor]:
    """The gradient of each level."""
    tables = Tables(*reused)
    results = tuple(torch.empty_like(level) for level in levels)
    count, channels, rows, columns = grad.shape
    (batch, *_), _, heights, widths = zip(*[level.shape for level in levels], strict=True)
    strips = batch * sum(height * cdiv(width, STRIP.value) for height, width in zip(heights, widths, strict=True))
    launch(
        _backward_kernel,
        (strips, cdiv(channels, CHANNELS.value)),
        grad,
        grad.stride(),
        tables,
        (max(heights), max(widths)),
        count,
        boxes.shape[1] if boxes.dim() == 3 else 0,
        results,
        _strides(results),
        batch,
        channels,
        heights,
        widths,
        ROWS=rows,
        COLUMNS=columns,
        PRECISION=dot_precision(grad),
        num_warps=4,
        num_stages=1,
        **registers(128 if grad.stride(1) == 1 else 255),  # each thread holds more addresses where channels lie apart
    )
    return list(results)


def empty_outputs(input: Tensor, boxes: Tensor, extents: Tensor | None, *settings: Any) -> list[Tensor]:
    grid = Grid(*settings)
    return [empty_output(input, boxes, grid), *empty_tables([input], boxes, grid)]


def forward(input: Tensor, boxes: Tensor, extents: Tensor | None, *settings: Any) -> list[Tensor]:
    return pool(Pyramid((input,), extents), boxes, Grid(*settings))


def backward(
    grad: Tensor,
    reused: list[Tensor],
    needs: list[bool],
    input: Tensor,
    boxes: Tensor,
    extents: Tensor | None,
    *settings: Any,
) -> list[Tensor]:
    return pool_backward(grad, reused, [input], boxes)
