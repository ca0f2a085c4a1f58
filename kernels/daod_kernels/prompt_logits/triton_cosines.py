"""The forward pass of cosine logits between `[R, D]` features and P prompts, which all four losses build on.

    logits[r, p] = (features[r] · prompts[p]) * feature_scale[r] * prompt_scale[p]

The product goes to the library, in the type of the features and with float32 sums. Nothing is normalised before it,
since rounding a unit vector to half precision would show in a cosine that is multiplied by 100. One kernel takes the
norms, and whichever kernel needs a tile of logits scales the products as it loads them.

That first kernel also lays the prompts out for the library:

- Each is multiplied by a power of two that brings its norm between 1/2 and 1. This is exact, and suits float16's range.
- Rows of zeros pad their number to a multiple of 16, which the library's fastest kernels need.
- Where the features' type cannot hold a prompt, what rounding took from it follows as a row of its own.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from daod_kernels.launching import block, cdiv, launch, load_tile
from daod_kernels.products import aligned, float32_product

NORM_ROWS = 2  # feature rows in a program
CHANNELS = 1024  # loaded at once from each row


class Cosines(NamedTuple):
    """What the logits are made from, and what their backward pass reuses."""

    products: Tensor  # [R, width], in float32
    feature_scale: Tensor  # [R]: the inverse norms
    prompts: Tensor  # [width, D], in the type of the features
    prompt_scale: Tensor  # [padded]: the inverse norms of those rows, over the temperature


class Sizes(NamedTuple):
    """The sizes of one problem, as the kernels take them."""

    rows: int
    depth: int
    classes: int  # prompts in a head
    learned: int  # prompts in `text`. The teacher's, which get no gradient, follow them.
    padded: int  # all prompts, with the padding
    width: int  # `padded`, or twice that if the rounding remainders follow

    @staticmethod
    def of(features: Tensor, text: Tensor, teacher: Tensor | None = None) -> "Sizes":
        """For `[R, D]` features, `[K, D]` or `[heads, K, D]` text, and a `[K, D]` teacher."""
        rows, depth = features.shape
        classes = text.shape[-2]
        learned = classes * text.shape[0] if text.ndim == 3 else classes
        padded = aligned(learned if teacher is None else learned + classes)
        same_type = text.dtype == features.dtype and (teacher is None or teacher.dtype == features.dtype)
        exact = same_type or features.dtype == torch.float32
        return Sizes(rows, depth, classes, learned, padded, padded if exact else 2 * padded)


@triton.jit
def inverse_root(squares: tl.tensor) -> tl.tensor:
    """The inverse norm from a sum of squares. A vector of zeros gets 0, and so has cosine 0 and no gradient."""
    return tl.where(squares == 0, 0.0, 1 / tl.sqrt_rn(tl.where(squares == 0, 1.0, squares)))


@triton.jit
def power_of_two_below(value: tl.tensor) -> tl.tensor:
    """The float32 `value` with its mantissa cleared."""
    return (value.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def _load_prompt(text: tl.tensor, teacher: tl.tensor, sizes: Sizes, prompt: tl.tensor, channel: tl.tensor) -> tl.tensor:
    """Some channels of one prompt in float32: from the text, from the teacher, or zeros for the padding."""
    # The masks compare whole blocks, since Triton's interpreter cannot spread a scalar condition over one.
    from_text = channel < tl.where(prompt < sizes.learned, sizes.depth, 0)
    values = tl.load(text + prompt * sizes.depth + channel, from_text, other=0.0).to(tl.float32)
    if teacher is not None:
        index = prompt - sizes.learned
        from_teacher = channel < tl.where((index >= 0) & (index < sizes.classes), sizes.depth, 0)
        values += tl.load(teacher + index * sizes.depth + channel, from_teacher, other=0.0).to(tl.float32)
    return values


@triton.jit
def _lay_out_prompt(
    text: tl.tensor, teacher: tl.tensor, sizes: Sizes, prompt: tl.tensor, prompts: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    """Write one prompt for the library, and return the inverse norm of what was written."""
    squares = tl.zeros([CHANNELS], tl.float32)
    for first in range(0, sizes.depth, CHANNELS):
        values = _load_prompt(text, teacher, sizes, prompt, first + tl.arange(0, CHANNELS))
        squares += values * values
    inverse_norm = inverse_root(tl.sum(squares))
    gain = power_of_two_below(inverse_norm)
    for first in range(0, sizes.depth, CHANNELS):
        channel = first + tl.arange(0, CHANNELS)
        scaled = gain * _load_prompt(text, teacher, sizes, prompt, channel)
        rounded = scaled.to(prompts.dtype.element_ty)
        tl.store(prompts + prompt * sizes.depth + channel, rounded, channel < sizes.depth)
        if sizes.width > sizes.padded:
            remainder = scaled - rounded.to(tl.float32)
            tl.store(prompts + (sizes.padded + prompt) * sizes.depth + channel, remainder, channel < sizes.depth)
    return inverse_norm / tl.where(gain == 0, 1.0, gain)


@triton.jit
def _norms_kernel(
    features: tl.tensor,
    text: tl.tensor,
    teacher: tl.tensor,
    sizes: Sizes,
    temperature: float,
    feature_scale: tl.tensor,
    prompts: tl.tensor,
    prompt_scale: tl.tensor,
    counter: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The first programs lay out one prompt each, and the others take the norms of `ROWS` features."""
    program = tl.program_id(0).to(tl.int64)
    if program < sizes.padded:
        inverse_norm = _lay_out_prompt(text, teacher, sizes, program, prompts, CHANNELS)
        tl.store(prompt_scale + program, inverse_norm / temperature)
    else:
        row = block(program - sizes.padded, ROWS)
        squares = tl.zeros([ROWS, CHANNELS], tl.float32)
        for first in range(0, sizes.depth, CHANNELS):
            channel = first + tl.arange(0, CHANNELS)
            tile = load_tile(features, row * sizes.depth, channel, row < sizes.rows, channel < sizes.depth)
            squares += tile * tile
        tl.store(feature_scale + row, inverse_root(tl.sum(squares, 1)), row < sizes.rows)
    if counter is not None:
        tl.store(counter, 0, program == 0)


@triton.jit
def load_logits(cosines: Cosines, sizes: Sizes, row: tl.tensor, prompt: tl.tensor, used: tl.tensor) -> tl.tensor:
    """The float32 logits at `row` and `prompt`, which broadcast together. A prompt that is not `used` gives 0."""
    inside = (row < sizes.rows) & used
    address = cosines.products + row * sizes.width + prompt
    products = tl.load(address, inside, other=0.0)
    if sizes.width > sizes.padded:
        products += tl.load(address + sizes.padded, inside, other=0.0)
    feature_scale = tl.load(cosines.feature_scale + row, row < sizes.rows, other=0.0)
    return products * feature_scale * tl.load(cosines.prompt_scale + prompt, used, other=0.0)


def _empty_operands(features: Tensor, sizes: Sizes) -> tuple[Tensor, Tensor, Tensor]:
    feature_scale = features.new_empty(sizes.rows, dtype=torch.float32)
    prompts = features.new_empty((sizes.width, sizes.depth))
    prompt_scale = features.new_empty(sizes.padded, dtype=torch.float32)
    return feature_scale, prompts, prompt_scale


def empty_cosines(features: Tensor, sizes: Sizes) -> Cosines:
    """Tensors like those that `cosine_forward` returns."""
    products = features.new_empty((sizes.rows, sizes.width), dtype=torch.float32)
    return Cosines(products, *_empty_operands(features, sizes))


def cosine_forward(
    features: Tensor,
    text: Tensor,
    sizes: Sizes,
    temperature: float,
    teacher: Tensor | None = None,
    counter: Tensor | None = None,
) -> Cosines:
    """What `load_logits` reads, in one launch and one product.

    Args:
        features: `[R, D]`.
        text: `[heads, K, D]` or `[K, D]`.
        teacher: `[K, D]`, one more head.
        counter: An integer that is set to zero for a later kernel, which saves that a launch.
    """
    features = features.contiguous()
    inputs = features, text.contiguous(), None if teacher is None else teacher.contiguous()
    feature_scale, prompts, prompt_scale = operands = _empty_operands(features, sizes)
    grid = (sizes.padded + cdiv(sizes.rows, NORM_ROWS),)
    launch(_norms_kernel, grid, *inputs, sizes, temperature, *operands, counter, ROWS=NORM_ROWS, CHANNELS=CHANNELS)
    return Cosines(float32_product(features, prompts.T), feature_scale, prompts, prompt_scale)
