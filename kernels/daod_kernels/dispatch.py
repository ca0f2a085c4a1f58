"""Chooses a back end, and ties its two passes into autograd and `torch.library`."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

Backend = Literal["auto", "triton", "torch"]
HAS_TRITON = importlib.util.find_spec("triton") is not None


def choose(backend: Backend, first: Tensor) -> str:
    """The back end that will run: `auto` is Triton on a GPU, except in float64."""
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', not {backend!r}")
    double = first.dtype == torch.float64
    if backend == "auto":
        return "triton" if HAS_TRITON and first.is_cuda and not double else "torch"
    if backend == "triton" and not HAS_TRITON:
        raise ValueError("backend='triton' needs Triton, which is not installed")
    if backend == "triton" and double:
        raise TypeError("backend='triton' has no float64; use backend='torch'")
    return backend


def sum_dtype(tensor: Tensor) -> torch.dtype:
    """The type that sums are taken in."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


@functools.cache
def _path(name: str, backend: str) -> ModuleType:
    return importlib.import_module(f"daod_kernels.{name}.{backend}_path")


def _without_autocast(function: Callable[..., Any], first: Tensor, *args: Any) -> Any:
    device = first.device.type
    if first.is_meta or not torch.is_autocast_enabled(device):
        return function(first, *args)
    with torch.autocast(device, enabled=False):
        return function(first, *args)


class Operator:
    """`torch.ops.daod.<name>` and its gradient, from the `forward` and `backward` of the folder `<name>`.

    `forward(*arguments)` returns a list: the result, then what `backward` reuses (with `reuses_result`, all of it).
    `backward(grad, reused, needs, *arguments)` returns one gradient for each of the first `differentiable` arguments,
    None where `needs` is false. Tensor arguments come first. `outputs(*arguments)` allocates what `forward` returns.
    """

    def __init__(
        self,
        name: str,
        arguments: str,
        *,
        differentiable: int,
        outputs: Callable[..., list[Tensor]],
        reuses_result: bool = False,
    ) -> None:
        tensors = arguments.count("Tensor")

        def forward(*args: Any) -> list[Tensor]:
            return _without_autocast(_path(name, args[-1]).forward, *args[:-1])

        def backward(grad: Tensor, reused: list[Tensor], needs: list[bool], *args: Any) -> list[Tensor]:
            grads = _without_autocast(_path(name, args[-1]).backward, grad, reused, needs, *args[:-1])
            return [_like(args[i], grads[i]) for i, need in enumerate(needs) if need]

        def save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
            ctx.save_for_backward(*inputs[:tensors], *output[0 if reuses_result else 1 :])
            ctx.constants = inputs[tensors:]
            ctx.mark_non_differentiable(*output[1:])
            ctx.set_materialize_grads(False)

        def gradients(run: Callable[..., list[Tensor]], ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
            saved, needs = ctx.saved_tensors, list(ctx.needs_input_grad[:differentiable])
            result: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
            if grads[0] is not None and any(needs):
                found = iter(run(grads[0], list(saved[tensors:]), needs, *saved[:tensors], *ctx.constants))
                result[:differentiable] = [next(found) if need else None for need in needs]
            return tuple(result)

        signature = f"{arguments}, str backend) -> Tensor[]"
        self.registered = torch.library.custom_op(f"daod::{name}", forward, mutates_args=(), schema=f"({signature}")
        registered_backward = torch.library.custom_op(
            f"daod::{name}_backward",
            backward,
            mutates_args=(),
            schema=f"(Tensor grad, Tensor[] reused, bool[] needs, {signature}",
        )
        self.registered.register_fake(lambda *args: outputs(*args[:-1]))
        registered_backward.register_fake(
            lambda grad, reused, needs, *args: [torch.empty_like(args[i]) for i, need in enumerate(needs) if need]
        )
        self.registered.register_autograd(functools.partial(gradients, registered_backward), setup_context=save)

        class Eager(torch.autograd.Function):
            """The same two passes without the dispatcher, which costs more than a small problem does."""

            @staticmethod
            def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
                output = forward(*args)
                save(ctx, args, output)
                return tuple(output)

            @staticmethod
            def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
                # The registered form refuses a second derivative, where the direct one would get it wrong.
                return gradients(registered_backward if torch.is_grad_enabled() else backward, ctx, grads)

        self.eager = Eager.apply

    def __call__(self, *args: Any, backend: Backend) -> Sequence[Tensor]:
        traced = torch.compiler.is_compiling() or type(args[0]) is not Tensor
        return (self.registered if traced else self.eager)(*args, choose(backend, args[0]))


def _like(argument: Tensor, grad: Tensor) -> Tensor:
    """`grad` in the type and strides that `empty_like(argument)` has, which is what the compiler is promised."""
    if grad.dtype == argument.dtype and grad.stride() == argument.stride():
        return grad
    return torch.empty_like(argument).copy_(grad)
