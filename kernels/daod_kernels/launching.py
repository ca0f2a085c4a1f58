"""The one place where Triton kernels are launched.

Block sizes are fixed and nothing is autotuned, so a first call is like any other, and the order of every sum depends on
the shapes alone. In a kernel's signature `tuple[...]` is quoted, because Triton evaluates the annotations of arguments.
"""

import contextlib
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

ON_AMD = torch.version.hip is not None


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first argument, unless the grid is empty."""
    first = args[0]
    if not first.is_cuda and isinstance(kernel, triton.JITFunction):
        raise ValueError(f"backend='triton' needs tensors on a GPU, or TRITON_INTERPRET=1; these are on {first.device}")
    if all(grid):
        with torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext():
            kernel[grid](*args, **constants)


def dot_precision(*tensors: Tensor | None) -> str:
    """TF32 holds a half-precision number exactly; float32 needs three TF32 products, which AMD cards do not offer."""
    if all(tensor is None or tensor.element_size() == 2 for tensor in tensors):
        return "tf32"
    return "ieee" if ON_AMD else "tf32x3"


@triton.jit
def block(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The indices of block `index`, in 64 bits, so that no offset made from them overflows."""
    return tl.cast(index, tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def load_tile(
    base: tl.tensor, rows: tl.tensor, columns: tl.tensor, row_mask: tl.tensor, column_mask: tl.tensor
) -> tl.tensor:
    """The float32 tile at `base + rows[:, None] + columns`, zero outside the masks."""
    mask = row_mask[:, None] & column_mask[None, :]
    return tl.load(base + rows[:, None] + columns[None, :], mask, other=0.0).to(tl.float32)


@triton.jit
def store_tile(
    base: tl.tensor, rows: tl.tensor, columns: tl.tensor, row_mask: tl.tensor, column_mask: tl.tensor, tile: tl.tensor
) -> None:
    tl.store(base + rows[:, None] + columns[None, :], tile, row_mask[:, None] & column_mask[None, :])
