"""Augmentations of a whole batch on its device. They change how images look, and leave every box where it is.

Each takes and gives `[B, 3, H, W]` pixels from 0 to 255, and draws its own settings for every image. An image that is
to stay as it is gets the settings that change nothing, so no transform branches or loops.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from daod.detector.padding import pixel_mask, spatial_mean
from daod.detector.structures import ImageBatch

GREY = 128  # what erased and masked pixels become
LUMINANCE = (0.299, 0.587, 0.114)

JITTER = 0.4  # brightness, contrast and saturation each change by up to this share
JITTER_CHANCE = 0.8
SHUFFLE_CHANCE = 0.1  # that the colour channels change places
GREY_CHANCE = 0.1

BLUR_CHANCE = 0.3
BLUR_SIGMAS = (0.1, 1.5)
BLUR_RADIUS = 2

ERASE_CHANCE = 0.5
ERASED_SHARES = (0.01, 0.08)  # of the image's area
ERASED_RATIOS = (0.3, 3.3)


def _between(draws: Tensor, low: float, high: float) -> Tensor:
    return low + (high - low) * draws


def _happens(chance: float, pixels: Tensor) -> Tensor:
    """`[B, 1, 1]`: true for each image with this chance."""
    return torch.rand(len(pixels), 1, 1, device=pixels.device) < chance


class Recolour(nn.Module):
    """Colour jitter, shuffled channels, greyscale and a Gaussian blur: the strong augmentation of self-training."""

    identity: Tensor
    to_grey: Tensor
    squared_distances: Tensor

    def __init__(self) -> None:
        super().__init__()
        distances = torch.arange(-BLUR_RADIUS, BLUR_RADIUS + 1.0)
        self.register_buffer("identity", torch.eye(3), persistent=False)
        self.register_buffer("to_grey", torch.tensor([LUMINANCE] * 3), persistent=False)
        self.register_buffer("squared_distances", distances.square(), persistent=False)

    def jitter(self, pixels: Tensor, mean_colours: Tensor, factors: Tensor, order: Tensor) -> Tensor:
        """All changes of colour are linear, so together they are one matrix and one offset for each image.

        Args:
            mean_colours: `[B, 3, 1]`.
            factors: `[3, B, 1, 1]`, of brightness, contrast and saturation.
            order: `[B, 3, 3]`, a permutation of the channels.
        """
        brightness, contrast, saturation = factors
        matrix = brightness * contrast * (order @ torch.lerp(self.to_grey, self.identity, saturation))
        offset = brightness * (1 - contrast) * (self.to_grey @ mean_colours)
        return torch.baddbmm(offset, matrix, pixels.flatten(2)).clamp_(0, 255).view(pixels.shape)

    def blur(self, pixels: Tensor, sigmas: Tensor) -> Tensor:
        """With `[B, 1, 1]` deviations in pixels."""
        taps = (-self.squared_distances / (2 * sigmas.square())).softmax(2)[..., None].unbind(2)
        pixels = F.pad(pixels, [BLUR_RADIUS] * 4, mode="replicate")
        for axis in (2, 3):
            length = pixels.shape[axis] - 2 * BLUR_RADIUS
            blurred = pixels.narrow(axis, 0, length) * taps[0][..., None]
            for shift in range(1, len(taps)):
                blurred.addcmul_(pixels.narrow(axis, shift, length), taps[shift][..., None])
            pixels = blurred
        return pixels

    def forward(self, images: ImageBatch) -> Tensor:
        pixels = images.pixels.float()
        draws = torch.rand(7, len(pixels), 1, 1, device=pixels.device)
        factor_draws, order_draws, sigma_draws = draws[:3], draws[3:6], draws[6]

        factors = torch.where(_happens(JITTER_CHANCE, pixels), _between(factor_draws, 1 - JITTER, 1 + JITTER), 1)
        factors[2] *= ~_happens(GREY_CHANCE, pixels)
        shuffled = self.identity[order_draws.flatten(1).T.argsort(1)]
        order = torch.where(_happens(SHUFFLE_CHANCE, pixels), shuffled, self.identity)
        pixels = self.jitter(pixels, spatial_mean(pixels, pixel_mask(images))[..., 0], factors, order)

        # The least deviation leaves all of the weight on the centre.
        sigmas = _between(sigma_draws * _happens(BLUR_CHANCE, pixels), *BLUR_SIGMAS)
        return self.blur(pixels, sigmas)


def invert_grey(pixels: Tensor, chance: float) -> Tensor:
    """Turn some of the grey images into their negatives. A sensor without colours may show an object either way."""
    is_grey = (pixels[:, 0] - pixels[:, 2]).abs().amax((1, 2), keepdim=True) < 1
    return torch.where((is_grey & _happens(chance, pixels))[..., None], 255 - pixels, pixels)


def erase_rectangle(pixels: Tensor, sizes: Tensor) -> Tensor:
    """Turn one rectangle grey in some of the images. `sizes` are their own `[B, 2]` heights and widths."""
    draws = torch.rand(len(pixels), 4, device=pixels.device)
    share, shape, place = draws[:, :1], draws[:, 1:2], draws[:, 2:]
    areas = sizes.prod(1, keepdim=True) * _between(share, *ERASED_SHARES) * _happens(ERASE_CHANCE, pixels)[:, 0]
    ratios = _between(shape, *map(math.log, ERASED_RATIOS)).exp()
    sides = torch.cat([areas * ratios, areas / ratios], 1).sqrt().minimum(sizes)
    starts = (sizes - sides) * place
    ends = starts + sides

    def covered(axis: int) -> Tensor:
        positions = torch.arange(pixels.shape[2 + axis], device=pixels.device)
        return (positions >= starts[:, axis, None]) & (positions < ends[:, axis, None])

    return pixels.masked_fill(covered(0)[:, None, :, None] & covered(1)[:, None, None], GREY)


def mask_blocks(pixels: Tensor, block: int, fraction: float) -> Tensor:
    """Turn about `fraction` of each image's square blocks grey, so that the rest must make up for them."""
    count, _, height, width = pixels.shape
    rows, columns = -(-height // block), -(-width // block)
    hidden = torch.rand(count, 1, rows, 1, columns, 1, device=pixels.device) < fraction
    hidden = hidden.expand(-1, -1, -1, block, -1, block).reshape(count, 1, rows * block, columns * block)
    return pixels.masked_fill(hidden[..., :height, :width], GREY)


def histogram_tables(own: Tensor, wanted: Tensor) -> Tensor:
    """`[B, 3, 256]`: for each channel, the rising map of byte values that turns one histogram into the other."""
    return torch.searchsorted(wanted.cumsum(2), own.cumsum(2) - own / 2).clamp_max(255)


def look_up(pixels: Tensor, tables: Tensor) -> Tensor:
    """Replace each pixel by its entry in its image's `[3, 256]` table."""
    return tables.float().gather(2, pixels.flatten(2).long()).view(pixels.shape)
