"""Images as the tensors that a detector takes, alike in training and prediction."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor


def resized(width: int, height: int, short_side: int, long_side: int) -> tuple[int, int]:
    """The width and height that give the short side its length, unless the long side would pass its own."""
    scale = min(short_side / min(width, height), long_side / max(width, height))
    return max(round(width * scale), 1), max(round(height * scale), 1)


def as_tensor(image: Image.Image, size: tuple[int, int]) -> Tensor:
    """`[3, height, width]` bytes."""
    return torch.from_numpy(np.array(image.resize(size, Image.Resampling.BILINEAR))).permute(2, 0, 1)
