"""The one place where Triton kernels are launched.

Block sizes are fixed and nothing is autotuned, so a first call is like any other, and the order of every sum depends on
the shapes alone. In a kernel's signature `tuple[...]` is quoted, because Triton evaluates the annotations of arguments.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

ON_AMD = torch.version.hip is not None
MULTIPROCESSORS = 132  # of an H100 or H200. A grid is sized to have at least this many programs where it can.
DEFAULT_OPTIONS = {"enable_fp_fusion": True}  # Triton's own default differs between its releases.


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first argument, unless the grid is empty."""
    first = args[0]
    if not first.is_cuda and isinstance(kernel, triton.JITFunction):
        raise ValueError(f"backend='triton' needs tensors on a GPU, or TRITON_INTERPRET=1; these are on {first.device}")
    if 0 in grid:
        return
    constants = DEFAULT_OPTIONS | constants
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            kernel.run(*args, grid=grid, warmup=False, **constants)
    else:
        kernel.run(*args, grid=grid, warmup=False, **constants)


def cdiv(size: int, block_size: int) -> int:
    """How many blocks cover `size`. On the host `triton.cdiv` costs microseconds, since it also serves kernels."""
    return (size + block_size - 1) // block_size


def registers(most: int) -> dict[str, int]:
    """The launch option that allows a thread this many registers. Without it ptxas may spill to fit more warps."""
    return {} if ON_AMD else {"maxnreg": most}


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
