"""What the operators' tests share."""

import importlib

import pytest
import torch
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import daod_kernels
from daod_kernels.dispatch import HAS_TRITON

OPERATORS = (
    "roi_align",
    "pyramid_roi_align",
    "nms",
    "roi_prototype_loss",
    "prototype_loss",
    "prompt_logits",
    "prompt_loss",
)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_a_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="there is no GPU")
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
both_backends = pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=needs_triton)])
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
TOLERANCE = {torch.float64: 1e-10, torch.float32: 3e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
dtypes, seeds = st.sampled_from(DTYPES), st.integers(0, 2**16)
layouts = st.sampled_from(["contiguous", "channels_last", "strided"])


def normal(*shape, dtype=torch.float32, layout="contiguous", grad=True):
    tensor = torch.randn(shape, device=DEVICE).to(dtype)
    if layout == "channels_last":
        tensor = tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    elif layout == "strided":
        tensor = torch.stack([tensor.mT, tensor.mT], -1)[..., 0].mT
    return tensor.requires_grad_(grad)


def boxes(count, batch, height, width):
    """Of every size up to the map's and beyond, many across its border."""
    size = torch.tensor([width, height])
    corner, sides = (torch.rand(count, 2) * 1.4 - 0.3) * size, torch.rand(count, 2) ** 2 * 1.2 * size
    return torch.cat([torch.randint(batch, (count, 1)), corner, corner + sides], 1).to(DEVICE)


def plain_form(name):
    return getattr(importlib.import_module(f"daod_kernels.{name}.reference"), name)


def leaves_of(args, kwargs):
    """The tensors of a call that need a gradient."""
    return [value for value in tree_leaves((args, kwargs)) if getattr(value, "requires_grad", False)]


def wide(value):
    if isinstance(value, list):
        return [wide(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    copy = value.detach().cpu()
    return copy.double().requires_grad_(value.requires_grad) if copy.is_floating_point() else copy


def assert_near(found, wanted, tolerance):
    """By the error's norm against the answer's, with a floor for answers that cancel to zero."""
    assert found.shape == wanted.shape
    error = (found.detach().cpu().double() - wanted.detach().cpu()).norm()
    assert error <= tolerance * (wanted.detach().norm().cpu() + 0.1), f"off by {error} against {wanted.norm()}"


def assert_matches(ours, reference, *args, backend, **kwargs):
    """The result and every gradient, under a random upstream gradient, against `reference` in float64."""
    wide_args, wide_kwargs = [wide(arg) for arg in args], {name: wide(value) for name, value in kwargs.items()}
    found, wanted = ours(*args, **kwargs, backend=backend), reference(*wide_args, **wide_kwargs)
    found = found[0] if isinstance(found, tuple) else found
    leaves, wide_leaves = leaves_of(args, kwargs), leaves_of(wide_args, wide_kwargs)
    tolerance = max(TOLERANCE[tensor.dtype] for tensor in (tree_leaves(args)[0], *leaves))
    assert_near(found, wanted, tolerance)
    upstream = torch.randn_like(found)
    grads = torch.autograd.grad(found, leaves, upstream), torch.autograd.grad(wanted, wide_leaves, wide(upstream))
    for leaf, grad, wide_grad in zip(leaves, *grads, strict=True):
        assert grad.dtype == leaf.dtype
        assert_near(grad, wide_grad, tolerance)


def example(name, dtype=torch.float32, layout="contiguous", rows=5):
    """A small call of an operator: the function, and its positional and keyword arguments."""
    labels, rois = torch.arange(rows, device=DEVICE) % 2, boxes(rows, 2, 6, 9)
    maps, features, text = normal(2, 8, 6, 9, dtype=dtype, layout=layout), normal(rows, 8, dtype=dtype), normal(2, 3, 8)
    cam = {"cam": normal(rows, 3, 3)}
    levels = [maps, normal(2, 8, 3, 5, dtype=dtype, layout=layout)]
    candidates = boxes(2 * rows, 2, 6, 9)[:, 1:].unflatten(0, (2, rows)).to(dtype)
    calls = {
        "pyramid_roi_align": ((levels, rois, 3, (1, 2)), {"canonical_size": 3, "canonical_level": 1}),
        "nms": ((candidates, normal(2, rows, grad=False), 0.1, 4), {}),
        "roi_align": ((maps, rois, 3), {}),
        "prompt_logits": ((features, text), {}),
        "prompt_loss": ((features, text, 2 * labels - 1, normal(3, 8, grad=False)), {}),
        "prototype_loss": ((normal(rows, 8, 3, 3, dtype=dtype, layout=layout), labels, normal(2, 8)), cam),
        "roi_prototype_loss": ((maps, rois, labels, normal(2, 8)), cam | {"output_size": 3}),
    }
    return getattr(daod_kernels, name), *calls[name]
