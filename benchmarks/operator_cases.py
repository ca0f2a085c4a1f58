"""The shapes that the operators are timed at: the papers', and a seeded random sweep."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

OPERATORS = ("roi_align", "roi_prototype_loss", "prototype_loss", "prompt_logits", "prompt_loss")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
STRIDE = 16


@dataclass(frozen=True)
class Case:
    operator: str
    regions: int
    channels: int
    classes: int = 0  # with the background
    bins: int = 7
    map_size: tuple[int, int] = (37, 75)
    dtype: torch.dtype = torch.float32
    channels_last: bool = True
    frozen_features: bool = False
    paper: bool = False

    @property
    def name(self):
        layout = f"{self.bins}x{self.bins} {'NHWC' if self.channels_last else 'NCHW'}"
        shape = f"{self.classes} classes" + ", frozen" * self.frozen_features if self.classes else layout
        return f"{self.regions}x{self.channels} {shape} {str(self.dtype).removeprefix('torch.')}"


PAPERS = (
    Case("roi_align", 256, 512, paper=True),  # RPA's region head
    Case("roi_align", 512, 1024, bins=14, map_size=(41, 83), paper=True),  # DA-Pro's
    Case("roi_prototype_loss", 512, 512, paper=True),
    Case("prototype_loss", 512, 512, paper=True),
    Case("prompt_logits", 2048, 1024, classes=9, paper=True),
    Case("prompt_loss", 2048, 1024, classes=9, frozen_features=True, paper=True),
)


def _spread(draw, count, low, high):
    """Both ends of the range, and one log-uniform value from each equal part between them, shuffled."""
    values = [round(low * (high / low) ** ((part + draw.random()) / (count - 2))) for part in range(count - 2)]
    return draw.sample([low, *values, high][-count:], count)


def sweep(count, seed, on_gpu):
    """`count` cases per operator. Regions are capped so that the plain form takes seconds, and fits in memory."""
    draw, cases = random.Random(seed), []
    for operator in OPERATORS:
        sizes = _spread(draw, count, 16, 65_536), _spread(draw, count, 256, 2048), _spread(draw, count, 1, 1203)
        for number, (regions, channels, classes) in enumerate(zip(*sizes, strict=True)):
            if operator.startswith("prompt"):
                most, details = (2**40 if on_gpu else 2**31) // (channels * (classes + 64)), {"classes": classes + 1}
            else:
                details = {
                    "bins": draw.choice((7, 14)) if operator == "roi_align" else 7,
                    "channels_last": number % 2 == 0,
                }
                most = (2**30 if on_gpu else 2**25) // (channels * details["bins"] ** 2)
            cases.append(Case(operator, min(regions, most), channels, dtype=DTYPES[number % 3], **details))
    return cases


class Problem(NamedTuple):
    arguments: Callable  # gives the positional arguments of a call, with new boxes
    options: dict
    leaves: list
    upstream: torch.Tensor | None
    least_bytes: int  # each input read once, and each output written once, forward and backward
    least_operations: int


def random_boxes(count, map_size, device):
    """Sides from 16 pixels to half the image, log-uniform, as proposals have them."""
    image = torch.tensor(map_size[::-1], device=device) * STRIDE
    sides = 16 * (image.min() / 32) ** (
        torch.rand(count, 1, device=device) + 0.2 * torch.randn(count, 2, device=device)
    )
    corner = torch.rand(count, 2, device=device) * (image - sides).clamp_min(0)
    return torch.cat([torch.zeros(count, 1, device=device), corner, corner + sides], 1)


def problem(case, device):
    layout = torch.channels_last if case.channels_last else torch.contiguous_format
    regions, channels, size = case.regions, case.channels, case.dtype.itemsize

    def normal(*shape, grad=True):
        tensor = torch.randn(shape, device=device).to(case.dtype)
        return (tensor.contiguous(memory_format=layout) if len(shape) == 4 else tensor).requires_grad_(grad)

    def boxes():
        return random_boxes(regions, case.map_size, device)

    if case.classes:
        features, text = normal(regions, channels, grad=not case.frozen_features), normal(2, case.classes, channels)
        leaves = [leaf for leaf in (features, text) if leaf.requires_grad]
        moved, product = (1 + len(leaves)) * features.nbytes + 3 * text.nbytes, 2 * regions * text.numel()
        if case.operator == "prompt_logits":
            upstream = normal(regions, 2, case.classes, grad=False)
            return Problem(
                lambda: (features, text), {}, leaves, upstream, moved + 2 * upstream.nbytes, product * (1 + len(leaves))
            )
        labels, teacher = (
            torch.randint(case.classes, (regions,), device=device),
            normal(case.classes, channels, grad=False),
        )
        labels[regions // 2 :] = -1
        return Problem(
            lambda: (features, text, labels, teacher), {}, leaves, None, moved, int(product * (1.5 + len(leaves)))
        )

    pooled_shape, scale = (regions, channels, case.bins, case.bins), {"spatial_scale": 1 / STRIDE}
    pooled_bytes = math.prod(pooled_shape) * size
    maps = normal(*pooled_shape) if case.operator == "prototype_loss" else normal(1, channels, *case.map_size)
    if case.operator == "roi_align":
        upstream = normal(*pooled_shape, grad=False)
        return Problem(lambda: (maps, boxes(), case.bins), scale, [maps], upstream, 2 * (maps.nbytes + pooled_bytes), 0)
    labels, prototypes = torch.randint(2, (regions,), device=device), normal(2, channels)
    options = {"cam": torch.rand(regions, case.bins, case.bins, device=device).to(case.dtype)}
    if case.operator == "prototype_loss":
        return Problem(lambda: (maps, labels, prototypes), options, [maps, prototypes], None, 2 * pooled_bytes, 0)
    return Problem(
        lambda: (maps, boxes(), labels, prototypes), options | scale, [maps, prototypes], None, 2 * maps.nbytes, 0
    )
