"""RoIAlign separates by axis: `out[n] = Ay[n] · F · Ax[n]ᵀ`. This builds `Ay` and `Ax`, in closed form."""

from typing import NamedTuple

import torch
from torch import Tensor

from daod_kernels.dispatch import sum_dtype
from daod_kernels.roi_align.geometry import EXTENT_SLACK, Grid, Pyramid, as_rois, poolable


class Axis(NamedTuple):
    """Evenly spaced samples along one axis of each box's map."""

    first: Tensor  # [N, bins, 1]: the lowest sample of each bin
    step: Tensor  # [N, 1, 1]: never zero
    samples: Tensor  # [N, 1, 1]: how many per bin; zero for a box that gives zeros
    length: Tensor  # [N, 1, 1]: the map's pixels along this axis, without padding

    def merged(self) -> "Axis":
        """All bins as one, whose weights are the mean of theirs."""
        return Axis(self.first.amin(1, keepdim=True), self.step, self.samples * self.first.shape[1], self.length)

    def weights(self, start: Tensor, width: int) -> Tensor:
        """`[N, bins, width]`: the weight in each bin of the pixels from `start` on.

        A sample between two pixels is shared linearly, so the samples of one gap give their count times the share at
        their mean position. The two gaps just outside the map go wholly to the border pixels.
        """
        edges = torch.arange(-1, width + 1, dtype=self.first.dtype, device=self.first.device) + start
        offsets = edges.clamp_max(self.length) - self.first
        below = offsets / self.step
        below = torch.where(edges < self.length, below.ceil(), below.floor() + 1).clamp_min_(0).minimum(self.samples)
        inside = below.diff()
        mean = (below[..., :-1] + below[..., 1:] - 1).mul_(self.step / 2).sub_(offsets[..., :-1]).clamp_(0, 1)
        gaps = edges[..., :-1]
        upper = mean.masked_fill_(gaps < 0, 1).masked_fill_(gaps >= self.length - 1, 0).mul_(inside)
        return (upper[..., :-1] + inside[..., 1:]).sub_(upper[..., 1:]).div_(self.samples.clamp_min(1))

    def window(self, *, shared: bool = False) -> tuple[Tensor, Tensor]:
        """The first pixel that each bin touches, `[N, bins, 1]`, and the weights from there to the last.

        If `shared`, all bins of a box start at its first pixel, `[N, 1, 1]`.
        """
        start = (self.first.amin(1, keepdim=True) if shared else self.first).floor().clamp_max_(self.length - 1)
        start.clamp_min_(0)
        last = (self.first + self.step * (self.samples - 1)).floor_().add_(1).clamp_max_(self.length - 1).clamp_min_(0)
        return start.long(), self.weights(start, max(int((last - start).max()), 0) + 1)


class Samples(NamedTuple):
    """Where each box samples. Pixels are numbered row by row, through all images of a level, then the next level."""

    origins: Tensor  # [N, 1, 1]: the number of the first pixel of the box's map
    pitches: Tensor  # [N, 1, 1]: the pixels in a row of that map, padding included
    down: Axis
    across: Axis


def box_samples(pyramid: Pyramid, boxes: Tensor, grid: Grid) -> Samples:
    """The samples of `[N, 5]` or `[B, R, 4]` boxes, each in its own level."""
    first_level = pyramid.levels[0]
    rois = as_rois(boxes, first_level).to(sum_dtype(first_level))
    level = pyramid.level_of(rois[:, 1:])
    scales = rois.new_tensor(pyramid.scales(grid))[level, None]
    corners = rois[:, 1:] * scales - (0.5 if grid.aligned else 0.0)
    valid = poolable(rois[:, 0], corners, len(first_level))
    corners = corners.where(valid[:, None], 0)[:, :, None, None]
    image = rois[:, 0].where(valid, 0).long()

    level_sizes = level.new_tensor([one.shape[2:] for one in pyramid.levels])
    pixels = level_sizes.prod(1)
    level_origins = (pixels.cumsum(0) - pixels) * len(first_level)
    origins = level_origins[level] + image * pixels[level]
    padded_sizes = level_sizes[level]
    sizes = padded_sizes.to(rois.dtype)
    if pyramid.extents is not None:
        sizes = (pyramid.extents[image] * scales + EXTENT_SLACK).floor_().clamp_min_(0).minimum(sizes)
    heights, widths = sizes[:, :, None, None].unbind(1)

    def along(low: Tensor, high: Tensor, bins: int, length: Tensor) -> Axis:
        side = high - low if grid.aligned else (high - low).clamp_min(1)
        size = side / torch.full_like(side, bins)  # A GPU divides by a plain number inexactly, which `ceil` would show.
        count = torch.full_like(size, grid.sampling_ratio) if grid.sampling_ratio > 0 else size.ceil().clamp_min(0)
        step = size.abs() / count.clamp_min(1)
        first = low + torch.arange(bins, device=low.device)[:, None] * size + (size.clamp_max(0) + step / 2)
        return Axis(first, step.clamp_min(1e-20), count * (valid[:, None, None] & (length > 0)), length)

    return Samples(
        origins[:, None, None],
        padded_sizes[:, 1, None, None],
        along(corners[:, 1], corners[:, 3], grid.rows, heights),
        along(corners[:, 0], corners[:, 2], grid.columns, widths),
    )
