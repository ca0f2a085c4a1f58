"""Cosine logits with both norms taken in the product's own pass. The other operators build on these launchers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from daod_kernels.launching import block, dot_precision, launch, load_tile, store_tile
from daod_kernels.prompt_logits import empty_outputs

ROWS = tl.constexpr(32)
PROMPTS = tl.constexpr(32)
DEPTH = tl.constexpr(64)
REDUCED = tl.constexpr(512)
WANTED_PROGRAMS = 512  # the prompts' gradient splits its sum over rows until it has about this many


class Cosines(NamedTuple):
    logits: Tensor
    feature_scale: Tensor
    prompt_scale: Tensor


@triton.jit
def _inverse_root(squares: tl.tensor) -> tl.tensor:
    return tl.where(squares == 0, 0.0, 1 / tl.sqrt_rn(tl.where(squares == 0, 1.0, squares)))


@triton.jit
def _prompt_offsets(prompt: tl.tensor, classes: int, strides: "tuple[int, ...]") -> tl.tensor:
    return prompt // classes * strides[0] + prompt % classes * strides[1]


@triton.jit
def _forward_kernel(
    features: tl.tensor,
    feature_strides: "tuple[int, ...]",
    text: tl.tensor,
    text_strides: "tuple[int, ...]",
    extra: tl.tensor,
    extra_strides: "tuple[int, ...]",
    sizes: "tuple[int, ...]",
    temperature: float,
    result: Cosines,
    counter: tl.tensor,
    PRECISION: tl.constexpr,
) -> None:
    rows, heads, classes, depth = sizes
    own = heads * classes
    prompts = own if extra is None else own + classes
    row, prompt = block(tl.program_id(0), ROWS), block(tl.program_id(1), PROMPTS)
    offsets = _prompt_offsets(prompt, classes, text_strides)
    products = tl.zeros([ROWS, PROMPTS], tl.float32)
    row_squares, prompt_squares = tl.zeros([ROWS], tl.float32), tl.zeros([PROMPTS], tl.float32)
    for part in range(tl.cdiv(depth, DEPTH)):
        d = block(part, DEPTH)
        left = load_tile(features, row * feature_strides[0], d * feature_strides[1], row < rows, d < depth)
        right = load_tile(text, offsets, d * text_strides[2], prompt < own, d < depth)
        if extra is not None:
            beyond = (prompt >= own) & (prompt < prompts)
            right += load_tile(extra, (prompt - own) * extra_strides[0], d * extra_strides[1], beyond, d < depth)
        products = tl.dot(left, tl.trans(right), products, input_precision=PRECISION)
        row_squares += tl.sum(left * left, 1)
        prompt_squares += tl.sum(right * right, 1)
    row_scale, prompt_scale = _inverse_root(row_squares), _inverse_root(prompt_squares)
    logits = products * row_scale[:, None] * (prompt_scale / temperature)[None, :]
    store_tile(result.logits, row * prompts, prompt, row < rows, prompt < prompts, logits)
    tl.store(result.feature_scale + row, row_scale, (row < rows) & (tl.program_id(1) == 0))
    tl.store(result.prompt_scale + prompt, prompt_scale, (prompt < prompts) & (tl.program_id(0) == 0))
    if counter is not None:
        tl.store(counter, 0)


def cosine_forward(
    features: Tensor,
    text: Tensor,
    temperature: float,
    result: Cosines,
    extra: Tensor | None = None,
    counter: Tensor | None = None,
) -> None:
    """Fill `result`. `extra` is one more head, `[K, D]`; `counter` is zeroed for the next kernel."""
    grid = (
        max(triton.cdiv(len(features), ROWS.value), 1),
        max(triton.cdiv(len(result.prompt_scale), PROMPTS.value), 1),
    )
    inputs = features, features.stride(), text, text.stride(), extra, (0, 0) if extra is None else extra.stride()
    sizes = (len(features), len(text), text.shape[1], text.shape[2])
    precision = dot_precision(features, text, extra)
    launch(
        _forward_kernel,
        grid,
        *inputs,
        sizes,
        temperature,
        result,
        counter,
        PRECISION=precision,
        num_warps=4,
        num_stages=2,
    )


@triton.jit
def _backward_kernel(
    features: tl.tensor,
    feature_strides: "tuple[int, ...]",
    text: tl.tensor,
    text_strides: "tuple[int, ...]",
    sizes: "tuple[int, ...]",
    temperature: float,
    saved: Cosines,
    logit_stride: int,
    upstream: "tuple[tl.tensor, ...]",
    grad_features: tl.tensor,
    partial: tl.tensor,
    splits: int,
    UPSTREAM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The first programs make tiles of the features' gradient, and the rest partial sums of the prompts'."""
    rows, heads, classes, depth = sizes
    prompts, d = heads * classes, block(tl.program_id(1), DEPTH)
    row_blocks = tl.cdiv(rows, ROWS)
    job = tl.program_id(0) - (0 if grad_features is None else row_blocks)
    if job < 0:
        if grad_features is not None:
            row = block(tl.program_id(0), ROWS)
            total, along = tl.zeros([ROWS, DEPTH], tl.float32), tl.zeros([ROWS], tl.float32)
            for part in range(tl.cdiv(prompts, PROMPTS)):
                prompt = block(part, PROMPTS)
                logits = load_tile(saved.logits, row * logit_stride, prompt, row < rows, prompt < prompts)
                grad = UPSTREAM(upstream, logits, row, prompt, classes, row < rows, prompt < prompts)
                along += tl.sum(grad * logits, 1)
                scale = tl.load(saved.prompt_scale + prompt, prompt < prompts, other=0.0)
                right = load_tile(
                    text,
                    _prompt_offsets(prompt, classes, text_strides),
                    d * text_strides[2],
                    prompt < prompts,
                    d < depth,
                )
                total = tl.dot(grad * scale[None, :], right, total, input_precision=PRECISION)
            row_scale = tl.load(saved.feature_scale + row, row < rows, other=0.0)[:, None]
            own = load_tile(features, row * feature_strides[0], d * feature_strides[1], row < rows, d < depth)
            # Length does not change a cosine, so the gradient loses its part along the row itself.
            total = row_scale * (total / temperature - own * row_scale * along[:, None])
            store_tile(grad_features, row * depth, d, row < rows, d < depth, total)
    elif partial is not None:
        column, split = block(job // splits, PROMPTS), job % splits
        summed = tl.zeros([PROMPTS, DEPTH], tl.float32)
        for row_block in range(split, row_blocks, splits):
            line = block(row_block, ROWS)
            seen = load_tile(saved.logits, line * logit_stride, column, line < rows, column < prompts)
            weights = UPSTREAM(upstream, seen, line, column, classes, line < rows, column < prompts)
            weights *= tl.load(saved.feature_scale + line, line < rows, other=0.0)[:, None]
            left = load_tile(features, line * feature_strides[0], d * feature_strides[1], line < rows, d < depth)
            summed = tl.dot(tl.trans(weights), left, summed, input_precision=PRECISION)
        store_tile(partial, (column * splits + split) * depth, d, column < prompts, d < depth, summed)


@triton.jit
def _summed(partial: tl.tensor, splits: int, depth: int, d: tl.tensor) -> tl.tensor:
    total = tl.zeros([REDUCED], tl.float32)
    for split in range(splits):
        total += tl.load(partial + split * depth + d, d < depth, other=0.0)
    return total


@triton.jit
def _prompts_kernel(
    text: tl.tensor,
    strides: "tuple[int, ...]",
    sizes: "tuple[int, ...]",
    temperature: float,
    prompt_scale: tl.tensor,
    partial: tl.tensor,
    splits: int,
    grad_text: tl.tensor,
) -> None:
    """Add up one prompt's partial sums, and remove their part along the prompt."""
    prompt, depth = tl.program_id(0).to(tl.int64), sizes[3]
    own, sums = text + _prompt_offsets(prompt, sizes[2], strides), partial + prompt * splits * depth
    scale, along = tl.load(prompt_scale + prompt), tl.zeros([REDUCED], tl.float32)
    for part in range(tl.cdiv(depth, REDUCED)):
        d = block(part, REDUCED)
        along += _summed(sums, splits, depth, d) * tl.load(own + d * strides[2], d < depth, other=0.0).to(tl.float32)
    shrink = tl.sum(along) * scale * scale
    for part in range(tl.cdiv(depth, REDUCED)):
        d = block(part, REDUCED)
        grad = _summed(sums, splits, depth, d) - shrink * tl.load(own + d * strides[2], d < depth, other=0.0).to(
            tl.float32
        )
        tl.store(grad_text + prompt * depth + d, grad * (scale / temperature), d < depth)


def cosine_backward(
    tile: Callable[..., tl.tensor],
    upstream: tuple[object, ...],
    saved: Cosines,
    needs: list[bool],
    features: Tensor,
    text: Tensor,
    temperature: float,
) -> list[Tensor | None]:
    """The gradients of the features and the text, in two launches.

    The logits' own gradient need not be in memory: `tile(upstream, logits, rows, prompts, classes, row mask, prompt
    mask)` is a Triton function that makes a tile of it.
    """
    (rows, depth), prompts = features.shape, text.shape[0] * text.shape[1]
    row_blocks, prompt_blocks = triton.cdiv(rows, ROWS.value), triton.cdiv(prompts, PROMPTS.value)
    depth_blocks = triton.cdiv(depth, DEPTH.value)
    splits = max(min(row_blocks, WANTED_PROGRAMS // max(prompt_blocks * depth_blocks, 1)), 1)
    grad_features = features.new_empty(features.shape) if needs[0] else None
    partial = features.new_empty(prompts, splits, depth, dtype=torch.float32) if needs[1] else None
    grid = (needs[0] * row_blocks + needs[1] * prompt_blocks * splits, depth_blocks)
    sizes = (rows, text.shape[0], text.shape[1], depth)
    inputs = (
        features,
        features.stride(),
        text,
        text.stride(),
        sizes,
        temperature,
        saved,
        saved.logits.stride(0),
        upstream,
    )
    constants = {"UPSTREAM": tile, "PRECISION": dot_precision(features, text), "num_warps": 4, "num_stages": 2}
    launch(_backward_kernel, grid, *inputs, grad_features, partial, splits, **constants)
    if partial is None:
        return [grad_features, None]
    grad_text = text.new_empty(text.shape)
    launch(
        _prompts_kernel,
        (prompts,),
        text,
        text.stride(),
        sizes,
        temperature,
        saved.prompt_scale,
        partial,
        splits,
        grad_text,
        num_warps=4,
    )
    return [grad_features, grad_text]


@triton.jit
def _given_tile(
    upstream: "tuple[tl.tensor, ...]",
    logits: tl.tensor,
    row: tl.tensor,
    prompt: tl.tensor,
    classes: int,
    row_mask: tl.tensor,
    prompt_mask: tl.tensor,
) -> tl.tensor:
    grad, row_stride, head_stride, class_stride = upstream
    return load_tile(
        grad, row * row_stride, _prompt_offsets(prompt, classes, (head_stride, class_stride)), row_mask, prompt_mask
    )


def forward(features: Tensor, text: Tensor, temperature: float) -> list[Tensor]:
    result = Cosines(*empty_outputs(features, text, temperature))
    cosine_forward(features, text, temperature, result)
    return list(result)


def backward(
    grad: Tensor, reused: list[Tensor], needs: list[bool], features: Tensor, text: Tensor, temperature: float
) -> list[Tensor | None]:
    return cosine_backward(_given_tile, (grad, *grad.stride()), Cosines(*reused), needs, features, text, temperature)
