"""What a backbone and a region head must offer to the detector."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from daod_kernels import Backend

MIN_SIDE = 16  # of a batch, so that every map has a cell
DELTA_WEIGHTS = (10.0, 5.0)
Maps = dict[str, Tensor]
"""A backbone's named feature maps."""
Restyle = Callable[[str, Tensor], Tensor]
"""Replaces a named map before the backbone goes on from it."""


def unchanged(name: str, feature_map: Tensor) -> Tensor:
    return feature_map


class Backbone(nn.Module):
    """Turns a normalised batch into `Maps`."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    channels: dict[str, int]
    levels: tuple[str, ...] = ("top",)
    """The maps that the RPN and the region head read, finest first."""
    multiple = 1
    """Of which a batch's height and width must be."""

    def batch(self, images: Sequence[Tensor]) -> Tensor:
        """`[3, H, W]` images of 0 to 255, normalised, padded with zeros, as one channels_last batch."""
        sides: list[Any] = [MIN_SIDE, MIN_SIDE]
        for image in images:  # `sym_max` keeps the sizes free in an exported graph
            sides = [torch.sym_max(*pair) for pair in zip(sides, image.shape[1:], strict=True)]
        height, width = ((side + self.multiple - 1) // self.multiple * self.multiple for side in sides)
        mean, std = 255 * torch.tensor([self.mean, self.std], device=images[0].device)
        padded = [
            F.pad((image.permute(1, 2, 0) - mean) / std, (0, 0, 0, width - image.shape[2], 0, height - image.shape[1]))
            for image in images
        ]
        return torch.stack(padded).contiguous().permute(0, 3, 1, 2)


class RegionHead(nn.Module):
    """Embeds regions, and from the embeddings predicts a class (the background is last) and a better box."""

    def embed(self, levels: Sequence[Tensor], boxes: Sequence[Tensor], kernels: Backend) -> Tensor:
        """`[R, D]`, from one `[n, 4]` tensor per image."""
        raise NotImplementedError

    def logits(self, embeddings: Tensor, kernels: Backend) -> Tensor:
        """`[R, classes + 1]`."""
        raise NotImplementedError

    def deltas(self, embeddings: Tensor) -> Tensor:
        """`[R, classes, 4]`."""
        raise NotImplementedError

    def class_loss(self, embeddings: Tensor, labels: Tensor, kernels: Backend) -> Tensor:
        raise NotImplementedError
