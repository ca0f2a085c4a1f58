"""Dense layers and 1×1 convolutions whose float32 matrix products go to the faster of torch's CPU libraries."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from daod_kernels.products import onednn_pays, product


class LinearFunction(torch.autograd.Function):
    """`rows @ weight.T + bias`, with `product` in both passes."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return product(rows, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight, for_bias = ctx.needs_input_grad
        return (
            product(grad, weight) if for_rows else None,
            product(grad.T, rows) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    unsupported = torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or not x.is_contiguous()
    if unsupported or x.ndim < 2 or not onednn_pays(rows := x.flatten(0, -2), len(weight)):
        return F.linear(x, weight, bias)
    return LinearFunction.apply(rows, weight, bias).unflatten(0, x.shape[:-1])


class DenseLayer(nn.Linear):
    """An `nn.Linear` that uses oneDNN where that is faster."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def is_pointwise(layer: nn.Conv2d) -> bool:
    return layer.kernel_size == (1, 1) and layer.padding == (0, 0) and layer.groups == 1


class PointwiseConv(nn.Conv2d):
    """A 1×1 convolution as a dense layer on each cell of a channels_last map."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x.permute(0, 2, 3, 1), self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)
