"""ConvNeXt's depthwise convolution, with a backward pass made of forward passes on a CPU.

oneDNN's weight gradient for a 7×7 depthwise filter takes ten to thirty times as long as its forward pass.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZE = 7


def _convolve(x: Tensor, filters: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.conv2d(x, filters, bias, padding=SIZE // 2, groups=len(filters))


class ForwardPasses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        x, weight = (saved.to(grad.dtype) for saved in ctx.saved_tensors)
        # A channel's gradient, used as a filter on its input, gives that image's share of the filter's gradient.
        planes = x.flatten(0, 1)[None].contiguous(memory_format=torch.channels_last)
        shares = _convolve(planes, grad.flatten(0, 1)[:, None]).view(len(x), *weight.shape)
        return (
            _convolve(grad, weight.flip(2, 3)) if ctx.needs_input_grad[0] else None,
            shares.sum(0),
            grad.sum((0, 2, 3)),
        )


class Depthwise(nn.Conv2d):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, SIZE, padding=SIZE // 2, groups=channels)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and torch.is_grad_enabled() and self.weight.requires_grad:
            return ForwardPasses.apply(x, self.weight, self.bias)
        return super().forward(x)
