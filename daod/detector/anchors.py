"""The RPN's anchors."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from daod.detector.settings import RpnSettings

KEPT_GRIDS = 16


def _shape(size: float, ratio: float, stride: int, *, whole_pixels: bool) -> tuple[float, float]:
    """An anchor's width and height."""
    if not whole_pixels:
        return size / ratio**0.5, size * ratio**0.5
    width = round(stride / ratio**0.5)
    return width * size / stride, round(width * ratio) * size / stride


class Anchors(nn.Module):
    """Centres each level's anchor shapes on each of its cells. The grids of the last few canvases are kept."""

    offsets: Tensor
    """`[levels, shapes, 4]`: each shape's corners, from the centre of its cell."""

    def __init__(self, settings: RpnSettings, strides: Sequence[int]) -> None:
        super().__init__()
        self.strides = strides
        per_level = len(settings.anchor_sizes) // len(strides)
        shapes = [
            _shape(size, ratio, strides[index // per_level], whole_pixels=settings.whole_pixel_anchors)
            for index, size in enumerate(settings.anchor_sizes)
            for ratio in settings.anchor_ratios
        ]
        halves = torch.tensor(shapes).view(len(strides), -1, 2) / 2
        self.register_buffer("offsets", torch.cat([-halves, halves], 2), persistent=False)
        self._grids: dict[object, Tensor] = {}

    @property
    def per_cell(self) -> int:
        return self.offsets.shape[1]

    def centres(self, cells: Tensor, index: int, levels: Sequence[Tensor]) -> Tensor:
        """From the (column, row, column, row) of cells of the level at `index`, their centres in pixels."""
        return (cells + 0.5) * self.strides[index]

    def _grid(self, levels: Sequence[Tensor]) -> Tensor:
        grids = []
        for index, (level, offsets) in enumerate(zip(levels, self.offsets, strict=True)):
            rows, columns = (torch.arange(length, device=offsets.device) for length in level.shape[2:])
            cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy") * 2, 2)
            grids.append((self.centres(cells.view(-1, 1, 4), index, levels) + offsets).flatten(0, 1))
        return torch.cat(grids)

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        """`[anchors, 4]`, by level, row, column and shape."""
        # A CUDA graph would go on reading a kept grid after it had been dropped.
        if torch.compiler.is_compiling() or (self.offsets.is_cuda and torch.cuda.is_current_stream_capturing()):
            return self._grid(levels)
        key = (self.offsets.device, *(level.shape[2:] for level in levels))
        if key not in self._grids:
            if len(self._grids) == KEPT_GRIDS:
                self._grids.clear()
            self._grids[key] = self._grid(levels)
        return self._grids[key]
