"""Two label-free ways to give source images the look of the step's target images."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from daod.training.stage import Context, Step, Technique, TechniqueSettings


def match_histograms(image: Tensor, reference: Tensor) -> Tensor:
    """Map each channel of a `[3, H, W]` byte image, keeping its order, onto the distribution of `reference`."""
    channels = []
    for channel, wanted in zip(image, reference, strict=True):
        own, other = (part.flatten().bincount(minlength=256).double() / part.numel() for part in (channel, wanted))
        table = torch.searchsorted(other.cumsum(0), own.cumsum(0) - own / 2).clamp_max(255)
        channels.append(table.to(torch.uint8)[channel.long()])
    return torch.stack(channels)


def adain(content: Tensor, style: Tensor) -> Tensor:
    """Give each channel of `content` the spatial mean and deviation of `style` (RPA §3.1). The statistics are constants."""
    (own_std, own_mean), (std, mean) = (_statistics(maps.detach()) for maps in (content, style))
    return torch.addcmul(mean - own_mean * std / own_std, content, std / own_std)


def _statistics(maps: Tensor) -> tuple[Tensor, Tensor]:
    mean = maps.mean((2, 3), keepdim=True)  # std_mean is several times slower on channels_last maps
    variance = (maps - mean).square_().sum((2, 3), keepdim=True) / max(maps.shape[2:].numel() - 1, 1)
    return variance.sqrt() + 1e-5, mean


@dataclass(frozen=True)
class Histograms(TechniqueSettings):
    """Stands in for the CycleGAN translation of RPA's weather baseline, whose images were never released."""

    def build(self, context: Context) -> Technique:
        return HistogramTransfer(context)


class HistogramTransfer(Technique):
    def prepare(self, step: Step) -> None:
        step.source.images = list(map(match_histograms, step.source.images, itertools.cycle(step.target.images)))


@dataclass(frozen=True)
class AdaIn(TechniqueSettings):
    maps: tuple[str, ...] = ("pool1", "pool2")

    def build(self, context: Context) -> Technique:
        return AdaInTransfer(context, self)


class AdaInTransfer(Technique):
    def __init__(self, context: Context, settings: AdaIn) -> None:
        super().__init__(context)
        self.settings = settings

    def prepare(self, step: Step) -> None:
        target = step.target
        step.source.restyle = lambda name, maps: adain(maps, target.maps[name]) if name in self.settings.maps else maps
