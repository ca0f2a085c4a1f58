"""Matrix products by the library that suits the device.

On a CPU torch gives float32 products to MKL, which does not use AVX-512 on AMD's processors. There oneDNN is twice as
fast. On a GPU cuBLAS can multiply in half precision and return its float32 sums unrounded.
"""

import functools

import torch
from torch import Tensor

_CPU = torch.cpu.get_capabilities()
AMD_WITH_AVX512 = bool(torch.backends.mkldnn.is_available() and _CPU.get("sse4a") and _CPU.get("avx512_f"))
LEAST_WORK = 2**22  # multiplications; below it, oneDNN's cost per call outweighs its speed
ALIGNMENT = 16  # elements


def onednn_pays(a: Tensor, columns: int) -> bool:
    """Whether oneDNN is faster than torch's default for `a` times a matrix of that many columns.

    oneDNN repacks that matrix, and copies `a` if it is not contiguous, so the product must be large to gain.
    """
    if not AMD_WITH_AVX512 or not a.is_cpu or a.dtype != torch.float32:
        return False
    rows, inner = a.shape[-2:]
    large = min(rows, columns) >= 16 and rows * inner * columns >= LEAST_WORK
    return large and (a.is_contiguous() or columns >= 256)


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`a @ b + bias` of two matrices, or `a @ b` of two stacks of them. It is not differentiable."""
    if not onednn_pays(a, b.shape[-1]):
        return a @ b if bias is None else torch.addmm(bias, a, b)
    if a.ndim == 3:
        return torch.stack(list(map(product, a, b)))
    dense = b if b.T.is_contiguous() else b.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a, dense.T, bias, "none", [], "")


def aligned(size: int) -> int:
    """`size`, rounded up to what the fastest products on a GPU need of a row's length."""
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def float32_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` of two matrices or two stacks of one type, summed and returned in float32. It is not differentiable."""
    multiply = torch.mm if a.ndim == 2 else torch.bmm
    if a.dtype == torch.float32:
        return multiply(a, b)
    if a.numel() and b.numel() and _returns_float32_sums(a.device, a.dtype):
        return multiply(a, b, out_dtype=torch.float32)
    return multiply(a.float(), b.float())


@functools.cache
def _returns_float32_sums(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a product in this half-precision type takes `out_dtype`. The meta device stands for a recent card."""
    if device.type != "cuda" or torch.version.hip is not None:
        return device.type == "meta"
    return dtype == torch.float16 or torch.cuda.get_device_capability(device) >= (8, 0)
