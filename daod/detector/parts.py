"""What a backbone and a region head must offer to the detector."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from daod_kernels import Backend

STRIDE = 16
DELTA_WEIGHTS = (10.0, 5.0)
Maps = dict[str, Tensor]
"""A backbone's named feature maps. The RPN and the region head read `"top"`."""
Restyle = Callable[[str, Tensor], Tensor]
"""Replaces a named map before the backbone goes on from it."""


def unchanged(name: str, feature_map: Tensor) -> Tensor:
    return feature_map


class Backbone(nn.Module):
    """Turns a normalised batch into `Maps`."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    channels: dict[str, int]

    def batch(self, images: Sequence[Tensor]) -> Tensor:
        """`[3, H, W]` images of 0 to 255, normalised, padded with zeros, as one channels_last batch."""
        height, width = (max(STRIDE, *(image.shape[axis] for image in images)) for axis in (1, 2))
        mean, std = 255 * torch.tensor([self.mean, self.std], device=images[0].device)
        batch = mean.new_zeros(len(images), height, width, 3)
        for slot, image in zip(batch, images, strict=True):
            slot[: image.shape[1], : image.shape[2]] = (image.permute(1, 2, 0) - mean) / std
        return batch.permute(0, 3, 1, 2)


class RegionHead(nn.Module):
    """Embeds regions, and from the embeddings predicts a class (the background is last) and a better box."""

    def embed(self, top: Tensor, boxes: Sequence[Tensor], kernels: Backend) -> Tensor:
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
