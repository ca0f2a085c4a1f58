"""RoIAlign separates by axis: `out[n] = Ay[n] · F · Ax[n]ᵀ`. This builds `Ay` and `Ax`, in closed form."""

from typing import NamedTuple

import torch
from torch import Tensor

from daod_kernels.dispatch import sum_dtype
from daod_kernels.roi_align.geometry import FARTHEST, Grid


class Axis(NamedTuple):
    """Evenly spaced samples along one axis of a map that is `length` pixels long."""

    first: Tensor  # [N, bins, 1]: the lowest sample of each bin
    step: Tensor  # [N, 1, 1]: never zero
    samples: Tensor  # [N, 1, 1]: how many per bin; zero for a box that gives zeros
    length: int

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
        start = (self.first.amin(1, keepdim=True) if shared else self.first).floor().clamp_(0, self.length - 1)
        last = (self.first + self.step * (self.samples - 1)).floor_().add_(1).clamp_(0, self.length - 1)
        return start.long(), self.weights(start, max(int((last - start).max()), 0) + 1)


def axes(input: Tensor, rois: Tensor, grid: Grid) -> tuple[Tensor, Axis, Axis]:
    """Each box's image index, and its samples down and across."""
    rois = rois.to(sum_dtype(input))
    corners = rois[:, 1:] * grid.spatial_scale - (0.5 if grid.aligned else 0.0)
    valid = (corners.abs() < FARTHEST).all(1) & (rois[:, 0] >= 0) & (rois[:, 0] < input.shape[0])
    corners = corners.where(valid[:, None], 0)[:, :, None, None]

    def along(low: Tensor, high: Tensor, bins: int, length: int) -> Axis:
        size = (high - low if grid.aligned else (high - low).clamp_min(1)) / bins
        count = torch.full_like(size, grid.sampling_ratio) if grid.sampling_ratio > 0 else size.ceil().clamp_min(0)
        step = size.abs() / count.clamp_min(1)
        first = low + torch.arange(bins, device=low.device)[:, None] * size + (size.clamp_max(0) + step / 2)
        return Axis(first, step.clamp_min(1e-20), count * valid[:, None, None], length)

    return (
        rois[:, 0].where(valid, 0).long(),
        along(corners[:, 1], corners[:, 3], grid.rows, input.shape[2]),
        along(corners[:, 0], corners[:, 2], grid.columns, input.shape[3]),
    )
