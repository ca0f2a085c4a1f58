"""Strong augmentation. It changes how an image looks, and leaves every box where it is."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import v2

from daod.training.stage import Context, Step, Technique, TechniqueSettings

RECOLOUR = v2.Compose(
    [
        v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4)], 0.8),
        v2.RandomApply([v2.RandomChannelPermutation()], 0.1),
        v2.RandomGrayscale(0.1),
        v2.RandomApply([v2.GaussianBlur(5, (0.1, 1.5))], 0.3),
    ]
)
ERASE = v2.RandomErasing(0.5, scale=(0.01, 0.08), value=128)


def masked(image: Tensor, block: int, fraction: float) -> Tensor:
    """With about `fraction` of its square blocks grey, which the rest must make up for."""
    height, width = image.shape[1:]
    hidden = torch.rand(1, 1, height // block + 1, width // block + 1, device=image.device) < fraction
    return image.masked_fill(F.interpolate(hidden.float(), scale_factor=block)[0, :, :height, :width].bool(), 128)


@dataclass(frozen=True)
class Augmented(TechniqueSettings):
    """For the source."""

    uses_target = False

    def build(self, context: Context) -> Technique:
        return Augmentation(context)


class Augmentation(Technique):
    def prepare(self, step: Step) -> None:
        step.source.images = [ERASE(RECOLOUR(image)) for image in step.source.images]
