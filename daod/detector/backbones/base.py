"""What every backbone does around its own layers: normalising, padding, and keeping the padding out."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from daod.detector.padding import Padding, erase, pixel_mask
from daod.detector.structures import ImageBatch

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
MIN_SIDE = 16  # smaller images are padded, so that every map has a cell

Maps = dict[str, Tensor]
"""A backbone's `[B, C, h, w]` feature maps, by name."""
Restyle = Callable[[str, Tensor, Padding], Tensor]
"""Replaces a named map before the backbone goes on from it."""


def unchanged(name: str, feature_map: Tensor, padding: Padding) -> Tensor:
    return feature_map


def _reads_neighbours(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Conv2d | nn.MaxPool2d):
        return False
    kernel, stride = (max(size) if isinstance(size, tuple) else size for size in (layer.kernel_size, layer.stride))
    return kernel > stride


class Backbone(nn.Module):
    """Turns images into feature maps.

    Stock layers know nothing of padding. So in a padded batch, each layer whose windows overlap gets zeros beyond the
    image's border, as it would for the image alone. That makes every convolutional network exact. Layers that look
    at a whole map, such as attention, do see the padding.
    """

    channels: dict[str, int]
    """The width of each named map."""
    levels: tuple[str, ...] = ("top",)
    """The names of the maps that the RPN and the region head read, finest first."""
    new_layers: tuple[str, ...] = ()
    """The layers that have no published weights."""
    multiple = 1
    """The height and the width of the input are padded to a multiple of this."""
    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std).view(3, 1, 1), persistent=False)
        self._padding: Padding | None = None  # of the batch that is passing through

    def guard_against_padding(self) -> None:
        """A subclass calls this once it has all its layers."""
        for layer in filter(_reads_neighbours, self.modules()):
            layer.register_forward_pre_hook(self._erase_padding)

    def _erase_padding(self, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
        return None if self._padding is None else erase(inputs[0], self._padding.mask(inputs[0]))

    def map_sizes(self, sizes: Tensor, stride: int) -> Tensor:
        """`[B, 2]`: the heights and widths of the maps that images of these sizes give on their own."""
        return self._rounded_up(sizes.clamp_min(MIN_SIDE)) // stride

    def _rounded_up(self, side: Any) -> Any:
        return side if self.multiple == 1 else (side + self.multiple - 1) // self.multiple * self.multiple

    def normalise(self, images: ImageBatch) -> Tensor:
        """The network's input: channels_last, and zero beyond each image."""
        x = erase((images.pixels - self.mean) / self.std, pixel_mask(images))
        height, width = x.shape[2:]
        new_height, new_width = (self._rounded_up(max(side, MIN_SIDE)) for side in (height, width))
        if torch.compiler.is_exporting() or (new_height, new_width) != (height, width):
            x = F.pad(x, (0, new_width - width, 0, new_height - height))
        return x.contiguous(memory_format=torch.channels_last)

    def forward(self, images: ImageBatch, restyle: Restyle = unchanged) -> tuple[Maps, Padding]:
        x = self.normalise(images)
        padding = Padding(images.sizes if images.padded else None, max(x.shape[2], x.shape[3]), self.map_sizes)
        self._padding = padding if images.padded else None
        try:
            return self.extract(x, lambda name, feature_map: restyle(name, feature_map, padding)), padding
        finally:
            self._padding = None

    def extract(self, x: Tensor, restyle: Callable[[str, Tensor], Tensor]) -> Maps:
        """The named maps of a normalised batch. Each passes through `restyle` as it is made."""
        raise NotImplementedError

    def from_published(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors of a published file, under the names that the whole detector has for them."""
        raise NotImplementedError
