"""Two label-free ways to give source images the look of the step's target images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from daod.training.stage import Context, Step, Technique, TechniqueSettings


def histogram_table(image: Tensor, reference: Tensor) -> Tensor:
    """`[3, 256]`: the rising map of byte values that gives each channel of `image` the distribution of `reference`."""
    own, other = (
        torch.stack([channel.flatten().bincount(minlength=256) for channel in some]).double() / some[0].numel()
        for some in (image, reference)
    )
    return torch.searchsorted(other.cumsum(1), own.cumsum(1) - own / 2).clamp_max(255).to(torch.uint8)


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
        # Whole images give the map: a crop of sky would flatten a street.
        pairs = zip(step.source_examples, step.target_examples, strict=True)
        tables = [histogram_table(source.uncropped, target.uncropped) for source, target in pairs]
        step.source.images = [
            table.to(image.device).gather(1, image.flatten(1).long()).view(image.shape)
            for table, image in zip(tables, step.source.images, strict=True)
        ]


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
