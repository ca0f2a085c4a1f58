"""3×3 convolutions as Winograd's matrix products.

F(4×4, 3×3) (Lavin and Gray, 2016) turns each 6×6 tile into 4×4 outputs with 36 multiplications per pair of channels in
place of 144, as 36 matrix products. It agrees with the direct form to about 3e-6. cuDNN makes this choice itself.
"""

import itertools
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from daod_kernels.products import product

_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_FILTER = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
INPUT, FILTER, OUTPUT = (
    torch.kron(*[torch.tensor(rows, dtype=torch.float32)] * 2) for rows in (_INPUT, _FILTER, _OUTPUT)
)
FILTER /= 24 * 24
# Tiles overlap, so gradients are added in four parts. Within one part, no two tiles share a pixel.
DISJOINT_PARTS = list(itertools.product((slice(0, 4), slice(4, 6)), repeat=2))
BAND_TILES = 256
SHARED_PRODUCT = 7  # product (1, 1) of a tile's 6×6, which each of its outputs takes exactly once
# With fewer input channels, the transforms cost more than they save. AVX-512 speeds up only the products.
LEAST_CHANNELS = 256 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 64


def _transform_filters(weight: Tensor) -> Tensor:
    return product(FILTER, weight.reshape(-1, 9).T).view(36, *weight.shape[:2])


def _tiles(padded: Tensor) -> Tensor:
    """`[N, 4a + 2, 4b + 2, C]` as a view `[6, 6, N, a, b, C]` of overlapping tiles."""
    return padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)


def _blocks(image: Tensor) -> Tensor:
    """`[N, 4a, 4b, C]` as a view `[4, 4, N, a, b, C]`."""
    return image.unflatten(2, (-1, 4)).unflatten(1, (-1, 4)).permute(2, 4, 0, 1, 3, 5)


class Winograd(torch.autograd.Function):
    """A padded 3×3 convolution. The backward pass is the same chain of matrix products, transposed.

    Both go through a band of tile rows at a time, which stays in the cache. Each band reads all the filters.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, filters: Tensor) -> Tensor:
        count, channels, height, width = ctx.shape = x.shape
        rows = ctx.rows = 4 * max(BAND_TILES, 2 * channels) // (count * width) + 1
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % 4, 1, 1 + -height % 4))
        output = x.new_empty(count, padded.shape[1] - 2, padded.shape[2] - 2, len(weight))
        saved_tiles = []
        for band, blocks in zip(_tiles(padded).split(rows, 3), _blocks(output).split(rows, 3), strict=True):
            tiles = product(INPUT, band.reshape(36, -1)).view(36, -1, channels)
            if ctx.needs_input_grad[1]:
                saved_tiles.append(tiles)
            products = product(tiles, filters.mT)
            if bias is not None:
                products[SHARED_PRODUCT] += bias
            blocks.copy_(product(OUTPUT, products.view(36, -1)).view(blocks.shape))
        ctx.save_for_backward(filters, *saved_tiles)
        return output[:, :height, :width].permute(0, 3, 1, 2).contiguous(memory_format=torch.channels_last).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        filters, *tiles = ctx.saved_tensors
        count, channels, height, width = ctx.shape
        whole = grad.permute(0, 2, 3, 1)
        if height % 4 or width % 4:
            whole = F.pad(whole, (0, 0, 0, -width % 4, 0, -height % 4))
        padded = grad.new_zeros(count, whole.shape[1] + 2, whole.shape[2] + 2, channels * ctx.needs_input_grad[0])
        grad_filters = filters.new_empty(0)
        bands = _tiles(padded).split(ctx.rows, 3)
        for number, blocks in enumerate(_blocks(whole).split(ctx.rows, 3)):
            products = product(OUTPUT.T, blocks.reshape(16, -1)).view(36, -1, grad.shape[1])
            if ctx.needs_input_grad[0]:
                parts = product(INPUT.T, product(products, filters).view(36, -1)).view(bands[number].shape)
                for part in DISJOINT_PARTS:
                    bands[number][part].add_(parts[part])
            if tiles:
                share = product(products.mT, tiles[number])
                grad_filters = grad_filters.add_(share) if number else share
        return (
            padded[:, 1 : height + 1, 1 : width + 1].permute(0, 3, 1, 2) if ctx.needs_input_grad[0] else None,
            (grad_filters.view(36, -1).T @ FILTER).view(-1, channels, 3, 3) if tiles else None,
            whole.sum((0, 1, 2)) if ctx.needs_input_grad[2] else None,
            None,
        )


def suits_winograd(layer: nn.Conv2d) -> bool:
    keeps_size = layer.kernel_size == (3, 3) and layer.padding == (1, 1)
    return keeps_size and layer.groups == 1 and layer.in_channels >= LEAST_CHANNELS


class WinogradConv(nn.Conv2d):
    """A 3×3 convolution that takes Winograd's form on float32 maps that are large enough."""

    _cache: tuple[tuple[int, int], Tensor] | None = None

    def train(self, mode: bool = True) -> Self:
        self._cache = None
        return super().train(mode)

    def _cached_filters(self) -> Tensor:
        """In evaluation mode the transformed filters serve every image, until the weights change."""
        version = (self.weight.data_ptr(), self.weight._version)
        if self._cache is None or self._cache[0] != version:
            self._cache = version, _transform_filters(self.weight.detach())
        return self._cache[1]

    def _is_faster(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):  # the transforms need float32
            return False
        least_pixels = 512 if self.training else 64  # to pay for transforming the filters
        return x.is_cpu and x.dtype == torch.float32 and x.numel() >= least_pixels * self.in_channels

    def forward(self, x: Tensor) -> Tensor:
        if not self._is_faster(x):
            return super().forward(x)
        if self.training or torch.is_grad_enabled():
            return Winograd.apply(x, self.weight, self.bias, _transform_filters(self.weight.detach()))
        return Winograd.apply(x, self.weight.detach(), self.bias, self._cached_filters())
