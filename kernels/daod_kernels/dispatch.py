"""Chooses a back end, and ties its two passes into autograd and `torch.library`.

At the papers' shapes the host's overhead exceeds the GPU's time, so the eager route does as little as it can.
"""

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
    if backend == "auto":
        return "triton" if HAS_TRITON and first.is_cuda and first.dtype != torch.float64 else "torch"
    if backend not in ("triton", "torch"):
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', not {backend!r}")
    if backend == "triton" and not HAS_TRITON:
        raise ValueError("backend='triton' needs Triton, which is not installed")
    if backend == "triton" and first.dtype == torch.float64:
        raise TypeError("backend='triton' has no float64; use backend='torch'")
    return backend


def sum_dtype(tensor: Tensor) -> torch.dtype:
    """The type that sums are taken in."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


class Operator:
    """`torch.ops.daod.<name>` and its gradient, from `torch_path.py` and `triton_path.py` in the folder `<name>`.

    Each path has two functions:

    - `forward(*arguments)` returns a list of tensors: the result, then whatever `backward` reuses.
    - `backward(grad, reused, needs, *arguments)` returns one gradient for each differentiable argument, or None where
      `needs` is false. `reused` is the list that `forward` returned, without its first entry.

    Args:
        name: The name of the operator and of its folder.
        arguments: The schema of the arguments. Tensors come first.
        differentiable: How many of the first arguments can have a gradient.
        outputs: Allocates what `forward` returns, for tracing. Where the two paths keep different tensors, leave it
            out, and give each path a function `empty_outputs(*arguments)`.
        results: How many entries of the list a call returns. Only the first carries a gradient.
        reuses_result: Whether `reused` is the whole list.
    """

    def __init__(
        self,
        name: str,
        arguments: str,
        *,
        differentiable: int,
        outputs: Callable[..., list[Tensor]] | None = None,
        results: int = 1,
        reuses_result: bool = False,
    ) -> None:
        self.name = name
        self.tensors = arguments.count("Tensor")
        self.differentiable = differentiable
        self.outputs = outputs
        self.results = results
        self.first_reused = 0 if reuses_result else 1
        self._register(f"{arguments}, str backend) -> Tensor[]")
        self.eager = self._eager_function().apply

    def __call__(self, *args: Any, backend: Backend) -> Sequence[Tensor]:
        first = args[0]
        chosen = choose(backend, first)
        traced = torch.compiler.is_compiling() or type(first) not in (Tensor, torch.nn.Parameter)
        # A PyTorch path may read values, and a tensor on the meta device has none.
        if traced or (chosen == "torch" and first.is_meta):
            return self.registered(*args, chosen)[: self.results]
        return self.eager(*args, chosen)

    # In the methods below, `args` are the operator's arguments and then the name of the back end.

    def _forward(self, *args: Any) -> list[Tensor]:
        return _without_autocast(_path(self.name, args[-1]).forward, args[:-1])

    def _backward(self, grad: Tensor, reused: list[Tensor], needs: list[bool], *args: Any) -> list[Tensor]:
        grads = _without_autocast(_path(self.name, args[-1]).backward, (grad, reused, needs, *args[:-1]))
        return [_like(args[index], grads[index]) for index, need in enumerate(needs) if need]

    def _fake_forward(self, *args: Any) -> list[Tensor]:
        allocate = self.outputs or _path(self.name, args[-1]).empty_outputs
        return allocate(*args[:-1])

    @staticmethod
    def _fake_backward(grad: Tensor, reused: list[Tensor], needs: list[bool], *args: Any) -> list[Tensor]:
        return [torch.empty_like(args[index]) for index, need in enumerate(needs) if need]

    def _save(self, ctx: Any, args: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        ctx.save_for_backward(*args[: self.tensors], *outputs[self.first_reused :])
        ctx.constants = args[self.tensors :]
        ctx.set_materialize_grads(False)

    def _gradients(self, backward: Callable[..., list[Tensor]], ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        """One entry for each argument, as autograd wants them."""
        needs = list(ctx.needs_input_grad[: self.differentiable])
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if grad is not None and any(needs):
            saved = ctx.saved_tensors
            found = iter(backward(grad, list(saved[self.tensors :]), needs, *saved[: self.tensors], *ctx.constants))
            gradients[: self.differentiable] = [next(found) if need else None for need in needs]
        return tuple(gradients)

    def _register(self, signature: str) -> None:
        """Define both passes as operators, which the compiler and fake tensors see."""

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
            self._save(ctx, inputs, output)
            ctx.mark_non_differentiable(*output[1:])

        def gradients(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
            found = self._gradients(self.registered_backward, ctx, grads[0])
            # torch takes any empty list for a list of tensors, and wants a list of gradients for it.
            return tuple([] if need == [] else grad for need, grad in zip(ctx.needs_input_grad, found, strict=True))

        self.registered = torch.library.custom_op(
            f"daod::{self.name}", self._forward, mutates_args=(), schema=f"({signature}"
        )
        self.registered_backward = torch.library.custom_op(
            f"daod::{self.name}_backward",
            self._backward,
            mutates_args=(),
            schema=f"(Tensor grad, Tensor[] reused, bool[] needs, {signature}",
        )
        self.registered.register_fake(self._fake_forward)
        self.registered_backward.register_fake(self._fake_backward)
        self.registered.register_autograd(gradients, setup_context=setup_context)

    def _eager_function(self) -> type[torch.autograd.Function]:
        """The same two passes without the dispatcher, which costs more than a small problem does."""

        class Eager(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
                outputs = self._forward(*args)
                self._save(ctx, args, outputs)
                if self.results > 1:
                    ctx.mark_non_differentiable(*outputs[1 : self.results])
                return tuple(outputs[: self.results])

            @staticmethod
            def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
                # The registered form refuses a second derivative, where the direct one would get it wrong.
                backward = self.registered_backward if torch.is_grad_enabled() else self._backward
                return self._gradients(backward, ctx, grads[0])

        return Eager


@functools.cache
def _path(name: str, backend: str) -> ModuleType:
    return importlib.import_module(f"daod_kernels.{name}.{backend}_path")


def _without_autocast(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Call `function` with autocast off. Setting the flag costs a fraction of what `torch.autocast` does."""
    device = args[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return function(*args)
    torch.set_autocast_enabled(device, False)
    try:
        return function(*args)
    finally:
        torch.set_autocast_enabled(device, True)


def _like(argument: Tensor, grad: Tensor) -> Tensor:
    """`grad` in the type and strides that `empty_like(argument)` has, which is what the compiler is promised."""
    if grad.dtype == argument.dtype and grad.stride() == argument.stride():
        return grad
    return torch.empty_like(argument).copy_(grad)
