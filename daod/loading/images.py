"""Images as the tensors that a detector takes, alike in training and in prediction."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from daod.data import Dataset, Sample
from daod.data.dataset import median_size
from daod.detector.settings import DetectorSettings


def resized(
    width: int, height: int, short_side: int, long_side: int, rounding: Callable[[float], int] = round
) -> tuple[int, int]:
    """The width and height that give the short side its length, unless the long side would then pass its own."""
    scale = min(short_side / min(width, height), long_side / max(width, height))
    return max(rounding(width * scale), 1), max(rounding(height * scale), 1)


def input_size(width: int, height: int, settings: DetectorSettings) -> tuple[int, int]:
    """The width and height at which a detector sees a whole image at test time."""
    rounding = math.floor if settings.is_imported else round  # torchvision rounds down
    return resized(width, height, settings.short_side, settings.long_side, rounding)


def input_pixels(dataset: Dataset, settings: DetectorSettings) -> int:
    """The pixels in which a detector sees an image of the data set's median size."""
    return math.prod(input_size(*median_size(dataset), settings))


def input_zoom(sample: Sample, settings: DetectorSettings) -> float:
    """The factor by which a detector resizes this image."""
    return input_size(sample.width, sample.height, settings)[0] / sample.width


def as_tensor(image: Image.Image, size: tuple[int, int], window: tuple[int, int, int, int] | None = None) -> Tensor:
    """`[3, H, W]` bytes of the image at this width and height. Of a `window` in it, only that part is computed."""
    left, top, right, bottom = window or (0, 0, *size)
    part = (
        left * image.width / size[0],
        top * image.height / size[1],
        right * image.width / size[0],
        bottom * image.height / size[1],
    )
    pixels = np.array(image.resize((right - left, bottom - top), Image.Resampling.BILINEAR, part))
    return torch.from_numpy(pixels).permute(2, 0, 1)


def as_input(image: Image.Image, settings: DetectorSettings) -> Tensor:
    """`[3, H, W]` pixels from 0 to 255, as a detector sees the whole image at test time."""
    width, height = input_size(*image.size, settings)
    if not settings.is_imported:
        return as_tensor(image, (width, height))
    # torchvision neither smooths the pixels nor rounds them.
    return F.interpolate(as_tensor(image, image.size)[None].float(), (height, width), mode="bilinear")[0]
