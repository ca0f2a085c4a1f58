"""Domain discriminators behind gradient reversal: the Baseline of both papers."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from daod.detector.conv import Conv, normal_
from daod.training.stage import Context, Step, Technique, TechniqueSettings

LOG_LOSS = ("image", "patch")


@dataclass(frozen=True)
class Discriminator:
    map: str
    """The backbone's map that it reads."""
    design: Literal["pixel", "normalised pixel", "averaged", "image", "patch"]
    """RPA's D1 and DA-Pro's, with a squared error per position; DA-Pro's as released, with a last batch norm and the
    squared error of the mean; two forms of RPA's D2 and D3, with a log loss."""
    weight: float
    target_label: int = 1
    """The source's is 0. RPA's released code gives 0 to both."""


@dataclass(frozen=True, kw_only=True)
class Adversarial(TechniqueSettings):
    cost = 0.6

    discriminators: tuple[Discriminator, ...]
    weight: float = 1.0
    """λ1 of RPA's Eq. 3."""
    adam_rate: float | None = None
    """If given, the discriminators train with Adam at this rate, and else with the stage's solver."""

    def build(self, context: Context) -> Technique:
        return AdversarialAlignment(context, self)


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return -grad


def _network(design: str, channels: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    if design in LOG_LOSS:
        for inputs, outputs in ((channels, channels), (channels, channels // 4), (channels // 4, channels // 4)):
            norm = nn.BatchNorm2d(outputs, track_running_stats=False)
            layers += [
                Conv(inputs, outputs, 3, 2 if design == "image" else 1, bias=False),
                norm,
                nn.ReLU(),
                nn.Dropout(),
            ]
        if design == "patch":
            return nn.Sequential(*layers, Conv(channels // 4, 1, 3))
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels // 4, 1))
    normalised = design != "pixel"
    for outputs in (channels, channels // 2):
        layers.append(Conv(channels, outputs, 1, bias=normalised))
        layers += [nn.GroupNorm(32, outputs), nn.LeakyReLU(0.1)] if normalised else [nn.ReLU()]
    layers.append(Conv(channels // 2, 1, 1, bias=normalised))
    for layer in layers:
        if isinstance(layer, Conv):
            normal_(layer, 0.01)
    return nn.Sequential(*layers, *([nn.BatchNorm2d(1, track_running_stats=False)] if design == "averaged" else []))


class AdversarialAlignment(Technique):
    def __init__(self, context: Context, settings: Adversarial) -> None:
        super().__init__(context)
        self.settings = settings
        channels = context.detector.backbone.channels
        self.networks = nn.ModuleDict({d.map: _network(d.design, channels[d.map]) for d in settings.discriminators})

    def optimizer(self) -> torch.optim.Optimizer:
        if self.settings.adam_rate is not None:
            return torch.optim.Adam(self.parameters(), self.settings.adam_rate, fused=True)
        return self.context.stage.solver.optimizer(self.parameters(), self.context.stage.solver.rate)

    def losses(self, step: Step) -> dict[str, Tensor]:
        """RPA's Eq. 1: each discriminator learns source 0 and target 1, and the backbone gets the reverse gradient."""
        losses = {}
        for discriminator in self.settings.discriminators:
            for name, seen, label in (("source", step.source, 0), ("target", step.target, discriminator.target_label)):
                logits = self.networks[discriminator.map](ReverseGradient.apply(seen.maps[discriminator.map])).float()
                if discriminator.design in LOG_LOSS:
                    loss = F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))
                elif discriminator.design == "averaged":
                    loss = (logits.sigmoid().mean() - label).square()
                else:
                    loss = (logits.sigmoid() - label).square().mean()
                losses[f"adversarial_{discriminator.map}_{name}"] = self.settings.weight * discriminator.weight * loss
        return losses
