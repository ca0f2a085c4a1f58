"""Dense layers whose matrix products, in both passes, go to the faster of torch's CPU libraries."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from daod_kernels.products import onednn_pays, product


class Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return product(rows, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            product(grad, weight) if needs[0] else None,
            product(grad.T, rows) if needs[1] else None,
            grad.sum(0) if needs[2] else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    plain = torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or not x.is_contiguous()
    if plain or not onednn_pays(rows := x.flatten(0, -2), len(weight)):
        return F.linear(x, weight, bias)
    return Products.apply(rows, weight, bias).unflatten(0, x.shape[:-1])


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
