"""`Ay` and `Ax` of `out[n] = Ay[n] · F · Ax[n]ᵀ` as tables, which every other RoI kernel reads.

The closed form is derived in `torch_weights.Axis.weights`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from daod_kernels.launching import block, launch, store_tile
from daod_kernels.roi_align.geometry import FARTHEST, Grid

_FARTHEST = tl.constexpr(FARTHEST)
BINS = tl.constexpr(16)
PIXELS = tl.constexpr(32)


class Tables(NamedTuple):
    down: Tensor  # [N, rows, H]
    across: Tensor  # [N, columns, W]
    spans: Tensor  # [N, rows + columns, 2]: the pixels that each bin touches, as start and stop
    extents: Tensor  # [5, N]: each box's image, then its start and stop down, and across. Empty if it gives zeros.


@triton.jit
def _below(edge: tl.tensor, first: tl.tensor, step: tl.tensor, count: tl.tensor, length: int) -> tl.tensor:
    """How many of a bin's samples lie below `edge`. The map's far edge itself counts as inside."""
    ratio = tl.div_rn(edge - first, step)
    return tl.minimum(tl.maximum(tl.where(edge < length, tl.ceil(ratio), tl.floor(ratio) + 1), 0.0), count)


@triton.jit
def _gap(
    edge: tl.tensor, first: tl.tensor, step: tl.tensor, count: tl.tensor, length: int
) -> tuple[tl.tensor, tl.tensor]:
    """What the samples between `edge` and `edge + 1` give to the lower pixel, and to the upper."""
    start, stop = _below(edge, first, step, count, length), _below(edge + 1, first, step, count, length)
    mean = tl.minimum(tl.maximum((start + stop - 1) * (step / 2) - (edge - first), 0.0), 1.0)
    upper = tl.where(edge >= length - 1, 0.0, tl.where(edge < 0, 1.0, mean)) * (stop - start)
    return stop - start - upper, upper


@triton.jit
def _axis(
    table: tl.tensor,
    spans: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    valid: tl.tensor,
    bins: int,
    length: int,
    sampling_ratio: int,
    least_size: float,
) -> tuple[tl.tensor, tl.tensor]:
    """Write one box's weights and spans along one axis, and give its start and stop."""
    low = tl.where(valid, low, 0.0)
    size = tl.div_rn(tl.maximum(tl.where(valid, high, 0.0) - low, least_size), tl.cast(bins, tl.float32))
    count = tl.where(sampling_ratio > 0, tl.cast(sampling_ratio, tl.float32), tl.maximum(tl.ceil(size), 0.0))
    step = tl.div_rn(tl.abs(size), tl.maximum(count, 1.0))
    count = tl.where(valid, count, 0.0)
    start, stop = tl.full([], 2**30, tl.int32), tl.full([], 0, tl.int32)
    for bin_block in range(tl.cdiv(bins, BINS)):
        index = block(bin_block, BINS)
        first = (low + index.to(tl.float32) * size + (tl.minimum(size, 0.0) + step / 2))[:, None]
        starts, stops = tl.full([BINS], 2**30, tl.int32), tl.zeros([BINS], tl.int32)
        for pixel_block in range(tl.cdiv(length, PIXELS)):
            pixel = pixel_block * PIXELS + tl.arange(0, PIXELS)
            edge = pixel.to(tl.float32)[None, :]
            _, from_below = _gap(edge - 1, first, tl.maximum(step, 1e-20), count, length)
            from_above, _ = _gap(edge, first, tl.maximum(step, 1e-20), count, length)
            weights = (from_below + from_above) / tl.maximum(count, 1.0)
            store_tile(table, index * length, pixel, index < bins, pixel < length, weights)
            touched = (weights > 0) & (index < bins)[:, None] & (pixel < length)[None, :]
            starts = tl.minimum(starts, tl.min(tl.where(touched, pixel[None, :], 2**30), 1))
            stops = tl.maximum(stops, tl.max(tl.where(touched, pixel[None, :] + 1, 0), 1))
        tl.store(spans + 2 * index, tl.minimum(starts, stops), index < bins)
        tl.store(spans + 2 * index + 1, stops, index < bins)
        start, stop = tl.minimum(start, tl.min(starts)), tl.maximum(stop, tl.max(stops))
    return start, stop


@triton.jit
def _tables_kernel(
    rois: tl.tensor,
    roi_strides: "tuple[int, int]",
    tables: Tables,
    shape: "tuple[int, ...]",
    bins: "tuple[int, int]",
    spatial_scale: float,
    sampling_ratio: int,
    offset: float,
    least_size: float,
) -> None:
    box, boxes = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    batch, _, height, width = shape
    rows, columns = bins
    roi = rois + box * roi_strides[0]
    image = tl.load(roi).to(tl.float32)
    x1 = tl.load(roi + roi_strides[1]).to(tl.float32) * spatial_scale - offset
    y1 = tl.load(roi + 2 * roi_strides[1]).to(tl.float32) * spatial_scale - offset
    x2 = tl.load(roi + 3 * roi_strides[1]).to(tl.float32) * spatial_scale - offset
    y2 = tl.load(roi + 4 * roi_strides[1]).to(tl.float32) * spatial_scale - offset
    valid = (tl.abs(x1) < _FARTHEST) & (tl.abs(y1) < _FARTHEST) & (tl.abs(x2) < _FARTHEST) & (tl.abs(y2) < _FARTHEST)
    valid = valid & (image >= 0) & (image < batch)

    spans = tables.spans + box * 2 * (rows + columns)
    down, across = tables.down + box * rows * height, tables.across + box * columns * width
    top, bottom = _axis(down, spans, y1, y2, valid, rows, height, sampling_ratio, least_size)
    left, right = _axis(across, spans + 2 * rows, x1, x2, valid, columns, width, sampling_ratio, least_size)
    tl.store(tables.extents + box, tl.where(valid, image, 0.0).to(tl.int32))
    tl.store(tables.extents + boxes + box, top)
    tl.store(tables.extents + 2 * boxes + box, bottom)
    tl.store(tables.extents + 3 * boxes + box, left)
    tl.store(tables.extents + 4 * boxes + box, right)


def make_tables(input: Tensor, rois: Tensor, grid: Grid) -> Tables:
    count, (height, width) = len(rois), input.shape[2:]
    tables = Tables(
        input.new_empty(count, grid.rows, height, dtype=torch.float32),
        input.new_empty(count, grid.columns, width, dtype=torch.float32),
        input.new_empty(count, grid.rows + grid.columns, 2, dtype=torch.int32),
        input.new_empty(5, count, dtype=torch.int32),
    )
    offset, least_size = (0.5, -2 * FARTHEST) if grid.aligned else (0.0, 1.0)
    sampling = grid.spatial_scale, grid.sampling_ratio, offset, least_size
    launch(_tables_kernel, (count,), rois, rois.stride(), tables, tuple(input.shape), grid[:2], *sampling, num_warps=4)
    return tables


@triton.jit
def touching(
    tables: Tables, boxes: tl.tensor, count: int, image: tl.tensor, y: tl.tensor, left: tl.tensor, right: tl.tensor
) -> tl.tensor:
    """Which of `boxes` have weight in row `y` of `image`, between `left` and `right`."""
    at, real = tables.extents + boxes, boxes < count
    found = real & (tl.load(at, real) == image) & (tl.load(at + count, real) <= y) & (tl.load(at + 2 * count, real) > y)
    return found & (tl.load(at + 3 * count, real) < right) & (tl.load(at + 4 * count, real) > left)


@triton.jit
def pixel_strip(height: int, width: int, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The image, the row and the first column of this program's strip of `SIZE` pixels."""
    strip, strips = tl.program_id(0).to(tl.int64), tl.cdiv(width, SIZE)
    return strip // strips // height, strip // strips % height, strip % strips * SIZE


def strip_grid(input: Tensor, pixels: int, channels: int) -> tuple[int, int]:
    """One program for each strip of a row's pixels, and each block of channels."""
    batch, depth, height, width = input.shape
    return batch * height * triton.cdiv(width, pixels), triton.cdiv(depth, channels)
